"""`grouped_mm` in its four forms, against a loop over the groups in float64."""

from dataclasses import replace
from itertools import pairwise

import offline
import pytest
import torch
from oclgrind import needs_oclgrind, run_under_oclgrind
from offline import GENERIC, meta, nvidia
from support import AMPERE, AVX2, HOPPER, MINIMAL, NATIVE, assert_matches_cpu
from torch import bfloat16, float16, float32

from anygpu.families.grouped.record import GROUPED
from anygpu.lang.dialects.slang import Slang
from anygpu.runtime import discovery

OP = torch.ops.aten._grouped_mm.default


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def by_loop(a, b, ends):
    spans = [slice(*pair) for pair in pairwise([0, *ends])]
    if a.ndim == b.ndim:
        return torch.stack([a[:, span] @ b[span] for span in spans])
    if a.ndim == 3:
        return by_loop(b.T, a.mT, ends).T
    result = a.new_zeros(len(a), b.size(2))
    for span, matrix in zip(spans, b, strict=True):
        result[span] = a[span] @ matrix
    return result


def whole_numbers(shape, way):
    """Their sums are exact in any order."""
    return (
        torch.randint(-3, 4, shape).double() if way == "N" else torch.randint(-3, 4, shape).double().mT.contiguous().mT
    )


#: The operands' shapes and the offsets. There are empty groups, and a remainder after the last.
CASES = {
    "rows": ((600, 72), (5, 72, 136), (0, 3, 3, 560, 597)),
    "a few rows": ((24, 264), (6, 264, 264), (0, 1, 1, 19, 23, 23)),
    "single rows": ((4, 264), (9, 264, 264), (0, 1, 1, 1, 3, 3, 3, 4, 4)),
    "odd rows": ((45, 37), (3, 37, 21), (20, 20, 45)),
    "a few odd rows": ((5, 301), (3, 301, 263), (3, 3, 4)),
    "one group": ((1, 8), (1, 8, 1), (1,)),
    "columns": ((3, 40, 24), (24, 88), (5, 5, 81)),
    "depth": ((72, 296), (296, 136), (0, 3, 3, 270, 293)),
}


@pytest.mark.parametrize(
    ("device", "dtype", "case", "layout"),
    [
        (NATIVE, float32, "rows", "NT"),
        (NATIVE, float32, "a few rows", "NT"),
        slow(NATIVE, float32, "depth", "TN"),
        slow(NATIVE, float32, "a few odd rows", "NN"),
        slow(MINIMAL, float32, "rows", "NT"),
        slow(MINIMAL, float32, "depth", "TN"),
        slow(MINIMAL, float32, "a few rows", "NT"),
        exhaustive(NATIVE, bfloat16, "rows", "NN"),
        exhaustive(NATIVE, bfloat16, "single rows", "NT"),
        exhaustive(NATIVE, float32, "a few odd rows", "NT"),
        exhaustive(NATIVE, float32, "one group", "NN"),
        exhaustive(NATIVE, float32, "columns", "NN"),
        exhaustive(AVX2, float16, "depth", "NT"),
        exhaustive(MINIMAL, float32, "odd rows", "TN"),
        exhaustive(MINIMAL, float32, "columns", "NN"),
        exhaustive(MINIMAL, float32, "depth", "NT"),
        exhaustive(MINIMAL, float32, "single rows", "NN"),
        exhaustive(AMPERE, bfloat16, "rows", "NT"),
        exhaustive(AMPERE, bfloat16, "a few rows", "NT"),
        exhaustive(AMPERE, bfloat16, "depth", "TN"),
        exhaustive(HOPPER, bfloat16, "rows", "NT"),
        exhaustive(HOPPER, bfloat16, "depth", "TN"),
        exhaustive("radv", float16, "rows", "NT"),
        exhaustive("radv", float16, "depth", "NT"),
    ],
    ids=str,
)
def test_one_launch_gives_each_group_its_own_product(under, device, dtype, case, layout):
    device = device if device.startswith("anygpu") else under(device)
    *shapes, ends = CASES[case]
    a, b = map(whole_numbers, shapes, layout)
    # What belongs to no group, and the matrix of an empty one, must reach no result.
    if a.ndim == b.ndim:
        a[:, ends[-1] :] = b[ends[-1] :] = torch.nan
    elif ends[0] == 0:
        a[ends[-1] :] = b[0] = torch.nan
    operands = [each.to(dtype).to(device) for each in (a, b)] + [offsets(*ends).to(device)]
    before = torch.anygpu.kernel_stats(device)["launched"]
    result = torch._grouped_mm(*operands)
    assert torch.anygpu.kernel_stats(device)["launched"] == before + 1
    torch.testing.assert_close(result.cpu(), by_loop(a, b, ends).to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    "shapes",
    [
        slow(((40, 16), (3, 16, 24), (7, 7, 40))),
        exhaustive(((3, 16, 24), (24, 40), (8, 8, 40))),
        exhaustive(((16, 40), (40, 24), (8, 8, 40))),
        exhaustive(((3, 16, 24), (3, 24, 8), None)),
    ],
    ids=str,
)
def test_gradients_eager_and_compiled_with_an_epilogue(shapes):
    def layer(a, b, *ends):
        return torch._grouped_mm(a, b, *ends).relu()

    inputs = [torch.randn(shapes[0]), torch.randn(shapes[1]), *([offsets(*shapes[2])] if shapes[2] else [])]
    compiled = torch.compile(layer, backend="anygpu", fullgraph=True, dynamic=False)
    assert_matches_cpu(layer, *inputs, rtol=1e-4, atol=1e-4)
    assert_matches_cpu(lambda a, *rest: (layer if a.is_cpu else compiled)(a, *rest), *inputs, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_sizes_that_keep_changing():
    weights = whole_numbers((4, 24, 16), "T")
    on_device = weights.float().to(NATIVE)
    for rows in (30, 45, 700, 51, 64, 9, 77, 1100, 5, 33):
        x, ends = whole_numbers((rows, 24), "N"), sorted(torch.randint(rows + 1, (4,)).tolist())
        result = torch._grouped_mm(x.float().to(NATIVE), on_device, offsets(*ends).to(NATIVE))
        assert result.cpu().equal(by_loop(x, weights, ends).float())


@pytest.mark.parametrize(("a", "b"), [((0, 8), (2, 8, 4)), ((5, 0), (2, 0, 4)), ((4, 0), (0, 8))])
def test_empty_operands(a, b):
    a, b = torch.ones(a), torch.ones(b)
    result = torch._grouped_mm(a.to(NATIVE), b.to(NATIVE), offsets(0, 0).to(NATIVE))
    assert result.cpu().equal(by_loop(a, b, (0, 0)))


@pytest.mark.parametrize("ends", [(9, 4, 600), (-1, 4, 600), (0, 4, 601), (2**31 - 1, -(2**31), 7)])
def test_bad_offsets_raise_at_the_next_wait(ends):
    a, b = torch.ones(600, 72).to(NATIVE), torch.ones(3, 136, 72).to(NATIVE).mT
    result = torch._grouped_mm(a, b, offsets(*ends).to(NATIVE))
    with pytest.raises(RuntimeError, match="offsets of grouped_mm must not decrease"):
        result.cpu()


@pytest.mark.parametrize(
    ("b", "ends", "message"),
    [
        (torch.ones(2, 4, 8), offsets(1, 8), "contraction dimension"),
        (torch.ones(2, 8, 8), offsets(1, 4, 8), "batch sizes have to match"),
        (torch.ones(2, 8, 8), offsets(1, 8).long(), "int32"),
    ],
)
def test_wrong_arguments_raise_as_on_the_cpu(b, ends, message):
    with pytest.raises(RuntimeError, match=message):
        torch._grouped_mm(torch.ones(8, 8).to(NATIVE), b.to(NATIVE), ends.to(NATIVE))


@pytest.mark.exhaustive
def test_a_profile_counts_no_more_matrices_than_rows():
    x, weights, ends = (each.to(NATIVE) for each in (torch.ones(2, 16), torch.ones(5, 16, 24), offsets(0, 1, 1, 2, 2)))
    with torch.anygpu.profile() as profile:
        result = torch._grouped_mm(x, weights, ends)
    assert [each.bytes for each in profile.kernels] == [sum(each.nbytes for each in (x, weights[:2], ends, result))]


def of_experts(rows, dtype=bfloat16):
    """A layer's product, and that of its weights' gradient."""
    x, ends = meta(rows, 2048, dtype=dtype), meta(128, dtype=torch.int32)
    return (OP, x, meta(128, 1536, 2048, dtype=dtype).mT, ends), (OP, meta(rows, 1536, dtype=dtype).T, x, ends)


def test_decoding_starts_workgroups_for_the_chosen_experts_only():
    for capabilities in (nvidia((9, 0)), replace(GENERIC, parallel_groups=False)):
        (call,) = offline.calls(capabilities, *of_experts(8)[0])
        assert call.arguments[1].row_blocks.value.bound == 8


@pytest.mark.parametrize("rows", [8, 32768])
def test_the_kernels_print_as_slang(rows):
    for arguments in of_experts(rows):
        (call,) = offline.calls(GENERIC, *arguments)
        assert "numthreads" in call.source(GENERIC, Slang)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arguments", [of_experts(8)[0], of_experts(256)[0], *of_experts(32768)])
def test_matrix_units_serve_without_spills(arguments):
    assembly = offline.ptx(offline.product_source(nvidia((8, 6)), *arguments), "sm_86")
    assert offline.ptxas_spills(assembly, "sm_86") == 0
    assert ("mma.sync" in assembly) == (len(arguments[1]) > 8)


@needs_oclgrind
@pytest.mark.exhaustive
def test_no_races_and_no_stray_accesses_even_with_bad_offsets():
    source = """
r, ends = torch.randn, lambda *numbers: torch.tensor(numbers).int()
for a, b in ((r(12, 8), r(3, 8, 4)), (r(12, 8).T, r(12, 4))):
    check(torch._grouped_mm, a, b, ends(5, 5, 12))
    for bad in (ends(-7, 5, 99), ends(2**31 - 1, 2**31 - 1, -(2**31))):
        try:
            torch._grouped_mm(*(each.to("anygpu") for each in (a, b, bad))).cpu()
        except RuntimeError as error:
            assert "offsets" in str(error)
        else:
            raise AssertionError
"""
    # Several lanes may report the same fault, which Oclgrind does not count as a race.
    assert run_under_oclgrind(source, "minimal") == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", [NATIVE, MINIMAL, AMPERE])
def test_the_known_answers_hold(device):
    opened = discovery.open_device(torch.device(device).index)
    for answer in GROUPED.known_answers(opened.capabilities).values():
        assert answer.check(opened) < 0.01
