"""Every GPU schedule in workgroups of 128 and 64, which serve where a driver refuses a kernel at its usual size."""

from dataclasses import replace

import offline
import pytest
import torch
from offline import meta
from support import MINIMAL, assert_matches_cpu
from torch.nn import functional

from anygpu.backend.operators.attention.fused import BACKWARD, FORWARD
from anygpu.backend.operators.ctc import _path_sums
from anygpu.compiler.graph import Graph
from anygpu.compiler.steps import Handwritten
from anygpu.families.dense import lu, qr, triangular
from anygpu.families.dense.builder import Builder
from anygpu.families.fourier.build import transform
from anygpu.families.sparse import settings as sparse
from anygpu.families.sparse.kernel import Product
from anygpu.families.sparse.record import SPARSE
from anygpu.lang.arguments import Buffer
from anygpu.lang.dtypes import float32, int32
from anygpu.runtime import discovery
from anygpu.runtime.profiles import PROFILES

aten = torch.ops.aten
ADRENO = PROFILES["adreno"](offline.GENERIC)
CHIPS = "volta", "turing", "ampere", "hopper", "rdna3", "rdna4", "cdna1", "cdna3", "alchemist", "battlemage"


def operator(op, *args):
    return lambda capabilities: offline.calls(capabilities, op, *args)


def attention(dtype, size):
    query, key, value, output, gradient = (meta(8, 16, 2048, size, dtype=dtype) for _ in range(5))
    options = None, None, 0.0, True, 0.125
    forward = operator(FORWARD, query, key, value, *options)
    backward = operator(BACKWARD, gradient, query, key, value, output, meta(8, 16, 2048, 2), *options)
    return lambda capabilities: forward(capabilities) + backward(capabilities)


def factorisations(capabilities):
    builder = Builder(Graph(capabilities), float32, 1)
    a, pivots = builder.empty(1, 1000, 16), builder.empty(1, 16, 1, int32)
    qr.qr_explicit(builder, a, builder.empty(1, 16, 16))
    lu.lu_factor(builder, a, pivots, pivots, "rows")
    lu.lu_solve(builder, a[:16], pivots, builder.empty(1, 16, 9), transposed=False, conjugated=False)
    triangular.cholesky(builder, a[:16], pivots)
    return [step.call for step in builder.graph.steps if isinstance(step, Handwritten)]


def transforms(capabilities):
    graph = Graph(capabilities)
    for shape, dim in ((9, 1024, 2), 1), ((47 * 45, 9, 2), 0):
        assert transform(
            graph.empty(shape, float32), graph.empty(shape, float32), dim, "complex", forward=True, scale=1
        )
    return [step.call for step in graph.steps]


def sparse_products(capabilities):
    starts, columns, shares = (Buffer(name, int32, name) for name in ("starts", "columns", "shares"))
    values, dense, result = (Buffer(name, float32, name) for name in ("values", "dense", "result"))
    products = (Product(starts, columns, values, False, None, dense, result, None, width) for width in (1, 64))
    sampled = sparse.samples_call(starts, columns, 10**6, (values, dense), 64, result, capabilities)
    return [sampled, *(sparse.product_call(each, 10**6, shares, 1000, capabilities) for each in products)]


def indices(*shape):
    return meta(*shape, dtype=torch.int64)


CALLS = {
    "fused_kernel": operator(aten._softmax.default, meta(5000, 300), 0, False),
    "scan_tiles_kernel": operator(aten.cumsum.default, meta(3, 500), 1),
    "scan_stretches_kernel": operator(aten.cumsum.default, meta(3, 5000), 1),
    "distribute_kernel": operator(aten.sort.default, meta(1 << 22)),
    "sum_in_fixed_point_kernel": operator(aten.scatter_add.default, meta(3, 50), 1, indices(3, 500), meta(3, 500)),
    "by_network_kernel": operator(aten.sort.default, meta(3, 5000)),
    "each_item_kernel": operator(aten.index_add.default, meta(50, 64), 0, indices(500), meta(500, 64)),
    "path_sums_kernel": operator(_path_sums, meta(2, 50, 601), indices(2, 601), indices(2, 3), [False]),
    "path_sums_in_local_memory_kernel": operator(_path_sums, meta(2, 50, 15), indices(2, 15), indices(2, 3), [False]),
    "sampled_teams_kernel": sparse_products,
    "substitute_in_local_memory_kernel": factorisations,
    "fourier_in_local_memory_kernel": transforms,
    "review_kernel": operator(
        aten.convolution.default, meta(1, 1, 1 << 18), meta(1, 1, 4096), None, [1], [0], [1], False, [0], 1
    ),
    "matmul_kernel": operator(*offline.matmul(torch.float32)),
    "attend_kernel": attention(torch.float32, 16),
}


def printed(calls, capabilities):
    """Tracing a kernel checks its group, its local memory and its arguments against the limits."""
    distinct = {call.key: call for call in calls(capabilities)}.values()
    return [(call.name, call.source(capabilities)) for call in distinct]


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("kernel", CALLS)
def test_every_family_fits(kernel, size):
    assert kernel in dict(printed(CALLS[kernel], replace(ADRENO, group_size=size)))


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("size", [64, 128])
def test_products_stay_on_the_matrix_units(chip, size):
    local_bytes = (128 if chip == "hopper" else 64) << 10
    limits = {"emulated": False, "local_bytes": local_bytes, "argument_bytes": 4096, "matrix_speedup": 16}
    capabilities = replace(PROFILES[chip](offline.GENERIC), group_size=size, compensates=True, **limits)
    (half,) = offline.calls(capabilities, *offline.matmul(torch.float16))
    assert half.arguments[0].atom.name in capabilities.instructions
    assert half.source(capabilities) and printed(operator(*offline.matmul(torch.float32)), capabilities)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "instruction"), [(64, "mma.sync"), (128, "wgmma.mma_async")])
def test_attention_stays_on_the_matrix_units(size, instruction):
    sources = dict(printed(attention(torch.float16, 128), replace(offline.nvidia((9, 0)), group_size=size)))
    assert all(instruction in sources[f"{name}_kernel"] for name in ("attend", "query_gradient", "key_gradients"))


def attend(query, key, value):
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def ctc(scores, labels):
    return functional.ctc_loss(scores, labels, [90, 81], [40, 33])


def whole(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, shape).float()


randn = torch.randn
RESULTS = {
    "loops": lambda: (lambda x: (x.sum(0), x.sum(1), x.sum(), x + 1), whole(1301, 517)),
    "scan": lambda: (lambda x, y: (x.cumsum(1), y.cumsum(1)), whole(2, 20011), whole(77, 37)),
    "sort": lambda: (lambda x, y: (*x.sort(stable=True), *y.sort(stable=True)), whole(2, 4000), randn(20011)),
    "scatter": lambda: (lambda x, i, y: x.index_add(0, i, y), whole(9, 70), torch.randint(9, (300,)), whole(300, 70)),
    "sampling": lambda: (lambda x: functional.interpolate(x, (19, 23), mode="bicubic"), randn(2, 3, 9, 11)),
    "ctc": lambda: (ctc, randn(90, 2, 9).log_softmax(2), torch.randint(1, 9, (2, 40))),
    "dense": lambda: (torch.linalg.solve, randn(75, 75) / 9 + 3 * torch.eye(75), randn(75, 7)),
    "fourier": lambda: (lambda z: torch.fft.fft(z, norm="ortho"), randn(3, 2048, dtype=torch.cfloat)),
    "correlation": lambda: (functional.conv1d, randn(1, 1, 1 << 16), randn(1, 1, 2048) / 512),
    "matmul": lambda: (lambda a, b, c: (a @ b, a[:20] @ c.T), whole(250, 72), whole(72, 248), whole(24, 72)),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", RESULTS)
def test_results_match_the_cpu(under, family):
    assert_matches_cpu(*RESULTS[family](), device=under("adreno"), gradients=False)


@pytest.mark.slow
def test_sparse_products_give_their_known_answer(under):
    """Making a sparse tensor would compile many more kernels."""
    device = discovery.open_device(torch.device(under("adreno")).index)
    assert SPARSE.known_answers(device.capabilities)["sparse products"].check(device) < 1e-5


@pytest.mark.slow
def test_attentions_passes_may_differ_in_their_groups(under):
    """Scores this large would show if the backward pass rounded them otherwise than the forward pass."""

    def results(forward_device, backward_device):
        options = None, None, 0.0, True, 0.25
        saved = FORWARD(*(each.to(forward_device) for each in inputs), *options)
        gradients = BACKWARD(*(each.cpu().to(backward_device) for each in (upstream, *inputs, *saved)), *options)
        return [each.cpu() for each in (saved[0], *gradients)]

    small = under("adreno")
    assert_matches_cpu(attend, *randn(3, 1, 2, 83, 16), device=small)
    upstream, inputs = randn(1, 2, 83, 16), (1e6 * randn(1, 2, 83, 16), *randn(2, 1, 2, 83, 16))
    for devices in (MINIMAL, small), (small, MINIMAL):
        torch.testing.assert_close(results(*devices), results(MINIMAL, MINIMAL), rtol=0, atol=0)
