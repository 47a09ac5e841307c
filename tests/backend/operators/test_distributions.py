"""Random operators, by their statistics. Each bound fails by chance less than once in a million seeds."""

import math

import pytest
import torch
from support import MINIMAL, NATIVE
from torch.nn import functional

COUNT = 1 << 18


def assert_frequency(events, probability):
    deviation = math.sqrt(probability * (1 - probability) / events.numel())
    assert events.cpu().double().mean().item() == pytest.approx(probability, abs=5.5 * deviation)


@pytest.mark.parametrize(
    ("fill", "distribution"),
    [
        (lambda x: x.uniform_(-1, 3), torch.distributions.Uniform(-1, 3)),
        (lambda x: x.normal_(1, 2), torch.distributions.Normal(1, 2)),
        (lambda x: x.exponential_(4), torch.distributions.Exponential(4)),
    ],
)
def test_continuous_distributions(fill, distribution):
    """Kolmogorov and Smirnov's test. The distribution itself rejects values outside its support."""
    quantiles = distribution.cdf(fill(torch.empty(COUNT, device=NATIVE)).cpu().sort().values)
    assert (quantiles - torch.linspace(0, 1, COUNT)).abs().max() < 2.8 / math.sqrt(COUNT)


def test_neighbours_and_successive_draws_are_independent():
    first, second = (torch.rand(COUNT, device=NATIVE).cpu() < 0.5 for _ in range(2))
    assert_frequency(first == second, 0.5)
    for distance in (1, 2, 4, 16, 256):
        assert_frequency(first[distance:] == first[:-distance], 0.5)


def test_uniform_half_precision_excludes_its_upper_bound():
    assert torch.rand(COUNT, dtype=torch.bfloat16, device=NATIVE).cpu().max() < 1


def test_integers_cover_their_range_evenly():
    drawn = torch.randint(-2, 3, (COUNT,), device=NATIVE).cpu()
    assert drawn.unique().tolist() == [-2, -1, 0, 1, 2]
    for value in range(-2, 3):
        assert_frequency(drawn == value, 0.2)


def test_bernoulli_with_a_probability_for_each_element():
    probabilities = [0.0, 0.3, 1.0]
    drawn = torch.bernoulli(torch.tensor(probabilities).repeat(COUNT, 1).to(NATIVE)).cpu()
    for events, probability in zip(drawn.t(), probabilities, strict=True):
        assert_frequency(events, probability)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_keeps_its_share_in_any_precision(dtype):
    dropped = functional.dropout(torch.ones(16 * COUNT, dtype=dtype).to(NATIVE), 0.1).cpu()
    assert_frequency(dropped == 0, 0.1)
    assert torch.equal(dropped.unique(), torch.tensor([0, 1 / 0.9], dtype=dtype))


def test_multinomial_follows_its_weights():
    drawn = torch.multinomial(torch.tensor([1.0, 0.0, 3.0]).repeat(COUNT, 1).to(NATIVE), 1).cpu()
    assert_frequency(drawn == 0, 0.25)
    assert_frequency(drawn == 1, 0)


@pytest.mark.parametrize(
    "row", [[1.0, math.nan, 1.0], [1.0, math.inf, 1.0], [1.0, -1.0, 1.0], [0.0, 0.0, 0.0]], ids=str
)
def test_multinomial_rejects_what_is_no_distribution(row):
    for options in [(1,), (2, True)]:
        drawn = torch.multinomial(torch.tensor([[1.0, 2.0, 3.0], row]).to(NATIVE), *options)
        with pytest.raises(RuntimeError, match="probability tensor"):
            drawn.cpu()


def test_a_seed_gives_the_same_numbers_under_every_schedule():
    first, second = (
        torch.rand(1001, device=each, generator=torch.Generator(each).manual_seed(1)) for each in (NATIVE, MINIMAL)
    )
    assert torch.equal(first.cpu(), second.cpu())
