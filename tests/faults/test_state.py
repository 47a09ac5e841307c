"""What lasts between calls: modules' buffers, modes, queued copies, seeds and caches."""

import copy
import gc

import pytest
import torch
from support import MINIMAL, NATIVE
from torch import nn

from .families import FAMILIES, graded

WITH_BUFFERS = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "cumulative batch norm": lambda: nn.BatchNorm1d(4, momentum=None, affine=False),
    "instance norm": lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)),
    "lazy batch norm": nn.LazyBatchNorm1d,
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, "compiled"])
@pytest.mark.parametrize("name", graded(WITH_BUFFERS, "batch norm"))
def test_buffers_update_in_training_and_only_then(name, mode):
    def built():
        torch.manual_seed(0)
        return WITH_BUFFERS[name]()

    theirs, ours = built(), built().to(NATIVE)
    run, mode = (torch.compile(ours), torch.enable_grad) if mode == "compiled" else (ours, mode)
    for is_training in (True, True, False):
        x = torch.randn(3, 4, 6)
        theirs.train(is_training), ours.train(is_training)
        with mode():
            torch.testing.assert_close(run(x.to(NATIVE)).cpu(), theirs(x))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), check_device=False)


@pytest.mark.slow
def test_an_embedding_renormalises_the_rows_that_it_reads():
    theirs, rows = nn.Embedding(6, 4, max_norm=0.5), torch.tensor([4, 1, 4])
    ours = copy.deepcopy(theirs).to(NATIVE)
    torch.testing.assert_close((ours(rows.to(NATIVE)), ours.weight), (theirs(rows), theirs.weight), check_device=False)


@pytest.mark.slow
@pytest.mark.parametrize("family", graded(FAMILIES, "pointwise", "batch norm", "attention"))
def test_inference_mode(family):
    """It skips autograd's dispatch keys, so composite operators arrive whole, and tensors have no version."""
    x = torch.randn(2, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    with torch.inference_mode():
        actual = FAMILIES[family](x.to(NATIVE))
    torch.testing.assert_close(actual, FAMILIES[family](x), check_device=False, atol=1e-4, rtol=1e-4)


@pytest.mark.exhaustive
def test_a_model_made_in_inference_mode_follows_its_updates_under_autocast():
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.GRU(4, 4)).to(NATIVE)
        x = torch.ones(2, 4, device=NATIVE)
        with torch.autocast("anygpu", torch.bfloat16):
            before = model[0](x)
            torch._foreach_mul_([model[0].weight], 2.0)
            assert torch.equal(model[0](x), 2 * before)
        torch.testing.assert_close(model(x), model.cpu()(x.cpu()), check_device=False)


@pytest.mark.parametrize("length", [100, 300_000])
def test_queued_copies_outlive_their_temporaries(length):
    busy = torch.ones(1 << 22).to(NATIVE)
    moved, fetched = [], []
    for value in range(12):
        busy.add_(1)
        # Each host temporary is freed at once, and the next one takes its memory.
        moved.append(torch.full((2, length), float(value)).to(NATIVE, non_blocking=True))
        moved[-1][1].copy_(torch.full((length,), value, dtype=torch.int32), non_blocking=True)
    for each in moved:
        fetched.append((each + 1).to(MINIMAL, non_blocking=True).to("cpu", non_blocking=True))
    torch.anygpu.synchronize()
    assert [each.unique().tolist() for each in fetched] == [[value + 1] for value in range(12)]


def test_a_host_scalar_may_change_once_its_operator_has_returned():
    x, scalar, index = torch.ones(3).to(NATIVE), torch.tensor(2.0), torch.tensor([1])
    x.mul_(scalar)[index] = scalar + 1
    scalar.zero_(), index.zero_()
    assert x.tolist() == [2, 3, 2]


DRAWS = {
    "uniform": torch.rand_like,
    "normal": lambda x: torch.normal(x, x),
    "integers": lambda x: torch.randint_like(x, 1000),
    "permutation": lambda x: torch.randperm(x.numel(), device=x.device).view_as(x),
    "dropout": lambda x: nn.functional.dropout(x),
    "multinomial": lambda x: x.multinomial(64, replacement=True),
    "poisson": lambda x: torch.poisson(x * 9),
    "gamma": lambda x: torch.distributions.Gamma(x, x).sample(),
    "rrelu": lambda x: nn.functional.rrelu(-x, training=True),
    "attention": lambda x: nn.functional.scaled_dot_product_attention(
        *[x[..., None].expand(-1, -1, 16)] * 3, dropout_p=0.5
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", graded(DRAWS, "normal", "dropout", "rrelu"))
def test_a_seed_decides_every_draw_and_no_two_draws_agree(name):
    x = torch.ones(2, 100).to(NATIVE)

    def two_draws(seed):
        torch.manual_seed(seed)
        on_the_host = torch.get_rng_state()
        rows = [tuple(row.flatten().tolist()) for _ in range(2) for row in DRAWS[name](x).cpu()]
        assert torch.equal(on_the_host, torch.get_rng_state())
        return rows

    first, other, again = two_draws(1), two_draws(2), two_draws(1)
    assert first == again
    assert len({*first, *other}) == 8


@pytest.mark.slow
@pytest.mark.usefixtures("nothing_fused")
def test_new_shapes_take_no_more_memory():
    weight = torch.randn(16, 16).to(NATIVE).requires_grad_()

    def train(lengths):
        for length in lengths:
            (torch.ones(length, 16, device=NATIVE) @ weight).softmax(1).sum().backward()
        torch.anygpu.synchronize()
        gc.collect()
        stats = torch.anygpu.kernel_stats()
        return torch.anygpu.memory_allocated(), torch.anygpu.memory_reserved(), stats["compiled"] + stats["loaded"]

    assert train(range(1300, 1000, -7)) == train(range(1001, 1300, 3))


@pytest.mark.exhaustive
def test_new_shapes_take_a_bounded_part_of_the_hosts_memory():
    """Each operator keeps 2,048 plans, and drops a quarter of them when it has no room."""
    x = torch.ones(8000).to(NATIVE)

    def objects_after(lengths):
        for length in lengths:
            x[:length].neg()
        torch.anygpu.synchronize()
        gc.collect()
        return len(gc.get_objects())

    full = objects_after(range(100, 2148))
    assert objects_after(range(2148, 3172)) < full + 500
