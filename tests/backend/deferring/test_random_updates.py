"""Long random chains of updates, of wholes and of parts, in results that one fused window makes and drops."""

import random

import pytest
import torch
from programs.deferral import fusing_at_once
from support import NATIVE

SIDE = 6
MAKERS = [
    lambda a, b: a + b,
    lambda a, b: a.clone(),
    lambda a, b: a.T * 2,
    lambda a, b: a.sign() @ b.sign(),
    lambda a, b: a - b.sum(0),
    lambda a, b: a.flip(0),
    lambda a, b: torch.zeros_like(a),
    lambda a, b: torch.cat([a[:2], b[2:]]),
    lambda a, b: a.int().float(),
]
PARTS = [lambda x: x, lambda x: x, lambda x: x.T, lambda x: x[1], lambda x: x[::2, 1:], torch.diagonal]
UPDATES = [
    lambda target, source: target.neg_(),
    lambda target, source: target.clamp_(-9, 9),
    lambda target, source: target.fill_(3),
    lambda target, source: target.add_(source),
    lambda target, source: target.copy_(source),
    lambda target, source: target.masked_fill_(source > 0, 1),
    lambda target, source: torch.sub(source, 1, out=target),
    lambda target, source: target.index_add_(0, torch.arange(len(target), device=target.device) // 2, source),
    lambda target, source: target.cumsum_(0).clamp_(-9, 9),
]


def run(seed, device):
    chance = random.Random(seed)
    numbers = torch.randint(-3, 4, (2, SIDE, SIDE), generator=torch.Generator().manual_seed(seed)).float()
    inputs = [each.to(device, copy=True) for each in numbers]
    held = list(inputs)
    for _ in range(16):
        first, second = chance.sample(held, 2)
        if chance.random() < 0.4:
            held.append(chance.choice(MAKERS)(first, second))
        else:
            first = held[-1] if held[-1] is not second and chance.random() < 0.6 else first
            part = chance.choice(PARTS)
            chance.choice(UPDATES)(part(first), part(second))
        if len(held) > 3:
            del held[chance.randrange(3)]
    del first, second
    return [each.cpu() for each in (*inputs, *held)]


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(6), marks=pytest.mark.slow), pytest.param(range(6, 130), marks=pytest.mark.exhaustive)],
)
def test_fused_updates_follow_the_cpu(seeds):
    for seed in seeds:
        with fusing_at_once():
            actual = run(seed, NATIVE)
        assert all(map(torch.equal, actual, run(seed, "cpu"))), seed
