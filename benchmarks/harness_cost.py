"""What `anygpu bench` adds to a bare training loop, on the tiny MLP, where it would show the most."""

from __future__ import annotations

import argparse
import statistics
import time

import torch

from anygpu.bench import models, timing
from anygpu.bench.devices import Device
from anygpu.bench.job import Training


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.harness_cost", description=__doc__)
    parser.add_argument("--device", default="anygpu", help="for any other, set ANYGPU_REGISTER=0")
    device, job = Device(parser.parse_args().device), models.mlp(64, 64)
    training = Training(job, device.device)
    model, optimizer, (inputs, labels) = job.model, training.optimizer, training.batch
    training.step()
    runs = timing.runs_within(training.step, device.synchronize, 0.03)

    def bare() -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(runs):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        device.synchronize()
        return (time.perf_counter() - start) / runs

    def harness() -> float:
        return timing.seconds_each(training.step, device.synchronize, runs)

    # Each side runs first and second equally often.
    rounds = [(bare(), harness(), harness(), bare()) for _ in range(50)]
    cost = statistics.median((b + c) / (a + d) for a, b, c, d in rounds) - 1
    step = statistics.median(each[0] for each in rounds)
    print(f"On {device.device}, a bare step takes {step * 1e6:.0f} us, and the harness adds {cost:.2%}")


if __name__ == "__main__":
    main()
