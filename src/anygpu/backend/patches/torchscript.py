"""Keeps what `torch.jit.trace` records on the device usable in a process without anygpu.

The tracer records most operators before they reach a device, and pauses while they run. It leaves convolutions and
recurrent cells to be recorded by their parts, which therefore must be operators that every device has.
"""

from __future__ import annotations

import io
import re
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import linear

from anygpu.backend.library import KEY, NAME, aten, is_ours
from anygpu.backend.patches.registry import FIRST_USE, wrap
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator

#: The device's name in every PyTorch, with or without anygpu.
_NEUTRAL = b"privateuseone"
#: Where the archive names the device: as a pickled string, after its length; and as a constant in its code.
_PICKLED = re.compile(rb"X[\x06-\x0a]\0\0\0%b((?::\d+)?)(?=[qr])" % NAME.encode())
_IN_CODE = re.compile(rb'(?<=torch\.device\(")%b(?=[:"])' % NAME.encode())


def guarded(kernels: dict[tuple[Operator, str], Callable[..., Any]]) -> dict[tuple[Operator, str], Callable[..., Any]]:
    """The kernel of `convolution`, which under the tracer calls `_convolution` as PyTorch's own does."""
    op, is_tracing = aten.convolution.default, dispatcher.is_jit_tracing
    ours, theirs = kernels[op, KEY], dispatcher.composite(op)
    assert theirs is not None
    return {(op, KEY): lambda *args: (theirs if is_tracing() else ours)(*args)}


def _lstm_cell(x: torch.Tensor, state: Any, weight: Any, state_weight: Any, bias: Any, state_bias: Any) -> Any:
    hidden, memory = state
    admit, keep, candidate, emit = (linear(x, weight, bias) + linear(hidden, state_weight, state_bias)).chunk(4, 1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru_cell(x: torch.Tensor, hidden: Any, weight: Any, state_weight: Any, bias: Any, state_bias: Any) -> Any:
    given, held = linear(x, weight, bias).chunk(3, 1), linear(hidden, state_weight, state_bias).chunk(3, 1)
    candidate = (given[2] + (given[0] + held[0]).sigmoid() * held[2]).tanh()
    return candidate + (given[1] + held[1]).sigmoid() * (hidden - candidate)


@wrap("torch._VF", "lstm_cell gru_cell", FIRST_USE, optional=True)
def _cell(fused: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gives `torch.jit.trace` and `torch.export` the cell's formula, in place of an operator that the CPU lacks."""
    if (torch.jit.is_tracing() or torch.compiler.is_exporting()) and len(args) == 6 and is_ours(args[0]):
        return (_lstm_cell if fused.__name__ == "lstm_cell" else _gru_cell)(*args)
    return fused(*args, **kwargs)


def _free_devices(scripted: Any) -> None:
    """Reads each of our devices that the code names from a constant tensor, which `map_location` moves."""
    for graph in dispatcher.script_graphs(scripted):
        for node in graph.findAllNodes("prim::Constant"):
            value = node.output()
            if value.type().kind() == "DeviceObjType" and value.uses() and value.toIValue().type == NAME:
                with graph.insert_point_guard(node):
                    anchor = graph.insertConstant(torch.zeros(1, device="cpu").to(value.toIValue()))
                    value.replaceAllUsesWith(graph.insert("prim::device", [anchor]))


def _renamed(name: str, record: bytes) -> bytes:
    if name.endswith(".py"):
        return _IN_CODE.sub(_NEUTRAL, record)
    return _PICKLED.sub(lambda found: b"X" + struct.pack("<I", len(new := _NEUTRAL + found[1])) + new, record)


def _neutral_archive(file: Any) -> bytes | None:
    """The archive with the device's neutral name, or None if it does not name the device."""
    with zipfile.ZipFile(file) as archive:
        texts = {name: archive.read(name) for name in archive.namelist() if name.endswith((".pkl", ".py"))}
        renamed = {name: _renamed(name, record) for name, record in texts.items()}
        if renamed == texts:
            return None
        with zipfile.ZipFile(result := io.BytesIO(), "w") as copy:
            for name in archive.namelist():
                copy.writestr(name, renamed[name] if name in renamed else archive.read(name))
    return result.getvalue()


@wrap("torch._C.ScriptFunction", "save", FIRST_USE, optional=True)
@wrap("torch._C.ScriptModule", "save", FIRST_USE, optional=True)
def _save(save: Callable[..., None], scripted: Any, filename: str, *args: Any, **kwargs: Any) -> None:
    """Names the device "privateuseone", which loads without anygpu, and lets `map_location` move new tensors too."""
    _free_devices(scripted)
    save(scripted, filename, *args, **kwargs)
    if archive := _neutral_archive(filename):
        Path(filename).write_bytes(archive)


@wrap("torch._C.ScriptFunction", "save_to_buffer", FIRST_USE, optional=True)
@wrap("torch._C.ScriptModule", "save_to_buffer", FIRST_USE, optional=True)
def _save_to_buffer(save: Callable[..., bytes], scripted: Any, *args: Any, **kwargs: Any) -> bytes:
    """Names the device "privateuseone", which loads without anygpu, and lets `map_location` move new tensors too."""
    _free_devices(scripted)
    archive = save(scripted, *args, **kwargs)
    return _neutral_archive(io.BytesIO(archive)) or archive
