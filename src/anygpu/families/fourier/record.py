"""The known answer of Fourier transforms."""

import numpy as np

from anygpu.families.family import Family
from anygpu.families.fourier.build import transform
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.runtime.device import Device


def _transforms(device: Device) -> float:
    """Runs a real transform whose length is a power of two, and an inverse complex one of mixed radices."""
    trial = Trial(device)
    reals, pairs = trial.normal(5, 1024), trial.normal(3, 210, 2)
    spectrum, signal = trial.blank(5, 513, 2), trial.blank(*pairs.shape)
    transform(trial.given(reals), spectrum, 1, "from real", forward=True, scale=1)
    transform(trial.given(pairs), signal, 1, "complex", forward=False, scale=1 / 210)
    actual = [each @ [1, 1j] for each in trial.run(spectrum, signal)]
    return compare(actual, [np.fft.rfft(reals), np.fft.ifft(pairs @ [1, 1j])])


FOURIER = Family("fourier", lambda capabilities: {"Fourier transforms": KnownAnswer(_transforms)})
