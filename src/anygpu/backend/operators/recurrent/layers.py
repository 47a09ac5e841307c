"""`nn.LSTM`, `nn.GRU` and `nn.RNN` over whole sequences, packed or not.

PyTorch's composite calls several operators at every step. Here a layer is one product for the inputs' gates and one
pass through time, and on the way back one pass and a product for each gradient. The composite still serves what that
cannot: second derivatives, transforms, tensor subclasses, and calls that are wrong.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from anygpu.backend.library import KERNELS, KEY, aten
from anygpu.backend.operators.recurrent import passes
from anygpu.backend.operators.recurrent.packing import descending, unfused
from anygpu.backend.operators.table import DTYPES
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator
from anygpu.families.recurrent import cells
from anygpu.families.recurrent.cells import Cell
from anygpu.families.recurrent.kernel import LAST_SLOT, BackwardRows, ForwardRows
from anygpu.families.recurrent.settings import Pass


class _Parameters[Entry](NamedTuple):
    """A layer's, each for all directions. What the layer lacks is empty."""

    input_weights: Sequence[Entry]
    hidden_weights: Sequence[Entry]
    input_biases: Sequence[Entry]
    hidden_biases: Sequence[Entry]
    projections: Sequence[Entry]

    def flat(self) -> list[Entry]:
        """In PyTorch's order."""
        return [entry for direction in zip(*filter(None, self), strict=True) for entry in direction]

    @property
    def of_stages(self) -> list[Sequence[Entry]]:
        return [*filter(None, (self.hidden_weights, self.projections))]


class _Layer(NamedTuple):
    work: Pass
    has_biases: bool
    steps: int
    #: For packed sequences, as in `Timeline`.
    starts: Tensor | None
    #: PyTorch's composite for one layer, from the sequence, the states and the parameters.
    unfused: Callable[..., Sequence[Tensor]]

    def parted[Entry](self, entries: Sequence[Entry]) -> tuple[Entry, Sequence[Entry], _Parameters[Entry]]:
        """The sequence, the states and the parameters."""
        first = 1 + self.work.cell.states
        count = (len(entries) - first) // self.work.directions
        kinds = [entries[first + kind :: count] for kind in range(count)]
        biases, projections = kinds[2:4] if self.has_biases else ((), ()), kinds[-1] if self.work.projected_size else ()
        return entries[0], entries[1:first], _Parameters(kinds[0], kinds[1], biases[0], biases[1], projections)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([*tensors]) if len(tensors) > 1 else tensors[0]


def _forward(layer: _Layer, tensors: Sequence[Tensor], is_trained: bool) -> tuple[ForwardRows[Tensor], list[Tensor]]:
    """Gives the rows and the final states."""
    work, (sequence, states, parameters) = layer.work, layer.parted(tensors)

    def rows_of(size: int) -> Tensor:
        return sequence.new_empty((*sequence.shape[:-1], work.directions * size))

    bias = _joined(parameters.input_biases) if layer.has_biases else None
    inputs = functional.linear(sequence.flatten(0, -2), _joined(parameters.input_weights), bias)
    kept = (work.cell.kept * work.size, work.state_sizes[0], work.size)[: 1 + len(work.stages)] if is_trained else ()
    rows = ForwardRows(inputs, rows_of(work.state_sizes[0]), *map(rows_of, kept))
    started = passes.run(work, parameters.of_stages, states, parameters.hidden_biases, rows, layer.steps, layer.starts)
    return rows, [state.to(sequence.dtype) for state in started.states]


def _backward(
    layer: _Layer, tensors: Sequence[Tensor], saved: Sequence[Any], gradients: Sequence[Any], needed: Sequence[bool]
) -> list[Tensor | None]:
    work, (sequence, _, parameters) = layer.work._replace(is_backward=True), layer.parted(tensors)
    (kept, previous, unprojected), (of_outputs, *of_finals) = saved, gradients
    flat, directions = sequence.flatten(0, -2), work.directions
    of_inputs = flat.new_empty(len(flat), directions * work.cell.gates * work.size)
    rows = BackwardRows(
        torch.zeros_like(previous) if of_outputs is None else of_outputs.contiguous(),
        kept,
        of_inputs,
        None if work.cell.adds_gates else torch.empty_like(of_inputs),
        torch.empty_like(previous) if work.projected_size else None,
    )
    started = passes.run(work, parameters.of_stages, of_finals, (), rows, layer.steps, layer.starts)
    of_hiddens = of_inputs if rows.of_hiddens is None else rows.of_hiddens

    def of_own_weights(of_results: Any, operands: Tensor) -> Sequence[Tensor]:
        """For weights that multiply something else in each direction."""
        left, right = (each.view(len(flat), directions, -1) for each in (of_results, operands))
        return torch.bmm(left.permute(1, 2, 0), right.transpose(0, 1)).unbind()

    needs_sequence, needs_states, needs = layer.parted(needed)
    formulas: _Parameters[Any] = _Parameters(
        [lambda: (of_inputs.t() @ flat).chunk(directions)],
        [lambda: of_own_weights(of_hiddens, previous)],
        [lambda: of_inputs.sum(0).chunk(directions)],
        [lambda: of_hiddens.sum(0).chunk(directions)],
        [lambda: of_own_weights(rows.of_projected, unprojected)],
    )
    of_parameters = _Parameters(
        *(
            formula() if any(wanted) else [None] * len(wanted)
            for (formula,), wanted in zip(formulas, needs, strict=True)
        )
    )
    of_sequence = (of_inputs @ _joined(parameters.input_weights)).view(sequence.shape) if needs_sequence else None
    of_states = [
        each.to(flat.dtype) if wanted else None for each, wanted in zip(started.states, needs_states, strict=True)
    ]
    if of_states[0] is not None:
        last = started.relays[0][LAST_SLOT, ..., : work.cell.gates * work.size].to(flat.dtype)
        of_states[0] = torch.baddbmm(of_states[0], last, torch.stack([*parameters.hidden_weights]))
    return [of_sequence, *of_states, *of_parameters.flat()]


def _backward_in_steps(
    layer: _Layer, tensors: Sequence[Tensor], gradients: Sequence[Tensor | None], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Computes the layer again with ordinary operators, and has autograd differentiate those."""
    with torch.enable_grad():
        # One tensor may depend on another, and only what reaches each directly belongs here.
        aliases = [tensor.view_as(tensor) for tensor in tensors]
        sequence, states, parameters = layer.parted(aliases)
        results = layer.unfused(sequence, states, parameters.flat())
    used = [gradient is not None for gradient in gradients]
    outputs, inputs, given = (
        [*itertools.compress(*each)] for each in ((results, used), (aliases, needed), (gradients, used))
    )
    found = iter(torch.autograd.grad(outputs, inputs, given, create_graph=torch.is_grad_enabled(), allow_unused=True))
    return [next(found) if wanted else None for wanted in needed]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, *tensors: Tensor) -> tuple[Tensor, ...]:
        rows, finals = _forward(layer, tensors, True)
        ctx.layer = layer
        ctx.save_for_backward(*tensors, rows.kept, rows.previous, rows.unprojected)
        ctx.set_materialize_grads(False)
        return rows.outputs, *finals

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needed, given = ctx.saved_tensors, ctx.needs_input_grad[1:], [g for g in gradients if g is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        with dispatcher.without_autocast():
            if torch.is_grad_enabled() or not dispatcher.are_plain(given):
                return None, *_backward_in_steps(ctx.layer, saved[:-3], gradients, needed)
            # Hooks for saved tensors may give them back in any layout.
            rows = [each if each is None else each.contiguous() for each in saved[-3:]]
            return None, *_backward(ctx.layer, saved[:-3], rows, gradients, needed)


class _Settings(NamedTuple):
    has_biases: bool
    layers: int
    dropout: float
    is_training: bool
    is_bidirectional: bool


def _fitting(
    cell: Cell,
    sequence: Tensor,
    batch: int,
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    settings: _Settings,
) -> Pass | None:
    """The layers' forward pass, if the kernels can serve these tensors."""
    tensors, directions, dtype, device = (
        (*states, *parameters),
        1 + settings.is_bidirectional,
        sequence.dtype,
        sequence.device,
    )
    if not (torch.backends.cudnn.enabled and dispatcher.are_plain((sequence, *tensors)) and sequence.numel()):
        return None
    if not (dtype in DTYPES and dtype.is_floating_point and 0 <= settings.dropout <= 1 and len(states) == cell.states):
        return None
    if any(each.dtype != dtype or each.device != device for each in tensors) or any(each.ndim != 3 for each in states):
        return None
    hidden, size = states[0].shape[2], states[-1].shape[2]
    gates, shapes = cell.gates * size, [(settings.layers * directions, batch, each.shape[2]) for each in states]
    others = [(gates, hidden), *[(gates,)] * (2 * settings.has_biases), *[(hidden, size)] * (hidden != size)]
    expected: list[tuple[int, ...]] = [*shapes]
    for layer in range(settings.layers):
        expected += [(gates, directions * hidden if layer else sequence.shape[-1]), *others] * directions
    if [each.shape for each in tensors] != expected or not all(state.numel() for state in states):
        return None
    return Pass(cell, DTYPES[dtype], directions, batch, size, hidden * (hidden != size))


def _through_layers(
    layer: _Layer, sequence: Tensor, states: Sequence[Tensor], parameters: Sequence[Tensor], settings: _Settings
) -> list[Tensor]:
    """The outputs, and then the final states."""
    count, finals = len(parameters) // settings.layers, []
    initial = zip(*(state.chunk(settings.layers) for state in states), strict=True) if settings.layers > 1 else [states]
    for number, own_states in enumerate(initial):
        if number:
            sequence = functional.dropout(sequence, settings.dropout, settings.is_training)
        tensors = sequence.contiguous(), *own_states, *parameters[number * count : (number + 1) * count]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            sequence, *final = _Recurrence.apply(layer, *tensors)
        else:
            rows, final = _forward(layer, tensors, False)
            sequence = rows.outputs
        finals.append(final)
    return [sequence, *map(_joined, zip(*finals, strict=True))]


def _one_layer(
    op: Operator, sizes: Sequence[Tensor], settings: _Settings, sequence: Tensor, states: Any, parameters: Any
) -> Any:
    own = settings._replace(layers=1, dropout=0.0)
    batch_first = () if sizes else (False,)
    return unfused(op, sequence, *sizes, states if len(states) > 1 else states[0], parameters, *own, *batch_first)


def _padded(op: Operator, cell: Cell, sequence: Tensor, initial: Any, parameters: Sequence[Tensor], *rest: Any) -> Any:
    states, settings, batch_first = (
        [initial] if isinstance(initial, Tensor) else initial,
        _Settings(*rest[:-1]),
        rest[-1],
    )
    work = sequence.ndim == 3 and _fitting(
        cell, sequence, sequence.shape[not batch_first], states, parameters, settings
    )
    if not work:
        return unfused(op, sequence, initial, parameters, *rest)
    layer = _Layer(
        work, settings.has_biases, sequence.shape[batch_first], None, functools.partial(_one_layer, op, (), settings)
    )
    by_time = sequence.transpose(0, 1) if batch_first else sequence
    outputs, *finals = _through_layers(layer, by_time, states, parameters, settings)
    return outputs.transpose(0, 1) if batch_first else outputs, *finals


def _packed(
    op: Operator, cell: Cell, sequence: Tensor, sizes: Tensor, initial: Any, parameters: Any, *rest: Any
) -> Any:
    # The composite reads the sizes as the host's memory.
    states, settings, sizes = [initial] if isinstance(initial, Tensor) else initial, _Settings(*rest), sizes.cpu()
    counts = descending(sizes, sequence) if sequence.ndim == 2 else []
    work = counts and sum(counts) == len(sequence) and _fitting(cell, sequence, counts[0], states, parameters, settings)
    if not work:
        return unfused(op, sequence, sizes, initial, parameters, *rest)
    starts = torch.tensor([*itertools.accumulate([0, 0, *counts, 0])], device="cpu").to(sequence.device)
    layer = _Layer(
        work, settings.has_biases, len(counts), starts, functools.partial(_one_layer, op, (sizes,), settings)
    )
    return tuple(_through_layers(layer, sequence, states, parameters, settings))


for _packet, _cell in {
    aten.lstm: cells.LSTM,
    aten.gru: cells.GRU,
    aten.rnn_tanh: cells.TANH,
    aten.rnn_relu: cells.RELU,
}.items():
    for _op, _serve in ((_packet.input, _padded), (_packet.data, _packed)):
        KERNELS.update({(_op, key): functools.partial(_serve, _op, _cell) for key in (KEY, "Autograd" + KEY)})
