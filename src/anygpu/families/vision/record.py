"""The known answers of the kernels of detectors."""

from __future__ import annotations

import numpy as np

from anygpu.families.family import Answers, Family
from anygpu.families.items import each_item
from anygpu.families.sampling.record import tents
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.families.vision import build, deformation, regions, suppression
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import int32, int64
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.device import Device


def _pooling(device: Device) -> float:
    """Pools 37 boxes in 2 by 3 bins of 2 by 2 samples, and takes the gradient."""
    trial, pooling = Trial(device), build.Pooling(regions.SAMPLED, False, 1.0, 2, False)
    image, upstream = trial.normal(1, 1, 9, 11, 16), trial.normal(37, 2, 3, 16)
    starts, sizes = trial.random.integers(8, size=(37, 2)) / 4, trial.random.integers(4, 24, size=(37, 2)) / 4
    boxes = trial.given(np.hstack([np.zeros((37, 1)), starts, starts + sizes]))
    output, gradient = trial.blank(*upstream.shape), trial.blank(*image.shape)
    build.pool(trial.given(image), boxes, pooling, output, None)
    build.image_gradient(trial.given(upstream), boxes, None, pooling, gradient)

    def weights(axis: int, bins: int, pixels: int) -> np.ndarray:
        places = starts[:, axis, None] + sizes[:, axis, None] * (np.arange(2 * bins) + 0.5) / (2 * bins)
        return np.asarray(tents(places, pixels).reshape(37, bins, 2, pixels).mean(2))

    both = np.einsum("kry,kqx->krqyx", weights(1, 2, 9), weights(0, 3, 11))
    exact = np.einsum("krqyx,yxc->krqc", both, image[0, 0]), np.einsum("krqyx,krqc->yxc", both, upstream)[None, None]
    return compare(trial.run(output, gradient), exact)


def _suppression(device: Device) -> float:
    """Of a row of boxes that each overlap only their neighbours by more than the threshold, every other one stays."""
    trial = Trial(device)
    corners = trial.given(np.arange(75.0)[:, None] * [1, 0, 1, 0] + [0, 0, 4, 1])
    order, places, count = np.arange(75)[::-1].copy(), trial.graph.empty((75,), int64), trial.graph.empty((1,), int64)
    build.suppress(corners, trial.given(order, int32), 0.5, places, count)
    kept, found = trial.run(places, count)
    return compare([kept[:38], found], [order[::2], np.array([38])])


def _deformation(device: Device) -> float:
    """Reads one moved tap at each pixel, and takes the gradient of its mask."""
    trial, steps = Trial(device), (1, 1, 0, 0, 1, 1)
    image, offsets, upstream = (
        trial.normal(1, 5, 7, 1, 16),
        trial.normal(1, 2, 5, 7),
        trial.normal(1, 5, 7, 1, 1, 1, 16),
    )
    given, columns = (trial.given(image), trial.given(offsets), None, steps), trial.blank(*upstream.shape)
    results = [trial.blank(2, 5, 7), trial.blank(5, 7), trial.graph.empty((35, 4), int32), trial.blank(35, 4)]
    build.unfold(*given, columns)
    build.tap_gradients(trial.given(upstream), *given, results)
    down, across = (tents(place, size) for place, size in zip(np.indices((5, 7)) + offsets[0], (5, 7), strict=True))
    read = np.einsum("uvy,uvx,yxc->uvc", down, across, image[0, :, :, 0]).reshape(upstream.shape)
    return compare(trial.run(columns, results[1]), [read, (read * upstream).sum(-1).reshape(5, 7)])


_ANSWERS = {
    regions.__name__: ("pooling over boxes", KnownAnswer(_pooling)),
    suppression.__name__: ("suppression of boxes", KnownAnswer(_suppression)),
    deformation.__name__: ("deformable convolution", KnownAnswer(_deformation)),
}


def _first_use(_: Capabilities, call: KernelCall) -> Answers:
    return dict([_ANSWERS[(call.arguments[0] if call.function is each_item else call.function).__module__]])


VISION = Family("vision", lambda capabilities: dict(_ANSWERS.values()), _first_use)
