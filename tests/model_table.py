"""The table of docs/models.md, from a tiny model of each family. `python -m tests.model_table` writes it."""

import copy
import re
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch

import aoquant
from aoquant import formats
from aoquant.engine import paths
from aoquant.quantize.report import uncalibrated
from tests import tiny_models
from tests.engine import hybrid_models
from tests.engine.families import tiny
from tests.quantize.calibration import test_families as calibrated

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
HEADER = "| model type | on a GPU | on a CPU | calibration | export |\n|---|---|---|---|---|\n"
_ROWS = re.compile(f"(?<={re.escape(HEADER)})(?:\\|.*\n)*")
_STRING, _IDS = "int4wo-32", tiny_models.tokens(2, 32)
_METHODS = {
    "awq": (_STRING, "awq"),
    "gptq": (_STRING, "gptq"),
    "best": (_STRING, "best"),
    "budgets": ("auto-28bit", "rtn"),
}
_FORMATS = ("compressed-tensors", "awq", "gptq")
_GAPS = {"routing cannot be followed": "experts are only rounded"}
_GAPS["outside the blocks or is shared"] = "shared weights and those outside the blocks are only rounded"

_FUSED = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "gemma2", "gpt_oss")
_FUSED += ("glm4_moe", "glm4_moe_lite", "minimax_m2", "deepseek_v3", "phi3", "granite", "granitemoe")
_PUBLISHED = {"qwen3_5": "qwen3_5_vl", "qwen3_5_moe": "qwen3_5_moe_vl", "gemma3": "gemma3_vl"}
_PUBLISHED |= {"gemma4": "gemma4_edge_vl", "gemma4_unified": "gemma4_unified_vl", "mistral3": "ministral3_vl"}
_RECENT = {"deepseek_v4": "deepseek_v4", "glm_moe_dsa": "glm5", "gemma3n_text": "gemma3n"}
_OTHERS = ("gemma", "gpt2", "llama4_text", "llava", "falcon", "jetmoe", "dbrx")

# Each model type, with a function that builds it in float32
BUILDERS = {name: partial(hybrid_models.hybrid, name) for name in hybrid_models.HYBRIDS | hybrid_models.UNCAPTURED}
BUILDERS |= {name: partial(tiny.build, name) for name in (*_FUSED, "ministral3")}
BUILDERS |= {name: partial(tiny.build, own) for name, own in _PUBLISHED.items()}
BUILDERS |= {name: partial(calibrated.build, own) for name, own in _RECENT.items()}
BUILDERS |= {name: partial(tiny_models.tiny, name) for name in _OTHERS}


def path_cells(model):
    model = copy.deepcopy(model).to("meta", torch.bfloat16)
    return [f"`{paths.forecast(model, torch.device(kind))[0]}`" for kind in ("cuda", "cpu")]


def cells(name):
    torch.manual_seed(0)
    model = BUILDERS[name]()
    with warnings.catch_warnings(action="ignore"):
        gaps = {method: _calibration_gaps(model, *how) for method, how in _METHODS.items()}
        quantized = aoquant.apply_quant(copy.deepcopy(model).half(), _STRING)
        written = [format for format in _FORMATS if _exports(quantized, format)]
    methods = _listed([method for method in gaps if gaps[method] is not None], _METHODS)
    notes = sorted(set().union(*filter(None, gaps.values())))
    return [*path_cells(model), "; ".join([methods, *notes]), _listed(written, _FORMATS)]


def _calibration_gaps(model, string, method):
    """Notes on the weights that get plain rounding, or None if the method is refused."""
    try:
        done = aoquant.apply_quant(copy.deepcopy(model), string, method=method, calibration=_IDS)
    except ValueError:
        return None
    lines = (line for line in uncalibrated(done) if "saw none" not in line)  # of an expert, on so few tokens
    return {next((note for cause, note in _GAPS.items() if cause in line), line) for line in lines}


def _exports(model, format):
    """Whether it is written. What is written must also give the same logits when it is read back."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            aoquant.save(model, folder, format=format)
        except formats.FormatError:
            return False
        found, expected = (tiny_models.outputs(each.float()) for each in (aoquant.load(folder), copy.deepcopy(model)))
    assert (found - expected).norm() < 0.02 * expected.norm(), f"{model.config.model_type} as {format}"
    return True


def _listed(found, every):
    return "all" if len(found) == len(every) else ", ".join(found) or "none"


def stored():
    """The page's cells, by model type."""
    rows = (line.strip("| ").split(" | ") for line in _ROWS.search(PAGE.read_text(encoding="utf-8"))[0].splitlines())
    return {name.strip("`"): rest for name, *rest in rows}


def write(rows):
    order = sorted(rows, key=lambda name: (rows[name][0] != "`fused`", rows[name][0] == "`plain`", name))
    lines = "".join(f"| `{name}` | {' | '.join(rows[name])} |\n" for name in order)
    PAGE.write_text(_ROWS.sub(lambda _: lines, PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    write({name: cells(name) for name in BUILDERS})
