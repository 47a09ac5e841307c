"""Serves the operators of bitsandbytes, once the program has imported that.

An operator that is not listed here runs as the library's own composite of PyTorch's operators.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from anygpu.backend.libraries.bitsandbytes import blocks, four_bits, int8, optimizers
from anygpu.backend.library import KEY, NAME, library
from anygpu.startup.imports import after_import

_KERNELS: dict[str, Callable[..., Any]] = {
    "quantize_blockwise": blocks.quantize,
    "dequantize_blockwise": blocks.dequantize,
    "quantize_4bit": four_bits.quantize,
    "dequantize_4bit": four_bits.dequantize,
    "gemm_4bit": four_bits.linear,
    "gemv_4bit": four_bits.linear_by_table,
    "int8_vectorwise_quant": int8.quantize_rows,
    "int8_double_quant": int8.quantize_both_ways,
    "int8_linear_matmul": int8.product,
    "int8_scaled_mm": int8.scaled_product,
    "optimizer_update_32bit": optimizers.step_32bit,
    "optimizer_update_8bit_blockwise": optimizers.step_8bit,
}


def _into_last(kernel: Callable[..., torch.Tensor], *arguments: Any) -> None:
    arguments[-1].copy_(kernel(*arguments[:-1]))


def _register(bitsandbytes: Any) -> None:
    bitsandbytes.supported_torch_devices.add(NAME)
    for name, kernel in _KERNELS.items():
        library("bitsandbytes").impl(name, kernel, KEY)
    for name in ("dequantize_blockwise", "dequantize_4bit", "gemv_4bit", "int8_linear_matmul"):
        library("bitsandbytes").impl(f"{name}.out", functools.partial(_into_last, _KERNELS[name]), KEY)


def register() -> None:
    after_import("bitsandbytes", functools.cache(_register))
