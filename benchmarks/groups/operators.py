"""A few operators of every family, on large inputs. Products, attention and plain streams have groups of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, special
from torch.nn import functional

from benchmarks.inputs import integers, normal
from benchmarks.row import Case, Row

#: Beside CUDA, inputs are this many times longer.
_LARGE = 4


class _Input(NamedTuple):
    """Normal numbers, or integers below `limit`, after `change`."""

    shape: tuple[int, ...]
    limit: int | None = None
    change: Callable[[Tensor], Tensor] = Tensor.detach
    grows: bool = True

    def on(self, device: torch.device, seed: int, large: bool) -> Tensor:
        shape = self.shape[0] * (_LARGE if large and self.grows else 1), *self.shape[1:]
        values = integers(self.limit, *shape).to(device) if self.limit else normal(*shape, seed=seed, device=device)
        return self.change(values)


class _Operator(NamedTuple):
    function: Callable[..., Any]
    inputs: Sequence[_Input]
    tolerance: float = 1e-5
    #: Whether the row takes the first input's gradient too.
    both_ways: bool = False
    #: For random operators, the mean that their samples must have.
    mean: float | None = None
    on_gpus: bool = False


def _x(*shape: int, change: Callable[[Tensor], Tensor] = Tensor.detach) -> _Input:
    return _Input(shape, change=change)


_MATRIX, _LINE, _SHORT = _x(2048, 2048), _x(1 << 22), _x(1 << 20)
_POSITIVE, _UNIT = _x(1 << 20, change=lambda x: x.abs() * 4 + 0.1), _x(1 << 20, change=torch.sigmoid)
_MASK = _x(2048, 2048, change=lambda x: x > 0)
_IMAGES, _VOLUMES = _x(8, 32, 112, 112), _x(4, 16, 32, 32, 32)
_TABLE, _TOKENS = _Input((32768, 256), grows=False), _Input((16384,), 32768)
_PLACES, _LOGITS, _LABELS = _Input((2048, 2048), 2048), _x(1024, 4096), _Input((1024,), 4096)


def _smooth_grid(noise: Tensor) -> Tensor:
    steps = torch.linspace(-1, 1, noise.size(1)).to(noise.device)
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1) + noise * 0.02


def _ctc(scores: Tensor, targets: Tensor) -> Tensor:
    count, steps = scores.shape[:2]
    return functional.ctc_loss(scores.transpose(0, 1).log_softmax(2), targets + 1, [steps] * count, [60] * count)  # type: ignore[arg-type]


def _resized(mode: str, factor: float, **options: bool) -> Callable[[Tensor], Tensor]:
    return lambda x: functional.interpolate(x, scale_factor=factor, mode=mode, **options)


_OPERATORS = {
    "pointwise: where": _Operator(torch.where, [_MASK, _MATRIX, _MATRIX]),
    "pointwise: pow": _Operator(torch.pow, [_POSITIVE, _SHORT]),
    "pointwise: sin": _Operator(torch.sin, [_MATRIX]),
    "pointwise: log": _Operator(torch.log, [_POSITIVE]),
    "pointwise: integer remainder": _Operator(lambda x: x % 7, [_PLACES]),
    "activation: silu": _Operator(functional.silu, [_MATRIX], both_ways=True),
    "activation: softplus": _Operator(functional.softplus, [_MATRIX], both_ways=True),
    "special: erfinv": _Operator(torch.erfinv, [_UNIT], 1e-4),
    "special: digamma": _Operator(torch.digamma, [_POSITIVE]),
    "special: lgamma": _Operator(torch.lgamma, [_POSITIVE]),
    "special: i0e": _Operator(special.i0e, [_SHORT]),
    "reduction: var": _Operator(lambda x: x.var(1), [_MATRIX]),
    "reduction: argmax": _Operator(lambda x: x.argmax(1), [_MATRIX]),
    "reduction: logsumexp": _Operator(lambda x: x.logsumexp(1), [_MATRIX]),
    "norm: batch": _Operator(lambda x: functional.batch_norm(x, None, None, training=True), [_IMAGES], both_ways=True),
    "norm: group": _Operator(lambda x: functional.group_norm(x, 8), [_IMAGES], both_ways=True),
    "scan: cumsum of rows": _Operator(lambda x: x.cumsum(1), [_MATRIX], on_gpus=True),
    "scan: cumsum of columns": _Operator(lambda x: x.cumsum(0), [_MATRIX]),
    "scan: cumsum of one line": _Operator(lambda x: x.cumsum(0), [_LINE], 1e-4, on_gpus=True),
    "scan: cummax": _Operator(lambda x: x.cummax(1), [_MATRIX]),
    "scan: logcumsumexp": _Operator(lambda x: x.logcumsumexp(1), [_x(512, 2048)]),
    "sort: one line": _Operator(lambda x: x.sort(stable=True), [_SHORT], on_gpus=True),
    "sort: integers": _Operator(lambda x: x.sort(stable=True), [_Input((1 << 20,), 1 << 20)]),
    "sort: long rows": _Operator(lambda x: x.sort(stable=True), [_x(512, 2048)], on_gpus=True),
    "sort: short rows": _Operator(lambda x: x.sort(stable=True), [_x(32768, 32)]),
    "select: top 50 of 50,257": _Operator(lambda x: x.topk(50).values, [_x(64, 50257)], on_gpus=True),
    "select: top 4 of 64": _Operator(lambda x: x.topk(4).values, [_x(16384, 64)]),
    "select: median": _Operator(lambda x: x.median(1).values, [_x(512, 2048)]),
    "search: bucketize": _Operator(lambda x, edges: torch.bucketize(x, edges), [_SHORT, _x(4096, change=torch.msort)]),
    "count: unique": _Operator(lambda x: x.unique(return_counts=True), [_Input((1 << 20,), 1 << 16)]),
    "count: histc": _Operator(lambda x: x.histc(128, -4, 4), [_LINE], 1e-4),
    "count: bincount": _Operator(torch.bincount, [_Input((1 << 22,), 1000)]),
    "mask: nonzero": _Operator(torch.nonzero, [_MASK]),
    "mask: select": _Operator(torch.masked_select, [_MATRIX, _MASK]),
    "mask: scatter": _Operator(torch.masked_scatter, [_MATRIX, _MASK, _MATRIX]),
    "gather: elements": _Operator(lambda x, at: x.gather(1, at), [_MATRIX, _PLACES]),
    "gather: rows": _Operator(lambda table, at: table[at], [_TABLE, _TOKENS]),
    "scatter: add elements": _Operator(lambda x, at: x.scatter_add(1, at, x), [_MATRIX, _PLACES], on_gpus=True),
    "scatter: add rows": _Operator(
        lambda table, at, rows: table.index_add(0, at, rows), [_TABLE, _TOKENS, _x(16384, 256)], on_gpus=True
    ),
    "embedding: plain": _Operator(
        lambda table, at: functional.embedding(at, table), [_TABLE, _TOKENS], both_ways=True, on_gpus=True
    ),
    "embedding: bags": _Operator(
        lambda table, at: functional.embedding_bag(at.view(-1, 16), table), [_TABLE, _TOKENS], both_ways=True
    ),
    "layout: cat": _Operator(lambda x, y: torch.cat([x, y], 1), [_MATRIX, _MATRIX]),
    "layout: flip": _Operator(lambda x: x.flip(1), [_MATRIX]),
    "layout: roll": _Operator(lambda x: x.roll(5, 1), [_MATRIX]),
    "layout: tril": _Operator(torch.tril, [_MATRIX]),
    "layout: reflection pad": _Operator(lambda x: functional.pad(x, [2] * 4, "reflect"), [_IMAGES], both_ways=True),
    "layout: unfold": _Operator(lambda x: functional.unfold(x, 3, padding=1), [_x(4, 32, 56, 56)], both_ways=True),
    "pool: max": _Operator(lambda x: functional.max_pool2d(x, 3, 2, 1), [_IMAGES], both_ways=True),
    "pool: average": _Operator(lambda x: functional.avg_pool2d(x, 2), [_IMAGES], both_ways=True),
    "pool: adaptive average": _Operator(lambda x: functional.adaptive_avg_pool2d(x, 30), [_IMAGES], both_ways=True),
    "pool: adaptive max": _Operator(lambda x: functional.adaptive_max_pool2d(x, 30), [_IMAGES], both_ways=True),
    "resize: nearest": _Operator(_resized("nearest", 2), [_x(8, 32, 56, 56)], both_ways=True),
    "resize: bilinear": _Operator(_resized("bilinear", 2), [_x(8, 32, 56, 56)], both_ways=True, on_gpus=True),
    "resize: bicubic, smoothed": _Operator(_resized("bicubic", 0.5, antialias=True), [_IMAGES]),
    "resize: trilinear": _Operator(_resized("trilinear", 0.75), [_VOLUMES], 1e-4),
    "grid sample": _Operator(
        lambda x, grid: functional.grid_sample(x, grid, align_corners=False),
        [_IMAGES, _x(8, 112, 112, 2, change=_smooth_grid)],
        1e-4,
        both_ways=True,
        on_gpus=True,
    ),
    "loss: cross entropy": _Operator(functional.cross_entropy, [_LOGITS, _LABELS], both_ways=True),
    "loss: binary": _Operator(functional.binary_cross_entropy_with_logits, [_SHORT, _UNIT], both_ways=True),
    "loss: ctc": _Operator(_ctc, [_x(16, 400, 32), _Input((16, 60), 31)], 2e-3, both_ways=True, on_gpus=True),
    "distance: cdist": _Operator(lambda x, y: torch.cdist(x, y, 1), [_x(512, 64), _x(512, 64)], both_ways=True),
    "random: normal": _Operator(lambda x: torch.empty_like(x).normal_(1), [_LINE], mean=1),
    "random: dropout": _Operator(lambda x: functional.dropout(torch.ones_like(x)), [_LINE], mean=1),
    "random: gamma": _Operator(torch._standard_gamma, [_UNIT], mean=0.5),
    "random: poisson": _Operator(torch.poisson, [_x(1 << 20, change=lambda x: x.sigmoid() * 20)], mean=10),
    "random: permutation": _Operator(lambda x: torch.randperm(len(x), device=x.device) / len(x), [_SHORT], mean=0.5),
    "random: multinomial": _Operator(
        lambda x: torch.multinomial(x, 1024, True) / 2048, [_x(512, 2048, change=torch.sigmoid)], mean=0.5
    ),
}


def _row(name: str, operator: _Operator, large: bool) -> Row:
    def prepare(device: torch.device) -> Case:
        inputs = [each.on(device, seed, large) for seed, each in enumerate(operator.inputs)]
        if (mean := operator.mean) is not None:
            return Case(lambda: operator.function(*inputs), lambda drawn: abs(drawn.cpu().mean().item() / mean - 1))
        if not operator.both_ways:
            return Case(lambda: operator.function(*inputs))
        weights = normal(*operator.function(*inputs).shape, seed=7, device=device)
        inputs[0].requires_grad_()

        def run() -> Sequence[Tensor]:
            output = operator.function(*inputs)
            return output, *torch.autograd.grad(output, inputs[0], weights)

        return Case(run)

    tolerance = operator.tolerance if operator.mean is None else 0.01
    return Row(name + ", both ways" * operator.both_ways, prepare, "ms", tolerance=tolerance)


def rows(large: bool) -> Iterator[Row]:
    return (_row(name, operator, large) for name, operator in _OPERATORS.items() if operator.on_gpus or not large)
