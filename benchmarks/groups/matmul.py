"""Matrix products, named m x n x k. N and T tell whether each operand lies in memory as it is, or transposed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from anygpu.families.matmul.build import Choice
from anygpu.families.matmul.kernel import Shape
from anygpu.families.matmul.settings import choice
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType
from anygpu.runtime import findings
from benchmarks.inputs import normal
from benchmarks.row import Case, Row

_LAYOUTS = ("NN", "NT", "TN", "TT")
# Half precision is bounded by the rounding of the result: 2⁻¹¹ and 2⁻⁸.
_TOLERANCES = {torch.float32: 5e-6, torch.float16: 5e-4, torch.bfloat16: 4e-3}


def operands(
    m: int, n: int, k: int, layout: str = "NN", dtype: torch.dtype = torch.float32
) -> tuple[torch.Tensor, torch.Tensor]:
    left = normal(m, k, dtype=dtype) if layout[0] == "N" else normal(k, m, dtype=dtype).T
    right = normal(k, n, seed=1, dtype=dtype) if layout[1] == "N" else normal(n, k, seed=1, dtype=dtype).T
    return left, right


def product_error(left: torch.Tensor, right: torch.Tensor, product: torch.Tensor) -> float:
    """The norm-wise error against float64, seen through random vectors: every element counts, at quadratic cost."""
    probes = normal(right.shape[1], 8, seed=2).double()
    exact = left.double() @ (right.double() @ probes)
    return float((product.cpu().double() @ probes - exact).norm() / exact.norm())


def way_shares(device: torch.device, run: Callable[[], object]) -> str:
    """How many of a run's blocks took one of the slower ways of compensated float32."""
    if device.type != "anygpu":
        return ""
    count = torch.get_device_module(device).float32_stats
    before = count()
    run()
    blocks = {way: number - before[way] for way, number in count().items()}
    total = sum(blocks.values())
    return f"three pieces {blocks['three_pieces'] / total:.2%}, FMA {blocks['plain'] / total:.2%}" if total else ""


def _full_range_row(side: int) -> Row:
    """Exponents run up along k in one operand and down in the other, so no scaling fits them into float16."""

    def prepare(device: torch.device) -> Case:
        left, right = operands(side, side, side)
        ramp = torch.exp2(torch.linspace(-60, 60, side))
        left, right = left * ramp, right / ramp[:, None]
        a, b = left.to(device), right.to(device)
        return Case(
            lambda: a @ b, lambda product: product_error(left, right, product), way_shares(device, lambda: a @ b)
        )

    return Row(f"float32 {side} full exponent range", prepare, "TFLOP/s", work=2 * side**3, tolerance=5e-6)


def _batched_row(batch: int, m: int, n: int, k: int) -> Row:
    def prepare(device: torch.device) -> Case:
        a, b = normal(batch, m, k, device=device), normal(batch, k, n, seed=1, device=device)
        return Case(lambda: a @ b)

    return Row(f"float32 {batch} of {m}x{n}x{k}", prepare, "TFLOP/s", work=2 * batch * m * n * k)


def _row(m: int, n: int, k: int, layout: str = "NN", dtype: torch.dtype = torch.float32) -> Row:
    def prepare(device: torch.device) -> Case:
        left, right = operands(m, n, k, layout, dtype)
        a, b = left.to(device), right.to(device)
        return Case(lambda: a @ b, lambda product: product_error(left, right, product))

    large_square = m == n == k and m in (1024, 2048, 4096) and layout == "NN" and dtype is torch.float32
    return Row(
        f"{str(dtype).removeprefix('torch.')} {m}x{n}x{k} {layout}",
        prepare,
        "TFLOP/s",
        work=2 * m * n * k,
        tolerance=_TOLERANCES[dtype],
        clblast=(m, n, k) if large_square else None,
    )


def _warp_row(side: int) -> Row:
    """On Hopper, by `mma.sync` alone, which is all that NVIDIA's other chips have. No other row has its shape."""
    shape, usual = Shape(1, side, side, side + 256), choice.choose
    row = _row(*shape[1:], "NT", torch.bfloat16)

    def without_wgmma(asked: Shape, dtype: DType, capabilities: Capabilities) -> Choice:
        off = frozenset({"wgmma.bfloat16"} if asked == shape else ())
        return usual(asked, dtype, findings.without(capabilities, capabilities.turned_off | off))

    def prepare(device: torch.device) -> Case:
        # A product may be planned again at any later call, so this stays.
        choice.choose = without_wgmma  # type: ignore[assignment]
        return row.prepare(device)

    return replace(row, name=f"{row.name} without wgmma", prepare=prepare)


def rows(large: bool) -> Iterator[Row]:
    side = 4096 if large else 1024
    for size in (256, 512, 1024, 2048, 4096, 8192) if large else (256, 512, 1024, 2048):
        for layout in _LAYOUTS if size in (256, side) else _LAYOUTS[:1]:
            yield _row(size, size, size, layout)
    tall, wide, deep = (8 * side, 256, 256), (256, 8 * side, 256), (256, 256, 8 * side)
    thin, odd = (2 * side, 2 * side, 256), (side - 1, side + 7, side - 27)
    for shape in (tall, wide, deep, thin, odd, (257, 263, 269)):
        for layout in _LAYOUTS if shape == odd or not large else _LAYOUTS[:1]:
            yield _row(*shape, layout)
    for few, layout in itertools.product((1, 2, 8, 16, 32) if large else (1, 8), _LAYOUTS[:2]):
        for dtype in (torch.float32, torch.bfloat16) if large else (torch.float32,):
            yield _row(few, 2 * side, 2 * side, layout, dtype)
    yield from (
        _batched_row(side // 4, 128, 128, 64),
        _batched_row(4 * side, 16, 16, 16),
        _batched_row(16 * side, 8, 8, 8),
        _batched_row(64 * side, 4, 4, 4),
    )
    if large:
        yield _full_range_row(side)
        # A ViT's layers, and the gradient of a weight.
        yield from (_row(12608, 384, 384, "NT"), _row(12608, 384, 1536, "NT"), _row(1536, 384, 12608, "TN"))
        yield _warp_row(side)
        for n, k, layout in ((2304, 768, "NN"), (3072, 768, "NN"), (768, 3072, "NN"), (50257, 768, "NT")):
            yield _row(8192, n, k, layout, torch.bfloat16)
        yield _row(768, 3072, 8192, "TN", torch.bfloat16)
        for dtype in (torch.float16, torch.bfloat16):
            for layout in _LAYOUTS if dtype is torch.float16 else _LAYOUTS[:1]:
                yield _row(4096, 4096, 4096, layout, dtype)
            yield _row(8192, 8192, 8192, "NN", dtype)
