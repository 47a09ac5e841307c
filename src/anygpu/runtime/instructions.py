"""Which matrix instructions a chip has, by the names of the atoms in `anygpu.lang.atoms`, and its limits."""

from __future__ import annotations

import re

from anygpu.lang.dtypes import DType


def _in_half_precision(instruction: str) -> frozenset[str]:
    return frozenset({f"{instruction}.float16", f"{instruction}.bfloat16"})


def nvidia_instructions(generation: tuple[int, int], name: str = "") -> frozenset[str]:
    if generation == (9, 0):
        # Later chips do not have `wgmma`, and only its schedules use tensor copies.
        return nvidia_instructions((8, 0)) | _in_half_precision("wgmma") | {"cp.async.bulk.tensor"}
    if generation >= (8, 0):
        return _in_half_precision("mma.m16n8k16") | {"mma.m16n8k8.tfloat32", "ldmatrix", "cp.async"}
    if generation == (7, 5):
        # These Turing chips accept the instruction but have no matrix units, so it is slower than FMA.
        has_units = not re.search(r"GTX 16|MX[45]50|\bT(400|500|550|600|1000|1200|2000)\b", name)
        return frozenset({"mma.m16n8k8.float16", "ldmatrix"} if has_units else ())
    return frozenset({"mma.m8n8k4.float16"} if generation >= (7, 0) else ())


def nvidia_miscompiled(driver_version: str) -> frozenset[str]:
    """Before release 555, which has CUDA 12.5's assembler, a tensor map's strides come out 16 times too long.

    Even a test of tensor copies would then read far outside its buffers.
    """
    release = driver_version.partition(".")[0]
    return frozenset({"cp.async.bulk.tensor"} if release.isdecimal() and int(release) < 555 else ())


def amd_instructions(target: str, wave_size: int) -> frozenset[str]:
    """`target` is like gfx90a:sramecc+:xnack-. Another generation's builtin aborts the compiler, so none is guessed."""
    chip = target.partition(":")[0]
    if wave_size == 32 and re.fullmatch(r"gfx11[05]\d", chip):
        return _in_half_precision("wmma.rdna3")
    if wave_size == 32 and re.fullmatch(r"gfx120\d", chip):
        return _in_half_precision("wmma.rdna4")
    if wave_size == 64 and chip == "gfx908":
        return frozenset({"mfma.16x16x16.float16", "mfma.16x16x8.bfloat16", "mfma.16x16x4.float32"})
    if wave_size == 64 and re.fullmatch(r"gfx9(0a|4[012]|50)", chip):
        return _in_half_precision("mfma.16x16x16") | {"mfma.16x16x4.float32"}
    return frozenset()


def intel_instructions(smallest_subgroup: int) -> frozenset[str]:
    return _in_half_precision(f"dpas.8x{smallest_subgroup}x16") if smallest_subgroup in (8, 16) else frozenset()


def cooperative_instructions(shape: tuple[int, int, int], lanes: int, *dtypes: DType) -> frozenset[str]:
    """Vulkan's cooperative matrices and Metal's `simdgroup_matrix`, with float32 sums.

    `shape` is (m, n, k), `lanes` the size of a subgroup, and `dtypes` those of the operands.
    """
    return frozenset("cooperative{}.{}x{}x{}.{}".format(lanes, *shape, dtype) for dtype in dtypes)


def has_bfloat16_dots(cpu_info: str) -> bool:
    """From Linux's description of the processor. Only on AMD's is `vdpbf16ps` known to be faster than FMA."""
    return {"AuthenticAMD", "avx512_bf16"} <= set(cpu_info.split())


def matrix_speedup(instructions: frozenset[str], chip: str) -> int:
    """By the vendors' data sheets, with float32 sums. `chip` is like sm_80 or gfx942; consumer chips have the least."""
    if any(name.startswith("dpas") for name in instructions):
        return 8
    known = {"sm_70": 8, "sm_75": 4, "sm_80": 16, "sm_90": 15, "sm_100": 15, "gfx908": 4, "gfx90a": 4, "gfx942": 8}
    return known.get(chip, 2) if instructions else 1


def nvidia_local_bytes(generation: tuple[int, int]) -> int:
    """A workgroup's local memory. The driver reports 48 KB, but Hopper's static arrays can take all of CUDA's limit.

    No other chip is known to allow that through OpenCL.
    """
    return (227 if generation == (9, 0) else 48) << 10


def nvidia_large_local_bytes(generation: tuple[int, int]) -> int:
    """CUDA's limit on the other chips with `cp.async`, whose drivers may allow it as Hopper's does."""
    if generation < (8, 0) or generation == (9, 0):
        return 0
    return (163 if generation in ((8, 0), (8, 7)) else 227 if generation[0] in (10, 11) else 99) << 10
