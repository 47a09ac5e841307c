"""The CPU time of all threads for an eager training step, on anygpu and torchvulkan.

Under a driver for CPUs that is the whole cost of a step, and other work on the machine changes it far less than it does
the time by the clock.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import math
import time

from anygpu.bench.process import Process, ProcessError
from benchmarks.groups import training
from benchmarks.worker import Worker

_PEERS = "anygpu", "torchvulkan"
_PATIENCE_SECONDS = 3600
#: Short steps are repeated until they fill this time.
_LEAST_SECONDS = 4


class _Stepper(Worker):
    def steps(self, name: str, batch: int | None, count: int) -> tuple[float, list[float]]:
        """The first loss, and the seconds of each step."""
        self.release()
        self.case = self.engine.prepare(next(row for row in training.rows(False, batch=batch) if row.name == name))
        gc.freeze()
        losses: list[float] = []
        seconds: list[float] = []
        while len(seconds) < count or sum(seconds) < _LEAST_SECONDS:
            self.engine.synchronize()
            start = time.process_time()
            loss = self.case.run()
            self.engine.synchronize()
            seconds.append(time.process_time() - start)
            losses.append(loss.item())
        return losses[0], seconds


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu_time", description=__doc__)
    parser.add_argument("models", nargs="*", help="the starts of rows' names in the group `training`; default: all")
    parser.add_argument("--batch", type=_positive, help="in place of each row's own")
    parser.add_argument("--steps", type=_positive, default=4, help="at least; the fastest counts (default: 4)")
    parser.add_argument("--only", choices=_PEERS, help="leave out the other")
    options = parser.parse_args()
    every = [row.name for row in training.rows(False, batch=options.batch)]
    if unknown := [word for word in options.models if not any(name.startswith(word) for name in every)]:
        parser.error(f"no row starts with {' or '.join(unknown)}. The rows are {', '.join(every)}")
    with contextlib.ExitStack() as cleanup:
        names = [options.only] if options.only else _PEERS
        peers = [cleanup.enter_context(contextlib.closing(Process(n, _Stepper, _PATIENCE_SECONDS))) for n in names]
        for name in (name for name in every if name.startswith(tuple(options.models or [""]))):
            fastest = dict.fromkeys(_PEERS, math.nan)
            for peer in peers:
                try:
                    loss, seconds = peer.ask("steps", name, options.batch, options.steps)
                except ProcessError as error:
                    print(f"{name}: {error}", flush=True)
                    continue
                fastest[peer.name] = min(seconds)
                times = f"{1e3 * min(seconds):.1f} ms, the fastest of {len(seconds)} (first: {1e3 * seconds[0]:.0f})"
                print(f"{name}: {peer.name} takes {times}; its first loss is {loss:.5f}", flush=True)
            if not math.isnan(ratio := fastest["torchvulkan"] / fastest["anygpu"]):
                print(f"{name}: the ratio is {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
