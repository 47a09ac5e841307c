"""Eager training steps, optimizer included. The first losses are checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from anygpu.bench import models
from anygpu.bench.job import Job, Training
from benchmarks.models import digits, llama, vit, with_small_steps
from benchmarks.row import Case, Row


def row(name: str, build: Callable[[int, int], Job], sizes: tuple[int, int], autocast: bool, compiled: bool) -> Row:
    def prepare(device: torch.device, compiled: bool = False) -> Case:
        torch.manual_seed(0)
        return Case(Training(build(*sizes), device, "bfloat16" if autocast else "float32", compiled).step)

    def prepare_compiled(device: torch.device) -> Case:
        torch.compiler.reset()
        return prepare(device, compiled=True)

    return Row(
        f"{name} {sizes[0]}x{sizes[1]}" + " autocast" * autocast,
        prepare,
        "ms",
        # With autocast, the loss comes from bfloat16 logits.
        tolerance=2e-2 if autocast else 1e-3,
        checked_runs=3,
        measures_memory=True,
        counts_launches=True,
        prepare_compiled=prepare_compiled if compiled else None,
    )


def rows(large: bool, compiled: bool = False, batch: int | None = None) -> Iterator[Row]:
    """A `batch` replaces each row's own."""
    distilgpt2 = partial(models.gpt2, blocks=6)
    # Each with its sizes on a CPU, and beside CUDA.
    jobs: list[tuple[str, Any, tuple[int, int], tuple[int, int]]] = [
        ("mlp", models.mlp, (64, 64), (64, 64)),
        ("digits", digits, (64, 8), (64, 8)),
        ("llama", llama, (4, 128), (16, 512)),
        ("gpt-2" if large else "distilgpt2", models.gpt2 if large else distilgpt2, (4, 128), (8, 1024)),
        ("resnet-50", lambda *sizes: with_small_steps(models.resnet50(*sizes)), (8, 224), (128, 224)),
        ("vit", vit, (4, 224), (64, 224)),
        ("u-net", models.unet, (4, 96), (32, 256)),
        ("densenet", lambda *sizes: with_small_steps(models.densenet121(*sizes)), (4, 224), (64, 224)),
        ("lstm", models.lstm, (32, 32), (64, 128)),
    ]
    for name, build, *sizes in jobs:
        usual_batch, size = sizes[large]
        for autocast in (False, True) if large and name in ("gpt-2", "resnet-50") else (False,):
            yield row(name, build, (batch or usual_batch, size), autocast, compiled)
