"""Starts ranks, and runs a module's checks in each. They meet through a file, and listen on loopback alone.

A rank's start costs seconds, so one launch serves many checks, and ranks are forked once PyTorch is imported.
"""

import datetime
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

PATIENCE = datetime.timedelta(seconds=300)


def environment(**settings):
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "ANYGPU_DEVICES": "0"} | settings


def run_to_the_end(command, **settings):
    """Whatever happens, none of the command's processes outlives this call."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(list(map(str, command)), env=environment(**settings), **options) as process:
        try:
            return process.communicate(timeout=3 * PATIENCE.total_seconds())[0], process.returncode
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise


def launch(folder, module, names, rank_settings, **settings):
    """Returns each rank's report, which has a traceback or None for each check that ended, and all output."""
    command = [sys.executable, __file__, folder, module, json.dumps(names), json.dumps(rank_settings)]
    output, _ = run_to_the_end(command, **settings)
    files = [Path(folder, f"{rank}.json") for rank in range(len(rank_settings))]
    return [json.loads(file.read_text()) if file.exists() else {} for file in files], output


def assert_passed(launched, name):
    reports, output = launched
    for report in reports:
        assert name in report, output
        assert report[name] is None, report[name]


def _rank(folder, checks, names, rank, size, settings):
    import torch
    import torch.distributed as dist

    os.environ.update(settings, CHECKS_FOLDER=folder)
    backend = os.environ.get("CHECKS_BACKEND", "anygpu")
    dist.init_process_group(backend, Path(folder, "store").as_uri(), PATIENCE, size, rank)
    report = {}
    for name in names:
        torch.manual_seed(0)
        try:
            getattr(checks, name)(rank, size)
            report[name] = None
        except BaseException:
            report[name] = traceback.format_exc()
            print(f"rank {rank}, {name}: {report[name]}", flush=True)
        Path(folder, f"{rank}.json").write_text(json.dumps(report))
        if report[name]:
            # The others may be waiting for this rank.
            os._exit(1)
    dist.destroy_process_group()


def main(folder, module, names, rank_settings):
    import anygpu  # noqa: F401

    checks, rank_settings = importlib.import_module(module), json.loads(rank_settings)
    arguments = folder, checks, json.loads(names)
    ranks = [
        multiprocessing.get_context("fork").Process(target=_rank, args=(*arguments, rank, len(rank_settings), settings))
        for rank, settings in enumerate(rank_settings)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
