"""Train a Keras 3 model on scikit-learn's handwritten digits in mixed precision, and save it as a .keras file."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

# Keras reads both when it is imported. Without the second it stays on the CPU.
os.environ["KERAS_BACKEND"] = "torch"
os.environ.setdefault("KERAS_TORCH_DEVICE", "anygpu")

import anygpu  # noqa: F401

# isort: split
import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

BATCH = 64


def load_data() -> list[np.ndarray]:
    """Images and labels, in whole batches: a batch of another size would need kernels of its own."""
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype("float32")
    sizes = {"train_size": 21 * BATCH, "test_size": 7 * BATCH}
    return train_test_split(images, digits.target, **sizes, stratify=digits.target, random_state=0)


def build_model() -> keras.Model:
    """A convolution finds strokes, an LSTM reads them row by row, and attention relates the rows."""
    images = keras.Input((8, 8, 1))
    strokes = layers.Conv2D(8, 3, padding="same", activation="relu")(images)
    rows = layers.LSTM(64, return_sequences=True)(layers.Reshape((8, 64))(strokes))
    rows = layers.LayerNormalization()(rows + layers.MultiHeadAttention(4, 16)(rows, rows))
    # The loss needs float32 under any policy.
    return keras.Model(images, layers.Dense(10, dtype="float32")(layers.Flatten()(rows)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5, help="default: 5")
    parser.add_argument(
        "--precision",
        choices=["float32", "mixed_bfloat16", "mixed_float16"],
        default="mixed_float16",
        help="Keras's dtype policy (default: mixed_float16)",
    )
    parser.add_argument("--output", type=Path, default=Path("digits.keras"), help="default: digits.keras")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    if arguments.output.suffix != ".keras" or not arguments.output.parent.is_dir():
        parser.error("--output must end in .keras, and lie in a folder that exists")
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(arguments.precision)
    images, held_out_images, labels, held_out_labels = load_data()
    model = build_model()
    # Under mixed_float16, `compile` adds loss scaling by itself.
    model.compile(keras.optimizers.Adam(3e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    print(f"Training on {model.weights[0].value.device}. A first run compiles its kernels during the first epoch.")
    model.fit(images, labels, batch_size=BATCH, epochs=arguments.epochs, verbose=2)
    guesses = model.predict(held_out_images, batch_size=BATCH, verbose=0).argmax(1)
    print(f"Held-out accuracy: {np.mean(guesses == held_out_labels):.2%}")
    model.save(arguments.output)
    print(f"Saved {arguments.output}. `keras.saving.load_model` reads it on any device, without anygpu.")


if __name__ == "__main__":
    main()
