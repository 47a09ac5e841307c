"""Barriers, judged by the bytes that commands touch. No validation layer sees accesses through addresses."""

import itertools
import random

import numpy as np
import pytest

from anygpu.lang.arguments import FAULT, Buffer
from anygpu.lang.dtypes import int32, int64
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.device import Device
from anygpu.runtime.launch import BoundCalls
from anygpu.runtime.profiling import Work
from anygpu.runtime.slang.batches import Batch


def moving(source, target):
    target[0] = source[0]


def reporting(source, target, fault):
    target[0], fault[1] = source[0], 5


def bound(device, pairs, handles):
    calls = [KernelCall(moving, (Buffer(source, int32), Buffer(target, int32)), 1, 1) for source, target in pairs]
    return BoundCalls(device, [(call, Work("moving")) for call in calls], handles)


@pytest.fixture
def stretches(monkeypatch):
    """How many commands lie between each barrier and the next."""
    counts = [0]

    def spy(name, note):
        real = getattr(Batch, name)
        monkeypatch.setattr(Batch, name, lambda *arguments: (note(), real(*arguments))[1])

    spy("_barrier", lambda: counts.append(0))
    for command in ("dispatches", "copy"):
        spy(command, lambda: counts.append(counts.pop() + 1))
    return counts


class RandomProgram:
    """Each launch is taken to touch all that it may: from its offsets to the ends of its blocks or extents."""

    def __init__(self, device, seed):
        self.device, self.random, self.blocks, self.commands = device, random.Random(seed), [], []

    def allocate(self):
        self.blocks.append(self.device.allocator.allocate(self.random.randrange(65, 100) << 10))

    def release(self):
        self.device.allocator.release(self.blocks.pop(self.random.randrange(len(self.blocks))))

    def _run(self, spans, pairs, extents=()):
        calls = bound(self.device, pairs, list(range(len(spans))))
        if extents:
            self.device.note_shared_block(calls.launches, {calls.places[at]: each for at, each in enumerate(extents)})
        frame = calls.constants + [part for buffer, start, _ in spans for part in (buffer, start)]
        self.device.launch(calls.launches, frame, brief=self.random.random() < 0.3)
        self.commands += [(spans[source], spans[target]) for source, target in pairs]

    def _spans(self, count):
        blocks = self.random.choices(self.blocks, k=count)
        return [
            (each.buffer, each.offset + self.random.randrange(64) * 1024, each.offset + each.size) for each in blocks
        ]

    def launch(self):
        self._run(self._spans(2), [(0, 1)])

    def copy(self):
        source, target = self.random.sample(self.blocks, 2)
        self.device.copy(source, target, 4096)
        self.commands.append(tuple((each.buffer, each.offset, each.offset + 4096) for each in (source, target)))

    def stage(self):
        block = self.device.allocator.allocate(self.random.choice([70, 80]) << 10)
        extents = [range(start, start + 2048) for start in self.random.choices(range(0, 8192, 1024), k=4)]
        spans = [(block.buffer, block.offset + each.start, block.offset + each.stop) for each in extents]
        self._run(spans + self._spans(3), [self.random.sample(range(7), 2) for _ in range(5)], extents)
        self.device.allocator.release(block)

    def step(self):
        kinds = self.allocate, self.release, self.launch, self.copy, self.stage
        self.random.choices(kinds, [1, 1, 8, 1, 3] if len(self.blocks) > 5 else [1, 0, 0, 0, 0])[0]()


def overlap(one, other):
    return one[0] is other[0] and one[1] < other[2] and other[1] < one[2]


def test_no_dependent_commands_lack_a_barrier(description, stretches):
    device = Device(description)
    device.synchronize()
    stretches[:], program = [0], RandomProgram(device, 0)
    for _ in range(1500):
        program.step()
    device.synchronize()
    assert sum(stretches) == len(program.commands)
    assert sum(count > 2 for count in stretches) > 50
    commands = iter(program.commands)
    for count in stretches:
        for (read, written), (later_read, later_written) in itertools.combinations(
            itertools.islice(commands, count), 2
        ):
            assert not (overlap(written, later_read) or overlap(written, later_written) or overlap(read, later_written))


def test_a_launch_that_waited_while_its_block_was_cut_precedes_the_parts_users(description, stretches):
    device = Device(description)
    source, other, whole = (device.allocator.allocate(size) for size in (4, 4, 1 << 20))
    calls = bound(device, [(0, 1)], [0, 1])
    device.synchronize()
    stretches[:] = [0]
    device.launch(
        calls.launches, [*calls.constants, source.buffer, source.offset, whole.buffer, whole.offset], brief=True
    )
    device.allocator.release(whole)
    _, part = (device.allocator.allocate(1 << 18) for _ in range(2))
    calls.run([other.buffer, other.offset, part.buffer, part.offset])
    assert stretches[:2] == [1, 1]


def test_temporaries_in_one_block_wait_only_where_they_overlap(vulkan, stretches):
    block, calls = vulkan.allocator.allocate(1024), bound(vulkan, ["ab", "cd", "ae"], "abcde")
    extents = [range(256 * at, 256 * at + 256) for at in (0, 1, 2, 3, 3)]
    vulkan.note_shared_block(calls.launches, dict(zip(map(calls.places.get, "abcde"), extents, strict=True)))
    vulkan.synchronize()
    stretches[:] = [0]
    calls.run([part for each in extents for part in (block.buffer, block.offset + each.start)])
    assert stretches == [2, 1]


def test_reports_of_faults_wait_for_nothing_but_their_reading_waits(vulkan, stretches):
    source, *targets = (vulkan.allocator.allocate(4) for _ in range(3))
    call = KernelCall(reporting, (Buffer(0, int32), Buffer(1, int32), Buffer(FAULT, int64)), 1, 1)
    calls, record = BoundCalls(vulkan, [(call, Work("reporting"))], [0, 1]), vulkan.fault_record().block
    vulkan.synchronize()
    stretches[:] = [0]
    for target in targets:
        calls.run([source.buffer, source.offset, target.buffer, target.offset])
    vulkan._queue.read(record.buffer, record.offset, report := np.empty(3, np.int64), wait=True)
    assert (stretches, report[1]) == ([2, 1, 0], 5)
