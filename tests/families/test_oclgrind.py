"""The GPU schedules under Oclgrind."""

import pytest
from oclgrind import needs_oclgrind, run_under_oclgrind

pytestmark = needs_oclgrind


def test_the_portable_schedules():
    source = """
r = torch.randn
check(torch.addmm, r(21), r(19, 35), r(35, 21))
check(lambda a, b: a.t() @ b.t(), r(20, 72), r(68, 20))
check(lambda x, w: F.conv2d(x, w, padding=1), r(2, 2, 5, 4), r(3, 2, 3, 3))
check(lambda x, w: torch.native_layer_norm(x, [37], w, w, 1e-5), r(5, 37), r(37))
check(lambda x: x.sum(0), r(300, 6))
check(lambda x: x[:, 1:].mul_(2), r(7, 10))
check(lambda x: x.cumsum(0), r(300))
check(lambda x, i, v: x.index_add_(0, i, v), r(4, 6), torch.tensor([3, 0, 3, 3, 1]), r(5, 6))
check(lambda *xs: torch._foreach_add(xs, 1.5), r(5), r(1030), r(3, 3))
check(lambda x, m, v: F.batch_norm(x, m, v, training=True), r(2, 3, 4, 4), r(3), r(3).abs())
"""
    assert run_under_oclgrind(source, "minimal") == []


def test_the_matrix_unit_schedule():
    source = """
check(torch.mm, torch.randn(24, 72).bfloat16(), torch.randn(72, 16).bfloat16(), tolerance=2e-2)
check(torch.mm, torch.randn(9, 35).bfloat16(), torch.randn(35, 11).bfloat16(), tolerance=2e-2)
"""
    assert run_under_oclgrind(source, "ampere") == []


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["volta", "turing", "rdna3", "rdna4", "cdna3", "alchemist", "battlemage", "radv"])
def test_the_other_vendors_schedules(profile):
    source = """
r = lambda *shape: torch.randn(shape).half()
check(torch.mm, r(24, 40), r(40, 16), tolerance=4e-3)
check(lambda x, w: F.conv2d(x, w, padding=1), r(1, 2, 5, 3), r(3, 2, 3, 3), tolerance=4e-3)
"""
    assert run_under_oclgrind(source, profile) == []


@pytest.mark.slow
def test_hoppers_schedules():
    source = """
check(torch.mm, torch.randn(8, 72).bfloat16(), torch.randn(72, 16).bfloat16(), tolerance=2e-2)
check(torch.mm, torch.randn(8, 136), torch.randn(136, 16))
assert torch.anygpu.float32_stats()["two_pieces"] == 1
"""
    assert run_under_oclgrind(source, "hopper") == []


def test_a_missing_barrier_would_be_found():
    source = """
from anygpu.lang.streams import staged
staged.barrier = lambda: None
(torch.randn(9, 20).to("anygpu") @ torch.randn(20, 9).to("anygpu")).cpu()
"""
    assert run_under_oclgrind(source, "minimal")
