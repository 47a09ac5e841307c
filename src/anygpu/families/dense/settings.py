"""The sizes of blocks and teams in dense linear algebra."""

from __future__ import annotations

from typing import NamedTuple

from anygpu.families.dense.kernels.cholesky import Tiling
from anygpu.families.dense.kernels.team import REDUCED_BYTES, Holding, Team
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType
from anygpu.runtime.findings import HELD_FACTORISATIONS, STEPS_IN_TURN

#: A GPU's teams, and the most rows that each takes.
_TEAMS = ((64, 256), (256, 1024), (512, 4096))
#: The rows that a GPU's workgroup may hold in registers, each with the work-items that it would like for them.
_HOLDINGS = ((64, 64), (256, 64), (1024, 256), (2048, 512), (4096, 512), (8192, 512))
_NARROWEST_HELD, WIDEST_HELD = 4, 16
#: Below this many multiply-adds, waking another core costs more than it saves.
CPU_GRAIN = 1 << 15


class Sizes(NamedTuple):
    capabilities: Capabilities
    dtype: DType
    #: Real numbers in an element.
    parts: int

    @property
    def on_gpu(self) -> bool:
        return self.capabilities.parallel_groups

    @property
    def element_bytes(self) -> int:
        return self.dtype.size * self.parts

    @property
    def strip(self) -> int:
        """The columns that are factored by passes over all of them."""
        return 8 if self.on_gpu and self.element_bytes <= 8 else 4

    def together(self, batch: int) -> int:
        """The columns that a strip updates at once. A lone matrix needs many workgroups more than it needs reuse."""
        if not self.on_gpu:
            return 2 // self.parts
        return 4 if batch > 8 and self.element_bytes == 4 else 2 if self.element_bytes <= 8 else 1

    def panel(self, batch: int, rows: int) -> int:
        """The columns that strips update directly. Matrix products serve those beyond."""
        if not self.on_gpu:
            # More launches would cost a short matrix more than products save.
            return 256 if rows * self.element_bytes <= 1024 else 64 if rows * self.element_bytes <= 2048 else 32
        return 128 if batch <= 8 else 64

    @property
    def block(self) -> int:
        """The columns that update the rest of the matrix at once."""
        return 256 if self.on_gpu else 128

    def multiplies_apart(self, rows: int, columns: int, depth: int) -> bool:
        """Whether an update repays a product of its own, which can take the matrix units, and a pass to subtract it."""
        is_compensated = self.capabilities.compensates and self.element_bytes == 4
        return is_compensated and depth >= 512 and min(rows, columns) >= 2048

    @property
    def triangle(self) -> int:
        """The largest triangle that one kernel solves with, or factors."""
        return 64 if self.element_bytes == 4 or not self.on_gpu else 32

    @property
    def lone(self) -> Team:
        """A team of one work-item."""
        return Team(1, 1 if self.on_gpu else max(self.capabilities.vector_bytes // self.element_bytes, 1))

    def team(self, rows: int, staged_columns: int = 0) -> Team:
        if not self.on_gpu:
            return self.lone
        limits = self.capabilities
        possible = [each for each in _TEAMS if each[0] <= limits.group_size and self._spare_bytes(each[0]) > 0]
        size, most_rows = next((each for each in possible if rows <= each[1]), possible[-1])
        fits = rows <= most_rows and most_rows * staged_columns * self.element_bytes <= self._spare_bytes(size)
        return Team(size, 1, most_rows if staged_columns and fits else 0)

    def _spare_bytes(self, team_size: int) -> int:
        """Local memory beside what reductions take."""
        return self.capabilities.local_bytes - (team_size + 32) * REDUCED_BYTES

    @property
    def uses_registers(self) -> bool:
        """Whether Cholesky, LU and the tridiagonal reduction may take the schedules that hold their work there."""
        return self.on_gpu and HELD_FACTORISATIONS not in self.capabilities.turned_off

    def tiling(self, size: int) -> Tiling | None:
        """Cholesky's, unless the matrix would leave most of a tile empty."""
        if not self.uses_registers or size <= self.triangle // 2:
            return None
        is_narrow = self.element_bytes <= (4 if self.capabilities.few_registers else 8)
        return Tiling(16 if self.capabilities.group_size >= 256 else 8, 4 if is_narrow else 2)

    def tiled_columns(self, batch: int, size: int) -> int:
        """The columns that tiles update directly: all, while units that would otherwise idle can do most of that."""
        return size if batch * size * size <= (32 * self.capabilities.compute_units) ** 2 else self.block

    def holding(self, rows: int) -> Holding | None:
        """The workgroup that holds columns of this height, unless they are too tall, or too short to repay it."""
        fitting = [each for each in _HOLDINGS if rows <= each[0]]
        if not (self.uses_registers and fitting and rows > self.strip):
            return None
        (most_rows, wanted), limits = fitting[0], self.capabilities
        size = min(wanted, 1 << limits.group_size.bit_length() - 1)
        # Half of a work-item's registers, of which a large workgroup leaves each fewer.
        spare_bytes = 128 if limits.few_registers else 256 if size > 256 else 512
        columns = min(spare_bytes * size // (most_rows * self.element_bytes), WIDEST_HELD)
        return Holding(size, most_rows // size, columns) if columns >= _NARROWEST_HELD else None

    def held_panel(self, batch: int, holding: Holding) -> int:
        """The columns that held strips update directly: as many as units that would otherwise idle can take."""
        strips = max(3 * self.capabilities.compute_units // (4 * batch), 1)
        return max(holding.columns << strips.bit_length() - 1, self.panel(batch, holding.size * holding.rows))

    def held_reduction(self, size: int) -> Holding | None:
        """The reduction's vectors take half of the registers."""
        holding = self.holding(size)
        if not holding or holding.columns < 2 * _NARROWEST_HELD or self._spare_bytes(holding.size) <= 0:
            return None
        return holding._replace(columns=holding.columns // 2)

    @property
    def takes_turns(self) -> bool:
        """Whether a workgroup may wait for one that has started. `mma` marks NVIDIA's chips from Volta on."""
        has_ordering = any(name.startswith("mma.") for name in self.capabilities.instructions)
        return has_ordering and STEPS_IN_TURN not in self.capabilities.turned_off

    def steps_in_turn(self, groups: int) -> int:
        """A reduction's steps in one launch, if each has so many workgroups. Long steps hide their launches."""
        return 64 if self.takes_turns and groups <= 8 * self.capabilities.compute_units else 1

    def merging_team(self, slots: int, widest: int) -> Team:
        """Who finds one eigenvalue of a merge. Lone work-items would leave a GPU idle, unless there are very many."""
        is_shared = self.uses_registers and widest > 32 and slots <= 128 * self.capabilities.compute_units
        return Team(64, 1) if is_shared else self.lone

    @property
    def swept(self) -> int:
        """The columns that a reduction's sweep takes at once."""
        return 4 if self.parts == 1 else 2

    def sweeps(self, batch: int, size: int) -> int:
        """The teams that share a reduction's sweep over one matrix."""
        units = self.capabilities.compute_units
        if self.on_gpu:
            return min(-(-size // self.swept), -(-8 * units // batch))
        return max(min(units // batch, size * size * self.element_bytes >> 20), 1)

    def slices(self, batch: int, size: int) -> int:
        """The partial sums of each row in a bidiagonal reduction."""
        return min(-(-size // 32), 32) if self.on_gpu else self.sweeps(batch, size)

    def stacked_rows(self, rows: int, columns: int) -> int | None:
        """The height of the pieces into which QR cuts a tall, thin matrix, if it does."""
        height = max(2048 if self.on_gpu else 1024, 8 * columns)
        pieces = -(-rows // height)
        if rows <= 4096 or pieces < (2 if self.on_gpu else 4):
            return None
        return -(-rows // (pieces * 32)) * 32
