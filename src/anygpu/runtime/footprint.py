"""Tells caches how much of the host's memory their entries hold, which Python cannot see through closures and drivers.

Launches and programs are mostly made just before the Plan that holds them is cached. So each notes its bytes here,
and the next entry claims all that its thread has noted.
"""

from __future__ import annotations

import threading


class _Unclaimed(threading.local):
    byte_count = 0


_unclaimed = _Unclaimed()


def note(byte_count: int) -> None:
    _unclaimed.byte_count += byte_count


def claim() -> int:
    byte_count, _unclaimed.byte_count = _unclaimed.byte_count, 0
    return byte_count
