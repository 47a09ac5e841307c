"""The implementations that run rows. Each lives in a process of its own."""

from __future__ import annotations

import importlib
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

import anygpu
from anygpu.bench import precision
from benchmarks.row import Case, Row


def _status_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


class PyTorch:
    """PyTorch's own device, with float32 meaning float32, as it does on anygpu; or with "+compile" or "+tf32"."""

    def __init__(self, name: str) -> None:
        device, _, variant = name.partition("+")
        self.device, self._compiles = torch.device(device), variant == "compile"
        self.module = torch.get_device_module(self.device)
        precision.allow("tf32" if variant == "tf32" else "float32")

    def describe(self) -> dict[str, Any]:
        on_cpu = self.device.type == "cpu"
        name = f"CPU, {torch.get_num_threads()} threads" if on_cpu else self.module.get_device_name()
        memory = psutil.virtual_memory().total if on_cpu else self.module.get_device_properties(0).total_memory
        return {"device": name, "version": f"PyTorch {torch.__version__}", "memory_bytes": memory}

    def prepare(self, row: Row) -> Case:
        return ((self._compiles and row.prepare_compiled) or row.prepare)(self.device)

    def synchronize(self) -> None:
        self.module.synchronize()

    def empty_cache(self) -> None:
        if self.device.type != "cpu":
            self.module.empty_cache()

    def allocator_peak(self, case: Case) -> int:
        self.module.reset_peak_memory_stats()
        case.run()
        return self.module.max_memory_allocated()

    def resident_peak(self, row: Row) -> int:
        """How far the row raises the resident set of a fresh process, which counts every allocator's waste."""
        # Python modules and the driver are no part of a step's memory, so both are loaded first.
        with torch.device("meta"):
            row.prepare(torch.device("meta"))
        if self._compiles and row.prepare_compiled:
            torch.compile(torch.sin)(torch.ones(2, device=self.device, requires_grad=True)).sum().backward()
        torch.ones(1, device=self.device).sum().item()
        before = _status_bytes("VmRSS")
        case = self.prepare(row)
        for _ in range(row.checked_runs):
            case.run()
        self.synchronize()
        return _status_bytes("VmHWM") - before


class AnyGPU(PyTorch):
    def __init__(self) -> None:
        # A fallback would time PyTorch's kernel under anygpu's name.
        os.environ["ANYGPU_STRICT"] = "1"
        super().__init__("anygpu+compile")

    def describe(self) -> dict[str, Any]:
        found = self.module.get_device_properties()
        return {
            "device": found.name,
            "version": f"anygpu {anygpu.__version__}, driver {found.driver}",
            "kind": found.kind,
            "vendor": found.vendor,
            "memory_bytes": found.total_memory,
        }


class TorchVulkan(PyTorch):
    """The nearest portable peer. It has no compiler, so it runs every row eagerly."""

    def __init__(self) -> None:
        # As for anygpu. A row for which it needs the CPU's kernels goes without it.
        os.environ["TORCHVULKAN_STRICT"] = "1"
        self._package = importlib.import_module("torchvulkan")
        super().__init__("vulkan")

    def describe(self) -> dict[str, str]:
        return {"device": self._package.get_device_name(), "version": f"torchvulkan {metadata.version('torchvulkan')}"}

    def synchronize(self) -> None:
        self._package.synchronize()

    def empty_cache(self) -> None:
        self._package.empty_cache()
