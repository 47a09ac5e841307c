"""What the recurrent kernels would be on GPUs that are not here."""

from dataclasses import replace

import offline
import pytest
from oclgrind import needs_oclgrind, run_under_oclgrind

from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Graph
from anygpu.compiler.scheduling import schedule
from anygpu.families.recurrent import cells, sequences, settings
from anygpu.families.recurrent.kernel import BackwardRows, ForwardRows
from anygpu.families.recurrent.settings import Pass
from anygpu.lang.dtypes import bfloat16, float32
from anygpu.runtime import watchdog

H200 = offline.nvidia((9, 0))
BENCHMARK = Pass(cells.LSTM, float32, 1, 64, 512, 0)


def scheduled(work, capabilities, count=None):
    """The launches of `count` steps, or of as many as one Plan may take."""
    graph, route = Graph(capabilities), settings.choose(work, capabilities)(work, capabilities)
    count, hidden, gates = count or route.steps, work.state_sizes[0], work.cell.gates * work.size
    shapes = [(gates, hidden), (hidden, work.size)][: len(work.stages)]
    weights = [[graph.empty(shape, work.dtype)] * work.directions for shape in shapes]
    states = [graph.empty((work.directions, work.batch, size), work.dtype) for size in work.state_sizes]
    started = sequences.start(work, route, weights, states, [])
    arrays = [Storage(work.dtype, (count if route.is_one_launch else 1) * work.batch * gates) for _ in range(5)]
    rows = (BackwardRows if work.is_backward else ForwardRows)(*arrays)
    steps = sequences.Steps(count, count, 0, None)
    sequences.add_steps(graph, work, route, weights, started, rows, steps, lambda: (capabilities, "highest"))
    return [
        each for each in schedule(graph, set(arrays)) if each.call.name.endswith(("recurrence_kernel", "matmul_kernel"))
    ]


@pytest.mark.parametrize("is_backward", [False, True])
def test_a_step_of_the_benchmark_is_one_launch_that_fills_the_chip(is_backward):
    launches = scheduled(BENCHMARK._replace(is_backward=is_backward), H200, 4)
    assert [each.call.groups for each in launches] == [128] * 4
    assert len({each.call.key for each in launches}) == 1


def test_small_weights_take_one_launch_and_large_steps_the_matrix_units():
    assert len(scheduled(BENCHMARK._replace(size=64), H200, 100)) == 1
    product, cell = scheduled(Pass(cells.LSTM, bfloat16, 1, 1024, 1024, 0), H200, 1)
    assert (product.call.name, cell.call.name) == ("persistent_matmul_kernel", "recurrence_kernel")
    assert "wgmma.mma_async" in product.call.source(H200)


@pytest.mark.parametrize(("units", "batch"), [(1, 64), (8, 1000), (64, 1), (64, 10_000)])
def test_no_sequence_makes_a_launch_too_long_for_a_watchdog(units, batch):
    capabilities = replace(offline.GENERIC, compute_units=units, has_watchdog=True)
    call, work = scheduled(Pass(cells.GRU, float32, 2, batch, 16, 0), capabilities)[0]
    one_unit = watchdog.budget(offline.GENERIC) // offline.GENERIC.compute_units
    assert watchdog.cost(work) / min(call.groups, units) <= one_unit


@pytest.mark.slow
@pytest.mark.parametrize("work", [BENCHMARK, Pass(cells.LSTM, bfloat16, 2, 8, 32, 16)], ids=["plain", "projected"])
@pytest.mark.parametrize("is_backward", [False, True])
def test_they_build_without_spills(work, is_backward):
    def source(capabilities):
        (launch,) = scheduled(work._replace(is_backward=is_backward), capabilities, 1)
        return launch.call.source(capabilities)

    assert offline.ptxas_spills(offline.ptx(source(H200), "sm_90"), "sm_90") == 0
    assert offline.amd_spills(offline.amd_assembly(source(offline.GENERIC), "gfx1100")) == 0
    report = offline.intel_report(source(replace(offline.GENERIC, few_registers=True)), "dg2")
    assert "Build succeeded" in report
    assert "spilled" not in report


@pytest.mark.exhaustive
@needs_oclgrind
def test_no_races_and_no_stray_accesses():
    source = """
from anygpu.backend.operators.recurrent import passes
from anygpu.families.recurrent import settings

layers = torch.nn.LSTM(2, 5, proj_size=3, bidirectional=True)

def both_passes(x):
    packed = torch.nn.utils.rnn.PackedSequence(x.requires_grad_(), torch.tensor([5, 2, 1]))
    output = layers.to(x.device)(packed)[0].data
    return output, torch.autograd.grad(output, x, output)

for router in settings.in_one_launch, settings.step_by_step:
    settings.choose = lambda *_: router
    passes._starts.clear()
    check(both_passes, torch.randn(8, 2))
"""
    assert run_under_oclgrind(source, "minimal") == []
