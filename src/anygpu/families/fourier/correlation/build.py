"""The launch that reviews a correlation's estimates; see `review`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygpu.compiler.graph import Node
from anygpu.compiler.steps import Handwritten
from anygpu.families.fourier.correlation import settings
from anygpu.families.fourier.correlation.review import Correlation, Dimension, review
from anygpu.families.launching import buffer_of
from anygpu.lang.arguments import Divisor, Parameter
from anygpu.lang.kernel import KernelCall
from anygpu.lang.view import Axis


def reviewed(signal: Node, taps: Node, estimates: Node, limits: Node, peaks: Node, sizes: settings.Sizes) -> Node:
    """Adds the review, and gives its result. Shapes are as in `Correlation`; `estimates` ends in blocks and places."""
    graph, on_gpu = signal.graph, signal.graph.capabilities.parallel_groups
    result = graph.empty((sizes.samples, sizes.groups, sizes.outputs, *sizes.results), signal.dtype)
    tile, round_taps = settings.review_tile(sizes, signal.dtype, graph.capabilities), settings.round_taps(sizes)

    def in_pieces(extents: Sequence[int], piece: int) -> list[int]:
        return [*extents[:-1], -(-extents[-1] // piece)]

    tiles = in_pieces(result.shape[:3], tile.channels) + in_pieces(sizes.results, tile.places)
    count, teams = math.prod(tiles), settings.review_teams(tile, graph.capabilities)
    share = teams if on_gpu else -(-count // (16 * graph.capabilities.compute_units))
    along = zip(sizes.results, sizes.taps, sizes.pitches, sizes.padding, sizes.signal, strict=True)
    problem = Correlation(  # type: ignore[misc]
        *map(buffer_of, (signal, taps, estimates, limits, peaks, result)),  # type: ignore[arg-type]
        groups=Parameter(sizes.groups, name="groups"),
        inputs=Parameter(sizes.inputs, name="inputs"),
        outputs=Parameter(sizes.outputs, name="outputs"),
        dimensions=tuple(Dimension(*map(Parameter, (*each[:4], each[3] + each[4]))) for each in along),
        signal_length=Parameter(math.prod(signal.shape[3:])),
        block=Divisor.of(estimates.shape[-1]),
        blocks=Parameter(estimates.shape[-2], name="blocks"),
        round_taps=Parameter(round_taps, name="round_taps"),
        rounds=Axis.of(in_pieces(sizes.taps, round_taps)),
        tiles=Axis.of(tiles),
        share=Parameter(share, name="share"),
    )
    call = KernelCall(review, (problem, tile), -(-count // share), teams * tile.team_size)
    graph.add(Handwritten(call, (graph.realize(result).storage,)))
    return result
