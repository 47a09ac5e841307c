"""Every family's known answers, printed as Metal, compiled against a stand-in for its library, and run."""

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
    for answer in family.known_answers(mac.capabilities).values():
        verdicts.answered(answer, mac.capabilities, mac)
    assert mac.launch_count
