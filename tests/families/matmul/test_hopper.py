"""Hopper's `wgmma`: its layout, and the real sources as the runtime rewrites them and ptxas assembles them."""

import itertools
from dataclasses import replace

import offline
import pytest
import torch
from offline import meta, nvidia

from anygpu.families.matmul.schedules.gpu import Overlapped
from anygpu.families.matmul.settings.tilings import copies
from anygpu.lang.atoms import hopper
from anygpu.lang.dtypes import float16
from anygpu.runtime.instructions import nvidia_large_local_bytes
from anygpu.runtime.opencl.driver import reveal_hopper_instructions

HOPPER = nvidia((9, 0))


def revealed(operator, capabilities=HOPPER):
    """The PTX that the driver is given. The source must build without `wgmma`, and assemble well with it."""
    hidden = offline.ptx(offline.product_source(capabilities, *operator), "sm_90")
    assert [line for line in hidden.splitlines() if "wgmma" in line.partition("//")[0]] == []
    assembly = reveal_hopper_instructions(hidden.encode()).decode()
    assert ".target sm_90a" in assembly
    assert hopper.HIDDEN not in assembly
    report = offline.ptxas_report(assembly, "sm_90a")
    assert offline.spilled_bytes(report) == 0
    # ptxas says so when it must wait after every instruction, or cannot pass registers between warps.
    assert "Performance Loss" not in report
    return assembly


@pytest.mark.parametrize(
    ("dtype", "kind", "a_turned", "b_turned"),
    [
        (torch.float16, "f16", False, False),
        (torch.bfloat16, "bf16", False, True),
        (torch.bfloat16, "bf16", True, False),
        (torch.float16, "f16", True, True),
    ],
)
def test_half_precision_matmul(dtype, kind, a_turned, b_turned):
    square = meta(4096, 4096, dtype=dtype), meta(4096, 4096, dtype=dtype)
    a, b = (each.t() if turned else each for each, turned in zip(square, (a_turned, b_turned), strict=True))
    assembly = revealed((torch.ops.aten.mm.default, a, b))
    assert f"wgmma.mma_async.sync.aligned.m64n256k16.f32.{kind}.{kind}" in assembly
    # The instruction transposes an operand whose summed axis is not the contiguous one.
    assert f"keep, 1, 1, {a_turned:d}, {not b_turned:d};" in assembly
    assert "cp.async.bulk.tensor.2d" in assembly


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "instruction"),
    [(4096, 768, 3072, "m64n192k16"), (8192, 8191, 256, "m64n128k16")],
)
def test_other_blocks(rows, columns, depth, instruction):
    a, b = meta(2, rows, depth, dtype=torch.bfloat16), meta(2, columns, depth, dtype=torch.bfloat16)
    assert instruction in revealed((torch.ops.aten.bmm.default, a, b.mT))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.exhaustive)])
def test_a_convolution_with_few_channels(dtype):
    op, _, _, *settings = offline.convolution(dtype)
    images, weights = (meta(count, side, side, 32, dtype=dtype).movedim(3, 1) for count, side in ((32, 256), (32, 3)))
    assembly = revealed((op, images, weights, *settings))
    assert "m64n32k16" in assembly
    assert "cp.async.ca" in assembly


def test_only_kernels_that_trade_registers_are_told_how_many_they_have():
    kernel = ".entry {}(\n.param .u64 a\n)\n.reqntid 384, 1, 1\n{{\n{{ ret; }}\n{}\n}}\n"
    trading = hopper.HIDDEN + "setmaxnreg.dec.sync.aligned.u32 40; // tensormap"
    program = ".version 8.0\n.target sm_90\n.address_size 64\n" + kernel.format("a", "") + kernel.format("b", trading)
    assembly = reveal_hopper_instructions(program.encode()).decode()
    assert [".maxnreg 168" in each for each in assembly.split(".entry")] == [False, False, True]
    assert "Performance Loss" not in offline.ptxas_report(assembly, "sm_90a")


@pytest.mark.parametrize("generation", [pytest.param((8, 0), marks=pytest.mark.exhaustive), (8, 6)])
def test_overlapped_mma_keeps_to_its_registers(generation):
    """ptxas allows large static arrays only for sm_90a, where NVIDIA's OpenCL driver asks for no such target."""
    capabilities = replace(nvidia(generation), large_local_bytes=nvidia_large_local_bytes(generation))
    (call,) = offline.calls(capabilities, *offline.matmul(torch.bfloat16))
    assert isinstance(call.arguments[0], Overlapped)
    assert "mma.sync.aligned.m16n8k16" in revealed(offline.matmul(torch.bfloat16), capabilities)


def test_half_precision_convolution():
    assert "k16.f32.bf16.bf16" in revealed(offline.convolution(torch.bfloat16))


@pytest.mark.parametrize("operator", [offline.matmul, offline.convolution])
def test_compensated_float32(operator):
    assembly = revealed(operator(torch.float32))
    assert "k16.f32.f16.f16" in assembly
    assert "k16.f32.bf16.bf16" in assembly


@pytest.mark.parametrize("columns", [64, 128, 192, 256])
def test_the_sums_lie_as_the_ptx_manual_says(columns):
    layout = hopper.wgmma(float16, False).c.repeated(copies((1, 1), (1, columns // 64), 128))
    assert (layout.shape, layout.lane_count, layout.element_count) == ((64, columns), 128, columns // 2)
    for thread, i in itertools.product(range(128), range(columns // 2)):
        warp, lane = divmod(thread, 32)
        row, column = 16 * warp + (lane >> 2) + 8 * (i % 4 >= 2), 8 * (i // 4) + lane % 4 * 2 + (i & 1)
        assert layout.coordinate(thread, i) == (row, column)
