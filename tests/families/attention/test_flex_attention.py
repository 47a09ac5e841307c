"""`flex_attention` against dense float64 attention, and against PyTorch's own result on the CPU."""

import contextlib
import logging
import math

import offline
import pytest
import torch
from offline import meta
from support import AMPERE, AVX2, HOPPER, MINIMAL, NATIVE, results, run_python
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from anygpu.backend.device import devices
from anygpu.backend.operators.attention.flex import slabs
from anygpu.backend.operators.attention.flex.fused import BACKWARD, FORWARD
from anygpu.backend.operators.attention.flex.programs import PROGRAMS
from anygpu.families.attention import known_answer
from anygpu.families.attention.schedules.matrix import MatrixSchedule
from anygpu.runtime.opencl.driver import reveal_hopper_instructions

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def _fused_unless_said(caplog, request):
    torch._dynamo.reset()
    yield
    is_unfused = any("cannot fuse" in each.getMessage() for each in caplog.get_records("call"))
    assert is_unfused == ("cannot_be_fused" in request.node.name)


def operands(batch=2, heads=4, key_heads=2, queries=150, keys=150, size=16):
    shapes = (heads, queries), (key_heads, keys), (key_heads, keys)
    return [torch.randn(batch, *shape, size).bfloat16().float() for shape in shapes]


def dense(query, key, value, score, mask, scale=None):
    """The functions get indices that broadcast. Gives the output and the log-sum-exp: zero for an empty row."""
    key, value = (each.repeat_interleave(query.size(1) // key.size(1), 1) for each in (key, value))
    scores = query @ key.mT * (query.size(3) ** -0.5 if scale is None else scale)
    index = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score(scores, *index) if score else scores
    is_seen = mask(*index) if mask else torch.ones_like(scores, dtype=torch.bool)
    has_keys = is_seen.any(3, keepdim=True)
    scores = scores.masked_fill(~is_seen & has_keys, -math.inf)
    return scores.softmax(3) @ value * has_keys, scores.logsumexp(3) * has_keys[..., 0]


def check(functions, tensors, device=NATIVE, *, dtype=None, block=128, attend=flex_attention, scale=None, **options):
    """`functions` makes the score and mask functions of what follows the query, key and value in `tensors`."""

    def ours(query, key, value, *captured):
        score, mask = functions(*captured)
        shape = query.size(0), None, query.size(2), key.size(2)
        blocks = mask and create_block_mask(mask, *shape, device=device, BLOCK_SIZE=block)
        output, more = attend(query, key, value, score, blocks, scale, True, return_aux=AuxRequest(lse=True))
        return output, more.lse.masked_fill(more.lse.isneginf(), 0)

    def exact(query, key, value, *captured):
        return dense(query, key, value, *functions(*captured), scale)

    found = results(ours, tensors, device, dtype=dtype, **options)
    for actual, expected in zip(found, results(exact, tensors, "cpu", dtype=torch.float64, **options), strict=True):
        bound = {None: 2e-5, torch.float64: 1e-12}.get(dtype) or 4 * torch.finfo(dtype).eps
        assert (actual - expected).norm() <= bound * expected.norm()


def window(b, h, q, k):
    return (q >= k) & (q - k < 40)


def capped_with_slopes(slopes, documents):
    def score(old, b, h, q, k):
        return 3 * torch.tanh(old / 3) + slopes[h] * (k - q)

    return score, lambda b, h, q, k: window(b, h, q, k) & (documents[b, q] == documents[b, k]) & (q % 50 != 7)


def slopes_and_documents(length=150):
    return [torch.rand(4).bfloat16().float() / 8, torch.rand(2, length).mul(1.03).long().cumsum(1)]


@exhaustive
def test_the_known_answer():
    known_answer.with_functions(devices.opened(NATIVE))


@pytest.mark.parametrize(
    ("device", "dtype", "block"),
    [
        pytest.param(NATIVE, None, 64, marks=slow),
        pytest.param(MINIMAL, None, (24, 50), marks=slow),
        pytest.param(NATIVE, torch.bfloat16, 7, marks=exhaustive),
        pytest.param(AVX2, None, 128, marks=exhaustive),
        pytest.param(AMPERE, torch.float16, 32, marks=exhaustive),
        pytest.param(AMPERE, None, 32, marks=exhaustive),
        pytest.param(HOPPER, torch.float16, 64, marks=exhaustive),
        pytest.param("rdna3", torch.float16, 32, marks=exhaustive),
    ],
)
def test_capping_slopes_documents_groups_and_empty_rows(device, dtype, block, under):
    device = device if ":" in device else under(device)
    check(capped_with_slopes, operands() + slopes_and_documents(), device, dtype=dtype, block=block)


@exhaustive
def test_an_added_bias_on_the_overlapped_schedule():
    def functions(slopes):
        return (lambda old, b, h, q, k: old + slopes.detach()[h] * (k - q)), window

    tensors = [*operands(batch=1, heads=2, key_heads=1, queries=100, keys=130, size=32), torch.tensor([0.25, 0.125])]
    check(functions, tensors, HOPPER, dtype=torch.float16, block=64)


@slow
def test_compiled_with_its_neighbours_for_several_lengths():
    @torch.compile(fullgraph=True)
    def attend(query, *others, **options):
        return flex_attention(query * 2 - query, *others, **options)

    for length in (150, 131, 170):
        tensors = operands(queries=length, keys=length) + slopes_and_documents(length)
        check(capped_with_slopes, tensors, block=64, attend=attend)


def added(bias):
    return (lambda old, b, h, q, k: old + bias[b, h, q, k]), None


def by_distance(table, gain):
    return (lambda old, b, h, q, k: old * gain + table[(q - k).abs().clamp(max=9), h] + table[-1, 0] * k / 99), window


@exhaustive
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("functions", "shapes"), [(added, [(2, 4, 70, 90)]), (by_distance, [(10, 4), ()])])
def test_the_gradients_of_captured_tensors(functions, shapes, compiles, monkeypatch):
    monkeypatch.setattr(slabs, "_PAIRS_IN_A_SLAB", 20000)
    tensors = operands(queries=70, keys=90) + [torch.randn(shape) for shape in shapes]
    check(functions, tensors, attend=torch.compile(flex_attention) if compiles else flex_attention)


@exhaustive
def test_hidden_pairs_spoil_no_gradient(monkeypatch):
    monkeypatch.setattr(slabs, "_PAIRS_IN_A_SLAB", 20000)

    def functions(gains, table):
        # Only the reference is spared the hidden pairs' NaN and bad indices.
        distance = (lambda q, k: (q - k).clamp(0, 39)) if table.is_cpu else (lambda q, k: q - k)
        return (lambda old, b, h, q, k: old * table[distance(q, k)] - gains[h] * distance(q, k).log1p()), window

    check(functions, [*operands(queries=70, keys=90), torch.rand(4), torch.rand(40)], block=16)


@exhaustive
@pytest.mark.parametrize("how", ["detach", "no_grad"])
def test_a_score_function_may_stop_a_gradient(how):
    def functions(slopes):
        def score(old, b, h, q, k):
            with torch.no_grad() if how == "no_grad" else contextlib.nullcontext():
                fixed = slopes.detach()[h] * 2 if how == "detach" else slopes[h] * 2
            return old + (fixed + slopes[h]) * (k - q)

        return score, window

    check(functions, [*operands(queries=40, keys=40), torch.rand(4) / 8])


@exhaustive
def test_a_block_mask_from_compiled_code():
    def attend(query, key, value, score, _, *others, **options):
        blocks = create_block_mask(window, None, None, 150, 150, device=NATIVE)
        return flex_attention(query, key, value, score, blocks, *others, **options)

    check(lambda: (None, window), operands(), attend=torch.compile(attend, fullgraph=True), gradients=False)
    torch.testing.assert_close(
        torch.compile(create_block_mask)(window, None, None, 150, 150, NATIVE).to("cpu").as_tuple()[:-1],
        create_block_mask(window, None, None, 150, 150, "cpu").as_tuple()[:-1],
    )


@exhaustive
@pytest.mark.parametrize("scale", [None, -0.3])
def test_without_functions(scale):
    check(lambda: (None, None), operands(queries=33, size=24), scale=scale)


@pytest.mark.parametrize("device", [pytest.param(NATIVE, marks=slow), pytest.param(MINIMAL, marks=exhaustive)])
def test_decoding_with_new_numbers_compiles_nothing(device, nothing_fused):
    programs = []
    for step, keys in enumerate((200, 201, 202, 203, 204, 205)):

        def functions(slopes, cap, last=keys - 1):
            def score(old, b, h, q, k):
                return cap * torch.tanh(old / cap) + slopes[h] * (k - q - last)

            return score, lambda b, h, q, k: q + last - k < 50

        check(
            functions,
            [*operands(queries=1, keys=keys), torch.rand(4), torch.tensor(2.0 + step)],
            device,
            gradients=False,
        )
        stats = torch.anygpu.kernel_stats(device)
        programs.append(stats["compiled"] + stats["loaded"])
    assert programs[-1] == programs[2]


@slow
def test_it_matches_pytorch_on_the_cpu_with_peaks_and_shared_keys():
    query, key, value = operands()
    bias = torch.randn(2, 1, 150, 150)

    def on(device, request):
        table = bias.to(device)
        blocks = create_block_mask(lambda b, h, q, k: k < q, 2, None, 150, 150, device=device)
        tensors = (each.to(device) for each in (query, key[:1], value[:1]))
        score = lambda old, b, h, q, k: old + table[b][0][q][k]  # noqa: E731
        return flex_attention(*tensors, score, blocks, enable_gqa=True, return_aux=request)

    (output, more), (expected, theirs) = on(NATIVE, AuxRequest(True, True)), on("cpu", AuxRequest(lse=True))
    torch.testing.assert_close((output.cpu(), more.lse.cpu()), (expected, theirs.lse))
    scores = query @ key[:1].repeat_interleave(2, 1).mT / 4 + bias
    torch.testing.assert_close(
        more.max_scores.cpu(), scores.masked_fill(torch.ones(150, 150).triu() > 0, -math.inf).amax(3)
    )


@exhaustive
@pytest.mark.parametrize(
    ("block", "dtype", "compiles"),
    [(64, None, False), (20, None, False), (64, torch.float64, False), (64, torch.float64, True)],
)
def test_blocks_that_are_not_listed_are_not_seen(block, dtype, compiles):
    """float64 takes the unfused path."""
    count = -(-150 // block)
    lists = (
        torch.ones(1, 1, count, dtype=torch.int32),
        torch.arange(count, dtype=torch.int32).expand(1, 1, count, -1).mT,
    )
    blocks = BlockMask.from_kv_blocks(*(e.to(NATIVE) for e in lists), BLOCK_SIZE=block, seq_lengths=(150, 150))
    functions = lambda bias: ((lambda old, b, h, q, k: old + bias[k]), lambda b, h, q, k: q // block == k // block)  # noqa: E731

    def attend(query, key, value, score, _, *others, **options):
        return flex_attention(query, key, value, score, blocks, *others, **options)

    wrap = torch.compile(fullgraph=True) if compiles else lambda function: function
    check(functions, [*operands(), torch.randn(150)], dtype=dtype, attend=wrap(attend))


@slow
def test_hidden_blocks_are_not_read():
    query, key, value = (each.to(NATIVE) for each in operands(queries=256, keys=256))
    value[:, :, :64] = math.nan
    blocks = create_block_mask(window, None, None, 256, 256, device=NATIVE, BLOCK_SIZE=64)
    has_nan = flex_attention(query, key, value, block_mask=blocks, enable_gqa=True).cpu().isnan().any(3)
    assert has_nan[:, :, :64].all() and not has_nan[:, :, 128:].any()


@exhaustive
@pytest.mark.parametrize("block", [32, (16, 48)])
def test_a_block_mask_is_made_in_slabs(block, monkeypatch):
    monkeypatch.setattr(slabs, "_PAIRS_IN_A_SLAB", 20000)
    documents = slopes_and_documents()[1]

    def made(device):
        own = documents.to(device)
        mask = lambda b, h, q, k: (own[b, q] == own[b, k]) & (k <= q + h)  # noqa: E731
        return create_block_mask(mask, 2, 3, 150, 140, device=device, BLOCK_SIZE=block).to("cpu").as_tuple()[:-1]

    torch.testing.assert_close(made(NATIVE), made("cpu"))


@exhaustive
@pytest.mark.parametrize("compiles", [False, True])
def test_what_cannot_be_fused_is_still_right(compiles, caplog):
    def functions(places):
        return (lambda old, b, h, q, k: old + (places.detach()[q] * places.detach()[k]).sum(-1)), window

    with caplog.at_level(logging.WARNING, "anygpu"):
        tensors = [*operands(queries=40, keys=40), torch.randn(40, 3)]
        check(functions, tensors, attend=torch.compile(flex_attention) if compiles else flex_attention)
    assert "it needs memory for each pair" in caplog.text


@exhaustive
def test_bad_input():
    tensors, table = [each.to(NATIVE) for each in operands(key_heads=4)], torch.randn(40, device=NATIVE)
    score = lambda old, b, h, q, k: old + table[q - k]  # noqa: E731
    flex_attention(*tensors, score, create_block_mask(window, None, None, 150, 150, device=NATIVE)).cpu()
    with pytest.raises(RuntimeError, match="indexed a tensor out of range"):
        flex_attention(*tensors, score).cpu()
    with pytest.raises(Exception, match="does not suit 2 batches and 4 heads"):
        flex_attention(*tensors, block_mask=create_block_mask(window, 3, None, 150, 150, device=NATIVE))
    with pytest.raises(Exception, match="block_mask to be on the same device"):
        flex_attention(*tensors, block_mask=create_block_mask(window, None, None, 150, 150, device="cpu"))
    with pytest.raises(Exception, match="only CUDA has"):
        flex_attention(*tensors, kernel_options={"BACKEND": "FLASH"})


@exhaustive
@pytest.mark.parametrize("compiles", [False, True])
def test_autocast_checkpoints_and_inference_mode(compiles):
    tensors = operands(key_heads=4)
    blocks = create_block_mask(window, None, None, 150, 150, device=NATIVE)

    def attend(*given):
        with torch.autocast("anygpu", torch.bfloat16):
            return flex_attention(*given, block_mask=blocks)

    def checkpointed(*given):
        return torch.utils.checkpoint.checkpoint(attend, *given, use_reentrant=False)

    wrap = torch.compile if compiles else lambda function: function
    found = results(wrap(checkpointed), tensors, NATIVE)
    expected = results(lambda *given: dense(*given, None, window)[0], tensors, "cpu")
    assert found[0].dtype is torch.bfloat16
    torch.testing.assert_close(found, expected, atol=0.04, rtol=0.02, check_dtype=False)
    with torch.inference_mode():
        assert torch.equal(wrap(attend)(*(each.to(NATIVE) for each in tensors)).cpu(), found[0])


@exhaustive
def test_transformers_under_the_cuda_alias():
    pytest.importorskip("transformers")
    process = run_python(
        """
        import copy, torch, anygpu
        anygpu.alias_cuda()
        from transformers import Gemma2Config, Gemma2ForCausalLM
        sizes = dict(hidden_size=32, intermediate_size=32, head_dim=16, num_attention_heads=4, num_key_value_heads=2)
        config = Gemma2Config(vocab_size=50, num_hidden_layers=2, sliding_window=20, **sizes)
        config.initializer_range, config.attn_logit_softcapping = 0.3, 0.1
        theirs = Gemma2ForCausalLM._from_config(config, attn_implementation="eager")
        ours = copy.deepcopy(theirs).cuda()
        ours.set_attn_implementation("flex_attention")
        tokens, padding = torch.randint(3, 50, (2, 140)), torch.arange(140) >= torch.tensor([[0], [9]])
        found = []
        for model in (theirs, ours):
            given, mask = tokens.to(model.device), padding.long().to(model.device)
            model(given, attention_mask=mask).logits[:, 9:].square().mean().backward()
            text = model.eval().generate(given, attention_mask=mask, max_new_tokens=4, do_sample=False)
            found.append([text.cpu(), *(each.grad.cpu() for each in model.parameters())])
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)
        from anygpu.backend.operators.attention.flex.programs import PROGRAMS
        assert PROGRAMS
        """,
        ANYGPU_STRICT="1",
    )
    assert process.returncode == 0 and "cannot fuse" not in process.stderr, process.stderr


@exhaustive
@pytest.mark.parametrize("generation", [(8, 6), (9, 0)])
@pytest.mark.parametrize("is_capped", [False, True])
def test_nvidias_kernels_keep_their_registers(generation, is_capped):
    slopes = torch.rand(4, device=NATIVE)
    score = (lambda old, b, h, q, k: 3 * torch.tanh(old / 3) + slopes[h] * (k - q)) if is_capped else None
    blocks = create_block_mask(window, None, None, 150, 150, device=NATIVE)
    flex_attention(*(each.to(NATIVE) for each in operands(key_heads=4)), score, blocks)
    query, key, value, output, gradient = (meta(8, 4, 2048, 64, dtype=torch.bfloat16) for _ in range(5))
    lists = [meta(1, 1, 16, *more, dtype=torch.int32) for more in ([], [16]) * 2]
    options = lists, [128, 128], [meta(4)] * is_capped, [], len(PROGRAMS) - 1, 0.125
    saved, chip = (gradient, None, query, key, value, output, meta(8, 4, 2048, 2)), offline.nvidia(generation)
    calls = offline.calls(chip, FORWARD, query, key, value, *options) + offline.calls(chip, BACKWARD, *saved, *options)
    sources = [call.source(chip) for call in calls if isinstance(call.arguments[0], MatrixSchedule)]
    assemblies = [reveal_hopper_instructions(offline.ptx(each, "sm_90").encode()).decode() for each in sources]
    reports = [offline.ptxas_report(each, "sm_90a") for each in assemblies]
    assert len(reports) == 3 and not any("serialized" in each for each in reports)
    # With the slope, Ampere's pass for the queries keeps one register in memory.
    assert sum(map(offline.spilled_bytes, reports)) <= 16 * is_capped
