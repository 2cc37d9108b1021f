import pytest
import torch
from torch import nn

from aoquant.models.structure import HEAD, ROUTER, TABLE, sites
from tests.tiny_models import MOE_FAMILIES, tiny


def meta(family, **config):
    with torch.device("meta"):
        return tiny(family, **config)


def skip_reasons(model):
    found = (site for site in sites(model) if site.skip_reason not in (None, TABLE))
    return {site.name.removesuffix(".weight"): site.skip_reason for site in found}


def holding(**children):
    return nn.ModuleDict(children)


@pytest.mark.parametrize("family", [*MOE_FAMILIES, "granitemoe", "jetmoe", "dbrx"])
def test_routers_are_found_and_experts_are_not_taken_for_them(family):
    # Only a router has as few outputs as there are experts, and only a shared expert's gate has one.
    found = [site for site in sites(meta(family)) if site.skip_reason not in (HEAD, TABLE)]
    routers = {site.name for site in found if site.tensor.ndim == 2 and len(site.tensor) in (1, 4)}
    assert routers
    assert {site.name for site in found if site.skip_reason} == routers


def test_a_gate_is_a_router_only_beside_experts():
    def experts():
        return nn.ModuleList(holding(gate=nn.Linear(8, 16), up=nn.Linear(8, 16)) for _ in range(4))

    model = holding(
        named=holding(gate=nn.Linear(8, 4), experts=experts()),
        unnamed=holding(gate=nn.Linear(8, 4), ffns=experts()),
        dense=holding(gate=nn.Linear(8, 16), up=nn.Linear(8, 16)),
    )
    assert skip_reasons(model) == {"named.gate": ROUTER, "unnamed.gate": ROUTER}


def test_the_head_of_a_hand_written_language_model():
    blocks = nn.ModuleList([nn.Linear(16, 50)])
    assert skip_reasons(holding(table=nn.Embedding(50, 16), blocks=blocks, output=nn.Linear(16, 50))) == {
        "output": HEAD
    }
    assert skip_reasons(holding(table=nn.Embedding(50, 16), blocks=blocks, output=nn.Linear(16, 16))) == {}


def test_task_heads_and_heads_inside_a_wrapper():
    import transformers

    with torch.device("meta"):
        config = meta("bert").config
        assert skip_reasons(transformers.BertForSequenceClassification(config)) == {"classifier": HEAD}
        wrapped = holding(inner=transformers.BertForMaskedLM(config))
    assert skip_reasons(wrapped) == {"inner.cls.predictions.decoder": HEAD}


def test_a_tower_stays_float_unless_it_is_the_model():
    model = meta("llava")
    for site in sites(model):
        assert ("tower" in (site.skip_reason or "")) == ("vision_tower" in site.name or "projector" in site.name)
    assert skip_reasons(holding(vision_model=model.model.vision_tower)) == {}


def test_adapters_stay_float():
    layer = holding(base_layer=nn.Linear(8, 8), lora_A=holding(default=nn.Linear(8, 2)))
    assert skip_reasons(layer) == {"lora_A.default": "a LoRA adapter"}


@pytest.mark.parametrize(("family", "transposed"), [("mixtral", False), ("gpt_oss", True), ("llama4_text", True)])
def test_which_experts_are_transposed(family, transposed):
    experts = [site for site in sites(meta(family)) if site.name.endswith("experts.gate_up_proj")]
    assert {(site.transposed, site.tensor.shape[1 if transposed else 2]) for site in experts} == {(transposed, 128)}


def test_a_convolution_that_is_called_conv1d_is_not_gpt2s():
    class Conv1D(nn.Conv1d):
        pass

    assert [site.unsupported_reason for site in sites(Conv1D(4, 4, 3))] == ["a convolution"]
