"""Train a convolutional classifier on scikit-learn's 1,797 handwritten digits, and test it on a held-out quarter."""

from __future__ import annotations

import argparse
import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import anygpu  # noqa: F401


def load_data() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target, dtype=torch.int64)
    train, test = train_test_split(range(len(labels)), test_size=0.25, stratify=digits.target, random_state=0)
    return TensorDataset(images[train], labels[train]), TensorDataset(images[test], labels[test])


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(64 * 4 * 4, 10),
    )


@torch.no_grad()
def count_correct(model: nn.Module, data: TensorDataset, device: torch.device) -> int:
    images, labels = (tensor.to(device) for tensor in data.tensors)
    return int((model.eval()(images).argmax(1) == labels).sum())


def train(device: torch.device, epochs: int, precision: torch.dtype) -> None:
    training, held_out = load_data()
    batches = DataLoader(training, batch_size=64, shuffle=True, drop_last=True)
    model = build_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches))
    # Small gradients would underflow in float16.
    scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)
    for epoch in range(1, epochs + 1):
        start = time.perf_counter()
        model.train()
        # Summed on the device: reading each loss would make the host wait at every step.
        total_loss = torch.zeros((), device=device)
        for images, labels in batches:
            optimizer.zero_grad()
            with torch.autocast(device.type, precision, enabled=precision != torch.float32):
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            total_loss += loss.detach()
        correct = count_correct(model, held_out, device)
        print(
            f"epoch {epoch:2}/{epochs}  loss {total_loss.item() / len(batches):.4f}  "
            f"held-out {correct / len(held_out):.1%}  {time.perf_counter() - start:.2f} s",
            flush=True,
        )
    print(f"Held-out accuracy: {correct / len(held_out):.2%} ({correct} of {len(held_out)} digits)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="anygpu", help="any PyTorch device (default: anygpu)")
    parser.add_argument("--epochs", type=int, default=8, help="default: 8")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="of the products in training; weights stay float32 (default: float32)",
    )
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        device = torch.empty(1, device=arguments.device).device
    except (RuntimeError, AssertionError) as error:
        parser.error(f"cannot use the device {arguments.device}: {error}")
    name = f" ({torch.get_device_module(device).get_device_name(device)})" if device.type == "anygpu" else ""
    print(f"Training on {device}{name}. A first run compiles its kernels during the first epoch.", flush=True)
    torch.manual_seed(0)
    train(device, arguments.epochs, getattr(torch, arguments.precision))


if __name__ == "__main__":
    main()
