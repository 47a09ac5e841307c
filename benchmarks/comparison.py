"""One row on all its peers: checked first, then timed in interleaved rounds."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anygpu.bench.process import ProcessError
from benchmarks.peer import Peer
from benchmarks.row import Unit
from benchmarks.worker import Address


@dataclass
class Measurement:
    #: Against float64 where the row knows it, else against PyTorch; None for PyTorch when it is the reference.
    error: float | None = None
    #: Seconds a run, by round.
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The median distance from the median, as a share of it."""
        return statistics.median(abs(each / self.median - 1) for each in self.seconds)


@dataclass
class Outcome:
    group: str
    name: str
    unit: Unit
    work: float
    #: By peer: anygpu, PyTorch's device, then any others.
    peers: dict[str, Measurement]
    failure: str | None = None
    remark: str = ""
    #: Of one run on anygpu, where the row counts them.
    launches: int | None = None


def _difference(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest error in any tensor, relative to that tensor's largest element. NaN if either side has one."""
    if [each.shape for each in actual] != [each.shape for each in expected]:
        return np.inf
    return float(np.max([np.abs(a - e).max() / np.abs(e).max() for a, e in zip(actual, expected, strict=True)]))


def outcome_of(address: Address, names: Iterable[str]) -> Outcome:
    row = address.row()
    return Outcome(address.module.rpartition(".")[2], row.name, row.unit, row.work, {n: Measurement() for n in names})


def judge(outcome: Outcome, answers: Sequence[Future[Any]], tolerance: float) -> None:
    """Check what each peer prepared. A further peer that fails leaves the row; one of the first two fails it."""
    reference = answers[1].result()
    for position, (name, pending) in enumerate(zip(list(outcome.peers), answers, strict=True)):
        try:
            answer = pending.result()
            if isinstance(answer, float) or answer is not reference:
                error = answer if isinstance(answer, float) else _difference(answer, reference)
                outcome.peers[name].error = error
                # TF32 is there to show what giving up accuracy buys.
                if not error <= (max(tolerance, 2e-2) if name.endswith("+tf32") else tolerance):
                    raise ProcessError(f"{name} is wrong: its error is {error:.1e}, and {tolerance:.0e} is allowed")
        except ProcessError as failure:
            if position < 2:
                raise
            del outcome.peers[name]
            outcome.remark += f"{str(failure)[:150]}. "


def _time(address: Address, peers: Sequence[Peer], outcome: Outcome, rounds: int) -> None:
    # OpenMP threads spin for a while after their work, and on a CPU they would slow the next peer.
    round_seconds, pause_seconds = (0.03, 0.0) if address.large else (0.15, 0.05)
    runs = {peer: peer.ask("runs_within", round_seconds) for peer in peers}
    for round_number in range(rounds):
        for peer in reversed(peers) if round_number % 2 else peers:
            time.sleep(pause_seconds)
            outcome.peers[peer.name].seconds.append(peer.ask("time", runs[peer]))


def _peak_bytes(address: Address, peer: Peer) -> int:
    if address.large:
        return peer.ask("allocator_peak")
    with contextlib.closing(Peer(peer.name)) as fresh:
        return fresh.ask("resident_peak", address)


def compare(address: Address, peers: Sequence[Peer], rounds: int, *, memory: bool = True) -> Outcome:
    """`peers` are anygpu, PyTorch's device, then any others. A wrong result gets no time."""
    row, outcome = address.row(), outcome_of(address, (peer.name for peer in peers))
    try:
        with ThreadPoolExecutor() as pool:
            answers = [pool.submit(peer.ask, "prepare", address) for peer in peers]
        judge(outcome, answers, row.tolerance)
        peers = [peer for peer in peers if peer.name in outcome.peers]
        outcome.remark += peers[0].ask("remark")
        _time(address, peers, outcome, rounds)
        if row.counts_launches:
            outcome.launches = len(peers[0].ask("kernels"))
        if memory and row.measures_memory:
            for peer in peers[:2]:
                outcome.peers[peer.name].peak_bytes = _peak_bytes(address, peer)
    except ProcessError as error:
        outcome.failure = str(error)
    return outcome
