"""Products and attention on `simdgroup_matrix`, with the tiles of a real chip."""

import pytest

from anygpu.families.attention import known_answer as attention
from anygpu.families.matmul import known_answer as matmul
from anygpu.families.matmul.settings import choice
from anygpu.lang.dtypes import bfloat16, float16, float32
from anygpu.runtime import programs

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_second_tries(monkeypatch):
    monkeypatch.setattr(programs, "_SAFER", ())


def multiplying(device):
    return sum("CoopMat" in kernel.source for kernel, _ in device.programs._kernels.values())


@pytest.mark.parametrize("dtype", [float16, float32, pytest.param(bfloat16, marks=pytest.mark.exhaustive)], ids=str)
def test_products(mac, dtype):
    schedule = choice.gpu_schedules(dtype, mac.capabilities)[0]
    assert schedule.atom.name == f"cooperative32.8x8x8.{float16 if dtype is float16 else float32}"
    matmul.prove_schedule(mac, dtype, schedule)
    assert multiplying(mac) == 1


@pytest.mark.parametrize("dtype", [float16, pytest.param(float32, marks=pytest.mark.exhaustive)], ids=str)
def test_attention(mac, dtype):
    launch, error = attention.KnownAttention(mac, dtype, 1, 75, (32, 16), True).compile(forward=True, backward=True)
    launch()
    assert error() < 1e-3
    assert multiplying(mac) == 3
