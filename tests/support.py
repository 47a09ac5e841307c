"""Shared by the tests."""

import json
import os
import subprocess
import sys
import textwrap

import torch

#: The device as it is; with the GPU schedules and the least that a driver offers; with Ampere's instructions
#: emulated; with 256-bit vectors; and with Hopper's instructions emulated.
NATIVE, MINIMAL, AMPERE, AVX2, HOPPER = (f"anygpu:{index}" for index in range(5))


def results(function, inputs, device, *, gradients=True, dtype=None):
    """The function's outputs on a device, then the gradients of a fixed random weighting of them."""

    def moved(tensor):
        if not tensor.is_floating_point():
            return tensor.to(device, copy=True)
        return tensor.detach().to(device, dtype, copy=True).requires_grad_(gradients)

    leaves = [moved(tensor) for tensor in inputs]
    outputs = function(*leaves)
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    differentiable = [output for output in outputs if output.requires_grad]
    if differentiable:
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randn(output.shape, generator=generator).bfloat16().to(output) for output in differentiable]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        outputs += torch.autograd.grad(differentiable, wanted, weights, materialize_grads=True)
    assert all(output.device == torch.device(device) for output in outputs)
    return [output.detach().cpu() for output in outputs]


def assert_matches_cpu(function, *inputs, device=NATIVE, gradients=True, **tolerances):
    actual, expected = (results(function, inputs, each, gradients=gradients) for each in (device, "cpu"))
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def plant_faults(monkeypatch, starter, child, faults):
    """From now on the module `starter` starts `child`, which commits these faults."""
    monkeypatch.setattr(starter, "CHILD", child)
    monkeypatch.setenv("PLANTED", json.dumps(faults))


def run_python(source, *, timeout=300, **settings):
    """Run a script in a new process, with anygpu's default settings but for `settings`."""
    environment = {name: value for name, value in os.environ.items() if name not in ("ANYGPU_DEVICES", "ANYGPU_STRICT")}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, env=environment | settings, capture_output=True, text=True, timeout=timeout)
