"""The GPU schedules for a matrix times a few vectors, and for batches of small matrices."""

from dataclasses import replace

import offline
import pytest
import torch
from matrix_units import emulating
from oclgrind import needs_oclgrind, run_under_oclgrind
from offline import GENERIC, meta, nvidia
from support import AMPERE, MINIMAL
from torch import bfloat16, float16, float32

from anygpu.families.matmul.kernel import BlockSizes, Shape
from anygpu.families.matmul.known_answer import KnownProduct
from anygpu.families.matmul.schedules.few_vectors import FewVectorsSchedule
from anygpu.families.matmul.schedules.gpu import GpuSchedule
from anygpu.families.matmul.schedules.small_matrices import SmallMatricesSchedule
from anygpu.lang import dtypes
from anygpu.lang.atoms.nvidia import mma_m16n8k16
from anygpu.runtime import findings

aten = torch.ops.aten


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def among_nan(shape, way, dtype, device, margin):
    """Whole numbers, whose sums are exact in any order, and the same on the device with NaN on every side."""
    *batch, rows, columns = shape if way == "N" else (*shape[:-2], shape[-1], shape[-2])
    room = torch.full((*batch, rows + 2, columns + 2 * margin), torch.nan, dtype=dtype)
    room[..., 1:-1, margin:-margin] = torch.randint(-3, 4, (*batch, rows, columns))
    inner = [each[..., 1:-1, margin:-margin] for each in (room.double(), room.to(device))]
    return inner if way == "N" else [each.mT for each in inner]


def assert_exact(device, dtype, shape, layout, margin, launches=1):
    """A margin of 8 leaves whole vectors, if the sizes do."""
    batch, m, n, k = shape
    a, on_device_a = among_nan((batch, m, k), layout[0], dtype, device, margin)
    b, on_device_b = among_nan((batch, k, n), layout[1], dtype, device, margin)
    for each in (b, on_device_b):
        each[0, 2, 0] = torch.inf
    addend = torch.randint(-3, 4, (batch, m, n)).to(dtype)
    on_device_addend = addend.to(device)
    before = torch.anygpu.kernel_stats(device)["launched"]
    result = torch.baddbmm(on_device_addend, on_device_a, on_device_b, alpha=2)
    assert torch.anygpu.kernel_stats(device)["launched"] == before + launches
    torch.testing.assert_close(result.cpu(), (addend + 2 * a @ b).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("device", "dtype", "shape", "layout", "margin"),
    [
        (MINIMAL, float32, (1, 1, 264, 312), "NN", 8),
        (MINIMAL, float32, (1, 11, 131, 520), "NT", 8),
        slow(MINIMAL, bfloat16, (2, 264, 3, 312), "TN", 8),
        slow(MINIMAL, float16, (1, 261, 1, 301), "NN", 1),
        slow(AMPERE, bfloat16, (1, 11, 131, 520), "NT", 8),
        exhaustive(MINIMAL, float32, (1, 7, 263, 301), "TN", 1),
        exhaustive(MINIMAL, float32, (1, 264, 32, 312), "NN", 8),
        exhaustive(MINIMAL, float32, (1, 2, 68, 1000), "NN", 8),
        exhaustive(MINIMAL, bfloat16, (1, 1, 264, 312), "NN", 8),
        exhaustive(AMPERE, float16, (1, 264, 3, 312), "TN", 8),
        exhaustive(AMPERE, float16, (1, 5, 263, 301), "NT", 1),
    ],
    ids=str,
)
def test_a_few_vectors_take_one_launch_and_read_nothing_else(device, dtype, shape, layout, margin):
    assert_exact(device, dtype, shape, layout, margin)


@pytest.mark.slow
def test_a_very_long_sum_is_split():
    assert_exact(MINIMAL, float32, (1, 1, 64, 540000), "NT", 8, launches=2)


@pytest.mark.parametrize(
    ("dtype", "shape", "layout", "margin"),
    [
        (float32, (131, 4, 4, 4), "NN", 8),
        slow(bfloat16, (131, 16, 8, 24), "TT", 8),
        slow(float32, (200, 7, 13, 5), "NT", 1),
        exhaustive(float16, (131, 2, 3, 3), "TN", 1),
    ],
    ids=str,
)
def test_small_matrices_are_exact_and_read_nothing_else(dtype, shape, layout, margin):
    assert_exact(MINIMAL, dtype, shape, layout, margin)


@pytest.mark.exhaustive
@pytest.mark.parametrize("transposed", [False, True])
def test_several_copies_of_the_atom_in_each_lane(transposed):
    """The emulating profiles take only the smallest tiling."""
    schedule = FewVectorsSchedule(mma_m16n8k16(dtypes.bfloat16, True), False, not transposed, 1, 2, 4, 2, 8)
    product = KnownProduct(emulating("ampere"), dtypes.bfloat16, Shape(1, 13, 72, 88), (False, transposed))
    assert product.is_computed_by(product.compile(schedule, BlockSizes(*schedule.shape, 88)))


def product(m, n, k, layout="NT", dtype=float32, batch=1):
    b = meta(batch, k, n, dtype=dtype) if layout == "NN" else meta(batch, n, k, dtype=dtype).mT
    return aten.bmm.default, meta(batch, m, k, dtype=dtype), b


def schedules(capabilities, *call):
    return [type(each.arguments[0]) for each in offline.calls(capabilities, *call)]


@pytest.mark.parametrize("layout", ["NN", "NT"])
@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_a_small_models_layers_fill_a_large_gpu_in_one_launch(layout, dtype):
    for rows in (1, 8, 32):
        for width, depth in ((2304, 768), (768, 768), (768, 3072)):
            (call,) = offline.calls(nvidia((9, 0)), *product(rows, width, depth, layout, dtype))
            assert isinstance(call.arguments[0], FewVectorsSchedule)
            assert call.groups >= 48


def test_the_usual_tiles_serve_once_these_are_turned_off():
    without = findings.without(GENERIC, frozenset({findings.THIN_PRODUCTS}))
    for call, usual in (
        (product(8, 8192, 512), FewVectorsSchedule),
        (product(4, 4, 4, batch=999), SmallMatricesSchedule),
    ):
        assert (schedules(GENERIC, *call), schedules(without, *call)) == ([usual], [GpuSchedule])


def test_every_tiling_fits_the_smallest_workgroups():
    for capabilities in (GENERIC, nvidia((8, 6))):
        small = replace(capabilities, group_size=64, local_bytes=32 << 10)
        for call in (product(32, 8192, 8192), product(32, 8192, 8192, dtype=float16), product(4, 4, 4, batch=999)):
            assert offline.product_source(small, *call)


@pytest.mark.parametrize(
    "call",
    [
        slow(product(8, 8192, 8192)),
        slow(product(32, 8192, 8192, "NN", bfloat16)),
        exhaustive(product(1, 8192, 8192, "NN", float16)),
        exhaustive(product(8, 8191, 8191, "NN", float16)),
        exhaustive(product(32, 8192, 8192)),
        exhaustive(product(16, 16, 16, batch=16384)),
    ],
)
def test_no_register_spills(call):
    assembly = offline.ptx(offline.product_source(nvidia((8, 6)), *call), "sm_86")
    assert offline.ptxas_spills(assembly, "sm_86") == 0
    assert offline.amd_spills(offline.amd_assembly(offline.product_source(GENERIC, *call), "gfx1100")) == 0
    assert "spilled" not in offline.intel_report(
        offline.product_source(replace(GENERIC, few_registers=True), *call), "dg2"
    )


@needs_oclgrind
@pytest.mark.slow
def test_no_races_and_no_stray_accesses():
    source = """
from anygpu.families.matmul.settings import thin
thin._LEAST_ELEMENTS = thin._FEWEST_LINES = thin._LEAST_DEPTH = 0
r = torch.randn
check(torch.addmm, r(36), r(5, 20), r(20, 36))
check(F.linear, r(1, 21), r(35, 21))
check(torch.bmm, r(129, 3, 4), r(129, 4, 4))
"""
    assert run_under_oclgrind(source, "minimal") == []
