"""Runs PyTorch's OpInfos on the device beside the CPU, and prints each case that is not plainly native.

The exit status is 1 if a case fails, or falls back to the CPU without a rule in `rules` that allows it.
"""

import argparse
import multiprocessing
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch

from . import page, results
from .results import CHECKS, DTYPES, Outcome
from .rules import matches, rules_for

#: A case that needs more processor time than this counts as a crash.
_LIMIT_SECONDS = 600


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.operators", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="OpInfo names or shell patterns, such as 'linalg.*'")
    parser.add_argument("--without", nargs="+", default=[], metavar="NAME", help="names or patterns to leave out")
    parser.add_argument("--dtypes", nargs="+", default=["float32"], choices=[*DTYPES, "all"])
    parser.add_argument("--checks", nargs="+", default=CHECKS, choices=CHECKS)
    parser.add_argument("--samples", type=int, metavar="N", help="at most this many samples of each case")
    parser.add_argument("--device", default="anygpu:0", help="ANYGPU_DEVICES=0@minimal gives it the GPU schedules")
    parser.add_argument("--results", type=Path, default=results.DEFAULT_PATH, help="the file that keeps the verdicts")
    parser.add_argument("--resume", action="store_true", help="skip cases that were native on as many samples")
    parser.add_argument("--verbose", action="store_true", help="print the failing sample and its traceback")
    parser.add_argument("--page", type=Path, help="run nothing, and write this page from the kept verdicts")
    return parser.parse_args()


def _is_settled(outcome, cap):
    is_thorough = outcome.cap is None or outcome.available <= outcome.cap or (cap is not None and outcome.cap >= cap)
    return outcome.verdict == "native" and is_thorough


def _is_accepted(case, outcome):
    if outcome.verdict == "fallback":
        return any(rule.falls_back for rule in rules_for(case))
    return outcome.verdict in ("native", "skipped")


def _work(ops, cases, started, options):
    """Runs in a child, which a kernel may crash. The verdict on file is "crash" until the case has ended."""
    import anygpu  # noqa: F401

    from .judge import judge

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for case in cases[started.value :]:
        started.value += 1
        results.record(options.results, case, Outcome("crash"))
        signal.setitimer(signal.ITIMER_PROF, _LIMIT_SECONDS)
        outcome = judge(ops[case.name], case, options.device, options.samples, options.verbose)
        results.record(options.results, case, outcome)
        if outcome.detail:
            print(outcome.verdict, *case, outcome.detail, flush=True)


def _run(ops, cases, options):
    forking = multiprocessing.get_context("fork")
    started = forking.Value("i", 0)
    while started.value < len(cases):
        before = started.value
        child = forking.Process(target=_work, args=(ops, cases, started, options))
        child.start()
        child.join()
        if started.value == before:
            sys.exit("The device could not be started")
        if child.exitcode:
            print("crash", *cases[started.value - 1], f"exit status {child.exitcode}", flush=True)


def main():
    options = _options()
    if options.page:
        options.page.write_text(page.render(results.load(options.results)))
        return 0
    from torch.testing._internal.common_methods_invocations import op_db

    from .samples import cases_of

    if unknown := [name for name in options.names if not any(matches(op.full_name, name) for op in op_db)]:
        sys.exit(f"No OpInfo is called {', '.join(unknown)}")
    wanted, unwanted = " ".join(options.names), " ".join(options.without)
    ops = {op.full_name: op for op in op_db if matches(op.full_name, wanted) and not matches(op.full_name, unwanted)}
    dtypes = DTYPES if "all" in options.dtypes else options.dtypes
    cases = [
        case for op in ops.values() for case in cases_of(op) if case.dtype in dtypes and case.check in options.checks
    ]
    kept = results.load(options.results) if options.resume else {}
    _run(ops, [case for case in cases if case not in kept or not _is_settled(kept[case], options.samples)], options)
    outcomes = results.load(options.results)
    counts = Counter(outcomes[case].verdict for case in cases)
    print(f"{len(cases)} cases:", ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(not all(_is_accepted(case, outcomes[case]) for case in cases))


if __name__ == "__main__":
    sys.exit(main())
