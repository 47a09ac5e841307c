"""The flash and memory-efficient attention operators, which PyTorch has for CUDA alone, on the fused kernels.

`varlen_attn`, context parallelism and libraries that want each row's log-sum-exp call these directly. Windows and
packed sequences become a range of keys for each query. Operands have their heads after their positions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from anygpu.backend.device import devices
from anygpu.backend.library import aten, kernel
from anygpu.backend.operators.attention import fused, sdpa
from anygpu.backend.operators.attention.ranges import Ranges, attention_in_ranges, attention_in_ranges_backward

#: The memory-efficient operator's codes for a causal mask that starts at the first key, or ends at the last.
_FROM_FIRST, _TO_LAST = 1, 2
#: It pads its log-sum-exps to a multiple of this.
_PADDED_ROWS = 32


class _Pairs(NamedTuple):
    """Which keys each query sees."""

    #: For sequences that are packed into one batch: where each starts, and where the last ends.
    query_starts: Tensor | None
    key_starts: Tensor | None
    #: How many of each sequence's keys are in use.
    key_counts: Tensor | None
    #: How far it sees to either side of its own key, or None for no limit.
    left: int | None
    right: int | None
    #: Whether a sequence's last query has its last key, and not the first the first.
    aligns_ends: bool
    #: ALiBi's, by head, or by sequence and head.
    slopes: Tensor | None = None


def _sequences(starts: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """For each packed position, the number of its sequence and its place there."""
    positions = torch.arange(length, dtype=starts.dtype, device=starts.device)
    numbers = torch.searchsorted(starts[1:], positions, right=True).clamp_max(len(starts) - 2)
    return numbers, positions - starts[numbers]


def _ranges(pairs: _Pairs, query: Tensor, key: Tensor) -> Ranges:
    places = torch.arange(query.size(1), dtype=torch.int32, device=query.device)
    first, query_count, key_count = places.new_zeros(1), places.new_full((1,), len(places)), pairs.key_counts
    slopes = None if pairs.slopes is None else pairs.slopes.float().reshape(-1, query.size(2), 1)
    if pairs.query_starts is not None and pairs.key_starts is not None:
        numbers, places = _sequences(pairs.query_starts, query.size(1))
        first, query_count = pairs.key_starts[numbers], pairs.query_starts.diff()[numbers]
        key_count = (pairs.key_starts.diff() if key_count is None else key_count)[numbers][None]
        # Padding after the last sequence sees nothing.
        key_count = key_count * (places < query_count)
        slopes = slopes if slopes is None or len(slopes) == 1 else slopes[numbers].permute(2, 1, 0)
    else:
        key_count = places.new_full((1, 1), key.size(1)) if key_count is None else key_count[:, None]
    own = first + places + (key_count - query_count) * pairs.aligns_ends
    low, high = first.expand_as(own), (first + key_count).expand_as(own)
    # A wider window hides nothing more, and might overflow.
    left, right = (size and min(size, query.size(1) + key.size(1)) for size in (pairs.left, pairs.right))
    low = low if left is None else low.maximum(own - left)
    high = high if right is None else high.minimum(own + (right + 1))
    return Ranges(low[:, None].int(), high[:, None].int(), own[:, None].int(), slopes)


class _Options(NamedTuple):
    mask: Tensor | None
    seed: Tensor | None
    dropout: float
    is_causal: bool
    scale: float
    #: In place of a mask and causality.
    ranges: Ranges | None = None

    @property
    def unit(self) -> float:
        """What turns the kernels' peaks into scaled scores."""
        added = self.ranges.slopes if self.ranges else self.mask
        return 1 if added is not None and added.is_floating_point() else self.scale


def _options(
    query: Tensor, key: Tensor, pairs: _Pairs, bias: Tensor | None, seed: Tensor, dropout: float, scale: float | None
) -> _Options:
    if (pairs.query_starts is None) != (pairs.key_starts is None):
        raise RuntimeError("packed sequences need the starts of both their queries and their keys")
    if query.dtype not in sdpa.DTYPES:
        raise RuntimeError(f"fused attention takes float32, float16 and bfloat16, but got {query.dtype}")
    device = devices.opened(query.device.index)
    if not sdpa.is_trusted(device, query.dtype):
        raise RuntimeError("fused attention is turned off for this driver; call scaled_dot_product_attention")
    scale = query.size(-1) ** -0.5 if scale is None else scale
    options = _Options(bias, seed if dropout else None, dropout, False, scale)
    if all(each is None for each in (pairs.query_starts, pairs.key_counts, pairs.left, pairs.slopes)):
        is_causal = pairs.right == 0 and (query.size(1) == key.size(1) or not pairs.aligns_ends)
        if is_causal or pairs.right is None:
            return options._replace(is_causal=is_causal)
    ranges = _ranges(pairs, query, key)
    if bias is None and sdpa.is_trusted_with_functions(device):
        return options._replace(ranges=ranges)
    return options._replace(mask=ranges.as_mask(key.size(1), bias))


def _seeds(like: Tensor, dropout: float) -> Tensor:
    """Two int64. A call without dropout draws nothing."""
    zeros = like.new_zeros(2, dtype=torch.int64)
    return zeros.random_() if dropout else zeros


def _turned(*tensors: Tensor) -> list[Tensor]:
    """From heads after positions to heads before them, or back."""
    return [each.transpose(1, 2) for each in tensors]


def _attend(operands: Sequence[Tensor], options: _Options, if_unseen: float) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exps. A query that sees no key gets zeros and `if_unseen`."""
    if options.ranges:
        numbers = options.seed, options.dropout, options.scale
        output, softmax = attention_in_ranges(*_turned(*operands), *options.ranges, *numbers)
    else:
        output, softmax = fused.FORWARD(*_turned(*operands), *options[:-1])
    peaks, totals = softmax.unbind(-1)
    is_unseen = peaks == torch.finfo(peaks.dtype).min
    return output.transpose(1, 2), torch.where(is_unseen, if_unseen, peaks * options.unit + totals * math.log(2))


def _gradients(
    upstream: Tensor, operands: Sequence[Tensor], output: Tensor, totals: Tensor, options: _Options
) -> list[Tensor]:
    saved = *_turned(upstream, *operands, output), pad((totals / options.unit)[..., None], (0, 1))
    if options.ranges:
        numbers = options.seed, options.dropout, options.scale
        return _turned(*attention_in_ranges_backward(*saved, *options.ranges, *numbers))
    return _turned(*fused.BACKWARD(*saved, *options[:-1]))


def _in_use(cache: Tensor, starts: Tensor | None, counts: Tensor) -> Tensor:
    """With zeros for the keys or values that are not. They may hold NaN, which no mask would stop."""
    if starts is None:
        is_used = torch.arange(cache.size(1), device=cache.device) < counts[:, None]
    else:
        numbers, places = _sequences(starts, cache.size(1))
        is_used = places < counts[numbers]
    return torch.where(is_used[..., None, None], cache, 0)


def _flash_pairs(starts: Sequence[Tensor | None], is_causal: bool, named: dict[str, Any]) -> _Pairs:
    sizes = named.get("window_size_left"), named.get("window_size_right")
    left, right = (None if size is None or size < 0 else size for size in sizes)
    sides = left, 0 if is_causal else right
    return _Pairs(starts[0], starts[1], named.get("seqused_k"), *sides, True, named.get("alibi_slopes"))


@kernel(aten._flash_attention_forward.default)
def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    *args: Any,
    **named: Any,
) -> tuple[Tensor, ...]:
    _, _, dropout, is_causal, wants_weights = args
    if wants_weights:
        raise NotImplementedError("flash attention on anygpu has no debug mask")
    is_packed, table = query_starts is not None, named.get("block_table")
    if table is not None:
        # Entries beyond a sequence's keys may hold anything.
        key, value = (each[table.clamp(0, len(each) - 1)].flatten(1, 2) for each in (key, value))
        if is_packed:
            key_starts = torch.arange(len(key) + 1, dtype=torch.int32, device=key.device) * key.size(1)
            key, value = key.flatten(0, 1), value.flatten(0, 1)
    if is_packed:
        query, key, value = query[None], key[None], value[None]
    pairs, seeds = _flash_pairs((query_starts, key_starts), is_causal, named), _seeds(query, dropout)
    if pairs.key_counts is not None:
        key, value = (_in_use(each, key_starts, pairs.key_counts) for each in (key, value))
    options = _options(query, key, pairs, None, seeds[0], dropout, named.get("scale"))
    results = _attend((query, key, value), options, math.inf)
    state = seeds.view(torch.uint64)
    return *(each[0] if is_packed else each for each in results), state, state.new_zeros(()), query.new_empty(0)


if hasattr(aten, "_flash_attention_forward_no_dropout_inplace"):

    @kernel(aten._flash_attention_forward_no_dropout_inplace.default)
    def _flash_into(out: Tensor, *args: Any, **named: Any) -> Tensor:
        output, totals, *_ = _flash(*args, **named)
        out.copy_(output)
        return totals


@kernel(aten._flash_attention_backward.default)
def _flash_backward(*args: Any, **named: Any) -> tuple[Tensor, ...]:
    *tensors, query_starts, key_starts, _, _, dropout, is_causal, state, _ = args
    if named.get("grad_logsumexp") is not None:
        raise NotImplementedError("flash attention on anygpu has no gradient through its log-sum-exps")
    is_packed, pairs = query_starts is not None, _flash_pairs((query_starts, key_starts), is_causal, named)
    upstream, query, key, value, output, totals = (each[None] if is_packed else each for each in tensors)
    seed = state.view(torch.int64)[0] if dropout else state
    options = _options(query, key, pairs, None, seed, dropout, named.get("scale"))
    found = _gradients(upstream, (query, key, value), output, totals, options)
    return tuple(each[0] if is_packed else each for each in found)


@kernel(aten._scaled_dot_product_flash_attention.default)
def _flash_by_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    wants_weights: bool = False,
    **named: Any,
) -> tuple[Any, ...]:
    lengths = query.size(2), key.size(2)
    output, totals, *rest = _flash(
        *_turned(query, key, value), None, None, *lengths, dropout, is_causal, wants_weights, **named
    )
    return output.transpose(1, 2), totals, None, None, *lengths, *rest


@kernel(aten._scaled_dot_product_flash_attention_backward.default)
def _flash_by_heads_backward(*args: Any, **named: Any) -> tuple[Tensor, ...]:
    return tuple(_turned(*_flash_backward(*_turned(*args[:5]), args[5], None, None, *args[8:], **named)))


def _efficient_pairs(starts: Sequence[Tensor | None], mask_kind: int, named: dict[str, Any]) -> _Pairs:
    window = named.get("window_size")
    left, right = window - 1 if window else None, 0 if mask_kind else None
    return _Pairs(starts[0], starts[1], named.get("seqlen_k"), left, right, aligns_ends=mask_kind == _TO_LAST)


@kernel(aten._efficient_attention_forward.default)
def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    most_queries: int | None,
    most_keys: int | None,
    dropout: float,
    mask_kind: int,
    wants_totals: bool = False,
    **named: Any,
) -> tuple[Any, ...]:
    pairs, seeds = _efficient_pairs((query_starts, key_starts), mask_kind, named), _seeds(query, dropout)
    if pairs.key_counts is not None:
        key, value = (_in_use(each, key_starts, pairs.key_counts) for each in (key, value))
    options = _options(query, key, pairs, bias, seeds[0], dropout, named.get("scale"))
    output, totals = _attend((query, key, value), options, 0)
    most_queries = query.size(1) if query_starts is None or most_queries is None else most_queries
    rows = -(-most_queries // _PADDED_ROWS) * _PADDED_ROWS * wants_totals
    if query_starts is None:
        totals = pad(totals, (0, rows - most_queries))
    else:
        places = (query_starts[:-1, None] + torch.arange(rows, device=query.device)).clamp_max(query.size(1) - 1)
        totals = totals[0][:, places].transpose(0, 1)
    return output.contiguous(), totals.contiguous(), *seeds, most_queries, most_keys or key.size(1)


def _bias_gradient(
    upstream: Tensor, operands: Sequence[Tensor], output: Tensor, totals: Tensor, options: _Options
) -> Tensor:
    """That of the scores, which the kernels never store."""
    assert options.mask is not None
    if options.dropout:
        raise NotImplementedError("attention on anygpu has no gradient for its bias under dropout")
    upstream, query, key, value, output = (each.float() for each in _turned(upstream, *operands, output))
    key, value = (each.repeat_interleave(query.size(1) // each.size(1), 1) for each in (key, value))
    weights = (query @ key.mT * options.scale + options.mask - totals[..., None]).exp()
    weights = weights.tril() if options.is_causal else weights
    return weights * (upstream @ value.mT - (upstream * output).sum(-1, keepdim=True))


@kernel(aten._efficient_attention_backward.default)
def _efficient_backward(upstream: Tensor, *args: Any, **named: Any) -> tuple[Any, ...]:
    *operands, bias, output, query_starts, key_starts, _, _, totals, dropout, seed, _, mask_kind, wants_bias = args
    (query, key, _), pairs = operands, _efficient_pairs((query_starts, key_starts), mask_kind, named)
    if query_starts is None:
        totals = totals[..., : query.size(1)]
    else:
        numbers, places = _sequences(query_starts, query.size(1))
        totals = totals[numbers, :, places.clamp_max(totals.size(2) - 1)].T[None]
    arguments = upstream, operands, output, totals, _options(query, key, pairs, bias, seed, dropout, named.get("scale"))
    of_bias = (
        _bias_gradient(*arguments).sum_to_size(bias.shape).to(bias.dtype) if wants_bias and bias is not None else None
    )
    return *_gradients(*arguments), of_bias


@kernel(aten._scaled_dot_product_efficient_attention.default)
def _efficient_by_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    wants_totals: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    **named: Any,
) -> tuple[Tensor, ...]:
    options = dropout, _FROM_FIRST * is_causal, wants_totals
    query, key, value = _turned(query, key, value)
    output, *rest = _efficient(query, key, value, bias, None, None, None, None, *options, **named)
    return output.transpose(1, 2), *rest[:3]


@kernel(aten._scaled_dot_product_efficient_attention_backward.default)
def _efficient_by_heads_backward(*args: Any, **named: Any) -> tuple[Tensor | None, ...]:
    bias, output, totals, seed, offset, dropout, wanted, *is_causal = args[4:]
    options = totals, dropout, seed, offset, _FROM_FIRST * any(is_causal), wanted[3]
    *found, of_bias = _efficient_backward(*_turned(*args[:4]), bias, *_turned(output), *[None] * 4, *options, **named)
    return *_turned(*found), of_bias
