"""Fourier transforms, and convolutions with about 1,000 taps. Errors are against float64, on a part of the result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch.nn import functional

from benchmarks.inputs import normal
from benchmarks.row import Case, Row


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(actual.cpu() - expected) / torch.linalg.vector_norm(expected))


def _transform(name: str, batch: int, *lengths: int, dtype: torch.dtype = torch.float32) -> Row:
    function, is_real = getattr(torch.fft, name), name.startswith("r")

    def prepare(device: torch.device) -> Case:
        numbers = normal(batch, *lengths, *[2] * (not is_real), dtype=dtype, device=device)
        if name == "irfft":
            # A real signal's first and last coefficients are real. Libraries differ in what they make of others.
            numbers[:, :: lengths[-1] - 1, 1] = 0
        x = numbers if is_real else torch.view_as_complex(numbers)
        options = {"dim": (1, 2, 3)} if name == "fftn" else {}

        def error(result: torch.Tensor) -> float:
            wide = x[-1:].cpu().to(torch.float64 if is_real else torch.complex128)
            return _relative_error(result[-1:], function(wide, **options))

        return Case(lambda: function(x, **options), error)

    size = " x ".join(map(str, lengths))
    return Row(f"{name} {batch} of {size}" + " float64" * (dtype is torch.float64), prepare, "ms", tolerance=1e-6)


def _convolution(signal: Sequence[int], filters: Sequence[int], *, backward: bool = False) -> Row:
    groups = signal[1] // filters[1]

    def prepare(device: torch.device) -> Case:
        x = normal(*signal, device=device).requires_grad_(backward)
        weight = normal(*filters, seed=1, device=device).requires_grad_(backward)
        gradient = normal(signal[0], filters[0], signal[2] - filters[2] + 1, seed=2, device=device)

        def run() -> list[torch.Tensor]:
            output = functional.conv1d(x, weight, groups=groups)
            gradients = torch.autograd.grad(output, (x, weight), gradient) if backward else ()
            return [each.detach()[-1:] for each in (output, *gradients)]

        return Case(run)

    channels = f"depthwise {groups}" if groups > 1 else f"{signal[1]}-{filters[0]}"
    name = f"conv1d {filters[2]} taps, {channels}, {signal[0]} of {signal[2]}" + ", both ways" * backward
    # The peers' direct sums have up to 250,000 terms.
    return Row(name, prepare, "ms", tolerance=1e-4)


def rows(large: bool) -> Iterator[Row]:
    elements = 1 << (26 if large else 20)
    for length in (64, 1000, 1024, 4096, 16384, 1009):
        yield _transform("fft", elements // length, length)
    yield _transform("fft", 16 if large else 1, 1 << 20)
    yield _transform("fft", elements // 2048, 1024, dtype=torch.float64)
    yield _transform("rfft", elements // 512, 1024)
    yield _transform("irfft", elements // 512, 513)
    yield _transform("fft2", 16 if large else 1, 1024, 1024)
    yield _transform("rfft2", 256 if large else 16, 256, 256)
    if large:
        yield _convolution((16, 64, 16384), (64, 64, 1025))
        yield _convolution((16, 64, 16384), (64, 64, 1025), backward=True)
        yield _convolution((16, 256, 16384), (256, 1, 1025))
        return
    yield _transform("fft", 1, 10 << 20)
    yield _transform("fftn", 1, 128, 128, 128)
    yield _transform("rfft", 32, 65536)
    yield _transform("rfft", 1024, 1001)
    for backward in (False, True):
        yield _convolution((4, 16, 16384), (16, 16, 1000), backward=backward)
        yield _convolution((4, 32, 16384), (32, 1, 1000), backward=backward)
    yield _convolution((1, 1, 1 << 20), (1, 1, 1000))
