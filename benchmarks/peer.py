"""A long-lived process that runs rows on one engine. After a crash or a hang, the next request starts a new one."""

from __future__ import annotations

from typing import Any

from anygpu.bench.process import Process
from benchmarks.worker import Worker


class Peer(Process):
    def __init__(self, name: str, patience: float = 300) -> None:
        """`name` is "CLBlast" or a PyTorch device, perhaps with a variant such as "+compile"."""
        super().__init__(name, Worker, patience)

    def start(self) -> dict[str, Any]:
        """Tells which device and versions run."""
        return self.ask("describe")
