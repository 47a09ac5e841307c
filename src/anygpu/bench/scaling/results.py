"""What a run over several ranks finds. An efficiency is the ranks' joint rate over the sum of their rates alone."""

from __future__ import annotations

from pathlib import Path

from pydantic import Field, ValidationError

from anygpu.bench.results import Record, Settings, Text

FORMAT = "anygpu-scaling"
_LARGEST_FILE = 4 << 20


class Prediction(Record):
    ranks: int
    link: Text
    efficiency: float


class Scaling(Record):
    name: Text
    #: For each rank, the seconds of the work with no other rank of its machine running: a step, or the whole product.
    alone_seconds: list[float]
    joint_seconds: float
    efficiency: float
    #: Of training: what a step takes longer for its gradients' reduction, and what that takes with no step to hide it.
    exposed_seconds: float | None = None
    reduction_seconds: float | None = None
    link_bytes_per_second: float
    link_latency: float
    predictions: list[Prediction]


class Result(Record):
    format: str = FORMAT
    version: int = 1
    #: Each rank's.
    devices: list[Text]
    settings: Settings
    versions: dict[str, str]
    measurements: list[Scaling] = Field(default_factory=list)


def is_result(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return Result.model_validate_json(file.read(_LARGEST_FILE)).format == FORMAT
    except (ValidationError, OSError):
        return False
