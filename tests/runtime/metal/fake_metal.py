"""A strict imitation of Metal's objects as PyObjC presents them. Clang compiles the kernels, and the CPU runs them.

Whatever Metal leaves open goes against the driver: work runs as late as it may, launches between two barriers run in
reverse, and the GPU's addresses differ from the host's. What Metal forbids fails an assertion.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import re
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from anygpu.runtime import cache

CLANG = "clang++-19"
_INCLUDE = Path(__file__).with_name("include")
_OPTIONS = (
    *("-x", "c++", "-std=c++17", "-shared", "-fPIC", "-fsigned-char", "-ffp-contract=off", "-nostdlib++"),
    *("-Xclang", "-cl-single-precision-constant", "-Wno-everything", "-flax-vector-conversions=none"),
    f"-I{_INCLUDE}",
)
CONSTANTS = {
    "MTLBarrierScopeBuffers": 1,
    "MTLCommandBufferStatusCompleted": 4,
    "MTLCommandBufferStatusError": 5,
    "MTLDispatchTypeConcurrent": 1,
    "MTLGPUFamilyApple7": 1007,
    "MTLLanguageVersion3_2": 196610,
    "MTLMathFloatingPointFunctionsPrecise": 1,
    "MTLMathModeSafe": 0,
    "MTLResourceStorageModeShared": 0,
    "MTLResourceUsageRead": 1,
    "MTLResourceUsageWrite": 2,
}
_NOT_ENQUEUED, _COMMITTED, _COMPLETED, _FAILED = 0, 2, 4, 5
_SIZE = "{MTLSize=QQQ}"
_ACCEPTS = {
    "Q": lambda x: type(x) is int and 0 <= x < 2**64,
    "q": lambda x: type(x) is int,
    "@": lambda x: x is not None,
    "^@": lambda x: x is None or isinstance(x, list),
    "^v": lambda x: isinstance(x, bytes),
    _SIZE: lambda x: len(x) == 3 and all(type(each) is int and 0 < each < 2**32 for each in x),
}
#: Each selector of Metal's protocols, with Objective-C's codes for its result and its arguments.
SELECTORS = {}
_pools = threading.local()


def selector(result, *codes):
    def declared(method):
        SELECTORS[method.__name__.replace("_", ":")] = result, *codes

        @functools.wraps(method)
        def checked(self, *arguments):
            assert all(_ACCEPTS[code](each) for code, each in zip(codes, arguments, strict=True)), arguments
            return method(self, *arguments)

        return checked

    return declared


@contextlib.contextmanager
def autorelease_pool():
    _pools.depth = getattr(_pools, "depth", 0) + 1
    try:
        yield
    finally:
        _pools.depth -= 1


def _autoreleased(result):
    assert getattr(_pools, "depth", 0), "this object would never be freed"
    return result


def _error(text):
    return SimpleNamespace(localizedDescription=lambda: text)


def _as_cpp(text):
    """C++ has neither constructors for vectors nor local variables in other address spaces."""
    name, parameters = re.search(r"\]\] void (\w+)\((.*?)\)\s*\{", text, re.DOTALL).groups()
    sources = {
        "threadgroup_position_in_grid": "uint3{stand_in::group}",
        "thread_position_in_threadgroup": "uint3{stand_in::item}",
        "buffer(0)": "Arguments()",
    }
    given = ", ".join(sources[each] for each in re.findall(r"\[\[(.*?)\]\]", parameters))
    text = re.sub(r"^(\s*)threadgroup ", r"\1static threadgroup ", text, flags=re.MULTILINE)
    lane = "u?char|u?short|u?int|u?long|float|half"
    text = re.sub(rf"\b(?:packed_)?(({lane})[234])\(", r"stand_in::vector<\1, \2>(", text)
    return f"""{text}
        static void *arguments;
        struct Arguments {{ template <typename T> operator T *() {{ return (T *)arguments; }} }};
        extern "C" bool launch(void *bytes, uint groups, uint size, void *stacks) {{
          arguments = bytes;
          return stand_in::run([] {{ {name}({given}); }}, groups, size, stacks);
        }}"""


@functools.cache
def _compiled(text):
    """Raises CalledProcessError."""
    source = _as_cpp(text)
    key = repr([_OPTIONS[:-1], *(each.read_text() for each in sorted(_INCLUDE.iterdir())), source])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        if stored := cache.read("programs", key):
            path.write_bytes(stored)
        else:
            subprocess.run(
                [CLANG, *_OPTIONS, "-", "-o", path], input=source, text=True, capture_output=True, check=True
            )
            cache.write("programs", key, path.read_bytes())
        launch = ctypes.PyDLL(str(path)).launch
    launch.restype, launch.argtypes = ctypes.c_bool, [ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p]
    return launch


@functools.cache
def _stacks():
    return np.frombuffer(mmap.mmap(-1, 1024 * 300_000, mmap.MAP_PRIVATE), np.uint8)


class CompileOptions:
    """Starts with Metal's defaults, which are loose."""

    def __init__(self):
        self.version, self.math_mode, self.functions = None, 2, 0

    def setLanguageVersion_(self, version):
        self.version = version

    def setMathMode_(self, mode):
        self.math_mode = mode

    def setMathFloatingPointFunctions_(self, functions):
        self.functions = functions


class Library:
    def __init__(self, text):
        self.text, self.launch = text, _compiled(text)

    @selector("@", "@")
    def newFunctionWithName_(self, name):
        return self if f"]] void {name}(" in self.text else None


class PipelineState:
    def __init__(self, library, limit):
        self.library, self.limit = library, limit

    @selector("Q")
    def maxTotalThreadsPerThreadgroup(self):
        return self.limit


class Buffer:
    def __init__(self, size):
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            self._on_host, self._on_gpu = (mmap.mmap(file.fileno(), size) for _ in range(2))
        self.size, self.address = size, np.frombuffer(self._on_gpu, np.uint8).ctypes.data

    @selector("Q")
    def gpuAddress(self):
        return self.address

    @selector("^v")
    def contents(self):
        return SimpleNamespace(as_buffer=lambda count: memoryview(self._on_host)[:count])


class Encoder:
    def __init__(self, chip):
        self.chip, self.resident, self.waves, self.is_open = chip, [], [[]], True
        self._state, self._bytes = None, b""
        chip.open_encoders += 1

    @selector("v", "^@", "Q", "Q")
    def useResources_count_usage_(self, resources, count, usage):
        assert (self.is_open, count, usage) == (True, len(resources), 3)
        self.resident += resources

    @selector("v", "Q")
    def memoryBarrierWithScope_(self, scope):
        assert (self.is_open, scope) == (True, 1)
        self.waves.append([])

    @selector("v", "@")
    def setComputePipelineState_(self, state):
        self._state = state

    @selector("v", "^v", "Q", "Q")
    def setBytes_length_atIndex_(self, data, length, index):
        assert 0 < length == len(data) <= 4096
        assert index == 0
        self._bytes = data

    @selector("v", _SIZE, _SIZE)
    def dispatchThreadgroups_threadsPerThreadgroup_(self, groups, size):
        self.chip.before_dispatch()
        assert self.is_open
        assert groups[1:] == size[1:] == (1, 1)
        assert size[0] <= self._state.limit
        words = np.frombuffer(self._bytes, np.uint64, len(self._bytes) // 8).tolist()
        for buffer in self.chip.buffers:
            assert buffer in self.resident or not any(0 <= word - buffer.address < buffer.size for word in words)
        self.waves[-1].append((self._state.library, self._bytes, groups[0], size[0]))

    @selector("v")
    def endEncoding(self):
        assert self.is_open
        self.is_open = False
        self.chip.open_encoders -= 1


class CommandBuffer:
    def __init__(self, chip):
        self.chip, self.encoder, self._status, self._error, self._times = chip, None, _NOT_ENQUEUED, None, (0.0, 0.0)
        self._was_asked = False

    @selector("@", "Q")
    def computeCommandEncoderWithDispatchType_(self, kind):
        assert (kind, self.encoder, self._status) == (1, None, _NOT_ENQUEUED)
        self.encoder = Encoder(self.chip)
        return _autoreleased(self.encoder)

    @selector("v")
    def commit(self):
        assert self._status == _NOT_ENQUEUED
        assert not self.encoder.is_open
        self._status = _COMMITTED
        self.chip.pending.append(self)

    def _run(self):
        waves, self._times = self.encoder.waves, (next(self.chip.clock), next(self.chip.clock))
        if self.chip.abort_with:
            self._status, self._error = _FAILED, _error(self.chip.abort_with)
            return
        for library, arguments, groups, size in (launch for wave in waves for launch in reversed(wave)):
            stacks = _stacks().ctypes.data if "threadgroup_barrier" in library.text else None
            assert library.launch(arguments, groups, size, stacks), "only some work-items reached a barrier"
        self._status, self.encoder = _COMPLETED, None

    @selector("v")
    def waitUntilCompleted(self):
        assert self._status != _NOT_ENQUEUED, "this would wait forever"
        with self.chip.lock:
            while self._status == _COMMITTED:
                self.chip.pending.pop(0)._run()

    @selector("q")
    def status(self):
        if self._was_asked:
            self.waitUntilCompleted()
        self._was_asked = True
        return self._status

    @selector("@")
    def error(self):
        return self._error

    @selector("d")
    def GPUStartTime(self):
        return self._times[0]

    @selector("d")
    def GPUEndTime(self):
        return self._times[1]


class CommandQueue:
    def __init__(self, chip):
        self.chip = chip

    @selector("@")
    def commandBuffer(self):
        return _autoreleased(CommandBuffer(self.chip))


class Chip:
    """An M2 Pro with 16 GB. Tests change its attributes to make it fail."""

    def __init__(self, name="Apple M2 Pro", family=1008):
        self._name, self._family, self.buffers, self.pending = name, family, weakref.WeakSet(), []
        self.clock, self.lock, self.open_encoders = itertools.count(1000.0, 0.25), threading.RLock(), 0
        self.free_bytes, self.group_limit, self.abort_with, self.before_dispatch = 1 << 30, 1024, None, lambda: None

    @selector("@")
    def name(self):
        return self._name

    @selector("Z", "q")
    def supportsFamily_(self, family):
        return 1000 < family <= self._family

    @selector("Q")
    def recommendedMaxWorkingSetSize(self):
        return 11453251584

    @selector("Q")
    def maxBufferLength(self):
        return 8 << 30

    @selector("Q")
    def maxThreadgroupMemoryLength(self):
        return 32 << 10

    @selector(_SIZE)
    def maxThreadsPerThreadgroup(self):
        return SimpleNamespace(width=1024, height=1024, depth=1024)

    @selector("@")
    def newCommandQueue(self):
        return CommandQueue(self)

    @selector("@", "Q", "Q")
    def newBufferWithLength_options_(self, size, options):
        assert 0 < size <= self.maxBufferLength()
        assert options == 0
        if size > self.free_bytes:
            return None
        self.buffers.add(buffer := Buffer(size))
        return buffer

    @selector("@", "@", "@", "^@")
    def newLibraryWithSource_options_error_(self, text, options, _):
        assert (options.version, options.math_mode, options.functions) == (196610, 0, 1)
        assert not re.search(r"\dU?LL\b", text), "Metal has no long long"
        try:
            return Library(text), None
        except subprocess.CalledProcessError as failure:
            return None, _error(failure.stderr)

    @selector("@", "@", "^@")
    def newComputePipelineStateWithFunction_error_(self, library, _):
        sizes = {"char": 1, "short": 2, "int": 4, "long": 8, "half": 2, "float": 4}
        arrays = re.findall(r"^\s*threadgroup array<u?([a-z]+)(\d?), int\((\d+)\)>", library.text, re.MULTILINE)
        assert len(arrays) == len(re.findall(r"^\s*threadgroup ", library.text, re.MULTILINE))
        needed = sum(sizes[kind] * int(lanes or 1) * int(count) for kind, lanes, count in arrays)
        if needed > self.maxThreadgroupMemoryLength():
            return None, _error(f"{needed} bytes of threadgroup memory are too many")
        (declared,) = re.findall(r"max_total_threads_per_threadgroup\((\d+)\)", library.text)
        return PipelineState(library, min(int(declared), self.group_limit)), None


def modules(*chips):
    """What takes the place of PyObjC in `sys.modules`."""
    options = SimpleNamespace(new=CompileOptions)
    metal = SimpleNamespace(MTLCopyAllDevices=lambda: chips, MTLCompileOptions=options, **CONSTANTS)
    return {"Metal": metal, "objc": SimpleNamespace(autorelease_pool=autorelease_pool)}
