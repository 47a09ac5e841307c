"""The rows of `python -m benchmarks`, for a GPU that is lent by the minute and has many cores beside it.

Most of a run goes into compiling, so many processes prepare rows at once, the most telling first. A row is timed only
when all its kernels are compiled. The other processes are then stopped, and the GPU is idle. A row's peers are
therefore timed at different moments, not in interleaved rounds.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from anygpu.bench.files import ResultFile
from anygpu.bench.process import ProcessError
from benchmarks import STARTED, report, schedule, selection
from benchmarks.comparison import Measurement, Outcome, judge, outcome_of
from benchmarks.peer import Peer
from benchmarks.schedule import Job, Schedule
from benchmarks.worker import Address

#: A task is timed in visits of a few rounds, between which the others go on.
_ROUNDS, _ROUND_SECONDS, _MOST_VISITS, _PAUSE_SECONDS = 3, 0.01, 4, 0.3
#: These get two visits at least, since a host can be steadily slow for the whole of one.
_HOST_BOUND_GROUPS = ("training", "compiled", "generation", "host", "latency", "cg")
#: A row that finds the memory taken by others is tried again.
_ATTEMPTS = 3
#: The rest of the GPU's memory is for the processes' contexts, and for small rows.
_MEMORY_SHARE = 0.7
#: For checking the results and printing them.
_CLOSING_SECONDS = 5
#: Seconds. A process that is often stopped only seems to hang, but one that hangs while it is timed holds up all.
_PATIENCE, _PATIENCE_ALONE = 3600, 60
_UNFINISHED = "the time ran out"


@dataclass
class _Task:
    """One row on one peer."""

    address: Address
    answer: Future[Any] = field(default_factory=Future)
    measurement: Measurement = field(default_factory=Measurement)
    remark: str = ""
    attempts: int = 0
    kernels: list[Any] = field(default_factory=list)


class Sweep:
    def __init__(self, addresses: Sequence[Address], processes: Mapping[str, int], gigabytes: float | None) -> None:
        """`processes` counts them by peer: anygpu, PyTorch's device, then its variants."""
        self._gigabytes, self._timing, self._is_over = gigabytes, threading.Lock(), False
        self.descriptions: dict[str, dict[str, Any]] = {}
        self._rows: dict[Address, dict[str, _Task]] = {address: {} for address in addresses}
        jobs: dict[tuple[str, Any], list[_Task]] = defaultdict(list)
        tasks: dict[Any, _Task] = {}
        for address in sorted(addresses, key=schedule.rank):
            row = address.row()
            for name in processes:
                if {"compile": row.prepare_compiled, "tf32": row.measures_memory}.get(name.partition("+")[2], True):
                    # A peer that does not compile runs a step alike in both of its groups.
                    shared = row.measures_memory and name != "anygpu" and not name.endswith("+compile")
                    if (key := (name, row.name if shared else address)) not in tasks:
                        tasks[key] = _Task(address)
                        # These rows share one training run.
                        jobs[name, "captured" if address.group == "captured" else address].append(tasks[key])
                    self._rows[address][name] = tasks[key]
        self._schedule = Schedule(
            Job(name, schedule.rank(own[0].address, name), schedule.gigabytes(own[0].address), own)
            for (name, _), own in jobs.items()
        )
        self._peers: list[Peer] = []
        for name, count in processes.items():
            self._peers += [Peer(name, _PATIENCE) for _ in range(min(count, sum(n == name for n, _ in jobs)))]
        self._unusable: list[Peer] = []

    def _signal(self, number: signal.Signals, but: Peer | None = None) -> list[psutil.Process]:
        """Sends it to the peers and to the compilers that they have started. Gives those processes."""
        reached: list[psutil.Process] = []
        children = defaultdict(list)
        for process in psutil.process_iter(["ppid"]):
            children[process.info["ppid"]].append(process)
        pids = {peer.pid for peer in self._peers if peer is not but}
        waiting = [process for process in children[os.getpid()] if process.pid in pids]
        while waiting:
            reached.append(process := waiting.pop())
            waiting += children[process.pid]
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return reached

    @contextlib.contextmanager
    def _alone(self, peer: Peer) -> Iterator[None]:
        with self._timing:
            stopped = self._signal(signal.SIGSTOP, but=peer)
            try:
                peer.patience = _PATIENCE_ALONE
                peer.ask("await_idle_device")
                yield
            finally:
                peer.patience = _PATIENCE
                for process in stopped:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.resume()

    def _measure(self, peer: Peer, task: _Task) -> Any:
        answer, task.remark = peer.ask("prepare", task.address), peer.ask("remark")
        peer.ask("warm_up")
        found = task.measurement = Measurement()
        with self._alone(peer):
            runs = peer.ask("runs_within", _ROUND_SECONDS)
            found.seconds += [peer.ask("time", runs) for _ in range(_ROUNDS)]
            if peer.name == "anygpu":
                task.kernels = found.inspect(peer)
        for visits in range(1, _MOST_VISITS):
            if found.is_steady and (visits > 1 or task.address.group not in _HOST_BOUND_GROUPS):
                break
            time.sleep(_PAUSE_SECONDS)
            with self._alone(peer):
                found.seconds += [peer.ask("time", runs) for _ in range(_ROUNDS)]
        if task.address.large and task.address.row().measures_memory:
            found.peak_bytes = found.device_bytes or peer.ask("allocator_peak")
        return answer

    def _attempt(self, peer: Peer, job: Job) -> None:
        for position, task in enumerate(job.tasks):
            try:
                task.answer.set_result(self._measure(peer, task))
            except ProcessError as error:
                if self._is_over:
                    return
                task.attempts += 1
                if "memory" in str(error).lower() and task.attempts < _ATTEMPTS:
                    self._schedule.add(replace(job, tasks=job.tasks[position:]))
                    break
                task.answer.set_exception(error)
        try:
            peer.ask("release")
        except ProcessError:
            # A fault can leave the device unusable for this process. The next job starts a new one.
            peer.close()

    def _serve(self, peer: Peer) -> None:
        with contextlib.closing(peer):
            try:
                found = self.descriptions[peer.name] = peer.start()
            except ProcessError as error:
                if not self._is_over:
                    print(error, file=sys.stderr)
                self._unusable.append(peer)
                if all(each in self._unusable for each in self._peers if each.name == peer.name):
                    self._schedule.abandon(peer.name)
                return
            for job in self._schedule.jobs(peer.name, self._gigabytes or _MEMORY_SHARE * found["memory_bytes"] / 2**30):
                self._attempt(peer, job)

    def run(self, deadline: float) -> None:
        """Until every row is done, or `time.monotonic()` reaches the deadline."""
        threads = [threading.Thread(target=self._serve, args=(peer,), daemon=True) for peer in self._peers]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
        finally:
            self._is_over = True
            self._schedule.abandon()
            self._signal(signal.SIGKILL)

    def _outcome(self, address: Address) -> Outcome:
        tasks = {n: t for at, (n, t) in enumerate(self._rows[address].items()) if at < 2 or t.answer.done()}
        outcome = outcome_of(address, tasks)
        outcome.peers = {name: replace(task.measurement) for name, task in tasks.items()}
        try:
            if not all(task.answer.done() for task in tasks.values()):
                raise ProcessError(_UNFINISHED)
            judge(outcome, [task.answer for task in tasks.values()], address.row().tolerance)
        except ProcessError as error:
            outcome.failure = str(error)
        outcome.remark += tasks["anygpu"].remark
        return outcome

    def show(self, file: ResultFile | None) -> bool:
        """Says whether some row was reached, and every such row passed."""
        for name, found in self.descriptions.items():
            print(f"{name}: {found['device']} ({found['version']})")
        print(report.LEGEND)
        outcomes = {address: self._outcome(address) for address in self._rows}
        reached = [outcome for outcome in outcomes.values() if outcome.failure != _UNFINISHED]
        for position, outcome in enumerate(reached):
            if not position or reached[position - 1].group != outcome.group:
                print(report.heading(outcome))
            print(report.line(outcome, reached))
        print(report.steps(reached))
        if missed := [address for address, outcome in outcomes.items() if outcome.failure == _UNFINISHED]:
            telling = [each.path for each in missed if schedule.rank(each).tier < len(schedule.TIERS)]
            print(f"{len(missed)} of {len(outcomes)} rows were not reached. Of the most telling: {telling or 'none'}")
        if file:
            rows = [
                report.record(each) | {"kernels": self._rows[at]["anygpu"].kernels} for at, each in outcomes.items()
            ]
            has_succeeded = not any(outcome.failure for outcome in outcomes.values())
            file.save(json.dumps({"peers": self.descriptions, "rows": rows}), has_succeeded=has_succeeded)
        return bool(reached) and not any(outcome.failure for outcome in reached)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("filters", nargs="*", help=selection.HELP)
    parser.add_argument("--json", type=report.result_file, metavar="FILE", help="also write all times and launches")
    parser.add_argument("--seconds", type=float, default=600, help="end by then, and show what is done (default: 600)")
    parser.add_argument("--telling", action="store_true", help="only the most telling rows, which always go first")
    parser.add_argument("--heavy-rows", type=int, help="leave training steps 20 GB times this; default: 70%% of memory")
    parser.add_argument("--peer", choices=("cuda", "cpu"), default="cuda")
    arguments = parser.parse_args()
    if not arguments.seconds > _CLOSING_SECONDS or (arguments.heavy_rows is not None and arguments.heavy_rows < 1):
        parser.error(f"--seconds must be over {_CLOSING_SECONDS}, and --heavy-rows at least 1")
    cores, large = os.cpu_count() or 1, arguments.peer == "cuda"
    processes = {"anygpu": max(1, cores * 5 // 8), arguments.peer: max(1, cores // 4)}
    processes |= {"cuda+tf32": 1, "cuda+compile": max(1, cores // 4)} if large else {}
    addresses = selection.select(arguments.filters, large)
    if arguments.telling:
        addresses = [address for address in addresses if schedule.rank(address).tier < len(schedule.TIERS)]
    if not addresses:
        parser.error("no row matches")
    sweep = Sweep(addresses, processes, arguments.heavy_rows and 20 * arguments.heavy_rows)
    sweep.run(STARTED + arguments.seconds - _CLOSING_SECONDS)
    raise SystemExit(not sweep.show(arguments.json))


if __name__ == "__main__":
    main()
