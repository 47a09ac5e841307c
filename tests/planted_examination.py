"""The examiner's child, with the faults planted that the variable PLANTED describes, as JSON."""

import json
import os
import signal
import sys
import threading
from dataclasses import replace

import pyopencl as cl

from anygpu.families.matmul import compensated, known_answer, record
from anygpu.families.matmul.settings import tilings
from anygpu.lang.atoms import amd, hopper_copy_twins
from anygpu.lang.atoms.hopper_copies import TENSOR_COPIES
from anygpu.lang.atoms.nvidia_lanes import Lanes
from anygpu.lang.layout import Digit
from anygpu.lang.values import where
from anygpu.runtime import examination
from anygpu.runtime.errors import OutOfDeviceMemory
from anygpu.runtime.findings import COMPENSATION, LARGE_LOCAL_MEMORY
from anygpu.runtime.opencl.queue import Queue
from anygpu.tuning import racing

#: From an instruction or a candidate to "wrong", "truncates", "crash", "stopped", "hang", or the speedup that it shows.
#: Compensation can be "flushes", and tensor copies "starves": no stage is given back.
#: Compensation can also be "short" of memory, and large local memory "refused" at its launch.
PLANTED = json.loads(os.environ.get("PLANTED", "{}"))
real_unit, real_race, real_low_piece = tilings.matrix_unit, record.race, compensated.low_piece


def misbehave(how):
    if how == "crash":
        print("the compiler's last words", file=sys.stderr, flush=True)
        os.abort()
    if how == "stopped":
        os.kill(os.getpid(), signal.SIGTERM)
    if how == "short":
        raise OutOfDeviceMemory
    if how == "hang":
        threading.Event().wait()


def matrix_unit(dtype, capabilities):
    unit = real_unit(dtype, capabilities)
    if not unit or not (how := PLANTED.get(unit.atom.name)):
        return unit
    if how == "wrong":
        swapped = replace(unit.atom.c, lanes=(amd._COLUMNS, Digit(2, rows=8), Digit(2, rows=4)))
        return unit._replace(atom=replace(unit.atom, c=swapped))
    if how == "truncates":
        return unit._replace(atom=replace(unit.atom, issue=lambda *operands: truncating(unit.atom, *operands)))
    return unit._replace(atom=replace(unit.atom, issue=lambda *_: misbehave(how)))


def truncating(atom, a, b, c):
    multiply = amd.amd_twins.multiply
    amd.amd_twins.multiply = lambda *operands, **options: multiply(*operands, **options | {"truncates": True})
    atom.issue(a, b, c)
    amd.amd_twins.multiply = multiply


def flushed_low_piece(x, tie_direction):
    """As matrix units would see it that take float16's subnormals for zero."""
    piece = real_low_piece(x, tie_direction)
    return where(compensated.magnitude(piece) < 2.0**-14, 0, piece)


def refuse_launches_in_large_local_memory():
    """With the error that OpenCL specifies for it."""
    real_proof = record._prove_large_local_memory

    def refuse(*_):
        code = cl.status_code.OUT_OF_RESOURCES
        raise cl.RuntimeError(cl._cl._ErrorRecord(msg="", code=code, routine="clEnqueueNDRangeKernel"))

    def proof(device):
        Queue.launch = Queue.launch_together = refuse
        real_proof(device)

    record._prove_large_local_memory = proof


def race(device, dtype, candidate, example):
    """No clock decides: a wrong candidate is the fastest, as one that skips work would be."""
    how = PLANTED.get(candidate, 0.5)
    misbehave(how)
    racing.speedup = lambda *_: 9 if how == "wrong" else how
    if how == "wrong":
        known_answer.KnownProduct.compile = lambda *_: lambda: None
    return real_race(device, dtype, candidate, example)


if __name__ == "__main__":
    tilings.matrix_unit, record.race = matrix_unit, race
    if PLANTED.get(COMPENSATION) == "flushes":
        compensated.low_piece = flushed_low_piece
    if PLANTED.get(COMPENSATION) == "short":
        compensated.low_piece = lambda *_: misbehave("short")
    if PLANTED.get(TENSOR_COPIES) == "starves":
        hopper_copy_twins.Signals.arrive_by_warps = lambda self, number: None
    if PLANTED.get(LARGE_LOCAL_MEMORY) == "refused":
        refuse_launches_in_large_local_memory()
    if "shuffle" in PLANTED:
        Lanes.exchange = lambda self, values, distance: list(values)
    examination.serve()
