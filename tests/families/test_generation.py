"""What generating a token needs: a matrix times a few vectors, attention for one query, and no compiling."""

import pytest
import torch
import transformers
from support import AVX2, MINIMAL, NATIVE, assert_matches_cpu
from torch.nn.functional import scaled_dot_product_attention


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, shape).float()


def surrounded(tensor, device):
    """The same values, at an odd offset and with NaN on every side."""
    room = torch.full([extent + 3 for extent in tensor.shape], torch.nan, dtype=tensor.dtype)
    room[1:-2, 1:-2] = tensor
    return room.to(device)[1:-2, 1:-2]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("device", "dtype", "sizes"),
    [
        (NATIVE, torch.float32, [(1, 256, 256), (1, 301, 517), (1, 5, 20011), (1, 20011, 67), (1, 67, 9001)]),
        (NATIVE, torch.float32, [(2, 256, 256), (3, 301, 517), (8, 67, 1031)]),
        pytest.param(AVX2, torch.bfloat16, [(1, 301, 517), (5, 301, 517)], marks=pytest.mark.slow),
        pytest.param(NATIVE, torch.float64, [(1, 301, 517), (5, 301, 517)], marks=pytest.mark.slow),
    ],
)
def test_a_matrix_times_a_few_vectors_is_exact_and_reads_nothing_else(transposed, device, dtype, sizes):
    if dtype is torch.float64 and not torch.anygpu.get_device_properties(device).has_float64:
        pytest.skip("this device has no float64")
    for count, depth, width in sizes:
        vectors, matrix, bias = whole_numbers(count, depth), whole_numbers(depth, width), whole_numbers(width)
        vectors[0, 1], matrix[2, 3] = 0, torch.inf
        expected = torch.addmm(bias, vectors, matrix).to(dtype)
        vectors, matrix, bias = (each.to(dtype) for each in (vectors, matrix, bias))
        on_device = surrounded(matrix.T, device).T if transposed else surrounded(matrix, device)
        actual = torch.addmm(bias.to(device), surrounded(vectors, device), on_device)
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", [NATIVE, pytest.param(MINIMAL, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("queries", "key_heads", "keys"), [(1, 4, 1), (1, 2, 131), (1, 1, 70), (5, 2, 70)])
@pytest.mark.parametrize("masking", ["causal", "by row", "by head"])
def test_a_few_queries_attend_to_a_cache(device, queries, key_heads, keys, masking):
    def attend(query, key, value, mask):
        options = {"is_causal": True} if masking == "causal" else {"attn_mask": mask}
        return scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)

    mask = torch.rand(2, 4 if masking == "by head" else 1, queries, keys) < 0.7
    mask[1, 0, 0] = False
    operands = torch.randn(2, queries, 4, 16).transpose(1, 2), *torch.randn(2, 2, key_heads, keys, 16)
    assert_matches_cpu(attend, *operands, mask, device=device, gradients=False)


@pytest.mark.slow
@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
@pytest.mark.usefixtures("nothing_fused")
def test_a_growing_cache_compiles_nothing(device):
    """The first tokens see every alignment of a length. The rest pass 32, 64, 96 and 128."""
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    )
    prompt, mask = torch.randint(3, 96, (2, 3)), torch.tensor([[1, 1, 1], [0, 1, 1]])
    settings = {"max_new_tokens": 130, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    expected = model.generate(prompt, attention_mask=mask, **settings)
    programs = []

    def count_programs(*_):
        stats = torch.anygpu.kernel_stats(device)
        programs.append(stats["compiled"] + stats["loaded"])

    model.to(device).register_forward_hook(count_programs)
    assert torch.equal(model.generate(prompt.to(device), attention_mask=mask.to(device), **settings).cpu(), expected)
    assert programs[-1] == programs[20]
