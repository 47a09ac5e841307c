import re
import sys

import pytest

from examples import compare_attention


@pytest.mark.slow
def test_the_example_trains_and_reports_all_four_kinds(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["compare_attention.py", "--epochs", "3", "--seeds", "2"])
    compare_attention.main()
    rows = re.findall(r"\| (\w+) \| ([\d,]+) \| .* ms \| ([\d.]+)% ±", capsys.readouterr().out)
    sizes = {"Standard": "4,224", "Optimised": "3,168", "Efficient": "2,112", "Super": "3,168"}
    assert {kind: size for kind, size, _ in rows} == sizes
    assert all(float(accuracy) > 30 for *_, accuracy in rows)
