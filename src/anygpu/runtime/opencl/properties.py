"""Reads a device's description from its OpenCL properties."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

import pyopencl as cl

from anygpu.lang.capabilities import Capabilities, Identity
from anygpu.runtime.description import AMD, INTEL, Description, Kind
from anygpu.runtime.instructions import (
    amd_instructions,
    has_bfloat16_dots,
    intel_instructions,
    matrix_speedup,
    nvidia_instructions,
    nvidia_large_local_bytes,
    nvidia_local_bytes,
    nvidia_miscompiled,
)
from anygpu.runtime.opencl import intel, pocl
from anygpu.runtime.opencl.driver import Driver

_ON_MESAS_FRONT_END = "OpenCLOn12", "rusticl"
_GENERIC_PLATFORMS = *_ON_MESAS_FRONT_END, "Clover", "clvk"
#: Apple's OpenCL runs on Metal, which binds 31 buffers. A kernel's struct of numbers takes one.
_APPLE_BUFFERS = 30
_INTEL_EXTENSION = "cl_intel_subgroup_matrix_multiply_accumulate"
_INTEL_SUBGROUP_SIZES, _INTEL_FEATURES = 0x4108, 0x4256
_INTEL_FEATURE_DPAS = 2
_UUID = 0x106A


def _kind(device: cl.Device) -> Kind:
    if device.type & cl.device_type.GPU:
        return "integrated GPU" if device.host_unified_memory else "discrete GPU"
    return "CPU" if device.type & cl.device_type.CPU else "accelerator"


def query_words(device: cl.Device, parameter: int) -> list[int]:
    """A property made of 64-bit words that pyopencl has no name for; empty if the driver does not know it."""
    if sys.platform == "win32":
        # pyopencl's wheel brings a loader of its own. The system's may be another, or missing.
        bundled = Path(cl.__file__).parents[1].glob("pyopencl.libs/opencl-*.dll")
        loader = ctypes.WinDLL(str(next(bundled, "OpenCL")))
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


def _uses_bfloat16_dots(device: cl.Device, kind: Kind) -> bool:
    """PoCL's compiler takes inline assembly, but has the registers only if it targets AVX-512."""
    is_able = kind == "CPU" and "PoCL" in device.platform.version and device.native_vector_width_float >= 16
    return is_able and sys.platform == "linux" and has_bfloat16_dots(Path("/proc/cpuinfo").read_text("utf-8"))


def _permutes_bytes(device: cl.Device, kind: Kind) -> bool:
    is_able = kind == "CPU" and "PoCL" in device.platform.version and device.native_vector_width_float >= 8
    return is_able and sys.platform == "linux" and "avx2" in Path("/proc/cpuinfo").read_text("utf-8").split()


def _compute_units(device: cl.Device) -> int:
    if intel.serves(device):
        return intel.cores(device.max_compute_units, min(query_words(device, _INTEL_SUBGROUP_SIZES), default=8))
    return device.max_compute_units


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _memory_bytes(device: cl.Device, kind: Kind) -> int:
    """The allocator's budget. For an integrated GPU on Linux, two drivers report a figure that makes a poor one."""
    if kind == "integrated GPU" and sys.platform == "linux":
        if device.vendor_id == INTEL:
            # Nearly all of the host's memory, so the system would kill the process before an allocation failed.
            return min(device.global_mem_size, _host_bytes() * 3 // 4)
        if device.vendor_id == AMD and device.platform.name == "rusticl":
            # Only what the firmware sets aside. By default, Linux lends the GPU half of the host's memory too.
            return max(device.global_mem_size, _host_bytes() // 2)
    return device.global_mem_size


def _buffer_bytes(device: cl.Device, memory_bytes: int) -> int:
    """The largest buffer to ask for. If the driver refuses one after all, that counts as running out of memory."""
    # NVIDIA's driver reports a quarter of its memory, and serves more (spacemeshos/post-rs#192).
    is_lifted = "cl_nv_device_attribute_query" in device.extensions or intel.needs_large_buffers(device)
    return memory_bytes if is_lifted else device.max_mem_alloc_size


def _capabilities(device: cl.Device, kind: Kind) -> Capabilities:
    extensions = device.extensions.split()
    instructions, chip = builtin_instructions(device), device.name.partition(":")[0]
    local_bytes, memory_bytes = device.local_mem_size, _memory_bytes(device, kind)
    large_local_bytes = 0
    is_apples = kind != "CPU" and chip.startswith("Apple")
    # Only NVIDIA's driver tells whether a GPU drives a display. AMD's chips with MFMA have no output for one.
    has_watchdog = kind != "CPU" and not any(name.startswith("mfma") for name in instructions)
    if "cl_nv_device_attribute_query" in extensions:
        has_watchdog = bool(device.kernel_exec_timeout_nv)
        generation = device.compute_capability_major_nv, device.compute_capability_minor_nv
        instructions = nvidia_instructions(generation, device.name) - nvidia_miscompiled(device.driver_version)
        chip = "sm_{}{}".format(*generation)
        local_bytes = nvidia_local_bytes(generation) if generation >= (7, 0) else local_bytes
        large_local_bytes = nvidia_large_local_bytes(generation)
    through_spirv = device.platform.name.strip() in _ON_MESAS_FRONT_END
    # Worker threads get 2 MB of stack or more on Linux, and as little as 512 KB elsewhere. Mesa's llvmpipe keeps
    # eight copies of each array on a stack of 8 MB.
    stack_bytes = (1536 if sys.platform == "linux" and not through_spirv else 384) << 10
    return Capabilities(
        compute_units=_compute_units(device),
        parallel_groups=kind != "CPU",
        vector_bytes=min(64, max(16, 4 * device.native_vector_width_float)),
        bfloat16_dots=_uses_bfloat16_dots(device, kind),
        byte_permutes=_permutes_bytes(device, kind),
        few_registers=kind != "CPU" and (device.vendor_id == INTEL or is_apples or "Mali" in chip or "Adreno" in chip),
        # Some Mali drivers allow less along one dimension than in all.
        group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=local_bytes,
        large_local_bytes=large_local_bytes,
        private_bytes=stack_bytes if kind == "CPU" else Capabilities.private_bytes,
        argument_bytes=device.max_parameter_size,
        most_buffers=_APPLE_BUFFERS if is_apples else None,
        buffer_bytes=_buffer_bytes(device, memory_bytes),
        memory_bytes=memory_bytes,
        float64="cl_khr_fp64" in extensions,
        flushes_subnormals=not device.single_fp_config & cl.device_fp_config.DENORM,
        # Intel's CPU runtime, as of 2026.3, takes the result of LLVM's `fneg` to be uniform.
        shares_negations=kind == "CPU" and device.platform.vendor.startswith("Intel"),
        through_spirv=through_spirv,
        has_watchdog=has_watchdog,
        wide_atomics="cl_khr_int64_base_atomics" in extensions,
        instructions=instructions,
        needs_self_test=True,
        identity=Identity(device.name.strip(), f"{device.platform.name.strip()} {device.driver_version.strip()}"),
        matrix_speedup=matrix_speedup(instructions, chip),
        compensates=matrix_speedup(instructions, chip) >= 8,
    )


def _uuid(device: cl.Device) -> str:
    words = query_words(device, _UUID) if "cl_khr_device_uuid" in device.extensions else []
    return b"".join(word.to_bytes(8, sys.byteorder) for word in words).hex()


def describe(device: cl.Device) -> Description:
    kind = _kind(device)
    return Description(
        open_driver=Driver,
        handle=device,
        name=device.name.strip(),
        kind=kind,
        vendor=device.vendor.strip(),
        platform=device.platform.name.strip(),
        driver=device.driver_version.strip(),
        embedded=pocl.is_embedded(device),
        capabilities=_capabilities(device, kind),
        vendor_id=device.vendor_id,
        is_generic=device.platform.name.strip() in _GENERIC_PLATFORMS,
        uuid=_uuid(device) if kind != "CPU" else "",
    )
