"""Whole models from `transformers` train as they do on the CPU, with every operator on the device."""

import copy

import pytest
import torch
import transformers
from support import MINIMAL, NATIVE

VOCABULARY = 96
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def gpt2():
    sizes = {"vocab_size": VOCABULARY, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 4}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **NO_DROPOUT, bos_token_id=0, eos_token_id=0))


def llama():
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config)


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=10)
    return transformers.ResNetForImageClassification(config)


def text(vocabulary=VOCABULARY):
    tokens = torch.randint(vocabulary, (2, 16))
    mask = torch.ones_like(tokens)
    mask[1, 12:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def images(side=32):
    return {"pixel_values": torch.randn(4, 3, side, side), "labels": torch.randint(10, (4,))}


def sgd(parameters, lr=0.02):
    return torch.optim.SGD(parameters, lr=lr, momentum=0.9)


def adamw(parameters, lr=1e-3):
    return torch.optim.AdamW(parameters, lr=lr)


def losses(model, batch, make_optimizer, device, steps=4):
    model = copy.deepcopy(model).to(device).train()
    optimizer = make_optimizer(model.parameters())
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    history = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return torch.tensor(history)


def assert_follows_cpu(model, batch, make_optimizer, device, rtol=1e-4):
    actual, expected = (losses(model, batch, make_optimizer, each) for each in (device, "cpu"))
    assert expected[-1] < 0.99 * expected[0], "the steps are too small to tell training from standing still"
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0)


@pytest.mark.parametrize(("build", "batch"), [(gpt2, text), (llama, text), (resnet, images)])
@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_losses_follow_the_cpu(build, batch, make_optimizer):
    assert_follows_cpu(build(), batch(), make_optimizer, NATIVE)


# Each model compiles dozens of the GPU schedule's programs, which is slow on a CPU driver.
@pytest.mark.slow
@pytest.mark.parametrize(("build", "batch"), [(gpt2, text), (llama, text), (resnet, images)])
def test_losses_follow_the_cpu_on_the_minimal_profile(build, batch):
    assert_follows_cpu(build(), batch(), adamw, MINIMAL)


@pytest.mark.slow
@pytest.mark.parametrize("build", [gpt2, llama])
def test_greedy_generation_matches_the_cpu(build):
    model, prompt = build().eval(), torch.randint(3, VOCABULARY, (2, 5))
    settings = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 1}
    expected = model.generate(prompt, **settings)
    assert torch.equal(model.to(NATIVE).generate(prompt.to(NATIVE), **settings).cpu(), expected)


def test_sampling_follows_the_seed():
    model, prompt = gpt2().eval().to(NATIVE), torch.randint(3, VOCABULARY, (2, 5), device=NATIVE)

    def sample(seed):
        torch.manual_seed(seed)
        return model.generate(prompt, max_new_tokens=4, do_sample=True, top_k=0, temperature=0.8, pad_token_id=1)

    assert torch.equal(sample(1), sample(1))
    assert not torch.equal(sample(1), sample(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_optimizer",
    [pytest.param(lambda p: sgd(p, lr=1e-3), marks=pytest.mark.exhaustive), lambda p: adamw(p, lr=5e-5)],
    ids=["sgd", "adamw"],
)
def test_distilgpt2_fine_tunes(make_optimizer):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **NO_DROPOUT)
    assert_follows_cpu(model, text(model.config.vocab_size), make_optimizer, NATIVE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_optimizer",
    [lambda p: sgd(p, lr=1e-5), pytest.param(lambda p: adamw(p, lr=1e-6), marks=pytest.mark.exhaustive)],
    ids=["sgd", "adamw"],
)
def test_resnet50_fine_tunes(make_optimizer):
    """The rates are low because larger steps are chaotic: the CPU's float32 then strays 5% from its own float64."""
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    assert_follows_cpu(model, images(side=96), make_optimizer, NATIVE, rtol=1e-3)


def test_a_loaded_model_switches_to_training(tmp_path):
    """Only `from_pretrained` turns on the hub's kernels, whose library refuses devices that it does not know."""
    llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(NATIVE)
    assert model.train().training
    assert not model.eval().training
