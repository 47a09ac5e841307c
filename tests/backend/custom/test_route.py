"""What serves PyTorch's operators on the way to the queue serves users' kernels and sparse products too."""

from dataclasses import replace

import pytest
import torch
from support import MINIMAL, NATIVE

import anygpu
from anygpu import lang
from anygpu.backend.device import devices, snapshots
from anygpu.runtime import watchdog

SOURCE = """
__global__ void doubled(const float *x, float *y) { y[blockIdx.x] += 2 * x[blockIdx.x]; }

__global__ void in_turn(volatile int *turn, float *y) {
    while (*turn != blockIdx.x) {}
    y[blockIdx.x] = blockIdx.x;
    *turn = blockIdx.x + 1;
}

__global__ void positive(const float *x) { assert(x[0] > 0); }

__global__ void roundabout(const float *read, float *chosen, float *other, int *counted, int which) {
    const float *from = read + threadIdx.x;
    float *choices[2] = {chosen, other};
    from++;
    __syncthreads();
    choices[which][from - read] = *from;
    atomicAdd(counted, 1);
}
"""


@anygpu.kernel
def traced(x, y):
    y[lang.group_id()] = y[lang.group_id()] + 2 * x[lang.group_id()]


@pytest.fixture(params=["traced", "CUDA"])
def doubled(request):
    """Adds twice its first tensor to its second, with one workgroup for each element."""
    kernel = traced if request.param == "traced" else anygpu.cuda_kernel(SOURCE, "doubled")
    return lambda x, y: kernel[len(y), 1](x, y)


@pytest.fixture
def watched(monkeypatch):
    """Puts MINIMAL under a watchdog with little patience. Plans are kept by shape, so each test needs its own.

    Gives a list that grows with each flush of the queue.
    """
    device = devices.opened(MINIMAL)
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, has_watchdog=True))
    monkeypatch.setattr(watchdog, "budget", lambda _: 20_000)
    monkeypatch.setattr(device, "_budget", 20_000)
    flushes, flush = [], type(device._queue).flush
    monkeypatch.setattr(type(device._queue), "flush", lambda queue: flushes.append(flush(queue)))
    return flushes


def test_a_long_kernel_goes_in_parts_and_is_profiled(doubled, watched):
    x, y = torch.arange(1001.0).to(MINIMAL), torch.ones(1001).to(MINIMAL)
    with torch.anygpu.profile(MINIMAL) as profile:
        watched.clear()
        doubled(x, y)
        assert watched
    assert y.tolist() == [1 + 2 * i for i in range(1001)]
    assert len(profile.kernels) > 1
    assert {run.label for run in profile.kernels} in ({"traced_kernel"}, {"doubled_kernel"})
    assert sum(run.bytes for run in profile.kernels) == pytest.approx(3 * x.nbytes, abs=len(profile.kernels))


def test_a_kernel_whose_groups_wait_for_each_other_stays_whole(watched):
    turn, y = torch.zeros(1, dtype=torch.int32).to(MINIMAL), torch.zeros(100_003).to(MINIMAL)
    kernel, device = anygpu.cuda_kernel(SOURCE, "in_turn"), devices.opened(MINIMAL)
    # Only the binding is looked at: a CPU driver need not start the groups in order.
    with pytest.MonkeyPatch.context() as patch:
        queued = []
        patch.setattr(type(device), "launch", lambda _, launches, *rest: queued.extend(launches))
        kernel[1000, 1](turn, y)
    assert [launch.cost > 20_000 for launch in queued] == [True]


@pytest.mark.slow
def test_sparse_products_go_in_parts_and_are_profiled(watched):
    mask, left, right = (torch.rand(131, 53) < 0.9).float().to_sparse_csr(), torch.randn(131, 20), torch.randn(53, 20)
    ours = [each.to(MINIMAL) for each in (mask, left, right)]
    with pytest.MonkeyPatch.context() as patch:
        # Analysing the pattern in parts would compile many programs.
        patch.setattr(watchdog, "budget", lambda _: 1 << 40)
        ours[0] @ ours[2][:, 0], torch.sparse.sampled_addmm(ours[0], ours[1][:, :1], ours[2][:, :1].T, beta=0)
    with torch.anygpu.profile(MINIMAL) as profile:
        actual = ours[0] @ ours[2], torch.sparse.sampled_addmm(ours[0], ours[1], ours[2].T, beta=0)
    labels = [run.label for run in profile.kernels]
    assert labels.count("sparse product") > 1 and labels.count("sampled product") > 1
    torch.testing.assert_close(actual[0].cpu(), mask.to_dense() @ right)
    torch.testing.assert_close(actual[1].cpu().to_dense(), mask.to_dense() * (left @ right.T))


def test_launches_of_one_group_are_brief(doubled, monkeypatch):
    if devices.opened(NATIVE).capabilities.parallel_groups:
        pytest.skip("launches wait only on CPUs")
    x, matrix = torch.ones(2).to(NATIVE), torch.eye(2).to_sparse_csr().to(NATIVE)
    matrix @ x
    briefs, device = [], type(devices.opened(NATIVE))
    monkeypatch.setattr(device, "launch", lambda self, launches, frame, reports_faults, brief: briefs.append(brief))
    doubled(x, x[1:]), doubled(x, x), matrix @ x
    assert briefs == [True, False, True]


def test_a_kernel_that_stores_nothing_still_reports_its_fault():
    anygpu.cuda_kernel(SOURCE, "positive")[1, 1](torch.zeros(1).to(NATIVE))
    with pytest.raises(RuntimeError, match="assert"):
        torch.anygpu.synchronize(NATIVE)


def test_autograd_refuses_a_saved_tensor_only_if_a_kernel_wrote_it(doubled):
    w, read, written = (torch.ones(3).to(NATIVE) for _ in range(3))
    sound, spoilt = w.requires_grad_() * read, w * written
    doubled(read, written)
    assert torch.autograd.grad(sound, w, torch.ones(3).to(NATIVE))[0].tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoilt.backward(read)


def test_a_kernel_may_write_inference_tensors(doubled):
    with torch.inference_mode():
        y = torch.ones(3).to(NATIVE)
        doubled(y, y)
    doubled(y, y)
    assert y.tolist() == [9, 9, 9]


@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
def test_writes_are_found_through_variables_arrays_and_atomics(device):
    tensors = [torch.ones(3, dtype=dtype).to(device) for dtype in [torch.float32] * 3 + [torch.int32]]
    before = [each._version for each in tensors]
    anygpu.cuda_kernel(SOURCE, "roundabout")[1, 2](*tensors, 0)
    assert [each._version - old for each, old in zip(tensors, before, strict=True)] == [0, 1, 1, 1]


def test_only_a_written_tensor_is_parted_from_its_snapshot(doubled):
    x, y = torch.ones(1 << 10).to(NATIVE), torch.ones(1 << 10).to(NATIVE)
    kept = [snapshots.take(each)(each) for each in (x, y)]
    before = torch.anygpu.memory_allocated(NATIVE)
    doubled(x, y)
    assert torch.anygpu.memory_allocated(NATIVE) - before == y.nbytes
    assert [each[0].item() for each in (*kept, y)] == [1, 1, 3]


def test_an_update_from_its_own_snapshot_reads_the_old_values():
    numbers = torch.arange(1 << 12, dtype=torch.float32)
    x = numbers.to(NATIVE)
    x[1024:].add_(snapshots.take(x)(x)[:-1024])
    assert torch.equal(x[1024:].cpu(), numbers[1024:] + numbers[:-1024])
