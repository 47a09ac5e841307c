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

#: The peer that runs the rows of `training` as the group `compiled` does.
COMPILED = "anygpu+compile"
#: A figure is steady if the three fastest rounds lie within this factor.
_STEADY = 1.1
#: How far past a row's tolerance another implementation may be, and still be timed.
_PEERS_ALLOWANCE = 10


@dataclass
class Measurement:
    #: Against float64 where the row knows it, else against PyTorch; None for PyTorch when it is the reference.
    error: float | None = None
    #: Seconds a run, by round.
    seconds: list[float] = field(default_factory=list)
    #: On a CPU, of the whole process.
    peak_bytes: int | None = None
    #: Of one run on anygpu: its launches, their time on the device, and the most that its tensors held.
    launches: int | None = None
    device_seconds: float | None = None
    device_bytes: int | None = None

    @property
    def time(self) -> float:
        """The middle of the three fastest rounds. What else happens on a machine only ever adds time."""
        return statistics.median(sorted(self.seconds)[:3])

    @property
    def is_steady(self) -> bool:
        return len(self.seconds) < 3 or sorted(self.seconds)[2] <= _STEADY * min(self.seconds)

    @property
    def spread(self) -> float:
        """The median distance of all rounds from that time, as a share of it."""
        return statistics.median(abs(each / self.time - 1) for each in self.seconds)

    def inspect(self, peer: Peer) -> list[Any]:
        """Fills in anygpu's figures from one more run. Gives its launches."""
        kernels, self.device_bytes = peer.ask("inspect")
        self.launches, self.device_seconds = len(kernels), sum(seconds for *_, seconds in kernels)
        return kernels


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


def _difference(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest error in any tensor, relative to that tensor's largest element. NaN if either side has one."""
    if [each.shape for each in actual] != [each.shape for each in expected]:
        return np.inf
    return float(np.max([np.abs(a - e).max() / np.abs(e).max() for a, e in zip(actual, expected, strict=True)]))


def outcome_of(address: Address, names: Iterable[str]) -> Outcome:
    row = address.row()
    return Outcome(address.group, row.name, row.unit, row.work, {n: Measurement() for n in names})


def _allowed_error(name: str, tolerance: float) -> float:
    """Others are timed as their users run them, even where that is a little less accurate, as CUDA's `svd` is."""
    if name.startswith("anygpu"):
        return tolerance
    # TF32 is there to show what giving up accuracy buys.
    return max(tolerance, 2e-2) if name.endswith("+tf32") else _PEERS_ALLOWANCE * tolerance


def judge(outcome: Outcome, answers: Sequence[Future[Any]], tolerance: float) -> None:
    """Check what each peer prepared. A further peer that fails leaves the row; one of the first two fails it."""
    reference = answers[1].result()
    for position, (name, pending) in enumerate(zip(list(outcome.peers), answers, strict=True)):
        try:
            answer = pending.result()
            if isinstance(answer, float) or answer is not reference:
                error = answer if isinstance(answer, float) else _difference(answer, reference)
                outcome.peers[name].error = error
                if not error <= (allowed := _allowed_error(name, tolerance)):
                    raise ProcessError(f"{name} is wrong: its error is {error:.1e}, and {allowed:.0e} is allowed")
                if error > tolerance and not name.endswith("+tf32"):
                    outcome.remark += f"{name} misses the {tolerance:.0e} that anygpu is held to. "
        except ProcessError as failure:
            if position < 2:
                raise
            del outcome.peers[name]
            outcome.remark += f"{str(failure)[:150]}. "


def _time(address: Address, peers: Sequence[Peer], outcome: Outcome, rounds: int) -> None:
    # OpenMP threads spin for a while after their work, and on a CPU they would slow the next peer.
    round_seconds, pause_seconds = (0.03, 0.0) if address.large else (0.15, 0.05)
    for peer in peers:
        peer.ask("warm_up")
    runs = {peer: peer.ask("runs_within", round_seconds) for peer in peers}
    for round_number in range(2 * rounds):
        if round_number >= rounds and all(each.is_steady for each in outcome.peers.values()):
            break
        for peer in reversed(peers) if round_number % 2 else peers:
            time.sleep(pause_seconds)
            outcome.peers[peer.name].seconds.append(peer.ask("time", runs[peer]))


def _peak_bytes(address: Address, peer: Peer) -> int:
    if address.large:
        return peer.ask("allocator_peak")
    with contextlib.closing(Peer(peer.name)) as fresh:
        # A heap that never shrinks would add its gaps to the CPU's figure.
        fresh.footing = {}
        return fresh.ask("resident_peak", address)


def _address_on(peer: Peer, address: Address) -> Address:
    return address._replace(module="benchmarks.groups.compiled") if peer.name == COMPILED else address


def compare(address: Address, peers: Sequence[Peer], rounds: int, *, memory: bool = True) -> Outcome:
    """`peers` are anygpu, PyTorch's device, then any others. A wrong result gets no time."""
    row, outcome = address.row(), outcome_of(address, (peer.name for peer in peers))
    try:
        with ThreadPoolExecutor() as pool:
            answers = [pool.submit(peer.ask, "prepare", _address_on(peer, address)) for peer in peers]
        judge(outcome, answers, row.tolerance)
        peers = [peer for peer in peers if peer.name in outcome.peers]
        outcome.remark += peers[0].ask("remark")
        _time(address, peers, outcome, rounds)
        for peer in peers:
            if row.counts_launches and peer.name.startswith("anygpu"):
                outcome.peers[peer.name].inspect(peer)
        if memory and row.measures_memory:
            for peer in peers[:2]:
                outcome.peers[peer.name].peak_bytes = _peak_bytes(address, peer)
    except ProcessError as error:
        outcome.failure = str(error)
    return outcome
