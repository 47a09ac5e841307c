"""A training benchmark for any PyTorch device, and the comparison of its results. A user's model file needs `Job`."""

from anygpu.bench.job import Job

__all__ = ["Job"]
