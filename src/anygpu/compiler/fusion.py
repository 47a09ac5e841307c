"""Joins loops into kernels.

A kernel gives each row to one team of work-items, which makes passes over it: reductions, stores along columns, and
stores of the row's own results. A loop joins a kernel when it needs nothing from any other row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from anygpu.compiler.expressions import Storage
from anygpu.compiler.index import Affine, Var, volume
from anygpu.compiler.steps import Handwritten, Loop, Product, Step

_MOST_STORAGES = 20
_MOST_EXPRESSIONS = 600
#: A loop may bring this many times the columns that a kernel's rows already have; more would starve it of rows.
_COLUMN_GROWTH = 4


class Member(NamedTuple):
    """A loop in a kernel, with the kernel's names for its variables."""

    loop: Loop
    names: dict[Var, Var]
    columns: tuple[Var, ...]

    def loads(self) -> list[tuple[Storage, Affine]]:
        return [(load.storage, load.form.renamed(self.names)) for load in self.loop.loads]

    def store(self) -> tuple[Storage, Affine]:
        return self.loop.store.storage, self.loop.store.address.renamed(self.names)


@dataclass(eq=False)
class Fused:
    """Loops that run as one kernel. The members of a pass share one loop over their columns."""

    first: Loop
    passes: list[list[Member]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.passes.append([Member(self.first, {}, self.first.columns)])

    @property
    def members(self) -> list[Member]:
        return [member for members in self.passes for member in members]

    def try_to_add(self, loop: Loop) -> bool:
        member = self._align(loop) if self._is_compatible(loop) else None
        if member is None or not self._is_safe(member):
            return False
        last = self.passes[-1]
        needs_a_total = any(other.loop.reduces and other.loop.store.storage in loop.reads for other in last)
        if last[0].columns == member.columns and not needs_a_total:
            last.append(member)
        elif member.columns and any(other.columns and other.loop.overwrites for other in self.members):
            # A later pass computes its inputs again, and they are gone.
            return False
        else:
            self.passes.append([member])
        return True

    def _is_compatible(self, loop: Loop) -> bool:
        first, loops = self.first, [loop, *(member.loop for member in self.members)]
        storages = {storage for each in loops for storage in (*each.reads, each.store.storage)}
        return (
            not any(each.in_order or each.store.mask or each.store.address.computed_terms for each in (first, loop))
            and loop.splits == first.splits
            and (not loop.reduces or (first.reduces and loop.along_columns == first.along_columns))
            and len(storages) <= _MOST_STORAGES
            and sum(len(each.expressions) for each in loops) <= _MOST_EXPRESSIONS
        )

    def _align(self, loop: Loop) -> Member | None:
        """Guess which variables are this kernel's rows, from memory that both touch. `_is_safe` checks the guess."""
        accesses = [member.store() for member in self.members] + [a for m in self.members for a in m.loads()]
        for storage, address in accesses:
            for load in loop.loads:
                if load.storage is not storage:
                    continue
                names: dict[Var, Var] = {}
                for row in self.first.rows:
                    wanted = row.extent, address.coefficient(row)
                    matches = (
                        v for v in loop.rows if v not in names and (v.extent, load.form.coefficient(v)) == wanted
                    )
                    if wanted[1] and (match := next(matches, None)):
                        names[match] = row
                others = tuple(variable for variable in loop.rows if variable not in names)
                if len(names) == len(self.first.rows) and not (loop.reduces and others):
                    return self._with_columns(loop, names, loop.columns or others)
        return None

    def _with_columns(self, loop: Loop, names: dict[Var, Var], columns: tuple[Var, ...]) -> Member | None:
        if volume(columns) > (_COLUMN_GROWTH * volume(self.first.columns) if self.first.columns else 1):
            return None
        extents = [variable.extent for variable in columns]
        shared = next((m.columns for m in self.members if [v.extent for v in m.columns] == extents), columns)
        return Member(loop, names | dict(zip(columns, shared, strict=True)), shared)

    def _is_safe(self, member: Member) -> bool:
        """Wherever one member writes what another touches, both must mean the very same element."""
        written, address = member.store()
        for other in self.members:
            other_written, other_address = other.store()
            # Loops that only initialise a storage, as those of a concatenation do, write disjoint parts of it.
            stores = [other.store()] if member.loop.overwrites or other.loop.overwrites else []
            if any(storage is written and at != address for storage, at in (*other.loads(), *stores)):
                return False
            if any(storage is other_written and at != other_address for storage, at in member.loads()):
                return False
        return True


Kernel = Fused | Product | Handwritten


def steps_of(kernel: Kernel) -> Sequence[Step | Handwritten]:
    return [member.loop for member in kernel.members] if isinstance(kernel, Fused) else [kernel]


def without_dead_steps(steps: Sequence[Step | Handwritten], needed: Iterable[Storage]) -> list[Step | Handwritten]:
    live, kept = set(needed), []
    for step in reversed(steps):
        if live.intersection(step.writes):
            live |= step.reads
            kept.append(step)
    return kept[::-1]


class Hazards:
    """For each storage, the latest places in some order where it was read and written."""

    def __init__(self) -> None:
        self.read: defaultdict[Storage, int] = defaultdict(lambda: -1)
        self.written: defaultdict[Storage, int] = defaultdict(lambda: -1)

    def latest_conflict(self, step: Step | Handwritten) -> int:
        targets = step.writes if step.overwrites else ()
        clobbered = (max(self.read[target], self.written[target]) for target in targets)
        return max((*(self.written[storage] for storage in step.reads), *clobbered), default=-1)

    def record(self, step: Step | Handwritten, place: int) -> None:
        for storage in step.reads:
            self.read[storage] = max(self.read[storage], place)
        for storage in step.writes:
            self.written[storage] = max(self.written[storage], place)


def fuse(steps: Sequence[Step | Handwritten]) -> list[Kernel]:
    kernels: list[Kernel] = []
    hazards = Hazards()
    for step in steps:
        earliest = hazards.latest_conflict(step)
        # The kernel that it must follow, and later ones that read the same memory.
        places = sorted({earliest, *(hazards.read[storage] for storage in step.reads)})
        for place in (place for place in places if place >= max(earliest, 0)):
            kernel = kernels[place]
            if isinstance(kernel, Fused) and isinstance(step, Loop) and kernel.try_to_add(step):
                break
        else:
            place = len(kernels)
            assert isinstance(step, Loop | Product | Handwritten)
            kernels.append(Fused(step) if isinstance(step, Loop) else step)
        hazards.record(step, place)
    return kernels


def in_waves(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    """Successive lists of kernels that do not depend on each other."""
    waves: defaultdict[int, list[Kernel]] = defaultdict(list)
    hazards = Hazards()
    for kernel in kernels:
        wave = 1 + max(hazards.latest_conflict(step) for step in steps_of(kernel))
        waves[wave].append(kernel)
        for step in steps_of(kernel):
            hazards.record(step, wave)
    return [waves[wave] for wave in sorted(waves)]
