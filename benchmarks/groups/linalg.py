"""Dense factorisations. A row's error is its residual, seen through random vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.inputs import normal
from benchmarks.row import Case, Row

Tensor = torch.Tensor


class _Operation(NamedTuple):
    run: Callable[[Tensor], Any]
    #: The matrices whose product is the input, from the results on the CPU.
    factors: Callable[..., Sequence[Tensor]]
    is_positive: bool = False


_OPERATIONS = {
    "qr": _Operation(torch.linalg.qr, lambda q, r: (q, r)),
    "cholesky": _Operation(lambda a: [torch.linalg.cholesky(a)], lambda factor: (factor, factor.mH), True),
    "lu": _Operation(torch.linalg.lu_factor, torch.lu_unpack),
    "eigh": _Operation(torch.linalg.eigh, lambda w, v: (v * w[..., None, :], v.mH), True),
    "svd": _Operation(lambda a: torch.linalg.svd(a, False), lambda u, s, vh: (u * s[..., None, :], vh)),
}


def _residual(a: Tensor, factors: Sequence[Tensor]) -> float:
    wide = torch.promote_types(a.dtype, torch.float64)
    product = normal(a.shape[-1], 2, seed=2).to(wide)
    exact = a.to(wide) @ product
    for factor in reversed(factors):
        product = factor.to(wide) @ product
    return float((product - exact).norm() / exact.norm())


def _row(name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Row:
    operation = _OPERATIONS[name]

    def prepare(device: torch.device) -> Case:
        host = normal(*shape, dtype=dtype)
        if operation.is_positive:
            host = host + host.mH + torch.eye(shape[-1]) * (4 * shape[-1] ** 0.5 + 8)
        a = host.to(device)
        return Case(
            lambda: operation.run(a), lambda _: _residual(host, operation.factors(*(x.cpu() for x in operation.run(a))))
        )

    sizes = f"{shape[0]} of " * (len(shape) > 2) + "x".join(map(str, shape[-2:]))
    tolerance = 2e-4 if dtype.to_real() is torch.float32 else 1e-12
    return Row(f"{name} {sizes} {str(dtype).removeprefix('torch.')}", prepare, "ms", tolerance=tolerance)


def rows(large: bool) -> Iterator[Row]:
    if large:
        yield from (_row("qr", *shape) for shape in ((4096, 4096), (262144, 256), (1024, 64, 64)))
        yield from (_row(name, 4096, 4096) for name in ("cholesky", "lu"))
        yield from (_row(name, 1024, 1024) for name in ("eigh", "svd"))
        return
    for name in ("qr", "cholesky", "lu"):
        yield from (_row(name, size, size) for size in (200, 512, 1024, 2000))
        yield from (_row(name, 1024, 1024, dtype=dtype) for dtype in (torch.float64, torch.complex64))
        yield _row(name, 1024, 64, 64)
    yield _row("qr", 32768, 128)
    for name in ("eigh", "svd"):
        yield from (_row(name, *shape) for shape in ((100, 100), (1000, 1000), (4096, 3, 3)))
