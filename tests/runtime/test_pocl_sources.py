"""The rewriting that makes PoCL compile sooner."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from workloads import download, upload

from anygpu.lang import intrinsics
from anygpu.lang.arguments import Buffer
from anygpu.lang.control import barrier, group_id, group_size, thread_id
from anygpu.lang.dtypes import int32
from anygpu.lang.kernel import KernelCall
from anygpu.lang.memory import array
from anygpu.runtime import discovery
from anygpu.runtime.driver_api import Effort
from anygpu.runtime.opencl import pocl, pocl_sources

HEADER = Path("/usr/share/pocl/include/opencl-c.h")


def _reverse(numbers):
    shared, place = array("local", int32, group_size(), "shared"), group_id() * group_size() + thread_id()
    shared[thread_id()] = numbers[place]
    barrier()
    numbers[place] = shared[group_size() - 1 - thread_id()]


def prototypes(text):
    """Without attributes, or the names of operands."""
    text = re.sub(
        r"__attribute__\(\(\w+\)\) |__(ovld|cnfn|purefn|conv) | (p|val|cmp|flags)(?=[,)])|(?<=\*)p\b", "", text
    )
    return {" ".join(line.split()) for line in re.findall(r"\w+ +\w+\([^()]*\);", text)}


@pytest.mark.skipif(not HEADER.exists(), reason="needs the system's PoCL")
def test_declarations_are_those_of_the_header():
    others = (
        "convert_int8 convert_uchar_sat convert_float4_rtz vload_half vload_half16 vstore_half_rte vstore_half2_rte"
    )
    others += " atomic_inc atomic_cmpxchg atomic_min atom_add atom_xchg get_group_id get_local_id barrier mem_fence"
    ours = {name: prototypes(pocl_sources.declarations(name)) for name in (*intrinsics.FUNCTIONS, *others.split())}
    theirs = prototypes(HEADER.read_text())
    assert all(ours[name] for name in others.split())
    assert set().union(*ours.values()) - theirs == set()
    # With an overload missing, a call might convert its operands for another.
    generic = {
        line for line in theirs if (name := re.search(r"(\w+)\(", line)[1]) in intrinsics.FUNCTIONS and ours[name]
    }
    assert {line for line in generic if "half" not in line} <= set().union(*ours.values())


@pytest.mark.parametrize(("size", "hastily", "moves"), [(1, False, True), (64, False, False), (64, True, True)])
def test_bodies_move_unless_that_costs_speed_that_matters(device, size, hastily, moves):
    source = KernelCall(_reverse, (Buffer(None, int32),), 1, size).source(device.capabilities)
    assert ("_body(" in pocl_sources.with_bodies_apart(source, hastily=hastily)) == moves


def test_only_a_profile_is_compiled_in_haste_and_its_workgroups_keep_their_own_memory(device):
    if device.description.kind != "CPU" or device.capabilities.parallel_groups:
        pytest.skip("needs a CPU as it is")
    profiled, numbers = discovery.open_device(1), range(64 * 500)
    call = KernelCall(_reverse, (Buffer(block := upload(profiled, numbers), int32),), 500, 64)
    assert [each.programs._effort(call) for each in (device, profiled)] == [Effort.FULL, Effort.HASTY]
    assert profiled.programs._effort(replace(call, group_size=1)) is Effort.FULL
    profiled.run(call)
    assert download(profiled, block, len(numbers)) == [number ^ 63 for number in numbers]


@pytest.mark.parametrize(("function", "builds"), [("exp", 1), ("degrees", 2)])
def test_only_a_rare_function_needs_the_header(device, monkeypatch, capfd, function, builds):
    if not pocl.release(device.description.handle):
        pytest.skip("needs PoCL")
    driver, built = device.programs.driver, []
    monkeypatch.setattr(driver, "_build", lambda *given, build=driver._build: built.append(given) or build(*given))
    driver.compile(f"__kernel void f(__global float *x) {{ *x = {function}(*x); }}", Effort.FULL)
    assert (len(built), capfd.readouterr().err) == (builds, "")
