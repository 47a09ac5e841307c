import signal
import sys

import pytest
import torch

from anygpu.bench import footing, process, provenance, results, runner, worker
from anygpu.bench.results import Host

collect_ignore = ["planted"]


@pytest.fixture(autouse=True)
def _process_state(monkeypatch):
    """A benchmark expects to own its process."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    handler, convolutions = signal.getsignal(signal.SIGTERM), torch.backends.cudnn.allow_tf32
    yield
    signal.signal(signal.SIGTERM, handler)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = convolutions


class _Inline:
    """Stands in for a device's process, which takes seconds to start."""

    def __init__(self, name, create, patience):
        self.name, self._create, self._worker = name, create, None
        self.footing = footing.environment(name)

    def send(self, *request):
        self._request = request

    def receive(self):
        return self.ask(*self._request)

    def ask(self, request, *arguments):
        try:
            self._worker = self._worker or self._create(self.name)
            return getattr(self._worker, request)(*arguments)
        except Exception as error:
            raise process.ProcessError(*process._failure(self.name, error)) from None

    def close(self):
        self._worker = None


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command briefly and in this process. Returns the result and the output."""
    from benching import invoke

    host = Host(processor="Abacus", cores=2, threads=2, memory_bytes=1 << 33, system="Linux")
    monkeypatch.setattr(provenance, "host", lambda threads: host)
    monkeypatch.setattr(runner, "Process", _Inline)
    monkeypatch.setattr(worker, "_FULL", worker.Effort(0.002, 3, 3, 2, 0.001))
    monkeypatch.setattr(worker.gc, "collect", lambda generation=2: 0)

    def run(*arguments, device="cpu", skip="roofline", status=0):
        file = tmp_path / "result.json"
        file.unlink(missing_ok=True)
        options = "--seeds", 3, "--workers", 0, "--device", device, "--json", file, "--skip", skip
        output = invoke("bench", *options, *arguments, status=status)
        return results.read(file), output

    return run
