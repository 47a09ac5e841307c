"""Transfers that overlap with the device's work."""

from __future__ import annotations

import torch

from anygpu.backend.device import devices, storage, transfer


class Staged:
    """A place on the host for a device tensor's elements, in row-major order. It must be closed.

    Creating one waits for nothing, and another thread may take it over.
    """

    def __init__(self, tensor: torch.Tensor, *, fetch: bool) -> None:
        self._tensor = self._plain = tensor
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            self._plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            if fetch:
                transfer.copy(self._plain, tensor)
        place = storage.locate(self._plain, only_reads=True)[1:] if tensor.numel() else None
        device = devices.flushed(tensor.device)
        self._stages = device.stages
        self._stage = self._stages.take(tensor.nbytes)
        self._is_fetching = fetch
        if fetch and place:
            self._stage.fetch(*place, tensor.nbytes)
        else:
            # A driver may hold launches back until it is asked for something, and they are to run meanwhile.
            device.marker()

    def host(self) -> torch.Tensor:
        """Flat. Waits until the elements have come, or the place is free to be written."""
        self._stage.wait()
        self._is_fetching = False
        if not self._tensor.numel():
            return torch.empty(0, dtype=self._tensor.dtype, device="cpu")
        return torch.frombuffer(self._stage.host, dtype=self._tensor.dtype, count=self._tensor.numel())

    def deliver(self) -> None:
        """Operators from now on see in the tensor what was written to `host()`."""
        if self._tensor.numel():
            self._stage.deliver(*storage.locate(self._plain)[1:], self._tensor.nbytes)
            if self._plain is not self._tensor:
                transfer.copy(self._tensor, self._plain)

    def close(self) -> None:
        if self._is_fetching:
            self._stage.wait()
        self._stages.give_back(self._stage)
