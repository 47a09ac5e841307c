"""What `torch.jit.trace` and `torch.export` record on the device runs in a process without anygpu."""

import copy
import io
import zipfile

import pytest
import torch
from support import run_python
from torch import nn
from torch.export.passes import move_to_device_pass

# PyTorch 2.16 has these only under their private names.
from torch.jit._serialization import load, save
from torch.jit._trace import trace
from torch.nn import functional

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore:.*_flat_weights", "ignore::torch.jit._trace.TracerWarning"
)
DEVICE = "anygpu:0"


class Layers(nn.Module):
    """One of each kind of operator that the device takes over above autograd."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ConvTranspose1d(4, 4, 1))
        self.linear, self.norm, self.lstm = nn.Linear(8, 8), nn.RMSNorm(8), nn.LSTM(8, 8)
        self.lstm_cell, self.gru_cell = nn.LSTMCell(8, 8), nn.GRUCell(8, 8)
        self.register_buffer("labels", torch.arange(4))

    def forward(self, x):
        y = self.norm(self.linear(self.convolutions(x)))
        y = self.lstm(functional.scaled_dot_product_attention(y, y, y))[0]
        state = y[0], y[1]
        return functional.cross_entropy(self.gru_cell(*self.lstm_cell(y[1], state)), self.labels, reduction="none")


def convolution():
    torch.manual_seed(0)
    return nn.Conv1d(4, 4, 1), torch.randn(2, 4, 8)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_convolution_is_traced_as_on_the_cpu_and_saved_without_the_devices_name(mode):
    model, x = convolution()
    on_device = copy.deepcopy(model).to(DEVICE)
    with mode():
        traced = trace(on_device, x.to(DEVICE))
        assert traced.code == trace(model, x).code
    save(traced, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        assert b"anygpu" not in b"".join(archive.read(name) for name in archive.namelist() if "debug" not in name)
    for location, device in (("cpu", "cpu"), (None, DEVICE)):
        loaded = load(io.BytesIO(file.getvalue()), map_location=location)
        assert loaded.weight.device == torch.device(device)
        torch.testing.assert_close(loaded(x.to(device)).cpu(), model(x))


def test_a_traced_function_may_read_values_and_make_tensors():
    def function(x):
        y = x + x
        for _ in range(int(y[0].item())):
            y = y + torch.tensor([1.0, 2.0], device=x.device)
        return y + torch.tensor(y.tolist(), device=x.device)

    x = torch.tensor([3.0, 4.0])
    save(trace(function, x.to(DEVICE)), file := io.BytesIO())
    for device in ("cpu", DEVICE):
        assert load(io.BytesIO(file.getvalue()), map_location=device)(x.to(device)).tolist() == function(x).tolist()


class Cast(Layers):
    def forward(self, x):
        return self.linear(self.convolutions[0](x))


def test_autocast_is_traced_as_casts():
    model, x = Cast().to(DEVICE), convolution()[1].to(DEVICE)
    with torch.autocast("anygpu", torch.bfloat16, cache_enabled=False):
        traced = trace(model, x, check_trace=False)
    kinds = {node.kind() for node in traced.inlined_graph.nodes() if node.kind().startswith(("aten", "anygpu"))}
    assert kinds == {"aten::to", "aten::_convolution", "aten::linear"}


@pytest.mark.slow
def test_traces_and_exports_run_without_anygpu(tmp_path):
    torch.manual_seed(0)
    model, x = Layers().eval(), torch.randn(2, 4, 8)
    torch.save((x, model(x)), tmp_path / "expected")
    model, x = model.to(DEVICE), x.to(DEVICE)
    traced = trace(model, x, check_trace=False)
    assert not {node.kind() for node in traced.inlined_graph.nodes()} & {"prim::PythonOp"}
    traced.save(tmp_path / "traced")
    for name, form in {"whole": lambda each: each, "parts": lambda each: each.run_decompositions()}.items():
        exported = form(torch.export.export(model, (x,)))
        assert "anygpu." not in exported.graph_module.code and "_thnn" not in exported.graph_module.code
        torch.export.save(move_to_device_pass(copy.deepcopy(exported), "cpu"), tmp_path / f"{name}.pt2")
    source = f"""
        import os, sys, torch
        from torch.jit._serialization import load
        os.chdir({str(tmp_path)!r})
        x, expected = torch.load("expected")
        torch.testing.assert_close(load("traced", map_location="cpu")(x), expected)
        for name in ("whole.pt2", "parts.pt2"):
            torch.testing.assert_close(torch.export.load(name).module()(x), expected)
        assert "anygpu" not in sys.modules
    """
    process = run_python(source)
    assert process.returncode == 0, process.stderr
