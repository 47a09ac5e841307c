"""The operators of fused attention, `anygpu::attention` and its backward, with their lowerings.

PyTorch's own fused operators keep one number of each row's softmax, which loses the total under a mask of the lowest
float. These keep two, and take their seed as a tensor, so that they are pure functions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anygpu.backend import eager, whole
from anygpu.backend.library import NAME
from anygpu.backend.operators.table import Call, lowers, require
from anygpu.backend.private import dispatcher
from anygpu.compiler.graph import Node
from anygpu.families.attention import build as attention
from anygpu.families.attention.record import proven_for
from anygpu.families.attention.settings import LARGEST_HEAD
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import float32

_OPERANDS = "Tensor query, Tensor key, Tensor value"
_OPTIONS = "Tensor? mask, Tensor? seed, float dropout, bool is_causal, float scale"
torch.library.define(f"{NAME}::attention", f"({_OPERANDS}, {_OPTIONS}) -> (Tensor output, Tensor softmax)")
torch.library.define(
    f"{NAME}::attention_backward",
    f"(Tensor upstream, {_OPERANDS}, Tensor output, Tensor softmax, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
FORWARD, BACKWARD = torch.ops.anygpu.attention.default, torch.ops.anygpu.attention_backward.default


def empty_rows(like: torch.Tensor, size: int) -> torch.Tensor:
    """Contiguous rows, in the order of `like`'s: heads that were split from a layer's output then join for free."""
    strides = like.stride()
    order = sorted(range(3), key=lambda dim: (strides[dim] > 0, -strides[dim]))
    shape = *like.shape[:3], size
    return like.new_empty([shape[dim] for dim in (*order, 3)]).permute(*map(order.index, range(3)), 3)


@torch.library.register_fake(FORWARD)
def forward_shapes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *options: Any) -> Any:
    return empty_rows(query, value.shape[3]), query.new_empty((*query.shape[:3], 2), dtype=torch.float32)


@torch.library.register_fake(BACKWARD)
def backward_shapes(upstream: torch.Tensor, *arguments: Any) -> Any:
    return tuple(empty_rows(operand, operand.shape[3]) for operand in arguments[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.numbers = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstream: torch.Tensor | None, _: None, backward: Any = BACKWARD) -> tuple[Any, ...]:
    found = (None,) * 3 if upstream is None else backward(upstream, *ctx.saved_tensors, *ctx.numbers)
    return *found, *(None for _ in _OPTIONS.split(","))


def _refuse_second_derivative(ctx: Any, *_: Any) -> None:
    raise RuntimeError(
        "fused attention has no second derivative; "
        "compute it under torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)"
    )


torch.library.register_autograd(FORWARD, _differentiate, setup_context=_save)
torch.library.register_autograd(BACKWARD, _refuse_second_derivative)


_forward_kernel, _backward_kernel = eager.kernel_for(FORWARD), eager.kernel_for(BACKWARD)


class Attention(torch.autograd.Function):
    """The same for plain calls, at a fraction of the cost of what `torch.library` wraps around an operator."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        results = _forward_kernel(*inputs)
        _save(ctx, inputs, results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        is_plain = upstream is not None and dispatcher.is_plain_gradient(upstream)
        return _differentiate(ctx, upstream, None, _backward_kernel if is_plain else BACKWARD)


_record = whole.recorder(Attention)


def attend(*inputs: Any, is_trained: bool) -> torch.Tensor:
    """The output of `FORWARD`, for a plain call."""
    return _record(*inputs) if is_trained else _forward_kernel(*inputs)[0]


def refuse(*arguments: Any) -> None:
    """A call that no lowering serves goes to the CPU to be explained."""
    raise RuntimeError("these arguments do not suit anygpu's fused attention; call scaled_dot_product_attention")


for _op in (FORWARD, BACKWARD):
    torch.library.impl(_op.name(), "cpu", refuse)


def checked_options(query: Node, key: Node, value: Node, arguments: Sequence[Any]) -> attention.Options:
    """Kernels trust the shapes, and these operators can be called directly."""
    options, operands = attention.Options(*arguments), (query, key, value)
    require(all(node.rank == 4 and node.size and node.dtype is query.dtype for node in operands))
    (batch, heads, queries, size), (_, key_heads, keys, value_size) = query.shape, value.shape
    require(key.shape == (batch, key_heads, keys, size) and value.shape[0] == batch and heads % key_heads == 0)
    require(query.dtype.computed_as is float32 and max(size, value_size) <= LARGEST_HEAD)
    if mask := options.mask:
        pairs = zip(mask.shape, (batch, heads, queries, keys), strict=False)
        require(mask.rank == 4 and all(extent in (1, whole) for extent, whole in pairs))
    require(options.scale > 0 and (options.seed.size == 1 if options.seed else options.dropout == 0))
    return options


def proven(query: Node, value: Node, options: attention.Options) -> Capabilities:
    return proven_for(attention.sizes_of(query, value, options), query.dtype, query.graph.capabilities)


def add_forward(call: Call, operands: Sequence[Node], options: attention.Options) -> tuple[Node, Node]:
    query, key, value = operands
    return attention.attend(query, key, value, options, call.empty(call.result[0]), proven(query, value, options))


def add_backward(
    call: Call, saved: Sequence[Node], options: attention.Options, of_totals: Node | None = None
) -> list[Node]:
    """`of_totals` is the gradient of each row's log-sum-exp."""
    upstream, query, key, value, output, softmax = saved
    require(upstream.shape == output.shape == (*query.shape[:3], value.shape[3]))
    require(softmax.shape == (*query.shape[:3], 2) and upstream.dtype is output.dtype is query.dtype)
    require(softmax.dtype is float32)
    require(of_totals is None or (of_totals.shape == query.shape[:3] and of_totals.dtype is float32))
    like, capabilities = [call.empty(result) for result in call.result], proven(query, value, options)
    given = upstream, (query, key, value), output, softmax, options, like, capabilities
    return attention.gradients(*given, of_totals=of_totals)


@lowers(FORWARD, meta=forward_shapes)
def _forward(call: Call, query: Node, key: Node, value: Node, *options: Any) -> tuple[Node, Node]:
    return add_forward(call, (query, key, value), checked_options(query, key, value, options))


@lowers(BACKWARD, meta=backward_shapes)
def _backward(call: Call, *arguments: Any) -> list[Node]:
    _, query, key, value, _, _, *options = arguments
    return add_backward(call, arguments[:6], checked_options(query, key, value, options))
