"""Sorting, selection and scatters at sizes that take several tiles, runs and chunks, which OpInfo's samples do not."""

import math

import pytest
import torch
from support import MINIMAL, NATIVE, assert_matches_cpu

from anygpu.families.sort import settings

both_schedules = pytest.mark.parametrize("device", [NATIVE, MINIMAL])


def with_ties(*shape):
    x = torch.randint(-50, 50, shape).float()
    special = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0])
    return x.flatten().index_copy(0, torch.randperm(x.numel())[:5], special).view(shape)


@both_schedules
@pytest.mark.parametrize("shape", [(301, 2), (300, 5), (70, 65), (3, 2049), (2, 4096), (3, 7680), (1, 65537)])
def test_sorting_is_stable(shape, device):
    x = with_ties(*shape)
    actual, expected = x.to(device).sort(stable=True), x.sort(stable=True)
    assert actual.indices.cpu().equal(expected.indices)
    assert actual.values.cpu().view(torch.int32).equal(expected.values.view(torch.int32))


@pytest.mark.slow
@both_schedules
@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.int8, torch.bool])
def test_every_kind_of_key_sorts_downwards(dtype, device):
    x = torch.randint(-(2**62), 2**62, (20001, 2)) if dtype == torch.int64 else torch.randint(-99, 99, (20001, 2))
    assert_matches_cpu(
        lambda x: x.sort(dim=0, descending=True, stable=True), x.to(dtype), device=device, gradients=False
    )


@pytest.mark.slow
def test_the_radix_sort_takes_wide_keys(monkeypatch):
    monkeypatch.setattr(settings, "goes_by_bytes", lambda *_: True)
    x = torch.randint(-(2**62), 2**62, (2, 4001)).repeat(1, 2)
    assert_matches_cpu(lambda x: x.sort(stable=True), x, device=MINIMAL)


@both_schedules
@pytest.mark.parametrize(("length", "count"), [(50257, 50), (70001, 1), (1000, 500)])
def test_topk_finds_the_largest_wherever_they_lie(length, count, device):
    rising = torch.arange(length).float()
    x = torch.stack([rising, -rising, rising[torch.randperm(length)]])
    assert_matches_cpu(lambda x: x.topk(count), x, device=device, gradients=False)


@both_schedules
def test_topk_names_each_of_equal_values_once(device):
    x = torch.full((3, 1003), -torch.inf)
    x[1], x[2, -1] = torch.nan, 1
    values, places = (each.cpu() for each in x.to(device).topk(5))
    torch.testing.assert_close([values, x.gather(1, places)], [x.topk(5).values] * 2, equal_nan=True)
    assert all(len(set(row)) == 5 for row in places.tolist())


def skewed(count, *shape):
    """Half of the indices are the same, as padding makes them."""
    return torch.randint(count, shape) * torch.randint(2, shape)


@both_schedules
@pytest.mark.parametrize("line", [(), (37,), (24,)])
def test_scatter_add_is_right_and_repeatable(line, device):
    target, indices, values = torch.randn(90, *line), skewed(90, 5000), torch.randn(5000, *line)
    first, second = (target.to(device).index_add_(0, indices.to(device), values.to(device)).cpu() for _ in range(2))
    assert first.equal(second)
    torch.testing.assert_close(
        first.double(), target.double().index_add(0, indices, values.double()), atol=1e-3, rtol=0
    )


@pytest.mark.slow
@both_schedules
@pytest.mark.parametrize("reduce", ["sum", "amax", "mean"])
@pytest.mark.parametrize("index_shape", [(3, 700, 20), (3, 700, 1), (1, 700, 1)])
def test_scatters_with_batches_and_offsets(index_shape, reduce, device):
    def scatter(target, indices, values):
        target[:, 1:].scatter_reduce_(1, indices.expand(values.shape), values, reduce)
        return target

    target, values = torch.randint(99, (3, 12, 20)), torch.randint(-(2**40), 2**40, (3, 700, 20))
    assert_matches_cpu(scatter, target, skewed(11, *index_shape), values, device=device)


@pytest.mark.parametrize(("slots", "entries"), [(50, 301), (4100, 5000)])
def test_sums_in_fixed_point_are_rounded_once_in_any_order(slots, entries):
    indices, values = skewed(slots, 3, entries), torch.randn(3, entries) * 2.0 ** torch.randint(-9, 9, (3, entries))
    values *= torch.tensor([[1], [2.0**-130], [2.0**100]])
    zeros, shuffle = torch.zeros(3, slots), torch.randperm(entries)
    first, second = (
        zeros.to(MINIMAL).scatter_add_(1, indices[:, order].to(MINIMAL), values[:, order].to(MINIMAL)).cpu()
        for order in (shuffle, shuffle.flip(0))
    )
    assert first.equal(second)
    exact, sizes = (zeros.double().scatter_add(1, indices, each.double()) for each in (values, values.abs()))
    assert ((first - exact).abs() <= 2**-24 * exact.abs() + 2**-31 * sizes).all()


def test_sums_in_fixed_point_keep_infinities_nans_and_the_sign_of_zero():
    specials = torch.tensor([math.inf, -math.inf, math.nan, 0.0, -0.0, 1.0, -1.0, 3e38])
    terms = torch.cartesian_prod(specials, specials)
    target, indices = torch.full((2, 70), -0.0), torch.arange(len(terms)).repeat_interleave(2).repeat(2, 1)
    values = torch.stack([terms.flatten(), -terms.flatten()])
    actual = target.to(MINIMAL).scatter_add_(1, indices.to(MINIMAL), values.to(MINIMAL)).cpu()
    expected = target.scatter_add(1, indices, values)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert actual.signbit().equal(expected.signbit().where(~expected.isnan(), actual.signbit()))


@pytest.mark.slow
def test_sums_in_fixed_point_go_into_views_and_skip_bad_indices():
    target, indices, values = torch.randn(3, 12, 5), torch.randint(11, (3, 200, 4)), torch.randn(3, 200, 4)
    spoilt, ours = indices.clone(), target.to(MINIMAL)
    spoilt[1, 7, 2] = 1 << 16
    ours[:, 1:, 1:].scatter_add_(1, spoilt.to(MINIMAL), values.to(MINIMAL))
    with pytest.raises(IndexError, match="out of"):
        torch.anygpu.synchronize(MINIMAL)
    values[1, 7, 2] = 0
    target[:, 1:, 1:].scatter_add_(1, indices, values)
    torch.testing.assert_close(ours.cpu(), target)


@both_schedules
def test_a_scatter_reports_a_bad_index_and_adds_the_rest(device):
    indices = torch.arange(100) % 4
    indices[[7, 50]] = torch.tensor([-1, 4])
    sums = torch.zeros(4, 24, device=device).index_add_(0, indices.to(device), torch.ones(100, 24).to(device))
    with pytest.raises(IndexError, match="out of"):
        torch.anygpu.synchronize(device)
    assert sums.cpu()[:, 0].tolist() == [25, 25, 24, 24]


@both_schedules
def test_embedding_gradients_skip_the_padding(device):
    def embed(table, indices):
        return torch.nn.functional.embedding(indices, table, padding_idx=3)

    assert_matches_cpu(embed, torch.randn(50, 24), skewed(50, 4, 700), device=device, atol=1e-3, rtol=1e-5)


@pytest.mark.slow
@both_schedules
@pytest.mark.parametrize("shape", [(70001,), (3, 2049), (700, 13), (5, 256)])
def test_running_totals(shape, device):
    assert_matches_cpu(lambda x: x.cumsum(-1), torch.randint(2**40, shape), device=device)
    assert_matches_cpu(lambda x: x.cummax(-1), with_ties(*shape), device=device, gradients=False)
    assert_matches_cpu(lambda x: x.logcumsumexp(-1), torch.randn(shape), device=device, gradients=False)


@pytest.mark.slow
def test_running_totals_of_many_long_rows_read_each_once():
    rows = 4 * torch.anygpu.get_device_properties(MINIMAL).multi_processor_count
    assert_matches_cpu(lambda x: x.cumsum(1), torch.randint(2**40, (rows, 4500)), device=MINIMAL)
