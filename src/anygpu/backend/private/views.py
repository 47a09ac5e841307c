"""Lets the dispatcher run one of the CPU's kernels on the device's tensors, with no Python in between.

PyTorch's kernels for views touch only metadata, but it registers them for its own devices alone, and Python can
register only Python functions. Such a function triples the cost of a view, and half of a transformer's calls are views.

An operator has a table with a `KernelFunction` for each dispatch key (ATen/core/dispatch/OperatorEntry.h), and
`get_kernel` gives a copy of one. Exchanging the device's entry with a copy of the CPU's keeps every reference count
right. The Python function stays registered, so it serves again whenever PyTorch refills the entry.
"""

from __future__ import annotations

import ctypes

import torch

from anygpu.backend.private.dispatcher import Operator

#: A `KernelFunction` begins with its functor, and the addresses of its boxed and its two unboxed functions.
_Kernel = ctypes.c_size_t * 4
#: The table has over a hundred entries, so it reaches beyond these bytes. The dense backends' entries lie within them.
_SEARCHED_BYTES = 2048


def _held_by(wrapper: object) -> int:
    """The address of a pybind11 object's C++ value."""
    return ctypes.c_size_t.from_address(id(wrapper) + object.__basicsize__).value


def share_cpu_kernel(op: Operator, key: str) -> None:
    """`op` must have a Python kernel for `key`, by whose functor its entry is found."""
    copies = torch.library.get_kernel(op, key), torch.library.get_kernel(op, "CPU")
    ours, theirs = (_Kernel.from_address(_held_by(copy)) for copy in copies)
    operator = ctypes.c_size_t.from_address(_held_by(op._handle)).value
    offset = ctypes.string_at(operator, _SEARCHED_BYTES).find(bytes(ours))
    if offset >= 0:
        entry = _Kernel.from_address(operator + offset)
        entry[:], theirs[:] = [*theirs], [*entry]
