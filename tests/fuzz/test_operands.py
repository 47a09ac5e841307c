"""Operators on tensors of any shape, strides, offset and dtype, with special values, give what the CPU gives."""

import math

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import MINIMAL, NATIVE

#: With small whole numbers, sums and products are exact in any order, so no tolerance hides anything.
OPERATORS = {
    "add": torch.add,
    "mul": torch.mul,
    "maximum": torch.maximum,
    "compare": torch.le,
    "select": lambda x, y: torch.where(x != 0, x, y),
    "copy": lambda x, y: x.copy_(y),
    "update": lambda x, y: x.mul_(y.to(x.dtype)),
    "sum": lambda x, y: x.sum(-1, dtype=torch.float32),
    "peak": lambda x, y: x.max(0),
    "running total": lambda x, y: x.cumsum(0, dtype=torch.float32),
    "sort": lambda x, y: x.sort(stable=True),
    "join": lambda x, y: torch.cat([x, x.flip(0)], -1),
    "product": lambda x, y: x.float() @ x.float().transpose(0, -1).reshape(x.shape[-1], -1),
}
FLOATS = torch.float32, torch.float16, torch.bfloat16
DTYPES = (*FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, -0.0])


@st.composite
def layouts(draw, shape, dtypes, may_repeat):
    """A storage, and the arguments of `as_strided`: dimensions in any order, with gaps, and perhaps repeated."""
    strides, length = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = (
            length * draw(st.sampled_from([1, 1, 2, 3] + [0] * may_repeat)) + draw(st.booleans()) * length // 2
        )
        length += strides[dim] * max(shape[dim] - 1, 0)
    offset, dtype = draw(st.integers(0, 5)), draw(st.sampled_from(dtypes))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = torch.randint(-4, 5, (offset + length + 9,), generator=generator).to(dtype)
    if dtype.is_floating_point:
        places = torch.randint(len(values), (draw(st.integers(0, 8)),), generator=generator)
        values[places] = SPECIAL[places % 4].to(dtype)
    return values, (shape, strides, offset)


@st.composite
def cases(draw):
    name = draw(st.sampled_from(sorted(OPERATORS)))
    extents = st.sampled_from([5, 1, 2, 16, 17, 33] + [0] * (name not in ("peak", "product")))
    shape = draw(st.lists(extents, min_size=1, max_size=3))
    broadcast = [draw(st.sampled_from([extent, 1])) for extent in shape[draw(st.integers(0, len(shape))) :]]
    is_written = name in ("copy", "update")
    first = draw(layouts(shape, DTYPES, may_repeat=not is_written))
    # C leaves open what becomes of NaN, or of a negative number, in an integer type.
    others = DTYPES[len(FLOATS) :] if is_written and not first[0].is_floating_point() else DTYPES
    return name, first, draw(layouts(broadcast, others, may_repeat=True))


def check(device, name, *operands):
    def outcome(device):
        storages = [values.to(device, copy=True) for values, _ in operands]
        views = (storage.as_strided(*layout) for storage, (_, layout) in zip(storages, operands, strict=True))
        return OPERATORS[name](*views), storages

    torch.testing.assert_close(outcome(device), outcome("cpu"), rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize(
    ("device", "count"),
    [
        pytest.param(NATIVE, 80, marks=pytest.mark.slow),
        pytest.param(MINIMAL, 30, marks=pytest.mark.slow),
        pytest.param(NATIVE, 1000, marks=pytest.mark.exhaustive),
        pytest.param(MINIMAL, 400, marks=pytest.mark.exhaustive),
    ],
)
def test_any_operands(device, count):
    @settings(max_examples=count, phases=[Phase.generate])
    @given(cases())
    def each(case):
        check(device, *case)

    each()
