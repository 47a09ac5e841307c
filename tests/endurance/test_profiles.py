"""Training under the limits of drivers that are not at hand."""

import sys
from types import SimpleNamespace

import pyopencl as cl
import pytest
import torch
from small_training import train
from support import MINIMAL, run_python

from anygpu.runtime import discovery
from anygpu.runtime.opencl import properties

DRIVERS = "apple", "adreno", "vega", "small_cpu"
#: CI trains on Mesa itself, and these differ little from the others.
RARER = "openclon12", "rusticl", "mali"
#: Each emulated instruction compiles for long.
CHIPS = "volta", "turing", "ampere", "hopper", "rdna3", "rdna4", "cdna1", "cdna3", "alchemist", "battlemage"


@pytest.mark.slow
@pytest.mark.parametrize(
    "profile", [*DRIVERS, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in RARER + CHIPS)]
)
def test_training_follows_the_cpu(under, profile):
    with torch.autocast("anygpu", torch.float16, enabled=profile in CHIPS):
        losses, _ = train(under(profile))
    expected, _ = train("cpu")
    assert expected[-1] < 0.7 * expected[0]
    torch.testing.assert_close(losses, expected, rtol=1e-2 if profile in CHIPS else 1e-4, atol=0)


def test_openclon12_flushes_subnormals(under):
    if discovery.describe(0).kind != "CPU":
        pytest.skip("the build option is only a hint, which CPU drivers take")
    tiny = torch.full((3,), 1e-40)
    assert [(tiny.to(device) * 3).cpu().bool().all() for device in (MINIMAL, under("openclon12"))] == [True, False]


@pytest.mark.parametrize(
    ("reported", "expected"),
    [
        ({}, {"has_watchdog": True}),
        ({"kernel_exec_timeout_nv": 0, "extensions": "cl_nv_device_attribute_query"}, {"has_watchdog": False}),
        ({"kernel_exec_timeout_nv": 1, "extensions": "cl_nv_device_attribute_query"}, {"has_watchdog": True}),
        ({"name": "gfx942", "extensions": "cl_amd_device_attribute_query"}, {"has_watchdog": False}),
        ({"name": "Mali-G71", "max_work_group_size": 384}, {"group_size": 256, "few_registers": True}),
        ({"single_fp_config": 0}, {"flushes_subnormals": True}),
    ],
)
def test_what_a_gpus_driver_reports_is_heeded(reported, expected):
    usual = {
        "name": "GPU",
        "extensions": "",
        "vendor_id": 0,
        "driver_version": "1",
        "platform": SimpleNamespace(name="OpenCL", vendor=""),
        "type": cl.device_type.GPU,
        "local_mem_size": 32768,
        "max_mem_alloc_size": 1 << 30,
        "global_mem_size": 4 << 30,
        "max_compute_units": 8,
        "native_vector_width_float": 1,
        "max_work_group_size": 256,
        "max_work_item_sizes": [256] * 3,
        "max_parameter_size": 1024,
        "single_fp_config": 0xFF,
        "compute_capability_major_nv": 8,
        "compute_capability_minor_nv": 6,
        "wavefront_width_amd": 64,
    }
    capabilities = properties._capabilities(SimpleNamespace(**usual | reported), "discrete GPU")
    assert {name: getattr(capabilities, name) for name in expected} == expected


@pytest.mark.skipif(sys.platform != "linux", reason="the real system is at hand")
@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_the_runtime_needs_nothing_that_only_linux_has(system, tmp_path):
    script = f"""
        import mmap, os, signal, sys
        import concurrent.futures.thread, multiprocessing.util, subprocess, sysconfig, tempfile
        import numpy, platformdirs, pyopencl
        sysconfig.get_config_vars()
        sys.platform = {system!r}
        del mmap.MADV_HUGEPAGE, os.sched_getaffinity
        os.process_cpu_count = os.cpu_count
        if sys.platform == "win32":
            del os.fork, os.register_at_fork, os.geteuid, os.getuid, signal.SIGHUP, signal.SIGKILL, signal.SIGUSR1
        from anygpu.runtime import drivers, findings, trial
        findings.directory = lambda: findings.Path({str(tmp_path)!r})
        from anygpu.runtime import discovery
        assert [verdict.library for verdict in drivers.survey() if not verdict.is_spare] == [drivers.opencl.SYSTEM]
        assert discovery.open_device(0).capabilities.private_bytes < 512 << 10
        assert trial._device_problem(discovery.describe(0)) is None
    """
    process = run_python(script, ANYGPU_REGISTER="0")
    assert process.returncode == 0, process.stderr
