import base64
import sys

import pytest
import torch
from torch import nn

from aoquant import apply_quant, report
from tests.tiny_models import tiny
from tests.utils.pages import AWKWARD, Page


def rows_of(figure):
    figure.draw_without_rendering()
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    return dict(zip(labels, figure.axes[0].images[0].get_array().tolist(), strict=True))


def test_the_page_has_the_printed_table_and_a_picture():
    found = report(apply_quant(tiny("mixtral"), "int8wo"))
    page, (table, remarks) = Page(found._repr_html_()), str(found).split("\n\n")
    assert [" ".join(row).split() for row in page.rows] == [line.split() for line in table.splitlines()]
    assert all(line in page.text for line in remarks.splitlines())
    assert base64.b64decode(page.tags["img"]["src"].removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")


def test_the_plot_puts_each_error_at_its_layer():
    model = tiny("llama", num_hidden_layers=3)
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight[:, 0] = 0.3
    found = report(apply_quant(model, "int8wo", include="lm_head"))
    figure, errors = found.plot(), {weight.name: weight.error for weight in found.weights}
    rows = rows_of(figure)
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == ["0", "1", "2", "none"]
    assert rows["mlp.down_proj"] == [*(errors[f"model.layers.{at}.mlp.down_proj.weight"] for at in range(3)), None]
    assert rows["mlp.down_proj"][1] > 2 * rows["mlp.down_proj"][0]
    assert rows["lm_head"] == [None, None, None, errors["lm_head.weight"]]
    assert errors["model.embed_tokens.weight"] is None


def test_of_many_kinds_of_weight_the_worst_are_drawn():
    model = nn.ModuleDict({f"part{number}": nn.Linear(32, 4) for number in range(30)})
    figure = report(apply_quant(model, {"*": "int8wo", "part29": "int4wo-32"})).plot()
    assert "part29" in rows_of(figure) and figure.axes[0].get_title() == "the worst 16 of 30"


def test_names_stay_text():
    found = report(apply_quant(nn.ModuleDict({AWKWARD: nn.Linear(8, 8, bias=False)}), "int8wo"))
    page = Page(found._repr_html_())
    assert page.rows[1][0] == AWKWARD and "b" not in page.tags and "img" in page.tags
    assert "mathjax_ignore" in page.tags["div"]["class"]
    assert list(rows_of(found.plot())) == [AWKWARD]


def test_a_float_model_has_no_plot():
    found = report(nn.Linear(8, 8))
    assert "img" not in Page(found._repr_html_()).tags
    with pytest.raises(ValueError, match="no weight is quantized"):
        found.plot()


def test_without_matplotlib_the_page_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "aoquant.utils.chart", raising=False)
    found = report(apply_quant(nn.Linear(8, 8), "int8wo"))
    page = Page(found._repr_html_())
    assert page.rows[1][2] == "int8wo" and "img" not in page.tags and "pip install matplotlib" in page.text
    with pytest.raises(ImportError, match=r"A plot needs matplotlib.*aoquant\[notebook\]"):
        found.plot()
