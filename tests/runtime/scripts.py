"""Runs scripts on the bare runtime. Without PyTorch, a process starts in a fraction of a second."""

import json
import os
import textwrap
from pathlib import Path

from support import run_python

_PRELUDE = """
import json, os, signal, sys, threading
from anygpu.runtime import discovery
from workloads import add, computes, download, spin, upload
"""


def run_bare(source, **settings):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    settings = {"ANYGPU_REGISTER": "0", "PYTHONPATH": path} | {name: str(value) for name, value in settings.items()}
    return run_python(_PRELUDE + textwrap.dedent(source), timeout=120, **settings)


def answer(source, **settings):
    """The JSON that a script prints before it exits cleanly."""
    process = run_bare(source, **settings)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)
