"""One face for every PyTorch device. What differs between them is here, and none of it makes a step faster."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from anygpu.bench.errors import BadInput


class Device:
    def __init__(self, name: str) -> None:
        try:
            self.module: Any = importlib.import_module("torch_xla") if name.startswith("xla") else None
            self.device = torch.device(name)
            self.module = self.module or torch.get_device_module(self.device)
            torch.ones(1, device=self.device).cpu()
        except (ImportError, RuntimeError, AssertionError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise BadInput(f"The device {name} cannot be used with PyTorch {torch.__version__}: {reason}") from None
        if self.device.index and hasattr(self.module, "set_device"):
            self.module.set_device(self.device)

    def synchronize(self) -> None:
        if self.device.type == "xla":
            self.module.sync(wait=True)
        else:
            self.module.synchronize()

    def empty_cache(self) -> None:
        if hasattr(self.module, "empty_cache"):
            self.module.empty_cache()

    def facts(self) -> dict[str, Any]:
        """The fields of a result's `device`. One with no name is the host's processor, or part of it."""
        kind = self.device.type
        facts: dict[str, Any] = {"type": kind, "on_processor": kind == "cpu", "shares_memory": kind in ("cpu", "mps")}
        if kind == "xla":
            from torch_xla.core import xla_model

            facts["driver"] = f"torch_xla {self.module.__version__}"
            if xla_model.xla_device_hw(self.device) == "CPU":
                return facts | {"on_processor": True, "shares_memory": True}
            memory = xla_model.get_memory_info(self.device)["bytes_limit"]
            return facts | {"name": xla_model.xla_device_kind(self.device), "memory_bytes": memory}
        if kind == "mps":
            return facts | {"driver": "Metal", "memory_bytes": self.module.recommended_max_memory()}
        if not hasattr(self.module, "get_device_properties"):
            return facts
        found = self.module.get_device_properties(self.device)
        facts |= {"name": found.name, "memory_bytes": found.total_memory}
        if kind == "anygpu":
            return facts | self._anygpu_facts()
        if kind == "cuda":
            return facts | {"driver": _cuda_driver(), "shares_memory": bool(found.is_integrated)}
        # Intel's properties do not say whether the memory is the host's, and it is safer to assume so.
        return facts | {"driver": getattr(found, "driver_version", ""), "shares_memory": True}

    def _anygpu_facts(self) -> dict[str, Any]:
        from anygpu.runtime import discovery
        from anygpu.tuning import results

        found = discovery.describe(self.module.current_device())
        return {
            "driver": f"{found.platform} {found.driver}",
            "on_processor": found.kind == "CPU",
            "shares_memory": found.kind in ("CPU", "integrated GPU"),
            "tuned": results.path(found.capabilities.identity).exists(),
        }


def _cuda_driver() -> str:
    libraries = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    libraries += f", cuDNN {torch.backends.cudnn.version()}"
    try:
        import pynvml

        pynvml.nvmlInit()
        return f"{pynvml.nvmlSystemGetDriverVersion()}, {libraries}"
    except Exception:  # NVML is absent on AMD's cards, and its error class comes with it.
        return libraries
