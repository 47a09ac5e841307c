"""Runs a command's ranks with the environment that torchrun gives them. Its own store would listen on every network."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist


def run_ranks(ranks: Sequence[Sequence[Any]], settings: Mapping[str, str], seconds: float, **options: Any) -> list[int]:
    """Takes each rank's command, and returns its exit status. No rank outlives this call."""
    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    _store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(len(ranks))) | {"GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as cleanup:
        processes = []
        for rank, command in enumerate(ranks):
            environment = {**os.environ, **settings, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(cleanup.enter_context(subprocess.Popen(command, env=environment, **options)))
            cleanup.callback(processes[-1].kill)
        deadline = time.monotonic() + seconds
        return [process.wait(deadline - time.monotonic()) for process in processes]
