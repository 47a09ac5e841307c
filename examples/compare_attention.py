"""Train one small transformer with each of four kinds of attention, on scikit-learn's 1,797 handwritten digits.

Reports each kind's parameters, step time and held-out accuracy over several seeds.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from anygpu.nn import EfficientAttention, OptimisedAttention, SuperAttention

WIDTH, HEADS, TOKENS, BATCH = 32, 4, 32, 64


class StandardAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.attention(tokens, tokens, tokens, need_weights=False)[0]


KINDS: dict[str, Callable[[], nn.Module]] = {
    "Standard": StandardAttention,
    "Optimised": lambda: OptimisedAttention(WIDTH, HEADS),
    "Efficient": lambda: EfficientAttention(WIDTH, HEADS),
    "Super": lambda: SuperAttention(WIDTH, HEADS, context_length=TOKENS),
}


class Classifier(nn.Module):
    """A token is a patch of 3 x 3 pixels. Only attention carries anything between tokens before they are averaged."""

    def __init__(self, make_attention: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, WIDTH, 3, stride=(1, 2), padding=1)
        self.positions = nn.Parameter(0.5 * torch.randn(TOKENS, WIDTH))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 10))
        # Made last, so that a seed gives every kind the same other weights.
        self.attention = nn.Sequential(nn.LayerNorm(WIDTH), make_attention())

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).mT + self.positions
        tokens = tokens + self.attention(tokens)
        return self.head((tokens + self.feed_forward(tokens)).mean(1))


def load_data(device: torch.device) -> list[Tensor]:
    """Images to train on and held-out ones, then the labels of each."""
    digits = load_digits()
    images, labels = digits.images[:, None].astype("float32") / 16, digits.target.astype("int64")
    parts = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)
    return [torch.from_numpy(part).to(device) for part in parts]


def train(model: nn.Module, data: list[Tensor], epochs: int, seed: int) -> tuple[float, float]:
    """The held-out accuracy after the last epoch, and the seconds a step took in the median epoch."""
    images, held_out_images, labels, held_out_labels = data
    steps, order = len(images) // BATCH, torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=epochs * steps)
    step_seconds = []
    for _ in range(epochs):
        batches = torch.randperm(len(images), generator=order)[: steps * BATCH].view(steps, BATCH).to(images.device)
        start = time.perf_counter()
        for batch in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            schedule.step()
        # Reading a weight waits for the device.
        next(model.parameters()).flatten()[0].item()
        step_seconds.append((time.perf_counter() - start) / steps)
    with torch.no_grad():
        correct = (model.eval()(held_out_images).argmax(1) == held_out_labels).sum().item()
    return correct / len(held_out_labels), statistics.median(step_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="anygpu", help="any PyTorch device (default: anygpu)")
    parser.add_argument("--epochs", type=int, default=12, help="default: 12")
    parser.add_argument("--seeds", type=int, default=5, help="default: 5")
    arguments = parser.parse_args()
    if arguments.epochs < 1 or arguments.seeds < 2:
        parser.error("it takes at least one epoch and two seeds")
    try:
        device = torch.empty(1, device=arguments.device).device
    except (RuntimeError, AssertionError) as error:
        parser.error(f"cannot use the device {arguments.device}: {error}")
    data, runs, sizes = load_data(device), {kind: list[tuple[float, float]]() for kind in KINDS}, {}
    # The kinds take turns, so that a change in the machine's speed reaches all alike.
    for seed in range(arguments.seeds):
        for kind, make_attention in KINDS.items():
            torch.manual_seed(seed)
            model = Classifier(make_attention).to(device)
            sizes[kind] = [sum(weight.numel() for weight in part.parameters()) for part in (model.attention[1], model)]
            runs[kind].append(train(model, data, arguments.epochs, seed))
            print(f"seed {seed}  {kind:9}  {runs[kind][-1][0]:.1%}", flush=True)
    print(f"\nOn {device}, {arguments.epochs} epochs, {len(data[1])} held-out digits, {arguments.seeds} seeds:\n")
    print("| Attention | Its parameters | All parameters | Step | Accuracy, mean ± deviation | Range |")
    print("|---|---|---|---|---|---|")
    for kind, results in runs.items():
        accuracies, seconds = zip(*results, strict=True)
        print(
            f"| {kind} | {sizes[kind][0]:,} | {sizes[kind][1]:,} | {1000 * statistics.median(seconds):.1f} ms "
            f"| {statistics.mean(accuracies):.1%} ± {statistics.stdev(accuracies):.1%} "
            f"| {min(accuracies):.1%} to {max(accuracies):.1%} |"
        )


if __name__ == "__main__":
    main()
