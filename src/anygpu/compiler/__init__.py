"""From a graph of tensor operations to a Plan: loops, fused into kernels, bound into launches."""
