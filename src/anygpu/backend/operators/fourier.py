"""The three operators behind `torch.fft`, one dimension at a time.

Kernels take lengths with small prime factors, short complex lines, and real lines that are even and short. Everything
else is brought to those here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from anygpu.backend import variants
from anygpu.backend.library import Function, aten
from anygpu.backend.operators.table import EXPANSIONS, dtype_of, require
from anygpu.backend.private.dispatcher import Operator, Packet
from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Node
from anygpu.families.fourier import settings
from anygpu.families.fourier.build import roots_of_unity, transform, transform_by_chirps
from anygpu.families.fourier.lines import Kind

_REAL_DTYPES = torch.float32, torch.float64


@dataclass
class Transforms:
    """Transforms of any length. Its methods run inside the tracer, on meta tensors."""

    tracer: Any
    dtype: torch.dtype
    #: Results of kernels. Each is used once, so a further transform may overwrite it.
    _spare: set[Storage] = field(default_factory=set)

    def _roots(self, steps: Tensor, order: int) -> Tensor:
        result = torch.empty(steps.shape, dtype=self.dtype.to_complex(), device="meta")
        self.tracer.define(result, roots_of_unity(self.tracer.read(steps), order, dtype_of(self.dtype)))
        return result

    def _node(self, x: Tensor) -> Node:
        return self.tracer.read(torch.view_as_real(x) if x.is_complex() else x)

    def _by_kernels(
        self, x: Tensor, dim: int, kind: Kind, length: int, forward: bool, scale: float, *tables: Tensor
    ) -> Any:
        """Transforms along `dim` to a result of `length`, or gives None if the kernels do not take such lines."""
        shape = *x.shape[:dim], length, *x.shape[dim + 1 :]
        result = x.new_empty(shape, dtype=self.dtype if kind == "to real" else self.dtype.to_complex())
        source = self._node(x)
        target = self.tracer.graph.empty((*shape, 2) if result.is_complex() else shape, source.dtype)
        place = source.placement
        # A GPU's idle teams read lines that others write.
        may_overwrite = kind == "complex" and not self.tracer.graph.capabilities.parallel_groups
        if may_overwrite and place and place.storage in self._spare and place[1:3] == target.placement[1:3]:
            target = source
        if tables:
            chirp, spectrum = map(self._node, tables)
            is_done = transform_by_chirps(source, target, dim, (chirp, spectrum), forward=forward, scale=scale)
        else:
            is_done = transform(source, target, dim, kind, forward=forward, scale=scale)
        if not is_done:
            return None
        self._spare.add(target.placement.storage)
        self.tracer.bind(result, target)
        return result

    def of_complex(self, z: Tensor, dim: int, forward: bool, scale: float = 1) -> Tensor:
        length = z.shape[dim]
        if length == 1:
            return z.clone()
        if (result := self._by_kernels(z, dim, "complex", length, forward, scale)) is not None:
            return result
        tables = self._chirps(length)
        if (result := self._by_kernels(z, dim, "complex", length, forward, scale, *tables)) is not None:
            return result
        chirp, spectrum = (table if forward else table.conj_physical() for table in tables)
        padded = pad(z.movedim(dim, -1) * chirp, (0, len(spectrum) - length))
        filtered = self.of_complex(padded, z.ndim - 1, True) * spectrum
        return (self.of_complex(filtered, z.ndim - 1, False, scale)[..., :length] * chirp).movedim(-1, dim)

    def _chirps(self, length: int) -> tuple[Tensor, Tensor]:
        """The tables of Bluestein's padded convolution, which works since 2jk = j² + k² - (k - j)²."""
        padded = settings.fast_length(2 * length - 1)

        def chirp(places: Tensor) -> Tensor:
            return self._roots(places * places % (2 * length), 2 * length)

        places = torch.arange(padded, device="meta")
        distances = torch.minimum(places, padded - places)
        taps = chirp(distances).conj_physical().masked_fill(distances >= length, 0)
        return chirp(torch.arange(length, device="meta")), self.of_complex(taps, 0, True, 1 / padded)

    def _untangled(self, z: Tensor, mirrors: Tensor, half: int, forward: bool) -> Tensor:
        """What `butterflies.untangled` does, across launches."""
        roots = self._roots(torch.arange(z.shape[-1], device="meta", dtype=torch.int32), 2 * half)
        roots, mirrors = torch.complex(roots.imag, -roots.real if forward else roots.real), mirrors.conj_physical()
        return (z + mirrors) + roots * (z - mirrors)

    def of_real(self, x: Tensor, dim: int, scale: float = 1) -> Tensor:
        half, is_odd = divmod(x.shape[dim], 2)
        if is_odd:
            return self.of_complex(x.to(self.dtype.to_complex()), dim, True, scale).narrow(dim, 0, half + 1)
        if (result := self._by_kernels(x, dim, "from real", half + 1, True, scale)) is not None:
            return result
        z = self.of_complex(self._paired(x.movedim(dim, -1)), x.ndim - 1, True, scale / 2)
        z = torch.cat([z, z[..., :1]], -1)
        return self._untangled(z, z.flip(-1), half, True).movedim(-1, dim)

    def _paired(self, x: Tensor) -> Tensor:
        is_aligned = x.stride(-1) == 1 and not any(step % 2 for step in (x.storage_offset(), *x.stride()[:-1]))
        x = x if is_aligned else x.clone(memory_format=torch.contiguous_format)
        return torch.view_as_complex(x.unflatten(-1, (-1, 2)))

    def to_real(self, z: Tensor, length: int, scale: float) -> Tensor:
        """Transforms half a spectrum, along the last dimension, back to `length` real numbers."""
        (half, is_odd), last = divmod(length, 2), z.ndim - 1
        z = z[..., : half + 1]
        if not is_odd and (result := self._by_kernels(z, last, "to real", length, False, scale)) is not None:
            return result
        places = torch.arange(half + 1, device="meta", dtype=torch.int32)
        z = torch.complex(z.real, z.imag.masked_fill((places == 0) | (2 * places == length), 0))
        if is_odd:
            return self.of_complex(torch.cat([z, z[..., 1:].flip(-1).conj_physical()], -1), last, False, scale).real
        tangled = self._untangled(z[..., :half], z[..., 1:].flip(-1), half, False)
        return torch.view_as_real(self.of_complex(tangled, last, False, scale)).flatten(-2)


def _traces(packet: Packet) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        def expansion(tracer: Any, op: Operator, *args: Any, **kwargs: Any) -> Any:
            if functional := variants.functional(op):
                return tracer.through_functional(op, functional, args, kwargs)
            with tracer:
                return function(tracer, *args)

        EXPANSIONS[packet] = expansion
        return function

    return add


def _arranged(x: Tensor, dims: Sequence[int], keeps_last: bool) -> tuple[Tensor, list[int]]:
    """`x` with the transformed dimensions innermost, as the CPU lays out its results, and the way back."""
    require(x.dtype.to_real() in _REAL_DTYPES and x.numel() and len(set(dims)) == len(dims))
    require(all(0 <= dim < x.ndim for dim in dims))
    order = sorted(range(x.ndim), key=lambda dim: (dim in dims, keeps_last and dim == dims[-1], -x.stride()[dim]))
    return x.permute(order), [order.index(dim) for dim in range(x.ndim)]


def _scale(lengths: Sequence[int], normalization: int) -> float:
    require(normalization in (0, 1, 2))
    return math.prod(lengths) ** (-normalization / 2)


def _along_the_last(transforms: Transforms, z: Tensor, dims: range, forward: bool, normalization: int) -> Tensor:
    for dim in reversed(dims):
        z = transforms.of_complex(z, dim, forward, _scale([z.shape[dim]], normalization))
    return z.contiguous()


@_traces(aten._fft_c2c)
def _complex(tracer: Any, z: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    require(z.is_complex())
    if not dims:
        return z.clone()
    z, back = _arranged(z, dims, keeps_last=False)
    transforms = Transforms(tracer, z.dtype.to_real())
    return _along_the_last(transforms, z, range(z.ndim - len(dims), z.ndim), forward, normalization).permute(back)


@_traces(aten._fft_r2c)
def _from_real(tracer: Any, x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    require(x.dtype in _REAL_DTYPES and dims)
    if not onesided:
        return _complex(tracer, x.to(x.dtype.to_complex()), dims, normalization, True)
    x, back = _arranged(x, dims, keeps_last=True)
    transforms = Transforms(tracer, x.dtype)
    z = transforms.of_real(x, x.ndim - 1, _scale(x.shape[-1:], normalization))
    return _along_the_last(transforms, z, range(z.ndim - len(dims), z.ndim - 1), True, normalization).permute(back)


@_traces(aten._fft_c2r)
def _to_real(tracer: Any, z: Tensor, dims: Sequence[int], normalization: int, length: int) -> Tensor:
    require(z.is_complex() and dims and 0 < length < 2 * z.shape[dims[-1]])
    z, back = _arranged(z, dims, keeps_last=True)
    transforms = Transforms(tracer, z.dtype.to_real())
    if len(dims) > 1:
        z = _along_the_last(transforms, z, range(z.ndim - len(dims), z.ndim - 1), False, normalization)
    return transforms.to_real(z, length, _scale([length], normalization)).contiguous().permute(back)
