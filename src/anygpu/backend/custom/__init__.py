"""Users' own kernels, launched on tensors."""
