"""`torch.autocast("anygpu")`, with the policy that PyTorch's ATen/autocast_mode.h sets for CUDA."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from anygpu.backend import whole
from anygpu.backend.library import NAME, aten, is_ours, library
from anygpu.backend.patches.registry import FIRST_USE, wrap
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator

AUTOCAST_KEY = "AutocastPrivateUse1"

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
    return is_ours(value) and value.is_floating_point() and value.dtype is not torch.float64


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether autocast keeps this tensor's cast."""
    if not (tensor.is_leaf and tensor.requires_grad and tensor.dtype is torch.float32):
        return False
    is_plain = type(tensor) in (torch.nn.Parameter, torch.Tensor) and not tensor.is_inference()
    return is_plain and torch.is_autocast_cache_enabled()


class _Weights(threading.local):
    """Casts of weights, kept until the outermost autocast block ends, so that a loop saves one copy for backward."""

    def __init__(self) -> None:
        #: By the weight's identity, the dtype, and whether autograd saw the cast, or None if a product made it.
        #: Holding the weight keeps its identity from being reused.
        self.casts: dict[tuple[int, torch.dtype, bool | None], tuple[torch.Tensor, int, torch.Tensor]] = {}

    def _find(self, weight: torch.Tensor, dtype: torch.dtype, is_recorded: bool | None) -> torch.Tensor | None:
        kept = self.casts.get((id(weight), dtype, is_recorded))
        return kept[2] if kept and kept[1] == dispatcher.version(weight) else None

    def _keep(self, weight: torch.Tensor, cast: torch.Tensor, is_recorded: bool | None) -> torch.Tensor:
        self.casts[id(weight), cast.dtype, is_recorded] = weight, dispatcher.version(weight), cast
        return cast

    def cast(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        is_recorded = torch.is_grad_enabled()
        found = self._find(weight, dtype, is_recorded)
        return self._keep(weight, weight.to(dtype), is_recorded) if found is None else found

    def detached(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
        """The cast that an earlier product has made within its call."""
        return self._find(weight, dtype, None) if torch.is_autocast_cache_enabled() else None

    def keep_detached(self, operand: torch.Tensor, cast: torch.Tensor) -> None:
        if is_weight(operand):
            self._keep(operand, cast.detach(), None)


weights = _Weights()


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        if value.dtype is dtype or not _is_eligible(value):
            return value
        return weights.cast(value, dtype) if is_weight(value) else value.to(dtype)
    return [_cast(entry, dtype) for entry in value] if isinstance(value, (list, tuple)) else value


def in_dtype(dtype: torch.dtype, op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    with dispatcher.without_autocast():
        if kwargs:
            kwargs = {name: _cast(value, dtype) for name, value in kwargs.items()}
        return op(*[_cast(value, dtype) for value in args], **kwargs)


def _in_lower_precision(op: Operator, *args: Any, **kwargs: Any) -> Any:
    return in_dtype(torch.get_autocast_dtype(NAME), op, *args, **kwargs)


def _whole_if_plain(server: whole.Server, op: Operator, keys: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(NAME)
    result = server(dtype, *args, **kwargs) if dispatcher.is_plain_call(keys) else None
    return in_dtype(dtype, op, *args, **kwargs) if result is None else result


def _in_widest(op: Operator, *args: Any, **kwargs: Any) -> Any:
    lower = torch.get_autocast_dtype(NAME)
    is_wider = any(_is_eligible(value) and value.dtype != lower for value in args)
    return in_dtype(torch.float32 if is_wider else lower, op, *args, **kwargs)


@functools.cache
def _position_of_dtype(op: Operator) -> int:
    return [argument.name for argument in dispatcher.arguments(op)].index("dtype")


def _float32_unless_asked(op: Operator, *args: Any, **kwargs: Any) -> Any:
    if _is_eligible(args[0]) and _position_of_dtype(op) >= len(args) and kwargs.get("dtype") is None:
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
    weights.casts.clear()
    clear_theirs()


def register() -> None:
    library("_").fallback(torch.library.fallthrough_kernel, AUTOCAST_KEY)
    policies: dict[str, Callable[..., Any]] = {
        LOWER_PRECISION: _in_lower_precision,
        FLOAT32: functools.partial(in_dtype, torch.float32),
        FLOAT32_UNLESS_ASKED: _float32_unless_asked,
        WIDEST: _in_widest,
        "binary_cross_entropy": _refuse_binary_cross_entropy,
    }
    for names, policy in policies.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            server = whole.WITH_CASTS.get(op)
            kernel = functools.partial(_whole_if_plain, server, op) if server else functools.partial(policy, op)
            library("aten").impl(op, kernel, AUTOCAST_KEY, with_keyset=bool(server))
