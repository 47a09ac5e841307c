"""Fused attention on each schedule, against plain float64 on the CPU."""

import functools
import math

import pytest
import torch
from support import AMPERE, AVX2, HOPPER, MINIMAL, NATIVE, results
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from anygpu.backend.device import devices
from anygpu.backend.operators.table import dtype_of
from anygpu.families.attention import settings
from anygpu.runtime.errors import Unsuitable
from anygpu.runtime.programs import Programs

attention = functional.scaled_dot_product_attention
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)

#: Norm-wise. Half precision rounds the weights and the results.
TOLERANCES = {torch.float32: 1e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}
#: A device, a dtype and a head size. Emulated float32 goes as pieces, and takes PoCL a minute to compile.
CPU, FMA = (NATIVE, torch.float32, 32), (MINIMAL, torch.float32, 32)
HALF, PIECES, WGMMA = (AMPERE, torch.float16, 16), (AMPERE, torch.float32, 16), (HOPPER, torch.bfloat16, 32)
each_schedule = pytest.mark.parametrize(("device", "dtype", "size"), [CPU, FMA, HALF, slow(*PIECES), slow(*WGMMA)])
each_float32_schedule = pytest.mark.parametrize(("device", "dtype", "size"), [CPU, FMA, slow(*PIECES)])
each_schedule_slowly = pytest.mark.parametrize(("device", "dtype", "size"), [CPU, slow(*FMA), slow(*HALF)])


def operands(dtype, size, *, batch=(2,), heads=(2, 2), lengths=(131, 101), value_size=None):
    shapes = (heads[0], lengths[0], size), (heads[1], lengths[1], size), (heads[1], lengths[1], value_size or size)
    return [torch.randn(*batch, *shape).to(dtype) for shape in shapes]


def weights(query, key, mask=None, is_causal=False, scale=None):
    if query.ndim > 2:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1) * ~is_blind


def reference(query, key, value, *, kept=1, **options):
    if query.ndim > 2:
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    return (weights(query, key, **options) * kept) @ value


def fused(query, key, value, mask=None, **options):
    mask = None if mask is None else mask.to(query.device)
    return attention(query, key, value, mask, enable_gqa=query.ndim > 2, **options)


def assert_near(actual, expected, tolerance):
    for found, wanted in zip(actual, expected, strict=True):
        assert found.shape == wanted.shape
        assert (found.double() - wanted).norm() <= tolerance * wanted.norm()


def check(device, inputs, *, prepare=lambda *inputs: inputs, **options):
    actual = results(lambda *leaves: fused(*prepare(*leaves), **options), inputs, device)
    expected = results(lambda *leaves: reference(*prepare(*leaves), **options), inputs, "cpu", dtype=torch.float64)
    assert {each.dtype for each in actual} == {inputs[0].dtype}
    assert_near(actual, expected, TOLERANCES[inputs[0].dtype])
    return actual


def launches(device, function):
    before = devices.flushed(device).launch_count
    function()
    return devices.flushed(device).launch_count - before


@each_schedule
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("lengths", [(128, 128), (131, 101), (97, 197)])
def test_lengths(device, dtype, size, is_causal, lengths):
    check(device, operands(dtype, size, lengths=lengths), is_causal=is_causal)


@pytest.mark.parametrize(("device", "dtype", "size"), [slow(*FMA), slow(*HALF)])
@pytest.mark.parametrize("lengths", [(1, 70), (5, 3)])
def test_short_sequences(device, dtype, size, lengths):
    check(device, operands(dtype, size, lengths=lengths))


@each_schedule
@pytest.mark.parametrize("heads", [(6, 2), (2, 1)])
def test_grouped_queries(device, dtype, size, heads):
    check(device, operands(dtype, size, heads=heads), is_causal=True, scale=0.2)


def test_cores_share_a_single_head():
    check(NATIVE, operands(torch.float32, 32, batch=(), heads=(1, 1), lengths=(200, 300)), is_causal=True)


@pytest.mark.slow
@each_schedule
def test_heads_split_from_one_projection(device, dtype, size):
    check(device, [torch.randn(2, 100, 3, 2, size).to(dtype)], prepare=lambda packed: packed.permute(2, 0, 3, 1, 4))


@pytest.mark.slow
@each_schedule
def test_rows_that_are_not_contiguous_or_aligned(device, dtype, size):
    def prepare(query, key, value):
        return query.mT.contiguous().mT, functional.pad(key, (1, 2))[..., 1:-2], value[:1].expand_as(value)

    check(device, operands(dtype, size), prepare=prepare)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "dtype", "size", "value_size"),
    [
        (NATIVE, torch.float32, 1, 7),
        (NATIVE, torch.float16, 80, 112),
        (NATIVE, torch.float32, 256, 256),
        (AVX2, torch.float32, 72, 48),
        (MINIMAL, torch.bfloat16, 80, 24),
        (MINIMAL, torch.float32, 256, 200),
        (AMPERE, torch.bfloat16, 20, 9),
    ],
)
def test_head_sizes(device, dtype, size, value_size):
    check(device, operands(dtype, size, value_size=value_size), is_causal=True)


@pytest.mark.parametrize("device", [slow(NATIVE), exhaustive(MINIMAL)])
def test_the_widest_heads_are_fused_where_their_scores_would_be_large(monkeypatch, device):
    monkeypatch.setattr(settings, "_SCORES_PART", 1 << 40)
    inputs = operands(torch.float32, 512, batch=(1,), heads=(1, 1))
    check(device, inputs)
    assert fused(*(each.to(device).requires_grad_() for each in inputs)).grad_fn.name() == "AttentionBackward"


@pytest.mark.parametrize(
    ("profile", "dtype"),
    [
        slow("rdna3", torch.bfloat16),
        *(exhaustive(profile, torch.float16) for profile in ("volta", "turing", "rdna4", "cdna3", "battlemage")),
        *(exhaustive(profile, torch.bfloat16) for profile in ("cdna1", "alchemist", "anv_battlemage")),
    ],
)
def test_other_chips_matrix_units(under, profile, dtype):
    device, mask = under(profile), torch.ones(131, 101).tril(20).bool() & (torch.rand(131, 101) > 0.1)
    assert settings.on_matrix_units(
        settings.Sizes(2, 2, 1, 131, 101, 32, 16), dtype_of(dtype), devices.opened(device).capabilities
    )
    check(device, operands(dtype, 32, heads=(2, 1), value_size=16), mask=mask)


@pytest.mark.slow
def test_float32_in_pieces_on_wgmma():
    check(HOPPER, operands(torch.float32, 32, batch=(1,), heads=(2, 1), lengths=(70, 45)), is_causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_scales_that_are_not_positive(scale):
    check(NATIVE, operands(torch.float32, 32), scale=scale)


@pytest.mark.slow
def test_other_ranks():
    query, key, value = operands(torch.float32, 32, batch=(2, 3))
    check(NATIVE, [query[0, 0, 0], key[0, 0, 0], value[0, 0, 0]])
    check(NATIVE, [query, key[:1], value[:1]], mask=torch.rand(3, 1, 1, 101) > 0.5)


@each_schedule_slowly
def test_boolean_masks(device, dtype, size):
    mask = torch.rand(2, 1, 131, 101) > 0.4
    mask[:, :, 7], mask[:, :, 20, :80] = False, False
    output, of_query, *_ = check(device, operands(dtype, size), mask=mask)
    assert not output[:, :, 7].any() and not of_query[:, :, 7].any()
    check(device, operands(dtype, size), mask=mask[0, 0], is_causal=True)


@pytest.mark.parametrize(("device", "dtype", "size"), [slow(*CPU), FMA, slow(*HALF)])
def test_additive_masks(device, dtype, size):
    mask = torch.randn(2, 131, 101)
    # The lowest float swallows a row's scores, and so leaves its weights equal.
    mask[:, 3], mask[:, 9], mask[:, :, 50] = -math.inf, torch.finfo().min, -math.inf
    check(device, operands(dtype, size), mask=mask)


def masks_with_structure(queries, keys):
    causal = torch.ones(queries, keys, dtype=torch.bool).tril()
    hole = causal.clone()
    hole[-1, 0] = False
    documents = torch.arange(queries)[:, None] // 150 == torch.arange(keys) // 70
    padded = torch.stack([causal & (torch.arange(keys) >= 140), ~causal])[:, None]
    return (
        causal,
        causal.triu(-40),
        hole,
        documents,
        padded,
        causal.new_ones(queries, keys),
        ~causal.new_ones(queries, keys),
    )


@pytest.mark.parametrize(("device", "dtype", "size"), [CPU, slow(*FMA), slow(*HALF), exhaustive(*WGMMA)])
def test_masks_that_hide_whole_blocks(device, dtype, size):
    inputs = operands(dtype, size, lengths=(261, 203))
    for mask in (masks := masks_with_structure(261, 203)):
        check(device, inputs, mask=mask)
    check(device, inputs, mask=masks[3], is_causal=True)


@pytest.mark.parametrize(("device", "dtype", "size"), [slow(*CPU), FMA])
def test_additive_masks_that_hide_whole_blocks(device, dtype, size):
    masks = masks_with_structure(261, 203)
    for seen, hidden in (masks[1], -math.inf), (masks[4], torch.finfo().min):
        mask = torch.where(seen, 0, hidden)
        mask[..., 100, 70] = 1.5
        check(device, operands(dtype, size, lengths=(261, 203)), mask=mask)


@pytest.mark.parametrize(("device", "dtype", "size"), [CPU, slow(*FMA), slow(*HALF)])
def test_hidden_blocks_are_never_visited(device, dtype, size):
    """A weight of zero would still spread NaN."""
    inputs, mask = operands(dtype, size, lengths=(131, 261)), torch.ones(131, 261, dtype=torch.bool)
    mask[:, 64:192] = False
    clean = results(functools.partial(fused, mask=mask), inputs, device)
    for operand in inputs[1:]:
        operand[:, :, 64:192] = math.nan
    torch.testing.assert_close(results(functools.partial(fused, mask=mask), inputs, device), clean, rtol=0, atol=0)


def test_masks_at_ever_new_lengths():
    """After a few, a plan is resized rather than traced."""
    for length in range(100, 330, 23):
        check(
            NATIVE,
            operands(torch.float32, 32, lengths=(length, length + 3)),
            mask=masks_with_structure(length, length + 3)[1],
        )


def test_a_causal_mask_gives_the_bits_of_is_causal():
    inputs, mask = operands(torch.float32, 32), torch.ones(131, 101, dtype=torch.bool).tril()
    masked, causal = (
        results(functools.partial(fused, **each), inputs, NATIVE) for each in ({"mask": mask}, {"is_causal": True})
    )
    # The keys' pass may start its chunks elsewhere.
    torch.testing.assert_close(masked[:2], causal[:2], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 1, 1, 101), (131, 1)])
def test_masks_that_broadcast_along_a_sequence(shape):
    for mask in torch.rand(shape) > 0.3, torch.arange(math.prod(shape)).view(shape) % 150 < 30:
        check(NATIVE, operands(torch.float32, 32), mask=mask)


def kept_by_dropout(device, dtype, size, probability):
    """With equal weights and rows of the identity as values, the output shows the mask."""
    query, key, _ = (torch.zeros_like(each).to(device) for each in operands(dtype, size))
    parts = []
    for value in functional.pad(torch.eye(101, dtype=dtype), (0, -101 % size)).split(size, 1):
        torch.manual_seed(5)
        parts.append(fused(query, key, value.repeat(2, 2, 1, 1).to(device), dropout_p=probability).cpu())
    return torch.cat(parts, -1)[..., :101] != 0


@each_schedule_slowly
def test_dropout(device, dtype, size):
    kept, inputs = kept_by_dropout(device, dtype, size, 0.25), operands(dtype, size)
    assert torch.equal(kept, kept_by_dropout(*CPU, 0.25))
    centred = kept.double() - 0.75
    assert centred.mean().abs() < 0.01
    for dim in range(4):
        assert (centred * centred.roll(1, dim)).mean().abs() < 0.005
    torch.manual_seed(5)
    actual = results(functools.partial(fused, dropout_p=0.25, is_causal=True), inputs, device)
    exact = functools.partial(reference, kept=kept.double() / 0.75, is_causal=True)
    assert_near(actual, results(exact, inputs, "cpu", dtype=torch.float64), TOLERANCES[dtype])


def test_dropout_draws_anew_and_can_drop_everything():
    inputs = [each.to(NATIVE) for each in operands(torch.float32, 32)]
    assert not torch.equal(*(fused(*inputs, dropout_p=0.5).cpu() for _ in range(2)))
    assert not fused(*inputs, dropout_p=1.0).cpu().any()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(use_reentrant):
    inputs, layer = operands(torch.float32, 32), functools.partial(fused, dropout_p=0.25)

    def gradients(function):
        torch.manual_seed(5)
        leaves = [each.to(NATIVE).requires_grad_() for each in inputs]
        output = function(*leaves)
        output.backward(output.detach())
        return [leaf.grad.cpu() for leaf in leaves]

    recomputed = gradients(functools.partial(checkpoint, layer, use_reentrant=use_reentrant))
    torch.testing.assert_close(recomputed, gradients(layer), rtol=0, atol=0)


def test_autocast():
    def mixed(*inputs):
        with torch.autocast("anygpu", torch.float16):
            return fused(*inputs)

    inputs = [each.float() for each in operands(torch.float16, 16)]
    actual = results(mixed, inputs, AMPERE)
    assert [each.dtype for each in actual] == [torch.float16] + [torch.float32] * 3
    assert_near(actual, results(reference, inputs, "cpu", dtype=torch.float64), TOLERANCES[torch.float16])


EXTREMES = {
    "huge queries and tiny keys": lambda q, k, v: (q * 2.0**80, k * 2.0**-80, v),
    "the largest queries that are split": lambda q, k, v: (q * 2.0**21, k * 2.0**-21, v),
    "keys too tiny to split": lambda q, k, v: (q * 2.0**120, k * 2.0**-120, v),
    "huge values": lambda q, k, v: (q, k, v * 2.0**120),
    "values too tiny to split": lambda q, k, v: (q, k, v * 2.0**-118),
    "all positive": lambda q, k, v: (q.abs(), k.abs(), v.abs()),
    "spread exponents": lambda q, k, v: (q * (spread := torch.logspace(-20, 20, q.shape[-1])), k / spread, v * spread),
    "one head too tiny": lambda q, k, v: (q, k, v * torch.tensor([1, 2.0**-118]).view(2, 1, 1)),
}


@each_float32_schedule
@pytest.mark.parametrize("name", EXTREMES)
def test_the_float32_bound(device, dtype, size, name):
    """The bound of docs/internals/attention.md, and an error of the same order as that of float32 on the CPU."""
    inputs = EXTREMES[name](*operands(dtype, size))
    query, key, value = (each.double() for each in inputs)
    exact, keys = reference(query, key, value), key.shape[-2]
    error = (fused(*(each.to(device) for each in inputs)).cpu() - exact).abs()
    reach = (query.abs() @ key.abs().mT).amax(-1, keepdim=True) * size**-0.5
    per_score = 37 + size / 16 if device == AMPERE else size
    scale = weights(query, key) @ value.abs()
    assert (error <= (2 * (per_score + 7) * reach + 3 * keys + 50) * 2.0**-24 * scale).all()
    assert (error / scale).norm() <= 2 * ((reference(*inputs) - exact) / scale).norm()


@each_float32_schedule
def test_gradients_of_extreme_inputs(device, dtype, size):
    for name in ("huge queries and tiny keys", "all positive", "one head too tiny"):
        inputs = EXTREMES[name](*operands(dtype, size))
        exact = results(reference, inputs, "cpu", dtype=torch.float64)
        for ours, theirs, wanted in zip(
            results(fused, inputs, device), results(reference, inputs, "cpu"), exact, strict=True
        ):
            assert (ours - wanted).norm() <= 3 * (theirs - wanted).norm()


each_split = pytest.mark.parametrize(
    ("device", "dtype", "size"), [CPU, FMA, slow(*PIECES), slow(HOPPER, torch.float32, 32)]
)


@each_split
def test_weights_whose_pieces_would_underflow(device, dtype, size):
    """The first key takes nearly all the weight and has no value. The others weigh about 2⁻¹²⁰."""
    query, key, value = operands(dtype, size, lengths=(97, 101))
    query.zero_()[..., 0] = 1
    key[..., 0] = torch.randint(-85, -82, key.shape[:-1])
    key[..., 0, 0], value[..., 0, :] = 0, 0
    inputs = query, key, value * 2.0**20
    exact = reference(*(each.double() for each in inputs), scale=1.0)
    # An exponent of 120 is itself rounded by 2⁻¹⁸. Pieces that underflow are off by 2⁻¹⁴.
    assert_near([fused(*(each.to(device) for each in inputs), scale=1.0).cpu()], [exact], 2.0**-17)


@each_split
@pytest.mark.parametrize(
    "exponents", [pytest.param((-20, 20, -60, -56), id="tiny"), pytest.param((-21, 21, 21, 21), id="huge")]
)
def test_score_gradients_at_the_ends_of_the_range(device, dtype, size, exponents):
    """Every operand can be split. A score's gradient is about 2⁻¹²⁰, or as large as such operands make it."""

    def of_query(function, query, key, value, upstream):
        return torch.autograd.grad(function(query.requires_grad_(), key, value), query, upstream)[0].cpu()

    query, key, value = operands(dtype, size)
    inputs = [each * 2.0**power for each, power in zip((query, key, value, query.flip(0)), exponents, strict=True)]
    actual = of_query(fused, *(each.to(device) for each in inputs))
    assert_near([actual], [of_query(reference, *(each.double() for each in inputs))], TOLERANCES[dtype])


@each_float32_schedule
@pytest.mark.parametrize("factor", [2.0**21, 1e12])
def test_huge_scores_pick_one_key(device, dtype, size, factor):
    inputs = operands(dtype, size)
    inputs[0] *= factor
    actual, expected = results(fused, inputs, device), results(reference, inputs, "cpu", dtype=torch.float64)
    assert_near(actual[::3], expected[::3], TOLERANCES[dtype])


@each_schedule
def test_non_finite_inputs(device, dtype, size):
    query, key, value = operands(dtype, size)
    value[0, 0, 5, 1], value[0, 0, 100, 2], value[0, 0, 7, 3] = math.inf, -math.inf, math.nan
    query[0, 1, 3, 0], key[1, 0, 9, 4] = math.nan, math.inf
    actual = fused(*(each.to(device) for each in (query, key, value))).cpu()
    expected = reference(query.double(), key.double(), value.double())
    torch.testing.assert_close(actual.double(), expected, equal_nan=True, rtol=0, atol=4 * TOLERANCES[dtype])


@each_schedule
@pytest.mark.usefixtures("nothing_fused")
def test_runs_agree_to_the_bit_and_new_sizes_compile_nothing(device, dtype, size):
    inputs, programs = operands(dtype, size, heads=(4, 2)), devices.opened(device).programs
    torch.testing.assert_close(results(fused, inputs, device), results(fused, inputs, device), rtol=0, atol=0)
    built = programs.compiled + programs.loaded
    check(device, operands(dtype, size, batch=(4,), heads=(4, 2), lengths=(147, 119)), is_causal=True, scale=0.1)
    assert programs.compiled + programs.loaded == built


def test_memory_is_linear_in_the_length():
    inputs = [each.to(NATIVE).requires_grad_() for each in operands(torch.float32, 32, lengths=(2048, 2048))]
    torch.anygpu.reset_peak_memory_stats(NATIVE)
    before = torch.anygpu.memory_allocated(NATIVE)
    output = fused(*inputs, is_causal=True)
    output.backward(output.detach())
    # The scores alone would take 64 times an operand.
    assert torch.anygpu.max_memory_allocated(NATIVE) - before < 24 * inputs[0].nbytes


def test_the_forward_pass_is_one_launch():
    inputs = [each.to(MINIMAL) for each in operands(torch.float32, 32)]
    assert launches(MINIMAL, lambda: fused(*inputs, is_causal=True)) == 1


@pytest.mark.slow
def test_what_the_kernels_do_not_serve_takes_pytorchs_path():
    inputs = [*operands(torch.float32, 32), torch.randn(131, 101)]
    exact = results(lambda q, k, v, mask: reference(q, k, v, mask=mask), inputs, "cpu", dtype=torch.float64)
    assert_near(results(fused, inputs, NATIVE), exact, 1e-6)
    check(NATIVE, operands(torch.float32, 264))
    query, key, value = (each.to(NATIVE) for each in inputs[:3])
    found = torch.func.grad(lambda query: fused(query, key, value).sum())(query)
    wanted = torch.func.grad(lambda query: reference(query, inputs[1].double(), inputs[2].double()).sum())
    assert_near([found.cpu()], [wanted(inputs[0].double())], 1e-6)
    assert fused(query[:0], key[:0], value[:0]).shape == (0, 2, 131, 32)


@pytest.mark.slow
def test_forward_mode_differentiation():
    def tangent(function, query, key, value):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(query, query), key, value)).tangent.cpu()

    inputs = operands(torch.float32, 32)
    actual = tangent(fused, *(each.to(NATIVE) for each in inputs))
    assert_near([actual], [tangent(reference, *(each.double() for each in inputs))], 1e-5)


@pytest.mark.slow
def test_gradients_that_the_driver_refuses_on_the_matrix_units_take_fma(monkeypatch):
    wanted, refused = Programs._wanted, set()

    def refusing(programs, call):
        if call.name == "key_gradients_kernel" and hasattr(call.arguments[0], "atom"):
            refused.add(call.key)
            raise Unsuitable("the driver refuses", call.group_size // 2)
        return wanted(programs, call)

    monkeypatch.setattr(Programs, "_wanted", refusing)
    # No other test has a program for these sizes.
    check(AMPERE, operands(torch.float16, 16, value_size=32, lengths=(33, 35)))
    assert refused


def test_the_operator_refuses_shapes_that_do_not_fit():
    query, key, value = (each.to(NATIVE) for each in operands(torch.float32, 32))
    with pytest.raises(RuntimeError, match="do not suit"):
        torch.ops.anygpu.attention(query, key, value[:, :, :50], None, None, 0.0, False, 1.0)


@pytest.mark.slow
def test_second_derivatives_need_the_math_backend():
    def gradient(function, query, key, value):
        return torch.autograd.grad(function(query, key, value).sum(), query, create_graph=True)

    inputs = operands(torch.float32, 32)
    with pytest.raises(RuntimeError, match="no second derivative"):
        results(functools.partial(gradient, fused), inputs, NATIVE)
    with sdpa_kernel(SDPBackend.MATH):
        actual = results(functools.partial(gradient, fused), inputs, NATIVE)
    assert_near(actual, results(functools.partial(gradient, reference), inputs, "cpu", dtype=torch.float64), 1e-5)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda q, k, v: (q, k[..., :16], v),
        lambda q, k, v: (q, k, v[:, :, :99]),
        lambda q, k, v: (q, k.half(), v),
        lambda q, k, v: (q, k.cpu(), v),
        lambda q, k, v: (q, k, v, q.new_ones(131, 101, dtype=torch.int32)),
    ],
)
@pytest.mark.slow
def test_bad_arguments_are_refused(spoil):
    with pytest.raises(RuntimeError):
        attention(*spoil(*(each.to(NATIVE) for each in operands(torch.float32, 32))))


@pytest.mark.parametrize("mask", [torch.arange(8) % 3 < 2, torch.arange(8.0) / 4], ids=["boolean", "additive"])
def test_a_mask_together_with_causality_where_the_kernel_does_not_serve(mask):
    x, future = torch.randn(1, 1, 8, 4), torch.ones(8, 8, dtype=torch.bool).triu(1)
    joined = mask & ~future if mask.dtype == torch.bool else mask.expand(8, 8).masked_fill(future, -torch.inf)
    actual = torch.nn.functional.scaled_dot_product_attention(*[x.to(NATIVE)] * 3, mask.to(NATIVE), is_causal=True)
    torch.testing.assert_close(actual.cpu(), torch.nn.functional.scaled_dot_product_attention(x, x, x, joined))
