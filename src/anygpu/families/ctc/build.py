"""Adds CTC's sums over alignments to a graph."""

from anygpu.compiler.graph import Node
from anygpu.families.ctc.alignment_paths import path_sums
from anygpu.families.launching import lanes, launch


def sum_paths(emissions: Node, labels: Node, lengths: Node, sums: Node, *, backwards: bool) -> None:
    sequences, steps, states = emissions.shape
    vectors = lanes(sums.graph, states)[0]
    launch(path_sums, (emissions, labels, lengths, sums, steps, vectors, backwards), [sums], sequences)
