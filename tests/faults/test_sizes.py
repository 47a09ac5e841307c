"""Sizes just past a power of two, past 65,535, and past 2^31."""

import pytest
import torch
from support import MINIMAL, NATIVE, results

from anygpu.runtime import discovery

from .families import FAMILIES, graded

pytestmark = pytest.mark.slow
PAST = (1 << 31) + 5
#: Their work or their result grows with the square of the long dimension, or it is not free to vary.
UNSUITED = {"attention": [2], "batched product": [2], "convolution's weight": [2, 3], "group norm": [1]}


@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
@pytest.mark.parametrize("family", graded(FAMILIES, "pointwise", "scan"))
@pytest.mark.parametrize("length", graded([33, 65_537], 65_537))
def test_each_dimension_past_a_power_of_two(family, device, length):
    if (family, device, length) == ("attention", MINIMAL, 65_537):
        pytest.skip("a CPU takes many minutes for so many of a GPU's tiles")
    for dim in set(range(4)) - set(UNSUITED.get(family, [])):
        shape = [2, 2, 3, 3]
        shape[dim] = length
        x = torch.randn(shape)
        actual, expected = results(FAMILIES[family], [x], device), results(FAMILIES[family], [x], "cpu")
        for ours, theirs in zip(actual, expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * theirs.abs().max().item())


@pytest.fixture
def large():
    if discovery.open_device(0).capabilities.buffer_bytes < 2 * PAST + 1024:
        pytest.skip("this device's buffers are too small")
    yield torch.zeros(PAST, dtype=torch.uint8, device=NATIVE)
    torch.anygpu.empty_cache()


def tail(x):
    return x[-6:].tolist()


def test_elements_past_2_to_the_31(large):
    large[-2] = 7
    assert tail(large.add_(1)) == [1, 1, 1, 1, 8, 1]
    assert large.sum().item() == PAST + 7


@pytest.mark.exhaustive
def test_indexing_and_rearranging_past_2_to_the_31(large):
    large.fill_(1)[-2] = 8
    assert large.argmax().item() == PAST - 2
    at = torch.tensor([PAST - 2, 3, -2]).to(NATIVE)
    assert large[at].tolist() == [8, 1, 8]
    large.index_put_((at,), torch.tensor(2, dtype=torch.uint8), accumulate=True)
    assert tail(large) == [1, 1, 1, 1, 12, 1]
    assert large.flip(0)[:2].tolist() == [1, 12]
    assert tail(torch.cat([large[3:], large[:4]])) == [12, 1, 1, 1, 1, 3]
    assert large.cumsum(0, dtype=torch.uint8)[-1].item() == (PAST + 13) % 256
    rows = large[5:].view(1 << 16, 1 << 15)
    assert rows.amax(0)[-2:].tolist() == rows.amax(1)[-2:].tolist()[::-1] == [12, 1]
    assert rows.T.contiguous()[-2:, -1].tolist() == [12, 1]
    assert large.gt_(3).view(torch.bool).nonzero().tolist() == [[PAST - 2]]
    assert large.random_(1, 200)[-1000:].cpu().unique().numel() > 150
    assert not torch.equal(large[:5].cpu(), large[-5:].cpu())


@pytest.mark.parametrize("family", graded([name for name in FAMILIES if name != "Fourier"], "sum", "gathering"))
def test_strides_past_2_to_the_31(family):
    """A small view whose images lie far apart. The memory between them is never touched."""
    if discovery.open_device(0).capabilities.buffer_bytes < 2 * PAST + 4096:
        pytest.skip("this device's buffers are too small")
    x = torch.randn(2, 4, 5, 6).bfloat16()
    far = torch.empty_strided(x.shape, (PAST, 30, 6, 1), dtype=x.dtype, device=NATIVE).copy_(x)
    torch.testing.assert_close(FAMILIES[family](far), FAMILIES[family](x.to(NATIVE)))
