"""torchvision's compiled operators on the device, against its own results on the CPU."""

import re

import pytest
import torch
from oclgrind import needs_oclgrind, run_under_oclgrind
from support import MINIMAL, NATIVE, assert_matches_cpu, results, run_python

from anygpu.backend.libraries.torchvision import deformation

pytestmark = pytest.mark.slow
rare = pytest.mark.exhaustive
on_both = pytest.mark.parametrize("device", [NATIVE, MINIMAL])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(scope="module")
def ops():
    return pytest.importorskip("torchvision").ops


def corners(count, reach=40.0):
    starts = torch.rand(count, 2) * reach - reach / 5
    return torch.cat([starts, starts + torch.rand(count, 2) * reach / 2], 1)


def regions(count):
    """With boxes that are empty, reversed, outside the image and all around it."""
    odd = torch.tensor([[4.0, 4, 4, 4], [20, 18, 6, 2], [90, 90, 99, 99], [-30, -9, -8, -5], [-50, -60, 300, 200]])
    return torch.cat([torch.randint(2, (count, 1)), torch.cat([odd, corners(count)])[:count]], 1)


@on_both
def test_nms(ops, device):
    for count, threshold in ((0, 0.5), (1, 0.5), (32, 0.0), (33, -1.0), (300, 0.3), (300, 0.7), (64, 1.0)):
        # Whole numbers give equal scores, empty boxes, and overlaps that equal the threshold.
        boxes, scores = corners(count, 16).round(), torch.randint(20, (count,)).float()
        scores[5:6], boxes[7:8, 1] = torch.nan, torch.nan
        assert_matches_cpu(lambda *given: ops.nms(*given, threshold), boxes, scores, device=device)  # noqa: B023


@on_both
def test_an_overlap_is_compared_with_the_unrounded_threshold(ops, device):
    boxes = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]])
    for threshold, kept in ((0.3, [0]), (torch.tensor(0.3).item(), [0, 1])):
        for each in (device, "cpu"):
            assert ops.nms(boxes.to(each), torch.ones(2).to(each), threshold).tolist() == kept


@rare
@on_both
def test_nms_of_many_boxes_and_classes(ops, device):
    assert_matches_cpu(lambda *given: ops.nms(*given, 0.5), corners(8500), torch.rand(8500), device=device)
    given = corners(300), torch.rand(300), torch.randint(3, (300,))
    assert_matches_cpu(lambda *given: ops.batched_nms(*given, 0.4), *given, device=device)


@on_both
@pytest.mark.parametrize(
    ("name", "channels", "options"),
    [
        ("roi_align", 16, {"sampling_ratio": 2}),
        ("roi_align", 3, {"aligned": True}),
        ("roi_pool", 16, {}),
        pytest.param("roi_align", 256, {}, marks=rare),
        pytest.param("roi_pool", 21, {}, marks=rare),
        pytest.param("ps_roi_align", 12, {"sampling_ratio": 2}, marks=rare),
        pytest.param("ps_roi_align", 6, {}, marks=rare),
        pytest.param("ps_roi_pool", 18, {}, marks=rare),
    ],
)
def test_pooling_over_boxes(ops, device, name, channels, options):
    # Rounding makes ties for the largest value.
    x = torch.randn(2, channels, 13, 17).mul(2).round()
    for boxes in (regions(70), regions(0)):
        pooled = lambda x: getattr(ops, name)(x, boxes.to(x), (3, 2), 0.5, **options)  # noqa: B023, E731
        assert_matches_cpu(pooled, x, device=device, **CLOSE)


@rare
@on_both
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes_and_layouts(ops, device, dtype):
    device = NATIVE if dtype is torch.float64 else device
    x, boxes, offsets = (each.to(dtype) for each in (torch.randn(2, 9, 8, 17), regions(9), torch.randn(2, 2, 9, 8)))

    def run(x, offsets, weight):
        x, given = x[..., 1:].movedim(-1, 1), boxes.to(x)
        kept = ops.nms(given[:, 1:], given[:, 1], 0.5)
        return ops.roi_align(x, given, 2), ops.roi_pool(x, given, 2), ops.deform_conv2d(x, offsets, weight), kept

    inputs = x, offsets, torch.randn(3, 16, 1, 1).to(dtype)
    for actual, exact in zip(
        results(run, inputs, device), results(run, inputs, "cpu", dtype=torch.float64), strict=True
    ):
        bound = 8 * torch.finfo(dtype).eps * exact.abs().max().item() * exact.is_floating_point()
        torch.testing.assert_close(actual.to(exact.dtype), exact, rtol=0, atol=bound)


@on_both
def test_boxes_that_are_not_finite_or_name_no_image(ops, device):
    x, boxes = torch.randn(2, 3, 13, 17).to(device).requires_grad_(), regions(70)
    boxes[:3, 3:] = torch.tensor([[torch.nan], [torch.inf], [1e12]])
    output = ops.roi_align(x, boxes.to(device), (3, 2), aligned=True)
    expected = ops.roi_align(x.cpu(), boxes[3:], (3, 2), aligned=True)
    torch.testing.assert_close(output.cpu()[3:], expected, **CLOSE)
    for image in (2, -1, torch.nan):
        boxes[9, 0] = image
        with pytest.raises(RuntimeError, match="batch index must be in"):
            ops.roi_align(x, boxes.to(device), (3, 2), aligned=True).cpu()


@on_both
def test_a_new_number_of_boxes_compiles_nothing(ops, device):
    def step(count):
        boxes, x = regions(count), torch.randn(2, 16, 13, 17).to(device).requires_grad_()
        output = ops.roi_align(x, boxes.to(device), (3, 2), 0.5, 2)
        output.backward(torch.ones(output.shape).to(device))
        ops.nms(corners(count).to(device), torch.rand(count).to(device), 0.5)
        torch.anygpu.synchronize(device)
        statistics = torch.anygpu.kernel_stats()
        return statistics["compiled"] + statistics["loaded"]

    assert len({step(count) for count in (70, 71, 96, 133, 128, 200, 65)}) == 1


@pytest.mark.parametrize(
    ("device", "groups", "offset_groups", "has_mask", "batch"),
    [
        (NATIVE, 1, 1, True, 2),
        pytest.param(MINIMAL, 1, 1, True, 2, marks=rare),
        pytest.param(MINIMAL, 2, 3, False, 3, marks=rare),
        pytest.param(NATIVE, 3, 2, False, 3, marks=rare),
        (NATIVE, 1, 1, True, 0),
    ],
)
def test_deformable_convolution(ops, monkeypatch, device, groups, offset_groups, has_mask, batch):
    channels, planes = 16 if groups == 1 else 18, 6 * offset_groups
    monkeypatch.setattr(deformation, "_MOST_COLUMN_ELEMENTS", 2 * channels * 6 * 24)
    x, weight, bias = torch.randn(batch, channels, 7, 6), torch.randn(6, channels // groups, 3, 2), torch.randn(6)
    # Halves put many taps on a pixel, and on the image's very edge.
    offsets, mask = torch.randn(batch, 2 * planes, 4, 8).mul(4).round() / 2, torch.rand(batch, planes, 4, 8)

    def convolve(x, offsets, weight, bias, mask=None):
        return ops.deform_conv2d(x, offsets, weight, bias, (2, 1), (1, 2), (1, 2), mask)

    assert_matches_cpu(convolve, x, offsets, weight, bias, *[mask] * has_mask, device=device, **CLOSE)


@rare
@on_both
def test_rotated_boxes(ops, device):
    boxes = torch.rand(40, 5) * torch.tensor([20, 20, 15, 15, 720]) - torch.tensor([0, 0, -1, -1, 360])
    boxes[:4] = torch.tensor([[5.0, 5, 4, 2, 0], [5, 5, 2, 4, 90], [9, 5, 4, 2, 0], [5, 5, 0, 2, 30]])
    for count in (30, 0):
        given = boxes[:count], boxes
        assert_matches_cpu(lambda *pair: ops.box_iou(*pair, "cxcywhr"), *given, device=device, gradients=False, **CLOSE)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ops, r: ops.nms(r(3, 5), r(3), 0.5),
        lambda ops, r: ops.nms(r(3, 4), r(4), 0.5),
        lambda ops, r: ops.nms(r(4), r(3, 1), 0.5),
        lambda ops, r: ops.roi_align(r(1, 2, 4, 4), r(3, 5).half(), 2),
        lambda ops, r: torch.ops.torchvision.roi_pool(r(1, 2, 4, 4), r(3, 4), 1.0, 2, 2),
        lambda ops, r: ops.ps_roi_pool(r(1, 5, 4, 4), r(3, 5), 2),
        lambda ops, r: ops.deform_conv2d(r(1, 2, 4, 4), r(1, 2, 3, 4), r(3, 2, 1, 1)),
        lambda ops, r: ops.deform_conv2d(r(1, 2, 4, 4), r(1, 2, 4, 4), r(3, 2, 1, 1), mask=r(1, 2, 4, 4)),
        lambda ops, r: ops.deform_conv2d(r(1, 2, 4, 4), r(1, 2, 4, 4), r(3, 2, 1, 1), dilation=0),
    ],
)
def test_errors_are_torchvisions(ops, mistake):
    with pytest.raises(RuntimeError) as expected:
        mistake(ops, torch.rand)
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value).partition("\n")[0])):
        mistake(ops, lambda *shape: torch.rand(shape).to(NATIVE))


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=rare)])
def test_autocast_computes_in_float32(ops, compiles):
    boxes, x = regions(70), torch.randn(2, 16, 13, 17).bfloat16()
    scores = torch.rand(70).bfloat16()

    def pooled(x, boxes, scores):
        kept = ops.nms(boxes[:, 1:], scores, 0.5)
        return ops.roi_align(x, boxes, (3, 2), 0.5, 2) * 2, ops.roi_pool(x, boxes, (3, 2), 0.5), kept

    def run(x):
        if x.is_cpu:
            *floats, kept = pooled(x.float(), boxes, scores.float())
            return *(each.bfloat16() for each in floats), kept
        with torch.autocast("anygpu", torch.bfloat16):
            return (torch.compile(pooled) if compiles else pooled)(x, boxes.to(NATIVE), scores.to(NATIVE))

    assert_matches_cpu(run, x, rtol=2e-2, atol=0.1)


@rare
@pytest.mark.parametrize("imports", ["anygpu, torchvision", "torchvision, anygpu"])
def test_either_order_of_imports(ops, imports):
    source = f"""
        import {imports}, torch
        boxes = torch.tensor([[0.0, 0, 1, 1]] * 2).to("anygpu")
        print(torchvision.ops.nms(boxes, boxes[:, 0].contiguous(), 0.5).tolist())
    """
    done = run_python(source, ANYGPU_STRICT="1")
    assert done.stdout == "[0]\n", done.stderr


@rare
@needs_oclgrind
def test_the_gpu_schedules_have_no_races(ops):
    source = """
from torchvision import ops
r = torch.rand
boxes = r(40, 5) * torch.tensor([0, 4, 4, 4, 4]) + torch.tensor([0, -2, -2, 2, 2])
check(lambda b, s: ops.nms(b[:, 1:], s, 0.5), boxes, r(40))
check(lambda x, b: ops.roi_align(x, b, 2), r(1, 4, 3, 5), boxes)
backward = torch.ops.torchvision._roi_align_backward
check(lambda g, b: backward(g, b, 1.0, 2, 2, 1, 4, 3, 5, -1, False), r(40, 4, 2, 2), boxes)
"""
    assert run_under_oclgrind(source, "minimal") == []
