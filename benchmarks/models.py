"""The training jobs that `anygpu bench` has no recipe for, in the form of those that it has."""

from __future__ import annotations

from functools import partial

import torch
from torch import nn

from anygpu.bench import Job, models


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
    return models.language_model(LlamaForCausalLM(config), batch, length)


def digits(batch: int, side: int) -> Job:
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * side * side, 10)),
    )
    return models.classifier(model, torch.randn(batch, 1, side, side), torch.randint(10, (batch,)))


def vit(batch: int, side: int) -> Job:
    """ViT-S/16."""
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536, image_size=side)
    config.num_labels = models.CLASSES
    return models.image_classifier(ViTForImageClassification(config), batch, side)


def with_small_steps(job: Job) -> Job:
    """From random weights, larger steps amplify rounding until no two float32 implementations' losses agree."""
    return job._replace(optimizer=partial(torch.optim.SGD, lr=1e-5, momentum=0.9))
