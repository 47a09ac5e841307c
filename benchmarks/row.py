"""What a benchmark declares. A group is a module whose `rows(large)` yields these; `large` is true beside CUDA."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

Unit = Literal["TFLOP/s", "GB/s", "ms", "us"]
Result = torch.Tensor | Sequence[torch.Tensor]


@dataclass(frozen=True)
class Case:
    """A row, made ready on one device."""

    run: Callable[[], Result]
    #: The relative error of a result against float64. Without it, results are checked against PyTorch's.
    error: Callable[[torch.Tensor], float] | None = None
    #: Printed beside the figures.
    remark: str = ""


@dataclass(frozen=True)
class Row:
    name: str
    prepare: Callable[[torch.device], Case]
    unit: Unit
    #: Operations or bytes in one run, where the unit is a rate.
    work: float = 0
    #: The largest relative error that counts as correct.
    tolerance: float = 1e-5
    #: How many consecutive runs are checked: more than one where a run changes state.
    checked_runs: int = 1
    #: Whether each run is more work than the one before. Every peer then makes equally many.
    grows: bool = False
    measures_memory: bool = False
    #: Whether to tell anygpu's launches in a run, with their time and memory, once the timing has warmed it up.
    counts_launches: bool = False
    #: The sizes (m, n, k) under which CLBlast joins as a peer.
    clblast: tuple[int, int, int] | None = None
    #: Replaces `prepare` on anygpu, and on the peer that uses PyTorch's own compiler.
    prepare_compiled: Callable[[torch.device], Case] | None = None
