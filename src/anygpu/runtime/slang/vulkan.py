"""The part of Vulkan 1.2 that anygpu calls, for 64-bit systems. Names are the specification's, without their prefix."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import byref, c_char, c_float, c_int32, c_uint32, c_uint64, c_void_p
from typing import Any

API_VERSION_1_2 = 1 << 22 | 2 << 12
ERROR_OUT_OF_HOST_MEMORY, ERROR_OUT_OF_DEVICE_MEMORY, ERROR_DEVICE_LOST, ERROR_TOO_MANY_OBJECTS = -1, -2, -4, -10
TIMEOUT = 2
QUEUE_GRAPHICS_BIT, QUEUE_COMPUTE_BIT = 1, 2
SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY, SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL = 0, 1
PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, PHYSICAL_DEVICE_TYPE_CPU = 2, 4
MEMORY_PROPERTY_DEVICE_LOCAL_BIT, MEMORY_PROPERTY_HOST_VISIBLE_BIT = 1, 2
MEMORY_PROPERTY_HOST_COHERENT_BIT, MEMORY_PROPERTY_HOST_CACHED_BIT = 4, 8
MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT = 2
BUFFER_USAGE_TRANSFER_SRC_BIT, BUFFER_USAGE_TRANSFER_DST_BIT, BUFFER_USAGE_STORAGE_BUFFER_BIT = 1, 2, 0x20
BUFFER_USAGE_UNIFORM_BUFFER_BIT, BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT = 0x10, 0x20000
DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC = 8
SHADER_STAGE_COMPUTE_BIT, PIPELINE_BIND_POINT_COMPUTE, PIPELINE_CREATE_DISPATCH_BASE_BIT = 0x20, 1, 0x10
PIPELINE_STAGE_COMPUTE_SHADER_BIT, PIPELINE_STAGE_TRANSFER_BIT, PIPELINE_STAGE_HOST_BIT = 0x800, 0x1000, 0x4000
PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT = 0x2000
ACCESS_MEMORY_READ_BIT, ACCESS_MEMORY_WRITE_BIT = 0x8000, 0x10000
COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT = 1
PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT = 2
SEMAPHORE_TYPE_TIMELINE, QUERY_TYPE_TIMESTAMP, QUERY_RESULT_64_BIT, QUERY_RESULT_WAIT_BIT = 1, 2, 1, 2

_TYPES: dict[str, Any] = {"": c_uint32, "wide": c_uint64, "pointer": c_void_p, "float": c_float, "text": c_char * 256}
_ERRORS = {
    ERROR_OUT_OF_HOST_MEMORY: "out of host memory",
    ERROR_OUT_OF_DEVICE_MEMORY: "out of device memory",
    ERROR_DEVICE_LOST: "device lost",
    ERROR_TOO_MANY_OBJECTS: "too many objects",
}


class Error(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} failed: {_ERRORS.get(code, f'error {code}')}")
        self.code = code


class _Structure(ctypes.Structure):
    """Pointer fields take any ctypes object, and keep it alive."""

    structure_type: int | None

    def __init__(self, **fields: Any) -> None:
        self.targets = {name: each for name, each in fields.items() if not isinstance(each, int | None)}
        fields |= {name: ctypes.addressof(each) for name, each in self.targets.items()}
        super().__init__(**fields, **({} if self.structure_type is None else {"sType": self.structure_type}))


def _structure(structure_type: int | None, members: str, size: int = 0, **types: Any) -> Any:
    """Each member is `name:type`, or only a name if it is a word. Where others are left out, `@offset` follows."""
    fields: list[tuple[str, Any]] = []
    end = 0
    for member in ("" if structure_type is None else "sType pNext:pointer ").split() + members.split():
        declaration, _, offset = member.partition("@")
        name, _, type_name = declaration.partition(":")
        kind = (_TYPES | types)[type_name]
        start = int(offset or end + -end % ctypes.alignment(kind))
        fields += [(f"_before_{name}", c_char * (start - end)), (name, kind)]
        end = start + ctypes.sizeof(kind)
    fields.append(("_rest", c_char * max(size - end, 0)))
    return type("Structure", (_Structure,), {"_fields_": fields, "structure_type": structure_type})


ApplicationInfo = _structure(0, "apiVersion@44")
InstanceCreateInfo = _structure(1, "pApplicationInfo:pointer@24", 64)
DeviceQueueCreateInfo = _structure(2, "flags queueFamilyIndex queueCount pQueuePriorities:pointer")
DeviceCreateInfo = _structure(
    3,
    "flags queueCreateInfoCount pQueueCreateInfos:pointer enabledExtensionCount@48 ppEnabledExtensionNames:pointer",
    72,
)
SubmitInfo = _structure(
    4, "commandBufferCount@40 pCommandBuffers:pointer signalSemaphoreCount pSignalSemaphores:pointer"
)
MemoryAllocateInfo = _structure(5, "allocationSize:wide memoryTypeIndex")
SemaphoreCreateInfo = _structure(9, "flags")
QueryPoolCreateInfo = _structure(11, "flags queryType queryCount pipelineStatistics")
BufferCreateInfo = _structure(12, "flags size:wide usage", 56)
ShaderModuleCreateInfo = _structure(16, "flags codeSize:wide pCode:pointer")
PipelineCacheCreateInfo = _structure(17, "flags initialDataSize:wide pInitialData:pointer")
PipelineShaderStageCreateInfo = _structure(18, "flags stage module:wide pName:pointer", 48)
ComputePipelineCreateInfo = _structure(29, "flags stage:stage layout:wide", 96, stage=PipelineShaderStageCreateInfo)
PipelineLayoutCreateInfo = _structure(
    30, "flags setLayoutCount pSetLayouts:pointer pushConstantRangeCount pPushConstantRanges:pointer"
)
DescriptorSetLayoutCreateInfo = _structure(32, "flags bindingCount pBindings:pointer")
DescriptorPoolCreateInfo = _structure(33, "flags maxSets poolSizeCount pPoolSizes:pointer")
DescriptorSetAllocateInfo = _structure(34, "descriptorPool:wide descriptorSetCount pSetLayouts:pointer")
WriteDescriptorSet = _structure(35, "dstSet:wide descriptorCount@32 descriptorType pBufferInfo:pointer@48", 64)
CommandPoolCreateInfo = _structure(39, "flags queueFamilyIndex")
CommandBufferAllocateInfo = _structure(40, "commandPool:wide level commandBufferCount")
CommandBufferBeginInfo = _structure(42, "flags", 32)
MemoryBarrier = _structure(46, "srcAccessMask dstAccessMask")
MemoryAllocateFlagsInfo = _structure(1000060000, "flags deviceMask")
SemaphoreTypeCreateInfo = _structure(1000207002, "semaphoreType initialValue:wide")
TimelineSemaphoreSubmitInfo = _structure(1000207003, "signalSemaphoreValueCount@32 pSignalSemaphoreValues:pointer")
SemaphoreWaitInfo = _structure(1000207004, "flags semaphoreCount pSemaphores:pointer pValues:pointer")
BufferDeviceAddressInfo = _structure(1000244001, "buffer:wide")
PushConstantRange = _structure(None, "stageFlags offset size")
DescriptorSetLayoutBinding = _structure(None, "binding descriptorType descriptorCount stageFlags", 24)
DescriptorPoolSize = _structure(None, "type descriptorCount")
DescriptorBufferInfo = _structure(None, "buffer:wide offset:wide range:wide")
BufferCopy = _structure(None, "srcOffset:wide dstOffset:wide size:wide")
MemoryRequirements = _structure(None, "size:wide alignment:wide memoryTypeBits")
QueueFamilyProperties = _structure(None, "queueFlags queueCount timestampValidBits", 24)
ExtensionProperties = _structure(None, "extensionName:text specVersion")
MemoryType = _structure(None, "propertyFlags heapIndex")
MemoryHeap = _structure(None, "size:wide flags")
PhysicalDeviceMemoryProperties = _structure(
    None,
    "memoryTypeCount memoryTypes:kinds memoryHeapCount memoryHeaps:heaps",
    kinds=MemoryType * 32,
    heaps=MemoryHeap * 16,
)
PhysicalDeviceLimits = _structure(
    None,
    "maxPushConstantsSize@32 maxComputeSharedMemorySize@216 maxComputeWorkGroupInvocations@232 "
    "maxComputeWorkGroupSize:sides timestampPeriod:float@424",
    504,
    sides=c_uint32 * 3,
)
PhysicalDeviceProperties = _structure(
    None,
    "apiVersion driverVersion vendorID deviceID deviceType deviceName:text limits:limits@296",
    824,
    limits=PhysicalDeviceLimits,
)
PhysicalDeviceProperties2 = _structure(1000059001, "properties:core", core=PhysicalDeviceProperties)
PhysicalDeviceVulkan11Properties = _structure(
    50, "deviceUUID:uuid maxMemoryAllocationSize:wide@104", uuid=ctypes.c_uint8 * 16
)
PhysicalDeviceVulkan12Properties = _structure(
    52,
    "driverID driverName:text driverInfo:text denormBehaviorIndependence@536 roundingModeIndependence "
    + " ".join(
        f"shader{mode}Float{bits}"
        for mode in ("SignedZeroInfNanPreserve", "DenormPreserve", "DenormFlushToZero", "RoundingModeRTE")
        for bits in (16, 32, 64)
    ),
    736,
)
PhysicalDeviceMaintenance4Properties = _structure(1000413001, "maxBufferSize:wide")
PhysicalDeviceShaderSMBuiltinsPropertiesNV = _structure(1000154001, "shaderSMCount shaderWarpsPerSM")
PhysicalDeviceShaderCoreProperties2AMD = _structure(1000227000, "shaderCoreFeatures activeComputeUnitCount")
PhysicalDeviceSubgroupSizeControlProperties = _structure(
    1000225000, "minSubgroupSize maxSubgroupSize maxComputeWorkgroupSubgroups requiredSubgroupSizeStages"
)
PipelineShaderStageRequiredSubgroupSizeCreateInfo = _structure(1000225001, "requiredSubgroupSize")
PhysicalDeviceSubgroupSizeControlFeatures = _structure(1000225002, "subgroupSizeControl computeFullSubgroups")
PhysicalDeviceShaderBfloat16FeaturesKHR = _structure(
    1000141000, "shaderBFloat16Type shaderBFloat16CooperativeMatrix@24"
)
PhysicalDeviceCooperativeMatrixFeaturesKHR = _structure(1000506000, "cooperativeMatrix", 24)
CooperativeMatrixPropertiesKHR = _structure(
    1000506001, "MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope"
)
PhysicalDeviceFeatures = _structure(None, "shaderFloat64@156 shaderInt64 shaderInt16", 220)
PhysicalDeviceFeatures2 = _structure(1000059000, "features:core", core=PhysicalDeviceFeatures)
PhysicalDeviceVulkan11Features = _structure(49, "storageBuffer16BitAccess", 64)
PhysicalDeviceVulkan12Features = _structure(
    51,
    "storageBuffer8BitAccess@24 shaderBufferInt64Atomics@36 shaderSharedInt64Atomics shaderFloat16 shaderInt8 "
    "timelineSemaphore@164 bufferDeviceAddress vulkanMemoryModel@180 vulkanMemoryModelDeviceScope",
    208,
)

#: Each function's result, then its parameters: r is a result code, i a word, q a handle or a size, p a pointer.
_SIGNATURES = """
    CreateInstance:rppp EnumeratePhysicalDevices:rqpp EnumerateDeviceExtensionProperties:rqppp
    GetPhysicalDeviceProperties:-qp GetPhysicalDeviceProperties2:-qp GetPhysicalDeviceFeatures2:-qp
    GetPhysicalDeviceMemoryProperties:-qp GetPhysicalDeviceQueueFamilyProperties:-qpp
    GetInstanceProcAddr:pqp CreateDevice:rqppp GetDeviceProcAddr:pqp GetDeviceQueue:-qiip QueueSubmit:rqipq
    CreateSemaphore:rqppp WaitSemaphores:rqpq GetSemaphoreCounterValue:rqqp
    CreateBuffer:rqppp DestroyBuffer:-qqp GetBufferMemoryRequirements:-qqp GetBufferDeviceAddress:qqp
    AllocateMemory:rqppp FreeMemory:-qqp BindBufferMemory:rqqqq MapMemory:rqqqqip
    CreateShaderModule:rqppp DestroyShaderModule:-qqp
    CreateDescriptorSetLayout:rqppp CreateDescriptorPool:rqppp AllocateDescriptorSets:rqpp UpdateDescriptorSets:-qipip
    CreatePipelineCache:rqppp GetPipelineCacheData:rqqpp DestroyPipelineCache:-qqp
    CreatePipelineLayout:rqppp CreateComputePipelines:rqqippp DestroyPipeline:-qqp
    CreateCommandPool:rqppp ResetCommandPool:rqqi AllocateCommandBuffers:rqpp BeginCommandBuffer:rqp EndCommandBuffer:rq
    CreateQueryPool:rqppp GetQueryPoolResults:rqqiiqpqi CmdResetQueryPool:-qqii CmdWriteTimestamp:-qiqi
    CmdBindPipeline:-qiq CmdBindDescriptorSets:-qiqiipip CmdPushConstants:-qqiiip CmdDispatchBase:-qiiiiii
    CmdCopyBuffer:-qqqip CmdPipelineBarrier:-qiiiipipip
"""
_LETTERS: dict[str, Any] = {"-": None, "r": c_int32, "i": c_uint32, "q": c_uint64, "p": c_void_p}


def _checked(code: int, function: Any, _: object) -> int:
    if code < 0:
        raise Error(function.__name__, code)
    return code


@functools.cache
def loader() -> Any:
    """The system's loader, whose functions raise Error. Raises OSError if there is none."""
    library = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    for name, _, letters in (signature.partition(":") for signature in _SIGNATURES.split()):
        function = getattr(library, f"vk{name}")
        function.restype, *parameters = map(_LETTERS.__getitem__, letters)
        function.argtypes = parameters
        if letters[0] == "r":
            function.errcheck = _checked
    return library


def command(device: int, name: str) -> Any:
    """A function that records a command, straight from the driver. It is too brief to give up Python's lock."""
    known = getattr(loader(), name)
    return ctypes.PYFUNCTYPE(None, *known.argtypes)(loader().vkGetDeviceProcAddr(device, name.encode()))


def matrix_lister(instance: int) -> Callable[..., int]:
    """The loader exports no extension's functions."""
    address = loader().vkGetInstanceProcAddr(instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    return ctypes.CFUNCTYPE(c_int32, c_uint64, c_void_p, c_void_p)(address)


def fetched(function: Callable[..., Any], *arguments: Any) -> int:
    """The handle or number that a function writes through its last parameter."""
    result = c_uint64()
    function(*arguments, byref(result))
    return result.value


def created(function: Callable[..., Any], owner: int, description: Any) -> int:
    return fetched(function, owner, byref(description), None)


def listed(function: Callable[..., Any], kind: Any, *arguments: Any) -> list[Any]:
    """What a function enumerates."""
    count = c_uint32()
    function(*arguments, byref(count), None)
    blanks = [kind() for _ in range(count.value)]
    function(*arguments, byref(count), found := (kind * count.value)(*blanks))
    return found[: count.value]
