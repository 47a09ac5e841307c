"""A small model with many kernel families in it, and a run that resumes: `python small_training.py FOLDER`."""

import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

STEPS, WORDS, WIDTH = 120, 23, 16


class Model(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding, self.convolution = nn.Embedding(WORDS, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.norm, self.dropout, self.head = nn.LayerNorm(WIDTH), nn.Dropout(dropout), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        x = self.dropout(self.norm(self.convolution(self.embedding(tokens).mT).mT))
        x = x + functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def started(device, dropout=0.0):
    model = Model(dropout).to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=0.02)


def step(model, optimizer, tokens):
    optimizer.zero_grad()
    loss = model(tokens.to(model.head.weight.device))
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(device, steps=4, dropout=0.0, seed=0):
    """The losses, and then the weights."""
    torch.manual_seed(seed)
    model, optimizer = started(device, dropout)
    tokens = torch.randint(WORDS, (4, 12))
    losses = [step(model, optimizer, tokens).cpu() for _ in range(steps)]
    return torch.stack(losses), nn.utils.parameters_to_vector(model.cpu().parameters()).detach()


def resume(folder, report=lambda number: None):
    """Saves after each step, as docs/guide/checkpoints.md advises."""
    torch.manual_seed(0)
    (model, optimizer), path, first = started("anygpu", dropout=0.2), folder / "checkpoint.pt", 0
    if path.exists():
        saved = torch.load(path, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["host"])
        torch.anygpu.set_rng_state(saved["device"])
        first = saved["steps"]
    for number in range(first, STEPS):
        step(model, optimizer, torch.randint(WORDS, (4, 12)))
        states = {"host": torch.get_rng_state(), "device": torch.anygpu.get_rng_state(), "steps": number + 1}
        torch.save(states | {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "draft.pt")
        os.replace(folder / "draft.pt", path)
        report(number)


if __name__ == "__main__":
    import anygpu  # noqa: F401

    resume(Path(sys.argv[1]), lambda number: print(number, flush=True))
