"""Hopper's tensor copies and `mbarrier`, after the PTX ISA on `cp.async.bulk.tensor` and `tensormap.replace`.

One lane asks for a box of a tensor. The copy engine brings it into local memory, swizzled and with zeros beyond the
tensor's edges, and then signals. CUDA encodes a tensor's map on the host, which OpenCL cannot, so kernels do that here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.lang.atoms.hopper import hidden
from anygpu.lang.atoms.nvidia import shared_address
from anygpu.lang.control import thread_id, when
from anygpu.lang.dtypes import int64, uint32, uint64
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Int, Value, as_value

#: As `Capabilities.instructions` names them.
TENSOR_COPIES = "cp.async.bulk.tensor"
MAP_BYTES = 128
#: What each lane has before `set_registers`, which is for workgroups of three warpgroups.
REGISTERS_AT_START = 168


class TensorMap(NamedTuple):
    """A tensor of 16-bit elements, with its fastest dimension first."""

    #: Aligned to 16 bytes, as the strides are.
    pointer: Pointer
    extents: tuple[Int, ...]
    #: In elements, of all dimensions but the first.
    strides: tuple[Int, ...]
    #: The length of a box's lines, 32 or 64, and their number. In further dimensions it has one element.
    box: tuple[int, int]

    @property
    def box_bytes(self) -> int:
        return 2 * self.box[0] * self.box[1]

    @property
    def swizzle_mode(self) -> int:
        return {32: 2, 64: 3}[self.box[0]]

    def encode(self, draft: Pointer, home: Pointer) -> None:
        """By one warp, which alone may then use it. The `draft` is in local memory, and its `home` in global."""
        lane, rank = thread_id() % 32, len(self.extents)
        draft.view(uint32)[lane] = 0
        meet_warp()

        def put(field: str, constants: str, *values: Value | Pointer) -> None:
            bits = 64 if field in ("global_address", "global_stride") else 32
            instruction = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits}"
            hidden(f"{instruction} [%0], {constants};", shared_address(draft), *values)

        with when(lane.equals(0)):
            put("global_address", "%1", self.pointer)
            put("rank", f"{rank - 1}")
            for dim, (extent, side) in enumerate(zip(self.extents, (*self.box, 1), strict=False)):
                put("box_dim", f"{dim}, {side}")
                put("global_dim", f"{dim}, %1", as_value(extent))
                put("element_stride", f"{dim}, 1")
            for dim, stride in enumerate(self.strides):
                put("global_stride", f"{dim}, %1", as_value(stride).to(int64) * 2)
            # Unsigned 16-bit elements, not interleaved, with zeros beyond the edges.
            for field, code in (("elemtype", 1), ("interleave_layout", 0), ("fill_mode", 0)):
                put(field, f"{code}")
            put("swizzle_mode", f"{self.swizzle_mode}")
        meet_warp()
        release = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        hidden(f"{release} [%0], [%1], {MAP_BYTES};", home, shared_address(draft))
        # The engine may still have an earlier launch's map from this address.
        hidden(f"fence.proxy.tensormap::generic.acquire.gpu [%0], {MAP_BYTES};", home)
        # The fence is itself asynchronous, and ptxas waits for it only here.
        hidden("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")


class Signals:
    """A row of `mbarrier`s. Each ends a phase once all its arrivals have come, and the bytes that they announced."""

    def __init__(self, count: int, arrivals: int) -> None:
        """They are ready after the workgroup's next barrier."""
        self._words = array("local", uint64, count, "signals", alignment=8)
        with when(thread_id() < count):
            hidden(f"mbarrier.init.shared::cta.b64 [%0], {arrivals};", self._address(thread_id()))
            hidden("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;")

    def _address(self, number: Int) -> Value:
        return shared_address(self._words + number)

    def wait(self, number: Int, parity: Value) -> None:
        """Until the phase of this parity has ended. At first, that holds for parity 1."""
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1"
        hidden(f"{{ .reg .pred ended; again: {attempt}; @!ended bra again; }}", self._address(number), parity)

    def arrive_by_warps(self, number: Int) -> None:
        with when((thread_id() % 32).equals(0)):
            hidden("mbarrier.arrive.shared::cta.b64 _, [%0];", self._address(number))

    def announce(self, number: Int, byte_count: int) -> None:
        """One lane's arrival, with the size of the copies that it is about to start."""
        hidden(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {byte_count};", self._address(number))

    def copy(self, number: Int, tensor: TensorMap, home: Pointer, corner: Sequence[Int], target: Pointer) -> None:
        """Starts to copy the box at `corner`, by the map that lies at `home`."""
        places = ", ".join(f"%{3 + dim}" for dim in range(len(tensor.extents)))
        instruction = f"{TENSOR_COPIES}.{len(tensor.extents)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        template = f"{instruction} [%0], [%2, {{{places}}}], [%1];"
        hidden(template, shared_address(target), self._address(number), home, *map(as_value, corner))


def meet_warp() -> None:
    """Orders a warp's accesses to local memory."""
    hidden("bar.warp.sync 0xffffffff;")


def meet_first(count: int) -> None:
    """A barrier for this many of the workgroup's work-items."""
    hidden(f"bar.sync 1, {count};")


def set_registers(count: int, *, more: bool) -> None:
    """For each lane of a warpgroup. One that asks for `more` waits until another has given them up."""
    hidden(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};")
