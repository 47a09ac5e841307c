"""The default step of Adam and AdamW as one operator.

PyTorch's `foreach` form is eight calls on thirteen lists, with a temporary for each parameter, and passes over memory
three times as often. Unlike with `fused=True`, the step counters stay on the host, so an optimizer's state is the same.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from anygpu.backend import eager
from anygpu.backend.library import NAME
from anygpu.backend.operators import functions
from anygpu.backend.operators.optimizers import adam_step, entries_of, update_of, with_decay
from anygpu.backend.operators.table import Call, Operand, lowers
from anygpu.backend.patches.registry import FIRST_USE, wrap
from anygpu.backend.private import dispatcher
from anygpu.backend.private.compilation import hide_from_dynamo
from anygpu.compiler.combines import multiply
from anygpu.compiler.graph import EXPENSIVE
from anygpu.lang.values import Value

torch.library.define(
    f"{NAME}::adam_",
    "(Tensor(a!)[] parameters, Tensor[] gradients, Tensor(b!)[] means, Tensor(c!)[] squares, bool maximize, float kept,"
    " float decay, float mean_weight, float beta2, float square_weight, float size, float correction, float eps) -> ()",
)
_OP = torch.ops.anygpu.adam_.default
_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def _average_square(average: Value, sample: Value, beta: Value, weight: Value) -> Value:
    return average * beta + weight * sample * sample


@lowers(_OP, late_floats=True, meta=lambda *_: None)
def _lower(call: Call, *arguments: Any) -> None:
    """The host works out each factor in double precision, as PyTorch does."""
    numbers: tuple[Operand, ...] = arguments[5:]
    kept, decay, mean_weight, beta2, square_weight, size, correction, eps = numbers
    for tensors in entries_of(list(call.meta_args[:4])):
        parameter, gradient, mean, square = tensors
        update = update_of(call, tensors, None)
        sample = update.computed(with_decay, update.gradient(gradient, None, arguments[4]), parameter, decay)
        update.store(mean, update.computed(functions.interpolate, mean, sample, mean_weight))
        update.store(square, update.computed(_average_square, square, sample, beta2, square_weight))
        start = update.computed(multiply, parameter, kept)
        update.store(parameter, update.computed(adam_step, start, mean, square, size, correction, eps, cost=EXPENSIVE))


@torch.library.impl(_OP.name(), "cpu")
def _refuse(*arguments: Any) -> None:
    """A call that the lowering does not serve comes here to be explained."""
    raise RuntimeError("Adam's averages must be floating-point tensors with the shape of their parameter")


_update = eager.kernel_for(_OP)


def _stepped(lists: tuple[list[Tensor], ...], options: dict[str, Any]) -> bool:
    """Takes the step if it is of the usual kind, and tells whether it did."""
    parameters, gradients, means, squares, _, counters = lists
    numbers = [options[name] for name in ("lr", "beta1", "beta2", "weight_decay", "eps")]
    if any(options[name] for name in ("amsgrad", "capturable", "differentiable")) or not parameters:
        return False
    if options["grad_scale"] is not None or options["found_inf"] is not None:
        return False
    if not (all(isinstance(each, int | float) for each in numbers) and all(each.is_cpu for each in counters)):
        return False
    if not dispatcher.are_plain(itertools.chain(parameters, gradients, means, squares)):
        return False
    counts = set(map(Tensor.item, counters))
    if len(counts) > 1 or len(set(map(Tensor.get_device, parameters))) > 1:
        return False
    if not _DTYPES.issuperset([each.dtype for each in parameters]):
        return False
    (rate, beta1, beta2, decay, eps), count = map(float, numbers), counts.pop() + 1
    shrinking = (1 - rate * decay, 0.0) if options["decoupled_weight_decay"] else (1.0, decay)
    weights, sizes = (1 - beta1, beta2, 1 - beta2), (rate / (1 - beta1**count), (1 - beta2**count) ** 0.5)
    _update(parameters, gradients, means, squares, bool(options["maximize"]), *shrinking, *weights, *sizes, eps)
    increment_version([*parameters, *means, *squares])
    # With a plain number, each counter would get a tensor of its own to hold that.
    torch._foreach_add_(counters, torch.ones((), device="cpu"), alpha=1)
    return True


hide_from_dynamo(_stepped)


@wrap("torch.optim.adam", "_multi_tensor_adam", FIRST_USE)
def _step(theirs: Callable[..., None], *lists: list[Tensor], **options: Any) -> None:
    """Takes the default step of Adam and AdamW on the device as one operator, in place of eight."""
    if torch.compiler.is_compiling() or len(lists) != 6 or not _stepped(lists, options):
        theirs(*lists, **options)
