"""Layers that PyTorch has no name for. They are written in PyTorch's operators, so they run on any of its devices."""

from anygpu.nn.attention import EfficientAttention, OptimisedAttention, SuperAttention

__all__ = ["EfficientAttention", "OptimisedAttention", "SuperAttention"]
