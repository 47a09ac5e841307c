"""bfloat16 products by a CPU's own instruction: run with its twin, and compiled for a processor that has it."""

from dataclasses import replace

import offline
import pytest
import torch

from anygpu.families.matmul.record import fast_paths
from anygpu.families.matmul.settings import space
from anygpu.families.matmul.settings.tilings import cpu_schedule
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import bfloat16, float16
from anygpu.runtime import findings
from anygpu.runtime.instructions import has_bfloat16_dots

PLAIN = Capabilities(parallel_groups=False, vector_bytes=64, private_bytes=1536 << 10)
ZEN4 = replace(PLAIN, bfloat16_dots=True)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
def test_every_element_of_the_depth_counts_once(under, transposed):
    """Whole numbers sum exactly. An infinity shows if its partner is not zeroed, or is paired twice."""
    device = under("zen4")
    for depth in (2, 3, 15, 16, 17, 33, 191, 192, 401):
        a, b = torch.randint(-3, 4, (21, depth)).double(), torch.randint(-3, 4, (depth, 37)).double()
        a[0, 0], b[-1, -1] = torch.inf, -torch.inf
        left, right = ((each.T.contiguous().T if transposed else each).bfloat16().to(device) for each in (a, b))
        torch.testing.assert_close((left @ right).cpu(), (a @ b).bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_only_amds_processors_with_the_flag_are_chosen():
    described = "vendor_id\t: {}\nflags\t\t: fpu avx2 {} sha_ni\n".format
    assert has_bfloat16_dots(described("AuthenticAMD", "avx512f avx512_bf16"))
    assert not has_bfloat16_dots(described("AuthenticAMD", ""))
    assert not has_bfloat16_dots(described("GenuineIntel", "avx512f avx512_bf16"))


def test_fma_serves_other_types_and_after_a_failed_proof():
    without = findings.without(ZEN4, frozenset(fast_paths(ZEN4, bfloat16)))
    assert cpu_schedule(bfloat16, ZEN4) != cpu_schedule(bfloat16, without) == cpu_schedule(float16, ZEN4)


def test_stored_tuning_results_keep_their_names():
    paired, plain = (space.candidates(bfloat16, each) for each in (ZEN4, PLAIN))
    assert list(paired) == list(plain)
    assert cpu_schedule(bfloat16, ZEN4) in paired.values()


@pytest.mark.slow
def test_the_inner_loop_is_the_instruction_on_whole_registers():
    assembly = offline.x86_assembly(offline.product_source(ZEN4, *offline.matmul(torch.bfloat16)), "skylake-avx512")
    products = [line for line in assembly.splitlines() if "vdpbf16ps" in line]
    assert len(products) >= 16
    assert all(line.count("%zmm") == 3 for line in products)
