"""The known answers of sparse products, and of conjugate gradients."""

import numpy as np

from anygpu.compiler.expressions import Storage
from anygpu.families.family import Answers, Family
from anygpu.families.sparse import build, descent, settings
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, float32, int32
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.device import Device
from anygpu.runtime.findings import FUSED_DESCENT

_HEIGHT, _WIDTH, _DEPTH = 301, 203, 20


def _products(device: Device) -> float:
    """With a vector and with a matrix, and sampled at the matrix's entries. No row is long enough to be cut."""
    trial = Trial(device)
    graph = trial.graph

    def given(numbers: np.ndarray, dtype: DType = float32) -> Storage:
        return graph.place(trial.given(numbers, dtype)).storage

    matrix = trial.normal(_HEIGHT, _WIDTH) * (trial.random.random((_HEIGHT, _WIDTH)) < 0.1)
    vector, left, right = trial.normal(_WIDTH, 1), trial.normal(_HEIGHT, _DEPTH), trial.normal(_WIDTH, _DEPTH)
    rows, columns = map(np.ascontiguousarray, matrix.nonzero())
    starts, total = np.searchsorted(rows, np.arange(_HEIGHT + 1)), len(rows) + _HEIGHT
    cost = settings.share_cost(total, graph.capabilities)
    firsts = np.searchsorted(starts[:-1] + np.arange(_HEIGHT), np.arange(0, total + cost, cost))
    level = build.Level(given(starts, int32), None, given(np.stack([firsts, starts[firsts]], 1), int32), 0)
    results = trial.blank(_HEIGHT, 1), trial.blank(_HEIGHT, _DEPTH), trial.blank(len(rows))
    *products, samples = (graph.place(node).storage for node in results)
    sparse = build.SparseMatrix([level], given(columns, int32), given(matrix[rows, columns]))
    for dense, result in zip((vector, right), products, strict=True):
        build.product(graph, sparse, given(dense), dense.shape[1], result)
    build.sampled_product(graph, given(rows, int32), sparse.columns, given(left), given(right), samples, _DEPTH)
    return compare(trial.run(*results), [matrix @ vector, matrix @ right, (left @ right.T)[rows, columns]])


def _descent(device: Device) -> float | None:
    """Solves a system of five bands, given as bands and by rows."""
    size, offsets, trial = 2 * _HEIGHT, (-_DEPTH, -1, 0, 1, _DEPTH), Trial(device)
    if not settings.descends(size, device.capabilities):
        return None

    def given(numbers: np.ndarray, dtype: DType = float32) -> Storage:
        return trial.graph.place(trial.given(np.ascontiguousarray(numbers), dtype)).storage

    parts = [np.eye(size, k=offset) * (-1 if offset else 6) for offset in offsets]
    matrix, start = np.sum(parts, 0), np.zeros((descent.VECTORS, size))
    start[descent.RESIDUAL], (rows, columns) = trial.normal(size), matrix.nonzero()
    indices = np.searchsorted(rows, np.arange(size + 1)), columns
    by_rows = [given(matrix[rows, columns]), *(given(each, int32) for each in indices)]
    results = trial.given(start), trial.given(start)
    for vectors, form in zip(results, (([given(np.sum(parts, 2))], offsets), (by_rows, None)), strict=True):
        state = given(np.zeros(settings.descent_numbers(size, device.capabilities)))
        build.descent_step(trial.graph, trial.graph.place(vectors).storage, state, *form, None, 1e-10)
    launch = trial.compile()
    for _ in range(30):
        launch()
    solution = np.linalg.solve(matrix, start[descent.RESIDUAL])
    return compare([trial.read(each)[descent.SOLUTION] for each in results], [solution, solution])


_PRODUCTS = {"sparse products": KnownAnswer(_products)}
_DESCENT = {"conjugate gradients": KnownAnswer(_descent, (FUSED_DESCENT,))}


def _first_use(capabilities: Capabilities, call: KernelCall) -> Answers:
    return _DESCENT if call.function in (descent.descend, descent.turn) else _PRODUCTS


SPARSE = Family(
    "sparse", lambda capabilities: _PRODUCTS | _DESCENT if capabilities.parallel_groups else _PRODUCTS, _first_use
)
