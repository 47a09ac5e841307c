"""The search, its stored results, and `anygpu tune`. Speeds are planted, never measured."""

import itertools
import json
import shutil
from dataclasses import replace

import offline
import pytest
import torch
from matrix_units import emulating
from typer.testing import CliRunner

from anygpu.cli import app
from anygpu.families.matmul.kernel import Shape
from anygpu.families.matmul.known_answer import KnownProduct
from anygpu.families.matmul.record import MATMUL
from anygpu.families.matmul.settings import choice as matmul
from anygpu.families.matmul.settings import shape_classes, space
from anygpu.lang.capabilities import Identity
from anygpu.lang.dtypes import float16, float32, tfloat32
from anygpu.runtime import cache, discovery
from anygpu.tuning import racing, results, search
from anygpu.tuning.results import DEFAULT, Result

GPU = replace(offline.nvidia((8, 6)), identity=Identity("NVIDIA GeForce RTX 3060", "NVIDIA CUDA 580.1"))
LARGE = Shape(1, 4096, 4096, 4096)
NAME, SCHEDULE = list(space.candidates(float16, GPU).items())[-1]


def chosen(capabilities=GPU, shape=LARGE, dtype=float16):
    """As a new process would."""
    results._sources.cache_clear()
    return matmul.choose(shape, dtype, capabilities)[0]


def with_identity(**changes):
    return replace(GPU, identity=GPU.identity._replace(**changes))


@pytest.fixture
def stored():
    space.TABLE.save({"large": Result(NAME, 1.2)}, float16, GPU)
    return results.path(GPU.identity)


@pytest.fixture
def native():
    return discovery.describe(0).capabilities


@pytest.fixture
def few(native, monkeypatch):
    """The names of the first candidates after the default, which are then the only ones."""

    def first(count):
        kept = dict(list(space.candidates(float32, native).items())[1 : 1 + count])
        monkeypatch.setattr(space, "KINDS", [lambda *_: kept.items()])
        space.candidates.cache_clear()
        return list(kept)

    yield first
    space.candidates.cache_clear()


def test_examples_belong_to_their_own_class():
    for capabilities in (GPU, replace(GPU, parallel_groups=False)):
        for name in shape_classes.NAMES:
            examples = shape_classes.examples(name, capabilities)
            assert [shape_classes.shape_class(shape, capabilities) for shape, _ in examples] == [name, name]


def test_a_result_serves_only_its_chip_driver_dtype_and_class(stored):
    assert chosen() == chosen(shape=Shape(1, 3000, 5000, 700)) == SCHEDULE
    assert chosen(shape=Shape(1, 512, 512, 512)) != SCHEDULE
    assert chosen(shape=Shape(1, 8, 8, 8)) != SCHEDULE
    assert chosen(dtype=float32) != SCHEDULE
    for change in ({"chip": "NVIDIA GeForce RTX 3060 Ti"}, {"driver": "NVIDIA CUDA 590.2"}, {"profile": "avx2"}):
        assert chosen(with_identity(**change)) != SCHEDULE


def test_a_result_that_needs_a_failed_instruction_is_not_used(stored):
    assert chosen(replace(GPU, instructions=frozenset())).atom.name == "fma.4x4.float32"


def test_a_shipped_result_serves_any_driver_until_the_user_measures(stored):
    shutil.move(stored.parent, results.SHIPPED)
    newer = with_identity(driver="NVIDIA CUDA 590.2")
    assert chosen(newer) == SCHEDULE
    assert chosen(with_identity(chip="NVIDIA GeForce RTX 3060 Ti")) != SCHEDULE
    space.TABLE.save({"large": Result(DEFAULT, 1)}, float16, newer)
    assert chosen(newer) != SCHEDULE


def with_entry(entry):
    return lambda text: json.dumps(json.loads(text) | {"matmul": {"float16": {"large": entry}}})


DAMAGES = {
    "empty": lambda text: "",
    "cut off": lambda text: text[:-20],
    "not text": lambda text: "\udcff\0\udc80",
    "a list": lambda text: "[1]",
    "nested without end": lambda text: "[" * 100000,
    "another version": lambda text: text.replace('"version": 1', '"version": 2'),
    "another driver": lambda text: text.replace("580.1", "470.3"),
    "impossible settings": lambda text: text.replace("depth=", "depth=99"),
    "no entry": with_entry(None),
    "a list for a name": with_entry({"schedule": [], "speedup": 2}),
    "a word for a speed": with_entry({"schedule": NAME, "speedup": "fast"}),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_file_is_ignored_and_rebuilt(stored, damage):
    stored.write_text(DAMAGES[damage](stored.read_text()), errors="surrogateescape")
    assert chosen() == matmul.default(LARGE, float16, GPU)[0] != SCHEDULE
    space.TABLE.save({"small": Result(NAME, 1.5)}, float16, GPU)
    assert json.loads(stored.read_text())["matmul"] == {"float16": {"small": {"schedule": NAME, "speedup": 1.5}}}


def searched(capabilities, seconds=1000):
    events = []
    found = search.search(MATMUL.tunable, capabilities, [float32], ["small"], seconds, events.append)
    return found[float32], [event.trouble for event in events if event.trouble]


def test_crashes_and_wrong_answers_are_dropped_and_the_search_goes_on(native, few, plant):
    crashing, wrong, best, good = few(4)
    plant({crashing: "crash", wrong: "wrong", best: 1.5, good: 1.2})
    found, troubles = searched(native)
    assert found == {"small": Result(best, 1.5)}
    assert troubles[0].startswith(f"Dropped {crashing}: it crashed")
    assert troubles[1:] == [f"Dropped {wrong}: it computed a known product wrongly"]
    shape = shape_classes.examples("small", native)[0].shape
    assert chosen(native, shape, float32) == space.candidates(float32, native)[best]
    assert searched(native, seconds=0) == ({}, [])
    assert chosen(native, shape, float32) == space.candidates(float32, native)[best]


def test_a_hang_is_dropped(native, few, plant, monkeypatch):
    plant(dict.fromkeys(few(2), "hang"))
    monkeypatch.setattr(search, "PATIENCE_SECONDS", 0.2)
    assert ["did not finish" in trouble for trouble in searched(native)[1]] == [True, True]


def test_a_winner_must_be_clearly_faster(native, few, plant):
    (slightly,) = few(1)
    space.TABLE.save({"small": Result(slightly, 2)}, float32, native)
    plant({slightly: 1.03})
    assert searched(native) == ({"small": Result(DEFAULT, 1)}, [])


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [([3, 3, 60, 3, 4, 3, 3], 1.5), ([1, 1, 1, 1, 6, 1, 6], 1), ([12, 24], 0.5)],
    ids=["one bad round is forgiven", "lucky rounds do not count", "a loser is given up"],
)
def test_a_speedup_must_hold_round_after_round(monkeypatch, seconds, expected):
    samples = {"default": itertools.repeat(6), "candidate": iter([99, *seconds])}
    monkeypatch.setattr(racing, "_seconds", lambda device, launch, repeats: next(samples[launch]))
    assert racing.speedup(None, "default", "candidate") == expected


def tune(*arguments):
    return CliRunner().invoke(app, ["tune", *arguments])


def test_the_command_searches_and_stores(native, few):
    (name,) = few(1)
    done = tune("--dtype", "float32", "--shapes", "small", "--device", "anygpu:0")
    assert done.exit_code == 0, done.output
    assert "Tried 1 of 1 candidates" in done.output
    assert "Dropped" not in done.output
    content = json.loads(results.path(native.identity).read_text())
    assert content["matmul"]["float32"]["small"]["schedule"] in (name, DEFAULT)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seconds 0", "--seconds"),
        ("--device cuda", "'cuda' is not like"),
        ("--device 9", "there is no device anygpu:9"),
        ("--device 2", "emulates"),
        ("--device 1 --dtype float64", "has no float64"),
        ("--dtype int8", "'int8' is none of"),
        ("--shapes round", "'round' is none of"),
        ("--family sort", "'sort' is none of"),
        ("--family attention --shapes large", "No family has both"),
    ],
)
def test_the_command_refuses(arguments, message):
    done = tune(*arguments.split())
    assert done.exit_code != 0
    assert message in done.output


def test_an_unwritable_cache_is_found_before_the_search(children):
    cache.directory().write_text("a file")
    done = tune()
    assert (done.exit_code, children) == (1, [])
    assert "set ANYGPU_CACHE_DIR" in done.output


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [float32, float16, tfloat32], ids=str)
def test_every_candidate_keeps_to_the_limits_whichever_way_the_operands_lie(native, dtype, monkeypatch):
    matrix = offline.meta(1024, 1024, dtype=getattr(torch, dtype.name, torch.float32))
    for capabilities in (native, GPU):
        for schedule in space.candidates(dtype, capabilities).values():
            choice = schedule, matmul.blocks_for(schedule, Shape(1, 1024, 1024, 1024), capabilities)
            monkeypatch.setattr(matmul, "choose", lambda *_, choice=choice: choice)
            for operands in ((matrix, matrix.t()), (matrix.t(), matrix)):
                assert offline.sources(capabilities, torch.ops.aten.mm.default, *operands)


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["avx2", "minimal"])
def test_a_sample_of_the_candidates_is_right(profile):
    device, shape = emulating(profile), Shape(1, 136, 200, 328)
    product = KnownProduct(device, float32, shape, (False, True))
    schedules = list(space.candidates(float32, device.capabilities).values())
    for schedule in schedules[:: len(schedules) // 8]:
        assert product.is_computed_by(
            product.compile(schedule, matmul.blocks_for(schedule, shape, device.capabilities))
        )
