"""Variables, loops, branches and barriers. Python's own `for` and `if` run while tracing, so they unroll."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from anygpu.lang import ir
from anygpu.lang.dtypes import DType, int32
from anygpu.lang.values import Int, Operand, Value, as_value, let, literal, unify


class Variable(ir.Symbol):
    """A value that changes, and so can carry a result out of a loop or branch."""

    def __init__(self, initial: Operand, name: str = "variable") -> None:
        value = as_value(initial)
        super().__init__(value.dtype, value.width, name)
        ir.current_trace().emit(ir.Let(self, "copy", (value,), mutable=True), (value,), (self,))

    def get(self) -> Value:
        return let(self.dtype, self.width, "copy", self)

    def set(self, operand: Operand) -> None:
        value = as_value(operand, self.dtype).spread(self.width)
        if value.dtype is not self.dtype:
            raise ir.KernelError(f"cannot assign {value.dtype} to the {self.dtype} variable {self.name}")
        ir.current_trace().emit(ir.Assign(self, value), (self, value))


def loop(
    start: Int, stop: Int, step: Int = 1, *, name: str = "i", unroll: int | None = None, never_empty: bool = False
) -> Iterator[Value]:
    """A loop that runs on the device. Its body is traced once; `stop` is read once.

    Say `never_empty` of loops with barriers where it is true: PoCL compiles all that follows once more for each
    barrier that might be skipped.
    """
    bounds = unify(start, stop, step)
    counter, body = Value(bounds[0].dtype, name=name), ir.Scope()
    counter.block = body
    trace = ir.current_trace()
    trace.emit(ir.For(counter, bounds[0], bounds[1], bounds[2], unroll, body, never_empty), tuple(bounds))
    with trace.inside(body):
        yield counter


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    value = as_value(condition)
    if value.width != 1:
        raise ir.KernelError("a branch needs a scalar condition; use `where` for vectors")
    if value.literal:
        yield
        return
    branch = ir.If(value, ir.Scope())
    trace = ir.current_trace()
    trace.emit(branch, (value,))
    with trace.inside(branch.body):
        yield


@contextmanager
def otherwise() -> Iterator[None]:
    trace = ir.current_trace()
    previous = trace.open_blocks[-1].statements[-1:]
    if not (previous and isinstance(previous[0], ir.If) and previous[0].otherwise is None):
        raise ir.KernelError("`otherwise` must directly follow a `when` on a traced condition")
    previous[0].otherwise = ir.Scope()
    with trace.inside(previous[0].otherwise):
        yield


def barrier(*, orders_global: bool = False) -> None:
    """Wait for the workgroup, and order its accesses to local memory; to global memory too, if asked."""
    trace = ir.current_trace()
    trace.has_barrier = True
    if trace.meet:
        trace.meet()
    else:
        trace.emit(ir.Barrier(orders_global))


@contextmanager
def among_first(count: int, meet: Callable[[], None]) -> Iterator[None]:
    """For code that only the first `count` work-items run: they count as the workgroup, and `meet` as its barrier."""
    trace = ir.current_trace()
    whole, trace.group_size, trace.meet = trace.group_size, count, meet
    yield
    trace.group_size, trace.meet = whole, None


def free_registers() -> None:
    """A hint for CPUs with few vector registers: keep none across this point.

    LLVM otherwise holds on to constants from outer loops, and spills the sums of the innermost one instead.
    """
    ir.current_trace().emit(ir.FreeRegisters(), ())


def group_id() -> Value:
    within, first = let(int32, 1, "group_id"), ir.current_trace().first_group
    return within if first is None else let(int32, 1, "+", within, first)


def group_size() -> int:
    return ir.current_trace().group_size


def thread_id() -> Value:
    """This work-item's place in its workgroup."""
    return literal(0, int32) if group_size() == 1 else let(int32, 1, "thread_id")


def assembly(
    template: str,
    *inputs: ir.Symbol,
    results: Sequence[DType] = (),
    updated: Sequence[Variable] = (),
    touches_memory: bool = False,
) -> list[Value]:
    """One inline PTX instruction."""
    values = [Value(dtype) for dtype in results]
    statement = ir.Assembly(template, tuple(values), tuple(updated), inputs, touches_memory)
    ir.current_trace().emit(statement, (*inputs, *updated), tuple(values))
    return values
