"""LSTMs, GRUs and plain RNNs."""
