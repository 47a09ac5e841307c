"""Every family's known answers, printed as Metal, compiled against a stand-in for its library, and run."""

from dataclasses import replace

import pytest

from anygpu.families import verdicts
from anygpu.families.records import FAMILIES
from anygpu.runtime import programs

_MARKS = {"loops": pytest.mark.slow, "scatter": pytest.mark.slow}


@pytest.mark.parametrize(
    "family",
    [pytest.param(each, id=each.name, marks=_MARKS.get(each.name, pytest.mark.exhaustive)) for each in FAMILIES],
)
def test_a_family_gives_its_known_answers_as_metal(mac, family, monkeypatch):
    monkeypatch.setattr(programs, "_SAFER", ())
    # Under a profile, and with few cores, the answers have sizes that suit a CPU.
    limits = replace(mac.capabilities, compute_units=2, identity=mac.capabilities.identity._replace(profile="apple"))
    for answer in family.known_answers(limits).values():
        verdicts.answered(answer, limits, mac)
    assert mac.launch_count
