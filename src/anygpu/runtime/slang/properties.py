"""Makes a device's description from its Vulkan properties."""

from __future__ import annotations

import os

from anygpu.lang.capabilities import Capabilities, Identity
from anygpu.runtime.description import INTEL, Description, Kind
from anygpu.runtime.slang import arithmetic, intel, matrices, spirv, vulkan
from anygpu.runtime.slang.batches import ARGUMENT_BYTES
from anygpu.runtime.slang.chip import Chip
from anygpu.runtime.slang.driver import Driver

_KINDS: dict[int, Kind] = {1: "integrated GPU", 2: "discrete GPU", 4: "CPU"}
_VENDORS = {0x1002: "AMD", 0x10DE: "NVIDIA", 0x8086: "Intel", 0x13B5: "Arm", 0x5143: "Qualcomm", 0x10005: "Mesa"}
#: By their IDs, those that give way to another for the same chip: AMDVLK, and Mesa's layer over Direct3D.
_YIELDING_DRIVERS = 2, 23
#: Vulkan has no general way to count a chip's compute units. These are a small card's, and an integrated GPU's.
_GUESSED_UNITS, _INTEGRATED_UNITS = 16, 8


def _compute_units(chip: Chip, kind: Kind) -> int:
    if "VK_NV_shader_sm_builtins" in chip.extensions:
        return chip.filled(vulkan.PhysicalDeviceShaderSMBuiltinsPropertiesNV()).shaderSMCount
    if "VK_AMD_shader_core_properties2" in chip.extensions:
        return chip.filled(vulkan.PhysicalDeviceShaderCoreProperties2AMD()).activeComputeUnitCount
    if chip.properties.vendorID == INTEL and chip.properties.deviceID in intel.CORES:
        return intel.CORES[chip.properties.deviceID]
    return {"CPU": os.cpu_count() or 1, "integrated GPU": _INTEGRATED_UNITS}.get(kind, _GUESSED_UNITS)


def describe(chip: Chip) -> Description:
    core, limits = chip.properties, chip.properties.limits
    name, kind = core.deviceName.decode(), _KINDS.get(core.deviceType, "accelerator")
    vendor = _VENDORS.get(core.vendorID, f"{core.vendorID:#x}")
    platform = f"Vulkan {chip.since_1_2.driverName.decode()}".strip()
    driver = chip.since_1_2.driverInfo.decode() or str(core.driverVersion)
    identity = Identity(name, f"{platform} {driver}")
    fuses, rounds_to_half = arithmetic.known_answers(chip, identity)
    offered = chip.matrices.instructions
    speedup = matrices.speedup(chip.matrices, vendor, name, chip.since_1_2.driverName.decode(), core.deviceID)
    # Mesa's driver for CPUs gives each work-item a lane of a vector, so it too takes a GPU's schedules.
    capabilities = Capabilities(
        compute_units=_compute_units(chip, kind),
        in_software=kind == "CPU",
        few_registers=vendor in ("Intel", "Arm", "Qualcomm"),
        group_size=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        local_bytes=limits.maxComputeSharedMemorySize,
        argument_bytes=ARGUMENT_BYTES,
        buffer_bytes=chip.buffer_bytes,
        memory_bytes=chip.memory_bytes,
        float64="shaderFloat64" in chip.features,
        flushes_subnormals=(spirv.KEEPS_SUBNORMALS, 32) not in chip.float_modes(),
        splits_fma=not fuses,
        rounds_to_half=rounds_to_half,
        has_watchdog=kind != "CPU",
        wide_atomics=chip.has_wide_atomics,
        instructions=offered if speedup > 1 else frozenset(),
        slow_instructions=frozenset() if speedup > 1 else offered,
        matrix_speedup=speedup,
        compensates=speedup >= 8,
        needs_self_test=True,
        identity=identity,
    )
    return Description(
        *(Driver, chip, name, kind, vendor, platform, driver, False, capabilities),
        vendor_id=core.vendorID,
        is_generic=chip.since_1_2.driverID in _YIELDING_DRIVERS,
        uuid=bytes(chip.since_1_1.deviceUUID).hex(),
    )
