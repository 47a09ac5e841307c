"""What runs inside a peer's process: it answers requests to prepare, check and time rows."""

from __future__ import annotations

import gc
import importlib
import os
import time
from typing import Any, NamedTuple

import numpy as np
import torch

from anygpu.bench import timing
from anygpu.bench.sampling import sample
from benchmarks.engines import AnyGPU, PyTorch, TorchVulkan
from benchmarks.row import Case, Row

_SAMPLE_ELEMENTS = 1 << 20
_DRAIN_SECONDS = 3


class Address(NamedTuple):
    """Names a row across processes, since its closures cannot be pickled."""

    module: str
    name: str
    large: bool

    def row(self) -> Row:
        return next(row for row in importlib.import_module(self.module).rows(self.large) if row.name == self.name)


class Worker:
    engine: Any
    case: Case

    def __init__(self, name: str) -> None:
        if name == "CLBlast":
            from benchmarks.clblast import CLBlast

            self.engine = CLBlast()
        elif name == "torchvulkan":
            self.engine = TorchVulkan()
        else:
            self.engine = AnyGPU() if name == "anygpu" else PyTorch(name)

    def describe(self) -> dict[str, str]:
        return self.engine.describe()

    def prepare(self, address: Address) -> float | list[np.ndarray]:
        """The error against float64 where the case knows it; otherwise its results, for comparison."""
        self.release()
        row = address.row()
        self.case = self.engine.prepare(row)
        samples: list[np.ndarray] = []
        for _ in range(row.checked_runs):
            result = self.case.run()
            tensors = [result] if isinstance(result, torch.Tensor) else result
            if self.case.error:
                return self.case.error(tensors[0])
            samples += [sample(each, _SAMPLE_ELEMENTS) for each in tensors]
        return samples

    def release(self) -> None:
        vars(self).pop("case", None)
        gc.collect()
        self.engine.empty_cache()

    def lead_process_group(self) -> int:
        """So that one signal reaches the compilers that this process starts, too."""
        os.setpgid(0, 0)
        return os.getpid()

    def await_idle_device(self) -> None:
        """A GPU serves processes in turns of milliseconds, so quick answers mean that the others' queues are empty."""
        probe, quick, deadline = torch.zeros(1, device=self.engine.device), 0, time.monotonic() + _DRAIN_SECONDS
        while quick < 20 and (start := time.monotonic()) < deadline:
            probe.add_(1).item()
            quick = quick + 1 if time.monotonic() - start < 5e-4 else 0

    def kernels(self) -> list[tuple[str, int, int, float]]:
        """Each launch of one run on anygpu: its operators, bytes, operations and seconds."""
        with self.engine.module.profile() as profile:
            self.case.run()
        return [(run.label, run.bytes, run.operations, run.seconds) for run in profile.kernels]

    def remark(self) -> str:
        return self.case.remark

    def time(self, runs: int) -> float:
        """Seconds a run."""
        if runs > 1:
            # The pause before this round left the caches cold and the threads asleep.
            self.case.run()
        return timing.seconds_each(self.case.run, self.engine.synchronize, runs)

    def runs_within(self, seconds: float) -> int:
        if isinstance(self.engine, AnyGPU):
            timing.settle(self.case.run, self.engine.synchronize)
        return timing.runs_within(self.case.run, self.engine.synchronize, seconds)

    def allocator_peak(self) -> int:
        return self.engine.allocator_peak(self.case)

    def resident_peak(self, address: Address) -> int:
        return self.engine.resident_peak(address.row())
