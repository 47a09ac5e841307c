import json
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import typer.core
from running import run
from typer.testing import CliRunner

import anygpu
from anygpu.cli import app
from anygpu.runtime import discovery


def invoke(*arguments):
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "200"})


@pytest.fixture
def pretend(monkeypatch):
    """Make the machine seem to hold copies of its device with some fields changed."""
    real = discovery.describe(0)
    monkeypatch.delenv("ANYGPU_DEVICES")

    def install(*changes, problems=()):
        found = discovery.Inventory([replace(real, **change) for change in changes], list(problems))
        monkeypatch.setattr(discovery, "_inventory", found)

    return install


def test_version():
    assert invoke("--version").stdout == f"anygpu {anygpu.__version__}\n"


def test_json_lists_the_devices_that_pytorch_sees():
    devices = json.loads(invoke("devices", "--json").stdout)["devices"]
    assert [(each["device"], each["profile"]) for each in devices[:2]] == [("anygpu:0", None), ("anygpu:1", "minimal")]
    assert devices[0]["name"] == discovery.describe(0).name
    assert devices[1]["capabilities"]["float64"] is False


def test_names_are_text_and_a_gpu_needs_no_advice(pretend):
    pretend({"name": "Graphics [bold] [/0x9a49]", "kind": "integrated GPU"}, problems=["Skipped [red]x.so"])
    output = invoke("devices").stdout
    assert "Graphics [bold] [/0x9a49]" in output
    assert "Skipped [red]x.so" in output
    assert "install" not in output


def test_the_embedded_driver_is_named_with_what_to_install(pretend):
    pretend({"kind": "CPU", "embedded": True})
    output = invoke("devices").stdout
    assert "runs on the embedded CPU driver" in output
    assert "intel-opencl-icd" in output


def test_no_driver_is_a_failure_with_cause_and_remedy(pretend):
    pretend(problems=["Skipped the driver x.so"])
    result = invoke("devices", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["problems"] == ["Skipped the driver x.so"]
    assert all(part in result.stderr for part in ("no usable device", "x.so", "pocl-opencl-icd"))


def test_a_bad_setting_is_a_failure_without_a_traceback():
    process = run(sys.executable, "-m", "anygpu", "devices", status=1, ANYGPU_DEVICES="voodoo", ANYGPU_REGISTER=0)
    assert process.stderr.startswith("ANYGPU_DEVICES asks for 'voodoo', which matches no device")


@pytest.mark.parametrize(
    ("command", "expected"), [("run", ["a.py", "*.py", "$SIZE"]), ("compare", ["a.py", "a.py", "large"])]
)
def test_on_windows_all_but_run_expand_their_arguments(monkeypatch, tmp_path, command, expected):
    (tmp_path / "a.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SIZE", "large")
    monkeypatch.setattr(sys, "argv", ["anygpu", command, "a.py", "*.py", "$SIZE"])
    monkeypatch.setattr(typer.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    parsed = []
    monkeypatch.setattr(typer.core.TyperGroup, "make_context", lambda _, name, words: sys.exit(parsed.extend(words)))
    with pytest.raises(SystemExit):
        typer.main.get_command(app)()
    assert parsed == [command, *expected]
