"""The hand-written GPU kernels of operators under Oclgrind."""

import pytest
from oclgrind import needs_oclgrind, run_under_oclgrind

pytestmark = needs_oclgrind


@pytest.mark.slow
@pytest.mark.exhaustive
def test_large_loops_and_lists():
    source = """
found[0] = replace(found[0], capabilities=replace(found[0].capabilities, large_loop=0))
r = torch.randn
check(lambda x: torch.var_mean(x, 0), r(4100, 8))
check(lambda x: x.log_softmax(1), r(2, 2052))
check(lambda x, y: x * y, r(4, 24).bfloat16(), r(24).bfloat16())
check(lambda x, y: x + y, r(4, 65), r(4, 1))
check(lambda *t: torch.ops.aten.native_layer_norm_backward(*t[:2], [8], *t[2:], [True] * 3),
      r(20, 8), r(20, 8), r(20, 1), r(20, 1), r(8), r(8))
check(lambda *t: torch._foreach_neg(t), r(4), r(1100), r(8))
"""
    assert run_under_oclgrind(source, "minimal") == []


@pytest.mark.slow
def test_sorting_scans_scatters_and_sampling():
    source = """
r = torch.randn
check(lambda x: x.sort(stable=True), r(3, 21))
check(lambda x: x.sort(stable=True), torch.randint(99, (2100,)))
check(lambda x, i, v: x.scatter_add(1, i, v), r(2, 9), torch.randint(9, (2, 130)), r(2, 130))
check(lambda x: x.topk(2), r(2, 131))
check(lambda x: x.cumsum(1), r(3, 21))
check(lambda x: x.cumsum(0), torch.randint(9, (2100,)))
check(lambda x, i, v: x.index_add_(0, i, v), r(3, 4), torch.randint(3, (70,)), r(70, 4))
check(lambda x, edges: torch.bucketize(x, edges), r(9), r(5).msort())
check(lambda x: F.interpolate(x, size=(5, 3), mode="bicubic"), r(1, 2, 3, 4))
check(lambda g: torch.ops.aten.upsample_linear1d_backward(g, [7], [1, 2, 3], False), r(1, 2, 7))
check(lambda x: F.adaptive_max_pool2d(x, 2), r(1, 3, 5))
grids = r(1, 2, 2, 3), r(1, 2, 3, 3), r(1, 2, 3, 2)
check(lambda *t: torch.ops.aten.grid_sampler_2d_backward(*t, 0, 0, True, [True, True]), *grids)
texts = torch.tensor([[1, 2], [2, 2]])
check(lambda x, t: F.ctc_loss(x.requires_grad_(), t, [5, 4], [2, 1]), r(5, 2, 3), texts)
"""
    assert run_under_oclgrind(source, "minimal") == []


@pytest.mark.slow
def test_the_radix_sort():
    source = """
from anygpu.families.sort import settings
settings.goes_by_bytes = lambda *_: True
check(lambda x: x.sort(stable=True), torch.randn(1000))
"""
    assert run_under_oclgrind(source, "adreno") == []
