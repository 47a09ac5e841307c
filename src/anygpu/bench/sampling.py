"""Tensors as arrays small enough to send to another process for checking."""

from __future__ import annotations

import numpy as np
import torch


def sample(tensor: torch.Tensor, elements: int) -> np.ndarray:
    """A small tensor whole; of a large one, every n-th element back from the last, n odd so as to meet every lane."""
    flat = tensor.detach().cpu().flatten()
    step = flat.numel() // elements | 1
    return flat[(flat.numel() - 1) % step :: step].double().numpy()
