"""A driver that runs out of memory late, refuses a command or loses its device; and Ctrl-C inside a launch."""

import pyopencl as cl
import pytest
import torch
from support import NATIVE
from workloads import add, computes, download, upload

from anygpu.runtime.device import Device
from anygpu.runtime.errors import DeviceLostError, OutOfDeviceMemory
from anygpu.runtime.opencl import queue

LAUNCH, CODES = "clEnqueueNDRangeKernel", cl.status_code


def driver_error(routine, code):
    return cl.RuntimeError(cl._cl._ErrorRecord(msg="", code=code, routine=routine))


def failing(routine, code):
    def fail(*_, **__):
        raise driver_error(routine, code)

    return fail


@pytest.fixture
def own(device):
    """A device that a test may ruin."""
    return Device(device.description)


@pytest.fixture
def on_launch(monkeypatch):
    """Each of the next launches is accepted (None), refused (a code), or accepted and then interrupted."""
    script, real = [], queue._enqueue

    def enqueue(*arguments):
        outcome = script.pop(0) if script else None
        if isinstance(outcome, int):
            raise driver_error(LAUNCH, outcome)
        event = real(*arguments)
        if outcome:
            raise outcome
        return event

    monkeypatch.setattr(queue, "_enqueue", enqueue)
    return script


@pytest.mark.parametrize("code", [CODES.MEM_OBJECT_ALLOCATION_FAILURE, CODES.OUT_OF_RESOURCES])
def test_a_shortage_at_launch_frees_the_cache_and_tries_again(own, on_launch, code):
    block = upload(own, [1, 2])
    own.allocator.release(own.allocator.allocate(64 << 20))
    on_launch.append(code)
    add(own, block, 2, 10)
    assert download(own, block, 2) == [11, 12]
    assert own.allocator.reserved < 64 << 20


def test_a_lasting_shortage_fails_only_its_own_launch(own, on_launch):
    block = upload(own, [1, 2])
    on_launch += [CODES.MEM_OBJECT_ALLOCATION_FAILURE] * 2
    with pytest.raises(OutOfDeviceMemory, match=r"MEM_OBJECT_ALLOCATION_FAILURE.* in use and 2\.00 MiB reserved of"):
        add(own, block, 2, 10)
    add(own, block, 2, 100)
    assert download(own, block, 2) == [101, 102]


@pytest.mark.parametrize("count", [3, 20], ids=["few", "gated"])
@pytest.mark.parametrize(
    ("outcomes", "error"),
    [([CODES.MEM_OBJECT_ALLOCATION_FAILURE] * 2, torch.OutOfMemoryError), ([KeyboardInterrupt], KeyboardInterrupt)],
    ids=["shortage", "Ctrl-C"],
)
def test_launches_that_waited_for_company_run_exactly_once(device, on_launch, count, outcomes, error):
    if device.capabilities.parallel_groups:
        pytest.skip("launches wait only on CPUs")
    total = torch.zeros(3).to(NATIVE)
    for _ in range(count):
        total.add_(1)
    on_launch += [None, *outcomes]
    with pytest.raises(error):
        torch.anygpu.synchronize()
    assert total.tolist() == [count] * 3


def test_pytorch_sees_its_own_error_and_carries_on(on_launch):
    x = torch.ones(1 << 20).to(NATIVE)
    allocated = torch.anygpu.memory_allocated()
    on_launch += [CODES.MEM_OBJECT_ALLOCATION_FAILURE] * 2
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        (x + x).cpu()
    assert torch.anygpu.memory_allocated() <= allocated
    assert (x + x).cpu().eq(2).all()


def test_a_copy_that_finds_no_room_is_out_of_memory_too(own, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_copy", failing("clEnqueueWriteBuffer", CODES.OUT_OF_HOST_MEMORY))
        with pytest.raises(torch.OutOfMemoryError):
            upload(own, [1])
    assert computes(own)


def test_a_refused_launch_is_explained_and_not_repeated(own, on_launch):
    on_launch.append(CODES.INVALID_WORK_GROUP_SIZE)
    with pytest.raises(RuntimeError, match=r"refused a command .*INVALID_WORK_GROUP_SIZE"):
        computes(own)
    assert computes(own)


def assert_stays_lost(device):
    for use in (computes, Device.synchronize, Device.marker):
        with pytest.raises(DeviceLostError, match="start the process again"):
            use(device)


@pytest.mark.parametrize("use", [computes, lambda device: device.allocator.allocate(64 << 20)])
def test_a_reset_is_not_mistaken_for_a_shortage(own, monkeypatch, use):
    """After a reset, NVIDIA's driver answers every call with OUT_OF_RESOURCES."""
    with monkeypatch.context() as patch:
        for name in ("enqueue_copy", "enqueue_marker", "Buffer"):
            patch.setattr(cl, name, failing(name, CODES.OUT_OF_RESOURCES))
        with pytest.raises(DeviceLostError, match=r"lost the device .*OUT_OF_RESOURCES"):
            use(own)
    assert_stays_lost(own)


@pytest.mark.parametrize("later_launches", [0, 40])
def test_an_aborted_command_is_noticed_although_finish_succeeds(own, later_launches):
    aborted, block = cl.UserEvent(own._queue.context), upload(own, [0])
    aborted.set_status(CODES.OUT_OF_RESOURCES)
    for _ in range(1 + later_launches):
        own._record(aborted)
    with pytest.raises(DeviceLostError):
        download(own, block, 1)
    assert_stays_lost(own)
