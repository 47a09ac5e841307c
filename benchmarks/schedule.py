"""Which of a sweep's jobs goes next: the most telling one that the GPU's memory has room for."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.worker import Address

#: Parts of GROUP/ROW. Within a tier, those that take longest to prepare come first.
TIERS = (
    # What most users run: eager steps, and generating text.
    (
        *("training/gpt-2", "training/resnet-50 128x224 autocast", "training/densenet", "training/vit"),
        *("generation/llama-135m", "training/llama", "training/lstm", "training/mlp"),
    ),
    # Compiled steps, and the kernels in which the vendor's libraries are hardest to match.
    (
        *("compiled/gpt-2", "compiled/resnet-50", "compiled/vit", "compiled/u-net", "attention/"),
        *("matmul/bfloat16", "matmul/float16 4096x4096x4096 NN", "matmul/float16 8192"),
        *(f"matmul/float32 {side}x{side}x{side} NN" for side in (4096, 2048, 1024)),
        *("32768x256", "256x32768", "full exponent range", "x8192x8192 N", " of 16x16x16", " of 4x4x4"),
        *("linalg/cholesky", "linalg/lu", "linalg/eigh", "fourier/fft 66510 of 1009", "cg/"),
        *("operators/sort", "operators/scatter: add elements", "cumsum of one line", "operators/loss: ctc"),
    ),
)
#: Of a GPU's memory, by the first part of GROUP/ROW that matches. These are the peaks on an H200, rounded up.
_GIGABYTES = {"compiled/gpt-2": 11, "gpt-2": 16, "224 autocast": 7, "resnet-50": 12}
_GIGABYTES |= {"densenet": 9, "u-net": 6, "vit": 5, "llama": 4}


class Rank(NamedTuple):
    tier: int
    position: int = 0


def rank(address: Address, peer: str = "anygpu") -> Rank:
    """Lower goes first. TF32 only gives context, and so does PyTorch's compiler on all but the two largest models."""
    variant = peer.partition("+")[2]
    if not variant or (variant == "compile" and address.name.startswith(("gpt-2", "resnet-50"))):
        for tier, parts in enumerate(TIERS):
            for position, part in enumerate(parts):
                if part in address.path:
                    return Rank(tier, position)
    return Rank(len(TIERS))


def gigabytes(address: Address) -> int:
    if not (address.large and address.group in ("training", "compiled", "captured")):
        return 0
    return next((size for part, size in _GIGABYTES.items() if part in address.path), 0)


@dataclass(eq=False)
class Job:
    """Tasks that one process of a peer does in a row."""

    peer: str
    rank: Rank
    gigabytes: int
    tasks: Sequence[Any]


class Schedule:
    def __init__(self, jobs: Iterable[Job]) -> None:
        self._waiting, self._changed = sorted(jobs, key=lambda job: job.rank), threading.Condition()
        self._taken = 0

    def add(self, job: Job) -> None:
        """It goes behind the others of its tier."""
        with self._changed:
            self._waiting = sorted([*self._waiting, job], key=lambda each: each.rank.tier)

    def abandon(self, peer: str | None = None) -> None:
        """Forgets the jobs that wait for the peer, or all."""
        with self._changed:
            self._waiting = [job for job in self._waiting if peer not in (None, job.peer)]
            self._changed.notify_all()

    def _may_start(self, job: Job, room: float) -> bool:
        """Memory is held for minutes, so it is refused while an earlier tier waits for some. One job always fits."""
        if not job.gigabytes:
            return True
        overtakes = any(each.gigabytes and each.rank.tier < job.rank.tier for each in self._waiting)
        return not overtakes and (not self._taken or self._taken + job.gigabytes <= room)

    def _take(self, peer: str, room: float) -> Job | None:
        with self._changed:
            while own := [job for job in self._waiting if job.peer == peer]:
                if job := next((each for each in own if self._may_start(each, room)), None):
                    self._waiting.remove(job)
                    self._taken += job.gigabytes
                    self._changed.notify_all()
                    return job
                self._changed.wait()
            return None

    def jobs(self, peer: str, room: float) -> Iterator[Job]:
        """For one process, until none is left. All running jobs share `room`, in gigabytes."""
        while job := self._take(peer, room):
            try:
                yield job
            finally:
                with self._changed:
                    self._taken -= job.gigabytes
                    self._changed.notify_all()
