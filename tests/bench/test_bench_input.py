"""Options, model files and image folders, right and wrong; and what a result file gives away."""

import getpass
import importlib.util
import platform
import shlex

import numpy as np
import pytest
from benching import FROZEN, PLANTED, invoke
from PIL import Image

from anygpu.bench import data, workloads
from anygpu.bench.errors import BadInput
from anygpu.runtime.anonymity import anonymous

SMALL = PLANTED / "small.py"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet50", "Did you mean resnet-50?"),
        ("absent.py", "Cannot read absent.py"),
        ("--precision fp16", "--precision fp16 is none of float32, tf32, bfloat16, float16"),
        ("--skip gate", "--skip gate is none of"),
        ("--target 95", "such as 0.9"),
        ("--target nan", "such as 0.9"),
        ("--price-per-hour -1", "--price-per-hour must be a positive number"),
        ("--watts inf", "--watts must be a positive number"),
        ("--purchase-price 300", "also needs --lifetime-hours and --electricity"),
        ("--data absent", "Cannot read absent"),
        ("--data .", "has images in 0 subfolders"),
        ("--json absent/result.json", "Cannot write absent/result.json"),
        ("--json .", "not a plain file"),
        ("--json model.py", "is not a result file, so it will not be overwritten"),
        ("model.py", "model.py is not Python in UTF-8"),
        ("mlp --device abacus", "The device abacus cannot be used"),
        ("mlp --device anygpu:99", "The device anygpu:99 cannot be used"),
        ("mlp --device xla", "No module named 'torch_xla'"),
    ],
)
@pytest.mark.usefixtures("bench")
def test_a_bad_option_is_refused_before_any_work(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text("def job(:")
    assert message in invoke("bench", *arguments.split(), status=2)
    assert (tmp_path / "model.py").read_text() == "def job(:"


def without(monkeypatch, *modules):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name in modules else find(name, *rest))


def test_a_missing_library_is_named_with_its_remedy_and_only_where_needed(bench, monkeypatch, tmp_path):
    without(monkeypatch, "monai", "PIL", "matplotlib")
    output = invoke("bench", "u-net", status=2)
    assert 'needs monai, pillow, from the extra "bench"' in output
    assert 'pip install ".[bench]"' in output
    assert "needs matplotlib" in invoke("compare", FROZEN, "--html", tmp_path / "page.html", status=2)
    bench("mlp", skip="roofline,pipeline")


def test_electricity_needs_a_power_and_no_energy_is_invented(bench, monkeypatch):
    without(monkeypatch, "zeus")
    owning = "--purchase-price", 1, "--lifetime-hours", 1, "--electricity", 1
    assert "--electricity needs --watts" in invoke("bench", SMALL, "--device", "cpu", *owning, status=2)
    result, output = bench(SMALL)
    assert result.workloads[0].throughput.energy is None
    assert "joule" not in output


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "must define job(batch)"),
        ("import absent_library", "ModuleNotFoundError: No module named 'absent_library'"),
        ("from small import *\nBATCH = 'many'", "BATCH in"),
        ("import small\ndef job(batch): return small.job(batch + 1)", "each with 32 on its first axis"),
        ("from small import *\ndef dataset(): return [1, 2]", "whose items are tuples"),
        ("import small\ndef job(b): return small.job(b)._replace(loss=lambda x, y: x.sum(0))", "RuntimeError"),
    ],
)
def test_a_faulty_model_file_is_recorded_and_the_others_go_on(bench, source, cause, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLANTED)
    (tmp_path / "my model.py").write_text(source)
    faulty, sound = bench(tmp_path / "my model.py", SMALL, status=1)[0].workloads
    assert (faulty.status, sound.status) == ("failed", "finished")
    assert cause in faulty.cause


def test_a_model_file_saved_again_is_the_same_recipe_and_an_edited_one_is_not(tmp_path):
    def identity(content):
        (tmp_path / "model.py").write_bytes(content)
        return workloads.choose([str(tmp_path / "model.py")], quick=False)[0].identity

    source = SMALL.read_bytes()
    assert identity(b"\xef\xbb\xbf" + source.replace(b"\n", b" \r\n") + b"\r\n") == identity(source)
    assert identity(source.replace(b"Tanh", b"ReLU")) != identity(source)


def test_a_model_file_may_be_named_like_a_library(bench, tmp_path):
    (tmp_path / "random.py").write_bytes(SMALL.read_bytes())
    assert bench(tmp_path / "random.py")[0].workloads[0].status == "finished"


def folder(root, *classes, count=5):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (12, 9), (255 * label, 40 * index, 0)).save(root / name / f"{index}.png")
    return root


def test_a_result_names_no_user_host_or_path_and_its_command_repeats_it(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "wombat")
    monkeypatch.setattr(platform, "node", lambda: "burrow.example.org")
    home = folder(tmp_path / "wombat" / "My Photos", "cats", "dogs").parent
    (home / "leaky.py").write_text("raise OSError(f'{__file__} on Burrow, as wombat, in \"C:\\\\Users\\\\W Ombat\"')")
    options = "--data", home / "My Photos", "--batch", 4, "--price-per-hour", 0.5, "--watts", 80
    result, _ = bench("mlp", home / "leaky.py", *options, status=1)
    content = (tmp_path / "result.json").read_text()
    assert not [word for word in ("ombat", "urrow", "Photos", str(tmp_path.parent), "Users") if word in content]
    assert result.workloads[0].pipeline.data.startswith("a folder of 10 images in 2 classes")
    assert result.environment["ANYGPU_DEVICES"] in result.command
    monkeypatch.chdir(home)
    words = shlex.split(result.command.replace("FOLDER", "'My Photos'"))
    again, _ = bench(*words[words.index("bench") + 1 :], status=1)
    assert (again.command, again.settings, again.prices) == (result.command, result.settings, result.prices)


def test_scrubbing_keeps_the_cause():
    assert anonymous("Cannot read 'my files/a b.png': it's cut off") == "Cannot read <path>: it's cut off"


def test_images_read_as_they_look(tmp_path):
    root = folder(tmp_path, "a", "b", count=3)
    Image.fromarray(np.full((8, 8), 0x8000, np.uint16)).save(root / "a" / "0.png")
    upright = Image.fromarray(np.tri(8, dtype=np.uint8) * 255)
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(root / "a" / "1.png", exif=exif)
    (root / "a" / "2.png").rename(root / "a" / "2.PNG")
    for litter in ("a/.DS_Store", "a/._0.png", "a/Thumbs.db", "notes.txt", "__MACOSX/a.png", ".cache/a.png"):
        (root / litter).parent.mkdir(exist_ok=True)
        (root / litter).write_text("litter")
    found = data.labelled_images(8, root)
    assert found.description.startswith("a folder of 6 images in 2 classes")
    assert found.training[0][0].abs().max() < 0.01
    assert np.array_equal(found.training[1][0][0], 2 * np.tri(8) - 1)


def test_a_folder_s_own_split_is_kept(tmp_path):
    folder(tmp_path / "train", "a", "b", "c")
    folder(tmp_path / "val", "b", "c", count=2)
    found = data.image_folder(tmp_path)
    assert (len(found.training), [label for _, label in found.held_out]) == (15, [1, 1, 2, 2])


def test_a_split_without_classes_is_not_read_as_two_classes(tmp_path):
    with pytest.raises(BadInput, match="one subfolder of images for each class"):
        data.image_folder(folder(tmp_path, "train", "val"))


def test_a_broken_image_is_named_and_the_time_is_kept(bench, tmp_path):
    root = folder(tmp_path / "images", "a", "b")
    (root / "a" / "1.png").write_text("no image")
    result, output = bench("mlp", "--data", root, status=1)
    assert f"Cannot read the image '{root / 'a' / '1.png'}'" in output
    assert "A failed after its timing" in output
    assert result.workloads[0].throughput


def test_the_public_digits_come_with_their_credit_and_a_fair_split():
    digits = data.labelled_images(28, None)
    assert "LeCun" in digits.description
    assert len(digits.training) == 4000
    assert np.bincount([label for _, label in data._digits().held_out]).tolist() == [100] * 10
