"""Where a step's time goes, and how fast training runs when a loader feeds it real data."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Iterator

import psutil
import torch

from anygpu.bench import timing
from anygpu.bench.data import Data, batches
from anygpu.bench.devices import Device
from anygpu.bench.job import Training
from anygpu.bench.results import PHASES, Phases, Pipeline, Rounds


def _fetch(source: Iterator[list[torch.Tensor]]) -> tuple[list[torch.Tensor], float, float]:
    """A batch, its seconds, and those of them in which the loader did not wait."""
    process = psutil.Process()
    waits, start, busy_start = process.num_ctx_switches().voluntary, time.perf_counter(), time.thread_time()
    batch = next(source)
    seconds, busy = time.perf_counter() - start, time.thread_time() - busy_start
    # Time that other programs took from the processor is no waiting.
    return batch, seconds, busy if process.num_ctx_switches().voluntary > waits else seconds


def _split_step(device: Device, training: Training, source: Iterator[list[torch.Tensor]]) -> list[float]:
    """The seconds of each phase, then those in which the first did not wait."""
    marks = []

    def mark() -> None:
        device.synchronize()
        marks.append(time.perf_counter())

    device.synchronize()
    batch, input_seconds, busy_seconds = _fetch(source)
    mark()
    batch = training.transfer(batch)
    mark()
    loss = training.forward(batch)
    mark()
    training.backward(loss)
    mark()
    training.update()
    mark()
    return [input_seconds, *(end - start for start, end in itertools.pairwise(marks)), busy_seconds]


def _real_rounds(device: Device, training: Training, data: Data, workers: int, steps: int, rounds: int) -> Rounds:
    source = batches(data.training, len(training.batch[0]), workers)
    # Workers deliver in bursts, so a round takes the same number from each. It starts as soon as they run, since a
    # pause would let them fill a queue that hides their pace.
    burst = max(workers, 1)
    steps = math.ceil(steps / burst) * burst

    def step() -> None:
        training.step(training.transfer(next(source)))

    timing.seconds_each(step, device.synchronize, burst)
    seconds = [timing.seconds_each(step, device.synchronize, steps) for _ in range(rounds)]
    return Rounds(seconds=seconds, steps_per_round=steps)


def measure(
    device: Device, training: Training, data: Data | None, workers: int, rounds: int, round_seconds: float
) -> Pipeline:
    batch = list(training.job.batch)
    source = batches(data.training, len(batch[0]), workers=0) if data else itertools.repeat(batch)
    # The first batch pays for imports.
    next(source)
    steps: list[list[float]] = []
    start = time.perf_counter()
    while not steps or time.perf_counter() - start < rounds * round_seconds:
        steps.append(_split_step(device, training, source))
    *seconds, _ = (statistics.median(column) for column in zip(*steps, strict=True))
    phases = Phases(**dict(zip(PHASES, seconds, strict=True)))
    if data is None:
        return Pipeline(phases=phases)
    pace = max(phases.input / max(workers, 1), sum(seconds[1:]))
    return Pipeline(
        phases=phases,
        data=data.description,
        real=_real_rounds(device, training, data, workers, math.ceil(round_seconds / pace), rounds),
        input_busy_share=min(sum(step[-1] for step in steps) / sum(step[0] for step in steps), 1.0),
    )
