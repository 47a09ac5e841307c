"""Whether a correlation is faster through the FFT, and in what blocks. Costs count a matrix product's multiply-adds."""

from __future__ import annotations

import math
from typing import NamedTuple

from anygpu.families.fourier import settings
from anygpu.families.fourier.correlation.review import Tile
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, float32, int32
from anygpu.runtime.findings import SPECTRAL_CONVOLUTION

#: The most teams in a GPU's workgroup.
_MOST_TEAMS = 4
#: With fewer taps or results in a channel, no transform pays.
_FEWEST_TAPS = 64
#: The estimates are rough, and a direct sum is never slowed by its data.
_LEAST_GAIN = 1.5
#: Spectra multiply as matrices if these have at least this many rows, columns and terms.
_SMALLEST_MATRIX = 4


class Sizes(NamedTuple):
    """A correlation's sizes, with channels counted within a group. Its dimensions are transformed as one, padded."""

    samples: int
    groups: int
    inputs: int
    outputs: int
    signal: tuple[int, ...]
    taps: tuple[int, ...]
    #: On each side; negative where it crops.
    padding: tuple[int, ...]

    @property
    def padded(self) -> tuple[int, ...]:
        return tuple(extent + 2 * padding for extent, padding in zip(self.signal, self.padding, strict=True))

    @property
    def results(self) -> tuple[int, ...]:
        return tuple(extent - taps + 1 for extent, taps in zip(self.padded, self.taps, strict=True))

    @property
    def pitches(self) -> tuple[int, ...]:
        return tuple(math.prod(self.padded[dim + 1 :]) for dim in range(len(self.signal)))

    def reach(self, extents: tuple[int, ...]) -> int:
        return 1 + sum((extent - 1) * pitch for extent, pitch in zip(extents, self.pitches, strict=True))


class Blocks(NamedTuple):
    """Windows of the signal, `length` long and `step` apart. They part the results or the taps, whichever are more."""

    length: int
    step: int
    of_results: int
    of_taps: int

    def matrix(self, sizes: Sizes) -> tuple[int, int, int]:
        """The rows, terms and columns of the product at each frequency."""
        return sizes.samples * self.of_results, sizes.inputs * self.of_taps, sizes.outputs

    def uses_matrices(self, sizes: Sizes) -> bool:
        return min(self.matrix(sizes)) >= _SMALLEST_MATRIX

    def elements(self, sizes: Sizes) -> int:
        rows, terms, columns = self.matrix(sizes)
        return sizes.groups * self.length * (rows * terms + 2 * terms * columns + rows * columns)


def _evidence_terms(sizes: Sizes) -> float:
    """About how many terms it takes to vouch for a result from random numbers."""
    return 1.5 * math.sqrt(sizes.inputs * math.prod(sizes.taps)) + 16


def round_taps(sizes: Sizes) -> int:
    return math.ceil(_evidence_terms(sizes) / sizes.inputs)


def review_tile(sizes: Sizes, dtype: DType, capabilities: Capabilities) -> Tile:
    if capabilities.parallel_groups:
        return Tile(channels=4 if sizes.outputs >= 4 else 1, vectors=4, team_size=32, lanes=1)
    lanes = capabilities.vector_bytes // dtype.size
    return Tile(4, 2, 1, lanes) if sizes.outputs >= 4 else Tile(1, 4, 1, lanes)


def review_teams(tile: Tile, capabilities: Capabilities) -> int:
    """The teams in a workgroup."""
    return min(_MOST_TEAMS, capabilities.group_size // tile.team_size) if capabilities.parallel_groups else 1


def _direct_cost(sizes: Sizes, dtype: DType, capabilities: Capabilities) -> float:
    terms = math.prod((*sizes[:4], *sizes.results, *sizes.taps))
    columns = sizes.samples * math.prod(sizes.results)
    filled = min(sizes.outputs, columns) / (64 if capabilities.parallel_groups else 8)
    speedup = capabilities.matrix_speedup
    speed = speedup if dtype.is_half else speedup / 3 if dtype is float32 and capabilities.compensates else 1
    return terms / max(speed * min(filled, 1), 1 / 8)


def _cost(sizes: Sizes, blocks: Blocks, capabilities: Capabilities) -> float:
    on_gpu = capabilities.parallel_groups
    term = 3 if blocks.uses_matrices(sizes) else 10
    products = sizes.groups * blocks.length * math.prod(blocks.matrix(sizes)) * term
    review = 4 * _evidence_terms(sizes) * math.prod((sizes.samples, sizes.groups, sizes.outputs, *sizes.results))
    # Lines beyond one launch, and beyond a CPU's first-level cache, cost more.
    element = (300 if on_gpu else 100) * (1 if blocks.length <= 8192 else 1.5)
    return blocks.elements(sizes) * element + products + review + capabilities.compute_units * (2e7 if on_gpu else 5e6)


def blocks_for(sizes: Sizes, dtype: DType, capabilities: Capabilities) -> Blocks | None:
    if not dtype.is_float or 0 in sizes[:4] or min(map(math.prod, (sizes.taps, sizes.results))) < _FEWEST_TAPS:
        return None
    if SPECTRAL_CONVOLUTION in capabilities.turned_off:
        return None
    taps, results = sizes.reach(sizes.taps), sizes.reach(sizes.results)
    short, long = sorted((taps, results))

    def of_length(length: int) -> Blocks:
        step = min(length - short + 1, long)
        count = -(-long // step)
        return Blocks(length, step, *((count, 1) if taps <= results else (1, count)))

    whole = 2 * settings.fast_length((short + long) // 2)
    lengths = [whole, *(1 << bits for bits in range((short + 15).bit_length(), whole.bit_length()))]
    # Each spectrum has a few relatives alive beside it.
    most = min(capabilities.buffer_bytes // 2, capabilities.memory_bytes // 16, int32.highest) // dtype.computed_as.size
    fitting = (blocks for blocks in map(of_length, lengths) if blocks.elements(sizes) <= most)
    best = min(fitting, key=lambda blocks: _cost(sizes, blocks, capabilities), default=None)
    pays = best and _LEAST_GAIN * _cost(sizes, best, capabilities) < _direct_cost(sizes, dtype, capabilities)
    return best if pays else None
