"""Checks that PyTorch has the private names that this package calls, so that a release without one says which."""

from __future__ import annotations

import functools
import pkgutil

import torch

#: From a module, or an object as `module:name`, to the names inside it.
type Names = dict[str, str]

AT_IMPORT: Names = {
    "torch": "_validate_sparse_compressed_tensor_args Tensor._version UntypedStorage._cdata",
    "torch._C": """DisableTorchFunction DispatchKeySet _AutoDispatchBelowAutograd _ExcludeDispatchKeyGuard
        _ForceDispatchKeyGuard _acc.DeviceGuard _are_functorch_transforms_active _autograd.DeviceType.PrivateUse1
        _construct_storage_from_data_pointer _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key _from_dlpack
        _get_fp32_precision_getter _get_privateuse1_backend_name _set_conj _set_neg _dispatch_keys
        _dispatch_tls_is_dispatch_key_included _dispatch_tls_local_include_set _will_engine_execute_node
        _autograd._top_saved_tensors_default_hooks _len_torch_dispatch_stack DispatchKeySet.raw_repr
        _is_tracing _get_tracing_state _set_tracing_state _profiler._RecordFunctionFast
        ModuleDict ScriptFunction ScriptModule._get_method ScriptModule._method_names
        _disabled_torch_function_impl _EnablePythonDispatcher""",
    "torch._C:DispatchKey": """ADInplaceOrView AutocastCPU AutocastPrivateUse1 Autograd AutogradFunctionality
        AutogradOther BackendSelect CPU CompositeExplicitAutograd CompositeExplicitAutogradNonFunctional
        CompositeImplicitAutograd AutogradPrivateUse1 PrivateUse1 PythonDispatcher SparseCPU SparseCsrCPU""",
    "torch._C:_dynamo.eval_frame": "_FrameAction.SKIP _FrameExecStrategy set_code_exec_strategy",
    "torch._decomp": "decomposition_table",
    "torch._ops": "OpOverload OpOverloadPacket",
    "torch.autograd.forward_ad": "_current_level",
    "torch:ops.aten": """_indices _values _sparse_compressed_tensor_unsafe _sparse_coo_tensor_with_dims_and_tensors
        add.Tensor._handle.redispatch_boxed add.Tensor._op_dk add.Tensor._schema""",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes",
    "torch.utils._pytree": "tree_leaves tree_map_only",
    "torch.utils.backend_registration": "_setup_privateuseone_for_python_backend",
}
#: These modules take a second to import, so they are checked at their first use.
FOR_COMPILING: Names = {
    "torch._dynamo.backends.common": "aot_autograd",
    "torch._functorch.config": "patch",
    "torch._functorch.partitioners": "min_cut_rematerialization_partition must_recompute",
    "torch._higher_order_ops.wrap": "tag_activation_checkpoint",
    "torch._guards": "TracingContext.get",
}
FOR_FLEX_ATTENTION: Names = {
    "torch._dynamo._trace_wrapped_higher_order_op": "TransformGetItemToIndex",
    "torch._subclasses.fake_tensor": "FakeTensorMode",
    "torch.nn.attention.flex_attention": """_ModificationType _WARNINGS_SHOWN _convert_mask_to_block_mask
        _create_sparse_block_from_block_mask _get_mod_type""",
}
#: Not every build of PyTorch has `torch.distributed`, or gloo.
FOR_GROUPS: Names = {"torch.distributed:ProcessGroup": "_get_backend _register_backend _set_default_backend"}
FOR_GLOO: Names = {"torch.distributed:ProcessGroupGloo._Options": "_devices _timeout"}


def lacking(path: str) -> ImportError:
    return ImportError(f"anygpu needs {path}, which PyTorch {torch.__version__} does not have")


def require(names: Names) -> None:
    """Raises ImportError for the first that is missing."""
    for owner, members in names.items():
        for member in members.split():
            try:
                functools.reduce(getattr, member.split("."), pkgutil.resolve_name(owner))
            except (AttributeError, ImportError) as error:
                raise lacking(f"{owner.replace(':', '.')}.{member}") from error
