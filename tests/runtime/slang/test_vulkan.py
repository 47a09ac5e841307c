"""The driver: batches and barriers, transfers, stored programs, time stamps, errors and discovery."""

import numpy as np
import pytest
from support import run_python

from anygpu.families.matmul import known_answer
from anygpu.families.matmul.kernel import Shape
from anygpu.families.matmul.schedules.broadcast import Broadcast
from anygpu.lang.arguments import Buffer, Parameter
from anygpu.lang.control import Variable, group_id, loop
from anygpu.lang.dialects.slang import ROW_GROUPS
from anygpu.lang.dtypes import float16, float32, int32, int64
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.device import Device
from anygpu.runtime.driver_api import Effort
from anygpu.runtime.errors import BuildError, DeviceLostError, OutOfDeviceMemory, Unsupported
from anygpu.runtime.slang import vulkan as api
from anygpu.runtime.slang.recording import PIECE_BYTES


def adding_one(source, target):
    target[group_id()] = source[group_id()] + 1


def step(device, source, target):
    device.run(KernelCall(adding_one, (Buffer(source, int32), Buffer(target, int32)), 4, 1))


def zeros(device, count):
    blocks = [device.allocator.allocate(16) for _ in range(count)]
    for block in blocks:
        device.write(block, 0, np.zeros(4, np.int32))
    device.synchronize()
    return blocks


@pytest.mark.parametrize(
    ("second", "barriers"),
    [((2, 3), 0), ((0, 2), 0), ((1, 2), 1), ((2, 0), 1), ((2, 1), 1)],
    ids=["apart", "both read", "read after write", "write after read", "write after write"],
)
def test_only_dependent_launches_have_a_barrier_between_them(vulkan, second, barriers):
    blocks = zeros(vulkan, 4)
    for source, target in ((0, 1), second):
        step(vulkan, blocks[source], blocks[target])
    first, last = vulkan._batch
    assert first is last
    assert last.barrier_count == barriers


def test_memory_that_is_cut_anew_waits_for_its_old_users(description):
    device = Device(description)
    (source,), large = zeros(device, 1), device.allocator.allocate(1 << 20)
    step(device, source, large)
    device.allocator.release(large)
    _, inside = (device.allocator.allocate(1 << 18) for _ in range(2))
    step(device, source, inside)
    assert large.offset < inside.offset < large.offset + large.size
    assert device._batch[-1].barrier_count == 1


def test_a_chain_of_launches_crosses_batches(vulkan):
    blocks, found = zeros(vulkan, 2), np.empty(4, np.int32)
    for turn in range(100):
        step(vulkan, blocks[turn % 2], blocks[1 - turn % 2])
    vulkan.read(blocks[0], 0, found)
    assert found.tolist() == [100] * 4


@pytest.mark.parametrize("count", [ROW_GROUPS, 2 * ROW_GROUPS + 5])
def test_a_launch_may_have_more_groups_than_a_row(run, count):
    source, target = np.arange(count + 1, dtype=np.int32), np.zeros(count + 1, np.int32)
    run(adding_one, source, target, groups=count)
    np.testing.assert_array_equal(target, [*range(1, count + 1), 0])


def test_a_stage_carries_bytes_both_ways(vulkan):
    data = np.random.default_rng(0).integers(0, 256, 300_001).astype(np.uint8)
    block, stage = vulkan.allocator.allocate(len(data)), vulkan.stages.take(len(data))
    stage.send(data, block, 0)
    stage.fetch(block, 0, len(data))
    stage.wait()
    np.testing.assert_array_equal(stage.host[: len(data)], data)


def test_a_transfer_crosses_pieces_which_are_reused(vulkan):
    data = np.random.default_rng(0).integers(0, 256, 4 * PIECE_BYTES + 3, np.uint8)
    block, found = vulkan.allocator.allocate(len(data) + 1), np.empty_like(data)
    vulkan.write(block, 1, data)
    vulkan.read(block, 1, found)
    assert (found == data).all()
    assert len(vulkan.programs.driver._timeline.spare_pieces) <= 2


def test_an_upload_through_a_stage_waits_for_nothing(vulkan, monkeypatch):
    block, stage = vulkan.allocator.allocate(1 << 20), vulkan.stages.take(1 << 20)
    with monkeypatch.context() as patch:
        failing(patch, "vkWaitSemaphores", api.ERROR_DEVICE_LOST)
        stage.send(np.full(1 << 20, 7, np.uint8), block, 0)
    vulkan.read(block, 0, found := np.empty(1 << 20, np.uint8))
    assert (found == 7).all()


def test_each_launch_of_a_batch_keeps_its_own_long_arguments(vulkan):
    def adding_all(total, *terms):
        total[0] = sum(terms, total[0].to(int64)).to(int32)

    (block,), found = zeros(vulkan, 1), np.empty(1, np.int32)
    for turn in range(70):
        vulkan.run(KernelCall(adding_all, (Buffer(block, int32), *(Parameter(turn, int64) for _ in range(40))), 1, 1))
    vulkan.read(block, 0, found)
    assert found[0] == 40 * sum(range(70))


def test_a_load_that_no_work_item_reaches_may_have_any_address(run):
    def straying(words, count, far):
        total = Variable(words.load(far, valid=count > 1))
        for turn in loop(0, count):
            total.set(total.get() + words[far * turn.to(int64)])
        words[1] = total.get()

    run(straying, words := np.int32([7, 0]), Parameter(1), Parameter(1 << 44, int64))
    assert words.tolist() == [7, 7]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "shape", "transposed"),
    [
        (float32, Shape(2, 37, 45, 23), (False, True)),
        (float16, Shape(1, 8, 24, 1030), (False, True)),
        # In whole vectors, along the depth and across it.
        (float32, Shape(1, 36, 44, 20), (False, False)),
        (float32, Shape(1, 36, 44, 23), (True, True)),
    ],
)
def test_products_with_shared_rows_are_right(vulkan, dtype, shape, transposed):
    known_answer.prove_schedule(vulkan, dtype, Broadcast(), shape, transposed)


def test_a_second_device_loads_programs_from_the_disk(vulkan, description):
    step(vulkan, *zeros(vulkan, 2))
    second = Device(description)
    step(second, *zeros(second, 2))
    assert (second.programs.compiled, second.programs.loaded) == (0, 1)


def test_profiling_times_each_launch(vulkan):
    blocks, runs = zeros(vulkan, 2), []
    with vulkan.profiling(runs):
        step(vulkan, *blocks)
        step(vulkan, *blocks)
    first, second = runs
    assert first.start == 0 < first.seconds <= second.start
    assert "numthreads" in first.source


def test_bad_source_and_damaged_binaries_are_build_errors(vulkan):
    with pytest.raises(BuildError, match="nonsense"):
        vulkan.programs.driver.compile("void f() { nonsense(); }", Effort.FULL)
    with pytest.raises(BuildError, match="damaged"):
        vulkan.programs.driver.load(b"no archive")


def failing(monkeypatch, function, code):
    def fail(*_):
        raise api.Error(function, code)

    monkeypatch.setattr(api.loader(), function, fail)


def test_refused_memory_is_a_shortage(vulkan, monkeypatch):
    failing(monkeypatch, "vkAllocateMemory", api.ERROR_OUT_OF_DEVICE_MEMORY)
    with pytest.raises(OutOfDeviceMemory):
        vulkan.allocator.allocate(64 << 20)


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkWaitSemaphores"])
def test_a_lost_device_says_so_from_then_on(description, monkeypatch, function):
    device = Device(description)
    blocks = zeros(device, 2)
    step(device, *blocks)
    failing(monkeypatch, function, api.ERROR_DEVICE_LOST)
    for _ in range(2):
        with pytest.raises(DeviceLostError, match="device lost"):
            device.synchronize()


def test_a_missing_feature_is_named(description, monkeypatch):
    monkeypatch.setattr(description.handle, "features", description.handle.features - {"shaderInt64"})
    with pytest.raises(Unsupported, match=r"needs Vulkan 1\.2 with shaderInt64"):
        Device(description)


def test_a_damaged_manifest_is_named(description, tmp_path):
    (manifest := tmp_path / "damaged.json").write_text("{")
    script = "from anygpu.runtime import discovery; discovery.open_device(0)"
    ended = run_python(script, ANYGPU_DEVICES="vulkan", VK_DRIVER_FILES=str(manifest), ANYGPU_REGISTER="0")
    assert "no usable Vulkan device" in ended.stderr
    assert "is no manifest" in ended.stderr


@pytest.mark.slow
def test_training_follows_the_cpu(description):
    script = """
        import torch, anygpu
        from anygpu.runtime import discovery
        from torch import nn

        def losses(device):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(53, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 5)).to(device)
            x, y = torch.randn(37, 53).to(device), torch.randint(5, (37,)).to(device)
            optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
            for _ in range(6):
                optimizer.zero_grad()
                (loss := nn.functional.cross_entropy(model(x), y)).backward()
                optimizer.step()
                yield loss.item()

        torch.testing.assert_close(*(torch.tensor([*losses(device)]) for device in ("anygpu", "cpu")))
        device = discovery.open_device(0)
        print(device.description.platform, sorted(device.capabilities.turned_off))
    """
    ended = run_python(script, ANYGPU_DEVICES="vulkan", ANYGPU_STRICT="1")
    assert ended.stdout == f"{description.platform} []\n", ended.stderr
    assert "anygpu" not in ended.stderr
