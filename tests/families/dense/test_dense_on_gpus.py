"""The GPU schedules of dense linear algebra: under Oclgrind, and through the vendors' compilers."""

import functools
import re
from dataclasses import replace

import offline
import pytest
import torch
from oclgrind import needs_oclgrind, run_under_oclgrind
from support import assert_matches_cpu

from anygpu.compiler.graph import Graph
from anygpu.compiler.steps import Handwritten
from anygpu.families.dense import lu, qr, spectral, triangular
from anygpu.families.dense.builder import Builder
from anygpu.families.dense.settings import Sizes
from anygpu.lang.dtypes import float32, float64, int32

pytestmark = pytest.mark.slow


def _sources(capabilities, dtype, parts, rows):
    builder = Builder(Graph(capabilities), dtype, parts)
    a, pivots = builder.empty(1, rows, 16), builder.empty(1, 16, 1, int32)
    qr.qr_explicit(builder, a, builder.empty(1, 16, 16), builder.empty(1, rows, 16))
    lu.lu_factor(builder, a, pivots, pivots, "rows")
    triangular.cholesky(builder, a[:16], pivots)
    square, column = builder.empty(1, rows, rows), builder.empty(1, rows, 1)
    triangular.cholesky(builder, square[:100, :100], pivots)
    spectral.tridiagonalise(builder, square, square, column, *[builder.empty(1, rows, 1, dtype)] * 2, square)
    calls = {step.call.key: step.call for step in builder.graph.steps if isinstance(step, Handwritten)}
    return [call.source(capabilities) for call in calls.values()]


@pytest.mark.parametrize("rows", [100, 1000, 4000, 10000])
@pytest.mark.parametrize(("dtype", "parts"), [(float32, 1), (float32, 2), (float64, 2)], ids=str)
def test_every_team_fits_its_device(dtype, parts, rows):
    """Tracing a kernel checks its local memory, its group and its arguments against the limits."""
    for capabilities in (replace(offline.GENERIC, float64=True), offline.nvidia((8, 0)), offline.nvidia((9, 0))):
        assert _sources(capabilities, dtype, parts, rows)


def test_the_panels_keep_to_registers():
    for source in _sources(offline.nvidia((9, 0)), float32, 1, 4096):
        # The driver passes on the group's size, which limits the registers. Clang does not.
        size = re.search(r"reqd_work_group_size\((\d+)", source)[1]
        assembly = re.sub(r"(\.entry[^)]*\))", rf"\1\n.reqntid {size}", offline.ptx(source, "sm_90"))
        assert offline.ptxas_spills(assembly, "sm_90a") == 0


def test_large_updates_are_multiplied_apart(monkeypatch):
    monkeypatch.setattr(Sizes, "multiplies_apart", lambda *_: True)
    triangle, sides = torch.randn(71, 71).tril() + 20 * torch.eye(71), torch.randn(71, 37)
    solve = functools.partial(torch.linalg.solve_triangular, upper=False)
    assert_matches_cpu(solve, triangle, sides, gradients=False)


@needs_oclgrind
def test_no_races_and_no_stray_accesses():
    source = """
L, r = torch.linalg, torch.randn
square = r(11, 11)
positive = square @ square.T + torch.eye(11)
check(L.qr, r(13, 11))
check(L.lu_factor, r(13, 11))
check(L.cholesky, positive)
check(L.solve, positive, r(11, 2))
check(lambda a: L.eigh(a)[1].abs(), positive, tolerance=1e-3)
check(lambda a: L.svd(a)[0].abs(), square, tolerance=1e-3)
check(L.svdvals, square)
check(L.svdvals, r(2, 3, 3))
check(lambda a, b: L.ldl_solve(*L.ldl_factor(a), b), square[:6, :6], r(6, 1), tolerance=1e-3)
check(lambda a: L.eig(a)[0].abs().sum(), square[:5, :5])
"""
    assert run_under_oclgrind(source, "minimal") == []


@needs_oclgrind
@pytest.mark.exhaustive
def test_no_races_among_workgroups_that_hold_their_work():
    source = """
from anygpu.families.dense.settings import Sizes
from anygpu.families.dense.kernels.cholesky import Tiling
from anygpu.families.dense.kernels.team import Holding
Sizes.tiling = lambda *_: Tiling(8, 2)
Sizes.holding = lambda *_: Holding(64, 2, 8)
L, r = torch.linalg, torch.randn
square = r(53, 53)
positive = square @ square.T / 53 + torch.eye(53)
check(L.cholesky, positive)
check(L.lu_factor, r(70, 19))
check(L.lu_factor, r(2, 11, 45))
check(lambda a: L.eigh(a)[1].abs(), positive[:34, :34], tolerance=1e-3)
"""
    assert run_under_oclgrind(source, "minimal") == []
