"""`torch.autocast("anygpu")`, with the policy that PyTorch's ATen/autocast_mode.h sets for CUDA."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from anygpu.backend.library import NAME, aten, is_ours, library
from anygpu.backend.patches.registry import FIRST_USE, wrap
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator

_KEY = "AutocastPrivateUse1"

LOWER_PRECISION = """_convolution _convolution.deprecated _scaled_dot_product_flash_attention _thnn_fused_gru_cell
    _thnn_fused_lstm_cell addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot
    linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
    gru.data gru.input lstm.data lstm.input rnn_relu.data rnn_relu.input rnn_tanh.data rnn_tanh.input"""
FLOAT32 = """_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss
    cosine_similarity dist erfinv exp expm1 frobenius_norm.dim group_norm hinge_embedding_loss huber_loss kl_div l1_loss
    layer_norm log log10 log1p log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    native_layer_norm nll_loss nll_loss2d norm.Scalar norm.ScalarOpt_dim nuclear_norm nuclear_norm.dim pdist
    poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss
    soft_margin_loss softplus tan triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d"""
FLOAT32_UNLESS_ASKED = """cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm
    log_softmax.int prod prod.dim_int softmax.int sum sum.dim_IntList"""
WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"


def _is_eligible(value: Any) -> bool:
    return is_ours(value) and value.is_floating_point() and value.dtype != torch.float64


class _Weights(threading.local):
    """Casts of weights, kept until the outermost autocast block ends, so that a loop saves one copy for backward."""

    def __init__(self) -> None:
        self.casts: dict[tuple[Any, ...], tuple[torch.Tensor, int, torch.Tensor]] = {}

    def cast(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        key, version = (id(weight), dtype, torch.is_grad_enabled()), dispatcher.version(weight)
        if key not in self.casts or self.casts[key][1] != version:
            # Holding the weight keeps its identity from being reused.
            self.casts[key] = weight, version, weight.to(dtype)
        return self.casts[key][2]


_weights = _Weights()


def _is_weight(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.nn.Parameter, torch.Tensor) and not tensor.is_inference()
    return is_plain and tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(entry, dtype) for entry in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    return _weights.cast(value, dtype) if _is_weight(value) and torch.is_autocast_cache_enabled() else value.to(dtype)


def _in_dtype(choose: Callable[..., torch.dtype], op: Operator, *args: Any, **kwargs: Any) -> Any:
    dtype = choose(*args)
    with dispatcher.without_autocast():
        return op(*_cast(args, dtype), **{name: _cast(value, dtype) for name, value in kwargs.items()})


def _widest(*args: Any) -> torch.dtype:
    lower = torch.get_autocast_dtype(NAME)
    return torch.float32 if any(_is_eligible(value) and value.dtype != lower for value in args) else lower


def _float32_unless_asked(op: Operator, *args: Any, **kwargs: Any) -> Any:
    position = [argument.name for argument in dispatcher.arguments(op)].index("dtype")
    if _is_eligible(args[0]) and position >= len(args) and kwargs.get("dtype") is None:
        kwargs["dtype"] = torch.float32
    with dispatcher.without_autocast():
        return op(*args, **kwargs)


def _refuse_binary_cross_entropy(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast; "
        "use binary_cross_entropy_with_logits or BCEWithLogitsLoss, without the sigmoid"
    )


@wrap("torch", "clear_autocast_cache", FIRST_USE)
def _clear_casts(clear_theirs: Callable[[], None]) -> None:
    """Also drops the device's casts of weights when an autocast block ends. Only C++ can use PyTorch's own cache."""
    _weights.casts.clear()
    clear_theirs()


def register() -> None:
    library("_").fallback(torch.library.fallthrough_kernel, _KEY)
    policies: dict[str, Callable[..., Any]] = {
        LOWER_PRECISION: functools.partial(_in_dtype, lambda *_: torch.get_autocast_dtype(NAME)),
        FLOAT32: functools.partial(_in_dtype, lambda *_: torch.float32),
        FLOAT32_UNLESS_ASKED: _float32_unless_asked,
        WIDEST: functools.partial(_in_dtype, _widest),
        "binary_cross_entropy": _refuse_binary_cross_entropy,
    }
    for names, policy in policies.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            library("aten").impl(op, functools.partial(policy, op), _KEY)
