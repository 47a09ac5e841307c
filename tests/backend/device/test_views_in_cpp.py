"""Views take PyTorch's own C++ kernels."""

import pytest
import torch
from support import NATIVE

from anygpu.backend.library import KERNELS, KEY, aten
from anygpu.backend.private import views


@pytest.mark.parametrize(
    ("op", "take"),
    [
        (aten.view.default, lambda x: x.view(2, -1)),
        (aten.as_strided.default, lambda x: x.T[1:, None]),
        (aten._reshape_alias.default, lambda x: x[:, :2].reshape(2, 2, 2)),
        (aten.unfold.default, lambda x: x.unfold(1, 2, 1)),
        (aten.view_as_complex.default, lambda x: torch.view_as_complex(x.view(-1, 2))),
    ],
)
def test_a_view_calls_no_python(op, take):
    host = torch.arange(16.0).view(4, 4)
    x, registered = host.to(NATIVE), KERNELS[op, KEY]
    # The dispatcher holds this very `partial`, so only its content can be exchanged.
    state = registered.__reduce__()[2]
    registered.__setstate__((lambda *_: pytest.fail("the Python kernel ran"), (), {}, None))
    try:
        view = take(x)
    finally:
        registered.__setstate__(state)
    assert (view.device, view.stride(), view._base is x) == (x.device, take(host).stride(), True)
    assert torch.equal(view.cpu(), take(host))


def test_a_later_registration_replaces_a_shared_kernel():
    x = torch.ones(1).to(NATIVE)
    with torch.library._scoped_library("sharing", "DEF") as library:
        library.define("whose(Tensor x) -> str")
        library.impl("whose", lambda x: "the CPU's", "CPU")
        library.impl("whose", lambda x: "the device's", KEY)
        op = torch.ops.sharing.whose.default
        views.share_cpu_kernel(op, KEY)
        assert op(x) == "the CPU's"
        library.impl("whose", lambda x: "any device's", "CompositeExplicitAutograd")
        assert (op(x), op(x.cpu())) == ("the device's", "the CPU's")
