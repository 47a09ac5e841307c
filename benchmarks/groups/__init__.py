"""One module a group of rows."""

GROUPS = ("matmul", "captured", "memory", "convolution", "attention", "latency", "training", "compiled")
