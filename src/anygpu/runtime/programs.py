"""Compiled programs, cached in memory by what their call bakes in, and on disk by their source."""

from __future__ import annotations

import hashlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from anygpu.lang.ir import Safeguard
from anygpu.lang.kernel import KernelCall, Traced
from anygpu.runtime import cache, compilers, footprint, progress
from anygpu.runtime.description import Description
from anygpu.runtime.driver_api import Driver, Effort, Kernel
from anygpu.runtime.errors import BuildError, Unsuitable
from anygpu.runtime.signals import keeping_signal_handlers

_BATCH_KERNELS = 16
#: Less source than this compiles in little more than a program's fixed time.
_WORTH_A_WORKER = 24_000
#: Of binaries and sources, for each device. A program that makes way lives on in its Plans, and on disk.
_LIMIT_BYTES = 64 << 20
#: What is tried, in turn, for a kernel that the compiler fails on.
_SAFER = Safeguard.NO_VECTORS, Safeguard.NO_VECTORS | Safeguard.NO_OPTIMISATION

_log = logging.getLogger("anygpu")


class _Wanted(NamedTuple):
    call: KernelCall
    traced: Traced
    source: str
    effort: Effort


@dataclass
class _Built:
    digest: str
    program: Any
    binary_bytes: int
    source_bytes: int = 0
    #: Those of its kernels that are in use.
    keys: list[Hashable] = field(default_factory=list)


class Programs:
    def __init__(self, driver: Driver, description: Description, *, in_children: bool = False) -> None:
        self.driver = driver
        self._description = description
        #: The limits that kernels are held to.
        self.capabilities = description.capabilities
        self._compilers = compilers.shared(description.capabilities) if in_children else None
        #: Each with the digest of its program.
        self._kernels: dict[Hashable, tuple[Kernel, str]] = {}
        #: The least recently used first.
        self._programs: OrderedDict[str, _Built] = OrderedDict()
        #: Kernels that will be needed, and are compiled along with the next that is.
        self._wished: dict[Hashable, _Wanted] = {}
        #: Why the compiler failed on these kernels, however safe their code.
        self._hopeless: dict[Hashable, str] = {}
        self._has_warned = self._has_grown = False
        self._lock = threading.RLock()
        #: How many kernels the driver compiled from source, and how many came from the disk.
        self.compiled = self.loaded = 0

    def kernels(self, calls: Sequence[KernelCall]) -> list[Kernel]:
        """Raises Unsuitable for a kernel that the driver cannot build or run."""
        keys = [call.key for call in calls]
        with self._lock:
            if not self.are_at_hand(calls):
                refusals = self.compile_wished()
                for key in filter(refusals.__contains__, keys):
                    raise refusals[key]
            found = [self._kernels[key] for key in keys]
            for _, digest in found:
                self._programs.move_to_end(digest)
            if self._has_grown:
                self._shrink()
            return [kernel for kernel, _ in found]

    def are_at_hand(self, calls: Sequence[KernelCall]) -> bool:
        """Whether all are in memory or on disk. The others are wished for."""
        with self._lock:
            missing = {key: call for call in calls if (key := call.key) not in self._kernels}
            if new := [self._wanted(call) for key, call in missing.items() if key not in self._wished]:
                with keeping_signal_handlers():
                    self._wished |= {wanted.call.key: wanted for wanted in new if not self._load(wanted)}
            return self._wished.keys().isdisjoint(missing)

    @property
    def byte_count(self) -> int:
        return sum(built.binary_bytes + built.source_bytes for built in self._programs.values())

    def _shrink(self) -> None:
        excess, self._has_grown = self.byte_count - _LIMIT_BYTES, False
        while excess > 0:
            _, oldest = self._programs.popitem(last=False)
            for key in oldest.keys:
                self._kernels.pop(key, None)
            excess -= oldest.binary_bytes + oldest.source_bytes

    def _wanted(self, call: KernelCall) -> _Wanted:
        if self._hopeless and call.key in self._hopeless:
            raise Unsuitable(self._hopeless[call.key], call.group_size // 2)
        traced = call.traced(self.capabilities, self.driver.dialect)
        return _Wanted(call, traced, traced.printed(""), self._effort(call))

    def _effort(self, call: KernelCall) -> Effort:
        if Safeguard.NO_OPTIMISATION in call.safeguards:
            return Effort.NONE
        imitates_gpu = self._description.kind == "CPU" and self.capabilities.parallel_groups
        return Effort.HASTY if imitates_gpu and call.group_size > 1 else Effort.FULL

    def _batches(self, unbuilt: list[_Wanted], workers: int) -> Iterator[list[_Wanted]]:
        """Each program costs a fixed time, for the headers. Batches are of like length, and fill whole rounds."""
        for effort in Effort:
            alike = sorted((each for each in unbuilt if each.effort is effort), key=lambda each: -len(each.source))
            busy = min(workers, 1 + sum(len(each.source) for each in alike) // _WORTH_A_WORKER)
            count = min(len(alike), -(-len(alike) // (_BATCH_KERNELS * busy)) * busy)
            yield from (alike[first::count] for first in range(count))

    def compile_wished(self) -> dict[Hashable, Unsuitable]:
        """Gives the refusal of each kernel that has one."""
        refusals, workers = {}, self._compilers.count if self._compilers else 1
        with self._lock, keeping_signal_handlers(), progress.Line(len(self._wished)) as line:
            batches, pool = [*self._batches([*self._wished.values()], workers)], ThreadPoolExecutor(workers)
            try:
                # A pool takes no work once the main thread has ended.
                is_parallel = len(batches) > 1 and threading.main_thread().is_alive()
                outcomes = (pool.map if is_parallel else map)(self._compile, batches)
                for batch, outcome in zip(batches, outcomes, strict=True):
                    for number, wanted in enumerate(batch):
                        try:
                            if isinstance(outcome, BuildError):
                                built = self._compile_safely(wanted, outcome if len(batch) == 1 else None)
                                self._keep_new(wanted, built, "_0")
                            else:
                                self._keep_new(wanted, outcome, f"_{number}")
                        except Unsuitable as refusal:
                            refusals[wanted.call.key] = refusal
                        self._wished.pop(wanted.call.key, None)
                    line.done += len(batch)
            finally:
                pool.shutdown(cancel_futures=True)
        return refusals

    def _cache_key(self, source: str, effort: Effort) -> str:
        return f"{self.driver.target}{effort.value}\n{source}"

    def _refusal(self, call: KernelCall, cause: str, group_size: int) -> Unsuitable:
        return Unsuitable(f"{call.name} cannot run on {self._description.name}, whose driver {cause}", group_size)

    def _keep(self, wanted: _Wanted, built: _Built, suffix: str) -> None:
        call, built = wanted.call, self._programs.setdefault(built.digest, built)
        kernel = self.driver.kernel(built.program, call.name + suffix, wanted.source)
        if (limit := self.driver.group_limit(kernel)) is not None and limit < call.group_size:
            raise self._refusal(
                call, f"allows it {limit} work-items in a group, where it needs {call.group_size}", limit
            )
        kernel.functions = wanted.traced.functions
        footprint.note(len(wanted.source) + (0 if built.keys else built.binary_bytes))
        built.source_bytes += len(wanted.source)
        built.keys.append(call.key)
        self._kernels[call.key], self._has_grown = (kernel, built.digest), True

    def _keep_new(self, wanted: _Wanted, built: _Built, suffix: str) -> None:
        cache.write("kernels", self._cache_key(wanted.source, wanted.effort), f"{built.digest} {suffix}".encode())
        self.compiled += 1
        try:
            self._keep(wanted, built, suffix)
        except self.driver.Error as error:
            # Apple's driver finishes compiling only now.
            cause = f"refused it after compiling ({error})"
            raise self._refusal(wanted.call, cause, wanted.call.group_size // 2) from None

    def _load(self, wanted: _Wanted) -> bool:
        """Take a kernel from the disk, if it is there. A kernel's entry names the program that it was compiled in."""
        entry = cache.read("kernels", self._cache_key(wanted.source, wanted.effort))
        digest, _, suffix = (entry or b"").decode().partition(" ")
        if not digest:
            return False
        if not (built := self._programs.get(digest) or self._from_binary(digest, cache.read("programs", digest))):
            return False
        try:
            self._keep(wanted, built, suffix)
        except (self.driver.Error, BuildError):
            return False
        self.loaded += 1
        return True

    def _compile(self, batch: Sequence[_Wanted]) -> _Built | BuildError:
        source = "\n".join(wanted.traced.printed(f"_{number}") for number, wanted in enumerate(batch))
        names, effort = [f"{wanted.call.name}_{number}" for number, wanted in enumerate(batch)], batch[0].effort
        digest = hashlib.sha256(self._cache_key(source, effort).encode()).hexdigest()
        with cache.claimed(digest):
            if built := self._from_binary(digest, cache.read("programs", digest)):
                return built
            try:
                binary = self._compilers.binary(source, names, effort) if self._compilers else None
                if not (binary and (built := self._from_binary(digest, binary))):
                    program, binary = self.driver.compile(source, effort)
                    built = _Built(digest, program, len(binary))
            except BuildError as error:
                return error
            cache.write("programs", digest, binary)
            return built

    def _from_binary(self, digest: str, binary: bytes | None) -> _Built | None:
        """Nothing if the driver refuses it, as one does that has changed without saying so."""
        with suppress(self.driver.Error, BuildError):
            if binary:
                return _Built(digest, self.driver.load(binary), len(binary))
        return None

    def _compile_safely(self, wanted: _Wanted, failure: BuildError | None) -> _Built:
        """Compiles the kernel alone, in ever safer code. `failure` is that of the first attempt, if that was made."""
        call = wanted.call
        attempts = dict.fromkeys([call.safeguards, *(call.safeguards | each for each in _SAFER)])
        for safeguards in [*attempts][bool(failure) :]:
            outcome = self._compile([self._wanted(replace(call, safeguards=safeguards))])
            if isinstance(outcome, _Built):
                if failure and not self._has_warned:
                    self._has_warned = True
                    _log.warning("anygpu uses safer and slower code for %s, since %.300s", call.name, failure)
                return outcome
            failure = failure or outcome
        self._hopeless[call.key] = str(failure)
        raise Unsuitable(str(failure), call.group_size // 2)
