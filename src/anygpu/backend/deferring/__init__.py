"""Deferred eager mode: an operator returns its tensors and is queued, and queued work is fused and launched later."""
