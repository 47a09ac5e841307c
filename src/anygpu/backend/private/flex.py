"""The operator behind `flex_attention`, and the tracing of its functions. Neither has public names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import fx

from anygpu.backend.private import names
from anygpu.backend.private.compilation import hide_from_dynamo
from anygpu.startup.imports import after_import

_Key = torch._C.DispatchKey
_KeySet = torch._C.DispatchKeySet
PUBLIC = "torch.nn.attention.flex_attention"


class Arguments(NamedTuple):
    """Of the operator. Dynamo has made graphs of the functions, and arguments of all that those captured."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    score_function: Callable[..., torch.Tensor]
    block_mask: tuple[Any, ...]
    scale: float
    kernel_options: dict[str, Any]
    score_captured: tuple[Any, ...] = ()
    mask_captured: tuple[Any, ...] = ()

    @property
    def mask_function(self) -> Callable[..., torch.Tensor]:
        return self.block_mask[-1]

    @property
    def block_size(self) -> tuple[int, ...]:
        return self.block_mask[-3:-1]

    @property
    def block_lists(self) -> list[torch.Tensor]:
        """The counts and numbers of the partial blocks of keys, and of any full ones."""
        return [each for each in self.block_mask[2:6] if each is not None]

    def with_mask(self, function: Any, captured: tuple[Any, ...], block_size: tuple[int, int]) -> Arguments:
        return self._replace(block_mask=(*self.block_mask[:-3], *block_size, function), mask_captured=captured)


def serve(server: Callable[[Arguments], Any], for_unfused: Callable[[Arguments], Arguments]) -> None:
    """Offers the device's calls to `server`. If that gives None, PyTorch computes them from separate operators.

    It then gets the arguments through `for_unfused`.
    """

    def register(module: Any) -> None:
        operator = module.flex_attention

        def kernel(unfused: Callable[..., Any]) -> Callable[..., Any]:
            def run(*arguments: Any) -> Any:
                given = Arguments(*arguments)
                return server(given) or unfused(*for_unfused(given))

            hide_from_dynamo(run)
            return run

        def with_casts(*arguments: Any) -> Any:
            dtype = torch.get_autocast_dtype(arguments[0].device.type)
            with torch._C._ExcludeDispatchKeyGuard(_KeySet(_Key.AutocastPrivateUse1)):
                casts = (each if each.dtype is torch.float64 else each.to(dtype) for each in arguments[:3])
                return operator(*casts, *arguments[3:])

        operator.py_impl(_Key.AutogradPrivateUse1)(kernel(module.flex_attention_autograd))
        operator.py_impl(_Key.PrivateUse1)(kernel(module.sdpa_dense))
        if _Key.AutocastPrivateUse1 not in operator.py_kernels:
            operator.py_impl(_Key.AutocastPrivateUse1)(with_casts)
            module.flex_attention_backward.fallthrough(_Key.AutocastPrivateUse1)

    after_import("torch._higher_order_ops.flex_attention", register)


class Example(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def example_of(captured: Any) -> Any:
    """With the numbers that symbols stand for at present."""
    if isinstance(captured, torch.Tensor):
        return Example(tuple(map(example_of, captured.shape)), captured.dtype, captured.device)
    return captured.node.hint if isinstance(captured, torch.SymInt) else captured


def apart[Result](function: Callable[[], Result]) -> Result:
    """Calls it in a new thread, where none of the caller's modes, hooks and tracing is at work."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def indexing_by_tensors() -> Any:
    """Within it, an index without dimensions stays a tensor. PyTorch would otherwise read its value."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def traced(function: Callable[..., Any], examples: Sequence[Example | int]) -> fx.GraphModule:
    """The function as ATen operators. Sizes and integers stay symbols, so the graph serves other values too."""
    names.require(names.FOR_FLEX_ATTENTION)
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), allow_non_fake_inputs=True)

    def fake(example: Example | int) -> Any:
        if isinstance(example, int):
            # Zero and one would become constants.
            return max(example, 2)
        shape = mode.from_tensor(torch.empty(example.shape, device="meta"), static_shapes=False).shape
        with mode:
            return torch.empty(shape, dtype=example.dtype, device=example.device)

    def with_indexing(*arguments: Any) -> Any:
        with indexing_by_tensors():
            return function(*arguments)

    with torch.autograd.set_multithreading_enabled(False):
        # Without a table of decompositions, `detach` would become `alias`.
        module = make_fx(with_indexing, decomposition_table={}, tracing_mode="symbolic")(*map(fake, examples))
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def has_own_gradients(function: Any) -> bool:
    """Whether a graph of Dynamo's uses `no_grad` or an autograd function, of which `traced` keeps no trace."""
    targets = (getattr(node.target, "__name__", "") for node in function.graph.nodes)
    return not {"_set_grad_enabled", "autograd_function_apply"}.isdisjoint(targets)


def with_autograd() -> Any:
    """Lets a kernel, which runs below autograd, use that itself."""
    included = _KeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)
    return torch._C._ForceDispatchKeyGuard(included, _KeySet(_Key.AutocastCPU).add(_Key.AutocastPrivateUse1))


def spare_warning_of_unfused_calls() -> None:
    from torch.nn.attention.flex_attention import _WARNINGS_SHOWN

    _WARNINGS_SHOWN.add("flex_attention_performance")


def is_mask_function(function: Callable[..., Any]) -> bool:
    from torch.nn.attention.flex_attention import _get_mod_type, _ModificationType

    return _get_mod_type(function) is _ModificationType.MASK_MOD


def classified(mask: torch.Tensor, block_size: Sequence[int]) -> Any:
    """Which of a mask's blocks are partial, and which are full."""
    from torch.nn.attention.flex_attention import _convert_mask_to_block_mask

    return _convert_mask_to_block_mask(mask, block_size[0], block_size[1], separate_full_blocks=True)


def block_mask_of(kinds: Sequence[torch.Tensor], function: Any, lengths: Any, block_size: Sequence[int]) -> Any:
    """`kinds` are what `classified` gives."""
    from torch.nn.attention.flex_attention import _create_sparse_block_from_block_mask

    return _create_sparse_block_from_block_mask((kinds[0], kinds[1]), function, lengths, *block_size)
