"""A long-lived process that runs rows on one engine. After a crash or a hang, the next request starts a new one."""

from __future__ import annotations

from anygpu.bench.process import Process
from benchmarks.worker import Worker


class Peer(Process):
    def __init__(self, name: str) -> None:
        """`name` is "anygpu", "CLBlast" or a PyTorch device."""
        super().__init__(name, Worker, patience=300)

    def start(self) -> dict[str, str]:
        """Tells which device and versions run."""
        return self.ask("describe")
