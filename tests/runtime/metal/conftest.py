"""These tests need slangpy and Clang. No Mac is needed, and none is used."""

import platform
import shutil
import sys

import fake_metal
import pytest

from anygpu.runtime.device import Device
from anygpu.runtime.metal import libraries


@pytest.fixture
def chip(monkeypatch):
    if sys.platform != "linux" or not shutil.which(fake_metal.CLANG):
        pytest.skip(f"the imitation of Metal needs Linux and {fake_metal.CLANG}")
    chip = fake_metal.Chip()
    for name, module in fake_metal.modules(fake_metal.Chip("AMD Radeon Pro 5500M", 0), chip).items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(platform, "mac_ver", lambda: ("26.1", ("", "", ""), "arm64"))
    yield chip
    assert not chip.open_encoders


@pytest.fixture
def mac(chip):
    (description,) = libraries.describe([libraries.SYSTEM])
    device = Device(description)
    yield device
    # Otherwise it would call Metal at the exit, when the imitation is gone.
    device._disown()
