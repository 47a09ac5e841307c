"""Runs a program on a device, eagerly, fused and compiled, and compares all that a user could see with the CPU's."""

import itertools
import re
from typing import NamedTuple

import torch
import torch._dynamo
import torch._functorch.config

from .deferral import fusing_at_once, undeferred
from .disturbances import disturbed
from .program import defined
from .referee import Referee, Undefined, overlap

MODES = "eager", "fused", "compiled"


class Difference(NamedTuple):
    #: "results", "inputs", "storages", "gradients", "sharing", "draws", "raises", or "no error"
    aspect: str
    detail: str


class Outcome(NamedTuple):
    #: "same", "differs", "refused" by PyTorch's tracing on the CPU too, or "undefined" with the device's draws
    verdict: str
    mode: str = ""
    difference: Difference | None = None
    #: What `backend="aot_eager"` makes of the program on the CPU.
    tracing: str = ""

    def __str__(self):
        if not self.difference:
            return self.verdict
        tracing = f" (PyTorch's own tracing {self.tracing})" if self.tracing else ""
        return f"{self.verdict}, {self.mode}: {': '.join(self.difference)}{tracing}"


def is_fault(error):
    """Whether it reports a bad index or a division by zero."""
    pattern = "out of (bounds|range)|ZeroDivision|division by zero"
    return isinstance(error, RuntimeError | IndexError) and bool(re.search(pattern, str(error)))


class _Seen(NamedTuple):
    """What one call left behind: copies of its tensors by label, and which of them share memory. Or its error."""

    tensors: dict
    sharing: set
    error: Exception | None = None


def _earlier_fault(device):
    """A fault comes at the next wait, so the program may have gone on to an error that the CPU never reaches."""
    try:
        torch.anygpu.synchronize(device)
    except RuntimeError as fault:
        return fault


def _observe(call, function, device, referee=None):
    try:
        if referee:
            with referee:
                groups = call(function, device)
        else:
            groups = call(function, device)
        tensors = {(group, at): each for group, members in groups.items() for at, each in enumerate(members)}
        copies = {label: each.detach().to("cpu", copy=True) for label, each in tensors.items()}
        if device != "cpu":
            torch.anygpu.synchronize(device)
    except Undefined:
        raise
    except Exception as error:
        return _Seen({}, set(), (device != "cpu" and _earlier_fault(device)) or error)
    for each in tensors.values() if referee else ():
        referee.check_read(each)
    pairs = itertools.combinations([label for label in tensors if label[0] != "storages"], 2)
    return _Seen(copies, {(first, second) for first, second in pairs if overlap(tensors[first], tensors[second])})


def _reference(program, call, function):
    referee = Referee()
    expected = _observe(call, function, "cpu", referee)
    if expected.error and not (is_fault(expected.error) and any(each.raises for each in program.statements)):
        raise Undefined(str(expected.error))
    return expected, referee.tolerance


def _calls(program, namespace):
    return [namespace[f"call_{number}"] for number in range(len(program.calls))]


def is_well_defined(program):
    namespace = defined(program.source())
    try:
        for call in _calls(program, namespace):
            _reference(program, call, namespace["program"])
    except Undefined:
        return False
    return True


def _named(label):
    return f"{label[0]}[{label[1]}]"


def _described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _compare(actual, expected, tolerance):
    if actual.error or expected.error:
        if not actual.error:
            return Difference("no error", f"the CPU raises {_described(expected.error)}")
        return None if expected.error and is_fault(actual.error) else Difference("raises", _described(actual.error))
    for label, right in expected.tensors.items():
        got = actual.tensors[label]
        if (got.shape, got.dtype) != (right.shape, right.dtype):
            return Difference(label[0], f"{_named(label)} is {got.dtype} {got.shape}, not {right.dtype} {right.shape}")
        wrong = ~((got - right).abs() <= tolerance) if tolerance and right.is_floating_point() else got != right
        wrong &= ~(got.isnan() & right.isnan())
        if wrong.any():
            values = f"{got[wrong][:4].tolist()}, not {right[wrong][:4].tolist()}"
            return Difference(label[0], f"{int(wrong.sum())} of {wrong.numel()} in {_named(label)}, such as {values}")
    for pair in sorted(actual.sharing ^ expected.sharing):
        verb = "share" if pair in actual.sharing else "do not share"
        return Difference("sharing", f"{' and '.join(map(_named, pair))} {verb} memory")
    return None


def _dependence(draws):
    """Finds repetition that chance would bring less than once in a million programs."""
    # What dropout leaves is 0, or at least 2. A normal draw is seldom as large, so a few numbers may go unchecked.
    is_mask = [bool(((each == 0) | (each == 1) | (each >= 2)).all()) for each in draws]
    masks = [each != 0 for each, flag in zip(draws, is_mask, strict=True) if flag and each.numel() >= 30]
    if any(mask.all() or not mask.any() for mask in masks):
        return Difference("draws", "a mask is constant")
    if any(first.equal(second) for first, second in itertools.combinations(masks, 2)):
        return Difference("draws", "two masks are equal")
    numbers = [
        number for each, flag in zip(draws, is_mask, strict=True) if not flag for number in each.flatten().tolist()
    ]
    if (repeated := len(numbers) - len(set(numbers))) > 1 + len(numbers) // 10:
        return Difference("draws", f"{repeated} of {len(numbers)} numbers repeat")
    return None


class Trial:
    """One program in one mode. `backend` is that of `torch.compile`, or None for eager mode."""

    def __init__(self, program, device, backend=None):
        self._program, self._device = program, device
        self._namespace = defined(program.source())
        self.function = self._namespace["program"]
        if backend:
            self.function = torch.compile(self.function, backend=backend, fullgraph=True, dynamic=program.dynamic)

    def _run(self, call):
        """What the call left behind, and the draws of each of its passes."""
        program, passes = self._program, []

        def recording(*inputs):
            results = self.function(*inputs)
            drawn = [each.detach().to("cpu", copy=True) for each in results[len(program.results) :]]
            passes.append(dict(zip(program.draws, drawn, strict=True)))
            return results

        with torch._functorch.config.patch(activation_memory_budget=program.budget):
            return _observe(call, recording, self._device), passes

    def difference(self):
        """The first, if any. Raises `Undefined` if the program is, with the numbers that the device drew."""
        program, draws = self._program, []
        for number, call in enumerate(_calls(program, self._namespace)):
            actual, passes = self._run(call)
            function = self._namespace["program"]
            if program.draws and not actual.error:
                draws += [each for drawn in passes for each in drawn.values()]
                function = lambda *inputs, passes=passes: self._namespace["replay"](passes.pop(0), *inputs)  # noqa: E731
            if difference := _compare(actual, *_reference(program, call, function)):
                return difference._replace(detail=f"call {number}: {difference.detail}")
        return _dependence(draws)


def _fused_difference(program, device):
    """Fused at first sight and disturbed, a program must give the CPU's values, and the bits of its unfused run."""
    trial, plain = Trial(program, device), Trial(program, device)
    trial.function = defined(disturbed(program).source())["program"]
    with fusing_at_once():
        if difference := trial.difference():
            return difference
    for call in _calls(program, defined(program.source())):
        seen = []
        for way, function in ((fusing_at_once, trial.function), (undeferred, plain.function)):
            torch.manual_seed(0)
            with way():
                seen.append(_observe(call, function, device))
        if difference := _compare(*seen, tolerance=0):
            return difference._replace(detail=f"beside the unfused run, {difference.detail}")
    return None


def judge(program, device, modes=MODES):
    for mode in modes:
        try:
            trial = Trial(program, device, "anygpu" if mode == "compiled" else None)
            difference = _fused_difference(program, device) if mode == "fused" else trial.difference()
        except Undefined:
            return Outcome("undefined")
        if difference and mode != "compiled":
            return Outcome("differs", mode, difference)
        if difference:
            return _beside_tracing(program, difference)
    return Outcome("same")


def _beside_tracing(program, difference):
    try:
        theirs = Trial(program, "cpu", "aot_eager").difference()
    except Undefined:
        return Outcome("differs", "compiled", difference)
    if not theirs:
        return Outcome("differs", "compiled", difference, "is right")
    if theirs.aspect != "raises":
        return Outcome("differs", "compiled", difference, "is wrong too")
    # The call's number and the class of the error. The rest names the device and the backend.
    is_alike = difference.aspect == "raises" and difference.detail.split(":")[:2] == theirs.detail.split(":")[:2]
    return Outcome("refused" if is_alike else "differs", "compiled", difference, "raises")
