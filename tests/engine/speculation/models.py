"""Tiny models whose answers use few tokens, so that drafts are often right, and checkpoints with an MTP layer."""

import copy

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engine.families import tiny

FEW = [5, 6, 7]
ALWAYS = {"num_assistant_tokens_schedule": "constant"}
_PARTS = {
    "qwen": ("mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.layers.0"),
    "deepseek": [f"model.layers.2{end}" for end in (".eh_proj", ".enorm", ".hnorm", ".shared_head.norm", "")],
}


@torch.no_grad()
def terse(name, dtype=torch.float32, **options):
    model = tiny.build(name, dtype, **{"tie_word_embeddings": False} | options)
    model.config.tie_word_embeddings = False
    head = model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 0.1)
    head[FEW] *= 50
    head[FEW] -= head[FEW].mean(0)  # so that one of them is always ahead of the rest
    return model


@torch.no_grad()
def similar(model):
    """An assistant that often agrees."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in other.parameters():
        weight *= 1 + 0.15 * torch.randn(weight.shape, generator=generator).to(weight)
    return other


def prompts(lengths=(3, 37, 21)):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(4, 9, (length,), generator=generator).tolist() for length in lengths]


class Mtp:
    """An MTP layer from transformers' own modules, with no cache. It is added to a saved model."""

    def __init__(self, name, folder, dtype=torch.float32, **options):
        self.model, size = terse(name, dtype, **options), 128
        text = tiny.VISION_MODELS[name][1] if name in tiny.VISION_MODELS else name
        self.is_qwen = text.startswith("qwen")
        one = (
            {"layer_types": ["full_attention"], "mlp_only_layers": []} if self.is_qwen else {"first_k_dense_replace": 0}
        )
        self.lm = tiny.build(text, dtype, seed=1, num_hidden_layers=1, **one | options)
        generator = torch.Generator().manual_seed(2)
        self.fc = (torch.randn(size, 2 * size, generator=generator) * 0.05).to(dtype)
        self.norms = (torch.rand(2, size, generator=generator) + 0.5 - int(self.is_qwen)).to(dtype)

        self.model.save_pretrained(folder)
        self.lm.save_pretrained(folder / "layer")
        fc, embedding_norm, hidden_norm, norm, layer = _PARTS["qwen" if self.is_qwen else "deepseek"]
        own = {
            key.replace("language_model.", ""): each
            for key, each in load_file(folder / "layer/model.safetensors").items()
        }
        added = {key.replace("model.layers.0", layer): each for key, each in own.items() if ".layers." in key}
        added |= {f"{fc}.weight": self.fc, f"{norm}.weight": own["model.norm.weight"]}
        added |= {f"{embedding_norm}.weight": self.norms[0].clone(), f"{hidden_norm}.weight": self.norms[1].clone()}
        save_file(load_file(folder / "model.safetensors") | added, folder / "model.safetensors", {"format": "pt"})
        self.model = type(self.model).from_pretrained(folder, dtype=dtype)
        self.model.generation_config = transformers.GenerationConfig()

    @torch.no_grad()
    def drafts(self, tokens, count):
        model, ids = self.model, list(tokens[1:])
        hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
        for _ in range(count):
            halves = model.get_input_embeddings()(torch.tensor(ids)), hidden
            normed = [x * (x.square().mean(1, True) + self.lm.config.rms_norm_eps).rsqrt() for x in halves]
            inputs = torch.cat([x * (weight + self.is_qwen) for x, weight in zip(normed, self.norms, strict=True)], 1)
            last = self.lm.model(inputs_embeds=(inputs @ self.fc.T)[None], use_cache=False).last_hidden_state[0, -1:]
            hidden = torch.cat([hidden, last])
            ids.append(int(model.lm_head(last).argmax()))
        return ids[-count:]
