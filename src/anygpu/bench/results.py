"""The result file. Version 1 must open in every later release: a new field needs a default, and none may go."""

from __future__ import annotations

import collections
import json
import re
import statistics
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    computed_field,
    field_validator,
    model_validator,
)

from anygpu.bench import timing
from anygpu.bench.errors import BadInput

FORMAT = "anygpu-bench"
VERSION = 1
_LARGEST_FILE = 4 << 20

# Control characters would act on a terminal, and are not allowed in SVG. Lone surrogates cannot be written.
Text = Annotated[str, AfterValidator(lambda text: re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]+", " ", text))]
# Bounded, so that nothing derived from a damaged file divides by zero or overflows.
Positive = Annotated[float, Field(ge=1e-12, le=1e30)]
Amount = Annotated[float, Field(ge=0, le=1e30)]
Count = Annotated[int, Field(ge=1, le=10**24)]
Status = Literal["finished", "wrong", "out of memory", "crashed", "failed", "interrupted"]
PHASES = "input", "transfer", "forward", "backward", "optimizer"


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, validate_assignment=True)


class Host(Record):
    processor: Text
    cores: Count
    #: How many PyTorch uses.
    threads: Count
    memory_bytes: Count
    system: Text


class DeviceFacts(Record):
    type: Text
    name: Text = ""
    driver: Text = ""
    memory_bytes: Count | None = None
    on_processor: bool
    shares_memory: bool
    #: Whether `anygpu tune` has stored settings for it.
    tuned: bool = False


class Settings(Record):
    device: Text
    precision: Text = "float32"
    compile: bool = False
    quick: bool = False
    batch: Count | None = None
    workers: Annotated[int, Field(ge=0, le=10**24)] = 0
    target: Positive | None = None
    seeds: Count = 5
    skip: list[Text] = []


class Prices(Record):
    """What the user stated, in dollars."""

    price_per_hour: Positive | None = None
    purchase_price: Positive | None = None
    lifetime_hours: Positive | None = None
    #: For a kilowatt-hour.
    electricity: Amount | None = None
    watts: Positive | None = None


class Probe(Record):
    delivered: Text
    #: Relative, against float64.
    error: Amount


class Rate(Probe):
    asked: Text
    operations_per_second: Positive
    matrix_units: bool


class Roofline(Record):
    bytes_per_second: Positive
    plain_operations_per_second: Positive
    products: list[Rate]


class Work(Record):
    """What one step does: the operations in its products and convolutions, and the least that it must move."""

    parameters: Count
    operations: Amount
    bytes: Positive


class Gate(Record):
    """A check's errors, relative to the norm of the CPU's tensor. `gradient_` figures are medians over parameters."""

    passed: bool
    loss_error: Amount
    gradient_error: Amount
    gradient_limit: Amount
    #: The tensor that came nearest to its limit, or went furthest past it.
    worst: Text
    worst_error: Amount
    worst_limit: Amount


class Energy(Record):
    watts: Positive
    #: What the sensor covers.
    scope: Text


class Rounds(Record):
    #: Of one step, by round.
    seconds: Annotated[list[Positive], Field(min_length=2)]
    steps_per_round: Count

    @computed_field  # type: ignore[prop-decorator]
    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def spread(self) -> float:
        return timing.spread(self.seconds)


class Throughput(Rounds):
    #: With all compiling, tracing and loading of kernels.
    first_step_seconds: Positive
    warm_up_seconds: Amount
    #: The share of the host's cores that other programs took during the rounds.
    other_load: Amount = 0
    energy: Energy | None = None
    #: The medians of earlier timings, which were repeated because other figures contradicted them.
    replaced_seconds: list[Positive] = []

    @property
    def compile_seconds(self) -> float:
        return max(self.first_step_seconds - self.median, 0.0)


class Phases(Record):
    """Seconds, with a wait after each and no loader's workers, so that nothing overlaps."""

    input: Amount
    transfer: Amount
    forward: Positive
    backward: Amount
    optimizer: Amount

    @property
    def step(self) -> float:
        """The phases that the throughput times too."""
        return self.forward + self.backward + self.optimizer


class Pipeline(Record):
    phases: Phases
    #: The rest is absent where the workload has no real data.
    data: Text | None = None
    real: Rounds | None = None
    #: The part of the input phase in which the processor worked.
    input_busy_share: Amount | None = None


class LargestBatch(Record):
    samples: Annotated[int, Field(ge=0, le=10**24)]
    method: Literal["tried", "at least", "estimated"]


class Attempt(Record):
    seed: int
    reached: bool
    seconds: Positive
    epochs: Positive
    accuracy: Amount


class TimeToAccuracy(Record):
    data: Text
    target: Positive
    attempts: Annotated[list[Attempt], Field(min_length=1)]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def seconds(self) -> float | None:
        """The mean without the fastest and the slowest, as in MLPerf. One miss may count as the slowest."""
        times = sorted(each.seconds for each in self.attempts if each.reached)
        dropped = int(len(self.attempts) >= 3)
        kept = len(self.attempts) - dropped
        return statistics.mean(times[dropped:kept]) if len(times) >= kept else None


class Outcome(Record):
    """One workload. Whatever was measured before a failure or an interrupt stays."""

    name: Text
    about: Text
    recipe: Text
    status: Status = "interrupted"
    cause: Text = ""
    batch: Count | None = None
    #: The coarsest of the probes.
    delivered: Text | None = None
    probes: dict[Text, Probe] = {}
    work: Work | None = None
    gate: Gate | None = None
    throughput: Throughput | None = None
    peak_bytes: Count | None = None
    pipeline: Pipeline | None = None
    time_to_accuracy: TimeToAccuracy | None = None
    largest_batch: LargestBatch | None = None
    notes: list[Text] = []

    @model_validator(mode="after")
    def _time_needs_the_gate(self) -> Self:
        checked = self.gate and self.gate.passed and self.batch and self.delivered and self.work
        if self.throughput and not checked:
            raise ValueError("a time counts only with its batch, precision and work, and a passed gate")
        return self

    @computed_field  # type: ignore[prop-decorator]
    @property
    def samples_per_second(self) -> float | None:
        return self.batch / self.throughput.median if self.batch and self.throughput else None


class Result(Record):
    format: str = FORMAT
    version: int = VERSION
    label: Text
    date: Text
    command: Text
    #: False if the run was interrupted.
    complete: bool = False
    host: Host
    device: DeviceFacts
    versions: dict[Text, Text]
    #: Variables that change speed or precision.
    environment: dict[Text, Text]
    settings: Settings
    prices: Prices
    roofline: Roofline | None = None
    workloads: list[Outcome]
    notes: list[Text] = []

    @field_validator("workloads")
    @classmethod
    def _each_once(cls, workloads: list[Outcome]) -> list[Outcome]:
        for name, count in collections.Counter(each.name for each in workloads).items():
            if count > 1:
                raise ValueError(f"{name} is there twice")
        return workloads

    @property
    def has_succeeded(self) -> bool:
        return self.complete and all(outcome.status == "finished" for outcome in self.workloads)


def _parsed(path: Path) -> object:
    with path.open("rb") as file:
        content = file.read(_LARGEST_FILE + 1)
    if len(content) > _LARGEST_FILE:
        raise BadInput(f"{path} is larger than {_LARGEST_FILE >> 20} MiB, which no result file is")
    if not content.strip():
        raise BadInput(f"{path} is empty")
    foreign = f"{path} is not a result of `anygpu bench`: it is not JSON"
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        cut = error.doc.lstrip().startswith("{") and error.doc.count("{") > error.doc.count("}")
        if not (cut or FORMAT in error.doc):
            raise BadInput(foreign) from None
        fault = "is cut off" if cut else f"is damaged ({error.msg})"
        raise BadInput(f"{path} {fault} at line {error.lineno}") from None
    except (ValueError, RecursionError) as error:
        if isinstance(error, UnicodeError) and FORMAT.encode() in content:
            raise BadInput(f"{path} is not in UTF-8; save it so") from None
        raise BadInput(foreign) from None


def read(path: Path) -> Result:
    try:
        fields = _parsed(path)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise BadInput(f'{path} is not a result of `anygpu bench`: it lacks "format": "{FORMAT}"')
    version = fields.get("version")
    if not isinstance(version, int | float) or version < 1:
        raise BadInput(f"{path} is damaged: its format version is {version!r}")
    if version > VERSION:
        raise BadInput(f"{path} has format version {version}, newer than this release's {VERSION}; upgrade anygpu")
    try:
        return Result.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def is_result(path: Path) -> bool:
    """Whether the file is a result, of any version."""
    try:
        fields = _parsed(path)
    except (BadInput, OSError):
        return False
    return isinstance(fields, dict) and fields.get("format") == FORMAT
