"""The pooler config: how hidden states become one vector, read from a model's sentence-transformers files."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from aoquant.formats import read_json
from aoquant.hub import repo

# Pooling modes under their old config keys, in the order in which several are concatenated.
_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}
# Unsupported settings, each with the value at which it changes nothing. Unset is always fine.
_TRANSFORMER_DEFAULTS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    **dict.fromkeys(["model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args"]),
    **dict.fromkeys(["processor_kwargs", "processing_kwargs", "query_length", "document_length", "query_expansion"]),
}
_DENSE_DEFAULTS = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}


@dataclass
class PoolerConfig:
    """The prompts, pooling and post-processing around the transformer. `pooling` is empty if no file gives it."""

    pooling: list[str] = field(default_factory=list)
    pool_prompt: bool = True
    steps: list[Callable[[Tensor], Tensor]] = field(default_factory=list)  # after pooling, in float32 on the CPU
    normalize: bool = False
    dimensions: int | None = None
    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None


def read_pooler_config(folder: Path) -> PoolerConfig:
    """The config in a model's folder. An unsupported setting that would change the vectors is refused."""
    if not (modules := repo.modules(folder)):
        return PoolerConfig()
    if not all({"type", "path"} <= module.keys() for module in modules):
        raise ValueError(f"{folder / 'modules.json'} is not a list of modules, each with a type and a path.")
    # The library has moved its classes between releases, and kept their names.
    types = [module["type"] for module in modules]
    kinds = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind in types]
    folders = [folder / module["path"] for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise _unsupported(f"the modules {', '.join(kinds)}")
    if folders[0] != folder:
        raise _unsupported(f"a transformer in the subfolder {modules[0]['path']}")

    transformer = _json(folder / "sentence_bert_config.json", optional=True)
    _check_defaults(transformer, _TRANSFORMER_DEFAULTS)
    if "message" in transformer.get("modality_config", {}):
        raise _unsupported("its chat template around each text")
    general = _json(folder / "config_sentence_transformers.json", optional=True)
    pooling = _json(folders[1] / "config.json")
    modes = pooling.get("pooling_mode") or [mode for key, mode in _OLD_POOLING_KEYS.items() if pooling.get(key)]
    after = [(kind, path) for kind, path in zip(kinds[2:], folders[2:], strict=True) if kind != "Dropout"]
    normalize = bool(after) and after[-1][0] == "Normalize"
    return PoolerConfig(
        pooling=[modes] if isinstance(modes, str) else modes or ["mean"],
        pool_prompt=pooling.get("include_prompt", True),
        steps=[_load_module(kind, path) for kind, path in (after[:-1] if normalize else after)],
        normalize=normalize,
        dimensions=general.get("truncate_dim"),
        max_length=transformer.get("max_seq_length"),
        lower_case=transformer.get("do_lower_case", False),
        prompts=general.get("prompts") or {},
        default_prompt_name=general.get("default_prompt_name"),
    )


def _load_module(kind: str, folder: Path) -> Callable[[Tensor], Tensor]:
    if kind == "Normalize":
        return nn.functional.normalize
    if kind not in ("Dense", "LayerNorm"):
        raise _unsupported(f"the module {kind}")
    config, weights = _json(folder / "config.json"), folder / "model.safetensors"
    if not weights.is_file():
        raise _unsupported(f"the weights of {folder.name} from some other file than {weights.name}")
    step = nn.Sequential()
    with torch.device("meta"):
        if kind == "LayerNorm":
            step.add_module("norm", nn.LayerNorm(config["dimension"]))
        else:
            _check_defaults(config, _DENSE_DEFAULTS)
            package, _, activation = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
            if not package.startswith("torch.") or activation not in _ACTIVATIONS:
                raise _unsupported(f"the activation {package}.{activation}")
            linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
            step.add_module("linear", linear)
            step.add_module("activation", _ACTIVATIONS[activation]())
    try:
        step.load_state_dict(safetensors.torch.load_file(weights), assign=True)
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise ValueError(f"{weights} is damaged or does not fit its config.json: {error}") from None
    return step.float()


def _json(path: Path, *, optional: bool = False) -> Any:
    if not path.is_file():
        if optional:
            return {}
        raise FileNotFoundError(f"{path} is missing, though modules.json calls for it. Copy it from the source model.")
    return read_json(path)


def _check_defaults(config: dict[str, Any], defaults: dict[str, Any]) -> None:
    for key, value in defaults.items():
        if config.get(key) and config[key] != value:
            raise _unsupported(f"the setting {key}={config[key]!r:.80}")


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"the model needs {what}, which aoquant.embed does not run. "
        "Load it as a SentenceTransformer, and call apply_quant on that."
    )
