"""Writes docs/operators.md from the kept verdicts."""

import textwrap
from collections import Counter, defaultdict

from .results import DTYPES, VERDICTS
from .rules import every_rule

_INTRODUCTION = """# Operators

Which of PyTorch's operators run on the device, judged by PyTorch's own OpInfo suite, `op_db`. An operator that is not
native [runs on the CPU](pytorch.md#fallback-and-strict-mode). [testing-operators.md](testing-operators.md) tells how
the suite is run, and how to generate this page.

An OpInfo is native in a dtype if each check that was run on it is: values, non-contiguous inputs, gradients, errors.
"""
_FAILURES = ("raises", "wrong", "crash")


def _table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(f"| {' | '.join(str(cell).replace('|', '/') for cell in line)} |\n" for line in lines)


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _worst_verdicts(outcomes):
    """By dtype and name. A check with nothing to judge counts only if no other was run."""
    found = defaultdict(lambda: defaultdict(set))
    for case, outcome in outcomes.items():
        found[case.dtype][case.name].add(outcome.verdict)
    return {
        dtype: {name: max(each - {"skipped"} or each, key=VERDICTS.index) for name, each in found[dtype].items()}
        for dtype in DTYPES
        if dtype in found
    }


def _summary(outcomes, verdicts):
    rows = []
    for dtype, by_name in verdicts.items():
        counts, runs = Counter(by_name.values()), {case: each for case, each in outcomes.items() if case.dtype == dtype}
        checks = ", ".join(dict.fromkeys(case.check for case in runs))
        samples = f"{sum(each.judged for each in runs.values()):,} of {sum(each.available for each in runs.values()):,}"
        failed = sum(counts[verdict] for verdict in _FAILURES)
        rows.append(
            [dtype, len(by_name), counts["native"], counts["fallback"], counts["skipped"], failed, checks, samples]
        )
    return _table(["dtype", "OpInfos", "Native", "Fall back", "Skipped", "Fail", "Checks", "Samples judged"], rows)


def _causes(outcomes, verdicts, heading):
    causes = defaultdict(lambda: defaultdict(set))
    for case, outcome in outcomes.items():
        if outcome.verdict in verdicts:
            causes[case.name][outcome.detail.rpartition(" [sample")[0][:100]].add(case.dtype)
    rows = [
        [f"`{name}`", ", ".join(sorted(dtypes, key=DTYPES.index)), cause]
        for name in sorted(causes)
        for cause, dtypes in causes[name].items()
    ]
    return _table(["OpInfo", "dtypes", heading], rows) if rows else "None.\n"


def _exceptions():
    return _table(
        ["OpInfos", "Reason"], [[_names(rule.names.split()), " ".join(rule.reason.split())] for rule in every_rule()]
    )


def render(outcomes):
    verdicts = _worst_verdicts(outcomes)
    native = sorted(name for name, verdict in verdicts.get("float32", {}).items() if verdict == "native")
    sections = {
        "What falls back": _causes(outcomes, ["fallback"], "Has no kernel"),
        "What fails": _causes(outcomes, _FAILURES, "How"),
        "What is not compared plainly": _exceptions(),
        "Native in float32": textwrap.fill(_names(native), 120, break_on_hyphens=False) + "\n",
    }
    parts = (f"## {title}\n\n{text}" for title, text in sections.items())
    return "\n".join([_INTRODUCTION, _summary(outcomes, verdicts), *parts])
