"""Deferred eager mode: work is fused, and a program sees no difference."""

import gc
import threading

import pytest
import torch
from programs.deferral import fusing_at_once, undeferred
from small_training import train
from support import MINIMAL, NATIVE, run_python
from torch import nn
from torch.nn import functional

from anygpu.backend.deferring import queue
from anygpu.backend.tensor_plan import TensorPlan
from anygpu.runtime import discovery
from anygpu.runtime.errors import Unsuitable

MEGA = 1 << 20


def launches(function, device=NATIVE):
    before = torch.anygpu.kernel_stats(device)["launched"]
    function()
    return torch.anygpu.kernel_stats(device)["launched"] - before


def chain(x):
    return ((x * 3 + 1).relu() - x).tanh()


def test_a_window_is_fused_once_it_recurs():
    x = torch.randn(7, 53).to(NATIVE)
    counts = [launches(lambda: chain(x).cpu()) for _ in range(4)]
    assert (counts[0], counts[-1]) == (5, 1)


def test_equal_layers_of_a_first_step_are_not_fused():
    x, weight = torch.randn(5, 24).to(NATIVE), torch.randn(24, 24).to(NATIVE)

    def layers(x=x):
        for _ in range(6):
            x = (x @ weight).tanh()

    assert launches(layers) == 12


def test_a_result_that_nobody_holds_gets_no_memory():
    x = torch.randn(MEGA).to(NATIVE)
    torch.anygpu.reset_peak_memory_stats()
    before = torch.anygpu.memory_allocated()
    with fusing_at_once():
        y = chain(x)
    assert torch.anygpu.max_memory_allocated() - before == torch.anygpu.memory_allocated() - before == y.nbytes


def test_work_whose_result_is_dropped_still_runs_since_it_may_be_timed():
    a, b = torch.randn(2, 24, 24).to(NATIVE)
    with fusing_at_once():
        assert launches(lambda: [(a @ b) is None, (a + b) is None]) == 2


def test_the_turns_of_a_timing_loop_are_not_merged():
    x, y = torch.randn(2, 999).to(NATIVE)
    with fusing_at_once():
        assert launches(lambda: [y.copy_(x) is None for _ in range(5)]) == 5
        assert launches(lambda: [chain(x) is None for _ in range(5)]) == 5


@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fusing_changes_no_bit(device, dtype):
    x, y = (torch.randn(2, 37, 300) * 9).to(device, dtype)

    def results():
        torch.manual_seed(0)
        z = functional.dropout(x * y + x, 0.1)
        return [each.cpu() for each in ((z * 0.3).sum(1), (z.T + 1).mean(0), (x.float() * 1.1).to(dtype).sum())]

    with fusing_at_once():
        fused = results()
    with undeferred():
        assert all(map(torch.equal, fused, results()))


@pytest.mark.slow
@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
def test_training_gives_the_same_bits_fused_or_not(device):
    with fusing_at_once():
        fused = train(device, dropout=0.2)
    with undeferred():
        assert all(map(torch.equal, fused, train(device, dropout=0.2)))


def test_an_update_of_a_product_becomes_its_epilogue():
    layer, x = nn.Sequential(nn.Linear(24, 40), nn.ReLU(inplace=True)), torch.randn(16, 24)
    expected, given, found = layer(x), x.to(NATIVE), []
    layer.to(NATIVE)
    with fusing_at_once(), torch.no_grad():
        assert launches(lambda: found.append(layer(given))) == 1
    torch.testing.assert_close(found[0].cpu(), expected)


def test_an_update_of_the_whole_keeps_an_earlier_update_of_a_part():
    def updated(x):
        y = x * 3
        y[0] = 5
        return y.neg_(), (x @ x).fill_diagonal_(9).relu_()

    x = torch.randn(9, 9)
    with fusing_at_once():
        torch.testing.assert_close(updated(x.to(NATIVE)), updated(x), check_device=False)


def test_results_that_replace_their_operands_in_turn_raise_the_peak_by_one():
    tensors = [torch.ones(MEGA).to(NATIVE) for _ in range(6)]
    torch.anygpu.reset_peak_memory_stats()
    with fusing_at_once():
        for number in range(6):
            tensors[number] = tensors[number] + 1
    assert torch.anygpu.max_memory_allocated() - torch.anygpu.memory_allocated() == tensors[0].nbytes


def test_a_signal_handler_may_read_while_kernels_are_compiled(monkeypatch):
    x, prepare, found = torch.ones(3, 19).to(NATIVE), TensorPlan.prepare, []

    def interrupted(plan):
        monkeypatch.undo()
        found.append(y.cpu())
        prepare(plan)

    with monkeypatch.context() as patch:
        patch.setattr("anygpu.families.first_use.is_at_hand", lambda *_: False)
        y = x + x
    monkeypatch.setattr(TensorPlan, "prepare", interrupted)
    assert y.cpu().eq(2).all() and found[0].eq(2).all()


def test_arguments_are_taken_at_the_call():
    x, number = torch.ones(5).to(NATIVE), torch.tensor(2.0)
    with fusing_at_once():
        y = x * number + 1
        number.fill_(7)
        x.add_(10)
        del x
    assert y.tolist() == [3] * 5


def test_a_bad_shape_is_refused_at_the_call_and_earlier_work_stands():
    x = torch.ones(5).to(NATIVE) + 1
    with pytest.raises(RuntimeError, match="must match"):
        x + x[:3]
    assert x.tolist() == [2] * 5


def test_a_bad_index_is_reported_even_where_fusion_needs_only_the_good_ones():
    x, rows = torch.ones(4, 3).to(NATIVE), torch.tensor([0, 9]).to(NATIVE)
    with fusing_at_once(), pytest.raises(IndexError):
        (functional.embedding(rows, x)[0] + 1).cpu()


def test_a_fault_goes_to_the_thread_that_called_and_not_to_the_one_that_launched():
    x, rows, found = torch.ones(4, 3).to(NATIVE), torch.tensor([9]).to(NATIVE), []
    functional.embedding(rows, x)
    thread = threading.Thread(target=lambda: found.append((x + 1).sum().item()))
    thread.start()
    thread.join()
    assert found == [24]
    with pytest.raises(IndexError):
        torch.anygpu.synchronize()


def test_the_call_that_exhausts_the_budget_gets_the_error(monkeypatch):
    x, kept = torch.ones(MEGA).to(NATIVE), []
    gc.collect()
    torch.anygpu.empty_cache()
    allocator = discovery.open_device(0).allocator
    monkeypatch.setattr(allocator, "budget", allocator.reserved + 40 * MEGA)
    with pytest.raises(torch.OutOfMemoryError):
        while True:
            kept.append(x + len(kept))
    count = len(kept)
    del kept[:-1]
    assert kept[0][0].item() == count > 6


@pytest.mark.parametrize("is_needed", [True, False])
def test_work_that_the_driver_has_no_room_for_waits_while_it_is_needed(monkeypatch, is_needed):
    x, allocator = torch.ones(MEGA).to(NATIVE), discovery.open_device(0).allocator
    total, allocate, granted = torch.zeros(()).to(NATIVE), allocator.allocate, []

    def refuse_the_second(size):
        if size >= MEGA and granted:
            raise allocator.shortage("the driver refused")
        granted.extend([size] * (size >= MEGA))
        return allocate(size)

    with monkeypatch.context() as patch, fusing_at_once():
        total += 1
        first = x.cumsum(0)
        second = first.flip(0).cumsum(0)
        patch.setattr(allocator, "allocate", refuse_the_second)
        with pytest.raises(torch.OutOfMemoryError):
            queue.flush()
        if is_needed:
            patch.undo()
        else:
            del first, second
    assert total.item() == 1
    assert not is_needed or second[:2].tolist() == [MEGA, 2 * MEGA - 1]


def test_work_that_finds_no_room_twice_is_given_up(monkeypatch):
    x, total, allocator = torch.ones(MEGA).to(NATIVE), torch.zeros(()).to(NATIVE), discovery.open_device(0).allocator
    allocate = allocator.allocate
    monkeypatch.setattr(allocator, "allocate", lambda size: allocate(size if size < MEGA else 1 << 60))
    with pytest.raises(torch.OutOfMemoryError):
        total += (large := x.cumsum(0)).sum()
        queue.flush()
    with pytest.raises(RuntimeError, match="has no values"):
        large[:4096].fill_(7)
        queue.flush()
    assert total.item() == 0
    with pytest.raises(RuntimeError, match="has no values"):
        large.cpu()


def test_a_result_whose_launch_failed_is_refused_and_other_work_goes_on(monkeypatch):
    x = torch.ones(3, 11).to(NATIVE)
    lost = x * 2
    also_lost, other = lost + 1, x - 5
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="no launch"):
        patch.setattr(discovery.open_device(0), "launch", lambda *_: (_ for _ in ()).throw(RuntimeError("no launch")))
        queue.flush()
    assert other.cpu().eq(-4).all()
    with pytest.raises(RuntimeError, match="has no values"):
        also_lost.cpu()


def test_an_operator_whose_kernel_fails_after_the_call_is_served_another_way(monkeypatch):
    def refuse(plan):
        raise Unsuitable("the driver refused")

    x = torch.randn(3, 17)
    given = x.to(NATIVE)
    monkeypatch.setenv("ANYGPU_STRICT", "0")
    with monkeypatch.context() as patch:
        patch.setattr("anygpu.families.first_use.is_at_hand", lambda *_: False)
        y = torch.lerp(given, given.flip(0), 0.25)
        given.addcmul_(y, y, value=0.5)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="the driver refused"):
        patch.setattr(TensorPlan, "prepare", refuse)
        found = given.cpu()
    torch.testing.assert_close(found, x + 0.5 * torch.lerp(x, x.flip(0), 0.25) ** 2)


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_can_compile(tmp_path):
    script = """
        import threading, torch, anygpu
        x = torch.ones(5).to("anygpu")
        threading.Thread(target=lambda: [threading.main_thread().join(), print((x + 1).sum().item())]).start()
    """
    assert run_python(script, ANYGPU_CACHE_DIR=str(tmp_path)).stdout == "10.0\n"


def test_one_setting_launches_each_operator_at_once():
    script = """
        import torch, anygpu
        from anygpu.runtime import discovery
        x = torch.ones(5).to("anygpu")
        y = x + 1
        print(discovery.open_device(0).launch_count)
    """
    assert [run_python(script, ANYGPU_DEFER=setting).stdout.strip() for setting in "01"] == ["1", "0"]
