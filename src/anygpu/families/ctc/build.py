"""Adds CTC's sums over alignments to a graph."""

from collections.abc import Sequence

from anygpu.compiler.graph import Node
from anygpu.compiler.loop_settings import group_size
from anygpu.families.ctc.alignment_paths import MOST_OWN_STATES, path_sums, path_sums_in_local_memory
from anygpu.families.launching import lanes, launch


def through_memory(emissions: Node, labels: Node, layout: Node, sums: Node, *, backwards: bool) -> None:
    """`sum_paths` for one way, and for any number of states."""
    sequences, steps, states = emissions.shape
    vectors = lanes(sums.graph, states)[0]
    launch(path_sums, (emissions, labels, layout, sums, steps, vectors, backwards), [sums], sequences)


def sum_paths(emissions: Node, labels: Node, layout: Node, sums: Sequence[Node], backwards: Sequence[bool]) -> None:
    """Fills each of `sums` from the start, or from the end where it goes `backwards`. The forward one comes first."""
    capabilities, (sequences, steps, states) = emissions.graph.capabilities, emissions.shape
    size = group_size(capabilities)
    if not capabilities.parallel_groups or states > MOST_OWN_STATES * size:
        for each, is_backward in zip(sums, backwards, strict=True):
            through_memory(emissions, labels, layout, each, backwards=is_backward)
        return
    own, forward_groups = range(1 if states <= size else MOST_OWN_STATES), 0 if backwards[0] else sequences
    arguments = emissions, labels, layout, (sums[0], sums[-1]), forward_groups, steps, states, own
    launch(path_sums_in_local_memory, arguments, sums, len(sums) * sequences)
