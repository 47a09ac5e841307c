"""Train a small transformer to reverse sequences, on several devices, and resume it from its last checkpoint.

    python examples/train_distributed.py --ranks 2 --checkpoints FOLDER
    torchrun --nproc-per-node 2 examples/train_distributed.py --shard

The first form listens on loopback alone. The file is also a model for `anygpu bench`.
"""

from __future__ import annotations

import argparse
import datetime
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

from anygpu.bench import Job

BATCH, LENGTH, SYMBOLS, WIDTH = 32, 64, 64, 256


class Transformer(nn.Module):
    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, width), nn.Parameter(torch.randn(LENGTH, width))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True) for _ in range(4))
        )
        self.head = nn.Linear(width, SYMBOLS)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss."""
        scores = self.head(self.layers(self.symbols(tokens) + self.places))
        return functional.cross_entropy(scores.flatten(0, 1), tokens.flip(1).flatten())


def sequences(step: int, count: int) -> torch.Tensor:
    """They depend on the step alone, so a resumed run sees the same."""
    return torch.randint(SYMBOLS, (count, LENGTH), generator=torch.Generator().manual_seed(step))


def job(batch: int) -> Job:
    model = Transformer()
    return Job(model, (sequences(0, batch),), model)


def state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Returns the steps done. A checkpoint's `.metadata` is written last, so one that was cut off has none."""
    done = max((int(file.parent.name.removeprefix("step-")) for file in folder.glob("step-*/.metadata")), default=0)
    if done:
        dcp.load(loaded := state(model, optimizer), checkpoint_id=folder / f"step-{done}")
        set_state_dict(model, optimizer, **loaded)
    return done


def train(options: argparse.Namespace) -> dict[int, float]:
    """Returns the loss of each step."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model: Any = Transformer(options.width).to("anygpu")
    if options.shard:
        for module in (*model.layers, model):
            fully_shard(module)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), {}
    done = resume(model, optimizer, options.checkpoints) if options.checkpoints else 0
    for step in range(done + 1, options.steps + 1):
        optimizer.zero_grad()
        (loss := model(sequences(step, size * options.batch).chunk(size)[rank].to("anygpu"))).backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        losses[step] = loss.item()
        if rank == 0:
            print(f"Step {step}: loss {losses[step]:.6f}", flush=True)
        if options.checkpoints and step % options.save_every == 0:
            dcp.save(state(model, optimizer), checkpoint_id=options.checkpoints / f"step-{step}")
    return losses


def run_rank(local_rank: int, options: argparse.Namespace, store: str | None = None) -> None:
    devices = torch.get_device_module("anygpu")
    devices.set_device(local_rank % devices.device_count())
    place = (options.ranks, local_rank) if store else ()
    dist.init_process_group("anygpu", store, datetime.timedelta(seconds=options.timeout), *place)
    print(f"Rank {dist.get_rank()} trains on {devices.get_device_name()}", flush=True)
    train(options)
    dist.destroy_process_group()


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shard", action="store_true", help="use FSDP2 in place of DistributedDataParallel")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="save there, and resume from there")
    counts = {"ranks": 2, "steps": 60, "save-every": 20, "batch": BATCH, "width": WIDTH, "timeout": 600}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"by default {default}")
    options = parser.parse_args(arguments)
    if any(getattr(options, name.replace("-", "_")) < 1 for name in counts) or options.width % 4:
        parser.error("every number must be positive, and the width a multiple of 4")
    return options


def main() -> None:
    options = parse(sys.argv[1:])
    if "LOCAL_RANK" in os.environ:
        run_rank(int(os.environ["LOCAL_RANK"]), options)
        return
    # This tells anygpu, as torchrun would, that no rank is on another machine.
    os.environ.update(WORLD_SIZE=str(options.ranks), LOCAL_WORLD_SIZE=str(options.ranks))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, Path(folder, "store").as_uri()), options.ranks)


if __name__ == "__main__":
    main()
