"""What runs inside a peer's process: it answers requests to prepare, check and time rows."""

from __future__ import annotations

import gc
import importlib
import math
import os
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch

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


def _sample(tensor: torch.Tensor) -> np.ndarray:
    """A small tensor whole; of a large one, every n-th element back from the last, n odd so as to meet every lane."""
    flat = tensor.detach().cpu().flatten()
    step = flat.numel() // _SAMPLE_ELEMENTS | 1
    return flat[(flat.numel() - 1) % step :: step].double().numpy()


class Worker:
    engine: Any
    case: Case

    def start(self, name: str) -> dict[str, str]:
        if name == "CLBlast":
            from benchmarks.clblast import CLBlast

            self.engine = CLBlast()
        elif name == "torchvulkan":
            self.engine = TorchVulkan()
        else:
            self.engine = AnyGPU() if name == "anygpu" else PyTorch(name)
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
            samples += map(_sample, tensors)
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
        run = self.case.run
        if runs > 1:
            # The pause before this round left the caches cold and the threads asleep.
            run()
        self.engine.synchronize()
        start = time.perf_counter()
        for _ in range(runs):
            run()
        self.engine.synchronize()
        return (time.perf_counter() - start) / runs

    def runs_within(self, seconds: float) -> int:
        runs = 1
        while (each := self.time(runs)) * runs < seconds / 8:
            runs *= 4
        return math.ceil(seconds / each)

    def allocator_peak(self) -> int:
        return self.engine.allocator_peak(self.case)

    def resident_peak(self, address: Address) -> int:
        return self.engine.resident_peak(address.row())


def serve(connection: Connection) -> None:
    # Registering makes anygpu the process's accelerator, which breaks CUDA's backward pass.
    os.environ.update(ANYGPU_REGISTER="0", TRANSFORMERS_VERBOSITY="error")
    worker = Worker()
    for request, *arguments in iter(connection.recv, None):
        try:
            connection.send((getattr(worker, request)(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            connection.send((None, f"{type(error).__name__}: {error}"))
