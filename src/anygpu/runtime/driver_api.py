"""What the runtime needs of a driver API. Each API has a package here, and an entry in `drivers.APIS`.

An API makes the calls and nothing more. When to batch, wait, retry, cache or give up is decided above it.
Buffers and programs are its own objects, which the runtime only hands back.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from anygpu.lang.dialects.printer import Printer
from anygpu.lang.dtypes import DType
from anygpu.lang.kernel import KernelCall

if TYPE_CHECKING:
    from anygpu.runtime.description import Description
    from anygpu.runtime.launch import Launch

#: Launches that the driver has yet to take, each list with the frame that holds its arguments.
type Waiting = deque[tuple[list[Launch], list[Any]]]
type AfterEach = Callable[[Launch], None] | None


class Effort(Enum):
    """How much a compiler optimises. The values end the keys of cached programs."""

    FULL = ""
    #: For a GPU's schedules on a CPU, which are run to check them. A driver may trade their speed for its own.
    HASTY = " in haste"
    NONE = " unoptimised"


class Event(Protocol):
    """The end of one command. It keeps alive the host's memory that the command uses."""

    def wait(self) -> None: ...


class Kernel(Protocol):
    source: str
    #: Those that it calls, as in `Trace`. The runtime sets this.
    functions: frozenset[tuple[str, DType]]

    def bind(self, call: KernelCall, places: Mapping[Any, int], constants: list[Any]) -> Any:
        """The `binding` of a `Launch`, which explains the arguments."""


class Queue(Protocol):
    """Runs commands in order. Only one thread uses it to launch at a time."""

    #: Whether its commands can overtake those of the device's other queues.
    runs_beside_others: bool

    def launch(self, waiting: Waiting, events: list[Event], after_each: AfterEach) -> None:
        """Take all that waits, and append an event for each launch.

        After any error, Ctrl-C included, the first entry holds exactly those of its launches that were not taken.
        """

    def launch_together(self, waiting: Waiting, events: list[Event], after_each: AfterEach) -> None:
        """As `launch`, but none starts until all are taken."""

    def note_shared_block(self, launches: Sequence[Launch], extents: Mapping[int, range]) -> None:
        """These always run in a row, with a block to themselves. The buffers at these places are its given bytes."""

    def write(self, buffer: Any, offset: int, data: np.ndarray, *, wait: bool) -> Event: ...

    def read(self, buffer: Any, offset: int, into: np.ndarray, *, wait: bool, after: Event | None = None) -> Event:
        """`after` may belong to another queue."""

    def copy(self, source: Any, source_offset: int, target: Any, target_offset: int, size: int) -> Event: ...

    def marker(self) -> Event: ...

    def flush(self) -> None:
        """Start what is queued."""

    def finish(self) -> None: ...

    def create_buffer(self, size: int) -> Any:
        """A buffer whose memory exists already, so that a refusal comes now."""

    def create_pinned(self, size: int) -> np.ndarray:
        """Host bytes that a copy engine can reach."""


class Driver(Protocol):
    """An open device."""

    #: What its calls raise, and those of its queues and events.
    Error: type[Exception]
    dialect: type[Printer]
    #: All that decides a binary besides its source.
    target: str

    def create_queue(self, *, timed: bool = False) -> Queue: ...

    def note_block(self, buffer: Any, start: int, stop: int) -> None:
        """This range is now one block. A command that is given an offset into a block uses no other block's bytes."""

    def compile(self, source: str, effort: Effort) -> tuple[Any, bytes]:
        """A program, and a binary that `load` takes. Both raise BuildError."""

    def load(self, binary: bytes) -> Any: ...

    def kernel(self, program: Any, name: str, source: str) -> Kernel: ...

    def group_limit(self, kernel: Any) -> int | None:
        """The largest workgroup that this kernel can run in, if that may be less than the device's."""

    def status(self, event: Any) -> int:
        """Positive while the command is pending, zero once it is done, and negative if it was aborted."""

    def times(self, event: Any, origin: Any) -> tuple[float, float]:
        """On a timed queue: the seconds from the start of `origin` to that of the command, and those that it took."""

    def is_shortage(self, error: Exception) -> bool:
        """Whether a command found no memory, provided that the device still works."""

    def is_fatal(self, error: Exception) -> bool:
        """Whether the error concerns commands that the driver had accepted."""


class Api(Protocol):
    """Finds driver libraries. Only the last two functions may load any."""

    def installed(self) -> list[str]: ...

    def embedded(self) -> str | None:
        """A CPU driver that comes with anygpu."""

    def fingerprint(self, library: str) -> str:
        """Changes when the library may have."""

    def load(self, library: str) -> None:
        """Raises OSError if the library cannot be loaded."""

    def describe(self, libraries: Sequence[str]) -> list[Description]:
        """The devices of these libraries. A process asks once."""
