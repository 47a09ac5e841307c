"""A diagnosis as Markdown for a bug ticket, with no user name, host name or path."""

from __future__ import annotations

import dataclasses
import platform
from importlib import metadata

import anygpu
from anygpu.doctor.diagnosis import Diagnosis, Outcome
from anygpu.runtime.anonymity import anonymous
from anygpu.runtime.description import Description

HEADING = "# anygpu doctor"


def line(name: str, outcome: Outcome) -> str:
    return f"{outcome.status:<12}{name:<29} {_one_line(outcome.detail)}".rstrip()


def _one_line(message: str) -> str:
    return anonymous(" ".join(message.split()))


def verdict(diagnosis: Diagnosis) -> str:
    sentences = [f"{len(diagnosis.named('ok'))} of {len(diagnosis.outcomes)} checks passed."]
    if diagnosis.turned_off:
        sentences += [f"Turned off, at a cost in speed: {', '.join(sorted(diagnosis.turned_off))}."]
    if unchecked := diagnosis.named("not checked"):
        sentences += [f"Could not check: {', '.join(unchecked)}."]
    if failed := diagnosis.named("FAILED"):
        sentences += [f"Failed, and left to the CPU: {', '.join(failed)}. Update the driver, and check again."]
    return " ".join(sentences)


def _facts(description: Description) -> dict[str, object]:
    limits = dataclasses.asdict(description.capabilities)
    del limits["identity"], limits["turned_off"], limits["needs_self_test"], limits["card"]
    compiler = "pyopencl" if description.api == "opencl" else "slangpy"
    return {
        "device": f"{description.name} ({description.kind}, {description.vendor})",
        "driver": f"{description.platform} {description.driver}",
        "profile": description.profile or "none",
        # What follows a kernel's version can name the machine that built it.
        "system": f"{platform.system()} {platform.release().partition('-')[0]} {platform.machine()}",
        "anygpu": anygpu.__version__,
        "python": platform.python_version(),
        **{package: metadata.version(package) for package in ("torch", compiler, "numpy")},
        **limits,
        "instructions": " ".join(sorted(description.capabilities.instructions)) or "none",
    }


def markdown(description: Description, diagnosis: Diagnosis, problems: list[str]) -> str:
    """What drivers say stands in indented blocks, where it stays text."""
    sections = {
        "Checks": [line(*each) for each in diagnosis.outcomes.items()],
        "Device": [f"{name:<20}{' '.join(str(value).split())}" for name, value in _facts(description).items()],
        "Skipped drivers": [*map(_one_line, problems)],
    }
    blocks = (f"## {title}\n\n    " + "\n    ".join(lines) for title, lines in sections.items() if lines)
    return "\n\n".join([HEADING, verdict(diagnosis), *blocks]) + "\n"
