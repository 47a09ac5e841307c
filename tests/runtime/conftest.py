import pytest

from anygpu.runtime import discovery
from anygpu.runtime.opencl import libraries, pocl


@pytest.fixture
def device():
    return discovery.open_device(0)


@pytest.fixture
def no_vulkan(tmp_path, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "no manifests"))


@pytest.fixture
def vendors(tmp_path, no_vulkan):
    """An empty folder to stand for /etc/OpenCL/vendors."""
    if pocl.embedded_driver() is None:
        pytest.skip("PoCL has no wheel for this system")
    if libraries._unregistered():
        pytest.skip("NVIDIA's driver is found whatever the folder holds")
    folder = tmp_path / "vendors"
    folder.mkdir()
    return folder


@pytest.fixture(params=["installed", "embedded"])
def driver(request):
    """The settings that make a script use the machine's own drivers, then the embedded one."""
    return {"OCL_ICD_VENDORS": request.getfixturevalue("vendors")} if request.param == "embedded" else {}
