"""How sparse products spread over a device."""

from __future__ import annotations

from anygpu.compiler.index import ceil_div
from anygpu.compiler.loop_settings import FULL_GROUP_SIZE, group_size
from anygpu.families.sparse import descent
from anygpu.families.sparse import kernel as sparse
from anygpu.families.sparse.kernel import Product, Samples
from anygpu.lang.arguments import Buffer, Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import int64
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.findings import FUSED_DESCENT

#: The entries that a GPU's workgroup holds in local memory.
_STAGED_ENTRIES = 2048
#: A workgroup keeps its place until its longest piece is done, so these are small.
_TEAMS_GROUP_SIZE = 64
_WIDEST_TEAM = 32
#: The widest load of a GPU's work-item.
GPU_VECTOR_BYTES = 16
#: Sums that a CPU keeps in registers.
_CPU_VECTORS = 8
#: Fewer entries than this are not worth waking another core.
_CPU_GRAIN = 1 << 13


def longest_piece(capabilities: Capabilities) -> int:
    return 128 if capabilities.parallel_groups else 4096


def share_cost(total: int, capabilities: Capabilities) -> int:
    """What one workgroup takes of a `total` that counts each entry and each piece once. Its last piece may run over."""
    if capabilities.parallel_groups:
        return _STAGED_ENTRIES - longest_piece(capabilities)
    return ceil_div(total, max(1, min(total // _CPU_GRAIN, 8 * capabilities.compute_units)))


def descends(size: int, capabilities: Capabilities) -> bool:
    """Whether conjugate gradients may take their own kernels, whose vectors share a buffer and count in 32 bits."""
    fits = size < 1 << 30 and descent.VECTORS * size * 8 <= capabilities.buffer_bytes
    return capabilities.parallel_groups and fits and FUSED_DESCENT not in capabilities.turned_off


def has_short_rows(height: int, count: int, longest: int) -> bool:
    """Whether a work-item may take a whole row. That wastes the cache on long ones, unless there are few entries."""
    return longest <= 64 and count <= max(12 * height, 1 << 20)


def descent_groups(size: int, capabilities: Capabilities) -> int:
    """Few, since each adds up the partial sums of all. A unit's registers hold three at once."""
    return min(ceil_div(size, FULL_GROUP_SIZE), 3 * max(capabilities.compute_units, 8))


def descent_numbers(size: int, capabilities: Capabilities) -> int:
    return descent.NUMBERS + descent.SUMS * descent_groups(size, capabilities)


def _lanes(width: int, element_bytes: int, capabilities: Capabilities) -> int:
    """A CPU's vectors need only fit into a row. A GPU's are aligned, and so must divide it."""
    if capabilities.parallel_groups:
        return min(width & -width, GPU_VECTOR_BYTES // element_bytes)
    return min(1 << width.bit_length() - 1, capabilities.vector_bytes // element_bytes)


def product_call(
    product: Product, piece_count: int, shares: Buffer, share_count: int, capabilities: Capabilities
) -> KernelCall:
    """`product.width` is a number. It stays one in the program if a single vector holds a row."""
    width, element_bytes = product.width, product.dense.dtype.size
    assert isinstance(width, int)
    lanes = _lanes(width, element_bytes, capabilities)
    vectors = ceil_div(width, lanes)
    general = product._replace(width=Parameter(width, int64, "width"))
    if not capabilities.parallel_groups:
        if product.values is not None and width == 1 + product.is_complex:
            return KernelCall(sparse.sparse_vector, (product, shares), share_count, 1)
        if vectors == 1:
            bunch = 4 if width * element_bytes <= 16 else 1
            return KernelCall(sparse.sparse_rows, (product, shares, lanes, 1, None, bunch), share_count, 1)
        held = ceil_div(vectors, ceil_div(vectors, _CPU_VECTORS))
        span = None if held == vectors else held * lanes
        return KernelCall(sparse.sparse_rows, (general, shares, lanes, held, span, 1), share_count, 1)
    has_room = sparse.staged_length(_STAGED_ENTRIES) * width * element_bytes <= capabilities.local_bytes
    # A pattern keeps its shares for every plan, and the registers of a smaller workgroup would not hold one.
    if vectors == 1 and has_room and group_size(capabilities) == FULL_GROUP_SIZE:
        return KernelCall(sparse.sparse_staged, (product, shares, _STAGED_ENTRIES), share_count, FULL_GROUP_SIZE)
    team_bits = (min(vectors, _WIDEST_TEAM) - 1).bit_length()
    groups = ceil_div(piece_count, _TEAMS_GROUP_SIZE >> team_bits)
    arguments = general, Parameter(piece_count), Parameter(groups), Parameter(team_bits), lanes
    return KernelCall(sparse.sparse_teams, arguments, groups * ceil_div(vectors, 1 << team_bits), _TEAMS_GROUP_SIZE)


def samples_call(
    rows: Buffer,
    columns: Buffer,
    count: int,
    factors: tuple[Buffer, Buffer],
    depth: int,
    result: Buffer,
    capabilities: Capabilities,
) -> KernelCall:
    samples = Samples(rows, columns, Parameter(count), *factors, Parameter(depth, int64, "depth"), result)
    lanes = _lanes(depth, result.dtype.size, capabilities)
    vectors = ceil_div(depth, lanes)
    if capabilities.parallel_groups:
        team, size = 8 if vectors > 4 else 2, group_size(capabilities)
        return KernelCall(sparse.sampled_teams, (samples, team, lanes), ceil_div(count, size), size)
    share = min(count, ceil_div(share_cost(count * vectors, capabilities), vectors))
    arguments = samples, Parameter(share), lanes, vectors if vectors <= _CPU_VECTORS else None
    return KernelCall(sparse.sampled_entries, arguments, ceil_div(count, share), 1)
