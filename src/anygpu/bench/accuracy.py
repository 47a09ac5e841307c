"""The time to a target accuracy. The clock starts before the loader, never pauses, and includes evaluation."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence

import torch
from torch.utils.data import DataLoader

from anygpu.bench.data import Data, batches
from anygpu.bench.devices import Device
from anygpu.bench.job import Training
from anygpu.bench.results import Attempt

_MOST_EPOCHS = 30
_EVALUATIONS_PER_EPOCH = 4


def _accuracy(training: Training, held_out: Iterable[Sequence[torch.Tensor]]) -> float:
    job, right, count = training.job, torch.tensor(0), 0
    assert job.scores
    job.model.eval()
    with torch.no_grad(), training.autocast():
        for *inputs, labels in map(training.transfer, held_out):
            right = right + (job.scores(*inputs).argmax(1) == labels).sum()
            count += labels.numel()
    job.model.train()
    return int(right) / count


def attempt(
    device: Device, training: Training, fresh: torch.nn.Module, data: Data, target: float, workers: int, seed: int
) -> Attempt:
    """Trains from the weights of `fresh`. They are copied into the model in use, so that nothing compiles again."""
    batch = len(training.batch[0])
    training.job.model.load_state_dict(fresh.state_dict())
    training.optimizer.state.clear()
    # Evaluation's kernels compile before the clock starts, as training's have.
    _accuracy(
        training, ([each[:size] for each in training.batch] for size in {batch, len(data.held_out) % batch} - {0})
    )
    steps = math.ceil(len(data.training) / batch / _EVALUATIONS_PER_EPOCH)
    device.synchronize()
    start = time.perf_counter()
    source = batches(data.training, batch, workers, seed)
    held_out = DataLoader(data.held_out, batch, num_workers=workers, persistent_workers=workers > 0)
    epochs = accuracy = 0.0
    while accuracy < target and epochs < _MOST_EPOCHS:
        for _ in range(steps):
            training.step(training.transfer(next(source)))
        epochs += steps * batch / len(data.training)
        accuracy = _accuracy(training, held_out)
    seconds = time.perf_counter() - start
    return Attempt(seed=seed, reached=accuracy >= target, seconds=seconds, epochs=epochs, accuracy=accuracy)
