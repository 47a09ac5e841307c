"""Recent architectures in tiny configurations give the CPU's outputs and gradients, all on the device."""

import copy

import pytest
import torch
from support import MINIMAL, NATIVE
from torch.utils._pytree import tree_leaves, tree_map_only

TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "initializer_range": 0.2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def of_transformers(kind, task, **settings):
    import transformers

    return getattr(transformers, f"AutoModel{task}").from_config(transformers.AutoConfig.for_model(kind, **settings))


def tokens():
    """The second row is padded."""
    numbers = torch.randint(8, 64, (2, 12))
    mask = torch.ones_like(numbers)
    mask[1, :3] = 0
    return {"input_ids": numbers, "attention_mask": mask, "labels": numbers.masked_fill(mask == 0, -100)}


def language(kind, **settings):
    return lambda: (of_transformers(kind, "ForCausalLM", **TEXT | settings), tokens())


def mixture(kind, experts=4, **settings):
    count = "num_local_experts" if kind in ("mixtral", "gpt_oss") else "num_experts"
    settings |= {count: experts, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "head_dim": 8}
    return language(kind, **settings)


def qwen3_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4, "patch_size": 4}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    marks = {"image_token_id": 3, "video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
    text = TEXT | {"head_dim": 8, "rope_parameters": rope}
    model = of_transformers("qwen3_vl", "ForImageTextToText", text_config=text, vision_config=vision, **marks)
    numbers = torch.tensor([[9, 5, *[3] * 6, 6, 20, 31, 12]])
    image = {"pixel_values": torch.randn(24, 96), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    return model, {"input_ids": numbers, "mm_token_type_ids": (numbers == 3).int(), "labels": numbers, **image}


def parakeet():
    encoder = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    encoder |= {"num_mel_bins": 16, "subsampling_conv_channels": 8}
    model = of_transformers("parakeet_ctc", "ForCTC", encoder_config=encoder, vocab_size=16, pad_token_id=15)
    mask = (torch.arange(96) < torch.tensor([[96], [70]])).long()
    return model, {
        "input_features": torch.randn(2, 96, 16),
        "attention_mask": mask,
        "labels": torch.randint(15, (2, 4)),
    }


def timesfm():
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "head_dim": 8,
    }
    lengths = {"patch_length": 8, "context_length": 64, "horizon_length": 8}
    model = of_transformers("timesfm", "ForTimeSeriesPrediction", **sizes, **lengths)
    return model, {
        "past_values": [torch.randn(64), torch.randn(40)],
        "freq": [0, 1],
        "future_values": torch.randn(2, 8),
    }


def wan():
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32}
    model = diffusers.WanTransformer3DModel(**sizes, in_channels=4, out_channels=4, num_layers=1, rope_max_seq_len=16)
    inputs = {"hidden_states": torch.randn(1, 4, 2, 8, 8), "encoder_hidden_states": torch.randn(1, 6, 16)}
    return model, inputs | {"timestep": torch.tensor([7])}


def flux():
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    model = diffusers.FluxTransformer2DModel(
        **sizes, in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 4)
    )
    inputs = {"hidden_states": torch.randn(1, 32, 4), "encoder_hidden_states": torch.randn(1, 6, 16)}
    places = {"img_ids": torch.randint(9, (32, 3)).float(), "txt_ids": torch.zeros(6, 3)}
    return model, inputs | places | {"pooled_projections": torch.randn(1, 16), "timestep": torch.tensor([0.007])}


def sana():
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_cross_attention_heads": 2, "sample_size": 6}
    sizes |= {"cross_attention_head_dim": 8, "cross_attention_dim": 16, "caption_channels": 8}
    model = diffusers.SanaTransformer2DModel(**sizes, in_channels=4, out_channels=4, num_layers=1)
    inputs = {"hidden_states": torch.randn(2, 4, 6, 6), "encoder_hidden_states": torch.randn(2, 5, 8)}
    return model, inputs | {"timestep": torch.tensor([7, 3])}


def of_timm(name, side, **settings):
    def made():
        import timm

        return timm.create_model(name, num_classes=8, **settings), {"x": torch.randn(2, 3, side, side)}

    return made


LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "n_group": 2, "topk_group": 1}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}

ARCHITECTURES = {
    "mixtral": mixture("mixtral", output_router_logits=True),
    "qwen3_moe": mixture("qwen3_moe"),
    "olmoe": mixture("olmoe"),
    "gpt_oss": mixture("gpt_oss", sliding_window=5),
    "qwen3_next": mixture(
        "qwen3_next", **DELTA, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]
    ),
    "falcon_h1": language("falcon_h1", **MAMBA),
    "deepseek_v32": language(
        "deepseek_v32", **LATENT, **ROUTED, num_key_value_heads=4, first_k_dense_replace=0, index_head_dim=16
    ),
    "xlstm": language("xlstm", hidden_size=128, num_heads=2, num_blocks=1, chunk_size=4, use_cache=False),
    "qwen3_vl": qwen3_vl,
    "parakeet": parakeet,
    "timesfm": timesfm,
    "wan": wan,
    "flux": flux,
    "sana": sana,
    "efficientvim": of_timm("efficientvim_m1", 64, embed_dim=(32, 32, 32), depths=(1, 1, 1), state_dim=(4, 4, 4)),
    "naflexvit": of_timm("naflexvit_base_patch16_gap", 48, embed_dim=32, depth=1, num_heads=4),
}


def outputs_and_gradients(model, inputs, device):
    """Of the loss, or else of a fixed weighting of the first output."""
    model = copy.deepcopy(model).to(device)
    outputs = model(**tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs))
    tensors = [leaf for leaf in tree_leaves(outputs) if torch.is_tensor(leaf) and leaf.requires_grad]
    loss = getattr(outputs, "loss", None)
    if loss is None:
        loss = (tensors[0].flatten() * torch.arange(tensors[0].numel()).cos().to(device)).sum()
    loss.backward()
    gradients = torch.cat([each.grad.cpu().flatten() for each in model.parameters() if each.grad is not None])
    return [*(tensor.detach().cpu() for tensor in tensors), gradients]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "mixtral" else pytest.mark.exhaustive)
        for name in ARCHITECTURES
    ],
)
def test_forward_and_backward_as_on_the_cpu(name, device=NATIVE):
    model, inputs = ARCHITECTURES[name]()
    expected, actual = (outputs_and_gradients(model.eval(), inputs, each) for each in ("cpu", device))
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * theirs.square().mean().sqrt().item())


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["wan", "flux"])
def test_rotary_tables_in_float64_on_a_device_without_it(name):
    test_forward_and_backward_as_on_the_cpu(name, MINIMAL)


def launches(work):
    """In a second run, which has nothing to set up."""
    for _ in range(2):
        before = torch.anygpu.kernel_stats(NATIVE)["launched"]
        work()
        torch.anygpu.synchronize(NATIVE)
    return torch.anygpu.kernel_stats(NATIVE)["launched"] - before


@pytest.mark.slow
@pytest.mark.usefixtures("nothing_fused")
def test_experts_train_and_generate_with_launches_that_do_not_grow_with_their_number():
    def counts(experts):
        model, inputs = mixture("mixtral", experts)()
        prompt, settings = inputs["input_ids"][:1], {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
        expected = model.generate(prompt, **settings)
        model, inputs = model.to(NATIVE), {name: each.to(NATIVE) for name, each in inputs.items()}
        assert model.generate(prompt.to(NATIVE), **settings).cpu().equal(expected)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []

        def step():
            losses.append(model(**inputs).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()

        found = launches(step), launches(lambda: model.generate(prompt.to(NATIVE), **settings))
        assert losses[-1] < losses[0]
        return found

    assert counts(4) == counts(64)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled_experts_take_one_launch_for_each_product(dtype):
    experts = mixture("mixtral", 16)()[0].model.layers[0].mlp.experts.to(dtype)
    inputs = torch.randn(24, 32, dtype=dtype), torch.randint(16, (24, 2)), torch.rand(24, 2, dtype=dtype)
    expected = experts(*inputs)
    compiled = torch.compile(experts.to(NATIVE), backend="anygpu", fullgraph=True)
    with torch.anygpu.profile() as profile:
        actual = compiled(*(each.to(NATIVE) for each in inputs))
        actual.sum().backward()
    assert sum("matmul_kernel" in kernel.source for kernel in profile.kernels) == 5
    torch.testing.assert_close(
        actual.cpu(), expected, rtol=0, atol=8 * torch.finfo(dtype).eps * expected.abs().max().item()
    )
