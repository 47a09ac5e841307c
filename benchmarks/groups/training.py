"""Eager float32 steps, optimizer included, on seeded weights with dropout off. The first losses are checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.inputs import integers, normal
from benchmarks.row import Case, Row


class _Job(NamedTuple):
    model: nn.Module
    batch: tuple[torch.Tensor, ...]
    loss: Callable[..., torch.Tensor]
    optimizer: Callable[..., torch.optim.Optimizer] = partial(torch.optim.AdamW, lr=1e-4)


def _language_job(model: nn.Module, tokens: torch.Tensor) -> _Job:
    return _Job(model, (tokens,), lambda tokens: model(tokens, labels=tokens, use_cache=False).loss)


def _distilgpt2(batch: int, length: int) -> _Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=6, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    return _language_job(GPT2LMHeadModel(config), integers(config.vocab_size, batch, length))


def _llama(batch: int, length: int) -> _Job:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    return _language_job(LlamaForCausalLM(config), integers(config.vocab_size, batch, length))


def _resnet50(batch: int, side: int) -> _Job:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig()
    config.num_labels = 1000
    model = ResNetForImageClassification(config)
    return _Job(
        model,
        (normal(batch, 3, side, side), integers(1000, batch)),
        lambda images, labels: model(images, labels=labels).loss,
        # From random weights, larger steps amplify rounding until no two float32 implementations agree.
        partial(torch.optim.SGD, lr=1e-5, momentum=0.9),
    )


def _digits(batch: int, side: int) -> _Job:
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * side * side, 10)),
    )
    batch_tensors = normal(batch, 1, side, side), integers(10, batch)
    return _Job(model, batch_tensors, lambda images, labels: nn.functional.cross_entropy(model(images), labels))


def _row(name: str, build: Callable[[int, int], _Job], batch_size: int, extent: int) -> Row:
    def prepare(device: torch.device) -> Case:
        torch.manual_seed(0)
        job = build(batch_size, extent)
        optimizer = job.optimizer(job.model.to(device).train().parameters())
        batch = [tensor.to(device) for tensor in job.batch]

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            loss = job.loss(*batch)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return Case(step)

    return Row(f"{name} {batch_size}x{extent}", prepare, "ms", tolerance=1e-3, checked_runs=3, measures_memory=True)


def rows(large: bool) -> Iterator[Row]:
    yield _row("digits", _digits, 64, 8)
    yield _row("llama", _llama, *((16, 512) if large else (4, 128)))
    yield _row("distilgpt2", _distilgpt2, *((8, 512) if large else (4, 128)))
    yield _row("resnet-50", _resnet50, 64 if large else 8, 224)
