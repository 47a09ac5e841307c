"""What Intel's Vulkan drivers do not tell of a chip, by its PCI id."""

from __future__ import annotations

#: The cards with each number of Xe cores: Arc A-series and Flex from 0x5690 on, and B-series from 0xE200 on.
_CARDS = {
    6: (0x5694, 0x56A6),
    8: (0x5693, 0x56A5, 0x56B0, 0x56B1, 0x56C1),
    12: (0x5697,),
    16: (0x5692, 0x5696, 0x56B2, 0x56B3, 0xE212),
    18: (0xE20C,),
    20: (0xE20B, 0xE211, 0xE222),
    24: (0x5691, 0x56A2),
    28: (0x56A1,),
    32: (0x5690, 0x56A0, 0x56C0, 0xE223),
}
CORES = {device_id: count for count, device_ids in _CARDS.items() for device_id in device_ids}
_A_SERIES, _ARROW_LAKE_H = range(0x5690, 0x5700), (0x7D51, 0x7DD1)


def has_matrix_units(device_id: int, lanes: int) -> bool:
    """All chips do whose smallest subgroup has 16 lanes. On older ones without them, Mesa emulates the instruction."""
    return lanes >= 16 or device_id in _A_SERIES or device_id in _ARROW_LAKE_H
