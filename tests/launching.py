"""Runs a kernel-language function on NumPy arrays."""

import numpy as np

from anygpu.lang import dtypes
from anygpu.lang.arguments import Buffer
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import discovery


def run(function, *arguments, groups=1, group_size=1, device=0):
    """Returns the arrays as the kernel left them. `device` is an index, or an open device."""
    opened = discovery.open_device(device) if isinstance(device, int) else device
    by_name = {dtype.name: dtype for dtype in dtypes.ALL}
    blocks = {}

    def bound(argument):
        if not isinstance(argument, np.ndarray):
            return argument
        block = opened.allocator.allocate(argument.nbytes)
        opened.write(block, 0, argument)
        blocks[block] = np.empty_like(argument)
        return Buffer(block, by_name[argument.dtype.name])

    opened.run(KernelCall(function, tuple(map(bound, arguments)), groups, group_size))
    for block, result in blocks.items():
        opened.read(block, 0, result)
        opened.allocator.release(block)
    return list(blocks.values())
