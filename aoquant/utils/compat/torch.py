"""torch's private names. Our subclasses also override `Module._apply` and define `_stable_hash_for_caching`."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only


def _late(path: str) -> Callable[..., Any]:
    """A function of torch that is looked up on each call, so that only its caller fails in a build without it."""
    find = attrgetter(path)
    return lambda *args, **kwargs: find(torch)(*args, **kwargs)


scaled_mm, int_mm, weight_int8pack_mm = _late("_scaled_mm"), _late("_int_mm"), _late("_weight_int8pack_mm")
convert_weight_to_int4pack, weight_int4pack_mm = _late("_convert_weight_to_int4pack"), _late("_weight_int4pack_mm")
convert_weight_to_int4pack_for_cpu = _late("_convert_weight_to_int4pack_for_cpu")
weight_int4pack_mm_for_cpu = _late("_weight_int4pack_mm_for_cpu")
has_mkldnn_bf16, has_vnni = _late("ops.mkldnn._is_mkldnn_bf16_supported"), _late("cpu._is_vnni_supported")
maybe_mark_dynamic = _late("_dynamo.maybe_mark_dynamic")
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # a build without CUDA has neither
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
assert_async, current_graph_task_id = torch._assert_async, torch._C._current_graph_task_id
grouped_mm, aten_grouped_mm, aten_to_copy = torch._grouped_mm, torch.ops.aten._grouped_mm, torch.ops.aten._to_copy
make_wrapper_subclass, version_of = torch.Tensor._make_wrapper_subclass, attrgetter("_version")
DisableTorchFunctionSubclass, DispatchKey = torch._C.DisableTorchFunctionSubclass, torch._C.DispatchKey
OpOverload, ConvNd = torch._ops.OpOverload, torch.nn.modules.conv._ConvNd
own_buffers, own_modules = attrgetter("_buffers"), attrgetter("_modules")
non_persistent_buffers, hook_tables = (
    attrgetter("_non_persistent_buffers_set"),
    attrgetter("_forward_pre_hooks", "_forward_hooks"),
)
GLOBAL_HOOK_TABLES = torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks
MODULES, ORIGINAL_MODULE = "_modules", "_orig_mod"  # the second is in torch.compile's wrapper
APPLY = "_apply"  # what `Module.to` and its kin call
DDP_BROADCAST = "_sync_params_and_buffers"  # in torch.distributed.utils


def own_parameters(module: Any) -> dict[str, Any]:
    """A module's table of parameters. torch.compile traces this, and it is quicker than `Module.__getattr__`."""
    return module._parameters


def is_compiled(module: Any) -> bool:
    """Whether `module.compile()` was called, or its forward was replaced by a compiled one."""
    return bool(module._compiled_call_impl) or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


def is_watched() -> bool:
    """Whether autocast, a dispatch mode, a tracer, a functorch transform or forward AD has to see each operation."""
    return bool(
        _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or _get_tracing_state()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )
