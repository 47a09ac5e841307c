"""Proof at first use: on a faulty driver every result is right, with no setting and no doctor run."""

import itertools
import uuid
import warnings
from dataclasses import replace
from pathlib import Path

import planted_compiler
import pytest
import torch
from support import assert_matches_cpu, plant_faults
from torch.nn import functional

import anygpu.families
from anygpu.backend.fallback import FallbackWarning
from anygpu.families import verdicts
from anygpu.families.records import FAMILIES
from anygpu.runtime import compilers, discovery, examiner, failures
from anygpu.runtime.opencl.driver import Driver
from anygpu.runtime.profiles import PROFILES

#: Plans are kept by index, so each device has a new one, beyond those of the profiles.
_indices = itertools.count(60)


@pytest.fixture
def new_device(monkeypatch):
    """Opens the device as one more index, with no verdict on it but those of this test."""
    found, real = discovery.inventory(), discovery.describe(0)
    monkeypatch.setattr(verdicts, "kernels_digest", uuid.uuid4().__str__)
    monkeypatch.setattr(found, "descriptions", found.descriptions + [real] * 120)
    monkeypatch.setattr(compilers, "_shared", {})
    monkeypatch.setenv("ANYGPU_STRICT", "0")

    def opened(*, on_gpu=False):
        index = next(_indices)
        capabilities = PROFILES["minimal"](real.capabilities) if on_gpu else real.capabilities
        found.descriptions[index] = replace(real, capabilities=capabilities)
        return f"anygpu:{index}"

    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield opened
    for index in [index for index in found.opened if index >= 60]:
        found.opened.pop(index).synchronize()


@pytest.fixture
def plant(monkeypatch):
    def install(*faults):
        plant_faults(monkeypatch, examiner, planted_compiler.__name__, faults)
        monkeypatch.setattr(Driver, "__init__", planted_compiler.open_faulty)

    return install


@pytest.fixture
def pretend(monkeypatch):
    """No child is asked: `fails(answer, paths that are off)` decides."""

    def install(fails):
        def fault(_, answer, capabilities, off):
            asked.append(answer)
            return "is wrong" if fails(answer, capabilities.turned_off | off) else ""

        asked = []
        monkeypatch.setattr(verdicts.Prover, "_fault", fault)
        return asked

    return install


def turned_off(device):
    return discovery.open_device(torch.device(device).index).capabilities.turned_off


def idle(kernel):
    return rf"(void {kernel}\w*\(.*given\) \{{)", r"\1 return;"


def attends(x):
    heads = x.repeat(16, 1)[None, None]
    return functional.scaled_dot_product_attention(heads, heads, heads)


def recurs(x):
    torch.manual_seed(1)
    return torch.nn.GRU(16, 16).to(x.device)(x[:, None])[0]


def updates_between_strides(x):
    y = x.clone()
    y[::5, 1::7] += 1
    return y, y[3::9, ::8].tanh()


def aligns(x):
    return functional.ctc_loss(x[:, None].log_softmax(2), torch.tensor([[3, 1, 1]]).to(x.device), [16], [3])


USES = {
    "loops": updates_between_strides,
    "matmul": lambda x: (x @ x, functional.conv2d(x[None], x[:12, :9].reshape(12, 1, 3, 3), padding=1)),
    "grouped": lambda x: torch._grouped_mm(x, x.view(2, 16, 8), torch.tensor([5, 16]).int().to(x.device)),
    "attention": attends,
    "recurrent": recurs,
    "fourier": lambda x: torch.fft.rfft(x).abs(),
    "dense": lambda x: torch.linalg.solve(x + 9 * torch.eye(16).to(x.device), x),
    "sparse": lambda x: x.detach().relu().to_sparse() @ x,
    "sort": lambda x: x.flatten().sort(),
    "scan": lambda x: x.flatten().repeat(99).cumsum(0)[:300],
    "scatter": lambda x: functional.embedding(torch.arange(99).to(x.device) % 16, x),
    "sampling": lambda x: functional.interpolate(x[None, None], scale_factor=1.5, mode="bilinear"),
    "ctc": aligns,
    "vision": lambda x: pytest.importorskip("torchvision").ops.nms(x[:, :4].detach(), x[:, 4].detach(), 0.1),
}


def test_every_family_has_a_record_and_a_case_here():
    folders = {file.parent.name for file in Path(anygpu.families.__file__).parent.glob("*/__init__.py")}
    # The element-wise functions are parts of generated loops.
    assert {family.name for family in FAMILIES} == folders - {"elementwise"} == USES.keys()


@pytest.mark.parametrize("family", USES)
def test_a_family_that_fails_whatever_is_tried_leaves_the_device_with_one_warning(new_device, pretend, caplog, family):
    pretend(lambda answer, _: answer.family == family)
    # A CPU scans in generated loops.
    device = new_device(on_gpu=family == "scan")
    assert_matches_cpu(USES[family], torch.randn(16, 16), device=device, rtol=1e-4, atol=1e-4)
    assert turned_off(device) == {"fused attention" if family == "attention" else f"all kernels in {family}"}
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(("family", "takes_over"), [("loops", True), ("sort", False)])
def test_the_other_api_takes_over_at_once_only_where_nothing_would_run(new_device, pretend, family, takes_over):
    descriptions, index = discovery.inventory().descriptions, torch.device(device := new_device()).index
    real = descriptions[index]
    faulty = replace(real.capabilities, identity=real.capabilities.identity._replace(profile="faulty"))
    descriptions[index] = replace(real, capabilities=faulty, reserve=real)
    pretend(lambda answer, _: answer.family == family and discovery.describe(index) is not real)
    assert_matches_cpu(USES[family], torch.randn(16, 16), device=device)
    assert (discovery.describe(index) is real) == takes_over
    assert turned_off(device) == (set() if takes_over else {"all kernels in sort"})
    assert failures._noted(faulty.identity, verdicts.kernels_digest()) == [f"all kernels in {family}"]


def test_a_compiled_graph_and_strict_mode_heed_the_verdict(new_device, pretend, monkeypatch):
    pretend(lambda answer, _: answer.family == "matmul")
    device, x = new_device(), torch.randn(16, 16)
    compiled = torch.compile(lambda x: (x @ x + 1).relu(), backend="anygpu")
    torch.testing.assert_close(compiled(x.to(device)).cpu(), (x @ x + 1).relu())
    monkeypatch.setenv("ANYGPU_STRICT", "1")
    with pytest.raises(NotImplementedError, match="the kernels in matmul fail their test"):
        x.to(device) @ x.to(device)


def test_only_what_is_used_is_proven_and_only_once(new_device, pretend):
    asked, x = pretend(lambda *_: False), torch.randn(16, 16)
    for device in (new_device(), new_device()):
        assert_matches_cpu(lambda x: x @ x + 1, x, device=device)
    assert [answer.family for answer in asked] == ["loops", "matmul"]


def test_one_mishap_is_no_verdict(new_device, pretend):
    asked = pretend(lambda *_: len(asked) == 1)
    device = new_device()
    assert_matches_cpu(lambda x: x + 1, torch.randn(5), device=device, gradients=False)
    assert (len(asked), turned_off(device)) == (2, set())


def test_a_function_that_fails_takes_only_its_own_kernels_along(new_device, pretend):
    pretend(lambda answer, _: answer.last_resort == "atan2 in float32")
    device, x = new_device(), torch.randn(16, 16)
    assert_matches_cpu(torch.atan2, x, x.T, device=device, gradients=False)
    assert turned_off(device) == {"atan2 in float32"}


def test_a_kernel_above_its_own_limit_gets_a_smaller_workgroup(new_device, pretend, monkeypatch):
    pretend(lambda *_: False)
    monkeypatch.setattr(Driver, "group_limit", lambda *_: 192)
    monkeypatch.setenv("ANYGPU_STRICT", "1")
    assert_matches_cpu(lambda x: x.sum(1), torch.randn(16, 300), device=new_device(on_gpu=True), gradients=False)


def test_a_faulty_map_of_masks_leaves_attention_fused(new_device, pretend):
    pretend(lambda answer, off: "maps of masks" in set(answer.paths) - off)
    device, mask = new_device(), torch.ones(256, 256, dtype=torch.bool).tril()

    def masked(x):
        return functional.scaled_dot_product_attention(x, x, x, mask.to(x.device))

    assert_matches_cpu(masked, torch.randn(1, 1, 256, 16), device=device, gradients=False)
    assert turned_off(device) == {"maps of masks"}


@pytest.mark.slow
def test_one_child_proves_each_profile_within_its_own_limits(new_device):
    x = torch.randn(16, 16)
    for device in (new_device(on_gpu=True), new_device()):
        assert_matches_cpu(lambda x: x @ x, x, device=device, gradients=False)
        assert not turned_off(device)


def test_where_no_child_can_start_this_process_proves_and_compiles(new_device, monkeypatch, caplog):
    monkeypatch.setattr(examiner, "CHILD", "no_such_module")
    device = new_device()
    assert_matches_cpu(lambda x: x + 1, torch.randn(5), device=device, gradients=False)
    assert "in this process, which a crash would end" in caplog.text
    assert not turned_off(device)


@pytest.mark.slow
def test_wrong_selects_of_wide_vectors_are_mended_lane_by_lane(new_device, plant, caplog):
    plant((r"select\(([\w.]+), ([\w.]+), convert_long", r"select(\2, \1, convert_long", True))
    device, x = new_device(), torch.randint(-(2**40), 2**40, (7, 301))
    assert_matches_cpu(lambda x: (x.amax(0), x.clamp_min(0), *x.sort(1)), x, device=device)
    assert (turned_off(device), len(caplog.messages)) == ({"vector arithmetic in loops"}, 1)


@pytest.mark.slow
def test_a_family_that_is_optimised_wrongly_goes_without(new_device, plant):
    plant((*idle("path_sums"), False))
    device = new_device()
    assert_matches_cpu(aligns, torch.randn(16, 16), device=device, gradients=False)
    assert turned_off(device) == {"optimisation in ctc"}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_family_that_is_wrong_in_large_workgroups_gets_small_ones(new_device, plant):
    plant((r"(size\(256, 1, 1\)+\nvoid path_sums.*given\) \{)", r"\1 return;", True))
    device = new_device(on_gpu=True)
    assert_matches_cpu(aligns, torch.randn(16, 16), device=device, gradients=False)
    assert turned_off(device) == {"large workgroups in ctc"}


@pytest.mark.slow
def test_a_crash_of_the_compiler_costs_safer_code_or_the_cpu_and_never_the_process(new_device, plant, pretend):
    pretend(lambda *_: False)
    plant((r"\bhypot\(", "crash", False), (r"\batan2\(", "crash", True))
    device, x = new_device(), torch.randn(2, 99)
    assert_matches_cpu(torch.hypot, *x, device=device, gradients=False)
    with pytest.warns(FallbackWarning, match="crashed its process"):
        assert_matches_cpu(torch.atan2, *x, device=device, gradients=False)
