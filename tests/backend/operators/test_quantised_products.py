"""PyTorch's products with weights of eight and four bits."""

import pytest
import torch
from support import AMPERE, MINIMAL, NATIVE

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("device", "rows", "columns", "depth"),
    [
        (NATIVE, 1, 24, 40),
        pytest.param(NATIVE, 17, 72, 2200, marks=slow),
        pytest.param(MINIMAL, 17, 72, 2200, marks=exhaustive),
        pytest.param(AMPERE, 40, 72, 2048, marks=exhaustive),
    ],
)
def test_integer_products_are_exact_beyond_the_digits_of_float32(device, rows, columns, depth):
    a, b = (torch.randint(-128, 128, (lines, depth), dtype=torch.int8) for lines in (rows, columns))
    a[0], b[:2] = -128, -128
    a[0, 0], b[0, 0] = 1, 1
    found = torch._int_mm(a.to(device), b.to(device).T)
    assert found.dtype == torch.int32
    assert torch.equal(found.cpu().long(), a.long() @ b.long().T)


@slow
@pytest.mark.parametrize("rows", [1, pytest.param(20, marks=exhaustive)])
def test_eight_bit_weights(rows):
    weights = torch.randint(-128, 128, (264, 256), dtype=torch.int8)
    x, scales = torch.randn(rows, 256).bfloat16(), torch.rand(264).bfloat16()
    found = torch._weight_int8pack_mm(x.to(NATIVE), weights.to(NATIVE), scales.to(NATIVE))
    torch.testing.assert_close(
        found.cpu(), (x.double() @ weights.double().T * scales).bfloat16(), rtol=2**-7, atol=1e-3
    )


def packed(codes, inner_tiles, device):
    return torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).to(device), inner_tiles)


@slow
def test_four_bit_codes_lie_as_in_checkpoints_from_cuda():
    """A lane of `mma` holds two columns of each eight, and a word its codes for two tiles of 16 columns."""
    codes = torch.randint(0, 16, (16, 128), dtype=torch.uint8)
    words = packed(codes, 4, NATIVE).cpu()
    assert words.shape == (2, 2, 32, 2)
    row, column = torch.meshgrid(torch.arange(16), torch.arange(128), indexing="ij")
    word = words[row // 8, column // 64, row % 8 * 4 + column % 8 // 2, column % 64 // 32]
    assert torch.equal(word >> 4 * (column % 32 // 8 + 4 * (column % 2)) & 15, codes.int())


@pytest.mark.parametrize(
    ("device", "rows", "inner_tiles", "group_size"),
    [
        pytest.param(NATIVE, 1, 8, 128, marks=slow),
        pytest.param(NATIVE, 20, 2, 32, marks=exhaustive),
        pytest.param(MINIMAL, 1, 8, 32, marks=exhaustive),
    ],
)
def test_four_bit_weights(device, rows, inner_tiles, group_size):
    codes, x = torch.randint(0, 16, (264, 512), dtype=torch.uint8), torch.randn(rows, 512).bfloat16()
    scales_and_zeros = torch.randn(512 // group_size, 264, 2).bfloat16()
    words = packed(codes, inner_tiles, device)
    found = torch._weight_int4pack_mm(x.to(device), words, group_size, scales_and_zeros.to(device))
    scales, zeros = scales_and_zeros.float().repeat_interleave(group_size, 0).permute(2, 1, 0)
    weights = ((codes - 8.0) * scales + zeros).to(torch.bfloat16 if rows > 4 else torch.float32)
    torch.testing.assert_close(found.cpu(), (x.double() @ weights.double().T).bfloat16(), rtol=2**-7, atol=1e-3)
