"""Pretrained models of ten families give the CPU's outputs and gradients, with every operator on the device."""

import re

import accelerate
import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from support import NATIVE

pytestmark = pytest.mark.slow


def text(labels=None):
    """The second row is padded."""
    tokens = torch.randint(1000, 5000, (2, 12))
    mask = torch.ones_like(tokens)
    mask[1, 9:] = 0
    labels = tokens.masked_fill(mask == 0, -100) if labels is None else torch.tensor(labels)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def image(height, width, **others):
    return {"pixel_values": torch.randn(1, 3, height, width), **others}


BOXES = {"class_labels": torch.tensor([17, 1]), "boxes": torch.tensor([[0.3, 0.4, 0.2, 0.5], [0.7, 0.5, 0.4, 0.3]])}

#: By family: the checkpoint, its class and its inputs.
MODELS = {
    "bert": ("cross-encoder/ms-marco-MiniLM-L6-v2", "SequenceClassification", lambda: text([1.0, 0.0])),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "SequenceClassification",
        lambda: text([1, 0]),
    ),
    "gpt2": ("distilbert/distilgpt2", "CausalLM", text),
    "llama": ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", text),
    "t5": ("google-t5/t5-small", "Seq2SeqLM", text),
    "resnet": ("microsoft/resnet-50", "ImageClassification", lambda: image(64, 64, labels=torch.tensor([7]))),
    "dinov2": ("facebook/dinov2-small", "", lambda: image(56, 70)),
    "detr": ("facebook/detr-resnet-50", "ObjectDetection", lambda: image(64, 96, labels=[BOXES])),
    "whisper": (
        "openai/whisper-tiny",
        "SpeechSeq2Seq",
        lambda: {"input_features": torch.randn(1, 80, 3000), "labels": torch.randint(1000, (1, 6))},
    ),
    "wav2vec2": (
        "facebook/wav2vec2-base-960h",
        "CTC",
        lambda: {"input_values": torch.randn(1, 6400), "labels": torch.randint(4, 32, (1, 5))},
    ),
}


#: From timm's names for the parts of a ResNet to those of `transformers`.
BACKBONE_NAMES = {
    r"layer(\d)\.": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.",
    r"(?<=\d\.)(conv|bn)(\d)": lambda found: f"layer.{int(found[2]) - 1}.{found[1]}1",
    r"model\.(?=conv1|bn1)": "model.embedder.embedder.",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"conv1": "convolution",
    r"bn1": "normalization",
}


def load_detr(checkpoint):
    """Its backbone is saved for timm, which needs torchvision. The same weights suit the ResNet of `transformers`."""

    def renamed(name):
        for pattern, replacement in BACKBONE_NAMES.items() if "backbone" in name else ():
            name = re.sub(pattern, replacement, name)
        return name

    saved = safetensors.torch.load_file(huggingface_hub.hf_hub_download(checkpoint, "model.safetensors"))
    config = transformers.DetrConfig.from_pretrained(checkpoint)
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    weights = {renamed(name): tensor for name, tensor in saved.items()}
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.requires_grad_()


def load(checkpoint, task):
    if task == "ObjectDetection":
        return load_detr(checkpoint)
    kind = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")
    return kind.from_pretrained(checkpoint, dtype=torch.float32)


def outputs_and_gradients(model, inputs, device):
    """Of the model's loss; without one, of a fixed random weighting of its outputs."""
    model.to(device).zero_grad()
    result = model(**accelerate.utils.send_to_device(inputs, device))
    outputs = {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
    assert {tensor.device for tensor in outputs.values()} == {torch.device(device)}
    generator = torch.Generator().manual_seed(1)
    weighted = ((each * torch.randn(each.shape, generator=generator).to(device)).sum() for each in outputs.values())
    (outputs["loss"] if "loss" in outputs else sum(weighted)).backward()
    gradients = {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return {name: tensor.detach().cpu() for name, tensor in outputs.items()}, gradients


def worst_error(actual, expected):
    """Relative to each tensor's norm. Some gradients, such as a key bias's, are zero but for rounding."""
    assert actual.keys() == expected.keys()
    floor = 1e-4 * max(tensor.norm() for tensor in expected.values())
    errors = [(actual[name] - tensor).norm() / max(tensor.norm(), floor) for name, tensor in expected.items()]
    return torch.stack(errors).max().item()


@pytest.mark.parametrize("family", MODELS)
def test_outputs_and_gradients_match_the_cpu(family):
    checkpoint, task, make_inputs = MODELS[family]
    model, inputs = load(checkpoint, task), make_inputs()
    expected, actual = (outputs_and_gradients(model, inputs, device) for device in ("cpu", NATIVE))
    of_outputs, of_gradients = map(worst_error, actual, expected)
    print(f"{family}: outputs {of_outputs:.1e}, gradients {of_gradients:.1e}")
    assert of_outputs < 1e-4
    assert of_gradients < 1e-3
