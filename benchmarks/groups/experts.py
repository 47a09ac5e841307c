"""Mixtures of experts: `grouped_mm` with groups of random sizes, and a whole model of `transformers`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import transformers

from benchmarks.groups import generation
from benchmarks.inputs import normal
from benchmarks.row import Case, Row

_CHOSEN = 8
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 8e-3}


def _routed(tokens: int, experts: int) -> torch.Tensor:
    """How many rows each expert gets."""
    return normal(tokens, experts, seed=2).topk(_CHOSEN).indices.flatten().bincount(minlength=experts)


def _product_row(form: str, tokens: int, sizes: tuple[int, int, int], dtype: torch.dtype) -> Row:
    """NT is a layer's product, NN that of its input's gradient, and TN that of its weights' gradient."""
    (experts, columns, depth), rows = sizes, _CHOSEN * tokens
    counts = _routed(tokens, experts)

    def prepare(device: torch.device) -> Case:
        a, ends = normal(rows, depth, dtype=dtype, device=device), counts.cumsum(0).int().to(device)
        if form == "TN":
            a, b = normal(rows, columns, seed=1, dtype=dtype, device=device).T, a
        else:
            one = normal(*((depth, columns) if form == "NN" else (columns, depth)), seed=1, dtype=dtype, device=device)
            b = one * torch.linspace(0.5, 1.5, experts, dtype=dtype).to(device)[:, None, None]
            b = b if form == "NN" else b.mT
        return Case(lambda: torch.nn.functional.grouped_mm(a, b, offs=ends))

    name = f"{str(dtype).removeprefix('torch.')} {tokens} tokens, {experts} of {columns}x{depth} {form}"
    return Row(name, prepare, "ms", tolerance=_TOLERANCES[dtype])


def _model() -> Any:
    sizes: dict[str, Any] = {
        "vocab_size": 4096,
        "hidden_size": 512,
        "moe_intermediate_size": 256,
        "num_hidden_layers": 2,
    }
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(**sizes, num_experts=64, num_experts_per_tok=_CHOSEN)
    return transformers.Qwen3MoeForCausalLM(config)


def _step_row(batch: int, length: int) -> Row:
    def prepare(device: torch.device) -> Case:
        torch.manual_seed(0)
        model, tokens = _model().to(device), torch.randint(4096, (batch, length)).to(device)

        def run() -> torch.Tensor:
            model.zero_grad()
            loss: torch.Tensor = model(tokens, labels=tokens).loss
            loss.backward()
            return loss.detach()

        return Case(run)

    return Row(f"qwen3-moe {batch}x{length}, forward and backward", prepare, "ms", tolerance=1e-4, counts_launches=True)


def rows(large: bool) -> Iterator[Row]:
    """A large row has the sizes of a layer of Qwen3-30B-A3B."""
    sizes, many = ((128, 1536, 2048), 4096) if large else ((32, 1024, 2048), 256)
    for dtype in _TOLERANCES:
        for form, tokens in (("NT", 1), ("NN", 1), ("NT", 8), ("NT", many), ("NN", many), ("TN", many)):
            # Most CPUs take many seconds for PyTorch's larger products in bfloat16.
            if large or dtype == torch.float32 or (form, tokens) == ("NT", 1):
                yield _product_row(form, tokens, sizes, dtype)
    yield _step_row(*((8, 512) if large else (2, 128)))
    yield generation.row("qwen3-moe", _model, 1, is_new=False)
