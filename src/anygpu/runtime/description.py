"""What a driver says about a device, read without opening it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from anygpu.lang.capabilities import Capabilities, Identity
from anygpu.runtime.driver_api import Driver

Kind = Literal["discrete GPU", "integrated GPU", "accelerator", "CPU"]
#: From the most to the least preferred.
KINDS: tuple[Kind, ...] = ("discrete GPU", "integrated GPU", "accelerator", "CPU")
#: Makers, by their numbers on the PCI bus.
AMD, INTEL, NVIDIA = 0x1002, 0x8086, 0x10DE
API_TITLES = {"opencl": "OpenCL", "vulkan": "Vulkan", "metal": "Metal"}


class Sighting(NamedTuple):
    """As much of a description as the choice of an API needs. It is stored with the verdict on a driver."""

    identity: Identity
    kind: Kind
    vendor_id: int = 0
    uuid: str = ""
    memory_bytes: int = 0
    is_generic: bool = False


@dataclass(frozen=True)
class Description:
    #: Opens the device, which `handle` names to its API.
    open_driver: Callable[[Description], Driver]
    handle: Any
    name: str
    kind: Kind
    vendor: str
    platform: str
    driver: str
    embedded: bool
    capabilities: Capabilities
    profile: str | None = None
    #: The maker of the chip, by its number on the PCI bus. `vendor` may name the driver's.
    vendor_id: int = 0
    #: Whether the driver is one for any maker's chips, such as OpenCLOn12 or rusticl, or gives way like one.
    is_generic: bool = False
    #: In hexadecimal digits, if the driver tells it. One maker's drivers give a chip the same in every API.
    uuid: str = ""
    #: The same GPU under another API, which takes over if this one cannot compute at all.
    reserve: Description | None = None

    @property
    def api(self) -> str:
        return self.capabilities.identity.api

    @property
    def sighting(self) -> Sighting:
        limits = self.capabilities
        return Sighting(limits.identity, self.kind, self.vendor_id, self.uuid, limits.memory_bytes, self.is_generic)

    @property
    def title(self) -> str:
        """The name with the platform, since two drivers may give a chip the same name."""
        return f"{self.name} ({self.platform})"
