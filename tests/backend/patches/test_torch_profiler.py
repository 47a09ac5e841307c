"""`torch.profiler` shows the device's time."""

import gzip
import json

import pytest
import torch
from support import run_python
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function, schedule

BOTH = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]


def launches():
    return torch.anygpu.kernel_stats()["launched"]


def kernels(profiled):
    return [event for event in profiled.events() if event.device_type == DeviceType.PrivateUse1]


@pytest.fixture
def x():
    values = torch.arange(8.0).to("anygpu")
    (values + values).neg().cpu()
    return values


@pytest.mark.parametrize("activities", [BOTH, BOTH[1:]])
def test_each_kernel_counts_for_the_operator_that_launched_it(x, activities):
    queued_before = x.neg()
    with profile(activities=activities, record_shapes=True) as profiled:
        with record_function("sums"):
            y = x + queued_before + x
        y = y.neg()
    assert y.tolist() == (-torch.arange(8.0)).tolist()
    first, second, third = (kernel.device_time_total for kernel in kernels(profiled))
    assert min(first, second, third) > 0
    rows = {row.key: row for row in profiled.key_averages()}
    assert rows["aten::add"].device_time_total == pytest.approx(first + second, abs=1e-3)
    assert rows["sums"].device_time_total == pytest.approx(first + second, abs=1e-3)
    assert rows["aten::neg"].self_device_time_total == pytest.approx(third, abs=1e-3)
    table = profiled.key_averages(group_by_input_shape=True).table(sort_by="device_time_total")
    assert "Self ANYGPU time total" in table and "LaunchKernel" not in table


@pytest.mark.parametrize(("name", "opener"), [("trace.json", open), ("trace.json.gz", gzip.open)])
def test_the_chrome_trace_has_each_kernel_after_its_launch(x, tmp_path, name, opener):
    with profile(activities=BOTH) as profiled:
        (x + x).neg()
    profiled.export_chrome_trace(str(tmp_path / name))
    with opener(tmp_path / name) as file:
        events = json.load(file)["traceEvents"]
    ran = [event for event in events if event.get("cat") == "kernel"]
    assert [event["name"] for event in ran] == ["add", "neg"]
    for kernel in ran:
        operator = next(event for event in events if event.get("name") == f"aten::{kernel['name']}")
        assert kernel["dur"] > 0 and kernel["ts"] > operator["ts"]
    assert sum(event.get("name") == "anygpuLaunchKernel" for event in events) == 2


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_schedule_records_only_its_active_steps(x):
    counts = []
    steps = schedule(wait=1, warmup=1, active=2)
    with profile(activities=BOTH, schedule=steps, on_trace_ready=lambda each: counts.append(len(kernels(each)))) as run:
        for _ in range(8):
            x.neg()
            run.step()
    assert counts == [2, 2]


def test_operators_are_deferred_again_after_a_profile_that_a_fault_ends(x):
    device, index = torch.anygpu.devices.opened(None), torch.tensor([8]).to("anygpu")
    with pytest.raises(IndexError), profile(activities=BOTH):
        x[index]
    assert not torch.autograd._profiler_enabled()
    before = launches()
    x.neg()
    assert device.launch_count == before and launches() == before + 1


def test_a_refused_start_leaves_no_profiler_running(x):
    with torch.anygpu.profile(), pytest.raises(RuntimeError, match="profiled already"), profile(activities=BOTH):
        pass
    with profile(activities=BOTH) as profiled:
        x.neg()
    assert len(kernels(profiled)) == 1


@pytest.mark.slow
def test_the_default_profile_opens_no_device_and_times_one_that_is_opened_in_it():
    source = """
        import torch, anygpu
        with torch.profiler.profile() as profiled:
            print(torch.anygpu.is_initialized())
            torch.arange(8.0).to("anygpu").neg()
        print(sum(row.device_time_total for row in profiled.key_averages() if row.key == "aten::neg") > 0)
    """
    process = run_python(source, CUDA_VISIBLE_DEVICES="")
    assert process.stdout.split() == ["False", "True"], process.stderr
