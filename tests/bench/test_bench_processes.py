"""The command as users run it, with real processes."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest
from benching import PLANTED, Witness

from anygpu.bench import results
from anygpu.bench.figures import Entry
from anygpu.bench.process import Process, ProcessError

pytestmark = pytest.mark.slow


def command(tmp_path, *arguments):
    return [sys.executable, "-m", "anygpu", "bench", "--quick", "--json", tmp_path / "result.json", *arguments]


def run(tmp_path, *arguments, status=0):
    finished = subprocess.run(command(tmp_path, *arguments), capture_output=True, text=True)
    assert finished.returncode == status, finished.stdout + finished.stderr
    return results.read(tmp_path / "result.json")


@pytest.mark.parametrize(("name", "parent", "expected"), [("cuda:1", "1", ("0", False)), ("anygpu", "0", ("1", True))])
def test_only_anygpu_s_own_process_registers_it(name, parent, expected, monkeypatch):
    monkeypatch.setenv("ANYGPU_REGISTER", parent)
    with contextlib.closing(Process(name, Witness, 120)) as process:
        *registration, pid = process.ask("registration")
    assert (tuple(registration), os.environ["ANYGPU_REGISTER"]) == (expected, parent)
    assert pid != os.getpid()
    assert not psutil.pid_exists(pid)


@pytest.mark.skipif(sys.platform != "linux", reason="the settings are glibc's")
def test_the_cpu_keeps_its_memory_from_one_tensor_to_the_next():
    with contextlib.closing(Process("cpu", Witness, 120)) as process:
        # With glibc's defaults there are 10,240, or 20 where all pages are huge.
        assert process.ask("page_faults") < 10


def test_a_hang_ends_at_the_timeout():
    with contextlib.closing(Process("cpu", Witness, 1)) as process, pytest.raises(ProcessError, match="within 1 s"):
        process.ask("hang")


def test_faults_are_recorded_as_what_they_are_and_the_others_go_on(tmp_path):
    files = [PLANTED / f"{name}.py" for name in ("wrong_kernel", "crashing", "greedy", "slow_loader")]
    result = run(tmp_path, *files, "--skip", "roofline", "--workers", "1", status=1)
    wrong, crashed, _, slow = result.workloads
    assert [each.status for each in result.workloads] == ["wrong", "crashed", "out of memory", "finished"]
    assert (wrong.throughput, wrong.gate.loss_error < 1e-6) == (None, True)
    assert "SIGKILL" in crashed.cause
    assert Entry("A", result, slow).limit.startswith("input pipeline")
    assert result.complete


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_what_was_finished_and_leaves_no_process(stop, tmp_path):
    words = command(tmp_path, "mlp", PLANTED / "hanging.py", "--device", "cpu", "--skip", "pipeline")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A test run in the background ignores SIGINT, and would pass that on.
    with subprocess.Popen(words, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes) as process:
        hanging = next(line for line in process.stderr if "hanging in" in line)
        process.send_signal(stop)
        output, errors = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert "Samples/s" in output
    assert not psutil.pid_exists(int(hanging.split()[-1]))
    result = results.read(tmp_path / "result.json")
    assert not result.complete
    assert [each.status for each in result.workloads] == ["finished", "interrupted"]


def test_anygpu_learns_real_digits_and_has_a_roofline(tmp_path):
    result = run(tmp_path, "resnet-8", "--seeds", "1")
    (outcome,) = result.workloads
    assert (result.device.type, outcome.delivered, outcome.notes) == ("anygpu", "float32", [])
    assert outcome.time_to_accuracy.attempts[0].reached
    assert [each.delivered for each in result.roofline.products][:1] == ["float32"]
    assert Entry("A", result, outcome).placement.share > 0


def test_a_compiled_step_in_float16_passes_the_gate(bench):
    result, _ = bench(PLANTED / "small.py", "--compile", "--precision", "float16", "--target", 0.9, device="anygpu")
    (outcome,) = result.workloads
    assert (outcome.status, outcome.delivered, result.settings.compile) == ("finished", "float16", True)
    assert outcome.time_to_accuracy.seconds
