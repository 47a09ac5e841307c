"""Time anygpu beside PyTorch: CUDA where anygpu runs on an NVIDIA GPU, and the CPU elsewhere."""

from __future__ import annotations

import argparse
import contextlib
import ctypes.util
import json
import platform
import sys

import torch

from anygpu.bench.process import ProcessError
from benchmarks import report, selection
from benchmarks.comparison import COMPILED, Outcome, compare
from benchmarks.groups import GROUPS
from benchmarks.peer import Peer


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("filters", nargs="*", help=selection.HELP)
    parser.add_argument("--json", type=report.result_file, metavar="FILE", help="also write every measurement there")
    parser.add_argument("--rounds", type=int, default=5, help="of each peer; up to twice that if unsteady (default: 5)")
    parser.add_argument("--compiled", action="store_true", help="time training steps compiled too, in turns with eager")
    parser.add_argument("--no-peak-memory", action="store_true", help="on a CPU it takes two more processes a model")
    parser.add_argument("--no-clblast", action="store_true", help="leave out CLBlast, which is slow on a CPU")
    parser.add_argument("--inductor", action="store_true", help="on a CPU too, time PyTorch's own torch.compile")
    parser.add_argument("--torchvulkan", action="store_true", help="time that package too, on training steps")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def _run(arguments: argparse.Namespace, cleanup: contextlib.ExitStack) -> list[Outcome]:
    descriptions = {}

    def started(name: str) -> Peer:
        peer = cleanup.enter_context(contextlib.closing(Peer(name)))
        descriptions[name] = peer.start()
        print(f"{name}: {descriptions[name]['device']} ({descriptions[name]['version']})", flush=True)
        return peer

    peers = [started("anygpu")]
    large = "NVIDIA" in descriptions["anygpu"]["vendor"] and torch.backends.cuda.is_built()
    addresses = selection.select(arguments.filters, large)
    if not addresses:
        sys.exit(f"No row matches {' or '.join(arguments.filters)}. The groups are {', '.join(GROUPS)}.")
    peers.append(started("cuda" if large else "cpu"))
    clblast = []
    if not arguments.no_clblast and any(address.row().clblast for address in addresses):
        if ctypes.util.find_library("clblast"):
            clblast.append(started("CLBlast"))
        else:
            print("CLBlast is left out: its library (Debian's libclblast1) is not installed.")
    has_steps = any(address.row().measures_memory for address in addresses)
    on_steps = [started(name) for name in ["cuda+tf32"] * large + ["torchvulkan"] * arguments.torchvulkan if has_steps]
    compiles = any(address.row().prepare_compiled for address in addresses) and (large or arguments.inductor)
    inductor = [started(f"{peers[1].name}+compile")] if compiles else []
    has_eager_steps = any(address.group == "training" for address in addresses)
    compiled = [started(COMPILED)] if arguments.compiled and has_eager_steps else []
    print(f"Python {platform.python_version()} on {platform.platform()}\n{report.LEGEND}")
    outcomes: list[Outcome] = []
    cleanup.callback(lambda: print(report.steps(outcomes), flush=True))
    for address in addresses:
        row = address.row()
        rivals = (
            peers + clblast * bool(row.clblast) + on_steps * row.measures_memory + inductor * bool(row.prepare_compiled)
        )
        rivals += compiled * (address.group == "training")
        outcome = compare(address, rivals, arguments.rounds, memory=not arguments.no_peak_memory)
        if not outcomes or outcomes[-1].group != outcome.group:
            print(report.heading(outcome))
        print(report.line(outcome, outcomes), flush=True)
        outcomes.append(outcome)
        # Written after every row, so that an interrupted run keeps what it measured.
        if arguments.json:
            text = json.dumps({"peers": descriptions, "rows": [report.record(each) for each in outcomes]}, indent=1)
            passed = sum(not each.failure for each in outcomes)
            arguments.json.save(text, has_succeeded=passed == len(addresses))
    return outcomes


def main() -> None:
    arguments = _arguments()
    try:
        with contextlib.ExitStack() as cleanup:
            outcomes = _run(arguments, cleanup)
    except ProcessError as error:
        sys.exit(str(error))
    if failed := [outcome.name for outcome in outcomes if outcome.failure]:
        sys.exit(f"\n{len(failed)} of {len(outcomes)} rows failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
