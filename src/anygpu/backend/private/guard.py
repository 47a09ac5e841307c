"""The device guard. PyTorch asks it for the device's type from C++ that must not throw, so any error aborts.

Two errors reach it. One from a backward hook is pending while destructors ask. And pybind11 runs signal handlers
between looking the method up and calling it, so Ctrl-C would strike there whenever it arrived during C++ code. The
look-up therefore takes both out of the way. Only a signal within the following few instructions still aborts.

Python runs handlers as a function starts and after each call, but not after reading or setting a property.
"""

from __future__ import annotations

import ctypes
import dis
import itertools
import threading
from typing import Any

import torch

#: Its `error` is what was pending on this thread, which the caller of the backward pass must raise.
taken = threading.local()

_answer = itertools.repeat(torch._C._autograd.DeviceType.PrivateUse1).__next__
#: The argument of RESUME after `yield from`, where no handler runs.
_AFTER_YIELD_FROM = 2


def _starting_without_handlers(function: Any) -> Any:
    code = bytearray(function.__code__.co_code)
    code[2 * code[::2].index(dis.opmap["RESUME"]) + 1] = _AFTER_YIELD_FROM
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


class _ThisThread:
    #: An exception class, which the thread raises when it next runs Python code.
    raises_soon = property(
        fset=ctypes.PYFUNCTYPE(None, ctypes.c_ulong, ctypes.py_object)(("PyThreadState_SetAsyncExc", ctypes.pythonapi))
    )

    def __init__(self) -> None:
        self._as_parameter_ = threading.get_ident()


def _class_giving(error: BaseException) -> type:
    return type(type(error).__name__, (type(error),), {"__new__": lambda *_: error})


class Guard(torch._C._acc.DeviceGuard):
    _raises_if_pending = property(ctypes.pythonapi.PyErr_Occurred)
    #: What ctypes passes in the guard's place.
    _as_parameter_ = 0

    @property
    @_starting_without_handlers
    def type_(self) -> Any:
        try:
            _ = self._raises_if_pending
        except BaseException as error:
            taken.error = error
        try:
            # Handlers run after any call.
            _answer()
        except BaseException as error:
            _ThisThread().raises_soon = _class_giving(error)
        return _answer
