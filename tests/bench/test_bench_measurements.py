"""Each measurement, against something known. Nothing here depends on the machine's speed."""

import random
import time
from types import SimpleNamespace

import pytest
import torch
import zeus.monitor.energy
from benching import PLANTED
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from zeus.device.cpu.common import EmptyCPUs

from anygpu.bench import Job, footing, memory, models, roofline, timing, workloads
from anygpu.bench.devices import Device
from anygpu.bench.energy import Sensor
from anygpu.bench.figures import Entry, within_noise
from anygpu.bench.job import Training
from anygpu.bench.process import Process
from anygpu.bench.results import Attempt, DeviceFacts, Phases, Pipeline, Rounds, Throughput, TimeToAccuracy
from anygpu.bench.worker import Worker
from anygpu.runtime import discovery

SMALL = PLANTED / "small.py"


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append(function)
        return function(*args, **kwargs or {})


def test_a_round_holds_a_bare_loop_and_two_waits():
    job = models.mlp(4, 8)
    training = Training(job, torch.device("cpu"))
    training.step()
    with Recording() as bare:
        for _ in range(3):
            training.optimizer.zero_grad()
            job.loss(*job.batch).backward()
            training.optimizer.step()
    with Recording() as harness:
        timing.seconds_each(training.step, lambda: harness.calls.append("wait"), 3)
    assert harness.calls == ["wait", *bare.calls, "wait"]


def test_shared_weights_stay_shared_on_a_device_that_unties_them():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    Training(Job(model, (), model), torch.device("meta"))
    assert model[1].weight is model[0].weight


@pytest.mark.parametrize("rounds", [3, 5, 9])
def test_two_runs_agree_within_their_spread_and_a_real_difference_does_not(rounds):
    generator = random.Random(0)

    def run(seconds):
        return Rounds(seconds=[seconds * generator.gauss(1, 0.01) for _ in range(rounds)], steps_per_round=1)

    assert sum(within_noise(run(1), run(1)) for _ in range(300)) >= 295
    assert sum(within_noise(run(1), run(1.2)) for _ in range(300)) <= 3


def test_a_whole_run_of_a_model_file(bench):
    result, output = bench(SMALL, "--target", 0.9, "--price-per-hour", 2, "--label", "mine")
    (outcome,) = result.workloads
    assert (result.complete, result.label, outcome.status, outcome.batch) == (True, "mine", "finished", 16)
    assert outcome.work.parameters == 8 * 32 + 32 + 32 * 2 + 2
    assert outcome.largest_batch.method == "estimated"
    learned = outcome.time_to_accuracy
    assert [(each.seed, each.reached) for each in learned.attempts] == [(1, True), (2, True), (3, True)]
    assert all(0.9 <= each.accuracy <= 1 for each in learned.attempts)
    assert learned.seconds == sorted(each.seconds for each in learned.attempts)[1]
    assert "Cost to accuracy" in output


@pytest.mark.parametrize(
    ("timings", "kept", "is_flagged"),
    [([0.038], 0.038, False), ([0.064, 0.039], 0.039, False), ([0.064, 0.065, 0.066], 0.066, True)],
)
def test_figures_that_disagree_are_measured_again(bench, monkeypatch, timings, kept, is_flagged):
    answers = (
        Throughput(seconds=[each] * 3, steps_per_round=1, first_step_seconds=100 * each, warm_up_seconds=0)
        for each in timings
    )
    split = Pipeline(phases=Phases(input=0.5, transfer=0, forward=0.01, backward=0.02, optimizer=0.008))
    monkeypatch.setattr(Worker, "throughput", lambda worker: next(answers))
    monkeypatch.setattr(Worker, "pipeline", lambda worker: split)
    result, output = bench(SMALL)
    timed = result.workloads[0].throughput
    assert (timed.median, timed.replaced_seconds, timed.first_step_seconds) == (kept, timings[:-1], 100 * timings[0])
    assert ("A's figures disagree" in output, "memory not kept" in output) == (is_flagged, False)


def test_only_the_cpu_gets_settings_for_its_memory_and_the_user_s_own_stay(monkeypatch):
    monkeypatch.setattr(footing.sys, "platform", "linux")
    monkeypatch.setenv("MALLOC_MMAP_MAX_", "7")
    given = {name: Process(name, object, 1).footing for name in ("cpu:0", "cpu+compile", "anygpu", "cuda")}
    assert [each.get("MALLOC_MMAP_MAX_") for each in given.values()] == ["7", "7", None, None]


def test_each_seed_starts_afresh_and_a_missed_target_has_no_time(bench, tmp_path):
    model = tmp_path / "frozen_weights.py"
    model.write_text(SMALL.read_text().replace("parameters, 0.3", "parameters, 0.0").replace("(256,", "(16,"))
    result, output = bench(model, "--target", 0.99, "--price-per-hour", 2)
    learned = result.workloads[0].time_to_accuracy
    assert learned.seconds is None
    assert len({each.accuracy for each in learned.attempts}) > 1
    assert "missed 99% (0 of 3 seeds" in output
    assert "Cost to accuracy" not in output


@pytest.mark.parametrize(
    ("times", "seconds"),
    [([1, 2, 3, 4, 90], 3), ([1, 2, None, 4, 6], 4), ([1, 2, None, None, 6], None), ([2, 4], 3), ([2, None], None)],
)
def test_the_fastest_and_the_slowest_seed_are_dropped(times, seconds):
    attempts = [Attempt(seed=0, reached=bool(each), seconds=each or 0.1, epochs=1, accuracy=0.5) for each in times]
    assert TimeToAccuracy(data="", target=0.5, attempts=attempts).seconds == seconds


@pytest.mark.parametrize(
    ("delay", "limit"),
    [("time.sleep(0.5)", "it waits, as for a disk"), ("time.work(0.5)", "the host computes")],
)
def test_a_planted_slow_loader_is_named_as_the_limit(bench, monkeypatch, tmp_path, delay, limit):
    passed = {"wall": 0.0, "busy": 0.0}
    wall, busy, sleep = time.perf_counter, time.thread_time, time.sleep

    def spend(seconds, *clocks):
        passed.update({clock: passed[clock] + 100 * seconds for clock in clocks})

    monkeypatch.setattr(time, "perf_counter", lambda: wall() + passed["wall"])
    monkeypatch.setattr(time, "thread_time", lambda: busy() + passed["busy"])
    monkeypatch.setattr(time, "sleep", lambda seconds: (sleep(0.01), spend(seconds, "wall")))
    monkeypatch.setattr(time, "work", lambda seconds: spend(seconds, "wall", "busy"), raising=False)
    monkeypatch.syspath_prepend(PLANTED)
    model = tmp_path / f"loader_{len(limit)}.py"
    model.write_text((PLANTED / "slow_loader.py").read_text().replace("time.sleep(0.5)", delay))
    result, output = bench(model)
    assert Entry("A", result, result.workloads[0]).limit == f"input pipeline ({limit})"
    assert result.workloads[0].pipeline.phases.input == pytest.approx(50, rel=0.1)
    assert limit in output


def widening(batch, width):
    """Holds one tensor of `batch` x `width` floats, and no gradient of that size."""
    model = nn.Linear(width, 1)
    return Job(model, (torch.randn(batch, 1),), lambda x: model(x.repeat(1, width)).mean(), torch.optim.SGD)


@pytest.mark.parametrize("name", ["cpu", "anygpu"])
def test_peak_memory_and_its_estimate_of_the_largest_batch(name):
    device = Device(name)
    held = torch.anygpu.memory_allocated() if name == "anygpu" else 0
    training = Training(widening(1024, 1024), device.device)
    training.step()
    memory.reset_peak(device)
    training.step()
    peak = memory.peak_bytes(device, training) - held
    assert peak == pytest.approx(4 << 20, rel=0.1)
    assert 0.9 * 2**18 < memory.estimate(training, peak, 1 << 30).samples <= 2**18


@pytest.mark.parametrize("largest", [0, 1, 31, 32, 33, 1000])
def test_the_search_finds_the_largest_batch(largest):
    found = memory.search(lambda samples: samples <= largest, 32)
    assert (found.method, 0.97 * largest <= found.samples <= largest) == ("tried", True)


def test_the_search_ends_when_everything_fits():
    assert memory.search(lambda samples: True, 32).method == "at least"


@pytest.mark.parametrize(("batch", "status"), [(8, "finished"), (256, "out of memory")])
def test_a_device_with_its_own_memory_is_tried_until_it_runs_out(bench, monkeypatch, batch, status):
    """The second case is a recipe too large for the card, whose owner most needs to know what would fit."""
    facts = Device.facts
    monkeypatch.setattr(Device, "facts", lambda device: facts(device) | {"shares_memory": False})
    torch.ones(1, device="anygpu")
    allocator = discovery.opened_devices()[0].allocator
    allocate = allocator.allocate

    def at_most_20_samples(byte_count):
        return allocate(byte_count if byte_count <= 20 << 18 else 1 << 60)

    monkeypatch.setattr(allocator, "allocate", at_most_20_samples)
    sizes = batch, 1 << 16
    monkeypatch.setitem(workloads.RECIPES, "wide", workloads.Recipe("wide", 1, "", widening, None, sizes, sizes))
    result, _ = bench("wide", device="anygpu", skip="roofline,pipeline", status=int(status != "finished"))
    (outcome,) = result.workloads
    assert (outcome.status, outcome.largest_batch.samples, outcome.largest_batch.method) == (status, 20, "tried")


def test_the_roofline_tells_matrix_units_from_plain_arithmetic(monkeypatch):
    """A chip that splits float32 for its matrix units where the sum is long, and has no bfloat16."""

    def seconds(device, run, _):
        if run.func is not torch.mm:
            return 2 * run.func.__self__.nbytes / 900e9
        left, right = run.args
        rate = 100e12 if left.dtype == torch.float16 else 30e12 if len(right) >= 128 else 10e12
        return 2 * left.numel() * right.shape[1] / rate

    def probe(operation, device, asked):
        if asked == "bfloat16":
            raise RuntimeError("not supported")
        return asked.replace("tf32", "float32"), 0.0

    monkeypatch.setattr(roofline, "_best_seconds", seconds)
    monkeypatch.setattr(roofline.precision, "probe", probe)
    measured = roofline.measure(SimpleNamespace(device="meta"), 1.0, 1 << 30)
    assert (measured.bytes_per_second, measured.plain_operations_per_second) == pytest.approx((900e9, 10e12))
    rates = [(each.asked, round(each.operations_per_second / 1e12), each.matrix_units) for each in measured.products]
    assert rates == [("float32", 30, True), ("float16", 100, True)]


class Boards:
    """What zeus asks of NVML: two cards that draw 100 and 250 W."""

    def __init__(self, names):
        self.names, self.now = names, 0.0

    def __len__(self):
        return len(self.names)

    def get_name(self, index):
        return self.names[index]

    def supports_get_total_energy_consumption(self, index):
        return True

    def get_total_energy_consumption(self, index):
        return (100, 250)[index] * self.now * 1000


@pytest.mark.parametrize(
    ("names", "kind", "name", "seconds", "watts"),
    [
        (["T4", "L4"], "anygpu", "L4", 4, 250),
        (["T4", "L4"], "cuda", "T4", 4, 100),
        (["L4", "L4"], "cuda", "L4", 4, 250),
        (["L4", "L4"], "anygpu", "L4", 4, None),
        (["T4", "L4"], "xpu", "Arc", 4, None),
        (["T4", "L4"], "cpu", "EPYC", 4, None),
        (["T4", "L4"], "cuda", "T4", 0.2, None),
    ],
)
def test_only_the_device_s_own_sensor_counts(monkeypatch, names, kind, name, seconds, watts):
    boards = Boards(names)
    monkeypatch.setattr(zeus.monitor.energy, "get_gpus", lambda: boards)
    monkeypatch.setattr(zeus.monitor.energy, "get_cpus", EmptyCPUs)
    monkeypatch.setattr(zeus.monitor.energy, "time", lambda: boards.now)
    sensor = Sensor(DeviceFacts(type=kind, name=name, on_processor=kind == "cpu", shares_memory=False), index=1)
    sensor.start()
    boards.now += seconds
    energy = sensor.stop()
    assert (energy and energy.watts) == watts
