"""What a user is told whose Vulkan lacks something. Each lack is planted in every process, through `sitecustomize`."""

import os
import subprocess
import sys

import pytest

LACKS = {
    "loader": (
        "import ctypes; real = ctypes.CDLL.__init__\n"
        "ctypes.CDLL.__init__ = lambda self, name, *a, **k: real(self, name and name.replace('vulkan.', '.'), *a, **k)",
        "it needs the loader of Vulkan 1.2 (",
        "Debian's libvulkan1",
    ),
    "package": ("import sys; sys.modules['slangpy'] = None", "Skipped the device", 'pip install "slangpy>=0.43"'),
    "feature": (
        "from anygpu.runtime.slang.chip import Chip; Chip.missing_features = ['shaderInt64']",
        "Skipped the device",
        "it needs Vulkan 1.2 with shaderInt64; update its driver",
    ),
}


@pytest.mark.parametrize("lack", LACKS)
def test_the_cause_and_the_remedy_are_named(description, tmp_path, lack):
    planted, *expected = LACKS[lack]
    (tmp_path / "sitecustomize.py").write_text(planted)
    settings = {"ANYGPU_DEVICES": "vulkan", "ANYGPU_REGISTER": "0", "ANYGPU_CACHE_DIR": str(tmp_path)}
    settings["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
    command = [sys.executable, "-m", "anygpu", "devices"]
    ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert ended.returncode == 1
    assert all(part in ended.stderr for part in ("anygpu found no usable Vulkan device.", *expected)), ended.stderr
    assert "Traceback" not in ended.stderr
