"""A recording gives what the code itself would give for other numbers, or says that it cannot."""

import math
import random

import pytest

from anygpu.lang.dtypes import float32, int8
from anygpu.lang.formulas import Tape, applied, gcd

FUNCTIONS = {
    "arithmetic": lambda a, b: [a * b + 3, -(-a // b), 7 - a % b, *divmod(100, b), (a - 1).bit_length(), 1 << b, a / b],
    "neutral operands": lambda a, b: [0 + a * 1, b * 0, a % 1, a // 1, 0 - a, 1 // b, (a / b) * 0, (a / b) // 1],
    "branches": lambda a, b: [max(a, b, 6), a if a % 4 else b, *sorted([9, a, b])],
    "plain uses": lambda a, b: [len(range(a % 3)), math.sqrt(b // 4), int(a / 5), len(str(a // 2))],
    "whole steps": lambda a, b: [gcd(12, a, b), applied(math.sqrt, a), int8.convert(a * 50), float32.convert(b)],
    "tables": lambda a, b: [{3: 1, 8: 2}.get(a + 4, 0), {64: 1}.get(b * b * 4, 0), {2.0: 1}.get(a, 0)],
    "keys": lambda a, b: [len({a, b, a + 1, 2 * b}), {a * 6: 1, 6: 2}.get(b, 0), {(a, 1): 5}.get((b, 1), 0)],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_is_right_or_refused(name):
    function, chance, served = FUNCTIONS[name], random.Random(0), 0
    for _ in range(300):
        first, second = ([chance.randint(1, 24) for _ in range(2)] for _ in range(2))
        tape = Tape(first, [True, True])
        recording = tape.finished(function(*tape.inputs))
        assert recording.replayed(first) == function(*first)
        if (replayed := recording.replayed(second)) is not None:
            assert replayed == function(*second)
            served += first != second
    assert served > (200 if name in ("arithmetic", "neutral operands", "whole steps") else 0)


def test_inputs_that_did_not_vary_or_were_equal_must_stay_so():
    tape = Tape([5, 5, 8], [True, True, False])
    recording = tape.finished([sum(tape.inputs)])
    assert [*map(recording.replayed, ([6, 6, 8], [6, 7, 8], [6, 6, 9]))] == [[20], None, None]


def test_a_division_by_zero_is_a_refusal():
    tape = Tape([5], [True])
    assert tape.finished([12 // (tape.inputs[0] - 3)]).replayed([3]) is None
