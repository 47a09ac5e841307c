"""LSTMs, GRUs and plain RNNs: single cells, and layers over whole sequences."""
