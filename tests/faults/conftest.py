import numpy as np
import pytest

from anygpu.runtime import discovery


@pytest.fixture(autouse=True)
def _stale_memory(monkeypatch):
    """Every new block is full of NaN, or -1, so that an element that no kernel wrote cannot pass for zero."""
    for device in map(discovery.open_device, range(2)):

        def allocate(byte_count, device=device, original=device.allocator.allocate):
            block = original(byte_count)
            device.write(block, 0, np.full(min(block.size, 1 << 22), 255, np.uint8))
            return block

        monkeypatch.setattr(device.allocator, "allocate", allocate)
