"""Kernels written by hand in the kernel language. The compiler generates the element-wise ones and reductions."""
