import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def double(x, BLOCK: tl.constexpr):
    places = x + tl.arange(0, BLOCK)
    tl.store(places, 2 * tl.load(places))


def test_a_kernel_on_the_devices_tensors_is_refused_by_name():
    x = torch.ones(8).to("anygpu")
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (4, 8)], key=[])(double)
    for launch in (lambda: double[(1,)](x, 8), lambda: double[(1,)](x=x, BLOCK=8), lambda: tuned[(1,)](x)):
        with pytest.raises(NotImplementedError, match=r"anygpu cannot run the Triton kernel 'double'.*plain PyTorch"):
            launch()
