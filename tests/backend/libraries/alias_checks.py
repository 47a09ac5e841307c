"""Code written for CUDA. `test_run.py` runs this file under `anygpu run`, with two devices; it never imports anygpu."""

import io
import pickle
import threading
import zipfile

import pytest
import torch
from torch import nn

FIRST, SECOND = torch.device("anygpu:0"), torch.device("anygpu:1")
VALUES = torch.arange(6.0).view(2, 3)

PLACEMENTS = {
    "string": lambda: VALUES.to("cuda"),
    "keyword": lambda: VALUES.to(device="cuda:0", non_blocking=True),
    "object": lambda: VALUES.double().to(torch.device("cuda"), torch.float32),
    "number": lambda: VALUES.to(0),
    "method": lambda: VALUES.cuda(),
    "method with a number": lambda: VALUES.cuda(0, non_blocking=True),
    "method with an object": lambda: VALUES.cuda(torch.device("cuda", 0)),
    "tensor": lambda: torch.tensor(VALUES.tolist(), device="cuda"),
    "as_tensor": lambda: torch.as_tensor(VALUES.numpy(), device=torch.device("cuda")),
    "factory": lambda: torch.arange(6.0, device="cuda").view(2, 3),
    "like": lambda: torch.empty_like(VALUES, device="cuda").copy_(VALUES),
    "new": lambda: VALUES.new_empty(2, 3, device="cuda").copy_(VALUES),
    "legacy class": lambda: torch.cuda.FloatTensor(VALUES.numpy()),
    "legacy class with sizes": lambda: torch.cuda.FloatTensor(2, 3).copy_(VALUES),
    "legacy type": lambda: VALUES.long().type(torch.cuda.FloatTensor),
    "legacy type's name": lambda: VALUES.type("torch.cuda.FloatTensor"),
    "pinned": lambda: torch.empty(2, 3, pin_memory=True).copy_(VALUES).cuda(non_blocking=True),
}


@pytest.mark.parametrize("way", PLACEMENTS)
def test_every_way_to_cuda_leads_to_the_device(way):
    tensor = PLACEMENTS[way]()
    assert (tensor.device, tensor.is_cuda) == (FIRST, False)
    assert isinstance(tensor, torch.cuda.FloatTensor)
    assert torch.equal(tensor.cpu(), VALUES)


def test_the_cpu_stays_the_cpu():
    assert all(each.is_cpu for each in (torch.ones(1), VALUES.to("cpu"), VALUES.type(torch.LongTensor)))
    assert VALUES.type() == "torch.FloatTensor"


@pytest.mark.parametrize("move", [nn.Module.cuda, lambda m: m.to("cuda"), lambda m: m.to(device=torch.device("cuda"))])
def test_modules_move(move):
    assert {each.device for each in move(nn.BatchNorm1d(2)).state_dict().values()} == {FIRST}
    assert move(nn.LazyLinear(2)).weight.device == FIRST


def test_default_devices():
    assert nn.Embedding(2, 3, _weight=VALUES.cuda(), device="cuda").weight.device == FIRST
    with torch.device("cuda:1"):
        assert torch.empty(1).device == SECOND
    with torch.cuda.device(torch.device("cuda:1")):
        assert (VALUES.cuda().device, torch.cuda.current_device()) == (SECOND, 1)
    with pytest.warns(UserWarning, match="deprecated"):
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
        assert torch.empty(1).device == FIRST
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.empty(1).is_cpu


def test_other_threads():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.empty(1, device="cuda")))
    thread.start()
    thread.join()
    assert made[0].device == FIRST


def test_devices_describe_themselves(monkeypatch):
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    properties = torch.cuda.get_device_properties("cuda:0")
    assert properties.name == torch.cuda.get_device_name(0) == torch.anygpu.get_device_name(0)
    assert (properties.major, properties.minor) == torch.cuda.get_device_capability()
    assert properties.total_memory == torch.cuda.mem_get_info()[1]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not torch.cuda.is_available()


def test_memory():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    held = torch.empty(1 << 20, device="cuda")
    assert torch.cuda.memory_allocated("cuda") == before + held.nbytes
    del held
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated() + (4 << 20)
    assert f"{before:,}" in torch.cuda.memory_summary()
    torch.cuda.set_per_process_memory_fraction(0.0)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        torch.empty(1 << 26, device="cuda")
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_events_and_streams():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    side = torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(side), torch.cuda.nvtx.range("copy"):
        tensor = VALUES.cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    tensor.record_stream(torch.cuda.current_stream())
    end.record()
    torch.cuda.synchronize(torch.device("cuda"))
    assert end.query() and start.elapsed_time(end) > 0


def test_random_state():
    def draw(**options):
        return torch.rand(4, device="cuda", **options).tolist()

    torch.cuda.manual_seed_all(3)
    states, first = torch.cuda.get_rng_state_all(), draw()
    assert draw() != first
    torch.cuda.set_rng_state_all(states)
    with torch.random.fork_rng(devices=[0]):
        assert draw() == first
    assert draw(generator=torch.cuda.default_generators[0]) == first
    assert draw(generator=torch.Generator("cuda").manual_seed(3)) == first
    from_real_cuda = [torch.tensor([7, offset]).view(torch.uint8) for offset in (4, 4, 8)]
    resumed = [torch.cuda.set_rng_state(state) or draw() for state in from_real_cuda]
    assert resumed[0] == resumed[1] != resumed[2]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("autocast", "scaler"),
    [
        (lambda: torch.autocast(device_type="cuda"), torch.amp.GradScaler),
        (lambda: torch.amp.autocast("cuda", torch.float16), lambda: torch.amp.GradScaler("cuda")),
        (torch.cuda.amp.autocast, torch.cuda.amp.GradScaler),
    ],
)
def test_mixed_precision(autocast, scaler):
    class Widened(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, tensor):
            assert not torch.is_autocast_enabled()
            return tensor

        backward = staticmethod(lambda ctx, gradient: gradient)

    weight, scaler = nn.Parameter(torch.ones(3, 3).cuda()), scaler()
    optimizer = torch.optim.SGD([weight], lr=1.0)
    with autocast():
        assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.float16
        output = VALUES.cuda() @ weight
        widened = Widened.apply(output)
    assert (output.dtype, widened.dtype) == (torch.float16, torch.float32)
    scaler.scale(widened.sum() / 1024).backward()
    assert weight.grad.cpu()[0, 0] == 3 * 64
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(weight.cpu()[:, 0], 1 - VALUES.sum(0) / 1024)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("location", "device"),
    [
        (None, FIRST),
        ("cuda:1", SECOND),
        (torch.device("cuda"), FIRST),
        ({"cuda:0": "cpu"}, torch.device("cpu")),
        (lambda storage, _: storage.cuda(1), SECOND),
    ],
)
def test_checkpoints(location, device, zipped):
    file = io.BytesIO()
    torch.save(VALUES.cuda(), file, _use_new_zipfile_serialization=zipped)
    record = zipfile.ZipFile(file).read("archive/data.pkl") if zipped else file.getvalue()
    assert b"cuda:0" in record and b"anygpu" not in record
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location, weights_only=zipped)
    assert loaded.device == device and torch.equal(loaded.cpu(), VALUES)


def test_pickles():
    assert pickle.loads(pickle.dumps(VALUES.cuda())).device == FIRST


def test_data_parallel_moves_the_batch():
    model = nn.DataParallel(nn.Identity()).cuda()
    assert model(VALUES).device == model(input=VALUES).device == FIRST


def test_the_profiler_records_operators_and_their_kernels():
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        VALUES.cuda().neg()
    rows = profile.key_averages()
    assert "Self CUDA time total" in rows.table(sort_by="cuda_time_total")
    assert next(row for row in rows if row.key == "aten::neg").device_time_total > 0


def _load_inline():
    from torch.utils.cpp_extension import load_inline

    load_inline("adder", "", cuda_sources="__global__ void add() {}")


def _load():
    from torch.utils.cpp_extension import load

    load(name="adder", sources=["adder.cpp", "adder.cu"])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: torch.cuda.CUDAGraph(), "torch.cuda.CUDAGraph: .* no CUDA graphs"),
        (lambda: torch.cuda.graph(None), "torch.cuda.graph: .* no CUDA graphs"),
        (lambda: torch.cuda.make_graphed_callables(abs, ()), "make_graphed_callables: .* no CUDA graphs"),
        (_load_inline, "'adder': .* no compiled CUDA extensions"),
        (_load, "'adder': .* no compiled CUDA extensions"),
        (lambda: torch.cuda.utilization(), "torch.cuda.utilization: anygpu .* sensors; use torch.profiler"),
        (lambda: torch.cuda.temperature(0), "torch.cuda.temperature: anygpu .* sensors"),
        (lambda: torch.cuda.cudart(), "torch.cuda.cudart: anygpu stands in"),
        (lambda: torch.from_file("none", size=1, device="cuda"), 'pass "anygpu"'),
    ],
)
def test_what_is_missing_is_named(use, message):
    with pytest.raises(NotImplementedError, match=message):
        use()


@pytest.mark.slow
def test_torch_compile():
    @torch.compile(fullgraph=True)
    def function(tensor):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        with torch.autocast("cuda", torch.bfloat16):
            return tensor.to(device) @ torch.ones(3, 2, device=device) + tensor.cuda().new_ones(2, device="cuda")

    assert function(VALUES).tolist() == [[4, 4], [13, 13]]
    assert function(VALUES).device == FIRST
