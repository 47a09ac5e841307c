"""The queue's policy on a driver that is only a few lines of Python. The import contracts keep OpenCL out of it."""

from types import SimpleNamespace

import numpy as np
import pytest
from workloads import _add, add, computes, download, upload

from anygpu.lang.arguments import Buffer, Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dialects.opencl import OpenCL
from anygpu.lang.dtypes import int32
from anygpu.lang.ir import KernelError
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.description import Description
from anygpu.runtime.device import Device
from anygpu.runtime.errors import DeviceLostError, OutOfDeviceMemory
from anygpu.runtime.launch import Launch
from anygpu.runtime.profiling import Work

DONE = SimpleNamespace(wait=lambda: None)


class Refused(Exception):
    pass


class FakeDriver:
    """Its own queue too. Each command runs at once, and every kernel is `_add`."""

    Error, dialect, target = Refused, OpenCL, "fake"

    runs_beside_others = True

    def __init__(self, _description):
        self.refusals, self.gated, self.limit = [], [], None

    def create_queue(self):
        return self

    def note_block(self, *_):
        pass

    def compile(self, source, _effort):
        return source, source.encode()

    def load(self, binary):
        return binary.decode()

    def kernel(self, program, name, source):
        assert name in program
        return SimpleNamespace(source=source, bind=lambda call, places, _: (call, places[call.buffers[0].handle]))

    def group_limit(self, _kernel):
        return self.limit

    def launch(self, waiting, events, _after_each):
        while waiting:
            if self.refusals:
                raise Refused(self.refusals.pop(0))
            (launch,), frame = waiting.popleft()
            call, place = launch.binding
            frame[place][frame[place + 1] :].view(np.int32)[: call.groups] += call.arguments[1].bound
            events.append(DONE)

    def launch_together(self, waiting, *more):
        self.gated.append(len(waiting))
        self.launch(waiting, *more)

    def copy(self, source, source_offset, target, target_offset, size):
        target[target_offset:][:size] = source[source_offset:][:size]
        return DONE

    def write(self, buffer, offset, data, **_):
        return self.copy(data.view(np.uint8), 0, buffer, offset, data.nbytes)

    def read(self, buffer, offset, into, **_):
        return self.copy(buffer, offset, into.view(np.uint8), 0, into.nbytes)

    def create_buffer(self, size):
        return np.zeros(size, np.uint8)

    def marker(self):
        return DONE

    def status(self, _event):
        return 0

    def is_shortage(self, error):
        return error.args == ("no room",)

    def is_fatal(self, error):
        return error.args == ("reset",)

    create_pinned, flush, finish = create_buffer, marker, marker


def opened():
    return Device(Description(FakeDriver, None, "Fake", "discrete GPU", "", "", "", False, Capabilities()))


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    return opened()


def test_a_program_is_compiled_once_and_then_loaded(fake):
    later = opened()
    assert computes(fake) and computes(fake) and computes(later)
    assert [(each.programs.compiled, each.programs.loaded) for each in (fake, later)] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_kernel_whose_own_limit_is_below_its_workgroup_is_refused(fake, is_on_disk):
    call = KernelCall(_add, (Buffer(None, int32), Parameter(3)), 1, 256)
    if is_on_disk:
        opened().programs.kernels([call])
    fake._driver.limit = 192
    with pytest.raises(KernelError, match=r"add_kernel cannot run on Fake, whose driver allows it 192 .* needs 256"):
        fake.programs.kernels([call])
    assert computes(fake)


def test_a_kernel_that_is_refused_only_at_its_creation_is_named(fake, monkeypatch):
    def refuse(*_):
        raise Refused("invalid kernel")

    with monkeypatch.context() as patch, pytest.raises(KernelError, match=r"add_kernel .* \(invalid kernel\)"):
        patch.setattr(FakeDriver, "kernel", refuse)
        computes(fake)
    assert computes(fake)


def test_brief_launches_reach_the_driver_together(fake):
    fake._gates = True
    block, constants = upload(fake, [0]), []
    call = KernelCall(_add, (Buffer(block, int32), Parameter(3)), 1, 1)
    launch = Launch(fake.programs.kernels([call])[0], call, {block: -2}, constants, Work())
    for _ in range(20):
        fake.launch([launch], [*constants, block.buffer, block.offset], brief=True)
    assert (download(fake, block, 1), fake._driver.gated) == ([60], [20])


@pytest.mark.parametrize(
    ("refusals", "error"), [(["no room"] * 2, OutOfDeviceMemory), (["bad size"], RuntimeError)], ids=["short", "bad"]
)
def test_a_refused_launch_never_runs_and_a_passing_shortage_is_overcome(fake, refusals, error):
    block = upload(fake, [0])
    fake._driver.refusals += [*refusals, "no room"]
    with pytest.raises(error, match=refusals[0]):
        add(fake, block, 1, 10)
    add(fake, block, 1, 1)
    assert download(fake, block, 1) == [1]


def test_a_lost_device_stays_lost(fake):
    fake._driver.refusals.append("reset")
    for _ in range(2):
        with pytest.raises(DeviceLostError, match=r"Fake \(reset\)"):
            computes(fake)


def test_data_passes_through_a_stage(fake):
    source, target, stage = upload(fake, [1, 2, 3]), upload(fake, [0, 0, 0]), fake.stages.take(8)
    stage.fetch(source, 4, 8)
    stage.wait()
    stage.deliver(target, 0, 8)
    assert download(fake, target, 3) == [2, 3, 0]
