"""Makes Metal's source of a program in Slang, and mends what Slang's compiler prints."""

from __future__ import annotations

import re

from anygpu.lang.dialects.slang_for_metal import FENCE
from anygpu.runtime.slang import compiler

#: Part of the cache's key. It must change whenever the mending does.
REVISION = 1

_GROUP_SIZE = re.compile(r"\[numthreads\((\d+), 1, 1\)\].*\nvoid (\w+)")
_ENTRY = re.compile(r"max_total_threads_per_threadgroup\((\d+)\)\]\] void (\w+)")
#: Even Metal's safe mode fuses products with sums. Its only compare-and-swap may fail although the values are equal.
_HEAD = """using namespace metal;
#pragma METAL fp contract(off)
template <typename Place, typename Word>
void swap_if_equal(Place place, thread Word *found, Word wanted) {
  const Word expected = *found;
  while (!atomic_compare_exchange_weak_explicit(place, found, wanted, memory_order_relaxed, memory_order_relaxed)
         && *found == expected) {}
}
"""
_REPAIRS = (
    # Slang numbers the arguments through all kernels of a program.
    (r"\[\[buffer\(\d+\)\]\]", "[[buffer(0)]]"),
    (r"atomic_compare_exchange_weak_explicit\((.*)(, memory_order_relaxed){2}\)", r"swap_if_equal(\1)"),
    # Metal has no `long long`, so a function that is overloaded for each integer type would not take one.
    (r"\b(\d+U?)LL\b", r"\1L"),
    (r"using namespace metal;\n", _HEAD),
)
#: A fence publishes only what passes through coherent pointers. Atomic operations take plain ones.
_COHERENCE = (
    (r"\((atomic_\w+) device\*\)\(", r"(device \1*)(ulong)("),
    (r"(\w+) device\*", r"coherent(device) device \1*"),
)


def _mended(text: str, group_size: str) -> str:
    for pattern, replacement in _REPAIRS + _COHERENCE * (FENCE in text):
        text = re.sub(pattern, replacement, text)
    # Told the size, the compiler keeps to the registers that such a workgroup can have.
    return text.replace("[[kernel]]", f"[[kernel, max_total_threads_per_threadgroup({group_size})]]")


def translated(source: str) -> dict[str, str]:
    """A whole source for each kernel, by its name. Raises BuildError."""
    sizes = {name: size for size, name in _GROUP_SIZE.findall(source)}
    printed = compiler.compile_kernels(source, "metal")
    return {name: _mended(text.decode(), sizes[name]) for name, text in printed.items()}


def entry_of(text: str) -> tuple[str, int]:
    """The name of a source's kernel, and the size of its workgroups."""
    ((size, name),) = _ENTRY.findall(text)
    return name, int(size)
