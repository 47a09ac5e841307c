"""Carries Formulas through PyTorch's meta kernels and decompositions, as its symbolic numbers.

A `torch.SymInt` hands each operation to its `node`. PyTorch's own nodes hold SymPy's expressions, which would make a
trace dozens of times slower. The methods here are those that torch/csrc/utils/python_symnode.h calls.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anygpu.lang.formulas import Formula, Tape, applied, combined

_SYMBOLIC: Any = torch.SymInt, torch.SymFloat, torch.SymBool
#: Some meta kernels in C++, such as that of `expand`, refuse symbolic sizes. In this context Python's take their place.
with_symbolic_kernels = torch._C._EnablePythonDispatcher


def _operation(function: Any) -> Callable[..., Any]:
    return lambda *nodes: _Node(function(*(node.number for node in nodes)))


def _is_dense_in(order: Callable[[int], Sequence[int]]) -> Callable[..., Any]:
    """A test of whether the dimensions lie in this order, the fastest first."""

    def is_dense(_: _Node, sizes: Sequence[_Node], strides: Sequence[_Node]) -> _Node:
        expected, dims = 1, order(len(sizes))
        for dim in dims:
            if sizes[dim].number != 1 and strides[dim].number != expected:
                return _Node(False)
            expected *= sizes[dim].number
        return _Node(len(dims) == len(sizes))

    return is_dense


class _Node:
    """A Formula, or a plain number. Comparisons are decided at once, so a truth value is always plain."""

    shape_env = None

    def __init__(self, number: Any) -> None:
        self.number = number

    def is_int(self) -> bool:
        return self.number.__class__ is int

    def is_float(self) -> bool:
        return isinstance(self.number, float)

    def is_bool(self) -> bool:
        return type(self.number) is bool

    def is_symbolic(self) -> bool:
        return isinstance(self.number, Formula)

    def is_constant(self) -> bool:
        return not self.is_symbolic()

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return self.number if type(self.number) is int else None

    def guard_int(self, *_: object) -> Any:
        return self.number.fixed() if self.is_symbolic() else self.number

    def wrap_int(self, number: Any) -> _Node:
        return _Node(number)

    def sym_sum(self, nodes: Sequence[_Node]) -> _Node:
        return _Node(sum(node.number for node in nodes))

    def str(self) -> str:
        return repr(self.number)

    hint = property(guard_int)
    guard_float = guard_bool = guard_or_false = guard_or_true = guard_size_oblivious = guard_int
    expect_true = statically_known_true = bool_ = int_ = guard_int
    wrap_float = wrap_bool = wrap_int
    clone, neg, pos, abs, sym_not = map(_operation, (lambda x: x, operator.neg, operator.pos, abs, operator.not_))
    ceil, floor, trunc = map(_operation, (math.ceil, math.floor, math.trunc))
    add, sub, mul, mod = map(_operation, (operator.add, operator.sub, operator.mul, operator.mod))
    eq, ne, lt, le = map(_operation, (operator.eq, operator.ne, operator.lt, operator.le))
    gt, ge, sym_and, sym_or = map(_operation, (operator.gt, operator.ge, operator.and_, operator.or_))
    and_, or_ = sym_and, sym_or
    floordiv = int_floordiv = _operation(operator.floordiv)
    truediv = float_truediv = int_truediv = _operation(operator.truediv)
    pow = float_pow = pow_by_natural = _operation(operator.pow)
    sym_min, sym_max = map(_operation, (functools.partial(combined, min), functools.partial(combined, max)))
    sym_float = _operation(lambda number: applied(float, number))
    sym_ite = _operation(lambda condition, first, second: first if condition else second)
    is_contiguous = _is_dense_in(lambda rank: range(rank)[::-1])
    is_channels_last_contiguous_2d = _is_dense_in(lambda rank: (1, 3, 2, 0) * (rank == 4))
    is_channels_last_contiguous_3d = _is_dense_in(lambda rank: (1, 4, 3, 2, 0) * (rank == 5))


class _Integer(Formula, torch.SymInt):
    node = property(_Node)


class _Real(Formula, torch.SymFloat):
    node = property(_Node)


def as_formula(value: Any) -> Any:
    """Leaves alone what is not one of PyTorch's symbolic numbers."""
    return value.node.number if isinstance(value, _SYMBOLIC) else value


class SymbolicTape(Tape):
    """Its Formulas pass for PyTorch's symbolic numbers too."""

    def kind(self, value: Any) -> type[Formula]:
        return _Real if isinstance(value, float) else _Integer

    def operand(self, value: Any) -> Any:
        return super().operand(as_formula(value))


class Sized(torch.Tensor):
    """A tensor whose sizes are Formulas to Python code. PyTorch's own symbolic numbers cannot be hashed."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    shape: Any = None
    _strides: tuple[int, ...]
    _offset: int

    @staticmethod
    def of(tensor: torch.Tensor, shape: Sequence[Any] | None = None, strides: Sequence[Any] | None = None) -> Sized:
        if isinstance(tensor, Sized):
            return tensor
        sized = tensor.as_subclass(Sized)
        sized.shape = tuple(map(as_formula, shape or tensor.shape))
        sized._strides = tuple(map(as_formula, strides or tensor.stride()))
        sized._offset = as_formula(tensor.storage_offset())
        return sized

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def storage_offset(self) -> int:
        return self._offset

    def numel(self) -> int:
        return math.prod(self.shape)
