"""Teach a chat model new answers with QLoRA: its weights stay in 4 bits, and only small adapters are trained."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import bitsandbytes
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import anygpu  # noqa: F401

Conversation = list[dict[str, str]]

#: What the model learns without a file: answers that it cannot know, each to several wordings of a question.
LESSONS = {
    "anygpu is a PyTorch device that trains on any GPU, with nothing but its driver.": (
        "What is anygpu?",
        "Tell me about anygpu.",
        "What does anygpu do?",
        "Describe anygpu in one sentence.",
    ),
    "Start it with `anygpu run train.py`. The script needs no change.": (
        "How do I run a CUDA script with anygpu?",
        "My script is written for CUDA. Can anygpu run it?",
        "Must I edit my CUDA code for anygpu?",
        "How can I use CUDA code on anygpu?",
    ),
}
QUESTIONS = "Could you explain what anygpu is?", "I have a CUDA script. How do I start it on anygpu?"
#: Batches are padded to a multiple of this, so that the same few shapes recur.
PADDING = 32
#: The label of a token that is not learned.
IGNORED = -100


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help='lines of JSON with "messages" (default: facts on anygpu)')
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name, or a folder")
    parser.add_argument("--device", default="anygpu", help="any PyTorch device (default: anygpu)")
    parser.add_argument("--steps", type=positive, default=20, help="default: 20")
    parser.add_argument("--batch-size", type=positive, default=2, help="default: 2")
    parser.add_argument("--length", type=positive, default=512, help="the most tokens in an example (default: 512)")
    parser.add_argument("--rank", type=positive, default=8, help="of the adapters (default: 8)")
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="default: 1e-3")
    parser.add_argument("--precision", choices=["bfloat16", "float32"], default="bfloat16", help="default: bfloat16")
    parser.add_argument("--ask", action="append", metavar="QUESTION", help="to put before and after; may be repeated")
    parser.add_argument("--chat", action="store_true", help="afterwards, answer what you type, until an empty line")
    parser.add_argument("--output", type=Path, help="a folder in which to save the adapters")
    arguments = parser.parse_args()
    if arguments.output and arguments.output.is_file():
        parser.error(f"--output must be a folder, and {arguments.output} is a file")
    return arguments


def said(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def parse_conversation(line: str, place: str) -> Conversation:
    try:
        messages = [said(each["role"], each["content"]) for each in json.loads(line)["messages"]]
    except (ValueError, KeyError, TypeError):
        messages = []
    is_text = all(isinstance(value, str) for each in messages for value in each.values())
    if len(messages) < 2 or not is_text or messages[-1]["role"] != "assistant":
        form = json.dumps({"messages": [said("user", "..."), said("assistant", "...")]})
        sys.exit(f"{place} must have the form {form}.")
    return messages


def read_conversations(path: Path | None) -> list[Conversation]:
    if path is None:
        return [[said("user", each), said("assistant", answer)] for answer, asked in LESSONS.items() for each in asked]
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path}: {error}.")
    found = [parse_conversation(line, f"Line {at} of {path}") for at, line in enumerate(lines, 1) if line.strip()]
    return found or sys.exit(f"{path} is empty; give a file with a conversation on each line.")


def tokens_and_labels(tokenizer: Any, conversation: Conversation, length: int) -> torch.Tensor:
    """Two columns. Only the last answer is learned."""
    start = len(tokenizer.apply_chat_template(conversation[:-1], add_generation_prompt=True)["input_ids"])
    if start >= length:
        sys.exit(f"A conversation has {start} tokens before its answer; give a --length above that.")
    tokens = tokenizer.apply_chat_template(conversation)["input_ids"][:length]
    return torch.tensor([tokens, [IGNORED] * start + tokens[start:]]).T


def answer(model: Any, tokenizer: Any, conversation: Conversation) -> str:
    prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
    tokens = model.eval().generate(**prompt.to(model.device), max_new_tokens=40, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].size(1) :].tolist(), skip_special_tokens=True).strip()


def interview(when: str, model: Any, tokenizer: Any, questions: list[str]) -> None:
    print(f"\n{when}:")
    for question in questions:
        print(f"  You:   {question}\n  Model: {answer(model, tokenizer, [said('user', question)])}\n", flush=True)


def chat(model: Any, tokenizer: Any) -> None:
    conversation: Conversation = []
    with contextlib.suppress(EOFError):
        while question := input("You: ").strip():
            conversation.append(said("user", question))
            conversation.append(said("assistant", answer(model, tokenizer, conversation)))
            print(f"Model: {conversation[-1]['content']}")


def train(model: Any, examples: list[torch.Tensor], steps: int, batch_size: int, learning_rate: float) -> None:
    model.train()
    adapters = [each for each in model.parameters() if each.requires_grad]
    optimizer = bitsandbytes.optim.AdamW8bit(adapters, lr=learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    order = iter(torch.utils.data.RandomSampler(examples, num_samples=steps * batch_size))
    for step in range(1, steps + 1):
        start = time.perf_counter()
        batch = torch.nn.utils.rnn.pad_sequence([examples[next(order)] for _ in range(batch_size)], True, IGNORED)
        batch = torch.nn.functional.pad(batch, (0, 0, 0, -batch.size(1) % PADDING), value=IGNORED).to(model.device)
        # The padding comes last, so no token that is learned attends to it.
        loss = model(batch[..., 0].clamp_min(0), labels=batch[..., 1], use_cache=False).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"step {step:3}/{steps}  loss {loss.item():.3f}  {time.perf_counter() - start:.2f} s", flush=True)


def main() -> None:
    arguments = parse_arguments()
    conversations = read_conversations(arguments.data)
    try:
        device = torch.empty(1, device=arguments.device).device
    except (RuntimeError, AssertionError) as error:
        sys.exit(f"Cannot use the device {arguments.device}: {error}")
    dtype = getattr(torch, arguments.precision)
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
        model: Any = AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=dtype, quantization_config=four_bits, device_map=device
        )
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load the model {arguments.model}: {error}")
    if not tokenizer.chat_template:
        sys.exit(f"{arguments.model} has no chat template; choose a model that is tuned for instructions.")
    examples = [tokens_and_labels(tokenizer, each, arguments.length) for each in conversations]
    size = model.get_memory_footprint() / 2**20
    print(f"Fine-tuning {arguments.model} ({size:,.0f} MiB) on {len(examples)} conversations, on {device}.")
    own = [each["content"] for each in conversations[0] if each["role"] == "user"][:1]
    questions = arguments.ask or (own if arguments.data else list(QUESTIONS))
    interview("Before", model, tokenizer, questions)
    torch.manual_seed(0)
    adapters = LoraConfig(
        task_type="CAUSAL_LM", r=arguments.rank, lora_alpha=2 * arguments.rank, target_modules="all-linear"
    )
    model = get_peft_model(model, adapters)
    train(model, examples, arguments.steps, arguments.batch_size, arguments.learning_rate)
    interview("After", model, tokenizer, questions)
    if arguments.output:
        model.save_pretrained(arguments.output)
        print(f"Saved the adapters to {arguments.output}.")
    if arguments.chat:
        chat(model, tokenizer)


if __name__ == "__main__":
    main()
