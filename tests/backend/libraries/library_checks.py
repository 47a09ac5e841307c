"""Other people's libraries with small models. `test_libraries.py` runs this file twice: under `anygpu run`, with the
lines that a CUDA user writes, and with each library's own device setting.
"""

import copy
import importlib

import accelerate
import diffusers
import lightning
import peft
import pytest
import safetensors.torch
import torch
import transformers

IS_ALIASED = torch.cuda.is_available()
DEVICE = "cuda" if IS_ALIASED else "anygpu"
if not IS_ALIASED:
    from anygpu.lightning import AnyGPUStrategy

TOKENS = torch.randint(3, 96, (16, 16), generator=torch.Generator().manual_seed(0))
TEXTS = [{"input_ids": row, "labels": row} for row in TOKENS]


def gpt2(dropout=0.0):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.1}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=1, pad_token_id=1)
    return transformers.GPT2LMHeadModel(config)


def is_on_device(model):
    return {parameter.device.type for parameter in model.parameters()} == {"anygpu"}


def weights(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def watch_products(model):
    """The devices and dtypes in which the output layer works."""
    seen = set()
    model.lm_head.register_forward_hook(lambda layer, inputs, output: seen.add((output.device.type, output.dtype)))
    return seen


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def trainer(model, folder, **options):
    options = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2} | options
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    arguments = transformers.TrainingArguments(folder, **options, **sizes, disable_tqdm=True)
    return transformers.Trainer(model, arguments, train_dataset=TEXTS, eval_dataset=TEXTS)


def losses(job, **options):
    job.train(**options)
    return [entry["loss"] for entry in job.state.log_history if "loss" in entry] + [job.evaluate()["eval_loss"]]


def test_no_library_has_renamed_what_we_patch():
    from anygpu.backend.patches.registry import IMPORT, PATCHES, applied

    assert transformers.Trainer and pytest.importorskip("kernels").kernelize
    for module in {patch.after for patch in PATCHES if patch.after and "*" not in patch.after}:
        if not module.startswith(("torch.", "triton.")):
            importlib.import_module(module)
    waiting = {patch.path for patch in PATCHES if patch.when is IMPORT and patch not in applied}
    assert not {path for path in waiting if not path.startswith(("torch.", "triton."))}


def test_trainer_follows_the_cpu(tmp_path):
    on_cpu = trainer(gpt2(), tmp_path, use_cpu=True)
    expected = losses(on_cpu)
    assert on_cpu.model.device.type == "cpu" and expected[-1] < expected[0] - 0.1
    job = trainer(gpt2(), tmp_path)
    assert losses(job) == pytest.approx(expected, rel=1e-4)
    assert is_on_device(job.model)


def test_trainer_resumes_with_the_same_dropout(tmp_path):
    whole = trainer(gpt2(dropout=0.2), tmp_path)
    whole.train()
    resumed = trainer(gpt2(dropout=0.2), tmp_path / "again")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert is_on_device(resumed.model)
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)


@pytest.mark.parametrize(("option", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_trainer_in_mixed_precision(tmp_path, option, dtype):
    expected = losses(trainer(gpt2(), tmp_path, use_cpu=True))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    model = gpt2()
    seen = watch_products(model)
    assert losses(trainer(model, tmp_path, gradient_checkpointing=True, **{option: True})) == pytest.approx(
        expected, rel=1e-2
    )
    assert seen == {("anygpu", dtype)}


def test_accelerate_trains_and_restores(tmp_path):
    def step(model, optimizer, batch, backward=torch.Tensor.backward):
        optimizer.zero_grad()
        loss = model(**batch).loss
        backward(loss)
        optimizer.step()
        return loss.item()

    def parts():
        model = gpt2()
        return model, torch.optim.AdamW(model.parameters(), 1e-2), torch.utils.data.DataLoader(TEXTS, 4)

    model, optimizer, batches = parts()
    expected = [step(model, optimizer, batch) for batch in batches]
    accelerator = accelerate.Accelerator(mixed_precision="fp16")
    model, optimizer, batches = accelerator.prepare(*parts())
    seen, before = watch_products(model), weights(model)
    accelerator.save_state(tmp_path)
    assert [step(model, optimizer, each, accelerator.backward) for each in batches] == pytest.approx(expected, rel=1e-2)
    assert seen == {("anygpu", torch.float16)}
    accelerator.load_state(tmp_path)
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    accelerator.free_memory()


@pytest.mark.parametrize("placement", ["named", "auto", "split"])
def test_device_map(tmp_path, placement):
    model = gpt2().eval()
    model.save_pretrained(tmp_path)
    split = {"transformer.h.1": "cpu"} | dict.fromkeys(
        ("transformer.wte", "transformer.wpe", "transformer.h.0", "transformer.ln_f", "lm_head"), DEVICE
    )
    device_map = {"named": DEVICE, "auto": "auto", "split": split}[placement]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map)
    assert loaded.device.type == "anygpu"
    torch.testing.assert_close(loaded(TOKENS[:4].to(DEVICE)).logits.cpu(), model(TOKENS[:4]).logits)


def test_pipeline():
    name, texts = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", ["A joy to watch.", "Dull."]
    expected = transformers.pipeline("text-classification", name, device="cpu")(texts)
    classify = transformers.pipeline("text-classification", name, **({} if IS_ALIASED else {"device": "anygpu"}))
    assert is_on_device(classify.model)
    assert classify(texts, batch_size=2) == [each | {"score": pytest.approx(each["score"])} for each in expected]


def test_beam_search_matches_the_cpu():
    model, prompt = gpt2().eval(), TOKENS[:2, :5]
    settings = {"max_new_tokens": 6, "num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.2}
    expected = model.generate(prompt, **settings)
    assert torch.equal(model.to(DEVICE).generate(prompt.to(DEVICE), **settings).cpu(), expected)


def test_sampling_follows_the_seed_and_keeps_to_the_likely_tokens():
    model, prompt = gpt2().eval(), TOKENS[:2, :5]
    on_device = copy.deepcopy(model).to(DEVICE)

    def sample(seed):
        transformers.set_seed(seed)
        settings = {"do_sample": True, "top_k": 5, "top_p": 0.9, "temperature": 0.8, "eos_token_id": None}
        return on_device.generate(prompt.to(DEVICE), max_new_tokens=6, **settings).cpu()

    drawn = sample(1)
    assert torch.equal(drawn, sample(1)) and not torch.equal(drawn, sample(2))
    likely = model(drawn).logits[:, 4:-1].topk(5).indices
    assert (likely == drawn[:, 5:, None]).any(-1).all()


def test_peft_trains_saves_loads_and_merges(tmp_path):
    def adapted():
        return peft.get_peft_model(gpt2(), peft.LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True))

    expected = losses(trainer(adapted(), tmp_path, use_cpu=True))
    job = trainer(adapted(), tmp_path)
    assert losses(job) == pytest.approx(expected, rel=1e-4)
    job.model.save_pretrained(tmp_path / "adapter")
    merged = peft.PeftModel.from_pretrained(gpt2().to(DEVICE), tmp_path / "adapter").merge_and_unload().eval()
    assert is_on_device(merged)
    tokens = TOKENS[:4].to(DEVICE)
    torch.testing.assert_close(merged(tokens).logits.cpu(), job.model.eval()(tokens).logits.cpu())


def test_safetensors(tmp_path):
    model = gpt2().to(DEVICE)
    other = type(model)(model.config).to(DEVICE)
    safetensors.torch.save_model(model, tmp_path / "model")
    safetensors.torch.load_model(other, tmp_path / "model", device=DEVICE)
    torch.testing.assert_close(weights(other), weights(model), rtol=0, atol=0)
    loaded = safetensors.torch.load_file(tmp_path / "model", device=0 if IS_ALIASED else DEVICE)
    assert {tensor.device.type for tensor in loaded.values()} == {"anygpu"}


class Language(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = gpt2(), []

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, on_epoch=True)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [("32-true", torch.float32, 1e-4), ("16-mixed", torch.float16, 1e-2), ("bf16-mixed", torch.bfloat16, 1e-2)],
)
def test_lightning_trains_and_resumes(tmp_path, precision, dtype, tolerance):
    def fit(epochs, checkpoint=None, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        job = lightning.Trainer(max_epochs=epochs, default_root_dir=tmp_path, gradient_clip_val=1, **quiet, **options)
        module = Language()
        seen = watch_products(module.model)
        job.fit(module, torch.utils.data.DataLoader(TEXTS, 4), ckpt_path=checkpoint)
        return module.losses, seen, job.checkpoint_callback.best_model_path

    def options():
        return {"precision": precision} | ({} if IS_ALIASED else {"strategy": AnyGPUStrategy()})

    first, seen, checkpoint = fit(1, **options())
    second, _, _ = fit(2, checkpoint, **options())
    assert first + second == pytest.approx(fit(2, accelerator="cpu")[0], rel=tolerance)
    assert seen == {("anygpu", dtype)}


def test_diffusion_follows_its_generator():
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet = diffusers.UNet2DModel(8, **blocks, block_out_channels=(16, 16), layers_per_block=1, norm_num_groups=4)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())

    def images(device, seed):
        generator = torch.Generator(device).manual_seed(seed)
        return torch.from_numpy(pipeline(generator=generator, num_inference_steps=3, output_type="np").images)

    expected = images("cpu", 1)
    pipeline.to(DEVICE)
    assert is_on_device(unet)
    torch.testing.assert_close(images(DEVICE, 1), expected, rtol=0, atol=1e-4)
    assert not torch.allclose(images(DEVICE, 2), expected)
