"""Which matrix instructions a chip has, by the names of the atoms in `anygpu.lang.atoms`."""

from __future__ import annotations

import ctypes
import re
import sys

import pyopencl as cl

_INTEL_EXTENSION = "cl_intel_subgroup_matrix_multiply_accumulate"
_INTEL_SUBGROUP_SIZES, _INTEL_FEATURES = 0x4108, 0x4256
_INTEL_FEATURE_DPAS = 2


def _in_half_precision(instruction: str) -> frozenset[str]:
    return frozenset({f"{instruction}.float16", f"{instruction}.bfloat16"})


def nvidia_instructions(generation: tuple[int, int], name: str = "") -> frozenset[str]:
    if generation == (9, 0):
        # Later chips do not have it.
        return nvidia_instructions((8, 0)) | _in_half_precision("wgmma")
    if generation >= (8, 0):
        return _in_half_precision("mma.m16n8k16") | {"mma.m16n8k8.tfloat32", "ldmatrix", "cp.async"}
    if generation == (7, 5):
        # These Turing chips accept the instruction but have no matrix units, so it is slower than FMA.
        has_units = not re.search(r"GTX 16|MX[45]50|\bT(400|500|550|600|1000|1200|2000)\b", name)
        return frozenset({"mma.m16n8k8.float16", "ldmatrix"} if has_units else ())
    return frozenset({"mma.m8n8k4.float16"} if generation >= (7, 0) else ())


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


def matrix_speedup(instructions: frozenset[str], chip: str) -> int:
    """By the vendors' data sheets, with float32 sums. `chip` is like sm_80 or gfx942; consumer chips have the least."""
    if any(name.startswith("dpas") for name in instructions):
        return 8
    known = {"sm_70": 8, "sm_75": 4, "sm_80": 16, "sm_90": 15, "sm_100": 15, "gfx908": 4, "gfx90a": 4, "gfx942": 8}
    return known.get(chip, 2) if instructions else 1


def query_words(device: cl.Device, parameter: int) -> list[int]:
    """A property made of 64-bit words that pyopencl has no name for; empty if the driver does not know it."""
    if sys.platform == "win32":
        loader = ctypes.WinDLL("OpenCL")
    else:
        # Looking a symbol up in pyopencl's library finds it in the very loader that pyopencl uses.
        loader = ctypes.CDLL(cl._cl.__file__)
    words, written = (ctypes.c_uint64 * 16)(), ctypes.c_size_t()
    handle, room = ctypes.c_void_p(device.int_ptr), ctypes.c_size_t(ctypes.sizeof(words))
    failed = loader.clGetDeviceInfo(handle, parameter, room, words, ctypes.byref(written))
    return [] if failed else words[: written.value // 8]


def builtin_instructions(device: cl.Device) -> frozenset[str]:
    """Those that AMD's and Intel's compilers offer as functions."""
    extensions = device.extensions.split()
    if "rusticl" in device.platform.name.lower():
        # Mesa compiles through SPIR-V, which knows no vendor's builtins.
        return frozenset()
    if "cl_amd_device_attribute_query" in extensions and device.name.startswith("gfx"):
        return amd_instructions(device.name.strip(), device.wavefront_width_amd)
    # Meteor Lake has no matrix units, whatever extensions its driver lists.
    if _INTEL_EXTENSION in extensions and sum(query_words(device, _INTEL_FEATURES)) & _INTEL_FEATURE_DPAS:
        return intel_instructions(min(query_words(device, _INTEL_SUBGROUP_SIZES), default=0))
    return frozenset()
