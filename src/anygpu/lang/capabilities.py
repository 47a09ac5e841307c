"""What a device can do. Kernels and schedules ask this record, never a vendor's name."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Identity(NamedTuple):
    """What measurements and verdicts are filed under. It is empty for a device that is only imagined."""

    chip: str = ""
    driver: str = ""
    profile: str = ""

    @property
    def api(self) -> str:
        """The name of a driver starts with that of its API, except for OpenCL."""
        word = self.driver.partition(" ")[0]
        return word.lower() if word in ("Vulkan", "Metal") else "opencl"


@dataclass(frozen=True)
class Capabilities:
    """The defaults are the floor that every supported driver offers."""

    compute_units: int = 1
    #: Whether a workgroup's work-items run side by side, as on GPUs. CPUs get one work-item a group.
    parallel_groups: bool = True
    #: Whether they do so as the lanes of a CPU's vectors, under a driver that imitates a GPU.
    in_software: bool = False
    #: The size of a CPU's vector registers.
    vector_bytes: int = 16
    #: Whether a CPU multiplies pairs of bfloat16 numbers as fast as single float32 ones.
    bfloat16_dots: bool = False
    #: Whether a CPU has AVX2's permutes of bytes and so F16C's conversions, and its compiler takes them as assembly.
    byte_permutes: bool = False
    #: Whether a GPU's work-item has only about 128 registers of 32 bits, and not about 256.
    few_registers: bool = False
    group_size: int = 256
    local_bytes: int = 32 << 10
    #: Where the chip has more than its driver reports: all of it. Only products use it, after a proof of their own.
    large_local_bytes: int = 0
    private_bytes: int = 4 << 10
    argument_bytes: int = 1024
    #: From this many elements on, a GPU's generated loop is worth a longer program of its own.
    large_loop: int = 1 << 22
    #: How many buffers one kernel can take, where that is fewer than `argument_bytes` allows.
    most_buffers: int | None = None
    buffer_bytes: int = 1 << 30
    memory_bytes: int = 1 << 30
    float64: bool = False
    #: Whether float32 numbers below 2⁻¹²⁶ count as zero.
    flushes_subnormals: bool = False
    #: Whether the compiler gives all work-items the same value of a negated float that lives across a barrier.
    shares_negations: bool = False
    #: Whether the source passes through Mesa's front end for SPIR-V, which crashes on hints and misjudges padding.
    through_spirv: bool = False
    #: Whether the device's `fma` rounds the product, which Vulkan allows.
    splits_fma: bool = False
    #: Whether Slang's own conversion to float16 rounds to even and keeps subnormal results, which Vulkan leaves open.
    rounds_to_half: bool = False
    #: Whether the system may reset the device when a launch takes seconds.
    has_watchdog: bool = False
    #: Whether 64-bit words have atomic operations.
    wide_atomics: bool = False
    #: Names of the special instructions in `anygpu.lang.atoms` that kernels may use.
    instructions: frozenset[str] = frozenset()
    #: Those that the driver only emulates. Nothing but the profile `matrices` uses them.
    slow_instructions: frozenset[str] = frozenset()
    #: Roughly how many times faster the instructions multiply half precision than FMA multiplies float32.
    matrix_speedup: int = 1
    #: Whether float32 products may run on them in pieces.
    compensates: bool = False
    #: Whether those instructions are replaced by their plain twins.
    emulated: bool = False
    #: Whether those instructions, and each family of kernels, must pass a known answer before their first use.
    needs_self_test: bool = False
    #: The paths that failed a known answer, as `anygpu.runtime.findings` and `anygpu.families.safeguards` name them.
    turned_off: frozenset[str] = frozenset()
    identity: Identity = Identity()  # noqa: RUF009
    #: Which of the machine's cards with this identity, so that a child process opens the same.
    card: int = field(default=0, compare=False)

    @property
    def packs_bfloat16(self) -> bool:
        """Whether it has PTX's rounding to bfloat16, which came together with the products of that type."""
        return "mma.m16n8k16.bfloat16" in self.instructions and not self.emulated

    @property
    def is_real_gpu(self) -> bool:
        return self.parallel_groups and not (self.in_software or self.identity.profile)
