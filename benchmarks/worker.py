"""What runs inside a peer's process: it answers requests to prepare, check and time rows."""

from __future__ import annotations

import gc
import importlib
import time
from typing import Any, NamedTuple

import numpy as np
import torch

from anygpu.bench import timing
from anygpu.bench.sampling import sample
from benchmarks import cores
from benchmarks.engines import AnyGPU, PyTorch, TorchVulkan
from benchmarks.row import Case, Row

_SAMPLE_ELEMENTS = 1 << 20
_DRAIN_SECONDS = 3


class Address(NamedTuple):
    """Names a row across processes, since its closures cannot be pickled."""

    module: str
    name: str
    large: bool

    @property
    def group(self) -> str:
        return self.module.rpartition(".")[2]

    @property
    def path(self) -> str:
        return f"{self.group}/{self.name}"

    def row(self) -> Row:
        return next(row for row in importlib.import_module(self.module).rows(self.large) if row.name == self.name)


class Worker:
    engine: Any
    row: Row
    case: Case

    def __init__(self, name: str) -> None:
        if name == "CLBlast":
            from benchmarks.clblast import CLBlast

            self.engine = CLBlast()
        elif name == "torchvulkan":
            self.engine = TorchVulkan()
        else:
            self.engine = AnyGPU() if name.startswith("anygpu") else PyTorch(name)

    def describe(self) -> dict[str, Any]:
        return self.engine.describe()

    def prepare(self, address: Address) -> float | list[np.ndarray]:
        """The error against float64 where the case knows it; otherwise its results, for comparison."""
        self.release()
        row = self.row = address.row()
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
        gc.unfreeze()
        gc.collect()
        self.engine.empty_cache()

    def await_idle_device(self) -> None:
        """A GPU serves processes in turns of milliseconds, so quick answers mean that the others' queues are empty."""
        probe, quick, deadline = torch.zeros(1, device=self.engine.device), 0, time.monotonic() + _DRAIN_SECONDS
        while quick < 20 and (start := time.monotonic()) < deadline:
            probe.add_(1).item()
            quick = quick + 1 if time.monotonic() - start < 5e-4 else 0

    def inspect(self) -> tuple[list[tuple[str, int, int, float]], int]:
        """Of one run on anygpu: each launch's operators, bytes, operations and seconds; and the peak of its memory."""
        with self.engine.module.profile() as profile:
            peak = self.allocator_peak()
        return [(run.label, run.bytes, run.operations, run.seconds) for run in profile.kernels], peak

    def remark(self) -> str:
        return self.case.remark

    def time(self, runs: int) -> float:
        """Seconds a run."""
        cores.move_to_fastest()
        if runs > 1:
            # The pause before this round left the caches cold and the threads asleep.
            self.case.run()
        return timing.seconds_each(self.case.run, self.engine.synchronize, runs)

    def warm_up(self) -> None:
        """Does all compiling that the checked runs have left."""
        if self.row.grows or (isinstance(self.engine, AnyGPU) and not self.row.prepare_compiled):
            timing.settle(self.case.run, self.engine.synchronize)
        # Or one round in many would pay for a collection that visits every object of PyTorch and of transformers.
        gc.freeze()

    def runs_within(self, seconds: float) -> int:
        return 1 if self.row.grows else timing.runs_within(self.case.run, self.engine.synchronize, seconds)

    def allocator_peak(self) -> int:
        return self.engine.allocator_peak(self.case)

    def resident_peak(self, address: Address) -> int:
        return self.engine.resident_peak(address.row())
