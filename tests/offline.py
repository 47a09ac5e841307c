"""Builds kernels for GPUs that are not here, with the vendors' offline compilers."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from anygpu.backend.operators.table import dtype_of
from anygpu.backend.private import dispatcher
from anygpu.backend.tracing import Tracer
from anygpu.compiler.graph import Graph
from anygpu.compiler.scheduling import schedule
from anygpu.lang.capabilities import Capabilities
from anygpu.runtime.instructions import matrix_speedup, nvidia_instructions, nvidia_local_bytes

GENERIC = Capabilities(compute_units=64)


def nvidia(generation):
    speedup = matrix_speedup(nvidia_instructions(generation), "sm_{}{}".format(*generation))
    limits = {"instructions": nvidia_instructions(generation), "local_bytes": nvidia_local_bytes(generation)}
    return replace(
        GENERIC,
        compute_units=132,
        argument_bytes=4096,
        float64=True,
        group_size=1024,
        matrix_speedup=speedup,
        compensates=speedup >= 8,
        **limits,
    )


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def matmul(dtype):
    return torch.ops.aten.mm.default, meta(4096, 4096, dtype=dtype), meta(4096, 4096, dtype=dtype).t()


def convolution(dtype):
    images, weights = meta(128, 128, 28, 28, dtype=dtype), meta(128, 128, 3, 3, dtype=dtype)
    return torch.ops.aten.convolution.default, images, weights, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1


def calls(capabilities, op, *args):
    """The kernel calls of an operator on meta tensors."""
    tracer = Tracer(Graph(capabilities))
    external = set()
    for tensor in (arg for arg in dispatcher.tree_leaves(args) if isinstance(arg, torch.Tensor)):
        node = tracer.graph.empty(tensor.shape, dtype_of(tensor.dtype), tensor.stride())
        tracer.bind(tensor, node)
        external.add(node.placement.storage)
    with dispatcher.plain_dispatch():
        results = [leaf for leaf in dispatcher.tree_leaves(tracer.call(op, *args)) if leaf is not None]
    results.sort(key=lambda result: tracer.base(result).serial)
    external |= {tracer.graph.place(tracer.read(result)).storage for result in results}
    return [each.call for each in schedule(tracer.graph, external)]


def sources(capabilities, op, *args):
    return [call.source(capabilities) for call in calls(capabilities, op, *args)]


def product_source(capabilities, op, *args):
    """Without the kernels that pack its operands."""
    (call,) = (call for call in calls(capabilities, op, *args) if call.name.endswith("matmul_kernel"))
    return call.source(capabilities)


def _run(*command, cwd=None, env=None):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def _clang(source, folder, library, *target):
    """libclc supplies the built-ins, which would otherwise stay calls and distort register counts."""
    path = Path("/usr/lib/clc", library)
    if not path.exists():
        pytest.skip("libclc is not installed")
    Path(folder, "kernel.cl").write_text(source)
    options = "-x", "cl", "-cl-std=CL1.2", "-O3", "-S", "-w", "-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(path)
    _run("clang-19", *options, *target, "kernel.cl", "-o", "kernel.s", cwd=folder)
    return Path(folder, "kernel.s").read_text()


def ptx(source, architecture):
    with tempfile.TemporaryDirectory() as folder:
        target = (
            "-target",
            "nvptx64-nvidia-nvcl",
            f"-march={architecture}",
            "-Xclang",
            "-target-feature",
            "-Xclang",
            "+ptx80",
        )
        return _clang(source, folder, "nvptx64--nvidiacl.bc", *target)


def ptxas_report(assembly, architecture):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(assembly)
        return _run("ptxas", "-v", f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin", cwd=folder)


def spilled_bytes(report):
    """Those spilled or kept on the stack, by ptxas's report."""
    counts = re.findall(r"(\d+) bytes (?:spill|stack)", report)
    assert counts, report
    return sum(map(int, counts))


def ptxas_spills(assembly, architecture):
    return spilled_bytes(ptxas_report(assembly, architecture))


def amd_assembly(source, architecture):
    with tempfile.TemporaryDirectory() as folder:
        target = "-target", "amdgcn-amd-amdhsa", f"-mcpu={architecture}", "-nogpulib"
        return _clang(source, folder, "amdgcn--amdhsa.bc", *target)


def amd_spills(assembly):
    return max(map(int, re.findall(r"(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", assembly)))


def x86_assembly(source, processor):
    """Built-in functions stay calls."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text(source)
        options = "-x", "cl", "-cl-std=CL1.2", "-O3", "-S", "-w", "-target", "x86_64-linux-gnu", f"-march={processor}"
        return _run("clang-19", *options, "kernel.cl", "-o", "-", cwd=folder)


def intel_report(source, architecture):
    """The compiler's messages, then the assembly."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text(source)
        dump = os.environ | {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": folder}
        report = _run("ocloc", "compile", "-file", "kernel.cl", "-device", architecture, cwd=folder, env=dump)
        assembly = "".join(path.read_text() for path in Path(folder).glob("*.asm"))
    # Its comments call flags that are kept in ordinary registers "spilled" too.
    return report + re.sub("//.*", "", assembly)
