"""What runs in the device's process. Each method is one stage, so that a crash costs only that stage."""

from __future__ import annotations

import gc
import math
import os
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from anygpu.bench import accuracy, gate, memory, pipeline, precision, roofline, timing
from anygpu.bench.devices import Device
from anygpu.bench.energy import Sensor
from anygpu.bench.job import Training
from anygpu.bench.reference import seeded_job
from anygpu.bench.results import Attempt, DeviceFacts, LargestBatch, Pipeline, Probe, Roofline, Settings, Throughput
from anygpu.bench.workloads import Workload


class Effort(NamedTuple):
    round_seconds: float
    #: Rounds go on until there are the most, or until the fewest have outlasted what the most should take.
    fewest_rounds: int
    most_rounds: int
    real_rounds: int
    roofline_seconds: float


_FULL, _QUICK = Effort(0.5, 5, 9, 3, 0.1), Effort(0.08, 3, 7, 2, 0.015)


def _core_seconds() -> tuple[float, float]:
    """Summed over the cores: the seconds that other processes have had, and all that have passed."""
    host = psutil.cpu_times()
    busy = host.user + host.system + getattr(host, "nice", 0.0) + getattr(host, "steal", 0.0)
    return busy - time.process_time(), time.perf_counter() * (os.cpu_count() or 1)


class Worker:
    def __init__(self, name: str, settings: Settings, folder: Path | None) -> None:
        self._device, self._settings, self._folder = Device(name), settings, folder
        self._effort = _QUICK if settings.quick else _FULL
        self._facts = DeviceFacts(**self._device.facts())
        self._capacity = self._facts.memory_bytes or psutil.virtual_memory().total
        if self._facts.shares_memory:
            self._capacity = min(self._capacity, psutil.virtual_memory().available)
        self._sensor = Sensor(self._facts, self._device.device.index or 0)

    def describe(self) -> tuple[DeviceFacts, int, bool]:
        """The device, PyTorch's threads, and whether there is a power sensor."""
        return self._facts, torch.get_num_threads(), bool(self._sensor.scope)

    def _clear(self) -> None:
        for name in ("_job", "_training", "_data"):
            vars(self).pop(name, None)
        if self._settings.compile:
            torch.compiler.reset()
        gc.collect()
        self._device.empty_cache()

    def roofline(self) -> Roofline:
        self._clear()
        return roofline.measure(self._device, self._effort.roofline_seconds, self._capacity)

    def load(self, workload: Workload) -> int:
        """Build the model on the CPU. Returns the batch size."""
        self._clear()
        # Before the model's file runs: what it switches on must stay on, and show in the probes.
        precision.allow(self._settings.precision)
        self._workload, self._job = workload, seeded_job(workload, self._settings.batch)
        return len(self._job.batch[0])

    def probe(self, operation: str) -> Probe:
        delivered, error = precision.probe(operation, self._device.device, self._settings.precision)
        return Probe(delivered=delivered, error=error)

    def first_step(self, random: bool) -> tuple[gate.Observation, list[str]]:
        """The gate's step, with the shapes and kernels that will be timed. Also tells what fell back to the CPU."""
        job, synchronize = self._job, self._device.synchronize
        training = self._training = Training(job, self._device.device, self._settings.precision, self._settings.compile)
        size = len(job.batch[0])
        repeated = torch.arange(size) % gate.distinct_samples(size, self._workload.distinct)
        batch = training.transfer([each[repeated] for each in job.batch])
        with warnings.catch_warnings(record=True) as caught:
            with gate.checkable(job.model, random):
                synchronize()
                start = time.perf_counter()
                loss = gate.first_gradients(training, batch)
                synchronize()
                seconds = time.perf_counter() - start
            observation = gate.observe(job.model, loss, training.scaler.get_scale() if training.scaler else 1.0)
            self._first_step_seconds = seconds + timing.seconds_each(training.update, synchronize)
        # In the words of anygpu and of MPS.
        return observation, [str(each.message) for each in caught if "on the CPU" in str(each.message)]

    def throughput(self) -> Throughput | None:
        """Times the steps. None if the loss ends up not finite, since such arithmetic can be faster."""
        step, synchronize, effort = self._training.step, self._device.synchronize, self._effort
        # The optimizer's second step can be another graph than its first.
        traces = self._settings.compile or self._device.device.type == "xla"
        second_step_seconds = timing.seconds_each(step, synchronize) if traces else 0.0
        start = time.perf_counter()
        if self._device.device.type == "anygpu" and not traces:
            timing.settle(step, synchronize)
        runs = timing.runs_within(step, synchronize, effort.round_seconds)
        if runs > 1:
            runs = math.ceil(effort.round_seconds / timing.seconds_each(step, synchronize, runs))
        warm_up_seconds = time.perf_counter() - start
        memory.reset_peak(self._device)
        seconds: list[float] = []
        self._sensor.start()
        others, passed = _core_seconds()
        while len(seconds) < effort.fewest_rounds or (
            len(seconds) < effort.most_rounds and sum(seconds) * runs < effort.most_rounds * effort.round_seconds
        ):
            seconds.append(timing.seconds_each(step, synchronize, runs))
        others, passed = (end - start for start, end in zip((others, passed), _core_seconds(), strict=True))
        energy = self._sensor.stop()
        if not math.isfinite(self._training.forward(self._training.batch).item()):
            return None
        return Throughput(
            seconds=seconds,
            steps_per_round=runs,
            first_step_seconds=self._first_step_seconds + max(second_step_seconds - max(seconds), 0.0),
            warm_up_seconds=warm_up_seconds,
            # The system counts in hundredths of a second.
            other_load=min(max(others / passed, 0.0), 1.0) if passed > 0.2 else 0.0,
            energy=energy,
        )

    def peak_bytes(self) -> int | None:
        return memory.peak_bytes(self._device, self._training)

    def pipeline(self) -> Pipeline:
        data, effort = self._workload.real_data(self._folder), self._effort
        workers = self._settings.workers
        return pipeline.measure(self._device, self._training, data, workers, effort.real_rounds, effort.round_seconds)

    def learnable_data(self) -> str | None:
        """The description of the data, if the workload can be scored on it."""
        self._data = self._workload.real_data(self._folder)
        return self._data.description if self._data and self._data.held_out and self._job.scores else None

    def attempt(self, target: float, seed: int) -> Attempt:
        assert self._data
        fresh = seeded_job(self._workload, self._settings.batch, seed).model
        return accuracy.attempt(self._device, self._training, fresh, self._data, target, self._settings.workers, seed)

    def estimate_largest_batch(self, peak: int) -> LargestBatch:
        return memory.estimate(self._training, peak, self._capacity)

    def search_largest_batch(self) -> LargestBatch:
        """Tries batches, eagerly since each would compile anew. The device holds one sample beside them."""
        job, start = self._job._replace(batch=tuple(each[:1] for each in self._job.batch)), len(self._job.batch[0])
        self._clear()
        training = Training(job, self._device.device, self._settings.precision)
        return memory.search(partial(memory.fits, self._device, training, self._capacity), start)
