"""The coarse classes of products that share a tuning result, and the problems on which each is measured."""

from __future__ import annotations

from typing import NamedTuple

from anygpu.families.matmul.kernel import Shape
from anygpu.lang.capabilities import Capabilities


class Example(NamedTuple):
    shape: Shape
    #: For each operand, whether neighbours in memory lie across the summed axis.
    transposed: tuple[bool, bool]


#: How the operands lie in a linear layer, and in the gradients of its input and of its weight.
_FORWARD, _INPUT, _WEIGHT = (False, False), (False, True), (True, True)
_EXAMPLES = {
    "large": (Example(Shape(1, 4096, 4096, 4096), _FORWARD), Example(Shape(1, 8192, 768, 3072), _INPUT)),
    "medium": (Example(Shape(1, 1024, 1024, 1024), _FORWARD), Example(Shape(1, 2048, 768, 768), _INPUT)),
    "deep": (Example(Shape(1, 768, 3072, 8192), _WEIGHT), Example(Shape(1, 512, 512, 8192), _FORWARD)),
    "small": (Example(Shape(1, 512, 512, 512), _FORWARD), Example(Shape(1, 256, 768, 256), _INPUT)),
    "batched": (Example(Shape(48, 512, 512, 64), _FORWARD), Example(Shape(48, 512, 64, 512), _INPUT)),
    "few-rows": (Example(Shape(1, 64, 4096, 4096), _FORWARD), Example(Shape(1, 32, 8192, 1024), _INPUT)),
    "few-columns": (Example(Shape(1, 32768, 64, 512), _FORWARD), Example(Shape(1, 8192, 32, 1024), _INPUT)),
}
NAMES = tuple(_EXAMPLES)


def _shrinkage(capabilities: Capabilities) -> int:
    """Smaller products fill a CPU, so there every side is shorter by this factor."""
    return 1 if capabilities.parallel_groups else 2


def shape_class(shape: Shape, capabilities: Capabilities) -> str | None:
    """None for products so tiny or thin that no example speaks for them."""
    rows, columns, depth = (side * _shrinkage(capabilities) for side in shape[1:])
    results = shape.batch * rows * columns
    if min(rows, columns, depth) < 16 or max(rows, columns) <= 96 or results * depth < 1 << 22:
        return None
    if shape.batch >= 8 and rows * columns < 1025**2:
        return "batched"
    if min(rows, columns) <= 96:
        return "few-rows" if rows < columns else "few-columns"
    if results >= 1 << 22:
        return "large"
    return "deep" if depth >= 4096 else "medium" if results >= 1 << 19 else "small"


def examples(name: str, capabilities: Capabilities) -> list[Example]:
    return [
        Example(Shape(shape.batch, *(side // _shrinkage(capabilities) for side in shape[1:])), transposed)
        for shape, transposed in _EXAMPLES[name]
    ]
