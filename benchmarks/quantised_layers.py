"""The quantised layers of bitsandbytes, torchao and diffusers, as ratios to the speed of `nn.Linear` in bfloat16.

One row goes through many layers in turn, so that their weights come from memory and not from a cache.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import bitsandbytes
import gguf
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from torch import Tensor, nn
from torchao import quantization

from anygpu.bench import timing
from benchmarks.inputs import integers, normal

_DEVICE = "anygpu"
_ROUNDS, _ROUND_SECONDS = 5, 0.2
_Q4_K = gguf.GGMLQuantizationType.Q4_K
_Q4_K_WEIGHTS, _Q4_K_BYTES = gguf.GGML_QUANT_SIZES[_Q4_K]


def _weights(size: int) -> Tensor:
    return 0.02 * normal(size, size, dtype=torch.bfloat16, device=_DEVICE)


def _plain(size: int) -> nn.Module:
    layer = nn.Linear(size, size, bias=False, device="meta")
    layer.weight = nn.Parameter(_weights(size), requires_grad=False)
    return layer


def _nf4(size: int) -> nn.Module:
    layer = bitsandbytes.nn.Linear4bit(size, size, False, torch.bfloat16, quant_type="nf4", device="meta")
    weights: Any = bitsandbytes.nn.Params4bit(_weights(size), quant_type="nf4", module=layer)
    layer.weight = weights.to(_DEVICE)
    return layer


def _llm_int8(size: int) -> nn.Module:
    layer = bitsandbytes.nn.Linear8bitLt(size, size, False, has_fp16_weights=False, threshold=6.0, device="meta")
    # The weights are quantised as they leave the CPU.
    weights: Any = bitsandbytes.nn.Int8Params(_weights(size).cpu(), requires_grad=False)
    layer.weight = weights.to(_DEVICE)
    return layer


def _torchao(config: Callable[[], Any], size: int) -> nn.Module:
    quantization.quantize_(model := nn.Sequential(_plain(size)), config())
    return model


def _q4_k(size: int) -> nn.Module:
    """Random blocks, since `gguf` cannot write this format. Each begins with two scales in float16."""
    blocks = integers(256, size * size // _Q4_K_WEIGHTS, _Q4_K_BYTES).to(torch.uint8)
    blocks[:, :4] = torch.full((2,), 2**-13, dtype=torch.float16).view(torch.uint8)
    layer = GGUFLinear(size, size, compute_dtype=torch.bfloat16, device="meta")
    layer.weight = GGUFParameter(blocks.view(size, -1).to(_DEVICE), quant_type=_Q4_K)
    return layer


_WITHOUT_GRADIENT = "torchao, int4"
_LAYERS: dict[str, Callable[[int], nn.Module]] = {
    "bitsandbytes, nf4": _nf4,
    "bitsandbytes, LLM.int8": _llm_int8,
    "torchao, int8": functools.partial(_torchao, quantization.Int8WeightOnlyConfig),
    "torchao, float8": functools.partial(_torchao, quantization.Float8WeightOnlyConfig),
    _WITHOUT_GRADIENT: functools.partial(_torchao, quantization.Int4WeightOnlyConfig),
    "diffusers, GGUF Q4_K": _q4_k,
}


def _run(layers: Sequence[nn.Module], x: Tensor) -> None:
    for layer in layers:
        y = layer(x)
        if x.requires_grad:
            torch.autograd.grad(y, x, x.detach())


def _ratio(plain: Sequence[nn.Module], quantised: Sequence[nn.Module], x: Tensor) -> float:
    """Of the best rounds. The two take turns, so that other work on the machine slows both alike."""
    synchronize, timers = torch.get_device_module(_DEVICE).synchronize, []
    for layers in (plain, quantised):
        run = functools.partial(_run, layers, x)
        run()
        timing.settle(run, synchronize)
        runs = timing.runs_within(run, synchronize, _ROUND_SECONDS)
        timers.append(functools.partial(timing.seconds_each, run, synchronize, runs))
    of_plain, of_quantised = map(min, zip(*([timer() for timer in timers] for _ in range(_ROUNDS)), strict=True))
    return of_plain / of_quantised


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantised_layers", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the layers' names, such as nf4 or torchao; by default all")
    parser.add_argument("--size", type=int, default=4096, help="each layer's inputs and outputs; by default 4096")
    parser.add_argument("--layers", type=int, default=16, help="that one row goes through; by default 16")
    parser.add_argument("--rows", type=int, default=256, help="of the batch for a single layer; by default 256")
    options = parser.parse_args()
    size, rows = options.size, options.rows
    if min(size, options.layers, rows) <= 0 or size % _Q4_K_WEIGHTS:
        parser.error(f"every number must be positive, and the size a multiple of {_Q4_K_WEIGHTS}")
    if unknown := [word for word in options.names if not any(word in name for name in _LAYERS)]:
        parser.error(f"no layer's name has {' or '.join(unknown)}. The layers are: {'; '.join(_LAYERS)}")
    plain = [_plain(size) for _ in range(options.layers)]
    row, batch = (normal(1, count, size, seed=1, dtype=torch.bfloat16, device=_DEVICE) for count in (1, rows))
    print(f"{torch.get_device_module(_DEVICE).get_device_name()}: layers of {size:,} x {size:,}\n")
    print(f"| Layer | 1 row | {rows} rows | {rows} rows, with the input's gradient |\n|---|---|---|---|")
    for name in (name for name in _LAYERS if any(word in name for word in options.names or [""])):
        layers = [_LAYERS[name](size) for _ in plain]
        cells = [f"{_ratio(plain, layers, row):.2f}", f"{_ratio(plain[:1], layers[:1], batch):.2f}", "has no gradient"]
        if name != _WITHOUT_GRADIENT:
            cells[-1] = f"{_ratio(plain[:1], layers[:1], batch.detach().requires_grad_()):.2f}"
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
