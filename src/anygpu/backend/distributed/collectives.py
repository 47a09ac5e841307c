"""The collectives. Each takes the arguments of its operator in the namespace c10d, and returns a future.

What is only moved travels as bytes, so any dtype can.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.futures import Future, collect_all

from anygpu.backend.device import devices
from anygpu.backend.distributed.links import Intent, Tensors, link_of
from anygpu.backend.private import c10d


def as_bytes(tensors: Tensors) -> list[Tensor]:
    return [tensor.view(torch.uint8) for tensor in tensors]


def _sizes(tensors: Tensors) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _intent(
    group: ProcessGroup, name: str, tensors: Tensors, offered: int | Sequence[int], expected: int | Sequence[int]
) -> Intent:
    """A single count holds for every rank."""
    if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
        raise TypeError(f"{name} needs tensors of one dtype, but got {' and '.join(sorted(map(str, dtypes)))}")
    counts = [[each] * group.size() if isinstance(each, int) else list(each) for each in (offered, expected)]
    for each in counts:
        if len(each) != group.size():
            raise ValueError(f"{name} needs one part for each of the {group.size()} ranks, but got {len(each)}")
    return Intent(f"{name} of {tensors[0].dtype}", *counts)


def _part(name: str, count: int, group: ProcessGroup) -> int:
    if count % group.size():
        raise ValueError(f"mismatched shapes in {name}: {count} cannot be divided among {group.size()} ranks")
    return count // group.size()


def checked_rank(rank: int, group: ProcessGroup) -> int:
    if not 0 <= rank < group.size():
        raise ValueError(f"there is no rank {rank} in a group of {group.size()}")
    return rank


def _only(rank: int, count: int, group: ProcessGroup) -> list[int]:
    return [count * (each == rank) for each in range(group.size())]


def _operation(reduce_op: Any, like: Tensor) -> Any:
    """Gloo has no other way to scale than AVG, and would add booleans up to bytes that are neither true nor false."""
    operation = dist.ReduceOp.RedOpType(reduce_op.op())
    if operation == dist.ReduceOp.AVG and not (like.is_floating_point() or like.is_complex()):
        raise TypeError(f"AVG needs floating-point tensors, not {like.dtype}; use SUM, and divide")
    if operation == dist.ReduceOp.SUM and like.dtype == torch.bool:
        return dist.ReduceOp.MAX
    if operation == dist.ReduceOp.PREMUL_SUM:
        raise NotImplementedError(
            "anygpu has no PREMUL_SUM; multiply first, and use SUM. For FSDP, call "
            "set_force_sum_reduction_for_comms(True)"
        )
    return operation


def _all(futures: list[Future[Any]]) -> Future[Any]:
    if len(futures) == 1:
        return futures[0]
    return collect_all(futures).then(lambda done: [tensor for each in done.value() for tensor in each.value()])


def _all_reduce(tensors: Tensors, group: ProcessGroup, reduce_op: Any, *_: Any) -> Future[Any]:
    link = link_of(group)

    def start(tensor: Tensor) -> Future[Any]:
        operation = _operation(reduce_op, tensor)
        intent = _intent(group, f"all_reduce({operation.name})", [tensor], tensor.numel(), tensor.numel())
        return link.run(intent, [tensor], [tensor], lambda hosts, _: link.gloo.allreduce(hosts, operation).wait())

    return _all([start(tensor) for tensor in tensors])


def _reduce(tensors: Tensors, group: ProcessGroup, reduce_op: Any, root: int, *_: Any) -> Future[Any]:
    link, operation, (tensor,) = link_of(group), _operation(reduce_op, tensors[0]), tensors
    intent = _intent(
        group, f"reduce({operation.name}) to rank {checked_rank(root, group)}", tensors, tensor.numel(), tensor.numel()
    )
    writes = tensors if link.rank == root else []
    return link.run(intent, tensors, writes, lambda hosts, _: link.gloo.reduce(hosts[0], root, operation).wait())


def _broadcast(tensors: Tensors, group: ProcessGroup, root: int, *_: Any) -> Future[Any]:
    link, (tensor,) = link_of(group), tensors
    intent = _intent(group, f"broadcast from rank {checked_rank(root, group)}", tensors, tensor.numel(), tensor.numel())
    reads, writes = (tensors, []) if link.rank == root else ([], tensors)
    return link.run(intent, reads, writes, lambda ins, outs: link.gloo.broadcast(*as_bytes(ins or outs), root).wait())


def _all_gather(outputs: list[Tensors], inputs: Tensors, group: ProcessGroup, *_: Any) -> Future[Any]:
    link, (parts,), (own,) = link_of(group), outputs, inputs

    def exchange(ins: Tensors, outs: Tensors) -> None:
        """Gloo's own needs parts of one size."""
        outs[link.rank].copy_(ins[0])
        for work in [link.gloo.broadcast(part, root) for root, part in enumerate(as_bytes(outs))]:
            work.wait()

    return link.run(_intent(group, "all_gather", [own, *parts], own.numel(), _sizes(parts)), inputs, parts, exchange)


def _all_gather_coalesced(outputs: list[Tensors], inputs: Tensors, group: ProcessGroup, *_: Any) -> Future[Any]:
    by_input = zip(zip(*outputs, strict=True), inputs, strict=True)
    return _all([_all_gather([parts], [own], group) for parts, own in by_input])


def _all_gather_single(output: Tensor, own: Tensor, group: ProcessGroup, *_: Any) -> Future[Any]:
    link, name = link_of(group), "all_gather into one tensor"

    def exchange(ins: Tensors, outs: Tensors) -> None:
        link.gloo.allgather([as_bytes(outs[0].view(link.size, len(ins[0])).unbind())], as_bytes(ins)).wait()

    intent = _intent(group, name, [own, output], own.numel(), _part(name, output.numel(), group))
    return link.run(intent, [own], [output], exchange)


def _reduce_scatter(
    outputs: Tensors, inputs: list[Tensors], group: ProcessGroup, reduce_op: Any, *_: Any
) -> Future[Any]:
    link, operation, (own,), (parts,) = link_of(group), _operation(reduce_op, outputs[0]), outputs, inputs

    def exchange(ins: Tensors, outs: Tensors) -> None:
        # One tensor may be given for several ranks, and a reduction overwrites its input.
        for root, part in enumerate(ins):
            link.gloo.reduce(outs[0].copy_(part) if root == link.rank else part.clone(), root, operation).wait()

    intent = _intent(group, f"reduce_scatter({operation.name})", [own, *parts], _sizes(parts), own.numel())
    return link.run(intent, parts, [own.detach()], exchange)


def _reduce_scatter_single(own: Tensor, whole: Tensor, group: ProcessGroup, reduce_op: Any, *_: Any) -> Future[Any]:
    link, operation = link_of(group), _operation(reduce_op, own)
    name = f"reduce_scatter({operation.name}) from one tensor"

    def exchange(ins: Tensors, outs: Tensors) -> None:
        link.gloo.allreduce(ins, operation).wait()
        outs[0].copy_(ins[0].view(link.size, len(outs[0]))[link.rank])

    intent = _intent(group, name, [own, whole], _part(name, whole.numel(), group), own.numel())
    return link.run(intent, [whole], [own], exchange)


def _gather(outputs: list[Tensors], inputs: Tensors, group: ProcessGroup, root: int, *_: Any) -> Future[Any]:
    (own,), parts = inputs, outputs[0] if group.rank() == root else []
    offered = _only(root, own.numel(), group)
    intent = _intent(group, f"gather to rank {checked_rank(root, group)}", [own, *parts], offered, _sizes(parts) or 0)
    return _exchange_parts(group, intent, inputs, parts)


def _scatter(outputs: Tensors, inputs: list[Tensors], group: ProcessGroup, root: int, *_: Any) -> Future[Any]:
    (own,), parts = outputs, inputs[0] if group.rank() == root else []
    expected = _only(root, own.numel(), group)
    intent = _intent(
        group, f"scatter from rank {checked_rank(root, group)}", [own, *parts], _sizes(parts) or 0, expected
    )
    return _exchange_parts(group, intent, parts, outputs)


def _all_to_all(outputs: Tensors, inputs: Tensors, group: ProcessGroup, *_: Any) -> Future[Any]:
    intent = _intent(group, "all_to_all", [*inputs, *outputs], _sizes(inputs), _sizes(outputs))
    return _exchange_parts(group, intent, inputs, outputs)


def _all_to_all_single(
    output: Tensor, own: Tensor, group: ProcessGroup, output_rows: list[int], own_rows: list[int], *_: Any
) -> Future[Any]:
    def counts(tensor: Tensor, rows: list[int]) -> list[int]:
        rows = rows or [_part("all_to_all_single", len(tensor), group)] * group.size()
        if sum(rows) != len(tensor) or min(rows) < 0:
            raise ValueError(f"mismatched shapes in all_to_all_single: {rows} does not split {len(tensor)} rows")
        return [each * math.prod(tensor.shape[1:]) for each in rows]

    intent = _intent(group, "all_to_all_single", [own, output], counts(own, own_rows), counts(output, output_rows))
    return _exchange_parts(group, intent, [own], [output])


def _exchange_parts(group: ProcessGroup, intent: Intent, inputs: Tensors, outputs: Tensors) -> Future[Any]:
    """The inputs, end to end, are cut up as the intent offers them, and the outputs filled as it expects."""
    link, like = link_of(group), (*inputs, *outputs)[0]
    offered, expected = ([count * like.itemsize for count in each] for each in (intent.offered, intent.expected))

    def exchange(ins: Tensors, outs: Tensors) -> None:
        ins, outs, nothing = as_bytes(ins), as_bytes(outs), torch.empty(0, dtype=torch.uint8, device="cpu")
        sent = ins[0] if len(ins) == 1 else torch.cat([nothing, *ins])
        received = outs[0] if len(outs) == 1 else nothing.new_empty(sum(expected))
        link.gloo.alltoall_base(received, sent, expected, offered).wait()
        if len(outs) > 1:
            torch.split_with_sizes_copy(received, _sizes(outs), out=outs)

    # Another object for each output keeps it from sharing a stage with an input.
    return link.run(intent, inputs, [each.detach() for each in outputs], exchange)


def _coalesced(single: Callable[..., Future[Any]]) -> Callable[..., Future[Any]]:
    return lambda outputs, inputs, *rest: _all([single(*pair, *rest) for pair in zip(outputs, inputs, strict=True)])


def _barrier(
    tensor: Tensor, group: ProcessGroup, device_ids: Any, async_op: bool = True, timeout: int = -1
) -> Future[Any]:
    """Meets the barriers that name no device, which PyTorch sends over the host's connections."""
    link_of(group).drain()
    devices.flushed(tensor.device).synchronize()
    options = dist.BarrierOptions()
    options.timeout = datetime.timedelta(milliseconds=timeout)
    return c10d.host_backend(group).barrier(options).get_future()


KERNELS: dict[str, Callable[..., Future[Any]]] = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce,
    "reduce_": _reduce,
    "broadcast_": _broadcast,
    "allgather_": _all_gather,
    "allgather_coalesced_": _all_gather_coalesced,
    "_allgather_base_": _all_gather_single,
    "allgather_into_tensor_coalesced_": _coalesced(_all_gather_single),
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": _reduce_scatter_single,
    "reduce_scatter_tensor_coalesced_": _coalesced(_reduce_scatter_single),
    "gather_": _gather,
    "scatter_": _scatter,
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all_single,
    "barrier": _barrier,
}
