"""Power from a sensor, through zeus. Only a sensor that is known to belong to the device counts."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

from anygpu.bench.results import DeviceFacts, Energy

# NVIDIA's counter moves about ten times a second.
_SHORTEST_SECONDS = 1.0


def _own_gpu(monitor: Any, facts: DeviceFacts, index: int) -> int | None:
    names = [monitor.gpus.get_name(each) for each in monitor.gpu_indices]
    if names.count(facts.name) == 1:
        return names.index(facts.name)
    # zeus numbers GPUs as CUDA and ROCm do. OpenCL has an order of its own.
    return index if facts.type == "cuda" and index < len(names) and len(set(names)) == 1 else None


def _soc_joules(measurement: Any) -> float:
    parts = (getattr(measurement.soc_energy, name, None) for name in ("cpu_total_mj", "gpu_mj", "dram_mj"))
    return sum(filter(None, parts)) / 1000


class Sensor:
    def __init__(self, facts: DeviceFacts, index: int) -> None:
        #: Empty where there is no sensor.
        self.scope = ""
        self._joules: Callable[[Any], float]
        if not importlib.util.find_spec("zeus"):
            return
        from zeus.monitor import ZeusMonitor

        self._monitor = monitor = ZeusMonitor()
        if facts.on_processor and monitor.cpu_indices:
            self.scope, self._joules = "the processor", lambda measurement: sum(measurement.cpu_energy.values())
        elif not facts.on_processor and (gpu := _own_gpu(monitor, facts, index)) is not None:
            self.scope, self._joules = "the GPU's board", lambda measurement: measurement.gpu_energy[gpu]
        elif facts.shares_memory and monitor.soc_is_present:
            self.scope, self._joules = "the system on a chip", _soc_joules

    def start(self) -> None:
        if self.scope:
            # zeus would wait through torch.cuda; the timing waits for the right device.
            self._monitor.begin_window("rounds", sync_execution=False, restart=True)

    def stop(self) -> Energy | None:
        if not self.scope:
            return None
        measurement = self._monitor.end_window("rounds", sync_execution=False)
        joules = self._joules(measurement)
        if joules <= 0 or measurement.time < _SHORTEST_SECONDS:
            return None
        return Energy(watts=joules / measurement.time, scope=self.scope)
