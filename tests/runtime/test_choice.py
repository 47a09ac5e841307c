"""Which API serves each GPU, on imagined machines. Only the trials and the loading of drivers are replaced."""

from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from anygpu.cli import app
from anygpu.lang.capabilities import Capabilities, Identity
from anygpu.runtime import choice, discovery, drivers, failures, findings, installations
from anygpu.runtime.description import AMD, INTEL, NVIDIA, Description
from anygpu.runtime.errors import NoDeviceError
from anygpu.tuning import results

CARD, BUILT_IN = "discrete GPU", "integrated GPU"


def chip(platform, name, kind, vendor_id=0, gibibytes=8, **more):
    limits = Capabilities(memory_bytes=gibibytes << 30, identity=Identity(name, f"{platform} 1.0"))
    return Description(None, None, name, kind, "", platform, "1.0", False, limits, vendor_id=vendor_id, **more)


POCL = chip("Portable Computing Language", "pthread-Xeon", "CPU")
LAVAPIPE = chip("Vulkan llvmpipe", "llvmpipe", "CPU", 0x10005, 64)
RTX = chip("NVIDIA CUDA", "GeForce RTX 4090", CARD, NVIDIA, 24, uuid="01")
RTX_VULKAN = chip("Vulkan NVIDIA", "GeForce RTX 4090", CARD, NVIDIA, 24, uuid="01")
RTX_ON_12 = chip("OpenCLOn12", "GeForce RTX 4090", CARD, NVIDIA, 24, is_generic=True)
ROCM = chip("AMD Accelerated Parallel Processing", "gfx1100", CARD, AMD, 24, uuid="02")
RUSTICL = chip("rusticl", "Radeon RX 7900 XTX (radeonsi)", CARD, AMD, 24, uuid="03", is_generic=True)
RADV = chip("Vulkan radv", "Radeon RX 7900 XTX (RADV)", CARD, AMD, 24, uuid="03")
OLD_RADV = chip("Vulkan radv", "Radeon RX 580 (RADV)", CARD, AMD, 8, uuid="04")
ANV = chip("Vulkan Intel open-source Mesa driver", "Iris Xe", BUILT_IN, INTEL)
M1 = chip("Apple", "Apple M1", BUILT_IN, 0x1027F00)
M1_METAL = chip("Metal", "Apple M1", BUILT_IN)


class Machine:
    """Each platform is one library."""

    def __init__(self, monkeypatch):
        self._patch, self.chips, self.tried, self.loaded = monkeypatch, [], [], []
        #: Why a library fails, and the libraries that crash together.
        self.broken, self.clashing = {}, {"none"}
        apis = {name: self._api(name) for name in ("opencl", "vulkan", "metal")}
        monkeypatch.setattr(drivers, "APIS", apis)
        monkeypatch.setattr(drivers, "_run_trial", self._trial)
        monkeypatch.setattr(installations, "gpu_makers", self._gpu_makers)
        monkeypatch.setattr(choice, "sys", SimpleNamespace(platform="linux"))

    def _api(self, name):
        installed = partial(self._installed, name)
        return SimpleNamespace(installed=installed, embedded=lambda: None, fingerprint=str, describe=self._describe)

    def _installed(self, api):
        return list(dict.fromkeys(each.platform for each in self.chips if each.api == api))

    def _gpu_makers(self):
        return Counter(each.vendor_id for each in self.chips if each.api != "opencl" and each.kind != "CPU")

    def _describe(self, libraries):
        self.loaded += libraries
        return [each for each in self.chips if each.platform in libraries]

    def _trial(self, *named):
        self.tried += (libraries := [library for _, library in named])
        problem = "it crashed" if self.clashing <= set(libraries) else self.broken.get(libraries[-1])
        working = [each.sighting for each in self.chips if each.platform in libraries and not problem]
        return drivers.Verdict(*named[-1], problem, working=working)

    def restart(self, chips, setting=""):
        self.chips, self.tried, self.loaded = chips, [], []
        self._patch.setenv("ANYGPU_DEVICES", setting)
        self._patch.setattr(discovery, "_inventory", None)

    def devices(self, *chips, setting=""):
        """What a new process finds."""
        self.restart(chips, setting)
        discovery.describe(0)
        return [replace(each, reserve=None) for each in discovery.inventory().descriptions]

    def listing(self, *chips):
        self.restart(chips)
        return CliRunner().invoke(app, ["devices"], env={"COLUMNS": "200"}).output


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(findings, "directory", lambda: tmp_path / "state" / "doctor")
    for variable in (name for names in choice._HIDING_VARIABLES.values() for name in names):
        monkeypatch.delenv(variable, raising=False)
    return Machine(monkeypatch)


def fail(description, *families, digest=None):
    lost = frozenset(f"all kernels in {family}" for family in families)
    failures.note(description.capabilities.identity, lost, digest or failures.kernels_digest())


@pytest.mark.parametrize("system", ["linux", "win32"])
@pytest.mark.parametrize(
    ("chips", "expected"),
    [
        pytest.param([RTX, RTX_VULKAN, POCL, LAVAPIPE], [RTX, POCL], id="NVIDIA"),
        pytest.param([RTX_ON_12, RTX, RTX_VULKAN], [RTX], id="beside OpenCLOn12"),
        pytest.param([RTX_ON_12, RTX_VULKAN], [RTX_VULKAN], id="only OpenCLOn12"),
        pytest.param([POCL, RADV, LAVAPIPE], [RADV, POCL], id="a stock desktop"),
        pytest.param([RUSTICL, RADV], [RADV], id="Mesa"),
        pytest.param([RUSTICL, ROCM, RADV], [ROCM], id="ROCm"),
        pytest.param([ROCM, OLD_RADV, RADV], [ROCM, OLD_RADV], id="a card that ROCm lacks"),
        pytest.param([RTX, RTX_VULKAN, ANV], [RTX, ANV], id="a laptop"),
        pytest.param([M1, M1_METAL], [M1_METAL], id="Apple"),
        pytest.param([POCL, LAVAPIPE], [POCL], id="no GPU"),
        pytest.param([LAVAPIPE], [LAVAPIPE], id="nothing else"),
    ],
)
def test_each_chip_appears_once_and_only_the_drivers_in_use_join_opencls(machine, system, chips, expected):
    choice.sys.platform = system
    assert machine.devices(*chips) == expected
    assert set(machine.loaded) == {each.platform for each in chips if each.api == "opencl" or each in expected}
    assert machine.devices(*chips) == expected
    assert not machine.tried


@pytest.mark.parametrize("chips", [[RTX, RTX_VULKAN, LAVAPIPE], [POCL, LAVAPIPE]])
def test_vulkan_is_not_even_tried_where_opencl_has_every_gpu(machine, chips):
    machine.devices(*chips)
    assert machine.tried == [chips[0].platform]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("vulkan", [RTX_VULKAN, RADV, LAVAPIPE]),
        ("OpenCL", [RTX, RUSTICL, POCL]),
        ("vulkan:1, opencl:4090", [RADV, RTX]),
        ("vulkan:cpu,cpu,1,0", [LAVAPIPE, POCL, RADV, RTX]),
        ("rusticl,3", [RUSTICL, RUSTICL]),
        ("vulkan:0,3", [RTX_VULKAN, RUSTICL]),
        ("nvidia", [RTX]),
    ],
)
def test_the_setting_names_an_api(machine, setting, expected):
    assert machine.devices(RTX, RUSTICL, POCL, RTX_VULKAN, RADV, LAVAPIPE, setting=setting) == expected


def test_a_named_api_is_the_only_one_tried_and_takes_a_profile(machine):
    (found,) = machine.devices(RUSTICL, RADV, setting="vulkan@minimal")
    assert (found.api, found.profile, machine.tried) == ("vulkan", "minimal", [RADV.platform])


@pytest.mark.parametrize(
    ("setting", "message"),
    [("0,metal", "no usable Metal device.\nMetal needs a Mac"), ("vulkan:7", "'vulkan:7', which matches no device")],
)
def test_an_api_without_that_device_is_an_error(machine, setting, message):
    with pytest.raises(NoDeviceError, match=message):
        machine.devices(POCL, RADV, setting=setting)


def test_cards_that_are_hidden_from_a_job_stay_hidden(machine, monkeypatch):
    others = replace(RTX_VULKAN, uuid="07")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert machine.devices(RTX, others, RTX_VULKAN, ANV) == [RTX, ANV]
    fail(RTX, "loops")
    assert [each.uuid for each in machine.devices(RTX, others, RTX_VULKAN)] == [RTX.uuid]
    assert machine.devices(POCL, others, RTX_VULKAN, ANV) == [ANV, POCL]


def test_the_other_api_serves_where_a_driver_fails_its_trial(machine):
    machine.broken = {RTX.platform: "it crashed", RADV.platform: "it crashed"}
    assert machine.devices(RTX, RUSTICL, RTX_VULKAN, RADV) == [RTX_VULKAN, RUSTICL]


def test_the_api_with_fewer_failing_families_serves(machine):
    fail(RTX, "loops", digest="of another version")
    assert machine.devices(RTX, RTX_VULKAN) == [RTX]
    fail(RTX, "sort")
    assert machine.devices(RTX, RTX_VULKAN) == [RTX_VULKAN]
    assert "ANYGPU_DEVICES=1 selects it, but its kernels in sort have failed" in machine.listing(RTX, RTX_VULKAN)
    assert machine.devices(RTX, RTX_VULKAN, setting="opencl") == [RTX]
    fail(RTX_VULKAN, "scan")
    assert machine.devices(RTX, RTX_VULKAN) == [RTX]
    assert "of Vulkan NVIDIA: its kernels in scan have failed" in machine.listing(RTX, RTX_VULKAN)
    fail(RTX, "fft")
    assert machine.devices(RTX, RTX_VULKAN) == [RTX_VULKAN]
    findings.save(RTX_VULKAN.capabilities.identity, findings.Findings(frozenset({"all kernels in loops"})))
    assert machine.devices(RTX, RTX_VULKAN) == [RTX]


def test_a_spare_driver_that_fails_is_tried_again_only_by_the_listing(machine):
    machine.broken = {ANV.platform: "it crashed"}
    for expected in ([RTX.platform, ANV.platform], []):
        assert machine.devices(RTX, ANV) == [RTX]
        assert (machine.tried, discovery.inventory().problems) == (expected, [])
    assert f"Skipped the driver {ANV.platform}: it crashed" in machine.listing(RTX, ANV)
    machine.broken = {}
    assert "Vulkan" in machine.listing(RTX, ANV).partition("integrated GPU")[2]
    assert machine.devices(RTX, ANV) == [RTX, ANV]


@pytest.mark.parametrize(("pair", "stays"), [((RTX, ANV), RTX), ((POCL, RADV), RADV), ((RUSTICL, RADV), RUSTICL)])
def test_of_two_apis_drivers_that_clash_only_the_better_is_loaded(machine, pair, stays):
    machine.clashing = {each.platform for each in pair}
    for _ in range(2):
        assert (machine.devices(*pair), machine.loaded) == ([stays], [stays.platform])
    assert not machine.tried


def test_the_gpus_are_counted_by_their_device_files(tmp_path, monkeypatch):
    files = {"dri/renderD128": "", "dri/renderD129": "", "dri/renderD130": "", "dri/card0": "", "nvidia0": ""}
    files |= {"nvidiactl": "", "renderD128/device/vendor": "0x1002\n", "renderD129/device/vendor": "0x10de\n"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    before = installations.fingerprint("driver", [], ())
    monkeypatch.setattr(installations, "_DEVICES", tmp_path)
    monkeypatch.setattr(installations, "_RENDERERS", tmp_path)
    assert installations.gpu_makers() == {AMD: 1, NVIDIA: 1, 0: 1}
    assert installations.fingerprint("driver", [], ()) != before


def test_tuning_results_serve_only_their_own_api(tmp_path):
    own, other = RTX.capabilities.identity, RTX_VULKAN.capabilities.identity
    (shipped := tmp_path / "shipped.json").write_text(
        f'{{"version": 1, "chip": "{own.chip}", "driver": "NVIDIA CUDA 0.9", "profile": "", "matmul": {{}}}}'
    )
    assert [results._read(shipped, each, any_driver=True) for each in (own, other)] == [{"matmul": {}}, {}]
    assert results.path(own) != results.path(other)
