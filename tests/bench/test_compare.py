"""`anygpu compare`: what it ranks, what it refuses, and how it reads files."""

import csv
import hashlib
import json
import re

import pytest
from benching import FROZEN, invoke, timed, variant
from typer.testing import CliRunner

from anygpu.bench import results
from anygpu.bench.figures import Entry
from anygpu.cli import app

NO_PRICES = dict.fromkeys(["price_per_hour", "purchase_price", "lifetime_hours", "electricity", "watts"])


@pytest.fixture
def compare(tmp_path):
    """Compares variants of the frozen result. Returns the output, and the rows of the CSV by result."""

    def run(*variants):
        files = [variant(tmp_path / f"{index}.json", each[0], **each[1]) for index, each in enumerate(variants)]
        output = invoke("compare", *files, "--csv", tmp_path / "out.csv")
        with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
            return output, {row["result"]: row for row in csv.DictReader(file)}

    return run


def step(seconds, changes=None, noise=0.001, **outcome):
    return changes or {}, {"throughput": timed(seconds, noise)} | outcome


@pytest.mark.parametrize("encoding", ["ascii", "cp932", "cp1252"])
def test_it_prints_under_any_encoding(tmp_path, encoding):
    file = variant(tmp_path / "result.json", {"label": "\u26a1 fast"}, throughput=timed(2e-5))
    result = CliRunner(charset=encoding).invoke(app, ["compare", str(file)], catch_exceptions=False)
    assert result.exit_code == 0
    assert "? fast" in result.stdout
    assert (" µs" if encoding == "cp1252" else " us") in result.stdout


def test_version_1_opens_for_ever():
    content = FROZEN.read_bytes().replace(b"\r\n", b"\n")
    assert hashlib.sha256(content).hexdigest()[:16] == "80e4f18217fe32e8", "the sample is frozen"

    def kept(written, read):
        if isinstance(written, dict):
            return all(kept(value, read[name]) for name, value in written.items())
        if isinstance(written, list):
            return all(kept(*pair) for pair in zip(written, read, strict=True))
        return read == pytest.approx(written)

    assert kept(json.loads(content), results.read(FROZEN).model_dump())


def test_like_results_are_ranked_with_their_ratio(compare):
    output, rows = compare(step(0.2), step(0.4), step(0.05))
    assert [(key, float(row["ratio"]), row["flags"]) for key, row in rows.items()] == [
        ("C", pytest.approx(4), ""),
        ("A", 1, ""),
        ("B", 0.5, ""),
    ]
    assert float(rows["A"]["samples_per_second"]) == 64 / 0.2
    assert "4.00x" in output


@pytest.mark.parametrize(
    ("changes", "outcome", "reason"),
    [
        (
            {"settings": {"precision": "float16"}},
            {"delivered": "float16"},
            "the delivered precision differs (float32 against float16)",
        ),
        ({}, {"delivered": "tf32"}, "the delivered precision differs (float32 against tf32)"),
        ({}, {"batch": 128}, "the batch differs (64 against 128)"),
        ({}, {"recipe": "resnet-8 v2"}, "the recipe differs (resnet-8 v1 against resnet-8 v2)"),
        ({}, {"work": {"parameters": 7}}, "the number of parameters differs (440200 against 7)"),
    ],
)
def test_unlike_results_are_refused_a_ratio(compare, changes, outcome, reason):
    output, rows = compare(step(0.2), step(0.1, changes, **outcome))
    assert f"No ratio between A and B: {reason}." in output
    assert "Ratio to" not in output
    assert [(row["ratio"], reason in row["remarks"]) for row in rows.values()] == [("", True)] * 2


@pytest.mark.parametrize(
    ("changes", "flag"),
    [
        ({"host": {"threads": 64}}, "unequal hosts"),
        ({"host": {"processor": "Abacus"}}, "unequal hosts"),
        ({"settings": {"compile": True}}, "one side compiled"),
        ({"device": {"tuned": True}}, "one side tuned"),
        ({"versions": {"torch": "2.11.0+cu130"}}, "other PyTorch"),
    ],
)
def test_an_uneven_comparison_is_flagged(compare, changes, flag):
    output, rows = compare(step(0.2), step(0.1, changes))
    assert (rows["B"]["flags"], float(rows["B"]["ratio"])) == (flag, 2)
    assert f"A and B, {flag}: " in output


def test_a_difference_within_the_noise_is_flagged(compare):
    _, rows = compare(step(0.2, noise=0.02), step(0.21, noise=0.02), step(0.4, noise=0.02))
    assert [row["flags"] for row in rows.values()] == ["within the noise of B", "within the noise of A", ""]


def test_a_busy_host_is_flagged(compare):
    assert compare(({}, {"throughput": {"other_load": 0.4}}))[1]["A"]["flags"] == "busy host"


@pytest.mark.parametrize(
    ("kind", "split", "real", "contradiction"),
    [
        ("cpu", 0.06, 0.07, None),
        ("cpu", 0.038, 0.07, "38.0 ms in the time split."),
        ("cpu", 0.1, 0.11, "100.0 ms in the time split."),
        ("cuda", 0.1, 0.11, None),
        ("cuda", 0.2, 0.11, "200.0 ms in the time split."),
        ("cuda", 0.07, 0.04, "40.0 ms with real data."),
    ],
)
def test_figures_that_disagree_are_flagged(compare, kind, split, real, contradiction):
    phases = {"forward": split / 4, "backward": split / 2, "optimizer": split / 4}
    changes = {"device": {"type": kind}, "environment": {"MALLOC_TRIM_THRESHOLD_": "1000000000"}}
    output, rows = compare(step(0.064, changes, pipeline={"phases": phases, "real": timed(real)}))
    assert rows["A"]["flags"] == "figures disagree" * bool(contradiction)
    assert (f"a step takes 64.0 ms in the timed rounds, {contradiction}" in output) == bool(contradiction)


def test_a_stored_result_of_a_cpu_that_gave_its_memory_back_is_flagged(compare):
    output, rows = compare(step(0.2, {"device": {"type": "cpu"}}), step(0.1))
    assert (rows["A"]["flags"], rows["B"]["flags"], rows["B"]["ratio"]) == ("memory not kept", "", "2.0")
    assert "A, memory not kept: " in output


def test_the_report_opens_with_one_table_of_every_speed_flag_and_failure(compare):
    output, _ = compare(
        step(0.2, {"label": "slow"}),
        step(0.1, {"label": "fast", "settings": {"compile": True}}),
        step(0.01, {"label": "half"}, delivered="float16"),
        ({"label": "small"}, {"throughput": None, "status": "out of memory"}),
    )
    titles, _, *lines = (re.split(r"\s{2,}", line.strip()) for line in output.partition("\n\n")[0].splitlines())
    assert titles == ["Samples/s", "A: slow", "B: fast", "C: half", "D: small"]
    assert lines == [
        ["resnet-8 v1, float32, batch 64", "320 ±0.4%", "640 ±0.4% 2.00x A [1]", "out of memory"],
        ["resnet-8 v1, float16, batch 64", "6,400 ±0.4%"],
        ["[1] one side compiled"],
    ]


def test_other_data_makes_times_to_accuracy_unlike(compare):
    output, _ = compare(step(0.2), step(0.1, time_to_accuracy={"target": 0.5}))
    assert "The times to accuracy of A and B do not compare" in output


def test_cost_energy_and_the_hours_at_which_buying_wins(compare):
    owned = NO_PRICES | {"purchase_price": 600, "lifetime_hours": 10_000, "electricity": 0.25, "watts": 400}
    sensed = {"throughput": timed(0.016) | {"energy": {"watts": 500, "scope": "the GPU's board"}}}
    output, rows = compare(
        step(0.064, {"prices": owned}),
        ({"prices": NO_PRICES | {"price_per_hour": 2, "watts": 9}}, sensed),
        step(0.064, {"prices": NO_PRICES | {"price_per_hour": 0.05}}),
        step(0.001, {"prices": NO_PRICES | {"price_per_hour": 1}}, delivered="float16"),
    )
    # A does 1,000 samples a second for 6 cents of wear and 10 of electricity an hour. B does A's hour for 50 cents.
    assert float(rows["A"]["samples_per_dollar_owned"]) == pytest.approx(3_600_000 / 0.16)
    assert float(rows["B"]["samples_per_dollar_rented"]) == pytest.approx(4 * 3_600_000 / 2)
    seconds = float(rows["B"]["seconds_to_accuracy"])
    assert float(rows["B"]["dollars_to_accuracy_rented"]) == pytest.approx(seconds / 1800)
    assert rows["A"]["buying_beats_renting"] == "B after 1,500 hours; C never"
    assert "B after 1,500 hours" in output
    energies = [(row["samples_per_joule"], row["energy_source"]) for row in map(rows.get, "ABC")]
    assert energies == [("2.5", "estimated from --watts"), ("8.0", "measured on the GPU's board"), ("", "")]
    assert "unlike sources" in output


@pytest.mark.parametrize(
    ("real", "feeding", "limit"),
    [
        (0.101, {"input": 0.05, "transfer": 0.001}, "training step"),
        (0.2, {"input": 0.001, "transfer": 0.001}, "training step"),
        (0.2, {"input": 0.01, "transfer": 0.09}, "transfer to the device"),
        (0.2, {"input": 0.2, "transfer": 0.001}, "input pipeline (the host computes)"),
    ],
)
def test_the_limit_is_what_slows_real_data(compare, real, feeding, limit):
    pipeline = {"real": timed(real), "phases": feeding, "input_busy_share": 1}
    assert compare(step(0.1, pipeline=pipeline))[1]["A"]["limited_by"] == limit


@pytest.mark.parametrize(("moved", "share", "roof"), [(1e8, 0.1, "compute"), (4e8, 0.4, "bandwidth")])
def test_a_workload_stands_under_the_lower_roof(tmp_path, moved, share, roof):
    product = {"asked": "float32", "delivered": "float32", "error": 0, "matrix_units": False}
    ceilings = {"bytes_per_second": 1e10, "products": [product | {"operations_per_second": 1e11}]}
    work = {"operations": 1e9, "bytes": moved}
    result = results.read(variant(tmp_path / "a.json", {"roofline": ceilings}, throughput=timed(0.1), work=work))
    assert Entry("A", result, result.workloads[0]).placement == (1e9 / moved, 1e10, pytest.approx(share), roof)


@pytest.mark.parametrize("label", ["=HYPERLINK(1)", "+1", "-1", "@SUM(1)", "\t=1", " =1"])
def test_a_label_is_no_formula(compare, label):
    assert compare(step(0.1, {"label": label}))[1]["A"]["label"] == "'" + label.replace("\t", " ")


def test_a_label_is_text_in_the_terminal_and_the_csv(compare):
    label = '[bold]:rocket: "Zoë", 显卡;=1 [/x]'
    output, rows = compare(step(0.1, {"label": label + "\x1b[2J\n"}))
    assert label in output
    assert "\x1b" not in output
    assert rows["A"]["label"].startswith(label)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor_reads_the_same(tmp_path, encoding):
    (tmp_path / "saved.json").write_text(FROZEN.read_text("utf-8"), encoding, newline="\r\n")
    assert results.read(tmp_path / "saved.json") == results.read(FROZEN)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[: len(text) // 2], "is cut off at line"),
        (lambda text: text[:-3], "is cut off"),
        (lambda text: text[:9], "is cut off"),
        (lambda text: "", "is empty"),
        (lambda text: text.replace(",", "", 1), "is damaged (Expecting ',' delimiter) at line 3"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has format version 2, newer than"),
        (lambda text: text.replace('"version": 1', '"version": "one"'), "its format version is 'one'"),
        (lambda text: text.replace('"batch": 64', '"batch": 0'), "is damaged at workloads.0.batch"),
        (lambda text: text.replace('"seconds": [', '"seconds": [NaN,'), "is damaged at workloads.0.throughput.seconds"),
        (lambda text: text.replace('"passed": true', '"passed": false'), "a passed gate"),
        (lambda text: text.replace('"name": "lstm"', '"name": "mlp"'), "mlp is there twice"),
        (lambda text: '{"peers": {}, "rows": []}', "is not a result of `anygpu bench`"),
        (lambda text: "[1, 2]", "is not a result of `anygpu bench`"),
        (lambda text: "[" * 100_000, "is not a result of `anygpu bench`"),
        (lambda text: "name,speed\n", "it is not JSON"),
        (lambda text: "\x89PNG\xff", "it is not JSON"),
        (lambda text: text.replace('"label": "', '"label": "é'), "is not in UTF-8"),
        (lambda text: text + " " * (5 << 20), "is larger than 4 MiB"),
    ],
)
def test_a_bad_file_is_refused_by_name_with_the_cause(tmp_path, change, cause):
    (tmp_path / "bad.json").write_text(change(FROZEN.read_text("utf-8")), "latin-1")
    output = invoke("compare", FROZEN, tmp_path / "bad.json", "absent.json", "--csv", tmp_path / "out.csv", status=2)
    refusal, absent = output.splitlines()
    assert refusal.startswith(str(tmp_path / "bad.json"))
    assert cause in refusal
    assert absent.startswith("Cannot read absent.json")
    assert not (tmp_path / "out.csv").exists()


def test_an_output_never_destroys_a_result(tmp_path):
    first, second = (variant(tmp_path / name) for name in ("a.json", "b.json"))
    assert "would destroy it" in invoke("compare", "--csv", first, second, status=2)
    assert results.read(first) == results.read(second)
