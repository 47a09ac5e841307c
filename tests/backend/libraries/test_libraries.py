import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = Path(__file__).with_name("library_checks.py")
#: Variations of checks that run both ways in any case.
VARIATIONS = "resumes_with_the_same_dropout or bf16 or 32-true or beam_search or sampling or peft"


@pytest.mark.parametrize(
    "second_time",
    [
        pytest.param(f"not ({VARIATIONS})", marks=pytest.mark.slow, id="each library"),
        pytest.param(VARIATIONS, marks=pytest.mark.exhaustive, id="variations"),
    ],
)
def test_libraries_under_anygpu_run_and_by_their_own_settings(second_time):
    """One after the other, so that the second finds the kernels compiled."""
    checks = ["-m", "pytest", "--noconftest", "-p", "no:cacheprovider", CHECKS]
    for arguments in (["-m", "anygpu", "run", *checks], [*checks, "-k", second_time]):
        command, environment = [sys.executable, *arguments], os.environ | {"ANYGPU_DEVICES": "0"}
        process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
        assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize(
    ("launcher", "chosen"),
    [
        pytest.param("-m anygpu run", "example or lacks", marks=pytest.mark.slow),
        pytest.param("-m anygpu run", "not example", marks=pytest.mark.exhaustive),
        pytest.param("", "", marks=pytest.mark.exhaustive),
    ],
)
def test_quantised_models(launcher, chosen):
    checks = ["-m", "pytest", "--noconftest", "-p", "no:cacheprovider", CHECKS.with_name("quantized_checks.py")]
    command, environment = (
        [sys.executable, *launcher.split(), *checks, "-k", chosen],
        os.environ | {"ANYGPU_DEVICES": "0"},
    )
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    assert process.returncode == 0, process.stdout + process.stderr
