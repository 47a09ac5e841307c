"""Strided, offset, overlapping, channels-last and empty tensors, as inputs and as outputs; stale memory."""

import pytest
import torch
from support import MINIMAL, NATIVE, assert_matches_cpu, results
from torch.nn import functional

from .families import FAMILIES, graded, indices, pattern

SHAPE = 2, 4, 5, 6
LAYOUTS = {
    "channels last, at an odd offset": lambda flat: flat.as_strided(SHAPE, (120, 1, 24, 4), 3),
    "with gaps": lambda flat: flat.as_strided(SHAPE, (3, 200, 7, 33), 1),
    "overlapping": lambda flat: flat.as_strided(SHAPE, (0, 11, 2, 1), 5),
}
TOLERANCES = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", graded(FAMILIES, "pointwise", "sum", "padding", "gathering"))
def test_inputs(family, layout):
    device = MINIMAL if layout == "with gaps" else NATIVE
    assert_matches_cpu(
        lambda flat: FAMILIES[family](LAYOUTS[layout](flat)), torch.randn(800), device=device, **TOLERANCES
    )


WRITERS = {
    "pointwise": lambda x, out: torch.mul(x, 2, out=out),
    "copy from the host": lambda x, out: out.copy_(x.cpu().double()),
    "fill": lambda x, out: out.masked_fill_(x > 0, 7),
    "foreach": lambda x, out: torch._foreach_addcmul_([out], [x], [x]),
    "sum": lambda x, out: torch.sum(x, 1, out=out[:, 1]),
    "scan": lambda x, out: torch.cumsum(x, 2, out=out),
    "softmax": lambda x, out: torch.softmax(x, 1, out=out),
    "product": lambda x, out: torch.mm(x[0, 0], pattern(x, 6, 6), out=out[1, 2]),
    "batched product": lambda x, out: out[1].baddbmm_(x[0], pattern(x, 4, 6, 6), beta=0.5),
    "joining": lambda x, out: torch.cat([x[:, 1:], x[:, :1]], 1, out=out),
    "gathering": lambda x, out: torch.index_select(x, 3, indices(x, 6, 6), out=out),
    "scattering": lambda x, out: out.index_add_(2, indices(x, 5, 5), x),
    "assignment": lambda x, out: out.index_put_((indices(x, 2, 2),), x, accumulate=True),
    "sorting": lambda x, out: torch.sort(x, 2, out=(out, x.new_empty(SHAPE, dtype=torch.int64))),
    "running statistics": lambda x, out: functional.batch_norm(x, out[0, :, 0, 0], out[1, :, 0, 0], training=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", list(LAYOUTS)[:2])
@pytest.mark.parametrize("writer", graded(WRITERS, "pointwise", "copy from the host", "product", "scattering"))
def test_outputs_change_and_their_neighbours_do_not(writer, layout):
    def function(x, flat):
        WRITERS[writer](x, LAYOUTS[layout](flat))
        return flat

    device = NATIVE if layout == "with gaps" else MINIMAL
    assert_matches_cpu(function, torch.randn(SHAPE), torch.randn(800), device=device, gradients=False, **TOLERANCES)


@pytest.mark.parametrize("fill", graded(["uniform_", "normal_", "bernoulli_", "exponential_"], "normal_"))
def test_random_numbers_reach_all_of_a_view_and_nothing_else(fill):
    flat, inside = torch.full((800,), -99.0).to(NATIVE), torch.zeros(800, dtype=torch.bool)
    getattr(LAYOUTS["with gaps"](flat), fill)()
    LAYOUTS["with gaps"](inside).fill_(True)
    assert torch.equal(flat.cpu() != -99, inside)


@pytest.mark.parametrize("writer", ["pointwise", "copy from the host", "foreach", "joining", "gathering", "scattering"])
def test_an_output_with_one_place_for_many_elements_is_refused(writer):
    x = torch.randn(SHAPE).to(NATIVE)
    with pytest.raises(RuntimeError, match="single memory location"):
        WRITERS[writer](x, x[:1].clone().expand(SHAPE))


SELF_UPDATES = {
    "scan": (lambda x: x.cumsum_(0), lambda x: x.cumsum(0)),
    "product": (lambda x: torch.mm(x, x, out=x), lambda x: x @ x),
    "softmax": (lambda x: torch.softmax(x, 0, out=x), lambda x: x.softmax(0)),
    "first row": (lambda x: x.sub_(x[0].expand_as(x)), lambda x: x - x[0]),
    "shift": (lambda x: x[:, 1:].copy_(x[:, :-1]), lambda x: x[:, :-1]),
    "scattering": (lambda x: x.index_add_(0, indices(x, 70, 70), x), lambda x: x.index_add(0, indices(x, 70, 70), x)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", graded(SELF_UPDATES, "scan", "first row", "shift"))
def test_an_input_that_shares_memory_with_the_output_is_read_first(name):
    (in_place, apart), x = SELF_UPDATES[name], torch.randn(70, 70)
    torch.testing.assert_close(in_place(x.to(NATIVE)).cpu(), apart(x), **TOLERANCES)


@pytest.mark.slow
@pytest.mark.parametrize("family", graded(FAMILIES, "pointwise", "sum", "convolution", "sorting"))
@pytest.mark.filterwarnings("ignore:.*degrees of freedom", "ignore::anygpu.backend.fallback.FallbackWarning")
def test_empty_dimensions_give_what_the_cpu_gives(family, monkeypatch):
    # A convolution without channels and the gradient of a group without elements have no kernels.
    monkeypatch.setenv("ANYGPU_STRICT", str(int(family not in ("convolution", "convolution's weight", "group norm"))))
    judged = 0
    for x in (torch.randn(SHAPE).narrow(dim, 0, 0) for dim in range(4)):
        try:
            results(FAMILIES[family], [x], "cpu")
        except (RuntimeError, ValueError, IndexError, ZeroDivisionError):
            continue
        assert_matches_cpu(FAMILIES[family], x)
        judged += 1
    if not judged:
        pytest.skip("the CPU refuses every empty dimension")


STALE = {
    "product": lambda x, out: out.addmm_(x, x, beta=0),
    "product of no depth": lambda x, out: torch.mm(x[:, :0], x[:0], out=out),
    "batched product": lambda x, out: out[None].baddbmm_(x[None], x[None], beta=0),
    "product with a vector": lambda x, out: out[0].addmv_(x, x[0], beta=0),
    "sum of nothing": lambda x, out: torch.sum(x[:0], 0, out=out[0]),
    "triangle": lambda x, out: torch.triu(x, out=out),
    "identity": lambda x, out: torch.eye(5, out=out),
}


@pytest.mark.parametrize("writer", graded(STALE, "product of no depth", "triangle"))
def test_what_an_output_held_before_leaves_no_trace(writer):
    assert_matches_cpu(STALE[writer], torch.randn(5, 5), torch.full((5, 5), torch.nan), gradients=False)


def test_new_memory_is_stale_in_these_tests():
    assert torch.empty(100, device=NATIVE).cpu().isnan().all()
