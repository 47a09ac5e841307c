"""The known answers of resampling and grid sampling."""

from __future__ import annotations

import numpy as np

from anygpu.families.family import Answers, Family
from anygpu.families.sampling import build, grid_sampling
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.device import Device


def tents(places: np.ndarray, length: int) -> np.ndarray:
    """For each place, the weights of linear interpolation over `length` elements."""
    return np.maximum(0, 1 - np.abs(places[..., None] - np.arange(length)))


def _resampling(device: Device) -> float:
    """Stretches an axis linearly from 13 elements to 31."""
    trial = Trial(device)
    x, result = trial.normal(3, 13, 37), trial.blank(3, 31, 37)
    build.resample(trial.given(x), result, 1, "linear", 12 / 30, 0, transposed=False)
    return compare(trial.run(result), [tents(np.linspace(0, 12, 31), 13) @ x])


def _grid_sampling(device: Device) -> float:
    """Reads an image bilinearly, at points of which some lie outside it."""
    trial = Trial(device)
    image, points, result = trial.normal(2, 3, 9, 11), trial.normal(2, 1, 67, 2), trial.blank(2, 3, 1, 67)
    build.sample(trial.given(image), trial.given(points), result, (0, 0, 1))
    across, down = (tents((points[..., axis] + 1) / 2 * (size - 1), size) for axis, size in enumerate((11, 9)))
    return compare(trial.run(result), [np.einsum("ncyx,nuvy,nuvx->ncuv", image, down, across)])


_RESAMPLING, _GRID = {"resampling": KnownAnswer(_resampling)}, {"grid sampling": KnownAnswer(_grid_sampling)}


def _first_use(_: Capabilities, call: KernelCall) -> Answers:
    return _GRID if call.arguments[0].__module__ == grid_sampling.__name__ else _RESAMPLING


SAMPLING = Family("sampling", lambda capabilities: _RESAMPLING | _GRID, _first_use)
