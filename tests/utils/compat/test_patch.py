"""A patch that cannot be applied warns, and the library's own things are recognised."""

import importlib
import runpy
import sys

import pytest
import transformers
from torch import nn
from torch.distributed import utils

from aoquant import integrations
from aoquant.hub import thread_safety
from aoquant.integrations.transformers.save_pretrained import wrap_save_pretrained
from aoquant.nn.ddp import extend_ddp
from aoquant.utils import compat
from aoquant.utils.compat.transformers import follows_convention, has_default_gate, is_silu
from tests.tiny_models import tiny


def test_a_patched_method_keeps_its_kind():
    class Owner:
        plain, static, of_class = lambda self: 1, staticmethod(lambda: 2), classmethod(lambda cls: 3)

    for name in ("plain", "static", "of_class"):
        compat.patch(Owner, name, lambda original: lambda *args: -original(*args), "nothing works")
    assert (Owner().plain(), Owner().static(), Owner.of_class()) == (-1, -2, -3)


@pytest.mark.parametrize(
    ("owner", "name", "install", "consequence"),
    [
        (utils, "_sync_params_and_buffers", extend_ddp, "init_sync=False"),
        (transformers.PreTrainedModel, "save_pretrained", wrap_save_pretrained, "only aoquant.save"),
    ],
)
def test_a_function_that_is_gone(monkeypatch, owner, name, install, consequence):
    monkeypatch.setattr(owner, name, None)
    with pytest.warns(UserWarning, match=f"cannot patch .*{name}.*{consequence}"):
        install.__wrapped__()
    assert getattr(owner, name) is None


def test_a_loader_that_has_changed(monkeypatch):
    monkeypatch.delattr(transformers.modeling_utils, "local_torch_dtype")
    monkeypatch.delattr(transformers.PreTrainedModel, "init_weights")
    monkeypatch.delattr(transformers.PreTrainedModel, "_finalize_model_loading")
    monkeypatch.delattr(transformers.PreTrainedConfig, "_dict_from_json_file")
    with pytest.warns(UserWarning, match="cannot patch") as caught:
        runpy.run_path(thread_safety.__file__)
    assert ["several threads" in str(each.message) for each in caught] == [True, True, True, False]


def test_a_peft_that_has_changed(monkeypatch):
    pytest.importorskip("peft")
    ours = importlib.import_module("aoquant.integrations.peft")
    with pytest.warns(UserWarning, match="cannot patch Linear.gone.*adapters may not work"):
        ours._wraps(ours.layer.Linear, "gone")(print)
    monkeypatch.delitem(sys.modules, ours.__name__)
    monkeypatch.delattr("peft.tuners.tuners_utils.check_adapters_to_merge")
    with pytest.warns(UserWarning, match="cannot patch this version of peft.*check_adapters_to_merge"):
        integrations._patch("peft")


def test_transformers_experts_are_recognised_and_a_namesake_is_not():
    experts = tiny("mixtral").model.layers[0].mlp.experts
    assert follows_convention(type(experts)) and has_default_gate(experts) and is_silu(experts.act_fn)
    assert is_silu(nn.SiLU()) and not is_silu(type("SiLU", (nn.GELU,), {})())

    def _default_apply_gate(self, rows):
        return rows

    experts.__class__ = type("Own", (type(experts),), {"_apply_gate": _default_apply_gate})
    assert not has_default_gate(experts)
