"""Training jobs with random weights and inputs, and with dropout off. Each takes a batch size and a length or side."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

from anygpu.bench.job import Job

CLASSES = 1000
_MOMENTUM = partial(torch.optim.SGD, lr=0.01, momentum=0.9)


def classifier(
    model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor, scores: Callable[..., torch.Tensor] | None = None
) -> Job:
    scored = scores or model
    return Job(model, (inputs, labels), lambda x, labels: functional.cross_entropy(scored(x), labels), scores=scored)


def image_classifier(model: nn.Module, batch: int, side: int) -> Job:
    """A job for an image model from transformers."""
    images, labels = torch.randn(batch, 3, side, side), torch.randint(CLASSES, (batch,))
    return classifier(model, images, labels, lambda images: model(images).logits)


def language_model(model: Any, batch: int, length: int) -> Job:
    """A job for a language model from transformers."""
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return Job(model, (tokens,), lambda tokens: model(tokens, labels=tokens, use_cache=False).loss)


def _resnet(**shape: Any) -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(**shape)
    config.num_labels = CLASSES
    return ResNetForImageClassification(config)


def resnet50(batch: int, side: int) -> Job:
    model = _resnet()
    # At full strength, fifty untrained layers amplify rounding until no two implementations' gradients agree.
    for name, parameter in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):
            nn.init.constant_(parameter, 0.1)
    return image_classifier(model, batch, side)._replace(optimizer=_MOMENTUM)


def resnet8(batch: int, side: int) -> Job:
    model = _resnet(layer_type="basic", depths=[1, 1, 1], embedding_size=32, hidden_sizes=[32, 64, 128])
    return image_classifier(model, batch, side)._replace(optimizer=partial(torch.optim.AdamW, lr=1e-3))


def _monai_networks() -> ModuleType:
    """Imports them. MONAI 1.6 marks two classes with a decorator that PyTorch 2.16 has removed."""
    with mock.patch.object(torch.jit, "interface", lambda marked: marked, create=True):
        return importlib.import_module("monai.networks.nets")


def densenet121(batch: int, side: int) -> Job:
    model = _monai_networks().DenseNet121(spatial_dims=2, in_channels=3, out_channels=CLASSES)
    job = classifier(model, torch.randn(batch, 3, side, side), torch.randint(CLASSES, (batch,)))
    return job._replace(optimizer=_MOMENTUM)


def unet(batch: int, side: int) -> Job:
    """Gives each pixel one of four classes."""
    # It prints its widths.
    with contextlib.redirect_stdout(None):
        model = _monai_networks().BasicUNet(spatial_dims=2, in_channels=3, out_channels=4)
    # Its padding serves odd sides. On the others it would only copy each feature map once more.
    for level in (model.upcat_1, model.upcat_2, model.upcat_3, model.upcat_4):
        level.is_pad = side % 16 != 0
    return classifier(model, torch.randn(batch, 3, side, side), torch.randint(4, (batch, side, side)))


def gpt2(batch: int, length: int, blocks: int = 12, **sizes: Any) -> Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=blocks, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **sizes)
    model = GPT2LMHeadModel(config)
    # Unset, it is guessed with a warning, which cuts every compiler's graph in two.
    model.loss_type = "ForCausalLM"
    return language_model(model, batch, length)


def lstm(batch: int, length: int, width: int = 256) -> Job:
    embed, layers, head = parts = nn.Embedding(4096, width), nn.LSTM(width, width, 2), nn.Linear(width, 4096)

    def loss(tokens: torch.Tensor) -> torch.Tensor:
        by_time = tokens.T
        return functional.cross_entropy(head(layers(embed(by_time[:-1]))[0]).flatten(0, 1), by_time[1:].flatten())

    return Job(nn.ModuleList(parts), (torch.randint(4096, (batch, length + 1)),), loss)


def mlp(batch: int, width: int) -> Job:
    """A tiny MLP that measures overhead: it has 13,130 parameters at a width of 64."""
    hidden = (layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU()))
    model = nn.Sequential(*hidden, nn.Linear(width, 10))
    return classifier(model, torch.randn(batch, width), torch.randint(10, (batch,)))
