import contextlib
import importlib
import json
import os
import sys
import threading
import time
from concurrent.futures import Future

import psutil
import pytest
import torch
from running import run

from anygpu.bench.process import ProcessError
from benchmarks import cores, report, schedule, selection
from benchmarks.comparison import COMPILED, Measurement, Outcome, compare, judge
from benchmarks.groups import GROUPS, fourier, generation, host, matmul
from benchmarks.peer import Peer
from benchmarks.schedule import Job, Rank, Schedule
from benchmarks.sweep import Sweep
from benchmarks.worker import Address


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("group", GROUPS)
def test_rows_have_distinct_names(group, large):
    names = [row.name for row in importlib.import_module(f"benchmarks.groups.{group}").rows(large)]
    assert len(set(names)) == len(names) > 0


def test_one_wrong_element_fails_a_product():
    left, right = matmul.operands(257, 263, 269, "TN")
    product, tolerance = left @ right, next(matmul.rows(large=False)).tolerance
    assert matmul.product_error(left, right, product) < tolerance
    product[-1, -1] += 1
    assert matmul.product_error(left, right, product) > tolerance


def test_the_inverse_real_transform_gets_the_spectrum_of_a_real_signal(monkeypatch):
    monkeypatch.setattr(torch.fft, "irfft", lambda spectrum: spectrum)
    (row,) = (row for row in fourier.rows(large=False) if row.name.startswith("irfft"))
    spectrum = row.prepare(torch.device("cpu")).run()
    monkeypatch.undo()
    torch.testing.assert_close(torch.fft.rfft(torch.fft.irfft(spectrum)), spectrum, atol=1e-4, rtol=0)


def test_generation_at_new_lengths_goes_on_from_its_cache():
    model, lengths = host.llama(), []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    case = generation.row("llama", lambda: model, 1, is_new=True).prepare(torch.device("cpu"))
    assert not torch.equal(case.run(), case.run())
    assert lengths == [8] + [1] * 31


@pytest.mark.parametrize(
    ("ours", "theirs", "wrong"), [(1e-6, 3e-4, None), (3e-4, 1e-6, "anygpu"), (1e-6, 1e-2, "cuda")]
)
def test_only_a_peer_may_be_a_little_less_accurate(ours, theirs, wrong):
    outcome = Outcome("linalg", "svd", "ms", 0, {"anygpu": Measurement(), "cuda": Measurement()})
    answers = [Future(), Future()]
    for answer, error in zip(answers, (ours, theirs), strict=True):
        answer.set_result(error)
    with pytest.raises(ProcessError, match=f"{wrong} is wrong") if wrong else contextlib.nullcontext():
        judge(outcome, answers, 2e-4)
    assert ("cuda misses the 2e-04" in outcome.remark) == (wrong is None)


class Scripted:
    """A peer whose rounds take the given times."""

    def __init__(self, name, rounds):
        self.name, self._rounds = name, iter(rounds)

    def ask(self, request, *arguments):
        return next(self._rounds) if request == "time" else {"prepare": 0.0, "remark": ""}.get(request)


@pytest.mark.parametrize(
    ("rounds", "expected", "is_flagged"),
    [([20, 21, 20], 20, False), ([36, 33, 20, 21, 20], 20, False), ([20, 36, 30, 40, 50, 45], 30, True)],
)
def test_rounds_that_disagree_are_repeated_and_then_flagged(rounds, expected, is_flagged):
    peers = [Scripted("anygpu", rounds), Scripted("cuda", [10] * 6)]
    outcome = compare(Address("faulty_rows", "right", True), peers, rounds=3)
    assert (outcome.peers["anygpu"].seconds, outcome.peers["anygpu"].time) == (rounds, expected)
    assert ("UNSTEADY on anygpu" in report.line(outcome, [])) == is_flagged


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a thread choose its core")
@pytest.mark.parametrize(("speeds", "chosen"), [([1.5, 1.5, 1.0], 2), ([0.95, 1.0, 1.5], 1)])
def test_the_timed_thread_leaves_a_slow_core_and_stays_free(monkeypatch, speeds, chosen):
    masks = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, mask: masks.append(mask))
    monkeypatch.setattr(psutil.Process, "cpu_num", lambda _: 1)
    monkeypatch.setattr(cores, "_yardstick_seconds", speeds.__getitem__)
    cores.move_to_fastest()
    assert masks == [{chosen}, {0, 1, 2}]


@pytest.mark.parametrize("in_turns", [False, True])
def test_eager_and_compiled_steps_stand_side_by_side(in_turns):
    eager = Measurement(seconds=[0.05], launches=300, device_seconds=0.03, device_bytes=7 << 20)
    compiled = Measurement(seconds=[0.04], launches=200, device_seconds=0.02, device_bytes=5 << 20)
    theirs = Measurement(seconds=[0.1])
    outcomes = [Outcome("training", "vit", "ms", 0, {"anygpu": eager, "cuda": theirs})]
    if in_turns:
        outcomes[0].peers[COMPILED] = compiled
    else:
        outcomes.insert(0, Outcome("compiled", "vit", "ms", 0, {"anygpu": compiled, "cuda": theirs}))
    last = " ".join(report.steps(outcomes).splitlines()[-1].split())
    assert last == "vit 100 50 30 300 7 2.00x 40 20 200 5 2.50x 1.25 1.50"


def test_each_of_the_sweep_s_telling_rows_exists():
    names = [address.path for address in selection.select([], large=True)]
    assert [part for tier in schedule.TIERS for part in tier if not any(part in name for name in names)] == []


def test_a_sweep_s_memory_goes_to_the_earliest_tier_and_small_rows_fill_the_wait():
    sizes = {"first": (0, 16), "second": (0, 16), "later": (1, 2), "small": (2, 0)}
    plan = Schedule(Job("anygpu", Rank(tier), size, [name]) for name, (tier, size) in reversed(sizes.items()))
    one, other = plan.jobs("anygpu", room=20), plan.jobs("anygpu", room=20)
    assert [next(one).gigabytes, next(other).tasks] == [16, ["small"]]
    taken = []
    waiter = threading.Thread(target=lambda: taken.extend(job.rank.tier for job in other), daemon=True)
    waiter.start()
    one.close()
    waiter.join(60)
    assert taken == [0, 1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it stops processes by signals")
def test_a_sweep_reports_a_faulty_row_and_times_the_next(capsys):
    sweep = Sweep([Address("faulty_rows", name, False) for name in ("wrong", "right")], {"anygpu": 1, "cpu": 1}, None)
    sweep.run(time.monotonic() + 600)
    assert not sweep.show(None)
    wrong, right = capsys.readouterr().out.strip().splitlines()[-2:]
    assert ("anygpu is wrong" in wrong, "costs" in right) == (True, True)


@pytest.mark.slow
def test_a_faulty_row_gets_no_time_and_does_not_stop_the_next():
    causes = {
        "wrong": "is wrong",
        "nan": "is wrong",
        "misshapen": "is wrong",
        "raising": "raised",
        "crashing": "crashed",
    }
    with contextlib.closing(Peer("anygpu")) as ours, contextlib.closing(Peer("cpu")) as theirs:
        for name, cause in causes.items():
            outcome = compare(Address("faulty_rows", name, False), [ours, theirs], rounds=1)
            assert f"anygpu {cause}" in outcome.failure
            assert not outcome.peers["anygpu"].seconds
        outcome = compare(Address("faulty_rows", "right", False), [ours, theirs], rounds=2)
    assert outcome.failure is None
    assert [len(measurement.seconds) for measurement in outcome.peers.values()] == [2, 2]


@pytest.mark.slow
def test_the_command_times_products_operators_and_steps(tmp_path):
    filters = "512x512x512 NN", "memory/relu", "latency/relu", "training/mlp"
    run(sys.executable, "-m", "benchmarks", *filters, "--rounds", "1", "--json", tmp_path / "rows.json")
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [row["group"] for row in rows] == ["latency", "matmul", "memory", "memory", "training"]
    assert all(peer["figure"] > 0 for row in rows for peer in row["peers"].values())
    assert all(rows[-1]["peers"]["anygpu"][figure] > 0 for figure in ("launches", "device_seconds", "device_bytes"))
    assert all(peer["peak_bytes"] > 0 for peer in rows[-1]["peers"].values())
