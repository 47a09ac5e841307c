"""`streamed_matmul` under a cap on the device's memory, beside the same product with no cap and no transfer."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anygpu.bench.timing import seconds_each
from anygpu.linalg import streamed_matmul


def _mapped(matrix: torch.Tensor, path: Path) -> np.ndarray:
    np.save(path, matrix.numpy())
    return np.load(path, mmap_mode="r+")


def _rounds(a: torch.Tensor, b: torch.Tensor, streamed: list[Any], cap: int, count: int) -> None:
    module: Any = torch.get_device_module("anygpu")
    total, times, peak = module.get_device_properties().total_memory, [], 0
    # The first round compiles and probes.
    for _ in range(count + 1):
        module.set_per_process_memory_fraction(1.0)
        resident = [each.to("anygpu") for each in (a, b)]
        # The result's memory is then at hand.
        torch.zeros_like(resident[0])
        in_memory = seconds_each(partial(torch.mm, *resident), module.synchronize)
        del resident
        module.empty_cache()
        module.reset_peak_memory_stats()
        module.set_per_process_memory_fraction(cap / total)
        times.append(
            (in_memory, seconds_each(partial(streamed_matmul, *streamed[:2], out=streamed[2]), module.synchronize))
        )
        peak = max(peak, module.max_memory_reserved())
    expected = a[::997].double() @ b.double()
    assert (torch.as_tensor(streamed[2][::997]) - expected).norm() < 1e-5 * expected.norm()
    rates = [2e-9 * len(a) ** 3 / statistics.median(column) for column in zip(*times[1:], strict=True)]
    shares = sorted(in_memory / seconds for in_memory, seconds in times[1:])
    print(f"{module.get_device_name()}, side {len(a)}: {3 * a.nbytes / 2**20:,.0f} MiB of matrices")
    print(f"In memory {rates[0]:,.0f} GFLOP/s, streamed {rates[1]:,.0f} GFLOP/s")
    print(f"Streamed at {statistics.median(shares):.1%} of that rate (rounds from {shares[0]:.1%} to {shares[-1]:.1%})")
    print(f"At most {peak / 2**20:,.1f} MiB reserved, under a cap of {cap / 2**20:,.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streaming", description=__doc__)
    parser.add_argument("--side", type=int, default=6144, help="of the three square float32 matrices; by default 6144")
    parser.add_argument("--times", type=float, default=4, help="their size over the cap; by default 4")
    parser.add_argument("--rounds", type=int, default=3, help="by default 3")
    parser.add_argument("--files", action="store_true", help="map the matrices from temporary files")
    arguments = parser.parse_args()
    if min(arguments.side, arguments.times, arguments.rounds) <= 0:
        parser.error("every number must be positive")
    torch.manual_seed(0)
    a, b = (torch.randn(arguments.side, arguments.side) for _ in range(2))
    matrices: list[Any] = [a, b, torch.zeros_like(a)]
    with tempfile.TemporaryDirectory() as folder:
        if arguments.files:
            matrices = [_mapped(each, Path(folder, f"{name}.npy")) for name, each in zip("abc", matrices, strict=True)]
        _rounds(a, b, matrices, int(3 * a.nbytes / arguments.times), arguments.rounds)


if __name__ == "__main__":
    main()
