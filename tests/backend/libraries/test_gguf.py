"""diffusers' GGUF layers, which expand their blocks with PyTorch's operators at each call."""

import pytest
import torch
from support import MINIMAL, NATIVE

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
ROWS, DEPTH = 512, 768
#: Where each block has its scales in half precision. Random bytes there might be infinite.
HALVES = {
    "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "Q2_K": [80, 82], "Q3_K": [108],
    "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "IQ4_NL": [0], "IQ4_XS": [0],
}  # fmt: skip


def layer_of(kind):
    gguf, utils = pytest.importorskip("gguf"), pytest.importorskip("diffusers.quantizers.gguf.utils")
    length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = torch.randint(0, 256, (ROWS * DEPTH // length, size), dtype=torch.uint8)
    for at in HALVES[kind]:
        blocks[:, at : at + 2] = (torch.rand(len(blocks), 1) / 64).half().view(torch.uint8)
    layer = utils.GGUFLinear(DEPTH, ROWS, True, torch.bfloat16)
    layer.weight = utils.GGUFParameter(blocks.view(ROWS, -1), quant_type=gguf.GGMLQuantizationType[kind])
    return layer, utils.dequantize_gguf_tensor(layer.weight).bfloat16()


@pytest.mark.parametrize(
    ("device", "kind", "tokens"),
    [
        pytest.param(NATIVE, "Q4_K", 20, marks=slow),
        *(pytest.param(NATIVE, kind, 1, marks=exhaustive) for kind in HALVES),
        *(pytest.param(NATIVE, kind, 20, marks=exhaustive) for kind in ("Q4_0", "Q6_K")),
        *(pytest.param(MINIMAL, kind, 1, marks=exhaustive) for kind in ("Q4_0", "Q4_K", "Q8_0")),
        pytest.param(MINIMAL, "Q6_K", 40, marks=exhaustive),
    ],
)
@torch.no_grad()
def test_the_first_call_is_right_and_expands_nothing(device, kind, tokens, monkeypatch):
    monkeypatch.setenv("ANYGPU_STRICT", "1")
    (layer, weights), x = layer_of(kind), torch.randn(1, tokens, DEPTH).bfloat16()
    expected = (x.double() @ weights.double().T + layer.bias.bfloat16()).bfloat16()
    layer, x = layer.to(device), x.to(device)
    torch.anygpu.synchronize(device)
    torch.anygpu.reset_peak_memory_stats(device)
    before, found = torch.anygpu.memory_allocated(device), layer(x).cpu()
    assert torch.anygpu.max_memory_allocated(device) - before < ROWS * DEPTH // 2
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-5 * expected.abs().max().item())
    for _ in range(3):
        assert torch.equal(layer(x).cpu(), found)
