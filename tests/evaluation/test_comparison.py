import sys

import pytest

from aoquant.evaluation.comparison import Comparison, Trial, reference_quality
from aoquant.evaluation.quality import Evaluation
from tests.utils.pages import AWKWARD, Page, legend


def comparison(kl=0.25, layers=None):
    def quality(kl):
        figures = {"perplexity": 20 + kl, "reference_perplexity": 20.0, "kl": kl, "top1": 0.75}
        samples, errors = {name: [0.0] for name in figures}, dict.fromkeys(figures, 0.001)
        return Evaluation(**figures, tokens=9, standard_errors=errors, samples=samples, layers=layers or {})

    rows = [
        Trial("float32", [], 4_000_000, 1500.0, 10.0, reference_quality(quality(kl))),
        Trial("int8wo", ["cpu"], 1_000_000, 1400.0, 20.0, quality(0.002)),
        Trial(AWKWARD, ["cpu", "reference"], 500_000, 1300.0, 30.0, quality(kl)),
    ]
    return Comparison(rows, [AWKWARD])


def test_the_table():
    page = Page(comparison()._repr_html_())
    assert page.rows[1] == ["float32", "", "4.0 MB", "1,500", "10.0", "20.00 ± 0.00", "", ""]
    assert page.rows[3][:5] == [AWKWARD, "cpu, reference", "500.0 kB", "1,300", "30.0"]
    assert dict(zip(page.rows[0], page.rows[3], strict=True))["KL divergence"] == "0.25000 ± 0.00100"
    assert "b" not in page.tags
    printed = str(comparison()).splitlines()
    assert [line.split() for line in printed[:4]] == [" ".join(row).split() for row in page.rows]


def test_the_frame_holds_numbers(monkeypatch):
    frame = comparison().to_pandas()
    assert frame["kl"].to_dict() == {"float32": 0, "int8wo": 0.002, AWKWARD: 0.25}
    assert frame.loc["int8wo", ["bytes", "output_tokens_per_second", "kl_error"]].tolist() == [1e6, 20, 0.001]
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        comparison().to_pandas()


@pytest.mark.parametrize(("kl", "scale"), [(0.25, "log"), (0.0, "linear")])
def test_every_point_of_the_trade_off_is_in_view(kl, scale):
    figure = comparison(kl).plot()
    assert legend(figure) == ["float32", "int8wo", AWKWARD] and figure._repr_png_()
    for axes, expected in zip(figure.axes, ([[1, 0.002], [0.5, kl]], [[20, 0.002], [30, kl]]), strict=True):
        assert [bar.lines[0].get_xydata()[0].tolist() for bar in axes.containers] == expected
        assert axes.get_yscale() == scale and axes.get_ylim()[0] <= min(kl, 0.002)


def test_the_layers():
    figure = comparison(layers={"h.0": 0.1, "h.1": 0.3}).plot_layers()
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[0, 0.1], [1, 0.3]]
    with pytest.raises(ValueError, match="no layers"):
        comparison().plot_layers()
