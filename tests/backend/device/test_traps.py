"""What PyTorch leaves to C++ backends. Each test fails, or crashes, without its remedy."""

import copy
import ctypes
import functools
import io
import operator
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from support import MINIMAL, NATIVE, assert_matches_cpu, run_python
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

VALUES = torch.arange(12.0).view(3, 4)


def assert_holds(tensor, expected, device=NATIVE):
    assert tensor.device == torch.device(device)
    torch.testing.assert_close(tensor.detach().cpu(), expected.detach(), rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("location", [None, "cpu", MINIMAL, {NATIVE: "cpu"}])
def test_save_and_load_keep_values_and_sharing(zipped, location):
    whole, file = VALUES.to(NATIVE), io.BytesIO()
    torch.save([whole, whole[1], whole[:0], VALUES.long().to(NATIVE)], file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    whole, row, nothing, integers = torch.load(file, map_location=location, weights_only=zipped)
    device = "cpu" if isinstance(location, dict) else location or NATIVE
    assert_holds(whole, VALUES, device)
    assert_holds(nothing, VALUES[:0], device)
    assert_holds(integers, VALUES.long(), device)
    assert row.data_ptr() == whole[1].data_ptr()


@pytest.mark.parametrize("options", [{}, {"mmap": True}])
def test_a_cpu_checkpoint_loads_onto_the_device(tmp_path, options):
    torch.save(VALUES, tmp_path / "values.pt")
    assert_holds(torch.load(tmp_path / "values.pt", map_location="anygpu", **options), VALUES)


def test_safetensors(tmp_path):
    saved, loaded = nn.Linear(4, 3).to(NATIVE), nn.Linear(4, 3).to(NATIVE)
    safetensors.torch.save_model(saved, tmp_path / "model")
    safetensors.torch.load_model(loaded, tmp_path / "model")
    assert_holds(loaded.weight, saved.weight.cpu())


@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_duplicates_own_their_memory(duplicate, device):
    original = VALUES.to(device)
    twin, parameter = duplicate((original[1:], nn.Parameter(original)))
    original.copy_(-VALUES)
    assert_holds(twin, VALUES[1:], device)
    assert_holds(parameter, VALUES, device)
    assert parameter.requires_grad


def test_storage_methods():
    tensor = torch.arange(8, dtype=torch.uint8).to(NATIVE)
    storage = tensor.untyped_storage()
    assert (storage.new().device, storage.new().nbytes()) == (tensor.device, 0)
    assert torch.UntypedStorage(5, device=NATIVE).fill_(7).tolist() == [7] * 5
    assert torch.UntypedStorage([1, 2], device=NATIVE).cpu().tolist() == [1, 2]
    assert storage.clone().tolist() == list(range(8))
    storage[2] = 9
    storage.byteswap(torch.int16)
    assert tensor.tolist() == [1, 0, 3, 9, 5, 4, 7, 6]


def test_a_storage_slice_keeps_its_memory_alive():
    part = VALUES.to(NATIVE).untyped_storage()[16:32]
    tensor = torch.empty(0, device=NATIVE).set_(part)
    del part
    successor = (-VALUES).to(NATIVE)
    assert_holds(tensor, VALUES[1])
    assert_holds(successor, -VALUES)


def test_dlpack_shares_memory_and_keeps_it_alive():
    original = VALUES.to(NATIVE)
    imported = torch.from_dlpack(original[1:])
    original.copy_(-VALUES)
    del original
    successor = VALUES.to(NATIVE)
    assert_holds(imported, -VALUES[1:])
    assert_holds(successor, VALUES)


def test_memory_is_freed_with_the_last_view():
    before = torch.anygpu.memory_allocated(NATIVE)
    view = torch.empty(1024, device=NATIVE)[5:].detach()
    assert torch.anygpu.memory_allocated(NATIVE) == before + 4096
    del view
    assert torch.anygpu.memory_allocated(NATIVE) == before


def test_resize_keeps_content_and_views():
    tensor = VALUES.flatten().to(NATIVE)
    view = tensor[4:8]
    tensor.resize_(5000)
    assert_holds(tensor[:12], VALUES.flatten())
    tensor.copy_(torch.ones(5000))
    assert_holds(view, torch.ones(4))


def test_a_storage_can_be_freed_and_restored():
    tensor = torch.empty(5000, device=NATIVE)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="beyond its storage"):
        tensor + tensor
    tensor.untyped_storage().resize_(20000)
    assert_holds(tensor.copy_(torch.ones(5000)), torch.ones(5000))


def test_moving_a_module_keeps_weights_tied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    weight = model[1].weight = model[0].weight
    for device in (NATIVE, MINIMAL, "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert weight.device == torch.device(device)


def test_conjugated_tensors_copy():
    values = torch.randn(4, dtype=torch.complex64)
    assert_holds(values.to(NATIVE).conj(), values.conj())
    assert_holds(values.conj().to(NATIVE), values.conj())
    assert_holds(torch.empty(4, dtype=torch.complex64, device=NATIVE).conj().copy_(values), values)


@pytest.mark.parametrize(
    "use",
    [torch.clone, torch.neg, lambda x: x.half(), lambda x: torch.empty_like(x).copy_(x), lambda x: x.copy_(x + x)],
)
def test_a_lazy_negation_is_not_lost_to_a_cached_plan(use):
    values = torch.randn(4, dtype=torch.complex64)
    assert_holds(use(values.to(NATIVE).imag), use(values.clone().imag))
    assert_holds(use(values.to(NATIVE).conj().imag), use(values.conj().imag))


@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
def test_printing(device):
    assert repr(torch.tensor([1.5, float("nan")], device=device)) == f"tensor([1.5000,    nan], device='{device}')"


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x + x

    @staticmethod
    def backward(context, gradient):
        raise KeyError("from backward")


@pytest.mark.parametrize(
    "add",
    [
        lambda a, b: a.view(12) + b.view(12),
        lambda a, b: a.clone() + b.view(3, 4),
        lambda a, b: torch.cat([a[None], 0 * a[None].detach()]) + torch.cat([b[None], 0 * b[None].detach()]),
    ],
)
def test_gradients_accumulate_in_memory_of_their_own(add):
    a, b = (torch.zeros(3, 4, device="anygpu", requires_grad=True) for _ in range(2))
    for _ in range(3):
        add(a, b).sin().sum().backward()
    assert a.grad.unique().tolist() == b.grad.unique().tolist() == [3]


def test_accumulating_leaves_the_given_gradient_alone():
    leaf, given = torch.zeros(3, 4, device="anygpu", requires_grad=True), torch.ones(12, device="anygpu")
    for _ in range(3):
        leaf.view(12).backward(given)
    assert (leaf.grad.unique().tolist(), given.unique().tolist()) == ([3], [1])


def test_errors_in_backward_reach_the_caller():
    x = VALUES.to(NATIVE).requires_grad_()
    hooked = x + x
    hooked.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        hooked.sum().backward()
    with pytest.raises(KeyError, match="from backward"):
        Failing.apply(x).sum().backward()
    (x + x).sum().backward()
    assert_holds(x.grad, torch.full((3, 4), 2.0))


@pytest.mark.parametrize("in_main_thread", [True, False])
def test_an_error_that_a_debugger_plants_during_cpp_is_raised(in_main_thread):
    def transposed_after_planting():
        thread = ctypes.c_ulong(threading.get_ident())
        plant = functools.partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, thread, ctypes.py_object(KeyError))
        with pytest.raises(KeyError):
            # No Python code lies between the two calls.
            list(map(operator.call, [plant, weight.t]))
            weight.tolist()
        return weight.t()

    weight = VALUES.to(NATIVE).requires_grad_()
    with ThreadPoolExecutor(1) as pool:
        result = transposed_after_planting() if in_main_thread else pool.submit(transposed_after_planting).result()
    assert_holds(result, VALUES.T)


def test_backward_across_devices_from_another_thread():
    x = VALUES.to(MINIMAL).requires_grad_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: x.to(NATIVE).cpu().square().sum().backward()).result()
    assert_holds(x.grad, 2 * VALUES, MINIMAL)


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_recurrent_layers(cell):
    layer = cell(4, 4)
    assert_matches_cpu(lambda x: layer.to(x.device)(x)[0], torch.randn(3, 2, 4))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_encoder_evaluates_without_nested_tensors():
    encoder = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval().requires_grad_(False)
    )
    padding = torch.tensor([[False, False, True], [False, False, False]])

    def encode(x, padding):
        return encoder.to(x.device)(x, src_key_padding_mask=padding)[:, :2]

    assert_matches_cpu(encode, torch.randn(2, 3, 4), padding, gradients=False)


def test_autograd_notices_updates_of_a_list():
    x = VALUES.to(NATIVE).requires_grad_()
    square = x * x
    with torch.no_grad():
        torch._foreach_add_([x], 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.sum().backward()


def test_autograd_gets_its_zero_tensors():
    assert_matches_cpu(torch.sgn, VALUES)


def noise(**options):
    return torch.randn(8, device=NATIVE, **options).tolist()


def test_seeding_repeats_and_the_state_restores():
    torch.manual_seed(5)
    first, state, second = noise(), torch.anygpu.get_rng_state(), noise()
    assert first != second
    torch.manual_seed(5)
    assert (noise(), torch.anygpu.initial_seed()) == (first, 5)
    with torch.random.fork_rng([0], device_type="anygpu"):
        noise()
    assert noise() == second
    torch.anygpu.set_rng_state(state)
    assert noise() == second


def test_a_generator_is_independent_of_the_default_one():
    state = torch.anygpu.get_rng_state()
    generator = torch.Generator(NATIVE).manual_seed(3)
    twin = pickle.loads(pickle.dumps(generator))
    assert noise(generator=generator) == noise(generator=twin) != noise(generator=twin)
    assert torch.equal(state, torch.anygpu.get_rng_state())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_generator_class_keeps_its_uses():
    assert isinstance(torch.default_generator, torch.Generator | None)
    assert issubclass(type(torch.default_generator), torch.Generator)

    def initialised(x: torch.Tensor, generator: torch.Generator | None):
        # The annotations of `init` were evaluated before anygpu was imported.
        return nn.init.uniform_(x, generator=generator)

    def seeded():
        generator = torch.Generator()
        generator.manual_seed(1)
        return torch.rand(3, generator=generator)

    assert torch.equal(
        torch.jit._script.script(initialised)(torch.empty(3), torch.Generator().manual_seed(1)), seeded()
    )
    assert torch.equal(torch.jit._script.script(seeded)(), seeded())
    assert torch.equal(torch.compile(seeded, backend="aot_eager")(), seeded())


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
def test_checkpointing_replays_dropout(reentrant, device):
    x = torch.ones(64).to(device).requires_grad_()
    dropped = checkpoint(nn.Dropout(0.5), x, use_reentrant=reentrant)
    dropped.backward(x.detach())
    assert 0 < dropped.cpu().count_nonzero() < 64
    assert_holds(x.grad, dropped.cpu(), device)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_data_loader_with_pinned_memory(workers):
    torch.anygpu.init()
    batches = DataLoader(TensorDataset(VALUES), batch_size=2, num_workers=workers, pin_memory=True)
    assert_holds(torch.cat([batch.to(NATIVE, non_blocking=True) for (batch,) in batches]), VALUES)


def test_non_blocking_copies():
    host = VALUES.pin_memory()
    moved = host.to(NATIVE, non_blocking=True)
    host.zero_()
    assert torch.equal(moved.to("cpu", non_blocking=True), VALUES)
    assert torch.equal(host.copy_(moved, non_blocking=True), VALUES)


def test_autocast_follows_the_policy_of_cuda():
    layer, x = nn.Linear(4, 4).to(NATIVE), VALUES.to(NATIVE)
    with torch.autocast("anygpu", torch.bfloat16):
        lowered = layer(x)
        assert lowered.dtype == lowered.softmax(1, dtype=torch.bfloat16).dtype == torch.bfloat16
        assert lowered.softmax(1).dtype == lowered.exp().dtype == torch.addcmul(lowered, x, x).dtype == torch.float32
        assert torch.mm(VALUES, VALUES.T).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            nn.functional.binary_cross_entropy(x, x)
    lowered.sum().backward()
    assert_holds(layer.weight.grad, VALUES.sum(0).expand(4, 4))


def test_autocast_casts_a_weight_once_and_notices_updates():
    weight, x = torch.ones(4, 4).to(NATIVE).requires_grad_(), VALUES.bfloat16().to(NATIVE).requires_grad_()
    with torch.autocast("anygpu", torch.bfloat16):
        with torch.no_grad():
            x @ weight
        first, second = x @ weight, x @ weight
        assert first.grad_fn.saved_tensors[1].data_ptr() == second.grad_fn.saved_tensors[1].data_ptr()
        assert x.mm(weight).grad_fn.next_functions[1][0] is x.mm(weight).grad_fn.next_functions[1][0] is not None
        with torch.no_grad():
            weight.add_(weight)
        assert_holds(x @ weight, 2 * first.cpu())
    weight.data.add_(weight.data)
    with torch.autocast("anygpu", torch.bfloat16):
        assert_holds(x @ weight, 4 * first.cpu())


def test_the_accelerator_module():
    accelerator = torch.accelerator
    assert accelerator.is_available()
    assert (accelerator.current_accelerator().type, accelerator.device_count()) == ("anygpu", 5)
    with accelerator.device_index(1):
        before = accelerator.memory_allocated()
        tensor = torch.empty(1024, device="anygpu")
        assert tensor.device.index == accelerator.current_device_index() == 1
        assert accelerator.max_memory_allocated() >= accelerator.memory_allocated() == before + 4096
        accelerator.synchronize()
        accelerator.current_stream().synchronize()
        accelerator.empty_cache()
        free, total = accelerator.get_memory_info()
    assert 0 < free < total
    assert accelerator.current_device_index() == 0


@pytest.mark.skipif(not hasattr(torch.accelerator, "random"), reason="PyTorch 2.14 added it")
def test_the_accelerator_module_tells_the_random_state():
    with torch.anygpu.device(MINIMAL):
        torch.anygpu.manual_seed(7)
    state, first = torch.accelerator.random.get_rng_state_all()[0], noise()
    torch.anygpu.set_rng_state(state)
    assert noise() == first
    assert (torch.accelerator.random.initial_seed(), torch.accelerator.random.initial_seed(MINIMAL)) == (0, 7)


@pytest.mark.slow
def test_work_on_the_cpu_is_unaffected():
    script = """
        import torch
        {}
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters())

        def loss_of(x):
            with torch.autocast("cpu"):
                return (model(x) - torch.ones(1)).square().mean()

        for function in (loss_of, torch.compile(loss_of, backend="aot_eager", fullgraph=True)):
            for x in torch.utils.data.DataLoader(torch.randn(8, 4), 4, shuffle=True):
                loss = function(x)
                loss.backward()
                optimizer.step()
                print(loss)
    """
    alone, beside = run_python(script.format("")), run_python(script.format("import anygpu"))
    assert alone.stdout.count("tensor") == 4, alone.stderr
    assert (beside.returncode, beside.stdout, beside.stderr) == (0, alone.stdout, alone.stderr)
