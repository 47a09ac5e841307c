"""The known answers of the factorisations."""

from dataclasses import replace
from functools import partial

import numpy as np

from anygpu.compiler.graph import Node
from anygpu.families.dense import lu, qr, spectral, triangular
from anygpu.families.dense.builder import STEP, Builder, Matrix
from anygpu.families.dense.kernels import held_reduction, secular
from anygpu.families.dense.kernels.cholesky import cholesky_tiles
from anygpu.families.dense.kernels.held_strips import eliminate_strip
from anygpu.families.dense.settings import Sizes
from anygpu.families.family import Answers, Family
from anygpu.families.matmul.record import fast_paths
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import float32, int32
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.device import Device
from anygpu.runtime.findings import HELD_FACTORISATIONS, STEPS_IN_TURN

_SIZE = 45


def _given(trial: Trial, *arrays: np.ndarray) -> tuple[list[Node], list[Matrix]]:
    nodes = [trial.given(np.asfortranarray(each)) for each in arrays]
    return nodes, [Matrix(trial.graph.place(node).storage, 0, (1, *node.shape), (0, *node.strides)) for node in nodes]


def _positive(trial: Trial, size: int) -> np.ndarray:
    root = trial.normal(size, size)
    return (root @ root.T / size + np.eye(size)).astype(np.float32).astype(np.float64)


def _factorisations(device: Device) -> float:
    """Checks Cholesky's factor, a solution by LU, and the triangle of QR, by the schedules that serve any size."""
    trial = Trial(device)
    a, sides, builder = _positive(trial, _SIZE), trial.normal(_SIZE, 3), Builder(trial.graph, float32, 1)
    general = replace(device.capabilities, turned_off=device.capabilities.turned_off | {HELD_FACTORISATIONS})
    builder.sizes = Sizes(general, float32, 1)
    nodes, (factor, solution, triangle, for_lu, for_qr) = _given(trial, np.tril(a), sides, np.zeros_like(a), a, a)
    info, pivots = builder.empty(1, 1, 1, int32), builder.empty(1, _SIZE, 1, int32)
    triangular.cholesky(builder, factor, info)
    lu.lu_factor(builder, for_lu, pivots, info, "rows")
    lu.lu_solve(builder, for_lu, pivots, solution, transposed=False, conjugated=False)
    qr.qr_explicit(builder, for_qr, triangle)
    *actual, r = trial.run(*nodes[:3])
    return compare([*actual, np.abs(r)], [np.linalg.cholesky(a), np.linalg.solve(a, sides), np.abs(np.linalg.qr(a)[1])])


def _cholesky_in_tiles(device: Device) -> float:
    trial = Trial(device)
    a, builder = _positive(trial, 230), Builder(trial.graph, float32, 1)
    nodes, (factor,) = _given(trial, np.tril(a))
    triangular.cholesky(builder, factor, builder.empty(1, 1, 1, int32))
    return compare(trial.run(*nodes), [np.linalg.cholesky(a)])


def _lu_in_strips(device: Device, rows: int) -> float:
    """Shuffles the rows of a product whose pivots are beyond doubt."""
    trial = Trial(device)
    lower = np.tril(trial.random.uniform(-0.2, 0.2, (rows, _SIZE)), -1) + np.eye(rows, _SIZE)
    upper, builder = np.triu(trial.normal(_SIZE, _SIZE)) + 10 * np.eye(_SIZE), Builder(trial.graph, float32, 1)
    a = trial.random.permutation(lower @ upper)
    nodes, (factors, ordered) = _given(trial, a, a)
    pivots = builder.empty(1, _SIZE, 1, int32)
    lu.lu_factor(builder, factors, pivots, builder.empty(1, 1, 1, int32), "rows")
    lu.permute(builder, ordered, pivots)
    packed, moved = trial.run(*nodes)
    found = np.triu(packed[:_SIZE])
    return compare([found, (np.tril(packed, -1) + np.eye(rows, _SIZE)) @ found], [upper, moved])


def _eigenvalues(device: Device) -> float:
    """Checks a symmetric matrix's eigenvalues, and the eigenvectors of its tridiagonal form."""
    trial, size = Trial(device), 250 if device.capabilities.is_real_gpu else _SIZE
    a, builder = _positive(trial, size) / 2, Builder(trial.graph, float32, 1)
    blanks = (np.zeros((size, columns)) for columns in (size, 1, 1, 1, 2, 1, size))
    nodes, (work, v, tau, diagonal, couplings, products, values, vectors) = _given(trial, a, *blanks)
    runs = spectral.tridiagonalise(builder, work, v, tau, diagonal, couplings, products)
    spectral.tridiagonal_vectors(builder, diagonal, couplings, values, vectors)
    launch = trial.compile(numbers=[STEP])
    for step in range(runs):
        launch(step)
    on, beside, found, basis = (trial.read(nodes[position]) for position in (3, 4, 6, 7))
    tridiagonal = np.diag(on[:, 0]) + np.diag(beside[1:, 0], 1) + np.diag(beside[1:, 0], -1)
    return compare([found[:, 0], basis * found.T @ basis.T], [np.linalg.eigvalsh(a), tridiagonal])


def _general(capabilities: Capabilities) -> Answers:
    return {"factorisations": KnownAnswer(_factorisations, fast_paths(capabilities, float32))}


def _strips(rows: int) -> Answers:
    return {f"LU of {rows} rows": KnownAnswer(partial(_lu_in_strips, rows=rows), (HELD_FACTORISATIONS,))}


def _spectral(capabilities: Capabilities) -> Answers:
    turns = [STEPS_IN_TURN] * Sizes(capabilities, float32, 1).takes_turns
    return {"tridiagonal forms": KnownAnswer(_eigenvalues, (*turns, HELD_FACTORISATIONS))}


_TILES = {"Cholesky in tiles": KnownAnswer(_cholesky_in_tiles, (HELD_FACTORISATIONS,))}


def _known_answers(capabilities: Capabilities) -> Answers:
    if not capabilities.parallel_groups:
        return _general(capabilities)
    return {**_general(capabilities), **_TILES, **_strips(1024), **_spectral(capabilities)}


def _first_use(capabilities: Capabilities, call: KernelCall) -> Answers:
    """Where it can, the answer that runs the call's own program."""
    if call.function is cholesky_tiles:
        return _TILES
    if call.function is eliminate_strip:
        return _strips(call.group_size * call.arguments[0].rows)
    is_shared_merge = any(isinstance(each, secular.Level) and each.team.size > 1 for each in call.arguments)
    if is_shared_merge or call.function.__module__ == held_reduction.__name__:
        return _spectral(capabilities)
    return _general(capabilities)


DENSE = Family("dense", _known_answers, _first_use)
