"""Attention's part in `anygpu tune`. Speeds are planted, never measured."""

import json
from dataclasses import replace

import offline
import pytest
import torch
from matrix_units import emulating
from offline import meta
from typer.testing import CliRunner

from anygpu.backend.operators.attention.fused import FORWARD
from anygpu.cli import app
from anygpu.families.attention import record, settings, space
from anygpu.families.matmul.settings import space as matmul_space
from anygpu.lang.capabilities import Identity
from anygpu.lang.dtypes import float16, float32
from anygpu.runtime import discovery
from anygpu.runtime.examiner import Fault
from anygpu.runtime.findings import OVERLAPPED_ATTENTION, TUNED_SCHEDULES
from anygpu.tuning import racing, results
from anygpu.tuning.results import DEFAULT, Result

GPU = replace(offline.nvidia((9, 0)), identity=Identity("NVIDIA H200", "NVIDIA CUDA 580.1"))


def first_of(shape_class, dtype=float16, capabilities=GPU):
    return next(each for each in space.candidates(dtype, capabilities).items() if each[1].shape_class == shape_class)


def forward_schedule(length=2048, size=64, capabilities=GPU):
    heads = [meta(2, 4, length, size, dtype=torch.float16) for _ in range(3)]
    (call,) = offline.calls(capabilities, FORWARD, *heads, None, None, 0.0, True, 0.125)
    return call.arguments[0]


def test_the_schedule_without_overlap_is_the_first_candidate_and_the_fallback():
    _, candidate = first_of("forward-64")
    assert forward_schedule().overlaps and not candidate.schedule.overlaps
    assert (
        forward_schedule(capabilities=replace(GPU, turned_off=frozenset([OVERLAPPED_ATTENTION]))) == candidate.schedule
    )


def test_a_result_serves_its_own_class_and_leaves_the_other_familys_alone():
    name = [each for each in space.candidates(float16, GPU) if space.serves(each, "forward-64")][-1]
    schedule, product = space.candidates(float16, GPU)[name].schedule, next(iter(matmul_space.candidates(float16, GPU)))
    matmul_space.TABLE.save({"large": Result(product, 1.2)}, float16, GPU)
    space.TABLE.save({"forward-64": Result(name, 1.3), "forward-128": Result(name, 1.3)}, float16, GPU)
    assert forward_schedule() == schedule
    assert schedule not in (forward_schedule(length=300), forward_schedule(size=128))
    assert matmul_space.TABLE.in_force(float16, GPU) == {"large": Result(product, 1.2)}
    assert TUNED_SCHEDULES in record.ATTENTION.known_answers(GPU)["long float16 attention, 64 wide"].paths


def test_where_overlap_fails_its_proof_the_other_schedule_is_proven(monkeypatch):
    asked = []

    def failing(answers, capabilities, case):
        asked.extend(case[-1:])
        return list(answers) if OVERLAPPED_ATTENTION in case else []

    monkeypatch.setattr("anygpu.families.self_test._failing", failing)
    sizes = settings.Sizes(1, 1, 1, 2048, 2048, 64, 64)
    proven = record.proven_for(sizes, float16, replace(GPU, needs_self_test=True))
    assert asked == [OVERLAPPED_ATTENTION, "attention on matrix units"]
    assert not settings.on_matrix_units(sizes, float16, proven).forward.overlaps


@pytest.mark.slow
def test_a_fast_candidate_must_be_right(monkeypatch):
    device = emulating("avx2")
    (name, _), example = first_of("forward-64", float32, device.capabilities), space.Example("forward-64", 2, 130, True)
    monkeypatch.setattr(racing, "speedup", lambda device, *launches: [launch() for launch in launches] and 2)
    assert record.race(device, float32, name, example) == 2
    # Nothing runs, as if the candidate skipped its work.
    monkeypatch.setattr(racing, "speedup", lambda *_: 2)
    with pytest.raises(Fault):
        record.race(device, float32, name, example)


@pytest.mark.slow
def test_the_command_searches_and_stores(monkeypatch):
    native = discovery.describe(0).capabilities
    name, candidate = first_of("keys-64", float32, native)
    monkeypatch.setattr(space, "_of_class", lambda each, *_: [candidate] * (each == "keys-64"))
    space.candidates.cache_clear()
    try:
        done = CliRunner().invoke(app, ["tune", "--family", "attention", "--dtype", "float32"])
    finally:
        space.candidates.cache_clear()
    assert done.exit_code == 0, done.output
    assert "Tried 1 of 1 candidates" in done.output and "Dropped" not in done.output
    content = json.loads(results.path(native.identity).read_text())
    assert content["attention"]["float32"]["keys-64"]["schedule"] in (name, DEFAULT)
