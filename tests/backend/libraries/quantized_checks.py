"""Quantised models in transformers, PEFT and TRL. `test_libraries.py` runs this file with and without the alias."""

import io
import sys

import pytest
import torch

IS_ALIASED = torch.cuda.is_available()
DEVICE = "cuda" if IS_ALIASED else "anygpu"
if IS_ALIASED:
    import torch._dynamo

    # As in a build of PyTorch without CUDA, where the compiler does not ask for it.
    vars(torch._C).pop("_cuda_getCurrentRawStream", None)

import peft  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402

import anygpu  # noqa: E402, F401
from examples import finetune_qlora  # noqa: E402

TOKENS = torch.randint(3, 96, (2, 32), generator=torch.Generator().manual_seed(0))
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
FORMATS = {"nf4": NF4, "int8": {"load_in_8bit": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny chat model, with a token for each letter."""
    folder, letters = tmp_path_factory.mktemp("model"), ["$", *map(chr, range(ord("0"), ord("z") + 1))]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}${% endfor %}{{ 'a:' * add_generation_prompt }}"
    special = {"eos_token": "$", "pad_token": "$", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.1, eos_token_id=0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def load(folder, device, **options):
    config = {"quantization_config": transformers.BitsAndBytesConfig(**options)} if options else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device, **config)


def logits(model):
    # With a gradient, the library's CPU kernel stays in float32.
    model.enable_input_require_grads()
    return model(TOKENS.to(model.device)).logits.detach().cpu()


@pytest.mark.parametrize("name", FORMATS)
def test_a_model_is_quantised_as_it_loads_and_is_saved(folder, name, tmp_path):
    model = load(folder, DEVICE, **FORMATS[name])
    weight = model.model.layers[0].mlp.up_proj.weight
    assert weight.device.type == "anygpu" and weight.itemsize == 1
    found = logits(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, DEVICE)), found)
    errors = (logits(load(tmp_path, "cpu")) - found).abs().amax(-1)
    # In int8, a last bit can round an activation the other way, which moves that token by a step of the grid.
    assert errors.max() < 1e-4 if name == "nf4" else errors.median() < 1e-4 and errors.max() < 5e-2
    torch.testing.assert_close(logits(load(folder, "cpu", **FORMATS[name])), found, rtol=0, atol=5e-2)


def fine_tuned(model, folder, output):
    import datasets
    import trl

    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    for name, adapter in model.named_parameters():
        if "lora_A" in name:
            adapter.data.copy_(torch.randn(adapter.shape, generator=torch.Generator().manual_seed(len(name))) / 8)
    options = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-2, "optim": "paged_adamw_8bit", "bf16": False}
    arguments = trl.SFTConfig(output, **options, use_cpu=model.device.type == "cpu", per_device_train_batch_size=2)
    data = datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()})
    trainer = trl.SFTTrainer(model, arguments, None, data, None, transformers.AutoTokenizer.from_pretrained(folder))
    trainer.train()
    trainer.accelerator.state._reset_state(reset_partial_state=True)
    return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_trl_trains_adapters_as_on_the_cpu_and_they_merge(folder, tmp_path):
    load(folder, DEVICE, **NF4).save_pretrained(base := tmp_path / "base")
    (model, losses), (_, expected) = (fine_tuned(load(base, each), folder, tmp_path) for each in (DEVICE, "cpu"))
    assert model.device.type == "anygpu"
    assert losses == pytest.approx(expected, abs=2e-2) and losses[-1] < losses[0] - 0.2
    adapters = tmp_path / "checkpoint-3"
    merged = (peft.PeftModel.from_pretrained(load(base, each), adapters).merge_and_unload() for each in (DEVICE, "cpu"))
    # Merging rounds the weights to 4 bits again, and the library's CPU kernel misses the nearest code of a few scales.
    torch.testing.assert_close(*map(logits, merged), rtol=0, atol=5e-2)


def test_the_example_teaches_an_answer(folder, tmp_path, monkeypatch, capsys):
    data = tmp_path / "chats.jsonl"
    data.write_text('{"messages": [{"role": "user", "content": "who?"}, {"role": "assistant", "content": "anygpu"}]}')
    options = ["--model", folder, "--device", DEVICE, "--precision", "float32", "--learning-rate", "0.01", "--chat"]
    monkeypatch.setattr(sys, "argv", ["", *map(str, [data, *options, "--steps", 12, "--output", tmp_path])])
    monkeypatch.setattr(sys, "stdin", io.StringIO("who?\n"))
    finetune_qlora.main()
    before, after = capsys.readouterr().out.split("After:")
    assert "Model: anygpu\n" not in before and after.count("Model: anygpu\n") == 2
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    "content", ["", "{", '{"messages": [{"role": "user", "content": "alone"}]}', '{"messages": 3}']
)
def test_the_example_explains_a_bad_file(tmp_path, content):
    (tmp_path / "chats").write_text(content)
    with pytest.raises(SystemExit, match="Line 1 of .* must have the form" if content else "is empty"):
        finetune_qlora.read_conversations(tmp_path / "chats")


@pytest.mark.skipif(not IS_ALIASED, reason="only the alias makes libraries look for CUDA's functions")
def test_a_function_that_the_build_lacks_is_named_when_it_is_called():
    with pytest.raises(NotImplementedError, match="_cuda_getCurrentRawStream: anygpu stands in for CUDA"):
        torch._C._cuda_getCurrentRawStream(0)
    assert not hasattr(torch._C, "_no_such_function")
