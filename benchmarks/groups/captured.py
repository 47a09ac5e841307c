"""A layer's three products (forward, and both gradients) on operands captured from GPT-2 in training.

The model learns the source of Python's standard library from seeded weights, in each peer's own process.
"""

from __future__ import annotations

import functools
import re
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.groups.matmul import product_error, way_shares
from benchmarks.row import Case, Row

_VOCABULARY = 50257
#: Inputs and outputs of the layers, by name within a block.
_LAYERS = {"attn.c_attn": (768, 2304), "attn.c_proj": (768, 768), "mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768)}
_HEAD = "lm_head"


def _tokens(count: int) -> torch.Tensor:
    words: list[bytes] = []
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        words += re.findall(rb"\w+|\S", file.read_bytes())
        if len(words) >= count:
            break
    return torch.tensor([zlib.crc32(word) % _VOCABULARY for word in words[:count]])


@functools.cache
def _capture(device: torch.device, blocks: int, steps: int, batch: int, length: int) -> dict[str, list[torch.Tensor]]:
    """Each layer's input, weights and output gradient in the last step; of the middle block, and of the head."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    with device:
        model = GPT2LMHeadModel(GPT2Config(n_layer=blocks))
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4)
    captured: dict[str, list[torch.Tensor]] = {}

    def record(name: str, layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        weights = layer.weight.T if name == _HEAD else layer.weight
        captured[name] = [inputs[0].detach().flatten(0, 1), weights.detach()]
        output.register_hook(lambda gradient: captured[name].append(gradient.flatten(0, 1)))

    for step, tokens in enumerate(_tokens(steps * batch * length).view(batch, steps, length).to(device).unbind(1)):
        if step == steps - 1:
            for name in (*_LAYERS, _HEAD):
                layer = model.get_submodule(name if name == _HEAD else f"transformer.h.{blocks // 2}.{name}")
                layer.register_forward_hook(functools.partial(record, name))
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
    return captured


def _row(name: str, sizes: tuple[int, int], large: bool) -> Row:
    blocks, steps, batch, length = (12, 20, 8, 1024) if large else (2, 3, 2, 128)

    def prepare(device: torch.device) -> Case:
        x, weights, gradient = _capture(device, blocks, steps, batch, length)[name]

        def error(input_gradient: torch.Tensor) -> float:
            return product_error(gradient[:256].cpu(), weights.T.cpu(), input_gradient[:256])

        def run() -> list[torch.Tensor]:
            return [gradient @ weights.T, x @ weights, x.T @ gradient]

        return Case(run, error, way_shares(device, run))

    return Row(f"gpt-2 {name}", prepare, "TFLOP/s", work=6 * batch * length * sizes[0] * sizes[1], tolerance=5e-6)


def rows(large: bool) -> Iterator[Row]:
    for name, sizes in (_LAYERS | {_HEAD: (768, _VOCABULARY)}).items():
        yield _row(name, sizes, large)
