"""Shared by the tests of `anygpu bench` and `anygpu compare`."""

import json
import os
import statistics
import time
from pathlib import Path

from typer.testing import CliRunner

from anygpu.cli import app

HERE = Path(__file__).parent
PLANTED = HERE / "planted"
#: Written by the first release. It must never be edited.
FROZEN = HERE / "version_1.json"


def invoke(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"}, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout + result.stderr


def variant(path, changes=None, **outcome):
    """The frozen result with only its resnet-8, saved at `path`. Dictionaries are merged into what they replace."""

    def merge(fields, changes):
        for name, value in changes.items():
            if isinstance(value, dict) and isinstance(fields.get(name), dict):
                merge(fields[name], value)
            else:
                fields[name] = value

    fields = json.loads(FROZEN.read_bytes())
    fields["workloads"] = [each for each in fields["workloads"] if each["name"] == "resnet-8"]
    (workload,) = fields["workloads"]
    if seconds := (outcome.get("throughput") or {}).get("seconds"):
        # The other figures follow the step's new time, or they would contradict it.
        factor, pipeline = statistics.median(seconds) / workload["throughput"]["median"], workload["pipeline"]
        pipeline["phases"] = {name: factor * each for name, each in pipeline["phases"].items()}
        pipeline["real"]["seconds"] = [factor * each for each in pipeline["real"]["seconds"]]
    merge(workload, outcome)
    merge(fields, changes or {})
    path.write_text(json.dumps(fields))
    return path


def timed(seconds, noise=0.001):
    return {"seconds": [seconds * (1 - noise), seconds, seconds * (1 + noise)]}


class Witness:
    """Answers in a device's process."""

    def __init__(self, name):
        pass

    def hang(self):
        time.sleep(300)

    def page_faults(self):
        """Of making a large tensor, once others of its size have come and gone."""
        import resource

        import torch

        for _ in range(16):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            torch.ones(10 << 20)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    def registration(self):
        import torch

        return os.environ["ANYGPU_REGISTER"], hasattr(torch, "anygpu"), os.getpid()
