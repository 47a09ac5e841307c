"""The queue of operators whose tensors exist but whose kernels are not launched yet. A process has one.

Operators gather in a *window*. A finished window becomes *jobs*: one for each operator, or fewer once it is fused. Jobs
are launched at once, unless one needs a kernel that is not compiled. Then they wait until something needs a result, so
that many kernels are compiled together.

Whatever reaches a tensor's memory by another route, or waits for a device, must `flush` first.
"""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from anygpu.backend.private import interrupts
from anygpu.backend.private.compilation import hide_from_dynamo
from anygpu.compiler.plan import Progress
from anygpu.runtime import exiting
from anygpu.runtime.device import Device
from anygpu.runtime.errors import OutOfDeviceMemory
from anygpu.runtime.faults import Record

if TYPE_CHECKING:
    from anygpu.backend.deferring.step import Step

#: A window ends before a product that it has already, so that each of a model's equal layers is one; or at this length.
_LONGEST_WINDOW, _LONGEST_WIDE_WINDOW = 64, 12
_MOST_WAITING_JOBS = 4096
#: What has come this often is worth fusing, even if it is not in each turn of a loop.
OFTEN = 64
#: Nearer than this to the device's budget, operators run at once, so that the call which exhausts it gets the error.
_SAFE_SHARE = 0.875


class Work(ABC):
    """A plan. It runs on `values`, a list as `describe` gathers it, which has a place for each tensor."""

    device: Device
    is_ready: bool
    reports_faults: bool
    #: The positions among the values of all places, of those that it updates, and of its new results.
    places: Sequence[int]
    updated: Sequence[int]
    results: Sequence[int]
    launch: Callable[[list[Any], Progress], None]

    @abstractmethod
    def prepare(self) -> None:
        """Makes it ready if it is not, by compiling."""


class Era(NamedTuple):
    """A time that depends only on the program."""

    flushes: int
    #: Of parameters, by an optimizer.
    updates: int

    def soon_follows(self, other: Era) -> bool:
        """Whether the two may be neighbouring turns of a loop."""
        return 0 < self.flushes - other.flushes <= 8 or 0 < self.updates - other.updates <= 4


type Entry = tuple[Step, list[Any]]
type Job = tuple[Work, list[Any]]


class _State:
    def __init__(self) -> None:
        self.defers = os.environ.get("ANYGPU_DEFER") != "0"
        self.lock = threading.RLock()
        self.window: list[Entry] = []
        self.products: set[Step] = set()
        #: If the window begins by unpacking weights: the places of what it has made of them, and how many operators
        #: lead up to the product that takes one of those, once that has come.
        self.unpacked: set[Any] = set()
        self.head = 0
        #: All that is queued belongs to one device and one thread, whose record gets its faults.
        self.owner: tuple[Device, int] | None = None
        self.record: Record | None = None
        self.jobs: deque[Job] = deque()
        #: How far the first job has come.
        self.progress = Progress()
        #: At most what queued work will allocate.
        self.promised_bytes = 0
        self.era = Era(0, 0)
        #: Only operators of one kind share a window: on long lists or not, and in a loop or not.
        self.kind = False, False
        self.failed_once: Work | None = None
        self.is_launching = self.is_replaying = self.ran_out_of_memory = False


_state = _State()
_thread = threading.get_ident


def add(step: Step, values: list[Any], updates_parameters: bool = False) -> bool:
    """Queues the operator, and says so. Otherwise the caller must flush, and run it."""
    state, allocator = _state, step.device.allocator
    with state.lock:
        if not state.defers or state.is_replaying:
            return False
        if state.owner != (step.device, _thread()) or state.ran_out_of_memory:
            flush()
            state.owner = step.device, _thread()
        if step.era is not state.era:
            step.note_use(state.era)
        byte_count = step.byte_count
        if (step.unpacks or state.unpacked) and _joins_unpacking(state, step, values):
            # Expanded weights will get no memory.
            byte_count *= state.unpacked.isdisjoint(_places(values, step.results))
        elif step.kind != state.kind or step in state.products or len(state.window) >= _LONGEST_WINDOW:
            _end_window(state, waits=False)
            state.kind = step.kind
        if allocator.allocated + state.promised_bytes + byte_count > _SAFE_SHARE * allocator.budget:
            flush()
            if allocator.allocated + step.byte_count > _SAFE_SHARE * allocator.budget:
                return False
        if step.reports_faults and not state.record:
            state.record = step.device.fault_record()
        if step.is_product:
            state.products.add(step)
        state.promised_bytes += byte_count
        state.window.append((step, values))
        if updates_parameters or (step.is_wide and len(state.window) >= _LONGEST_WIDE_WINDOW):
            # That ends a step of training, and the device should not wait for the next.
            state.era = Era(state.era.flushes, state.era.updates + updates_parameters)
            _end_window(state, waits=False)
    return True


def _joins_unpacking(state: _State, step: Step, values: list[Any]) -> bool:
    """Keeps a window open from the operator that unpacks weights until the program has dropped the expanded ones."""
    is_open = len(state.window) < _LONGEST_WINDOW and any(place.is_held for place in state.unpacked)
    if step.unpacks and (state.head or not is_open):
        _end_window(state, waits=False)
    elif state.head or not is_open:
        return is_open and not step.is_wide
    continues = step.unpacks or any(values[given.at] in state.unpacked for given in step.taken)
    if step.is_element_wise:
        state.unpacked |= _places(values, step.results if continues else ())
    elif continues and step.takes_prologue:
        state.head = len(state.window) + 1
    else:
        state.unpacked = set()
    return bool(state.unpacked)


def spares(place: Any = None) -> bool:
    """Whether the host may fill this place, or a small new one, without a flush that would part weights from their
    product. Libraries upload their tables and shifts in the middle of unpacking.
    """
    state = _state
    with state.lock:
        queued: list[Job] = [*state.window, *state.jobs] if state.unpacked else []
        return bool(queued) and not any(place in _places(values, work.places) for work, values in queued)


def era() -> Era:
    return _state.era


def lock() -> AbstractContextManager[object]:
    """Planning shares the queue's lock, since the queue plans too and a second lock could deadlock with it."""
    return _state.lock


def flush() -> None:
    """Launches all that is queued. After an OutOfMemoryError, the rest stays queued for one more try."""
    state = _state
    with state.lock:
        if (state.window or state.jobs) and not state.is_replaying:
            if state.is_launching:
                raise RuntimeError("a finalizer cannot read a tensor while anygpu launches the work that precedes it")
            if state.ran_out_of_memory:
                _try_again(state)
            _end_window(state, waits=True)
            state.era = Era(state.era.flushes + 1, state.era.updates)


def _end_window(state: _State, *, waits: bool) -> None:
    if state.is_launching:
        return
    while state.window:
        _regroup(state, state.window)
    if state.owner and state.owner[1] != _thread():
        with state.owner[0].faults.lending(state.record):
            _launch_jobs(state, waits=waits)
    else:
        _launch_jobs(state, waits=waits)


def _regroup(state: _State, window: list[Entry]) -> None:
    length = len(window)
    jobs = window if length == 1 else window[0][0].regrouped(window, state.era, state.head)
    # A signal handler may have used the device meanwhile.
    if window is state.window and len(window) == length:
        _queue_jobs(state, jobs)


def _launch_jobs(state: _State, *, waits: bool) -> None:
    while state.jobs:
        if state.jobs[0][0].is_ready:
            _launch_first(state)
        elif waits or len(state.jobs) >= _MOST_WAITING_JOBS:
            _prepare_first(state)
        else:
            return
    state.promised_bytes, state.record = 0, None


def _prepare_first(state: _State) -> None:
    """A signal handler may flush meanwhile, or raise. Only an error that comes again is the job's own."""
    job = state.jobs[0]
    try:
        job[0].prepare()
    except Exception:
        if state.jobs and state.jobs[0] is job and state.failed_once is job[0]:
            _lose_first(state)
        state.failed_once = job[0]
        raise


def _try_again(state: _State) -> None:
    """Follows an OutOfMemoryError. The program has heard of that, so what fails again is given up without another."""
    _drop_unneeded(state)
    while state.jobs:
        _prepare_first(state)
        try:
            _end_window(state, waits=False)
        except OutOfDeviceMemory:
            if state.ran_out_of_memory:
                _lose_first(state)
            state.ran_out_of_memory = False


@interrupts.shielded
def _queue_jobs(state: _State, jobs: Sequence[Job]) -> None:
    state.jobs += jobs
    state.window, state.products, state.unpacked, state.head = [], set(), set(), 0


@interrupts.shielded
def _launch_first(state: _State) -> None:
    if not (state.jobs and state.jobs[0][0].is_ready):
        # A signal handler has come first.
        return
    work, values = state.jobs[0]
    launched, state.is_launching = work.device.launch_count, True
    try:
        work.launch(values, state.progress)
        state.jobs.popleft()
    except BaseException as error:
        was_offered = work.device.launch_count != (state.progress.launch_count if state.progress.frame else launched)
        if was_offered and not isinstance(error, Exception) and not state.progress.frame:
            # The device keeps the launches that it has taken when another thread interrupts this one.
            state.jobs.popleft()
        elif was_offered or (isinstance(error, Exception) and not isinstance(error, OutOfDeviceMemory)):
            _lose_first(state)
        else:
            state.ran_out_of_memory = isinstance(error, OutOfDeviceMemory)
        raise
    finally:
        state.is_launching = False


def _places(values: list[Any], positions: Sequence[int]) -> set[Any]:
    return {values[at] for at in positions} - {None}


def _lose_first(state: _State) -> None:
    """The first job's results will never be. Nor will those of any job that reads them."""
    state.progress.abandon()
    lost: set[Any] = set()
    first, jobs, state.jobs = state.jobs[0], state.jobs, deque()
    for job in jobs:
        work, values = job
        if job is first or lost & _places(values, work.places):
            lost |= _places(values, work.results)
        else:
            state.jobs.append(job)
    for place in lost:
        place.lose()


def _drop_unneeded(state: _State) -> None:
    """A program that has caught an OutOfMemoryError drops its tensors, and their work must not fail again."""
    needed: set[Any] = set()
    kept: deque[Job] = deque()
    for job in reversed(state.jobs):
        work, values = job
        if any(place.is_held or place in needed for place in _places(values, [*work.updated, *work.results])):
            needed |= _places(values, work.places)
            kept.appendleft(job)
        elif job is state.jobs[0]:
            state.progress.abandon()
    state.jobs, state.ran_out_of_memory = kept, False


@contextmanager
def replaying() -> Iterator[None]:
    """For a job that is served by other operators: these run at once, ahead of the rest of the queue."""
    with _state.lock:
        outer, _state.is_replaying = _state.is_replaying, True
        try:
            yield
        finally:
            _state.is_replaying = outer


@contextmanager
def at_once() -> Iterator[None]:
    """Each operator in the block is launched at its call."""
    with _state.lock:
        flush()
        outer, _state.defers = _state.defers, False
    try:
        yield
    finally:
        _state.defers = outer


def _flush_faults() -> None:
    """Only a fault could still show of what is queued at exit."""
    queued: list[Job] = [*_state.window, *_state.jobs]
    if any(work.reports_faults for work, _ in queued):
        flush()


def _stop_deferring() -> None:
    """In a forked child every operator fails, and must do so at its call."""
    global _state
    was_used, _state = _state.owner is not None, _State()
    _state.defers &= not was_used


hide_from_dynamo(flush)
exiting.before_faults_are_checked(_flush_faults)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_deferring)
