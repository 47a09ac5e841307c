"""An OpInfo's samples, made on the CPU and copied to a device."""

import copy

import torch
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map

from .results import CHECKS, DTYPES, Case


def cases_of(op):
    for name in DTYPES:
        dtype = getattr(torch, name)
        has = {
            "gradients": op.supports_autograd and dtype in op.supported_backward_dtypes("cpu"),
            # Error inputs choose their own dtypes.
            "errors": op.error_inputs_func and name == "float32",
            "out": op.supports_out,
            "in-place": op.inplace_variant,
        }
        if dtype in op.supported_dtypes("cpu"):
            yield from (Case(op.full_name, name, check) for check in CHECKS if has.get(check, True))


def samples_of(op, case):
    """Pairs of a sample and the error that it must raise, if any."""
    torch.manual_seed(0)
    if case.check == "errors":
        return [(error.sample_input, error) for error in op.error_inputs("cpu")]
    found = op.sample_inputs("cpu", getattr(torch, case.dtype), requires_grad=case.check == "gradients")
    found = (sample for sample in found if not (sample.broadcasts_input and case.check == "in-place"))
    return [(transformed(sample, _with_gaps) if case.check == "strided" else sample, None) for sample in found]


def _with_gaps(leaf):
    return noncontiguous_like(leaf) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided else leaf


def spread(count, cap):
    """At most `cap` positions below `count`, from all over: neighbouring samples tend to be alike."""
    return range(count) if cap is None or count <= cap else [(2 * i + 1) * count // (2 * cap) for i in range(cap)]


def tensors_of(sample):
    return [leaf for leaf in tree_leaves((sample.input, sample.args, sample.kwargs)) if isinstance(leaf, torch.Tensor)]


def transformed(sample, function):
    result = copy.copy(sample)
    result.input, result.args, result.kwargs = tree_map(function, (sample.input, sample.args, sample.kwargs))
    return result


def copied(sample, device, on_host=()):
    """Whole storages are copied, so that strides, offsets and overlaps stay as the sample has them."""
    storages, copies = {}, {}
    staying = {id(argument) for position, argument in enumerate(sample.args) if position in on_host}

    def copy_of(tensor):
        target = "cpu" if id(tensor) in staying else device
        if tensor.layout != torch.strided or not tensor.numel():
            return tensor.detach().to(target, copy=True)
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), target
        if key not in storages:
            storages[key] = torch.empty(0, dtype=torch.uint8).set_(storage).to(target, copy=True).untyped_storage()
        result = torch.empty(0, dtype=tensor.dtype, device=target)
        result.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
        return result.conj() if tensor.is_conj() else torch._neg_view(result) if tensor.is_neg() else result

    def move(leaf):
        if isinstance(leaf, str | torch.device) and str(leaf) == "cpu":
            return device
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in copies:
            copies[id(leaf)] = copy_of(leaf).requires_grad_(leaf.requires_grad)
        return copies[id(leaf)]

    return transformed(sample, move)


def widened(sample):
    """The same sample in double precision."""

    def widen(leaf):
        dtype = leaf.dtype if isinstance(leaf, torch.Tensor) else leaf
        if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype.is_complex):
            return leaf
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return wide if leaf is dtype else leaf.detach().to(wide, copy=True).requires_grad_(leaf.requires_grad)

    return transformed(sample, widen)
