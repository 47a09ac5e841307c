"""The kinds of fault that other PyTorch backends have shipped, each tested over many operators."""
