"""Training jobs on seeded weights with dropout off. Each is built from a batch size and a length or side."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from benchmarks.inputs import integers, normal


class Job(NamedTuple):
    model: nn.Module
    batch: tuple[torch.Tensor, ...]
    loss: Callable[..., torch.Tensor]
    optimizer: Callable[..., torch.optim.Optimizer] = partial(torch.optim.AdamW, lr=1e-4)


def _language_job(model: nn.Module, tokens: torch.Tensor) -> Job:
    return Job(model, (tokens,), lambda tokens: model(tokens, labels=tokens, use_cache=False).loss)


def gpt2(batch: int, length: int, blocks: int = 12) -> Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=blocks, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    model = GPT2LMHeadModel(config)
    # Unset, it is guessed with a warning, which cuts every compiler's graph in two.
    model.loss_type = "ForCausalLM"
    return _language_job(model, integers(config.vocab_size, batch, length))


def llama(batch: int, length: int) -> Job:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    return _language_job(LlamaForCausalLM(config), integers(config.vocab_size, batch, length))


def resnet50(batch: int, side: int) -> Job:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig()
    config.num_labels = 1000
    model = ResNetForImageClassification(config)
    return Job(
        model,
        (normal(batch, 3, side, side), integers(1000, batch)),
        lambda images, labels: model(images, labels=labels).loss,
        # From random weights, larger steps amplify rounding until no two float32 implementations agree.
        partial(torch.optim.SGD, lr=1e-5, momentum=0.9),
    )


def digits(batch: int, side: int) -> Job:
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * side * side, 10)),
    )
    return _classifier_job(model, normal(batch, 1, side, side), integers(10, batch))


def _classifier_job(model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> Job:
    return Job(model, (inputs, labels), lambda inputs, labels: functional.cross_entropy(model(inputs), labels))


def mlp(batch: int, width: int) -> Job:
    """13,130 parameters at a width of 64, so it measures overhead."""
    hidden = (layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU()))
    return _classifier_job(nn.Sequential(*hidden, nn.Linear(width, 10)), normal(batch, width), integers(10, batch))


def vit(batch: int, side: int) -> Job:
    """ViT-S/16."""
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536, image_size=side)
    config.num_labels = 1000
    model = ViTForImageClassification(config)
    return Job(model, (normal(batch, 3, side, side), integers(1000, batch)), lambda x, y: model(x, labels=y).loss)


def _normed(inputs: int, outputs: int, window: int) -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm2d(inputs), nn.ReLU(), nn.Conv2d(inputs, outputs, window, padding="same", bias=False)
    )


class _DenseLayer(nn.Sequential):
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.cat([features, super().forward(features)], 1)


def densenet(batch: int, side: int) -> Job:
    """DenseNet-BC with 40 layers that each add 24 channels."""
    channels, growth = 48, 24
    layers: list[nn.Module] = [nn.Conv2d(3, channels, 3, padding=1)]
    for block in range(3):
        for _ in range(6):
            layers.append(_DenseLayer(_normed(channels, 4 * growth, 1), _normed(4 * growth, growth, 3)))
            channels += growth
        if block < 2:
            layers += [_normed(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
    model = nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))
    return _classifier_job(model, normal(batch, 3, side, side), integers(10, batch))


class _UNetLevel(nn.Module):
    def __init__(self, inputs: int, width: int, levels_below: int) -> None:
        super().__init__()
        self.down = nn.Sequential(_normed(inputs, width, 3), _normed(width, width, 3))
        self.below = None
        if levels_below:
            inner = _UNetLevel(width, 2 * width, levels_below - 1)
            self.below = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * width, width, 2, stride=2))
            self.up = nn.Sequential(_normed(2 * width, width, 3), _normed(width, width, 3))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.down(images)
        return self.up(torch.cat([features, self.below(features)], 1)) if self.below else features


def unet(batch: int, side: int) -> Job:
    model = nn.Sequential(_UNetLevel(3, 32, 3), nn.Conv2d(32, 4, 1))
    return _classifier_job(model, normal(batch, 3, side, side), integers(4, batch, side, side))


def lstm(batch: int, length: int) -> Job:
    embed, layers, head = parts = nn.Embedding(4096, 256), nn.LSTM(256, 256, 2), nn.Linear(256, 4096)

    def loss(tokens: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(head(layers(embed(tokens[:-1]))[0]).flatten(0, 1), tokens[1:].flatten())

    return Job(nn.ModuleList(parts), (integers(4096, length + 1, batch),), loss)
