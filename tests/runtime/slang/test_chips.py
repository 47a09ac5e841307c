"""What real chips differ in, on imitated properties; and what is added to SPIR-V for them."""

import copy

import numpy as np
import pytest

from anygpu.lang import ir
from anygpu.lang.arguments import Buffer
from anygpu.lang.capabilities import Capabilities, Identity
from anygpu.lang.control import barrier, thread_id
from anygpu.lang.dialects.slang import Slang
from anygpu.lang.dtypes import int32
from anygpu.lang.kernel import KernelCall
from anygpu.lang.memory import array
from anygpu.runtime.device import Device
from anygpu.runtime.slang import arithmetic, properties, spirv
from anygpu.runtime.slang import vulkan as api

GIB = 1 << 30
OWN, VISIBLE, CACHED, PROTECTED, AMD_COHERENT = 1, 2 | 4, 8, 0x20, 0xC0
#: Each has its kind, its heaps in GiB, and its memory types with their heaps.
GEFORCE = 2, [8, 24, 0.25], [(0, 1), (OWN, 0), (VISIBLE, 1), (VISIBLE | CACHED, 1), (OWN | VISIBLE, 2)]
RYZEN = 1, [0.5, 8], [(OWN | PROTECTED, 0), (OWN, 0), (VISIBLE, 1), (OWN | AMD_COHERENT, 0), (VISIBLE | CACHED, 1)]


@pytest.fixture
def chip(description):
    chip = copy.copy(description.handle)
    for name in ("properties", "memory", "since_1_1", "since_1_2"):
        setattr(chip, name, type(real := getattr(chip, name)).from_buffer_copy(real))
    return chip


@pytest.mark.parametrize(("memory", "types", "gibibytes"), [(GEFORCE, [1], 8), (RYZEN, [1, 2, 4], 8.5)])
def test_only_an_integrated_chip_puts_tensors_in_the_hosts_heap(chip, memory, types, gibibytes):
    chip.properties.deviceType, heaps, kinds = memory
    chip.memory.memoryTypeCount = len(kinds)
    for heap, size in zip(chip.memory.memoryHeaps, heaps, strict=False):
        heap.size = int(size * GIB)
    for kind, (flags, heap) in zip(chip.memory.memoryTypes, kinds, strict=False):
        kind.propertyFlags, kind.heapIndex = flags, heap
    assert (chip.own_memory_types(), chip.memory_bytes) == (types, gibibytes * GIB)


def test_a_full_or_small_heap_gives_way_to_the_next(vulkan, monkeypatch):
    asked, context = [], vulkan.programs.driver._context

    def allocating(_device, wanted, *_):
        asked.append(wanted._obj.memoryTypeIndex)
        if len(asked) < 3:
            raise api.Error("vkAllocateMemory", api.ERROR_OUT_OF_DEVICE_MEMORY)

    monkeypatch.setattr(api.loader(), "vkAllocateMemory", allocating)
    monkeypatch.setattr(context.chip, "heap_bytes", lambda kind: 1024 - (kind == 3))
    context.allocate(1024, [4, 3, 2, 1, 0])
    with pytest.raises(api.Error, match="out of device memory"):
        context.allocate(1025, [4, 3, 2, 1, 0])
    assert asked == [4, 2, 1]


@pytest.mark.parametrize(
    ("vendor_id", "device_id", "kind", "units"),
    [(0x8086, 0x56A0, "discrete GPU", 32), (0x8086, 0x9A49, "integrated GPU", 8), (0x1ED5, 0x56A0, "discrete GPU", 16)],
)
def test_intels_cards_are_known_by_their_ids(chip, vendor_id, device_id, kind, units):
    chip.properties.vendorID, chip.properties.deviceID, chip.extensions = vendor_id, device_id, set()
    assert properties._compute_units(chip, kind) == units


def test_another_devices_pinned_memory_is_ordinary_memory(vulkan, description, monkeypatch):
    """lavapipe would take the other's handle. A GPU's driver would not."""
    own, foreign = (each._queue.create_pinned(64) for each in (vulkan, Device(description)))
    block, used, copy = vulkan.allocator.allocate(64), [], vulkan._queue.copy
    monkeypatch.setattr(vulkan._queue, "copy", lambda *ends: (used.extend(ends), copy(*ends))[1])
    foreign[:] = range(64)
    vulkan._queue.write(block.buffer, block.offset, foreign, wait=True)
    foreign[:] = 0
    for into in own, foreign:
        vulkan.read(block, 0, into)
        assert into.tolist() == [*range(64)]
    vulkan.allocator.release(block)
    assert (own.base in used, foreign.base in used) == (True, False)


def test_a_wait_outlasts_the_drivers_timeouts(vulkan, monkeypatch):
    timeouts, wait = [api.TIMEOUT] * 2, api.loader().vkWaitSemaphores
    monkeypatch.setattr(api.loader(), "vkWaitSemaphores", lambda *given: timeouts.pop() if timeouts else wait(*given))
    (marker := vulkan._queue.marker()).wait()
    assert not timeouts
    assert vulkan.has_reached(marker)


@pytest.mark.parametrize(("independence", "widths"), [(1, [16, 32]), (0, [32]), (2, [])], ids=["all", "32", "none"])
def test_a_mode_is_set_for_all_widths_that_share_it_or_for_none(chip, independence, widths):
    offered, chip.features = chip.since_1_2, chip.features | {"shaderFloat16", "shaderFloat64"}
    offered.shaderDenormPreserveFloat16, offered.shaderDenormPreserveFloat32 = 1, 1
    offered.shaderDenormPreserveFloat64, offered.denormBehaviorIndependence = 0, independence
    assert [bits for mode, bits in chip.float_modes() if mode == spirv.KEEPS_SUBNORMALS] == widths


def test_a_chip_that_may_lose_nan_is_refused(chip):
    chip.since_1_2.shaderSignedZeroInfNanPreserveFloat32 = 0
    assert chip.missing_features == ["shaderSignedZeroInfNanPreserveFloat32"]


def test_the_known_answers_notice_a_split_fma_and_a_truncation(chip, monkeypatch):
    class Sloppy(Slang):
        def _expression(self, let, texts):
            if let.operation == "float_to_half":
                texts = [f"asfloat(asuint({texts[0]}) & ~8191u)"]
            return "{} * {} + {}".format(*texts) if let.detail == "fma" else super()._expression(let, texts)

    monkeypatch.setattr(arithmetic, "Slang", Sloppy)
    assert arithmetic._ask(chip) == (False, False)


def test_a_chip_that_cannot_be_asked_gets_the_plain_operations(chip):
    chip.features = set()
    assert arithmetic.known_answers(chip, Identity("unknown")) == (False, False)


def test_a_clock_may_wrap_around(vulkan, monkeypatch):
    driver, event = vulkan.programs.driver, vulkan.marker()
    monkeypatch.setattr(driver._context, "clock_bits", 36)
    event.wait()
    event.ticks[:] = 2**36 - 5, 5
    assert driver.times(event, event) == (
        0,
        pytest.approx(1e-8 * driver._context.chip.properties.limits.timestampPeriod),
    )


def passing_on(words, meeting):
    cells, own = array("local", int32, 4, "cells"), thread_id()
    words[own] = cells[own] = words[own] + 1
    barrier(orders_global=meeting == "global")
    if meeting == "fence":
        ir.current_trace().emit(ir.Fence())
    words[own + 4] = words[own ^ 1] + cells[own ^ 2]


@pytest.mark.parametrize("meeting", ["local", "global", "fence"])
def test_accesses_opt_in_to_barriers_that_order_global_memory(slang, run, meeting):
    source = KernelCall(passing_on, (Buffer(0, int32), meeting), 1, 4).source(Capabilities(), Slang)
    module = spirv.Module(*slang.compile_kernels(source, "spirv").values())
    module.order_accesses()
    flags = [each[4 if each[0] == 61 else 3 :][:1] for each in module.instructions if each[0] in (61, 62)]
    assert sum(each[0] & 0x20 > 0 for each in flags if each) == (0 if meeting == "local" else 6)
    run(passing_on, words := np.arange(8, dtype=np.int32), meeting, group_size=4)
    assert meeting == "local" or words.tolist() == [1, 2, 3, 4, 5, 5, 5, 5]
