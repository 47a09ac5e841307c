"""Models so small that only the host counts: a transformer's training step, text generation, and a GRU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from anygpu.bench import Job, models
from benchmarks.groups import generation, training
from benchmarks.row import Row

_LAYERS, _WIDTH, _HEADS = 6, 32, 4


def transformer(batch: int, length: int) -> Job:
    return models.gpt2(batch, length, _LAYERS, n_embd=_WIDTH, n_head=_HEADS, n_positions=length, **_vocabulary(128))


def gru(batch: int, length: int) -> Job:
    layer = nn.GRU(_WIDTH, _WIDTH, batch_first=True)
    return Job(layer, (torch.randn(batch, length, _WIDTH),), lambda inputs: layer(inputs)[0].square().mean())


def llama() -> Any:
    config = transformers.LlamaConfig(
        num_hidden_layers=_LAYERS,
        hidden_size=_WIDTH,
        intermediate_size=2 * _WIDTH,
        num_attention_heads=_HEADS,
        num_key_value_heads=_HEADS // 2,
        **_vocabulary(1000),
    )
    return transformers.LlamaForCausalLM(config)


def _vocabulary(size: int) -> dict[str, Any]:
    return {"vocab_size": size, "bos_token_id": None, "eos_token_id": None}


def _rows() -> Iterator[Row]:
    for autocast in (False, True):
        yield training.row("transformer", transformer, (2, 16), autocast, compiled=False)
        yield training.row("compiled transformer", transformer, (2, 16), autocast, compiled=True)
    for is_new in (True, False):
        yield generation.row("llama", llama, 1, is_new=is_new)
    yield training.row("gru", gru, (4, 100), autocast=False, compiled=False)


def rows(large: bool) -> Iterator[Row]:
    return (dataclasses.replace(row, measures_memory=False) for row in _rows())
