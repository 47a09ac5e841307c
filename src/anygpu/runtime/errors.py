"""What can go wrong on a device, in types that PyTorch users already catch."""

import itertools
from typing import ClassVar, Self

from anygpu.lang.ir import KernelError

#: What a kernel reports in the first word of its device's fault record. For an index, its value and the size follow.
BAD_INDEX = 1
#: The line of the assertion follows.
FAILED_ASSERTION = -1
_codes: dict[str, int] = {}
_fresh_codes = itertools.count(BAD_INDEX + 1)


class NoDeviceError(RuntimeError):
    """No usable device was found, or none matches the request."""


class Unsupported(OSError):
    """A driver or a device needs a package or a feature that is missing. The text says what, and calls it "it"."""


class ForkError(RuntimeError):
    """A forked child uses a device. It has the drivers without their threads, so any call would hang."""

    def __init__(self, *_: object) -> None:
        # Pickle and DataLoader both rebuild an exception from its message.
        super().__init__(
            "anygpu cannot be used in a process forked after the parent first used it; start the process with "
            "multiprocessing's 'spawn' method, or keep DataLoader workers on the CPU"
        )


class BuildError(RuntimeError):
    """The driver's compiler rejected a program."""


class Unsuitable(KernelError, BuildError):
    """A kernel cannot serve as it was planned. A new plan may, whose workgroups have at most `group_size` items."""

    def __init__(self, message: str, group_size: int = 0) -> None:
        super().__init__(message)
        self.group_size = group_size


class OutOfDeviceMemory(RuntimeError):
    """An allocation does not fit."""

    #: The backend puts a subclass here that is PyTorch's error too.
    raised_as: ClassVar[type[Self] | None] = None

    def __new__(cls, *arguments: object) -> Self:
        return super().__new__(cls.raised_as or cls, *arguments)


class DeviceLostError(RuntimeError):
    """The driver aborted work that it had accepted."""

    @classmethod
    def of(cls, device: str, cause: str) -> Self:
        return cls(
            f"anygpu lost the device {device} ({cause}). It was reset or removed, or a kernel overran its memory or a "
            "display's watchdog. Its tensors are gone: start the process again from a checkpoint. If this recurs, run "
            "`anygpu doctor`"
        )


class DeviceIndexError(IndexError, RuntimeError):
    """A kernel met an index out of range. PyTorch raises either base class for that, by operator."""


def fault_code(complaint: str) -> int:
    """What a kernel reports for a value that fails a check. It holds in this process only, so it is a parameter."""
    return _codes.get(complaint) or _codes.setdefault(complaint, next(_fresh_codes))


def fault_error(code: int, index: int, size: int) -> Exception:
    advice = "call torch.anygpu.synchronize() after each operator to find which"
    if code == FAILED_ASSERTION:
        return RuntimeError(f"device-side assert triggered, at line {index} of an earlier CUDA kernel's source")
    if code != BAD_INDEX:
        complaint = next(complaint for complaint, known in _codes.copy().items() if known == code)
        return RuntimeError(f"{complaint}. An earlier operator on anygpu met this; {advice}")
    return DeviceIndexError(
        f"index {index} is out of range for a dimension of size {size}. An earlier indexing, embedding or loss "
        f"operator on anygpu skipped it; check its indices or class labels, and {advice}"
    )
