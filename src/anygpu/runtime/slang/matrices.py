"""A Vulkan chip's cooperative matrices: which to use, what to enable for them, and how fast they are."""

from __future__ import annotations

import re
from collections.abc import Set
from ctypes import byref
from typing import Any

from anygpu.lang.dtypes import bfloat16, float16, float32
from anygpu.runtime.instructions import cooperative_instructions, matrix_speedup, nvidia_instructions
from anygpu.runtime.slang import intel, vulkan

_MATRICES, _SUBGROUPS, _BFLOAT16 = "VK_KHR_cooperative_matrix", "VK_EXT_subgroup_size_control", "VK_KHR_shader_bfloat16"
#: Each extension's structure of features, and those of them that are used.
_FEATURES = {
    _MATRICES: (vulkan.PhysicalDeviceCooperativeMatrixFeaturesKHR, ("cooperativeMatrix",)),
    _SUBGROUPS: (vulkan.PhysicalDeviceSubgroupSizeControlFeatures, ("subgroupSizeControl", "computeFullSubgroups")),
    _BFLOAT16: (
        vulkan.PhysicalDeviceShaderBfloat16FeaturesKHR,
        ("shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"),
    ),
}
_DTYPES = {0: float16, 1: float32, 1000141000: bfloat16}
_SCOPE_SUBGROUP = 3
#: The sides and subgroups for which there are tilings.
_SIDES, _LANES = {8, 16}, (8, 16, 32, 64)
#: Vulkan does not tell a chip's generation. These are the names of NVIDIA's with much faster units than the others'.
_DATA_CENTRE = {"V100": "sm_70", "A[18]00|A30": "sm_80", "G?H[128]00|H20": "sm_90", "G?B[123]00": "sm_100"}
_RADEONS_WITH_UNITS = r"RX [79]\d{3}|[WR][79]\d{3}|\b[78][4-9]0M|80[456]0S|gfx1[12]"


def _has_features(handle: int, name: str) -> bool:
    structure, used = _FEATURES[name]
    found = structure()
    vulkan.loader().vkGetPhysicalDeviceFeatures2(handle, byref(vulkan.PhysicalDeviceFeatures2(pNext=found)))
    return all(getattr(found, feature) for feature in used)


class Matrices:
    def __init__(self, instance: int, handle: int, extensions: Set[str], features: Set[str]) -> None:
        self.instructions: frozenset[str] = frozenset()
        self.lanes = 0
        present = [name for name in _FEATURES if name in extensions and "shaderFloat16" in features]
        #: Those to enable.
        self.extensions = [name for name in present if _has_features(handle, name)]
        if not {_MATRICES, _SUBGROUPS} <= set(self.extensions):
            self.extensions = []
            return
        sizes = vulkan.PhysicalDeviceSubgroupSizeControlProperties()
        vulkan.loader().vkGetPhysicalDeviceProperties2(handle, byref(vulkan.PhysicalDeviceProperties2(pNext=sizes)))
        # Intel's instruction is as wide as its smallest subgroup, and so is AMD's.
        self.lanes = sizes.minSubgroupSize
        self._can_require = bool(sizes.requiredSubgroupSizeStages & vulkan.SHADER_STAGE_COMPUTE_BIT)
        if self.lanes not in _LANES or not (self._can_require or sizes.maxSubgroupSize == self.lanes):
            return
        offered = vulkan.listed(vulkan.matrix_lister(instance), vulkan.CooperativeMatrixPropertiesKHR, handle)
        shapes = {
            _DTYPES[each.AType]: (each.MSize, each.NSize, each.KSize)
            for each in sorted(offered, key=lambda each: (each.MSize * each.NSize, each.KSize))
            if self._serves(each)
        }
        names = (cooperative_instructions(shape, self.lanes, dtype) for dtype, shape in shapes.items())
        self.instructions = frozenset().union(*names)

    def _serves(self, kind: Any) -> bool:
        operand = _DTYPES.get(kind.AType) if kind.AType == kind.BType else None
        is_enabled = operand is not None and (operand is not bfloat16 or _BFLOAT16 in self.extensions)
        sums_in_float32 = _DTYPES.get(kind.CType) is _DTYPES.get(kind.ResultType) is float32
        is_plain = kind.scope == _SCOPE_SUBGROUP and not kind.saturatingAccumulation
        return is_enabled and sums_in_float32 and is_plain and {kind.MSize, kind.NSize, kind.KSize} <= _SIDES

    def before(self, features: Any) -> Any:
        """A chain of features to enable, with those of the matrices in front."""
        for structure, used in map(_FEATURES.__getitem__, self.extensions):
            features = structure(pNext=features, **dict.fromkeys(used, 1))
        return features

    def stage_fields(self) -> dict[str, Any]:
        """For a kernel that uses them: every team must be one whole subgroup."""
        size = vulkan.PipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=self.lanes)
        flags = vulkan.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        return {"flags": flags, "pNext": size if self._can_require else None}


def speedup(offered: Matrices, vendor: str, name: str, driver: str, device_id: int) -> int:
    """Roughly how many times faster than FMA they are: 1 where the driver only emulates them."""
    has_units = {
        "NVIDIA": nvidia_instructions((7, 5), name),
        # AMD's own drivers offer them on every Radeon.
        "AMD": driver == "radv" or re.search(_RADEONS_WITH_UNITS, name),
        "Intel": intel.has_matrix_units(device_id, offered.lanes),
        "Mesa": False,
    }
    chips = (chip for pattern, chip in _DATA_CENTRE.items() if re.search(rf"\b({pattern})\b", name))
    chip = next(chips, "") if vendor == "NVIDIA" else ""
    return matrix_speedup(offered.instructions, chip) if has_units.get(vendor, True) else 1
