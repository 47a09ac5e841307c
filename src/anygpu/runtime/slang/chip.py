"""What Vulkan tells of a physical device."""

from __future__ import annotations

from ctypes import byref
from typing import Any

from anygpu.runtime.slang import spirv, vulkan
from anygpu.runtime.slang.matrices import Matrices

_NEEDED = (
    *("shaderInt8", "shaderInt16", "shaderInt64", "storageBuffer8BitAccess", "storageBuffer16BitAccess"),
    *("bufferDeviceAddress", "timelineSemaphore", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
)
_WIDE_ATOMICS = "shaderBufferInt64Atomics", "shaderSharedInt64Atomics"
_OPTIONAL = "shaderFloat16", "shaderFloat64", *_WIDE_ATOMICS
_SPECIAL_VALUES = "shaderSignedZeroInfNanPreserveFloat32"
_PLAIN_MEMORY = (
    vulkan.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
    | vulkan.MEMORY_PROPERTY_HOST_VISIBLE_BIT
    | vulkan.MEMORY_PROPERTY_HOST_COHERENT_BIT
    | vulkan.MEMORY_PROPERTY_HOST_CACHED_BIT
)


def _feature_chain() -> tuple[Any, dict[str, Any]]:
    """Structures with every feature off: the first, and the one that holds each feature of interest."""
    newer = vulkan.PhysicalDeviceVulkan12Features()
    older = vulkan.PhysicalDeviceVulkan11Features(pNext=newer)
    head = vulkan.PhysicalDeviceFeatures2(pNext=older)
    parts = head.features, older, newer
    return head, {name: part for name in (*_NEEDED, *_OPTIONAL) for part in parts if hasattr(part, name)}


class Chip:
    def __init__(self, instance: int, handle: int) -> None:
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
        self.matrices = Matrices(instance, handle, self.extensions, self.features)

    def filled(self, structure: Any) -> Any:
        vulkan.loader().vkGetPhysicalDeviceProperties2(
            self.handle, byref(vulkan.PhysicalDeviceProperties2(pNext=structure))
        )
        return structure

    @property
    def missing_features(self) -> list[str]:
        missing = [name for name in _NEEDED if name not in self.features]
        return missing + [_SPECIAL_VALUES] * (not getattr(self.since_1_2, _SPECIAL_VALUES))

    @property
    def has_wide_atomics(self) -> bool:
        return self.features.issuperset(_WIDE_ATOMICS)

    def features_to_enable(self) -> Any:
        head, holders = _feature_chain()
        for name in self.features:
            setattr(holders[name], name, 1)
        return self.matrices.before(head)

    def float_modes(self) -> list[tuple[spirv.Mode, int]]:
        """Those that the chip offers, each with the bits of the floats that it is for.

        Some chips have one setting for several widths. A mode must then be set for all of those, or for none.
        """
        offered = self.since_1_2
        widths = [bits for bits in (16, 32, 64) if bits == 32 or f"shaderFloat{bits}" in self.features]
        apart = vulkan.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL
        groups = {
            apart: [[bits] for bits in widths],
            vulkan.SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: [[32], [bits for bits in widths if bits != 32]],
        }
        return [
            (mode, bits)
            for mode, name, independence in (
                (spirv.KEEPS_SPECIAL_VALUES, "SignedZeroInfNanPreserve", apart),
                (spirv.KEEPS_SUBNORMALS, "DenormPreserve", offered.denormBehaviorIndependence),
                (spirv.ROUNDS_TO_EVEN, "RoundingModeRTE", offered.roundingModeIndependence),
            )
            for group in groups.get(independence, [widths])
            if all(getattr(offered, f"shader{name}Float{bits}") for bits in group)
            for bits in group
        ]

    def memory_types(self, *choices: int) -> list[int]:
        """The numbers of those that have all properties of a choice. Earlier choices come first.

        Types with further properties are for special uses, and need features of their own.
        """
        kinds = enumerate(self.memory.memoryTypes[: self.memory.memoryTypeCount])
        plain = {number: kind.propertyFlags for number, kind in kinds if not kind.propertyFlags & ~_PLAIN_MEMORY}
        return [*dict.fromkeys(number for wanted in choices for number in plain if plain[number] & wanted == wanted)]

    def own_memory_types(self) -> list[int]:
        """Where tensors may lie. An integrated chip's own heap may be a small part of what it can reach."""
        own = self.memory_types(vulkan.MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
        if self.properties.deviceType == vulkan.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU:
            largest = self._heap_of(max(own, key=self.heap_bytes))
            return [number for number in own if self._heap_of(number) == largest]
        return self.memory_types(vulkan.MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0)

    def _heap_of(self, memory_type: int) -> int:
        return self.memory.memoryTypes[memory_type].heapIndex

    def heap_bytes(self, memory_type: int) -> int:
        return self.memory.memoryHeaps[self._heap_of(memory_type)].size

    @property
    def memory_bytes(self) -> int:
        return sum(self.memory.memoryHeaps[heap].size for heap in set(map(self._heap_of, self.own_memory_types())))

    @property
    def buffer_bytes(self) -> int:
        limits = [self.since_1_1.maxMemoryAllocationSize, max(map(self.heap_bytes, self.own_memory_types()))]
        if "VK_KHR_maintenance4" in self.extensions:
            limits.append(self.filled(vulkan.PhysicalDeviceMaintenance4Properties()).maxBufferSize)
        # A driver rounds a buffer's size up.
        return min(limits) & -(1 << 16)

    def compute_family(self) -> tuple[int, int]:
        """The number of a family of queues, and the bits of its clock. One that cannot draw spares the desktop."""
        function = vulkan.loader().vkGetPhysicalDeviceQueueFamilyProperties
        families = enumerate(vulkan.listed(function, vulkan.QueueFamilyProperties, self.handle))
        number, family = min(
            ((number, each) for number, each in families if each.queueFlags & vulkan.QUEUE_COMPUTE_BIT),
            key=lambda pair: (not pair[1].timestampValidBits, pair[1].queueFlags & vulkan.QUEUE_GRAPHICS_BIT),
        )
        return number, family.timestampValidBits
