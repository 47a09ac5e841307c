"""Slang's compiler, through its C interface. It prints any target on any system."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import importlib.util
import re
import threading
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Literal

from anygpu.runtime.errors import BuildError, Unsupported

type Target = Literal["spirv", "metal"]

#: From slang.h.
_TARGETS = {"spirv": 6, "metal": 24}
_LANGUAGE_SLANG, _STAGE_COMPUTE, _NO_OPTIMISATION, _NO_LINE_DIRECTIVES, _PRECISE = 1, 6, 0, 1, 2
_KERNEL = re.compile(r'^\[shader\("compute"\)\].*\nvoid (\w+)', re.MULTILINE)
#: A session serves one thread at a time.
_lock = threading.Lock()


def path() -> Path:
    """Raises Unsupported if slangpy is missing."""
    package = importlib.util.find_spec("slangpy")
    for library in Path(package.origin).parent.glob("*slang-compiler*") if package and package.origin else ():
        return library
    raise Unsupported(
        'it needs the package slangpy. Run `pip install "slangpy>=0.43"`, which has builds for Python 3.14 on '
        "Windows, macOS 26 and Linux with glibc 2.34"
    )


def version() -> str:
    path()
    return importlib.metadata.version("slangpy")


@functools.cache
def _session() -> tuple[ctypes.CDLL, c_void_p]:
    slang = ctypes.CDLL(str(path()))
    slang.spCreateSession.restype = slang.spCreateCompileRequest.restype = slang.spGetEntryPointCode.restype = c_void_p
    slang.spGetDiagnosticOutput.restype = c_char_p
    return slang, c_void_p(slang.spCreateSession(None))


def compile_kernels(source: str, target: Target) -> dict[str, bytes]:
    """The code of each kernel in the source, by its name. Raises BuildError."""
    names = _KERNEL.findall(source)
    with _lock:
        slang, session = _session()
        request = c_void_p(slang.spCreateCompileRequest(session))

        def code(number: int) -> bytes:
            size = c_size_t()
            return ctypes.string_at(slang.spGetEntryPointCode(request, c_int(number), byref(size)), size.value)

        try:
            output = slang.spAddCodeGenTarget(request, _TARGETS[target])
            if target == "spirv":
                slang.spSetTargetProfile(request, output, slang.spFindProfile(session, b"spirv_1_5"))
            # Drivers optimise in any case.
            slang.spSetOptimizationLevel(request, _NO_OPTIMISATION)
            slang.spSetTargetFloatingPointMode(request, output, _PRECISE)
            slang.spSetLineDirectiveMode(request, _NO_LINE_DIRECTIVES)
            unit = slang.spAddTranslationUnit(request, _LANGUAGE_SLANG, b"kernels")
            slang.spAddTranslationUnitSourceString(request, unit, b"kernels.slang", source.encode())
            for name in names:
                slang.spAddEntryPoint(request, unit, name.encode(), _STAGE_COMPUTE)
            if slang.spCompile(request):
                complaint = slang.spGetDiagnosticOutput(request).decode(errors="replace")
                raise BuildError(f"Slang's compiler rejected a kernel: {complaint[max(complaint.find('error'), 0) :]}")
            return {name: code(number) for number, name in enumerate(names)}
        finally:
            slang.spDestroyCompileRequest(request)
