"""The known answer of Fourier transforms."""

import numpy as np

from anygpu.families.family import Answers, Family
from anygpu.families.fourier.build import transform, transform_by_chirps
from anygpu.families.fourier.schedules.cpu import chirps_in_bundles
from anygpu.families.fourier.schedules.gpu import chirps_in_local_memory
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.kernel import KernelCall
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


def _transforms_by_chirps(device: Device) -> float:
    """Runs an inverse transform of a prime length."""
    trial, length, padded = Trial(device), 61, 128
    pairs, signal = trial.normal(5, length, 2), trial.blank(5, length, 2)
    chirp = np.exp(-1j * np.pi * np.arange(length) ** 2 / length)
    taps = np.r_[chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]].conj()
    first, second = (trial.given(np.stack([z.real, z.imag], 1)) for z in (chirp, np.fft.fft(taps) / padded))
    transform_by_chirps(trial.given(pairs), signal, 1, (first, second), forward=False, scale=1 / length)
    return compare([each @ [1, 1j] for each in trial.run(signal)], [np.fft.ifft(pairs @ [1, 1j])])


_BY_BUTTERFLIES = {"Fourier transforms": KnownAnswer(_transforms)}
_BY_CHIRPS = {"transforms of prime lengths": KnownAnswer(_transforms_by_chirps)}


def _before(capabilities: Capabilities, call: KernelCall) -> Answers:
    return _BY_CHIRPS if call.function in (chirps_in_bundles, chirps_in_local_memory) else _BY_BUTTERFLIES


FOURIER = Family("fourier", lambda capabilities: _BY_BUTTERFLIES | _BY_CHIRPS, _before)
