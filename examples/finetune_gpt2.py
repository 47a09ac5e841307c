"""Fine-tune distilgpt2 on a text file, and show its held-out loss and a sample of its writing before and after."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anygpu  # noqa: F401

#: The shortest window that is worth learning from or testing on, in tokens.
SHORTEST_WINDOW = 16
HELD_OUT_WINDOWS = 16


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--device", default="anygpu", help="any PyTorch device (default: anygpu)")
    parser.add_argument("--steps", type=positive, default=40, help="default: 40")
    parser.add_argument("--batch-size", type=positive, default=4, help="default: 4")
    parser.add_argument("--length", type=positive, default=128, help="the most tokens in a window (default: 128)")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="default: 1e-4")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="of the products in training; weights stay float32 (default: float32)",
    )
    parser.add_argument("--prompt", help="how the samples begin (default: as the text does)")
    parser.add_argument("--output", type=Path, help="a folder in which to save the fine-tuned model")
    arguments = parser.parse_args()
    if arguments.length < SHORTEST_WINDOW:
        parser.error(f"--length must be at least {SHORTEST_WINDOW}")
    if arguments.output and arguments.output.is_file():
        parser.error(f"--output must be a folder, and {arguments.output} is a file")
    return arguments


def read_text(path: Path | None) -> str:
    if path is None:
        # What `help()` shows. Some topics repeat others, and a repeated paragraph would leak into the held-out part.
        return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8.")
    if not text.strip():
        sys.exit(f"{path} is empty; give a file with some text.")
    return text


def split_windows(tokens: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Every window of the first nine tenths, to train on, and separate windows of the last tenth."""
    held_out = len(tokens) // 10
    if held_out < SHORTEST_WINDOW:
        sys.exit(f"The text is too short: it has {len(tokens)} tokens, and at least {10 * SHORTEST_WINDOW} are needed.")
    length = min(length, held_out)
    return tokens[:-held_out].unfold(0, length, 1), tokens[-held_out:].unfold(0, length, length)[:HELD_OUT_WINDOWS]


@torch.no_grad()
def report(when: str, model: Any, tokenizer: Any, held_out: torch.Tensor, prompt: str) -> None:
    model.eval()
    losses = [model(window, labels=window).loss for window in held_out.to(model.device).split(1)]
    print(f"\nHeld-out loss {when}: {torch.stack(losses).mean().item():.3f}", flush=True)
    torch.manual_seed(0)
    sample = model.generate(
        **tokenizer(prompt, return_tensors="pt").to(model.device),
        max_new_tokens=40,
        do_sample=True,
        temperature=0.7,
        pad_token_id=tokenizer.eos_token_id,
    )
    print(f"Sample {when}:\n{tokenizer.decode(sample[0].tolist(), skip_special_tokens=True).rstrip()}\n", flush=True)


def train(
    model: Any, windows: torch.Tensor, steps: int, batch_size: int, learning_rate: float, precision: torch.dtype
) -> None:
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    # Small gradients would underflow in float16. A modest first scale wastes no step of a short run on overflow.
    scaler = torch.amp.GradScaler(model.device.type, init_scale=2.0**12, enabled=precision == torch.float16)
    generator = torch.Generator().manual_seed(0)
    for step in range(1, steps + 1):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (batch_size,), generator=generator)].to(model.device)
        with torch.autocast(model.device.type, precision, enabled=precision != torch.float32):
            loss = model(batch, labels=batch, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print(f"step {step:3}/{steps}  loss {loss.item():.3f}  {time.perf_counter() - start:.2f} s", flush=True)


def main() -> None:
    arguments = parse_arguments()
    text = read_text(arguments.text)
    try:
        device = torch.empty(1, device=arguments.device).device
    except (RuntimeError, AssertionError) as error:
        sys.exit(f"Cannot use the device {arguments.device}: {error}")
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
        model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load the model {arguments.model}: {error}")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    training, held_out = split_windows(tokens, min(arguments.length, model.config.max_position_embeddings))
    prompt = arguments.prompt or " ".join(tokenizer.decode(tokens[:6]).split()) or "The"
    name = f" ({torch.get_device_module(device).get_device_name(device)})" if device.type == "anygpu" else ""
    print(f"Fine-tuning {arguments.model} on {len(tokens):,} tokens, on {device}{name}.", flush=True)
    model.to(device)
    report("before", model, tokenizer, held_out, prompt)
    precision = getattr(torch, arguments.precision)
    train(model, training, arguments.steps, arguments.batch_size, arguments.learning_rate, precision)
    report("after", model, tokenizer, held_out, prompt)
    if arguments.output:
        model.cpu().save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
        print(f"Saved to {arguments.output}.")


if __name__ == "__main__":
    main()
