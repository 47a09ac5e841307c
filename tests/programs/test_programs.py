"""Random programs give the same on the device, eager and compiled, as on the CPU; and the check itself can fail."""

import os
from dataclasses import replace

import pytest
import torch
from support import MINIMAL, NATIVE

from . import __main__ as command
from .generator import generate
from .judge import Difference, Outcome, Trial, is_well_defined, judge
from .mutants import RULES, without
from .program import Call, Input, Placement, Program, Statement, defined
from .shrinking import shrink
from .statements import KINDS


def check(device, seeds):
    verdicts = []
    for seed in seeds:
        program = generate(seed)
        torch.manual_seed(seed)
        torch.compiler.reset()
        outcome = judge(program, device)
        profile = "0@minimal" if device == MINIMAL else "0"
        assert outcome.verdict != "differs", f"{outcome}\npython -m tests.programs --device {profile} --seed {seed}"
        verdicts.append(outcome.verdict)
    assert verdicts.count("same") >= 0.75 * len(seeds)


@pytest.mark.parametrize(("device", "seeds"), [(NATIVE, range(4)), (MINIMAL, range(4, 7))])
def test_a_few(device, seeds):
    check(device, seeds)


@pytest.mark.slow
@pytest.mark.parametrize(("device", "seeds"), [(NATIVE, range(7, 19)), (MINIMAL, range(37, 47))])
def test_many(device, seeds):
    check(device, seeds)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_is_missed_when_it_is_taken_out(rule):
    with without(rule), pytest.raises(AssertionError, match="--seed"):
        check(MINIMAL if rule == "idle-lanes" else NATIVE, range(1000))


def test_each_rule_names_a_function():
    assert all(callable(without(rule).new) for rule in RULES)


def written(*lines, role="plain"):
    """A program of two 4 x 6 inputs, which returns every value."""
    statements = tuple(Statement("written", line) for line in lines)
    inputs = Input("x0", "float32", role), Input("x1", "float32", "plain")
    call = Call(0, {each.name: Placement(number, (4, 6), (6, 1), 0) for number, each in enumerate(inputs)})
    results = tuple(name for each in statements for name in each.defines if name.startswith("v"))
    return Program(inputs, statements, results, (call,))


def test_a_seed_decides_its_program_and_every_kind_occurs():
    programs = [generate(seed) for seed in range(150)]
    assert programs[:10] == [generate(seed) for seed in range(10)]
    assert {each.kind for program in programs for each in program.statements} >= set(KINDS)


@pytest.mark.parametrize(
    "line",
    [
        "x0[1:].add_(x0[:-1])",
        "x0.unfold(1, 2, 1).add_(1)",
        "v0 = x0.scatter(0, torch.zeros_like(x0).long(), x1)",
        "v0 = x0.index_put((torch.tensor([1, 1, 2, 3]),), x1)",
        "v0 = x0.softmax(1).argmax(1)",
        "v0 = x0.sin().view(torch.int32)",
        "v0 = (x0 * 0).view(torch.int32)",
    ],
)
def test_undefined_programs_do_not_count(line):
    assert not is_well_defined(written(line))


@pytest.mark.parametrize(
    ("right", "wrong", "aspect"),
    [
        ("v0 = x0.sin()", "v0 = x0.sin() + 1e-4", "results"),
        ("v0 = x0 + x1", "v0 = x0 + x1.add_(1) - 1", "inputs"),
        ("v0 = x0 * 2", "v0 = x0 + x0.detach()", "gradients"),
        ("v0 = x1.clone()", "v0 = x1[:]", "sharing"),
        ("v0 = x0[3]", "v0 = x0[4]", "raises"),
        ("d0 = torch.rand(9); d1 = torch.rand(9)", "d0 = torch.rand(9); d1 = d0", "draws"),
    ],
)
def test_a_planted_fault_is_found(right, wrong, aspect):
    program = written(f"v9 = x0 + 1; {right}", role="leaf")
    replay = "v9 = x0 + 1; d0, d1 = seen['d0'], seen['d1']" if program.draws else ""
    program = replace(program, statements=(program.statements[0]._replace(replay=replay),))
    trial = Trial(program, "cpu")
    assert trial.difference() is None
    trial.function = defined(program.source().replace(right, wrong))["program"]
    assert trial.difference().aspect == aspect


def test_shrinking_keeps_only_what_fails():
    failure = Outcome("differs", "eager", Difference("results", "planted"))

    def dislikes_cumsum(program, device, modes):
        return failure if "cumsum" in program.source() else Outcome("same")

    program = written("v0 = x0 + x1", "x1.add_(1)", "v1 = v0.t()", "v2 = v1.cumsum(0)", "v3 = v2 * 2")
    small, _ = shrink(replace(program, calls=program.calls * 2), failure, "cpu", dislikes_cumsum)
    assert [each.code for each in small.statements] == ["v2 = x0.cumsum(0)"]
    assert len(small.inputs) == len(small.calls) == 1


def test_a_printed_program_runs():
    program = next(each for each in map(generate, range(100)) if each.draws and each.has_gradients)
    assert "call_0" in defined(program.script("cpu", compiled=False, sharing=True))


def test_the_command_outlives_a_crash(monkeypatch, capsys):
    def work(started, counts, options):
        for seed in options.seeds[started.value :]:
            started.value += 1
            if seed == 11:
                os._exit(9)
            counts[command.VERDICTS.index("same")] += 1

    monkeypatch.setattr(command, "_work", work)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("sys.argv", ["programs", "--first", "10", "--count", "3"])
    assert command.main() == 1
    crash, summary = capsys.readouterr().out.splitlines()
    assert crash == "seed 11: crash, exit status 9"
    assert summary.startswith("3 programs on 0: 2 same, 0 differs, 1 crash")
