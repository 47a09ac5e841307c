"""A model file as a user would write it. The others in this folder each plant one fault in it."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from anygpu.bench import Job

BATCH = 16


def job(batch):
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2))

    def loss(points, labels):
        return nn.functional.cross_entropy(model(points), labels)

    inputs = torch.randn(batch, 8), torch.randint(2, (batch,))
    return Job(model, inputs, loss, lambda parameters: torch.optim.SGD(parameters, 0.3), scores=model)


def _half_spaces(count, seed):
    points = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(points, (points.sum(1) > 0).long())


def dataset():
    return _half_spaces(256, seed=0)


def held_out():
    return _half_spaces(100, seed=1)
