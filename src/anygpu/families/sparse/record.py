"""The known answer of sparse products."""

import numpy as np

from anygpu.compiler.expressions import Storage
from anygpu.families.family import Family
from anygpu.families.sparse import build, settings
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.dtypes import DType, float32, int32
from anygpu.runtime.device import Device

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


SPARSE = Family("sparse", lambda capabilities: {"sparse products": KnownAnswer(_products)})
