"""Small kernels on the bare runtime, for the tests here and for the scripts that they start."""

import numpy as np

from anygpu.lang.arguments import Buffer, Parameter
from anygpu.lang.control import Variable, group_id, loop
from anygpu.lang.dtypes import int32, uint32
from anygpu.lang.kernel import KernelCall


def _add(numbers, amount):
    numbers[group_id()] = numbers[group_id()] + amount


def _spin(counter, rounds):
    state = Variable(counter.view(uint32)[1])
    for _ in loop(0, rounds):
        state.set((state.get() ^ (state.get() >> 7)) * 1664525 + 1)
    counter.view(uint32)[1] = state.get()
    counter[0] = counter[0] + 1


def upload(device, numbers):
    numbers = np.asarray(numbers, np.int32)
    block = device.allocator.allocate(numbers.nbytes)
    device.write(block, 0, numbers)
    return block


def download(device, block, count):
    numbers = np.empty(count, np.int32)
    device.read(block, 0, numbers)
    return numbers.tolist()


def add(device, block, count, amount):
    device.run(KernelCall(_add, (Buffer(block, int32), Parameter(amount)), groups=count, group_size=1))


def spin(device, counter, rounds):
    """Keep the device busy for about a nanosecond a round, then add one to the first of `counter`'s two numbers."""
    device.run(KernelCall(_spin, (Buffer(counter, int32), Parameter(rounds)), groups=1, group_size=1))


def computes(device):
    block = upload(device, [1, 2, 3])
    add(device, block, 3, 10)
    return download(device, block, 3) == [11, 12, 13]
