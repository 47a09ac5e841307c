"""Tensors that share memory with what an operator writes."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from anygpu.backend.device.storage import span


class OverlapError(RuntimeError):
    def __init__(self, subject: str) -> None:
        super().__init__(
            f"unsupported operation: {subject} to a single memory location. Please clone() the tensor before "
            "performing the operation."
        )


def expanded_dimensions(tensor: torch.Tensor) -> list[int]:
    shape = tensor.shape
    return [at for at, stride in enumerate(tensor.stride()) if stride == 0 and shape[at] > 1 and 0 not in shape]


def refuse_expanded(target: torch.Tensor) -> None:
    if expanded_dimensions(target):
        raise OverlapError("more than one element of the written-to tensor refers")


def strides_may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 0
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if extent > 1 and stride <= reach:
            return 0 not in shape
        reach += (extent - 1) * stride
    return False


def may_overlap_itself(tensor: torch.Tensor) -> bool:
    return strides_may_overlap(tensor.shape, tensor.stride())


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill their memory, each in a place of its own."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent > 1 and stride != expected:
            return False
        expected *= extent
    return True


def is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    def view(tensor: torch.Tensor) -> tuple[object, ...]:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize

    return view(first) == view(second)


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + span(tensor.shape, tensor.stride()) * tensor.itemsize
