"""Runs random programs on the device, in each mode, and prints each that differs from PyTorch's eager CPU.

The exit status is 1 if one differs or crashes.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import time
import warnings
from pathlib import Path

from .mutants import RULES, without

VERDICTS = "same", "differs", "crash", "refused", "undefined"
_MODES = "eager", "fused", "compiled"
#: A program that needs more processor time than this, shrinking included, counts as a crash.
_LIMIT_SECONDS = 600


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.programs", description=__doc__)
    parser.add_argument("--count", type=int, help="how many programs; 100 unless --minutes is given")
    parser.add_argument("--minutes", type=float, help="start no program after this time")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the seed of the first program")
    parser.add_argument("--seed", type=int, nargs="+", help="run only these, and shrink those that differ")
    parser.add_argument("--shrink", action="store_true", help="shrink and print every program that differs")
    parser.add_argument("--show", action="store_true", help="print the programs, and run nothing")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write shrunk programs there, as SEED.py")
    parser.add_argument("--modes", nargs="+", default=_MODES, choices=_MODES)
    parser.add_argument("--device", default="0", help="an entry of ANYGPU_DEVICES; 0@minimal has the GPU schedules")
    parser.add_argument("--without", choices=RULES, help="take this rule out, and stop at the first difference")
    options = parser.parse_args()
    count = options.count if options.count is not None else sys.maxsize // 2 if options.minutes else 100
    options.seeds = options.seed or range(options.first, options.first + count)
    options.deadline = time.monotonic() + 60 * (options.minutes or float("inf"))
    return options


def _report(seed, program, outcome, options):
    from .shrinking import shrink

    print(f"seed {seed}: {outcome}", flush=True)
    if outcome.verdict == "differs" and (options.shrink or options.seed or options.save):
        program, outcome = shrink(program, outcome, "anygpu:0")
        heading = f"# ANYGPU_DEVICES={options.device}, seed {seed}, shrunk\n# {outcome}\n"
        script = heading + program.script(
            "anygpu:0", outcome.mode == "compiled", outcome.difference.aspect == "sharing"
        )
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"{seed}.py").write_text(script)
        else:
            print(script, flush=True)


def _work(started, counts, options):
    """Runs in a child, which a kernel may crash."""
    import torch

    import anygpu  # noqa: F401

    from .generator import generate
    from .judge import judge

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.anygpu.synchronize()
    if options.without:
        without(options.without).start()
    for seed in itertools.takewhile(lambda _: time.monotonic() < options.deadline, options.seeds[started.value :]):
        started.value += 1
        signal.setitimer(signal.ITIMER_PROF, _LIMIT_SECONDS)
        program = generate(seed)
        if options.show:
            print(f"# seed {seed}\n{program.script('anygpu:0')}", flush=True)
            continue
        torch.manual_seed(seed)
        torch.compiler.reset()
        outcome = judge(program, "anygpu:0", options.modes)
        if outcome.difference:
            _report(seed, program, outcome, options)
        counts[VERDICTS.index(outcome.verdict)] += 1
        if options.without and outcome.verdict == "differs":
            return


def main():
    options = _options()
    os.environ |= {"ANYGPU_DEVICES": options.device, "ANYGPU_STRICT": "1"}
    forking = multiprocessing.get_context("fork")
    started, counts = forking.Value("q", 0, lock=False), forking.Array("q", len(VERDICTS), lock=False)
    while started.value < len(options.seeds) and time.monotonic() < options.deadline:
        before = started.value
        child = forking.Process(target=_work, args=(started, counts, options))
        child.start()
        child.join()
        if child.exitcode and started.value == before:
            sys.exit("The device could not be started")
        if not child.exitcode:
            break
        counts[VERDICTS.index("crash")] += 1
        print(f"seed {options.seeds[started.value - 1]}: crash, exit status {child.exitcode}", flush=True)
    totals = dict(zip(VERDICTS, counts, strict=True))
    summary = ", ".join(f"{count} {verdict}" for verdict, count in totals.items())
    seconds = os.times().children_user + os.times().children_system
    print(f"{started.value} programs on {options.device}: {summary}; {seconds:.0f} s of processor time")
    return int(bool(totals["differs"] or totals["crash"]))


if __name__ == "__main__":
    sys.exit(main())
