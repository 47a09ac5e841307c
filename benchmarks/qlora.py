"""The device's peak memory in loading a Llama of 1.1 billion random parameters in 4 bits, and in training adapters."""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import bitsandbytes
import peft
import safetensors.torch
import torch
import transformers

import anygpu  # noqa: F401

_SIZES: dict[str, Any] = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32}
_SIZES |= {"num_key_value_heads": 4, "vocab_size": 32000}


def _write_checkpoint(folder: Path, layers: int) -> int:
    """One tensor at a time, so that the host never holds the model either. Gives the number of parameters."""
    config = transformers.LlamaConfig(**_SIZES, num_hidden_layers=layers)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in transformers.LlamaForCausalLM(config).named_parameters()}
    noise = (0.02 * torch.randn(max(each.numel() for each in shapes.values()) + 9973 * len(shapes))).bfloat16()
    for number, (name, shape) in enumerate(shapes.items()):
        # Drawing a billion numbers would take longer than the rest, so each matrix starts elsewhere in the same ones.
        tensor = noise[9973 * number :][: shape.numel()].view(shape) if len(shape) == 2 else noise.new_ones(shape)
        safetensors.torch.save_file({name: tensor}, folder / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum(each.numel() for each in shapes.values())


def _report(stage: str, start: float) -> None:
    module: Any = torch.get_device_module("anygpu")
    module.synchronize()
    held, peak, reserved = module.memory_allocated(), module.max_memory_allocated(), module.max_memory_reserved()
    memory = f"{peak / 2**20:,.0f} MiB at the peak ({reserved / 2**20:,.0f} reserved), {held / 2**20:,.0f} MiB after"
    print(f"{stage}: {memory}; {time.perf_counter() - start:.1f} s", flush=True)
    module.reset_peak_memory_stats()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qlora", description=__doc__)
    parser.add_argument("--cap", type=float, default=3, help="on the device's memory, in GiB; by default 3")
    parser.add_argument("--layers", type=int, default=22, help="by default 22")
    parser.add_argument("--length", type=int, default=64, help="of the one sequence; by default 64")
    parser.add_argument("--steps", type=int, default=3, help="by default 3")
    arguments = parser.parse_args()
    if min(vars(arguments).values()) <= 0:
        parser.error("every number must be positive")
    module: Any = torch.get_device_module("anygpu")
    module.set_per_process_memory_fraction(min(1, arguments.cap * 2**30 / module.get_device_properties().total_memory))
    torch.manual_seed(0)
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )
    with tempfile.TemporaryDirectory() as folder:
        count = _write_checkpoint(Path(folder), arguments.layers)
        print(f"{module.get_device_name()}: {count:,} parameters, {2 * count / 2**20:,.0f} MiB in bfloat16")
        start = time.perf_counter()
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, quantization_config=four_bits, device_map="anygpu"
        )
        _report("Loading", start)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = bitsandbytes.optim.AdamW8bit([each for each in model.parameters() if each.requires_grad], 1e-4)
    tokens = torch.randint(_SIZES["vocab_size"], (1, arguments.length)).to("anygpu")
    for step in range(1, arguments.steps + 1):
        start = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        _report(f"Step {step}, loss {loss.item():.2f}", start)


if __name__ == "__main__":
    main()
