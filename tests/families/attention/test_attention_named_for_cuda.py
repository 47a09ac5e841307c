"""PyTorch's flash and memory-efficient operators, against plain attention on the CPU, a sequence at a time."""

import math
from itertools import pairwise

import offline
import pytest
import torch
from offline import meta
from support import MINIMAL, NATIVE, assert_matches_cpu

from anygpu.backend.operators.attention.ranges import attention_in_ranges
from anygpu.compiler.steps import storages_of

aten = torch.ops.aten
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
pytestmark = pytest.mark.exhaustive


def plain(query, key, value, left=math.inf, right=math.inf, bias=0, slopes=0, aligns_ends=True):
    """The output and log-sum-exps, of operands that have their heads after their positions."""
    query, key, value = (each.transpose(-3, -2) for each in (query, key, value))
    key, value = (each.repeat_interleave(query.size(-3) // each.size(-3), -3) for each in (key, value))
    queries, keys = query.size(-2), key.size(-2)
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * aligns_ends
    scores = query @ key.mT / query.size(-1) ** 0.5 + bias - slopes * ahead.abs()
    scores = scores.masked_fill((ahead < -left) | (ahead > right), -math.inf)
    return (scores.softmax(-1) @ value).transpose(-3, -2), scores.logsumexp(-1).detach()


def packed(query, key, value, query_starts, key_starts, **options):
    spans = zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True)
    parts = [plain(query[a:b], key[c:d], value[c:d], **options) for (a, b), (c, d) in spans]
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts], 1)


def operands(*shapes):
    queries, keys = shapes
    return torch.randn(*queries, 16), torch.randn(*keys, 16), torch.randn(*keys, 16)


def starts(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


@pytest.mark.parametrize("keys", [20, 33])
def test_causal_flash_attention_aligns_the_ends(keys):
    def attend(*tensors):
        if tensors[0].is_cpu:
            return plain(*tensors, right=0)
        output, totals, *_ = aten._scaled_dot_product_flash_attention(*(t.transpose(1, 2) for t in tensors), 0.0, True)
        return output.transpose(1, 2), totals

    assert_matches_cpu(attend, *operands((2, 20, 4), (2, keys, 2)), **CLOSE)


def test_packed_sequences_with_a_window():
    varlen = pytest.importorskip("torch.nn.attention.varlen")

    def attend(*tensors):
        if tensors[0].is_cpu:
            return packed(*tensors, left=5, right=0)[0]
        return varlen.varlen_attn(*tensors, 17, 25, window_size=(5, 0))

    assert_matches_cpu(attend, *operands((30, 2), (41, 2)), starts(0, 4, 21, 30), starts(0, 4, 29, 41), **CLOSE)


@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
def test_long_packed_sequences_with_padding(device):
    """They have hidden, partial and full blocks."""
    varlen = pytest.importorskip("torch.nn.attention.varlen")

    def attend(*tensors):
        if tensors[0].is_cpu:
            output, totals = packed(*tensors, left=300, right=0)
        else:
            options = {"window_size": (300, 0), "return_aux": varlen.AuxRequest(lse=True)}
            output, totals = varlen.varlen_attn(*tensors, 420, 450, **options)
        # The padding's rows count too, and must change no gradient.
        output = torch.cat([output, output.new_zeros(540 - len(output), 2, 16)])
        return output, totals[:, :520].detach()

    tensors = *operands((540, 2), (560, 2)), starts(0, 70, 490, 520), starts(0, 70, 520, 555)
    assert_matches_cpu(attend, *tensors, device=device, **CLOSE)


def test_ranges_of_keys_store_nothing_for_each_pair():
    length = 1 << 16
    operand, bound = meta(1, 4, length, 64, dtype=torch.float16), meta(1, 1, length, dtype=torch.int32)
    arguments = *[operand] * 3, *[bound] * 3, meta(1, 4, 1), None, 0.0, 0.125
    calls = offline.calls(offline.nvidia((8, 6)), attention_in_ranges, *arguments)
    assert max(each.length for call in calls for each in storages_of(call)) == operand.numel()


def test_a_paged_cache_with_alibi_ignores_what_is_not_in_use():
    (query, *caches), slopes, counts = operands((3, 2), (4, 8, 2)), torch.tensor([0.5, 0.25]), starts(11, 5)
    for cache in caches:
        cache[0, 3:] = cache[1, 5:] = cache[2] = torch.nan
    in_order = [torch.cat([cache[3], cache[0, :3], cache[1, :5]]) for cache in caches]
    expected = packed(query, *in_order, starts(0, 2, 3), starts(0, 11, 16), right=0, slopes=slopes[:, None, None])
    named = {"seqused_k": counts, "alibi_slopes": slopes, "block_table": starts((3, 0), (1, -1))}
    tensors = [each.to(NATIVE) for each in (query, *caches, starts(0, 2, 3), starts(0, 11, 16))]
    named = {name: each.to(NATIVE) for name, each in named.items()}
    actual = aten._flash_attention_forward(*tensors, 2, 11, 0.0, True, False, **named)
    torch.testing.assert_close(actual[:2], expected, check_device=False, **CLOSE)


def test_efficient_attention_with_a_bias_that_is_trained():
    def attend(query, key, value, bias):
        if query.is_cpu:
            return plain(query, key, value, right=0, bias=bias, aligns_ends=False)
        turned = (each.transpose(1, 2) for each in (query, key, value))
        output, totals, *_ = aten._scaled_dot_product_efficient_attention(
            *turned, bias.expand(2, -1, -1, -1), True, 0.0, True
        )
        assert totals.shape == (2, 4, 32)
        return output.transpose(1, 2), totals[..., :20]

    assert_matches_cpu(attend, *operands((2, 20, 4), (2, 33, 4)), torch.randn(4, 20, 33), **CLOSE)


def test_efficient_attention_of_packed_sequences():
    def attend(query, key, value, *bounds):
        if query.is_cpu:
            return packed(query, key, value, *bounds, left=5, right=0)[0]
        tensors = query[None], key[None], value[None], None, *bounds
        return aten._efficient_attention_forward(*tensors, 17, 25, 0.0, 2, True, window_size=6)[0][0]

    assert_matches_cpu(attend, *operands((30, 2), (41, 2)), starts(0, 4, 21, 30), starts(0, 4, 29, 41), **CLOSE)


@pytest.mark.parametrize("window", [None, 16])
def test_both_passes_drop_the_same_weights(window):
    """With the identity for values, the output shows the weights, and the values' gradient their transpose."""
    query, key, _ = (each.to(NATIVE) for each in operands((2, 16, 1), (2, 16, 1)))
    value = torch.eye(16).repeat(2, 1, 1)[:, :, None].to(NATIVE).requires_grad_()
    options = None, None, 16, 16, 0.5, False, False
    weights = aten._flash_attention_forward(query, key, value, *options, window_size_left=window)[0]
    weights.backward(value.detach())
    assert 0.4 < (weights == 0).float().mean() < 0.6
    torch.testing.assert_close(value.grad, weights.transpose(1, 3), **CLOSE)
