"""CLBlast's SGEMM on the device that anygpu chose, through its C interface."""

from __future__ import annotations

import ctypes
import ctypes.util

import pyopencl as cl
import torch

from anygpu.runtime import discovery
from benchmarks.groups import matmul
from benchmarks.row import Case, Row

_ROW_MAJOR, _NOT_TRANSPOSED = 101, 111


class CLBlast:
    def __init__(self) -> None:
        self._description = discovery.describe(0)
        self._context = cl.Context([self._description.handle])
        self._queue = cl.CommandQueue(self._context)
        self._library = ctypes.util.find_library("clblast")
        self._sgemm = ctypes.CDLL(self._library).CLBlastSgemm
        size, pointer, number = ctypes.c_size_t, ctypes.c_void_p, ctypes.c_float
        options, matrix = (ctypes.c_int,) * 3, (pointer, size, size)
        self._sgemm.argtypes = (*options, size, size, size, number, *matrix, *matrix, number, *matrix, pointer, pointer)

    def describe(self) -> dict[str, str]:
        return {"device": self._description.name, "version": str(self._library)}

    def prepare(self, row: Row) -> Case:
        assert row.clblast is not None
        m, n, k = row.clblast
        left, right = matmul.operands(m, n, k)
        product = torch.zeros(m, n)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        a, b, c = (cl.Buffer(self._context, flags, hostbuf=host.numpy()) for host in (left, right, product))
        queue = ctypes.c_void_p(self._queue.int_ptr)

        def run() -> torch.Tensor:
            status = self._sgemm(
                *(_ROW_MAJOR, _NOT_TRANSPOSED, _NOT_TRANSPOSED, m, n, k),
                *(1.0, a.int_ptr, 0, k, b.int_ptr, 0, n),
                *(0.0, c.int_ptr, 0, n, ctypes.byref(queue), None),
            )
            if status:
                raise RuntimeError(f"CLBlastSgemm returned {status}")
            return product

        def error(product: torch.Tensor) -> float:
            cl.enqueue_copy(self._queue, product.numpy(), c)
            return matmul.product_error(left, right, product)

        return Case(run, error)

    def synchronize(self) -> None:
        self._queue.finish()

    def empty_cache(self) -> None:
        """Its buffers go with their case."""
