"""A first eager training step with empty caches: on a new driver, and on one whose families are proven already."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_CACHES = "ANYGPU_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "MESA_SHADER_CACHE_DIR"
_VERDICTS = Path("ANYGPU_CACHE_DIR", "self-tests")
_MODELS = "mlp", "distilgpt2", "resnet50", "detector"


def _step_seconds(name: str) -> float:
    import torch

    from anygpu.bench import models
    from benchmarks.detector import detector

    job = {
        "mlp": lambda: models.mlp(64, 256),
        "distilgpt2": lambda: models.gpt2(2, 128, 6),
        "resnet50": lambda: models.resnet50(2, 64),
        "detector": lambda: detector(2, 128),
    }[name]()
    job.model.to("anygpu").train()
    batch, optimizer = [tensor.to("anygpu") for tensor in job.batch], torch.optim.SGD(job.model.parameters(), 0.01, 0.9)
    start = time.perf_counter()
    job.loss(*batch).backward()
    optimizer.step()
    torch.get_device_module("anygpu").synchronize()
    return time.perf_counter() - start


def _in_new_process(name: str, folder: Path) -> float:
    settings = {cache: str(folder / cache) for cache in _CACHES}
    command = [sys.executable, "-m", "benchmarks.first_steps", name, "--as-is"]
    return float(subprocess.run(command, env=os.environ | settings, capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_steps", description=__doc__)
    parser.add_argument("models", nargs="*", choices=_MODELS, help="by default, all")
    parser.add_argument("--as-is", action="store_true", help="only print the seconds, with the caches as they are")
    options = parser.parse_args()
    for name in options.models or _MODELS:
        if options.as_is:
            print(_step_seconds(name))
            continue
        with tempfile.TemporaryDirectory() as folder:
            new, proven = Path(folder, "new"), Path(folder, "proven")
            cold, warm = _in_new_process(name, new), _in_new_process(name, new)
            shutil.copytree(new / _VERDICTS, proven / _VERDICTS)
            unproven = _in_new_process(name, proven)
        print(
            f"{name}: {cold:.1f} s, {unproven:.1f} s without the proofs, and {warm:.1f} s with full caches", flush=True
        )


if __name__ == "__main__":
    main()
