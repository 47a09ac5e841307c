"""What `.ci/windows` checks: the installed commands, used as on Windows. Only a pytest that names this file runs it."""

import csv
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from running import ROOT

ANYGPU = Path(sys.executable).with_name("anygpu.exe")
#: Neither code page has its first letter.
LABEL = "Łódź"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("work") / f"{LABEL} and more"
    path.mkdir()
    return path


@pytest.fixture(scope="module")
def run(folder):
    def output(*command, status=0, code_page="cp1252", **settings):
        """What the command prints into a pipe. Fallbacks to the CPU are errors in it."""
        environment = os.environ | {"ANYGPU_STRICT": "1", "PYTHONUTF8": "0", "PYTHONIOENCODING": code_page} | settings
        process = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, encoding=code_page, timeout=3600
        )
        assert process.returncode == status, process.stdout + process.stderr
        # The second is part of the warning that no child process could compile or prove kernels.
        assert "Traceback" not in process.stderr and "in this process" not in process.stderr, process.stderr
        return process.stdout

    return output


@pytest.fixture
def script(folder):
    def write(source):
        (folder / "my script.py").write_text(textwrap.dedent(source), encoding="utf-8")
        return "my script.py"

    return write


def test_discovery(run):
    found = json.loads(run(ANYGPU, "devices", "--json"))
    (device,) = found["devices"]
    assert (device["kind"], device["platform"], found["problems"]) == ("CPU", "Intel(R) OpenCL", [])
    assert device["capabilities"]["private_bytes"] < 512 << 10
    table = run(ANYGPU, "devices", code_page="cp437")
    assert "anygpu:0" in table and "found no GPU" in table and "?" not in table


def test_properties_that_only_intels_gpus_are_asked_for(run, script):
    source = """
        import pyopencl as cl
        from anygpu.runtime import discovery
        from anygpu.runtime.opencl.properties import query_words

        handle = discovery.describe(0).handle
        assert query_words(handle, cl.device_info.MAX_WORK_ITEM_SIZES) == handle.max_work_item_sizes
    """
    run(sys.executable, script(source), ANYGPU_REGISTER="0")


def test_training_follows_the_cpu(run, script):
    source = """
        import json, torch, anygpu
        from small_training import WORDS, started, step

        def losses(device, is_compiled=False):
            torch.manual_seed(0)
            model, optimizer = started(device)
            tokens = torch.randint(WORDS, (4, 12))
            if is_compiled:
                model.compile(fullgraph=True)
            return [step(model, optimizer, tokens).item() for _ in range(4)]

        curves = losses("cpu"), losses("anygpu"), losses("anygpu", is_compiled=True)
        print(json.dumps([*curves, torch._dynamo.utils.counters["stats"]["unique_graphs"]]))
    """
    output = run(sys.executable, script(source), PYTHONPATH=str(ROOT / "tests" / "endurance"))
    expected, eager, compiled, graphs = json.loads(output)
    assert expected[-1] < 0.7 * expected[0] and graphs == 1
    assert eager == pytest.approx(expected, rel=1e-4)
    assert compiled == pytest.approx(expected, rel=1e-4)


def test_what_depends_on_binary_interfaces(run, script):
    """Clang's library parses a CUDA kernel, and the dispatcher's table is found, so that a view calls no Python."""
    source = """
        import sys, torch, anygpu

        source = "__global__ void square(long long *x) { x[threadIdx.x] *= x[threadIdx.x]; }"
        x = torch.tensor([3, 1 << 20], device="anygpu")
        anygpu.cuda_kernel(source, "square")[1, 2](x)
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        column = x.view(2, 1)
        sys.setprofile(None)
        assert "c_call" in events and "call" not in events, events
        print(column.tolist())
    """
    assert json.loads(run(sys.executable, script(source))) == [[9], [1 << 40]]


def test_run_makes_cuda_mean_anygpu_in_a_program_and_its_child(run, script):
    source = """
        import json, multiprocessing, torch

        def doubled(numbers):
            result = torch.tensor(numbers).cuda() * 2
            return torch._C._get_privateuse1_backend_name(), result.is_cpu, result.tolist()

        if __name__ == "__main__":
            with multiprocessing.Pool(1) as pool:
                print(json.dumps([doubled([1.0, 2.0]), pool.apply(doubled, ([3.0, 4.0],))]))
    """
    assert json.loads(run(ANYGPU, "run", script(source))) == [["anygpu", False, [2, 4]], ["anygpu", False, [6, 8]]]


def test_run_keeps_the_arguments_and_the_exit_status(run, script):
    name = script("import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)")
    arguments = ["--help", "two words", "", 'a "quote"', "folder\\", LABEL, "*.py", "~", "%PATH%", "$$"]
    assert json.loads(run(ANYGPU, "run", name, *arguments, status=7)) == arguments


def test_bench(run, folder):
    options = "--quick", "--skip", "roofline", "--workers", "1", "--label", LABEL, "--json", "measured.json"
    assert "Samples/s" in run(ANYGPU, "bench", "mlp", *options)
    result = json.loads((folder / "measured.json").read_bytes())
    (mlp,) = result["workloads"]
    assert result["host"]["system"].startswith("Windows") and result["device"]["type"] == "anygpu"
    assert (result["label"], mlp["status"], mlp["gate"]["passed"]) == (LABEL, "finished", True)
    assert mlp["samples_per_second"] > 0 and mlp["pipeline"]["real"]["median"] > 0
    assert f"{mlp['name']}. {mlp['about']}" in run(ANYGPU, "compare", "measured.json")


@pytest.mark.parametrize(("code_page", "micro"), [("cp1252", "µs"), ("cp437", "µs"), ("cp932", "us")])
def test_compare(run, folder, code_page, micro):
    for path in (ROOT / "benchmarks" / "results").glob("epyc-*.json"):
        result = json.loads(path.read_bytes())
        (folder / path.name).write_text(json.dumps(result | {"label": f"{LABEL} {result['device']['type']}"}))
    page, sheet = folder / f"{code_page}.html", folder / f"{code_page}.csv"
    # No shell of Windows expands the star.
    command = ANYGPU, "compare", "epyc-*.json", "--html", page, "--csv", sheet
    table = run(*command, code_page=code_page, ANYGPU_REGISTER="0")
    assert "Ratio to A" in table and f" {micro} " in table
    assert LABEL in page.read_text(encoding="utf-8")
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        assert {row["label"] for row in csv.DictReader(file)} == {f"{LABEL} anygpu", f"{LABEL} cpu"}
    assert b"\r\r" not in sheet.read_bytes()


def test_doctor(run, folder):
    output = run(ANYGPU, "doctor")
    passed = sum(line.startswith("ok ") for line in output.splitlines())
    verdict = f"{passed} of {passed} checks passed."
    assert passed >= 30 and verdict in output, output
    report = (folder / "anygpu-doctor.md").read_text(encoding="utf-8")
    assert verdict in report and "Windows" in report and "Intel(R) OpenCL" in report
