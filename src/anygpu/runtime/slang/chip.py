"""What Vulkan tells of a physical device."""

from __future__ import annotations

from ctypes import byref
from typing import Any

from anygpu.runtime.slang import spirv, vulkan

_NEEDED = (
    *("shaderInt8", "shaderInt16", "shaderInt64", "storageBuffer8BitAccess", "storageBuffer16BitAccess"),
    *("bufferDeviceAddress", "timelineSemaphore"),
)
_WIDE_ATOMICS = "shaderBufferInt64Atomics", "shaderSharedInt64Atomics"
_OPTIONAL = "shaderFloat64", *_WIDE_ATOMICS


def _feature_chain() -> tuple[Any, dict[str, Any]]:
    """Structures with every feature off: the first, and the one that holds each feature of interest."""
    newer = vulkan.PhysicalDeviceVulkan12Features()
    older = vulkan.PhysicalDeviceVulkan11Features(pNext=newer)
    head = vulkan.PhysicalDeviceFeatures2(pNext=older)
    parts = head.features, older, newer
    return head, {name: part for name in (*_NEEDED, *_OPTIONAL) for part in parts if hasattr(part, name)}


class Chip:
    def __init__(self, handle: int) -> None:
        self.handle, vk = handle, vulkan.loader()
        self.properties = vulkan.PhysicalDeviceProperties()
        vk.vkGetPhysicalDeviceProperties(handle, byref(self.properties))
        self.memory = vulkan.PhysicalDeviceMemoryProperties()
        vk.vkGetPhysicalDeviceMemoryProperties(handle, byref(self.memory))
        extensions = vulkan.listed(vk.vkEnumerateDeviceExtensionProperties, vulkan.ExtensionProperties, handle, None)
        self.extensions = {each.extensionName.decode() for each in extensions}
        self.since_1_1 = vulkan.PhysicalDeviceVulkan11Properties()
        self.since_1_2 = vulkan.PhysicalDeviceVulkan12Properties()
        head, holders = _feature_chain()
        if self.properties.apiVersion >= vulkan.API_VERSION_1_2:
            self.filled(self.since_1_1)
            self.filled(self.since_1_2)
            vk.vkGetPhysicalDeviceFeatures2(handle, byref(head))
        self.features = {name for name, holder in holders.items() if getattr(holder, name)}

    def filled(self, structure: Any) -> Any:
        vulkan.loader().vkGetPhysicalDeviceProperties2(
            self.handle, byref(vulkan.PhysicalDeviceProperties2(pNext=structure))
        )
        return structure

    @property
    def missing_features(self) -> list[str]:
        return [name for name in _NEEDED if name not in self.features]

    @property
    def has_wide_atomics(self) -> bool:
        return self.features.issuperset(_WIDE_ATOMICS)

    def features_to_enable(self) -> Any:
        head, holders = _feature_chain()
        for name in self.features:
            setattr(holders[name], name, 1)
        return head

    def float_modes(self) -> list[tuple[spirv.Mode, int]]:
        """Those that the chip offers, each with the bits of the floats that it is for."""
        offered, widths = self.since_1_2, (32, 64) if "shaderFloat64" in self.features else (32,)
        names = {
            spirv.KEEPS_SPECIAL_VALUES: "SignedZeroInfNanPreserve",
            spirv.KEEPS_SUBNORMALS: "DenormPreserve",
            spirv.ROUNDS_TO_EVEN: "RoundingModeRTE",
        }
        return [
            (mode, bits) for mode in names for bits in widths if getattr(offered, f"shader{names[mode]}Float{bits}")
        ]

    def memory_types(self, *choices: int) -> list[int]:
        """The numbers of those that have all properties of a choice. Earlier choices come first."""
        kinds = list(enumerate(self.memory.memoryTypes[: self.memory.memoryTypeCount]))
        return [number for wanted in choices for number, kind in kinds if kind.propertyFlags & wanted == wanted]

    def compute_family(self) -> int:
        function = vulkan.loader().vkGetPhysicalDeviceQueueFamilyProperties
        families = vulkan.listed(function, vulkan.QueueFamilyProperties, self.handle)
        return next(number for number, each in enumerate(families) if each.queueFlags & vulkan.QUEUE_COMPUTE_BIT)
