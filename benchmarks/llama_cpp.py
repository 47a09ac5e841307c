"""How many weights a second llama.cpp decodes on the CPU, beside anygpu's layers of the same sizes.

    python -m benchmarks.llama_cpp PATH/llama-bench

It needs the package `gguf`. The model has random weights, and so small a vocabulary that its layers take all the time.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
import torch

from benchmarks.groups import quantised

_LAYERS, _WIDTH, _HIDDEN, _HEADS, _VOCABULARY, _TOKENS = 2, 2048, 8192, 16, 256, 16
_MATRICES = {f"attn_{name}": (_WIDTH, _WIDTH) for name in ("q", "k", "v", "output")}
_MATRICES |= {"ffn_gate": (_HIDDEN, _WIDTH), "ffn_up": (_HIDDEN, _WIDTH), "ffn_down": (_WIDTH, _HIDDEN)}
_WEIGHTS = _LAYERS * sum(rows * depth for rows, depth in _MATRICES.values())


def _write_model(path: Path, kind: gguf.GGMLQuantizationType) -> None:
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_block_count(_LAYERS)
    writer.add_context_length(512)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_HIDDEN)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(_VOCABULARY)
    writer.add_tokenizer_model("none")
    writer.add_tensor("token_embd.weight", random.normal(size=(_VOCABULARY, _WIDTH)).astype(np.float32))
    for name in ("output", *(f"blk.{layer}.{part}" for layer in range(_LAYERS) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(_WIDTH, np.float32))
    for name, (rows, depth) in _MATRICES.items():
        # IQ4_NL has the blocks of Q4_0, and looks their codes up in a table.
        like = gguf.GGMLQuantizationType.Q4_0 if kind.name == "IQ4_NL" else kind
        line = gguf.quantize(random.normal(0, 0.02, (64, depth)).astype(np.float32), like)
        for layer in range(_LAYERS):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.tile(line, (rows // 64, 1)), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama_seconds(program: str, kind: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        _write_model(path := Path(folder, "model.gguf"), gguf.GGMLQuantizationType[kind])
        options = "-m", path, "-p", 0, "-n", _TOKENS, "-r", 3, "-t", len(os.sched_getaffinity(0)), "-o", "json"
        (result,) = json.loads(subprocess.run([program, *map(str, options)], capture_output=True, check=True).stdout)
    return 1 / max(result["samples_ts"])


def _own_seconds(is_packed: bool) -> float:
    """One layer with as many weights as that model."""
    case, rounds = (
        quantised.row(1, _WEIGHTS // _HIDDEN, _HIDDEN, is_packed=is_packed).prepare(torch.device("anygpu")),
        [],
    )
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(_TOKENS):
            case.run()
        torch.get_device_module("anygpu").synchronize()
        rounds.append((time.perf_counter() - start) / _TOKENS)
    return min(rounds)


def main(program: str) -> None:
    times = {f"llama.cpp {kind}": _llama_seconds(program, kind) for kind in ("BF16", "Q4_0", "IQ4_NL")}
    times |= {"anygpu bfloat16": _own_seconds(False), "anygpu nf4": _own_seconds(True)}
    for name, seconds in times.items():
        print(f"{name:18} {seconds * 1e3:6.2f} ms {_WEIGHTS / seconds / 1e9:6.1f} billion weights a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
