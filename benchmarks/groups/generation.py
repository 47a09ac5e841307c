"""`generate` from `transformers`, token by token with a growing cache. The tokens are checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from benchmarks.row import Case, Row

_TOKENS = 16


def _gpt2(blocks: int) -> Any:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=blocks))


def _llama() -> Any:
    """The sizes of SmolLM2-135M."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        num_hidden_layers=30,
        tie_word_embeddings=True,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
    )
    return transformers.LlamaForCausalLM(config)


def row(name: str, build: Callable[[], Any], batch: int, *, is_new: bool) -> Row:
    """With `is_new`, anygpu has planned none of a run's lengths, as in a process's first text. Otherwise, all."""

    def prepare(device: torch.device) -> Case:
        torch.manual_seed(0)
        model = build().eval()
        prompt = torch.randint(3, 1000, (batch, 8))
        model, prompt = model.to(device), prompt.to(device)
        settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "return_dict_in_generate": True}
        text, cache = prompt, dict[str, Any]()

        def run() -> torch.Tensor:
            nonlocal text, cache
            result = model.generate(text, max_new_tokens=_TOKENS, **settings, **cache)
            if is_new:
                # Releases differ in what they call the cache, but each takes it back under the name that it gave.
                cache = {key: each for key, each in result.items() if isinstance(each, transformers.Cache)}
                text = result.sequences
            return result.sequences[:, -_TOKENS:]

        return Case(run, remark=f"{_TOKENS} tokens")

    title = f"{name} x{batch}, {'new' if is_new else 'known'} lengths"
    return Row(title, prepare, "ms", tolerance=0, grows=is_new, counts_launches=True)


def rows(large: bool) -> Iterator[Row]:
    models: dict[str, Callable[[], Any]] = {"gpt-2": lambda: _gpt2(12), "llama-135m": _llama}
    for name, build in models.items():
        yield row(name, build, 1, is_new=True)
        yield row(name, build, 1, is_new=False)
    yield row("gpt-2", models["gpt-2"], 4, is_new=True)
