"""The typed statements that tracing records and the printer turns into source."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Literal

from anygpu.lang.dtypes import DType, Number

Space = Literal["global", "local", "private"]
#: The last three have as their detail a name from the matching table in `anygpu.lang.intrinsics`.
Operation = Literal[
    "+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>", "<", "<=", ">", ">=", "==", "!=",
    "copy", "negate", "not", "invert", "multiply_add", "select", "spread", "join", "lanes",
    "convert", "reinterpret", "half_to_float", "float_to_half", "pack_bfloat16", "permute_bytes",
    "load", "address", "cast_pointer", "group_id", "thread_id",
    "function", "atomic", "matrix",
]  # fmt: skip


class KernelError(Exception):
    """A kernel breaks a rule of the language or a limit of its device."""


class Safeguard(Flag):
    """Slower code, for a compiler that gets the usual code wrong."""

    NONE = 0
    #: Vectors are still loaded and stored whole, but computed lane by lane.
    NO_VECTORS = auto()
    NO_OPTIMISATION = auto()


@dataclass(eq=False)
class Scope:
    statements: list[Statement] = field(default_factory=list)
    is_open: bool = True


class Symbol:
    """Something that a statement can name: `width` elements of `dtype`, or a pointer into `space`."""

    space: Space | None = None
    literal: Number | None = None
    block: Scope | None = None

    def __init__(self, dtype: DType, width: int = 1, name: str = "t") -> None:
        self.dtype = dtype
        self.width = width
        self.name = name


@dataclass(eq=False)
class Let:
    result: Symbol
    operation: Operation
    operands: tuple[Symbol, ...]
    detail: object = None
    mutable: bool = False


@dataclass(eq=False)
class Assign:
    variable: Symbol
    value: Symbol


@dataclass(eq=False)
class Array:
    pointer: Symbol
    length: int
    alignment: int


@dataclass(eq=False)
class Store:
    pointer: Symbol
    index: Symbol
    value: Symbol
    aligned: bool


@dataclass(eq=False)
class For:
    counter: Symbol
    start: Symbol
    stop: Symbol
    step: Symbol
    unroll: int | None
    body: Scope
    never_empty: bool


@dataclass(eq=False)
class If:
    condition: Symbol
    body: Scope
    otherwise: Scope | None = None


@dataclass(eq=False)
class Forever:
    body: Scope
    #: How many times to unroll; zero leaves the count to the compiler, and None the whole decision.
    unroll: int | None


@dataclass(eq=False)
class Escapable:
    body: Scope


@dataclass(eq=False)
class Escape:
    """Jumps to the end of a block that encloses it."""

    target: Escapable


@dataclass(eq=False)
class Fence:
    pass


@dataclass(eq=False)
class Prefetch:
    pointer: Symbol


class FreeRegisters:
    pass


@dataclass(eq=False)
class Barrier:
    orders_global: bool


@dataclass(eq=False)
class Assembly:
    """A vendor instruction. `%0`, `%1`, ... name the results, then the updated variables, then the inputs."""

    template: str
    results: tuple[Symbol, ...]
    updated: tuple[Symbol, ...]
    inputs: tuple[Symbol, ...]
    touches_memory: bool


TeamAction = Literal["zeros", "load", "store", "multiply", "get", "set", "meet"]


@dataclass(eq=False)
class Cooperation:
    """What a team does together, as `anygpu.lang.fragments` describes it. Loads and stores begin with their pointer."""

    action: TeamAction
    operands: tuple[Symbol, ...]
    result: Symbol | None
    detail: object


_Hint = Prefetch | FreeRegisters
_Special = Assembly | Cooperation
Statement = Let | Assign | Store | For | If | Forever | Escapable | Escape | Fence | Barrier | _Special | _Hint


@dataclass(eq=False)
class Trace:
    """One kernel's statements, and the arrays that are declared before them."""

    group_size: int
    safeguards: Safeguard = Safeguard.NONE
    body: Scope = field(default_factory=Scope)
    arrays: list[Array] = field(default_factory=list)
    has_barrier: bool = False
    #: The names of those that it calls, each with the type of its result.
    functions: set[tuple[str, DType]] = field(default_factory=set)
    #: Whether the same memory may be written as one type and read as another, which C otherwise rules out.
    puns_types: bool = False
    #: Whether the device has one instruction that rounds two numbers to bfloat16.
    packs_bfloat16: bool = False
    #: The number of this launch's first workgroup, if it is a part of a longer one.
    first_group: Symbol | None = None
    #: What stands in for a barrier, where only part of the workgroup is at work.
    meet: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        self.open_blocks = [self.body]

    def emit(self, statement: Statement, uses: tuple[Symbol, ...] = (), defines: tuple[Symbol, ...] = ()) -> None:
        for symbol in uses:
            if symbol.block is not None and not symbol.block.is_open:
                raise KernelError("a value is used outside the loop or branch that computed it; keep it in a Variable")
        block = self.open_blocks[-1]
        block.statements.append(statement)
        for symbol in defines:
            symbol.block = block

    @contextmanager
    def inside(self, block: Scope) -> Iterator[None]:
        self.open_blocks.append(block)
        yield
        if self.open_blocks.pop() is not block:
            raise KernelError("a traced loop was left by break or return; guard its body with `when` instead")
        block.is_open = False

    def array_bytes(self, space: Space) -> int:
        return sum(array.length * array.pointer.dtype.size for array in self.arrays if array.pointer.space == space)


_current: ContextVar[Trace] = ContextVar("trace")


def current_trace() -> Trace:
    trace = _current.get(None)
    if trace is None:
        raise KernelError("kernel values can be used only while a kernel is traced")
    return trace


@contextmanager
def tracing(group_size: int, safeguards: Safeguard = Safeguard.NONE) -> Iterator[Trace]:
    trace = Trace(group_size, safeguards)
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)
    if len(trace.open_blocks) > 1:
        raise KernelError("a traced loop was left by break or return; guard its body with `when` instead")
