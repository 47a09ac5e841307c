"""The child process that tries drivers: `python -m anygpu.runtime.trial REPORT LIBRARIES`.

The libraries are a list in JSON, each entry an API and a library.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np

from anygpu.lang.arguments import Buffer, Parameter
from anygpu.lang.control import group_id
from anygpu.lang.dtypes import int32
from anygpu.lang.kernel import KernelCall
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Value
from anygpu.runtime import drivers
from anygpu.runtime.description import Description
from anygpu.runtime.device import Device
from anygpu.runtime.errors import Unsupported


def _trial(output: Pointer, factor: Value) -> None:
    output[group_id()] = group_id() * factor


def _device_problem(description: Description) -> str | None:
    try:
        device = Device(description)
        result = np.empty(4, np.int32)
        block = device.allocator.allocate(result.nbytes)
        device.run(KernelCall(_trial, (Buffer(block, int32), Parameter(7)), groups=4, group_size=1))
        device.read(block, 0, result)
    except Unsupported as lack:
        return str(lack)
    except Exception as error:
        return f"it cannot run a small kernel; update its driver ({str(error).strip()[:300] or repr(error)})"
    return None if result.tolist() == [0, 7, 14, 21] else "it computes a small kernel wrongly; update its driver"


def _judge(libraries: list[tuple[str, str]]) -> drivers.Verdict:
    verdict = drivers.Verdict(*libraries[-1])
    try:
        for api, library in libraries:
            drivers.APIS[api].load(library)
    except Unsupported as lack:
        verdict.problem = str(lack)
        return verdict
    except OSError as error:
        verdict.problem = f"it cannot be loaded ({error}); reinstall or remove it"
        return verdict
    for description in drivers.describe([drivers.Verdict(*each) for each in libraries]):
        if problem := _device_problem(description):
            verdict.device_problems[description.title] = problem
        else:
            verdict.working.append(description.sighting)
    return verdict


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(_judge(json.loads(sys.argv[2])).encoded())
