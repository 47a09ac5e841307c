"""The device guard. PyTorch asks it for the device's type from C++ that must not throw, so any error aborts.

pybind11 looks the method up, lets Python check for signals, and calls it. Three kinds of error could arise on that way:

| Error | Kept out by |
|---|---|
| one that is pending already, as from a backward hook | the look-up takes it away, for `raise_taken_error` |
| one from a signal handler | `interrupts` puts handlers off while the guard `is_being_asked` |
| one that another thread plants, as debuggers do | the look-up holds it back, and the call plants it again |

Any Python code would raise a planted error at once, so both steps are made of iterators.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1


def _c_api(name: str, *signature: Any) -> Any:
    return ctypes.PYFUNCTYPE(*signature)((name, ctypes.pythonapi))


_take_error = _c_api("PyErr_GetRaisedException", ctypes.c_void_p)
_raise_error = _c_api("PyErr_SetRaisedException", None, ctypes.c_void_p)
_plant = _c_api("PyThreadState_SetAsyncExc", ctypes.c_int, ctypes.c_ulong, ctypes.py_object)
#: By a pending error's address, the thread from which it was taken.
_taken: dict[int | None, int] = {}
#: By a thread, its planted error, between the look-up and the call.
_held: dict[int, Any] = {}


def _calls(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    return itertools.starmap(function, itertools.repeat(arguments))


def _in_turn(*steps: Iterator[Any]) -> Iterator[Any]:
    """Advances each of the steps, and gives what the last one gives."""
    return map(operator.itemgetter(-1), zip(*steps, strict=False))


def _states(kind: Any) -> Iterator[Any]:
    return _calls(_c_api("PyThreadState_Get", kind))


def _position_of_planted_error() -> int:
    """Which word of a thread's state is `async_exc`, for which Python has no function. It comes before `thread_id`."""
    words = next(_states(ctypes.POINTER(ctypes.c_size_t)))
    return next(at for at in itertools.count() if ctypes.c_ulong(words[at + 1]).value == threading.get_ident())


_POSITION = _position_of_planted_error()


def _planted_errors(kind: Any) -> Iterator[Any]:
    return map(operator.itemgetter(_POSITION), _states(ctypes.POINTER(kind)))


_thread = _calls(threading.get_ident)
_answer = itertools.repeat(DEVICE_TYPE).__next__
_plant_and_answer = _in_turn(map(_plant, _thread, map(_held.pop, _thread)), _calls(_answer)).__next__
_hold_back = _in_turn(
    map(_held.__setitem__, _thread, _planted_errors(ctypes.py_object)),
    map(_plant, _thread, itertools.repeat(ctypes.py_object())),
    itertools.repeat(_plant_and_answer),
)
_methods = map({None: itertools.repeat(_answer)}.get, _planted_errors(ctypes.c_void_p), itertools.repeat(_hold_back))
# Asking for the state is half of a look-up's cost. So each thread keeps a view of that word, which is true while an
# error is planted, and which goes with the state.
_own = threading.local()
_addresses = map((_POSITION * ctypes.sizeof(ctypes.c_void_p)).__add__, _states(ctypes.c_void_p))
_keep_view = map(functools.partial(setattr, _own, "planted"), map(ctypes.c_void_p.from_address, _addresses))
_ways = itertools.repeat(_answer), map(next, _in_turn(_keep_view, _methods))
_way = map(_ways.__getitem__, map(bool, _calls(getattr, _own, "planted", True)))
_look_ups = _in_turn(map(_taken.setdefault, _calls(_take_error), _thread), map(next, _way))


class Guard(torch._C._acc.DeviceGuard):
    # The guard itself becomes the default of `next`, which is never needed.
    type_ = property(functools.partial(next, _look_ups))


def _references() -> int:
    return sys.getrefcount(_answer)


# `zip` keeps its last tuple.
next(_look_ups)
_REFERENCES_AT_REST = _references()


def is_being_asked() -> bool:
    """Whether pybind11 holds the method that it has looked up. Setting a flag would slow a step of tiny operators."""
    return _references() > _REFERENCES_AT_REST or bool(_held)


def raise_taken_error() -> None:
    """Raise the last error that the guard took from this thread, if there is one."""
    errors = []
    for address, thread in _taken.copy().items():
        if address and thread == threading.get_ident():
            del _taken[address]
            try:
                _raise_error(address)
            except BaseException as error:
                errors.append(error)
    if errors:
        raise errors.pop() from None
