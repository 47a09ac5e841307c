"""The known answer of the factorisations."""

import numpy as np

from anygpu.families.dense import lu, qr, triangular
from anygpu.families.dense.builder import Builder, Matrix
from anygpu.families.family import Family
from anygpu.families.matmul.record import fast_paths
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.dtypes import float32, int32
from anygpu.runtime.device import Device

_SIZE = 45


def _factorisations(device: Device) -> float:
    """Checks Cholesky's factor, a solution by LU, and the triangle of QR."""
    trial = Trial(device)
    root, sides, builder = trial.normal(_SIZE, _SIZE), trial.normal(_SIZE, 3), Builder(trial.graph, float32, 1)
    a = (root @ root.T / _SIZE + np.eye(_SIZE)).astype(np.float32).astype(np.float64)
    nodes = [trial.given(np.asfortranarray(each)) for each in (np.tril(a), sides, np.zeros_like(a), a, a)]
    factor, solution, triangle, for_lu, for_qr = (
        Matrix(trial.graph.place(node).storage, 0, (1, *node.shape), (0, *node.strides)) for node in nodes
    )
    info, pivots = builder.empty(1, 1, 1, int32), builder.empty(1, _SIZE, 1, int32)
    triangular.cholesky(builder, factor, info)
    lu.lu_factor(builder, for_lu, pivots, info, "rows")
    lu.lu_solve(builder, for_lu, pivots, solution, transposed=False, conjugated=False)
    qr.qr_explicit(builder, for_qr, triangle)
    *actual, r = trial.run(*nodes[:3])
    return compare([*actual, np.abs(r)], [np.linalg.cholesky(a), np.linalg.solve(a, sides), np.abs(np.linalg.qr(a)[1])])


DENSE = Family(
    "dense", lambda capabilities: {"factorisations": KnownAnswer(_factorisations, fast_paths(capabilities, float32))}
)
