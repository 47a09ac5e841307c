import copy
import functools
import math

import pytest
import torch
from support import MINIMAL, NATIVE, assert_matches_cpu, run_python
from torch import nn

from anygpu.nn import EfficientAttention, OptimisedAttention, SuperAttention

VARIANTS = OptimisedAttention, EfficientAttention, functools.partial(SuperAttention, context_length=100)
each_variant = pytest.mark.parametrize("variant", VARIANTS, ids=["optimised", "efficient", "super"])


def by_definition(layer, query, key, value, is_causal):
    """A head at a time."""
    width, length, heads = layer.embed_dim // layer.num_heads, key.shape[1], []
    for start in range(0, layer.embed_dim, width):
        own = slice(start, start + width)
        q = query @ layer.q_proj.weight[own].T + layer.q_proj.bias[own]
        k, v = key[..., own], value[..., own]
        if isinstance(layer, OptimisedAttention):
            k = key @ layer.k_proj.weight[own].T + layer.k_proj.bias[own]
        if isinstance(layer, SuperAttention):
            mixing = layer.alignment.weight.tril() if is_causal else layer.alignment.weight
            v = torch.einsum("jm,bmd->bjd", mixing[:length, :length], v) + layer.alignment.bias[:length, None]
        scores = q @ k.mT / math.sqrt(width)
        if is_causal:
            scores = scores + torch.full(scores.shape, -math.inf).triu(1)
        heads.append(scores.softmax(-1) @ v)
    return layer.out_proj(torch.cat(heads, -1))


@each_variant
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_layer_is_its_definition(variant, is_causal):
    layer, (query, key, value) = variant(12, 3).double(), torch.randn(3, 2, 9, 12, dtype=torch.float64)
    query = query[:, :7]
    expected = by_definition(layer, query, key, value, is_causal)
    torch.testing.assert_close(layer(query, key, value, is_causal=is_causal), expected)
    torch.testing.assert_close(layer(query[1], key[1], value[1], is_causal=is_causal), expected[1])
    torch.testing.assert_close(layer(key), layer(key, key, key))


def test_parameter_counts():
    layers = OptimisedAttention(64, 4), EfficientAttention(64, 4), SuperAttention(64, 4, context_length=64)
    assert [sum(weight.numel() for weight in layer.parameters()) for layer in layers] == [12_480, 8_320, 12_480]


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("shape", [(6, 6), (4, 6, 6)])
def test_masks_mean_what_they_do_to_multihead_attention(additive, shape):
    layer, standard, x = OptimisedAttention(8, 2), nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 6, 8)
    standard.in_proj_weight.data = torch.cat([layer.q_proj.weight, layer.k_proj.weight, torch.eye(8)])
    standard.in_proj_bias.data = torch.cat([layer.q_proj.bias, layer.k_proj.bias, torch.zeros(8)])
    standard.out_proj = layer.out_proj
    masks = {"attn_mask": torch.randn(shape), "key_padding_mask": torch.randn(2, 6)}
    if not additive:
        masks = {name: (mask > 0.3) & (torch.arange(6) > 0) for name, mask in masks.items()}
    torch.testing.assert_close(layer(x, **masks), standard(x, x, x, **masks)[0])


@each_variant
@pytest.mark.parametrize("is_causal", [False, True])
def test_padding_changes_nothing(variant, is_causal):
    layer, x, padding = variant(8, 2), torch.randn(2, 9, 8), torch.arange(9) >= torch.tensor([[5], [9]])
    for mask in (padding, padding * -1e4):
        padded = layer(x, key_padding_mask=mask, is_causal=is_causal)
        torch.testing.assert_close(padded[0, :5], layer(x[0, :5], is_causal=is_causal))


DISTANCE = torch.arange(8)[:, None] - torch.arange(8)
HIDDEN = {
    "future": DISTANCE < 0,
    "window": (DISTANCE < 0) | (DISTANCE > 2),
    "documents": torch.arange(8)[:, None] // 4 != torch.arange(8) // 4,
}


@pytest.mark.parametrize("hidden", HIDDEN.values(), ids=HIDDEN)
def test_super_attention_mixes_in_nothing_that_a_mask_hides(hidden):
    layer = SuperAttention(4, 2, context_length=8)
    for mask in (hidden, hidden * -1e9, hidden.expand(2, 8, 8), hidden[None, None]):
        jacobian = torch.autograd.functional.jacobian(functools.partial(layer, attn_mask=mask), torch.randn(8, 4))
        assert torch.equal(jacobian.abs().sum((1, 3)) == 0, hidden)


def test_a_causal_mask_is_as_good_as_the_flag():
    layer, x = SuperAttention(4, 2, context_length=8), torch.randn(3, 8, 4)
    expected = layer(x, is_causal=True)
    torch.testing.assert_close(layer(x, attn_mask=nn.Transformer.generate_square_subsequent_mask(8)), expected)
    torch.testing.assert_close(layer(x, attn_mask=torch.zeros(8, 8), is_causal=True), expected)


@pytest.mark.slow
def test_causal_super_attention_cannot_see_the_future_after_training():
    """Predicting the next of independent tokens rewards any leak, as the same training without the flag shows."""
    losses = {}
    for is_causal in (False, True):
        layer = SuperAttention(8, 2, context_length=6).to(NATIVE)
        optimizer = torch.optim.AdamW(layer.parameters(), lr=0.03)
        for _ in range(120):
            x = torch.randn(64, 6, 8).to(NATIVE)
            loss = (layer(x, is_causal=is_causal)[:, :-1] - x[:, 1:]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        losses[is_causal] = loss.item()
    assert losses[False] < 0.85 < 0.93 < losses[True]
    for seen in range(1, 6):
        other = torch.cat([x[:, :seen], 100 * torch.randn(64, 6 - seen, 8).to(NATIVE)], 1)
        assert torch.equal(layer(other, is_causal=True).cpu()[:, :seen], layer(x, is_causal=True).cpu()[:, :seen])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "device"),
    [(VARIANTS[0], MINIMAL), (VARIANTS[2], NATIVE)],
)
def test_the_fused_kernel_gives_the_outputs_and_gradients_of_the_cpu(variant, device):
    layer = variant(32, 2)

    def function(x, *weights):
        named = dict(zip(dict(layer.named_parameters()), weights, strict=True))
        return torch.func.functional_call(layer, named, (x,), {"is_causal": True})

    with torch.anygpu.device(device), torch.anygpu.profile() as profile:
        assert_matches_cpu(function, torch.randn(2, 97, 32), *layer.parameters(), device=device, atol=1e-4, rtol=1e-4)
    assert {"attention", "attention_backward"} <= {kernel.label for kernel in profile.kernels}


@pytest.mark.slow
def test_autocast_and_compile_with_masks():
    layer, x, padding = SuperAttention(16, 2, context_length=12), torch.randn(2, 10, 16), torch.rand(2, 10) > 0.7
    expected = layer(x, key_padding_mask=padding, is_causal=True)
    compiled = torch.compile(copy.deepcopy(layer).to(NATIVE), fullgraph=True)
    with torch.autocast("anygpu", torch.bfloat16):
        actual = compiled(x.to(NATIVE), key_padding_mask=padding.to(NATIVE), is_causal=True)
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.cpu().float(), expected, atol=2e-2, rtol=2e-2)


def test_dropout_acts_only_in_training():
    layer, x = EfficientAttention(8, 2, dropout=0.5), torch.randn(2, 5, 8)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


def test_bad_input_is_explained():
    layer, x = SuperAttention(8, 2, context_length=4), torch.randn(2, 4, 8)
    for error, message, attempt in [
        (ValueError, "has 5 keys, but this SuperAttention has context_length=4", lambda: layer(torch.randn(2, 5, 8))),
        (ValueError, r"must be \(batch, length, 8\)", lambda: layer(x[..., :6])),
        (ValueError, "as many values as keys", lambda: layer(x, x, x[:, :3])),
        (ValueError, r"key_padding_mask must have the shape \(2, 4\)", lambda: layer(x, key_padding_mask=x[0] > 0)),
        (ValueError, r"attn_mask must have the shape \(4, 4\)", lambda: layer(x, attn_mask=torch.zeros(2, 4, 4))),
        (TypeError, "True for what is hidden", lambda: layer(x, key_padding_mask=torch.ones(2, 4, dtype=torch.int64))),
        (ValueError, "multiple of num_heads", lambda: EfficientAttention(10, 4)),
        (ValueError, "context_length must be at least 1", lambda: SuperAttention(8, 2, context_length=0)),
    ]:
        with pytest.raises(error, match=message):
            attempt()


@pytest.mark.slow
def test_the_layers_work_without_the_device():
    script = """
        import anygpu, torch
        print(anygpu.nn.SuperAttention(8, 2, context_length=4)(torch.ones(3, 4, 8)).shape, hasattr(torch, "anygpu"))
    """
    assert run_python(script, ANYGPU_REGISTER="0").stdout == "torch.Size([3, 4, 8]) False\n"
