"""`grid_sample` in two and three dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anygpu.backend.library import aten
from anygpu.backend.operators.own_operators import primitive
from anygpu.backend.operators.scattering import summed_lines
from anygpu.backend.operators.table import Call, decomposes, require
from anygpu.compiler.graph import Node
from anygpu.families.sampling import build
from anygpu.families.sampling.grid_sampling import MODES


def _lower_sampled(call: Call, x: Node, grid: Node, settings: Sequence[int]) -> Node:
    output = call.empty(call.result)
    build.sample(x, grid, output, settings)
    return output


@primitive(_lower_sampled)
def _sampled(x: Tensor, grid: Tensor, settings: list[int]) -> Tensor:
    return x.new_empty(*x.shape[:2], *grid.shape[1:-1])


def _lower_grid_gradient(call: Call, gradient: Node, x: Node, grid: Node, settings: Sequence[int]) -> Node:
    result = call.empty(call.result)
    build.grid_gradient(gradient, x, grid, result, settings)
    return result


@primitive(_lower_grid_gradient)
def _grid_gradient(gradient: Tensor, x: Tensor, grid: Tensor, settings: list[int]) -> Tensor:
    return grid.new_empty(grid.shape)


def _lower_grid_taps(call: Call, x: Node, grid: Node, settings: Sequence[int]) -> tuple[Node, Node]:
    places, weights = map(call.empty, call.result)
    build.list_taps(x, grid, places, weights, settings)
    return places, weights


@primitive(_lower_grid_taps)
def _grid_taps(x: Tensor, grid: Tensor, settings: list[int]) -> tuple[Tensor, Tensor]:
    shape = len(x), math.prod(grid.shape[1:-1]), list(MODES.values())[settings[0]] ** grid.size(-1)
    places = x.new_empty(shape, dtype=torch.int32 if math.prod(x.shape[2:]) < 2**31 else torch.int64)
    return places, x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))


def _require_valid(rank: int, x: Tensor, grid: Tensor, mode: int, padding: int) -> None:
    require(x.ndim == grid.ndim == rank + 2 and len(x) == len(grid) and grid.size(-1) == rank and all(x.shape[2:]))
    require(x.is_floating_point() and x.dtype == grid.dtype and mode in range(3) and padding in range(3))


def _forward(rank: int, x: Tensor, grid: Tensor, mode: int, padding: int, aligns_corners: bool) -> Tensor:
    _require_valid(rank, x, grid, mode, padding)
    return _sampled(x, grid, [mode, padding, int(aligns_corners)])


def _backward(
    rank: int,
    gradient: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    aligns_corners: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor]:
    _require_valid(rank, x, grid, mode, padding)
    require(gradient.shape == (*x.shape[:2], *grid.shape[1:-1]) and gradient.dtype == x.dtype)
    settings, of_image = [mode, padding, int(aligns_corners)], None
    if wanted[0]:
        places, weights = _grid_taps(x, grid, settings)
        points = torch.arange(places.size(1), dtype=places.dtype, device=x.device)[:, None].expand(places.shape)
        lines, size = gradient.flatten(2).mT, math.prod(x.shape[2:])
        sums = summed_lines(lines, places.flatten(1), size, points.flatten(1), weights.flatten(1))
        of_image = sums.mT.to(x.dtype).contiguous().view(x.shape)
    return of_image, _grid_gradient(gradient, x, grid, settings) if wanted[1] else torch.zeros_like(grid)


for _rank in (2, 3):
    decomposes(getattr(aten, f"grid_sampler_{_rank}d").default)(functools.partial(_forward, _rank))
    decomposes(getattr(aten, f"grid_sampler_{_rank}d_backward").default)(functools.partial(_backward, _rank))
