"""`scaled_dot_product_attention`: brings its arguments to the fused operator's form, where that can serve them."""

from __future__ import annotations

import contextlib
import math

import torch

from anygpu.backend.device import devices
from anygpu.backend.library import KEY, aten, kernel
from anygpu.backend.operators.attention.fused import FORWARD
from anygpu.backend.operators.table import dtype_of
from anygpu.backend.private import dispatcher
from anygpu.families import first_use
from anygpu.families.attention import record, settings
from anygpu.families.safeguards import is_barred
from anygpu.runtime.findings import FUSED_ATTENTION

_OP = aten.scaled_dot_product_attention.default
_DTYPES = torch.float32, torch.float16, torch.bfloat16
_unfused = dispatcher.composite(_OP)


def _is_wanted() -> bool:
    """`torch.nn.attention.sdpa_kernel` sets these switches for every device."""
    switches = torch.backends.cuda
    is_enabled = switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled() or switches.cudnn_sdp_enabled()
    return (is_enabled or not switches.math_sdp_enabled()) and not dispatcher.is_transformed()


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def _is_trained(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)


def _is_decoding(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """Each new length of the keys must be planned, which for one operator costs a fraction of what it does for five."""
    return query.shape[-2] <= settings.FEW_QUERIES and not _is_trained(query, key, value)


def _operands_suit(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> bool:
    if not (query.dtype in _DTYPES and query.dtype == key.dtype == value.dtype):
        return False
    if not (query.device == key.device == value.device and 2 + enable_gqa <= query.ndim == key.ndim == value.ndim):
        return False
    if not (query.numel() and value.numel() and key.shape[:-1] == value.shape[:-1]):
        return False
    shortest = settings.shortest_length(devices.opened(query.device).capabilities)
    heads, key_heads = (query.shape[-3], key.shape[-3]) if query.ndim > 2 else (1, 1)
    return (
        (heads % key_heads == 0 if enable_gqa else key_heads in (1, heads))
        and _broadcasts(key.shape[:-3], query.shape[:-3])
        and query.shape[-1] == key.shape[-1]
        and max(key.shape[-1], value.shape[-1]) <= settings.LARGEST_HEAD
        and (_is_decoding(query, key, value) or min(query.shape[-2], key.shape[-2]) >= shortest)
    )


def _is_trusted(query: torch.Tensor) -> bool:
    device = devices.opened(query.device)
    if FUSED_ATTENTION not in device.capabilities.turned_off:
        first_use.settle(device, record.first_use(dtype_of(query.dtype), bool(device.capabilities.instructions)))
    turned_off = device.capabilities.turned_off
    return not turned_off or not (FUSED_ATTENTION in turned_off or is_barred(record.ATTENTION.name, turned_off))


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


@kernel(_OP, keys=(KEY, "Autograd" + KEY))
def _attention(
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
    if not (suits and 0 <= dropout <= 1 and _is_wanted() and _is_trusted(query)):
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
    batch = query.shape[:-3]
    operands = [_with_one_batch(operand, batch, expand=True) for operand in (query, key, value)]
    mask = None if mask is None else _with_one_batch(mask, batch, expand=False)
    seed = torch.randint(torch.iinfo(torch.int64).max, (), device=query.device) if dropout else None
    (count, heads, queries, size), key_heads = operands[0].shape, operands[1].shape[1]
    is_folded = queries == 1 and heads > key_heads and not is_causal and (mask is None or mask.shape[1] == 1)
    if is_folded:
        # Heads that share their keys become the rows of one block, which reads those once.
        operands[0] = operands[0].reshape(count, key_heads, heads // key_heads, size)
    with contextlib.nullcontext() if _is_trained(query, key, value) else dispatcher.without_autograd():
        output, _ = FORWARD(*operands, mask, seed, dropout, is_causal, scale)
    return output if query.ndim == 4 and not is_folded else output.reshape(*query.shape[:-1], value.shape[-1])
