"""When two results agree. Each way to agree is one that PyTorch's own tests use."""

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.opinfo.core import DecorateInfo

#: What `test_compare_cpu` in PyTorch's test_ops.py allows between CUDA and the CPU, as both `rtol` and `atol`.
_BETWEEN_DEVICES = 1e-3


def _tolerance(op, dtype):
    """The default of `assert_close`, or the widest that the OpInfo states for the dtype."""
    rtol, atol = default_tolerances(dtype)
    for entry in op.decorators if rtol else ():
        for override in entry.decorators if isinstance(entry, DecorateInfo) else [entry]:
            if isinstance(override, toleranceOverride) and dtype in override.d:
                rtol, atol = max(rtol, override.d[dtype].rtol), max(atol, override.d[dtype].atol)
            elif isinstance(override, precisionOverride) and dtype in override.d:
                atol = max(atol, override.d[dtype])
    return {"rtol": rtol, "atol": atol}


def _is_as_accurate(actual, expected, exact, tolerance):
    """As in test_decomp.py: no further from the result in double precision than the CPU's is, within the tolerance."""
    if exact is None or exact.shape != actual.shape or actual.layout != torch.strided:
        return False
    actual, expected = actual.to(exact.dtype), expected.to(exact.dtype)
    allowed = tolerance["atol"] + (expected - exact).abs().nan_to_num(0, 0, 0).max().item()
    near_exact = torch.isclose(actual, exact, tolerance["rtol"], allowed, equal_nan=True)
    return bool((near_exact | torch.isclose(actual, expected, equal_nan=True, **tolerance)).all())


def compare(op, actual, expected, find_exact):
    """Raises AssertionError unless they agree. Returns whether that took the wide tolerance between devices."""
    if not isinstance(expected, torch.Tensor):
        assert actual == expected or (actual != actual and expected != expected), f"{actual} is not {expected}"
        return False
    tolerance = _tolerance(op, expected.dtype)
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    except AssertionError:
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or not tolerance["rtol"]:
            raise
        if _is_as_accurate(actual, expected, find_exact(), tolerance):
            return False
        if expected.dtype in (torch.float64, torch.complex128):
            raise
        wide = {name: max(value, _BETWEEN_DEVICES) for name, value in tolerance.items()}
        torch.testing.assert_close(actual, expected, equal_nan=True, **wide)
        return True
    return False
