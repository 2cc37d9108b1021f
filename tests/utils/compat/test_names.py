"""Each private name that aoquant uses is still in its library, and is used only through `utils/compat`."""

import ast
import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import aoquant
from aoquant.utils.compat import diffusers as diffusers_names
from aoquant.utils.compat import peft as peft_names
from aoquant.utils.compat import torch as torch_names
from aoquant.utils.compat import transformers as hf_names
from tests.tiny_models import tiny

PACKAGE = Path(aoquant.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")
PUBLIC = {"_asdict", "_replace", "_fields", "_make", "_field_defaults", "_exit"}  # of named tuples, and os._exit

# Each owner, as a function that makes it, with the paths of its attributes
OWNERS = {
    "torch": (
        lambda: torch,
        """_scaled_mm _int_mm _weight_int8pack_mm _convert_weight_to_int4pack _weight_int4pack_mm _assert_async
        _convert_weight_to_int4pack_for_cpu _weight_int4pack_mm_for_cpu ops.mkldnn._is_mkldnn_bf16_supported
        cpu._is_vnni_supported _dynamo.maybe_mark_dynamic _grouped_mm ops.aten._grouped_mm ops.aten._to_copy
        _C._current_graph_task_id _C._are_functorch_transforms_active _C._get_tracing_state _C._is_any_autocast_enabled
        _C._len_torch_dispatch_stack _subclasses.fake_tensor.is_fake utils._python_dispatch utils._pytree _ops
        Tensor._make_wrapper_subclass Tensor._version nn.modules.conv._ConvNd autograd.forward_ad._current_level
        nn.modules.module._global_forward_hooks nn.modules.module._global_forward_pre_hooks
        distributed.utils._sync_params_and_buffers""",
    ),
    "module": (
        nn.Module,
        "_parameters _buffers _modules _non_persistent_buffers_set _forward_hooks _forward_pre_hooks _apply",
    ),
    "compiled": (lambda: torch.compile(nn.Identity(), backend="eager"), "_orig_mod"),
    "model": (
        lambda: tiny("mixtral"),
        """_keys_to_ignore_on_save _get_dtype_plan _keys_to_ignore_on_load_missing _keys_to_ignore_on_load_unexpected
        _can_compile_fullgraph _keep_in_fp32_modules _keep_in_fp32_modules_strict _finalize_model_loading
        _prepare_position_ids_for_generation _hf_peft_config_loaded lm_head._is_hf_initialized
        config._attn_implementation config._attn_implementation_internal config._experts_implementation
        config._experts_implementation_internal config._dict_from_json_file _compiled_call_impl _sample _prefill
        _update_model_kwargs_for_generation _prepare_special_tokens _get_logits_processor _get_stopping_criteria
        _supports_default_dynamic_cache""",
    ),
    "experts": (lambda: tiny("mixtral").model.layers[0].mlp.experts, "_apply_gate"),
    "moe": (lambda: pytest.importorskip("transformers.integrations.moe"), "_default_apply_gate"),
    "quantizer": (lambda: transformers.quantizers.HfQuantizer, "_process_model_before_weight_loading"),
    "peft": (lambda: pytest.importorskip("peft.tuners.lora.layer").ParamWrapper, "_activate_lora"),
}
# Names that a library only reads, or sets at times, each with the file that does so
MENTIONS = {
    "_cuda_getCurrentRawStream": ("torch", "_C/__init__.pyi"),
    "_cuda_getDevice": ("torch", "_C/__init__.pyi"),
    "_stable_hash_for_caching": ("torch", "_functorch/_aot_autograd/autograd_cache.py"),
    "_weight_conversions": ("transformers", "core_model_loading.py"),
    "_commit_hash": ("transformers", "configuration_utils.py"),
    "_apply_post_expert_norm": ("transformers", "integrations/moe.py"),
    "_torchdynamo_orig_callable": ("torch", "_dynamo/eval_frame.py"),
    "_pad_token_tensor": ("transformers", "generation/utils.py"),
    "_is_user_defined": ("transformers", "generation/utils.py"),
    "_class_name": ("diffusers", "configuration_utils.py"),
    "_diffusers_version": ("diffusers", "configuration_utils.py"),
    "_name_or_path": ("diffusers", "pipelines/pipeline_utils.py"),
    "_hf_hook": ("accelerate", "hooks.py"),
    "_old_forward": ("accelerate", "hooks.py"),
}


@pytest.mark.parametrize("owner", OWNERS)
def test_the_attributes_exist(owner):
    make, paths = OWNERS[owner]
    attrgetter(*paths.split())(make())


@pytest.mark.parametrize("name", MENTIONS)
def test_the_library_still_uses_the_name(name):
    library, file = MENTIONS[name]
    source = (Path(pytest.importorskip(library).__file__).parent / file).read_text(encoding="utf-8")
    if name == "_apply_post_expert_norm" and "post_expert" not in source:
        pytest.skip("this transformers has no norm after experts")
    if name == "_stable_hash_for_caching" and torch.__version__ < "2.13" and name not in source:
        pytest.skip("this torch does not ask a subclass for its hash")
    assert re.search(rf"\b{name}\b", source)


def private_names(source, known=frozenset()):
    """Those that code imports, uses as attributes, or looks up by a string, with any string that is `known`."""
    for node in ast.walk(ast.parse(source)):
        paths = []
        if isinstance(node, ast.Attribute):
            paths = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", "attrgetter", "patch", "_wraps")):
            paths = [arg.value for arg in node.args if isinstance(arg, ast.Constant) and isinstance(arg.value, str)]
        elif isinstance(node, ast.Constant) and node.value in known:
            paths = [node.value]
        yield from (part for path in paths for part in path.split(".") if PRIVATE.fullmatch(part))


def defined_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) in ("self", "cls") else []


def compat_names():
    source = "\n".join(map(inspect.getsource, (torch_names, hf_names, peft_names, diffusers_names)))
    return set(re.findall(r"(?<!\w)_[A-Za-z]\w*", source)) - set(defined_names(source))


def test_every_name_in_compat_is_tested_here():
    tested = {part for _, paths in OWNERS.values() for path in paths.split() for part in path.split(".")}
    assert compat_names() - tested - MENTIONS.keys() == set()


def test_no_private_name_of_another_library_is_used_elsewhere():
    files = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "compat"]
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in files}
    ours, known = {name for source in sources.values() for name in defined_names(source)} | PUBLIC, compat_names()
    ours -= known - {"_apply"}  # which a quantized layer overrides
    found = {(file, name) for file, source in sources.items() for name in private_names(source, known)}
    assert sorted((file, name) for file, name in found if name not in ours) == []


@pytest.mark.parametrize(
    "line", ["torch._new(x)", "m._new = 1", "from torch._new import f", "from torch import _new", "hasattr(m, '_new')"]
)
def test_each_way_of_using_one_is_found(line):
    assert set(private_names(line)) - set(defined_names(line)) == {"_new"}
