"""Splits a joint graph into a forward and a backward graph that mean what the eager program does.

PyTorch's min-cut partitioner chooses what to save, as if no tensor ever changed and no two results could meet.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from anygpu.backend.compiling import draws, nodes, packed_weights
from anygpu.backend.library import aten
from anygpu.backend.private import compilation

#: In a forward graph's `meta`: how many of its outputs users see. The others are saved for the backward pass.
VISIBLE_OUTPUTS = "anygpu_visible_outputs"
#: In the `meta` of an input or a visible output: the program may update it before the backward pass.
MAY_CHANGE = "anygpu_may_change"


def _mark_what_may_change(joint: fx.Graph, visible_outputs: int) -> None:
    """A program must leave alone only what eager mode's backward pass reads, or else gets PyTorch's error."""
    held = {
        nodes.owner(source)
        for node in joint.nodes
        if (compilation.is_backward(node) or compilation.is_checkpointed(node)) and not nodes.is_arithmetic(node)
        for source in node.all_input_nodes
    }
    held -= {nodes.owner(node.args[0]) for node in joint.nodes if nodes.updates_an_input(node)}
    exposed = *joint.find_nodes(op="placeholder"), *nodes.results(joint)[:visible_outputs]
    for node in {nodes.owner(node) for node in exposed if isinstance(node, fx.Node)} - held:
        node.meta[MAY_CHANGE] = True


def _separate_gradients(backward: fx.Graph) -> None:
    """Autograd adopts a gradient that nobody else holds and later adds to it, even if it is a view of another."""
    output, first_of_owner = backward.output_node(), dict[fx.Node, fx.Node]()
    for gradient in output.all_input_nodes:
        if first_of_owner.setdefault(nodes.owner(gradient), gradient) is not gradient:
            with backward.inserting_before(output):
                copy = backward.call_function(aten.clone.default, (gradient,))
            copy.meta["val"] = gradient.meta["val"]
            output.replace_input_with(gradient, copy)


def partition(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    _mark_what_may_change(joint.graph, num_fwd_outputs)
    packed_weights.mark_for_recomputing(joint.graph)
    draws.hide(joint.graph)
    forward, backward = compilation.min_cut(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    draws.reveal(forward.graph, backward.graph, num_fwd_outputs)
    _separate_gradients(backward.graph)
    forward.meta[VISIBLE_OUTPUTS] = num_fwd_outputs
    return forward, backward
