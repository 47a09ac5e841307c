"""Runs one case, an OpInfo in one dtype under one check, on the device and on the CPU."""

import functools
import os
import re
import traceback
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from anygpu.runtime import discovery

from .results import VERDICTS, Outcome
from .rules import rules_for
from .samples import copied, samples_of, spread, tensors_of, transformed, widened
from .tolerances import compare


class _Draws(TorchDispatchMode):
    """Sees whether random numbers are drawn, even where an OpInfo then restores the generator."""

    happened = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = torch.get_rng_state()
        result = op(*args, **kwargs or {})
        self.happened |= torch.Tag.nondeterministic_seeded in op.tags and not before.equal(torch.get_rng_state())
        return result


def _on_cpu(value):
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _gradients(outputs, inputs):
    """Of a fixed random weighting of the outputs. The weights are exact in every dtype."""
    outputs = [each for each in tree_leaves(outputs) if isinstance(each, torch.Tensor) and each.requires_grad]
    outputs = [each if each.layout == torch.strided else each.to_dense() for each in outputs]
    inputs = [each for each in inputs if each.requires_grad]
    if not outputs:
        return []
    generator, weights = torch.Generator().manual_seed(1), []
    for output in outputs:
        real, imaginary = torch.randn(2, *output.shape, generator=generator).bfloat16().float()
        weights.append((torch.complex(real, imaginary) if output.is_complex() else real).to(output.dtype))
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


class _Trial:
    def __init__(self, op, case, sample, rules):
        self.op, self.case, self.sample, self.rules = op, case, sample, rules

    def call(self, sample, device):
        function = self.op.inplace_variant if self.case.check == "in-place" else self.op
        options = {"device": device} if self.op.is_factory_function and "out" not in sample.kwargs else {}
        if self.case.check == "out":
            plain = copied(sample, "cpu")
            like = self.op(plain.input, *plain.args, **plain.kwargs)
            out = tree_map_only(torch.Tensor, lambda each: torch.empty(0, dtype=each.dtype, device=device), like)
            options["out"] = tuple(out) if isinstance(out, tuple) else out
        sample = copied(sample, device, [position for rule in self.rules for position in rule.on_host])
        return function(sample.input, *sample.args, **options | sample.kwargs), sample

    def observe(self, sample, device):
        """The results on the CPU, then the gradients or, since operators may update them, the inputs."""
        result, sample = self.call(sample, device)
        if device != "cpu":
            torch.anygpu.synchronize(device)
        result = tree_map_only(torch.Tensor, _on_cpu, result)
        for canonical in (rule.canonical for rule in self.rules if rule.canonical):
            result = canonical(result, transformed(sample, _on_cpu))
        others = tensors_of(sample)
        if self.case.check == "gradients":
            others = _gradients(sample.output_process_fn_grad(result), others)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree_leaves((result, others)))

    @functools.cached_property
    def exact(self):
        try:
            return self.observe(widened(self.sample), "cpu")
        except (RuntimeError, TypeError):
            return None

    def is_random(self):
        if not any(rule.random for rule in self.rules):
            return False
        with _Draws() as draws:
            self.call(self.sample, "cpu")
        return draws.happened

    def check_values(self, device):
        expected, actual = self.observe(self.sample, "cpu"), self.observe(self.sample, device)
        assert len(actual) == len(expected), f"{len(actual)} results for {len(expected)}"
        if self.is_random():
            actual, expected = tree_map_only(torch.Tensor, torch.zeros_like, (actual, expected))
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            try:
                compare(self.op, *pair, lambda position=position: self.exact and self.exact[position])
            except AssertionError as error:
                raise AssertionError(f"result {position}: {error}") from None

    def check_error(self, device, expected):
        try:
            self.observe(self.sample, device)
        except expected.error_type as error:
            if _is_refusal(error):
                raise
            is_worded = any(rule.own_message for rule in self.rules) or re.search(expected.error_regex, str(error))
            assert is_worded, f"says '{error}' for '{expected.error_regex}'"
            return
        raise AssertionError(f"does not raise '{expected.error_regex}'")

    def can_be_judged(self, error, device):
        """A few of PyTorch's samples fail on the CPU too, or raise their error only on CUDA."""
        if any(rule.skip for rule in self.rules):
            return False
        if not _can_hold(device, tensors_of(self.sample)):
            return False
        try:
            expected = self.observe(self.sample, "cpu")
        except Exception as raised:
            return bool(error and isinstance(raised, error.error_type) and re.search(error.error_regex, str(raised)))
        return error is None and _can_hold(device, expected)


def _can_hold(device, values):
    """A device without float64 rightly refuses a sample that has it as an input or as a result."""
    is_wide = any(torch.is_tensor(each) and each.dtype in (torch.float64, torch.complex128) for each in values)
    return not is_wide or torch.anygpu.get_device_properties(device).has_float64


def _is_refusal(error):
    return isinstance(error, NotImplementedError) and "ANYGPU_STRICT" in str(error)


def _verdict(check, verbose, *, strict=True):
    try:
        with mock.patch.dict(os.environ, ANYGPU_STRICT=str(int(strict))):
            check()
        return "native", ""
    except Exception as error:
        if strict and _is_refusal(error):
            verdict, detail = _verdict(check, verbose, strict=False)
            refused = str(error).partition("kernel for ")[2].partition(", and ANYGPU")[0]
            return ("fallback", refused) if verdict == "native" else (verdict, detail)
        if verbose:
            traceback.print_exc()
        if isinstance(error, AssertionError):
            return "wrong", str(error)
        return "raises", f"{type(error).__name__}: {error} {error.__cause__ or ''}"


def _name_of(device):
    found = discovery.describe(torch.device(device).index or 0)
    return f"{found.platform} {found.driver}" + (f", under the profile {found.profile}" if found.profile else "")


def judge(op, case, device, cap, verbose):
    """The worst verdict of the case's samples. It stops at the first that fails."""
    rules, samples = rules_for(case), samples_of(op, case)
    worst, detail, judged = "native", "", 0
    for number in spread(len(samples), None if case.check == "errors" else cap):
        sample, error = samples[number]
        trial = _Trial(op, case, sample, [rule for rule in rules if not rule.where or rule.where(sample)])
        if not trial.can_be_judged(error, device):
            continue
        judged += 1
        check = functools.partial(trial.check_error, expected=error) if error else trial.check_values
        verdict, said = _verdict(functools.partial(check, device), verbose)
        if VERDICTS.index(verdict) > VERDICTS.index(worst):
            worst, detail = verdict, f"{' '.join(said.split())[:400]} [sample {number}]"
        if verdict in ("raises", "wrong"):
            if verbose:
                print(sample)
            break
    return Outcome(worst if judged else "skipped", judged, len(samples), detail, cap, _name_of(device))
