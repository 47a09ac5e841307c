"""Products whose weights are computed as they are loaded, against the same PyTorch operations on the CPU."""

import offline
import pytest
import torch
from support import AMPERE, HOPPER, MINIMAL, NATIVE
from torch import Tensor

from anygpu.backend.fusing import fused
from anygpu.backend.operators.matmul.quantised import linear_by
from anygpu.families.matmul.settings import persistent
from anygpu.lang.dialects.slang import Slang

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def random_bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def by_table(rows, depth, packed, table, codes, scale_table, outer_scales):
    """Four bits that select from a table, with scales that are quantised again. Blocks run on across the rows."""
    scales = scale_table[codes.long()] * outer_scales.repeat_interleave(256)[: codes.numel()] + 0.5
    places = torch.stack([packed >> 4, packed & 15], -1).view(-1, 64)
    return (table[places.long()] * scales[:, None]).view(rows, depth)


def in_words(rows, depth, words, scales):
    """Eight codes down the depth to a word, and the rows side by side, in groups of 96."""
    codes = words.unsqueeze(1) >> 4 * torch.arange(8, dtype=torch.int32, device=words.device).view(8, 1) & 15
    return ((codes.view(-1, 96, rows) - 8) * scales.unsqueeze(1)).view(depth, rows).T


def joined(rows, depth, upper, lower, scales):
    return torch.cat([upper.float(), lower.float() - 128]).mul_(scales)


def interleaved(rows, depth, packed):
    result = torch.empty(rows * depth, device=packed.device)
    result[0::2], result[1::2] = packed >> 4, packed & 15
    return result.view(rows, depth)


def parts_of(weights, rows, depth):
    size = rows * depth
    if weights is by_table:
        tables = torch.randn(16), random_bytes(size // 64), torch.randn(256), torch.rand(-(-size // (64 * 256)))
        return [random_bytes(size // 2), *tables]
    if weights is in_words:
        return [random_bytes(depth // 8, 4 * rows).view(torch.int32), torch.randn(depth // 96, rows)]
    if weights is joined:
        return [random_bytes(100, depth).view(torch.int8), random_bytes(rows - 100, depth), torch.randn(rows, 1)]
    return [random_bytes(size // 2)]


FORMATS = [by_table, in_words, joined, interleaved]


def computed_product(x: Tensor, parts: list[Tensor], kind: int, rows: int, depth: int, is_turned: bool) -> Tensor:
    weights = FORMATS[kind](rows, depth, *parts)
    return x @ weights.to(x.dtype) if is_turned else linear_by(x, weights.to)


product = fused(computed_product)
operator = torch.ops.anygpu.computed_product.default


def with_peak(device, function, *args):
    torch.anygpu.synchronize(device)
    torch.anygpu.reset_peak_memory_stats(device)
    before, result = torch.anygpu.memory_allocated(device), function(*args).cpu()
    return result, torch.anygpu.max_memory_allocated(device) - before


def assert_close_sums(found, expected):
    """Sums in another order, rounded to the result's dtype."""
    scale = expected.float().square().mean().sqrt().item()
    torch.testing.assert_close(found, expected, rtol=2 * torch.finfo(found.dtype).eps, atol=1e-5 * scale)


def check(device, weights, dtype, vectors, rows, depth, is_turned=False, most_bytes=None):
    parts, x = parts_of(weights, rows, depth), torch.randn(vectors, rows if is_turned else depth).to(dtype)
    rest = FORMATS.index(weights), rows, depth, is_turned
    found, peak = with_peak(device, product, x.to(device), [each.to(device) for each in parts], *rest)
    matrix = weights(rows, depth, *parts)
    matrix = (matrix.to(dtype) if is_turned or vectors > 4 else matrix).double()
    assert_close_sums(found, (x.double() @ (matrix if is_turned else matrix.T)).to(dtype))
    assert peak < (most_bytes or rows * depth)


@pytest.mark.parametrize(
    ("device", "weights", "dtype", "vectors", "rows", "depth", "is_turned"),
    [
        (NATIVE, by_table, torch.bfloat16, 1, 264, 512, False),
        pytest.param(MINIMAL, by_table, torch.bfloat16, 1, 264, 512, False, marks=slow),
        pytest.param(NATIVE, by_table, torch.bfloat16, 20, 264, 576, False, marks=slow),
        pytest.param(NATIVE, by_table, torch.bfloat16, 20, 264, 576, True, marks=slow),
        pytest.param(NATIVE, in_words, torch.float32, 9, 264, 384, False, marks=slow),
        pytest.param(NATIVE, joined, torch.float32, 3, 263, 301, False, marks=slow),
        pytest.param(NATIVE, interleaved, torch.float16, 2, 264, 300, False, marks=slow),
        pytest.param(MINIMAL, by_table, torch.float16, 40, 264, 576, False, marks=slow),
        pytest.param(MINIMAL, by_table, torch.float16, 40, 264, 576, True, marks=exhaustive),
        pytest.param(NATIVE, by_table, torch.float32, 7, 288, 330, False, marks=exhaustive),
        pytest.param(MINIMAL, by_table, torch.float32, 3, 288, 330, False, marks=exhaustive),
        pytest.param(MINIMAL, in_words, torch.float32, 1, 264, 384, False, marks=exhaustive),
        pytest.param(MINIMAL, joined, torch.float32, 12, 263, 301, False, marks=exhaustive),
        pytest.param(AMPERE, by_table, torch.bfloat16, 7, 264, 576, False, marks=exhaustive),
        pytest.param(AMPERE, by_table, torch.bfloat16, 40, 264, 576, True, marks=exhaustive),
        pytest.param(HOPPER, by_table, torch.bfloat16, 40, 264, 576, False, marks=exhaustive),
    ],
)
def test_weights_are_right_and_never_expanded(device, weights, dtype, vectors, rows, depth, is_turned):
    check(device, weights, dtype, vectors, rows, depth, is_turned)


@exhaustive
@pytest.mark.parametrize("is_turned", [False, True])
def test_hopper_expands_a_panel_at_a_time(is_turned, monkeypatch):
    monkeypatch.setattr(persistent, "_PANEL_BYTES", 256 * 576 * 2)
    check(HOPPER, by_table, torch.bfloat16, 136, 576, 576, is_turned, most_bytes=2 * 576 * 576)


def planned(capabilities, vectors, rows=4096, depth=4096):
    size, meta = rows * depth, offline.meta
    parts = [meta(size // 2, dtype=torch.uint8), meta(16), meta(size // 64, dtype=torch.uint8), meta(256)]
    x = meta(vectors, depth, dtype=torch.bfloat16)
    return offline.calls(capabilities, operator, x, [*parts, meta(size // (64 * 256))], 0, rows, depth, False)


@pytest.mark.parametrize("vectors", [1, 16, 100])
def test_a_gpu_takes_one_kernel_for_layers_of_any_size(vectors):
    capabilities = offline.nvidia((8, 6))
    first, second = (planned(capabilities, vectors, *shape) for shape in [(14336, 4096), (28672, 8192)])
    assert first[0].name == "matmul_kernel" and first[0].key == second[0].key
    assert len(second) == 1


def test_prologues_print_as_slang():
    (call,) = planned(offline.GENERIC, 1)
    assert "groupshared" in call.source(offline.GENERIC, Slang)


@slow
def test_weights_that_change_before_their_product_are_taken_as_they_were():
    weights, x = random_bytes(264, 256), torch.randn(1, 256)
    on_device, given = weights.to(NATIVE), x.to(NATIVE)
    expanded = on_device.float()
    on_device.zero_()
    result = given @ expanded.T
    del expanded
    assert_close_sums(result.cpu(), (x.double() @ weights.double().T).float())
    assert not on_device.cpu().any()


@slow
def test_an_index_beyond_its_table_is_still_reported():
    codes, table = random_bytes(264, 256).to(NATIVE), torch.randn(200).to(NATIVE)
    with pytest.raises(IndexError):
        (torch.randn(1, 256).to(NATIVE) @ table[codes.long()].T).cpu()


@exhaustive
@pytest.mark.parametrize("cut", [lambda weights: weights[:264] * 2, lambda weights: (weights * 2)[:264]])
def test_an_index_beyond_its_table_is_reported_from_rows_that_the_product_omits(cut):
    codes = torch.cat([random_bytes(264, 256) & 15, random_bytes(264, 256)]).to(NATIVE)
    x, table = torch.randn(1, 256).to(NATIVE), torch.randn(16).to(NATIVE)
    with pytest.raises(IndexError):
        (x @ cut(table[codes.long()]).T).cpu()


@exhaustive
@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
def test_a_product_may_update_the_scales_that_it_reads(device):
    def updated(x, codes, scales):
        return scales.addmm_(codes.float() * scales, x)

    given = torch.randn(256, 1), random_bytes(264, 256), torch.randn(264, 1)
    assert_close_sums(updated(*(each.to(device) for each in given)).cpu(), updated(*given))


@exhaustive
def test_compiled_training_keeps_the_packed_weights():
    rows, depth, parts = 512, 512, parts_of(by_table, 512, 512)
    x, upstream = torch.randn(2, 12, depth)

    def layer(x, parts):
        return (x @ by_table(rows, depth, *parts).T).tanh()

    def gradient(function, x, upstream, parts):
        return torch.autograd.grad(function(x, parts), x, upstream)[0]

    given = (x / 100).to(NATIVE).requires_grad_(), upstream.to(NATIVE), [each.to(NATIVE) for each in parts]
    found, peak = with_peak(NATIVE, gradient, torch.compile(layer, backend="anygpu"), *given)
    assert_close_sums(found, gradient(layer, (x / 100).requires_grad_(), upstream, parts))
    assert peak < rows * depth


#: Each takes two rows, bytes of 2 x 272 x 320, and a scale for each of their lines.
ARRANGEMENTS = {
    "reversed": lambda x, q, s: x[:, :300] @ (q[0].flip(0, 1)[3:, 5:305] * s[0, 3:]).T,
    "uneven": lambda x, q, s: x @ torch.cat([q[0, :, :96] >> 1, q[1, :, 1:225] & 7], 1).view(torch.int8).float().T,
    "on the left": lambda x, q, s: (q[1].view(torch.int8) * s[1]) @ x.T,
    "in a batch": lambda x, q, s: x.expand(2, 2, 320) @ (q * s).mT,
    "stacked by rows": lambda x, q, s: x @ torch.stack([q[0] & 15, q[0] >> 4], 1).view(544, 320).float().T,
    "transposed twice": lambda x, q, s: x @ (q[0].reshape(320, 272).T * s[0]).contiguous().view(320, 272),
    "float8": lambda x, q, s: x @ ((q[0] & 0xF7).view(torch.float8_e4m3fn).float() * s[0]).T,
}  # fmt: skip


@fused
def arranged_product(x: Tensor, codes: Tensor, scales: Tensor, name: str) -> Tensor:
    return ARRANGEMENTS[name](x, codes, scales)


@exhaustive
@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_weights_in_any_arrangement(device, name):
    given = torch.randn(2, 320), random_bytes(2, 272, 320), torch.randn(2, 272, 1)
    found, peak = with_peak(device, arranged_product, *(each.to(device) for each in given), name)
    assert_close_sums(found, ARRANGEMENTS[name](*given))
    assert peak < 2 * 272 * 320
