"""The verdicts of earlier runs: one line of JSON each, of which the last for a case counts."""

import json
from pathlib import Path
from typing import NamedTuple

DEFAULT_PATH = Path(__file__).parents[2] / "build" / "operators.jsonl"
DTYPES = ("float32", "float16", "bfloat16", "int64", "bool", "float64", "complex64")
CHECKS = ("values", "strided", "gradients", "errors", "out", "in-place")
#: From best to worst. "skipped" had no sample to judge, "raises" is an exception, and "crash" ended the process.
VERDICTS = ("native", "skipped", "fallback", "raises", "wrong", "crash")


class Case(NamedTuple):
    name: str
    dtype: str
    check: str


class Outcome(NamedTuple):
    verdict: str
    #: How many samples were judged, and how many the OpInfo has.
    judged: int = 0
    available: int = 0
    detail: str = ""
    #: The cap on samples that the run had, if any.
    cap: int | None = None
    #: The driver, and any profile.
    device: str = ""


def record(path, case, outcome):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps([case, outcome]), file=file)


def load(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {Case(*case): Outcome(*outcome) for case, outcome in map(json.loads, lines)}
