import re
import sys

import pytest
import torch
from running import assert_classifier_learned, run

from examples import finetune_gpt2


@pytest.mark.parametrize("content", [b"caf\xc3\xa9\nau lait\n", b"\xef\xbb\xbfcaf\xc3\xa9\r\nau lait\r\n"])
def test_text_is_read_alike_with_a_byte_order_mark_and_crlf(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    assert finetune_gpt2.read_text(tmp_path / "text") == "café\nau lait\n"


@pytest.mark.parametrize(
    ("content", "message"), [(None, "Cannot read"), ("café".encode("utf-16"), "not UTF-8"), (b" \r\n", "is empty")]
)
def test_an_unusable_file_is_explained(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune_gpt2.read_text(tmp_path / "text")


def test_too_short_a_text_is_explained():
    with pytest.raises(SystemExit, match="it has 159 tokens, and at least 160"):
        finetune_gpt2.split_windows(torch.arange(159), 128)


@pytest.mark.parametrize("count", [160, 1279, 50_000])
def test_held_out_tokens_are_never_trained_on(count):
    training, held_out = finetune_gpt2.split_windows(torch.arange(count), 128)
    assert training.max() < held_out.min()


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision", ["float32", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("bfloat16", "float16"))]
)
def test_the_classifier_reaches_97_percent(precision):
    output = run(sys.executable, "examples/classify_digits.py", "--precision", precision).stdout
    print(output)
    assert_classifier_learned(output)


def held_out_losses(*options):
    """Before and after the fine-tune."""
    output = run(sys.executable, "examples/finetune_gpt2.py", "--length", "64", *options).stdout
    print(output)
    return [float(loss) for loss in re.findall(r"Held-out loss \w+: ([\d.]+)", output)]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_fine_tuning_lowers_the_held_out_loss_and_the_saved_model_keeps_it(tmp_path):
    before, after = held_out_losses("--steps", "10", "--output", tmp_path)
    assert after < before - 0.1
    reloaded, _ = held_out_losses("--steps", "1", "--model", tmp_path, "--device", "cpu")
    assert reloaded == pytest.approx(after, abs=0.002)


@pytest.mark.exhaustive
def test_fine_tuning_in_mixed_precision_reaches_the_float32_loss():
    _, after = held_out_losses("--steps", "10")
    for precision in ("bfloat16", "float16"):
        _, mixed = held_out_losses("--steps", "10", "--precision", precision)
        assert mixed == pytest.approx(after, abs=0.03), precision


KERAS_ELSEWHERE = """
import sys, keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
x, y = load_digits(return_X_y=True)
_, x, _, y = train_test_split(x, y, train_size=1344, test_size=448, stratify=y, random_state=0)
guesses = keras.saving.load_model(sys.argv[1]).predict(x.reshape(-1, 8, 8, 1) / 16, 448, verbose=0).argmax(1)
assert "anygpu" not in sys.modules
print(100 * (guesses == y).mean())
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_keras_learns_and_its_file_keeps_the_accuracy_without_anygpu(tmp_path, precision):
    file = tmp_path / "digits.keras"
    output = run(sys.executable, "examples/train_keras.py", "--precision", precision, "--output", file).stdout
    accuracy = float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1])
    assert "Training on anygpu:0" in output and accuracy >= 90
    reloaded = run(sys.executable, "-c", KERAS_ELSEWHERE, file, KERAS_BACKEND="torch", KERAS_TORCH_DEVICE="cpu")
    assert float(reloaded.stdout) == pytest.approx(accuracy, abs=1)
