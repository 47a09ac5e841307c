"""One module a group of rows."""

GROUPS = ("matmul", "memory", "convolution", "attention", "latency", "training")
