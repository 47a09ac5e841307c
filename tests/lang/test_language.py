"""The kernel language, run on the device and compared with NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from launching import run

from anygpu.lang.arguments import Buffer, Divisor, Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.control import Variable, barrier, group_id, loop, otherwise, thread_id, when
from anygpu.lang.dtypes import float32, float64, int32, int64
from anygpu.lang.ir import KernelError
from anygpu.lang.kernel import KernelCall
from anygpu.lang.memory import array


def _collatz_steps(numbers, limit):
    number, steps = Variable(numbers[group_id()]), Variable(0)
    for _ in loop(0, limit):
        with when(number.get() > 1):
            with when((number.get() % 2).equals(0)):
                number.set(number.get() // 2)
            with otherwise():
                number.set(3 * number.get() + 1)
            steps.set(steps.get() + 1)
    numbers[group_id()] = steps.get()


def test_loops_branches_and_variables():
    (steps,) = run(_collatz_steps, np.array([1, 6, 27], np.int32), Parameter(200), groups=3)
    assert steps.tolist() == [0, 8, 111]


def _reverse(values):
    shared = array("local", float32, 64, "shared")
    shared[thread_id()] = values[thread_id()]
    barrier()
    values[thread_id()] = shared[63 - thread_id()]


def test_work_items_meet_in_local_memory():
    values = np.arange(64, dtype=np.float32)
    assert run(_reverse, values, group_size=64)[0].tolist() == values[::-1].tolist()


def _store_some(target, source):
    target.store(17 * group_id(), source.load(1, 16), count=group_id())


def test_a_partial_store_touches_only_its_lanes():
    source = np.arange(17, dtype=np.int16)
    target, _ = run(_store_some, np.zeros((17, 17), np.int16), source, groups=17)
    assert target.tolist() == [[*range(1, count + 1), *[0] * (17 - count)] for count in range(17)]


def _divide(numbers, remainders, divisor):
    numbers[group_id()], remainders[group_id()] = divisor.divide(numbers[group_id()])


@given(st.integers(1, 2**31 - 1) | st.integers(1, 100), st.lists(st.integers(0, 2**31 - 1), min_size=1))
def test_division_by_a_reciprocal_is_exact(divisor, numbers):
    numbers = np.array([*numbers, divisor - 1, divisor, 2**31 - 1], np.int32)
    results = run(_divide, numbers, numbers, Divisor.of(divisor), groups=len(numbers))
    np.testing.assert_array_equal(results, np.divmod(numbers, divisor))


def _narrow(halves, floats):
    halves.store(4 * group_id(), floats.load(4 * group_id(), 4), aligned=True)


def test_float16_rounds_to_nearest_even():
    every = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (every[1:] + every[:-1]) / 2
    floats = np.concatenate([every, -ties, np.nextafter(ties, np.inf), [np.inf, 65520]], dtype=np.float32)
    halves, _ = run(_narrow, np.zeros(len(floats), np.float16), floats, groups=len(floats) // 4)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(halves, floats.astype(np.float16))


def _store_parameters(floats, integers, first, second, third):
    floats[0], integers[0], integers[1] = first, second, third.to(int64)


def test_parameters_of_mixed_sizes_arrive():
    parameters = Parameter(1.5, float32), Parameter(-(2**63), int64), Parameter(-7, int32)
    floats, integers = run(_store_parameters, np.zeros(1, np.float32), np.zeros(2, np.int64), *parameters)
    assert (floats.tolist(), integers.tolist()) == ([1.5], [-(2**63), -7])


def test_only_baked_arguments_make_another_program():
    def key(size, width):
        return KernelCall(_reverse, (Buffer(object(), float32), Parameter(size), width), size, 1).key

    assert key(3, 4) == key(5, 4) != key(3, 8)


def _python_branch(values):
    if values[0] > 0:
        values[0] = 0


def _escaping_value(values):
    for i in loop(0, 4):
        last = values[i]
    values[0] = last


def _leaving_a_loop(values):
    for i in loop(0, 4):
        values[i] = 0
        break


def _mixed_types(values):
    values[0] = values[0] + group_id()


def _too_much_local_memory(values):
    array("local", float32, 9000, "large")


def _private_memory_across_a_barrier(values):
    array("private", float32, 16384, "large")
    barrier()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_python_branch, "use `when` or `where`"),
        (_escaping_value, "keep it in a Variable"),
        (_leaving_a_loop, "left by break"),
        (_mixed_types, "cannot combine float32 and int32"),
        (_too_much_local_memory, "36000 bytes of local memory, and the device allows 32768"),
        (_private_memory_across_a_barrier, "65536 bytes of private arrays"),
    ],
)
def test_mistakes_are_named_while_tracing(function, message):
    with pytest.raises(KernelError, match=message):
        KernelCall(function, (Buffer(0, float32),), 1, 1).source(Capabilities(private_bytes=1 << 20))


def test_float64_needs_a_device_that_has_it():
    with pytest.raises(TypeError, match="no float64"):
        KernelCall(_store_some, (Buffer(0, float64), Buffer(1, float64)), 1, 1).source(Capabilities())
