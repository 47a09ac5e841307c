"""Each test is one launch of the ranks."""

import sys
from importlib.util import find_spec

import pytest
from ranks import assert_pass, checks, launch

from anygpu.runtime import drivers
from anygpu.runtime.opencl import libraries, pocl

COLLECTIVES = checks("collective", "reductions movements views_and_batches messages asynchrony stock_gloo mismatches")
EQUAL_TO_ONE_DEVICE = checks("training", "ddp fsdp") + checks("product", "products")
VARIANTS = checks("training", "ddp_variants synchronized_norm fsdp_variants dtensors tensor_parallel checkpoints")
PRODUCTS = checks("product", "product_variants bad_products")
COMPILED = checks("training", "dynamo_leaves_the_hooks_alone ddp_compiled fsdp_compiled tensor_parallel_compiled")
COMPILED += checks("product", "products_compiled")
#: A GPU's stages are pinned, and have queues of their own.
AS_A_GPU = {"ANYGPU_DEVICES": "0@minimal"}


def test_collectives_between_a_cpu_and_a_gpu_profile(tmp_path):
    assert_pass(tmp_path, COLLECTIVES + checks("collective", "one_machine_listens_on_loopback"), [{}, AS_A_GPU])


@pytest.mark.slow
def test_three_ranks_and_their_resumption_after_a_stall_and_a_death(tmp_path):
    names = COLLECTIVES + EQUAL_TO_ONE_DEVICE + VARIANTS + PRODUCTS + checks("fault", "stalling dying")
    passed, output = launch(tmp_path, names, [{}] * 3)
    assert passed == [names, names, names[:-1]], output
    assert_pass(tmp_path, checks("fault", "resuming"), [{}] * 3)


@pytest.mark.slow
def test_four_ranks(tmp_path):
    assert_pass(
        tmp_path, EQUAL_TO_ONE_DEVICE + checks("training", "hybrid_shards") + checks("product", "grids"), [{}] * 4
    )


@pytest.mark.slow
def test_two_ranks_compiled_and_as_nccl(tmp_path):
    names = checks("nccl", "groups training") + EQUAL_TO_ONE_DEVICE
    names += checks("bench", "refusals a_wrong_reduction_gets_no_time") + COMPILED
    python = sys.executable, "-m", "anygpu", "run"
    assert_pass(tmp_path, names, [{}] * 2, python=python, ANYGPU_REGISTER="0", CHECKS_BACKEND="nccl")


@pytest.mark.slow
@pytest.mark.skipif(not (pocl.embedded_driver() and libraries._registered()), reason="this needs two drivers")
def test_ranks_on_two_opencl_implementations(tmp_path):
    embedded = {"OCL_ICD_VENDORS": str(pocl.embedded_driver()), "ANYGPU_DEVICES": "cpu"}
    assert_pass(tmp_path, checks("collective", "unlike_drivers") + EQUAL_TO_ONE_DEVICE, [{}, embedded])


@pytest.mark.exhaustive
@pytest.mark.skipif(not (drivers.vulkan.installed() and find_spec("slangpy")), reason="this needs Vulkan and slangpy")
def test_ranks_on_opencl_and_on_vulkan(tmp_path):
    apis = [{"ANYGPU_DEVICES": f"{api}:0"} for api in ("opencl", "vulkan")]
    assert_pass(tmp_path, checks("collective", "unlike_drivers") + checks("training", "ddp fsdp"), apis)


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [2, 4])
def test_everything_with_a_gpu_profile_among_the_ranks(tmp_path, size):
    names = COLLECTIVES + EQUAL_TO_ONE_DEVICE + VARIANTS + PRODUCTS + COMPILED
    assert_pass(tmp_path, names, [AS_A_GPU] + [{}] * (size - 1))
