"""One module a group of rows."""

GROUPS = ("matmul", "memory", "convolution", "latency", "training")
