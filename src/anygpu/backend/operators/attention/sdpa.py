"""`scaled_dot_product_attention`: brings its arguments to the fused operator's form, where that can serve them."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import torch

from anygpu.backend import whole
from anygpu.backend.device import devices
from anygpu.backend.library import aten, kernel
from anygpu.backend.operators.attention import fused, short
from anygpu.backend.operators.table import dtype_of
from anygpu.backend.private import dispatcher
from anygpu.families import first_use
from anygpu.families.attention import record, settings
from anygpu.families.safeguards import is_barred
from anygpu.runtime.device import Device
from anygpu.runtime.findings import FUSED_ATTENTION, PAIR_FUNCTIONS

_OP = aten.scaled_dot_product_attention.default
DTYPES = torch.float32, torch.float16, torch.bfloat16
_unfused = dispatcher.composite(_OP)


def _is_wanted() -> bool:
    """`torch.nn.attention.sdpa_kernel` sets these switches for every device."""
    switches = torch.backends.cuda
    is_enabled = switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled() or switches.cudnn_sdp_enabled()
    return (is_enabled or not switches.math_sdp_enabled()) and not dispatcher.is_transformed()


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def _operands_suit(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> bool:
    if not (query.dtype in DTYPES and query.dtype == key.dtype == value.dtype):
        return False
    queries, keys, values = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    if not (query.device == key.device == value.device and 2 + enable_gqa <= len(queries) == len(keys)):
        return False
    if not (keys[:-1] == values[:-1] and query.numel() and value.numel()):
        return False
    heads, key_heads = (queries[-3], keys[-3]) if len(queries) > 2 else (1, 1)
    return (
        (heads % key_heads == 0 if enable_gqa else key_heads in (1, heads))
        and (keys[:-3] == queries[:-3] or _broadcasts(keys[:-3], queries[:-3]))
        and queries[-1] == keys[-1]
        and ((size := max(keys[-1], values[-1])) <= settings.LARGEST_QUICK_HEAD or _fuses_wide(size, query, key))
    )


def _fuses_wide(size: int, query: torch.Tensor, key: torch.Tensor) -> bool:
    scores, capabilities = math.prod(query.shape[:-1]) * key.size(-2), devices.opened(query.device.index).capabilities
    return settings.fuses_wide_heads(size, scores, dtype_of(query.dtype), capabilities)


def is_trusted(device: Device, dtype: torch.dtype) -> bool:
    if FUSED_ATTENTION not in device.capabilities.turned_off:
        first_use.settle(device, record.first_use(dtype_of(dtype), bool(device.capabilities.instructions)))
    turned_off = device.capabilities.turned_off
    return not turned_off or not (FUSED_ATTENTION in turned_off or is_barred(record.ATTENTION.name, turned_off))


def is_trusted_with_functions(device: Device) -> bool:
    """For a device that `is_trusted`."""
    first_use.settle(device, record.WITH_FUNCTIONS)
    return PAIR_FUNCTIONS not in device.capabilities.turned_off


def _can_fuse(query: torch.Tensor, key: torch.Tensor, is_trained: bool) -> bool:
    device = devices.opened(query.device.index)
    # In decoding, each new length of the keys must be planned, which costs the fused operator the least.
    is_decoding = not is_trained and query.size(-2) <= settings.FEW_QUERIES
    is_long = min(query.size(-2), key.size(-2)) >= settings.shortest_length(device.capabilities)
    return (is_decoding or is_long) and is_trusted(device, query.dtype)


def _mask_suits(mask: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> bool:
    return (
        mask.dtype in (torch.bool, torch.float32, query.dtype)
        and mask.device == query.device
        and not (mask.requires_grad and torch.is_grad_enabled())
        and _broadcasts(mask.shape, (*query.shape[:-1], key.shape[-2]))
    )


def _with_one_batch(tensor: torch.Tensor, batch: tuple[int, ...], *, expand: bool) -> torch.Tensor:
    """With four dimensions. Unless `expand`, a batch that is wholly broadcast stays a single one."""
    if tensor.ndim < 4:
        tensor = tensor[(None,) * (4 - tensor.ndim)]
    if batch and tensor.shape[:-3] != batch and (expand or math.prod(tensor.shape[:-3]) > 1):
        tensor = tensor.expand(*batch, -1, -1, -1)
    return tensor if tensor.ndim == 4 else tensor.flatten(0, -4)


def _attention(
    is_plain: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    suits = _operands_suit(query, key, value, enable_gqa) and (mask is None or _mask_suits(mask, query, key))
    suits = suits and 0 <= dropout <= 1 and _is_wanted()
    is_trained = (query.requires_grad or key.requires_grad or value.requires_grad) and torch.is_grad_enabled()
    is_fused = suits and _can_fuse(query, key, is_trained)
    if not (is_fused or (suits and is_plain and not dropout)):
        # PyTorch's composite computes what remains, or says what is wrong with it.
        assert _unfused is not None
        if is_causal and mask is not None:
            # It takes only one of the two.
            future = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool, device=mask.device).triu(1)
            mask, is_causal = torch.where(future, False if mask.dtype == torch.bool else -math.inf, mask), False
        return _unfused(query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if not 0 < scale < math.inf:
        # The kernels find each row's peak before they scale.
        query, scale = query * scale, 1.0
    operands, shape = [query, key, value], query.shape
    if len(shape) != 4 or key.size(0) != shape[0]:
        operands = [_with_one_batch(operand, shape[:-3], expand=True) for operand in operands]
    mask = None if mask is None else _with_one_batch(mask, shape[:-3], expand=False)
    seed = torch.randint(torch.iinfo(torch.int64).max, (), device=query.device) if dropout else None
    (count, heads, queries, size), key_heads = operands[0].shape, operands[1].size(1)
    is_folded = queries == 1 and heads > key_heads and not is_causal and (mask is None or mask.size(1) == 1)
    if is_folded:
        # Heads that share their keys become the rows of one block, which reads those once.
        operands[0] = operands[0].reshape(count, key_heads, heads // key_heads, size)
    if not is_fused:
        output = short.attend(operands, mask, is_causal, scale, is_trained=is_trained)
    elif is_plain:
        output = fused.attend(*operands, mask, seed, dropout, is_causal, scale, is_trained=is_trained)
    else:
        with contextlib.nullcontext() if is_trained else dispatcher.without_autograd():
            output, _ = fused.FORWARD(*operands, mask, seed, dropout, is_causal, scale)
    return output if len(shape) == 4 and not is_folded else output.reshape(*shape[:-1], value.size(-1))


@kernel(_OP)
def _below_autograd(*args: Any, **kwargs: Any) -> torch.Tensor:
    return _attention(torch.is_inference_mode_enabled(), *args, **kwargs)


whole.serves(_OP, functools.partial(_attention, False))(functools.partial(_attention, True))
