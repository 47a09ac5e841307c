"""Eager training steps, optimizer included. The first losses are checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks import models
from benchmarks.row import Case, Row


def _row(
    name: str, build: Callable[[int, int], models.Job], sizes: tuple[int, int], autocast: bool, compiled: bool
) -> Row:
    def prepare(device: torch.device, wrap: Callable[[Any], Any] = lambda function: function) -> Case:
        torch.manual_seed(0)
        job = build(*sizes)
        optimizer = job.optimizer(job.model.to(device).train().parameters())
        batch, forward, update = [tensor.to(device) for tensor in job.batch], wrap(job.loss), wrap(optimizer.step)

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = forward(*batch)
            loss.backward()
            update()
            return loss.detach()

        return Case(step)

    def prepare_compiled(device: torch.device) -> Case:
        torch.compiler.reset()
        return prepare(device, torch.compile)

    return Row(
        f"{name} {sizes[0]}x{sizes[1]}" + " autocast" * autocast,
        prepare,
        "ms",
        # With autocast, the loss comes from bfloat16 logits.
        tolerance=2e-2 if autocast else 1e-3,
        checked_runs=3,
        measures_memory=True,
        prepare_compiled=prepare_compiled if compiled else None,
    )


def rows(large: bool, compiled: bool = False) -> Iterator[Row]:
    distilgpt2 = partial(models.gpt2, blocks=6)
    # Each with its sizes on a CPU, and beside CUDA.
    jobs: list[tuple[str, Any, tuple[int, int], tuple[int, int]]] = [
        ("mlp", models.mlp, (64, 64), (64, 64)),
        ("digits", models.digits, (64, 8), (64, 8)),
        ("llama", models.llama, (4, 128), (16, 512)),
        ("gpt-2" if large else "distilgpt2", models.gpt2 if large else distilgpt2, (4, 128), (8, 1024)),
        ("resnet-50", models.resnet50, (8, 224), (128, 224)),
        ("vit", models.vit, (4, 224), (64, 224)),
        ("u-net", models.unet, (4, 96), (32, 256)),
        ("densenet", models.densenet, (16, 32), (256, 32)),
        ("lstm", models.lstm, (32, 32), (64, 128)),
    ]
    for name, build, *sizes in jobs:
        for autocast in (False, True) if large and name in ("gpt-2", "resnet-50") else (False,):
            yield _row(name, build, sizes[large], autocast, compiled)
