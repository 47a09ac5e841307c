"""These tests need slangpy and a Vulkan driver, for which Mesa's lavapipe will do."""

import numpy as np
import pytest

from anygpu.lang import dtypes
from anygpu.lang.arguments import Buffer
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import drivers
from anygpu.runtime.device import Device
from anygpu.runtime.slang import compiler, libraries


@pytest.fixture(scope="session")
def slang():
    try:
        compiler.path()
    except OSError as error:
        pytest.skip(str(error))
    return compiler


@pytest.fixture(scope="session")
def description(slang):
    found = drivers.describe([drivers.Verdict("vulkan", library) for library in libraries.installed()[:1]])
    return found[0] if found else pytest.skip("there is no Vulkan driver")


@pytest.fixture(scope="session")
def vulkan(description):
    return Device(description)


@pytest.fixture
def run(vulkan):
    """Calls a kernel with a buffer in place of each array, and reads those back."""

    def launched(kernel, *arguments, groups=1, group_size=1):
        arrays = [each for each in arguments if isinstance(each, np.ndarray)]
        blocks = {id(array): vulkan.allocator.allocate(array.nbytes) for array in arrays}
        for array in arrays:
            vulkan.write(blocks[id(array)], 0, array)
        given = (
            Buffer(blocks[id(each)], getattr(dtypes, each.dtype.name)) if id(each) in blocks else each
            for each in arguments
        )
        vulkan.run(KernelCall(kernel, tuple(given), groups, group_size))
        for array in arrays:
            vulkan.read(blocks[id(array)], 0, array)
            vulkan.allocator.release(blocks[id(array)])

    return launched
