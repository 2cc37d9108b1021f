from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from aoquant import formats
from aoquant.checkpoint.load import sources
from aoquant.checkpoint.load.rank_slices import ShardReader
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import parse
from aoquant.hub import tensor_files
from aoquant.parallel.cuts import Cut
from tests import packers
from tests.checkpoint.checkpoints import edit_config
from tests.weights import DISTINCT, exact

ROWS, COLUMNS = 384, 640
CUTS = [
    Cut("rows", ((0, range(160, 290)),)),
    Cut("rows", ((0, range(32, 64)), (192, range(160, 192)))),
    Cut("columns", ((0, range(160, 416)),)),
    Cut("columns", ((0, range(544, 640)),)),
]


@pytest.fixture(autouse=True)
def small_strips(monkeypatch):
    monkeypatch.setattr(sources, "_STRIP", 20_000)


@pytest.fixture
def bytes_read(monkeypatch):
    counts = []

    def fill(file, offset, stride, raw, real=tensor_files._fill):
        counts.append(raw.nbytes)
        return real(file, offset, stride, raw)

    monkeypatch.setattr(tensor_files, "_GAP", 0)  # these rows are so short that their gaps would be read too
    monkeypatch.setattr(tensor_files, "_fill", fill)
    return counts


def source_of(folder, tensors, shape, config=None, module="layer"):
    save_file({f"{module}.{key}": tensor.contiguous() for key, tensor in tensors.items()}, folder / "a.safetensors")
    opened, target = tensor_files.Files([folder / "a.safetensors"]), sources.Target(module, shape, torch.float32)
    if config is None:
        return sources.Plain(opened, target, f"{module}.weight")
    (folder / "config.json").write_text("{}")
    edit_config(folder, quantization_config=config)
    format = formats.detect(folder, None, opened.entries.keys())
    return sources.Quantized(opened, target, format, module, {key: f"{module}.{key}" for key in tensors})


def assert_slice(source, cut, values, scheme=None):
    which = torch.tensor([start + index for start, run in cut.runs for index in run])
    parts = ShardReader(source, cut, [], "cpu").weights(scheme)
    for part, whole in zip(parts, values[cut.experts] if cut.experts else [values], strict=True):
        expected = whole[which] if cut.axis == "rows" else whole[:, which]
        assert torch.equal(exact(part)[:, : expected.shape[1]], expected)
        assert not exact(part)[:, expected.shape[1] :].any()


@pytest.mark.parametrize("name", packers.LAYOUTS)
def test_each_layout_gives_its_slice_from_a_part_of_the_file(tmp_path, bytes_read, name):
    layout = packers.LAYOUTS[name]
    weight = layout.weight(2 * ROWS if name == "awq-marlin" else ROWS, COLUMNS)
    source = source_of(tmp_path, tensors := layout.pack(weight), tuple(weight.codes.shape), layout.config)
    size = sum(tensor.nbytes for tensor in tensors.values())
    for cut in CUTS:
        bytes_read.clear()
        assert_slice(source, cut, exact(weight))
        whole = name == "awq-marlin" or (cut.axis == "columns" and (layout.reordered or "gemv" in name))
        assert whole or sum(bytes_read) < 0.75 * size


@pytest.mark.parametrize("string", ["int4wo-256", "int4wo-per_row", "nvfp4wo", "nf4wo-64"])
def test_8_bit_slices_are_requantized_as_the_whole_is(tmp_path, string):
    layout = packers.LAYOUTS["fp8-block"]
    weight = layout.weight(ROWS, COLUMNS)
    source = source_of(tmp_path, layout.pack(weight), (ROWS, COLUMNS), layout.config)
    for cut in CUTS:
        assert_slice(source, cut, exact(round_to_nearest(weight.dequantize(), parse(string))), parse(string))


@pytest.mark.parametrize("name", ["fp8-block", "fp8-per_row", "compressed-int4-asym", "compressed-fp8-block"])
def test_stacks_are_read_an_expert_at_a_time(tmp_path, bytes_read, name):
    layout = packers.LAYOUTS[name]
    experts = [layout.weight(ROWS, COLUMNS) for _ in range(3)]
    packed = [layout.pack(expert) for expert in experts]
    tensors = {key: torch.stack([each[key] for each in packed]) for key in packed[0]}
    source = source_of(tmp_path, tensors, (3, ROWS, COLUMNS), layout.config)
    for cut in CUTS:
        bytes_read.clear()
        assert_slice(source, replace(cut, experts=range(1, 3)), torch.stack([exact(expert) for expert in experts]))
        assert sum(bytes_read) < 0.5 * sum(tensor.nbytes for tensor in tensors.values())


def test_short_last_blocks_and_row_scales_that_lie_on_their_side(tmp_path):
    for name, change in [("fp8-block", lambda scales: scales), ("fp8-per_row", lambda scales: scales.T)]:
        layout = packers.LAYOUTS[name]
        weight = layout.weight(200, 200)
        scales = change(weight.scales[:: layout.rows_each])
        tensors = {"weight": weight.codes.view(torch.float8_e4m3fn), "weight_scale": scales}
        for axis in ("rows", "columns"):
            source = source_of(tmp_path, tensors, (200, 200), layout.config)
            assert_slice(source, Cut(axis, ((0, range(100, 200)),)), exact(weight))


@pytest.mark.parametrize("string", DISTINCT)
@pytest.mark.parametrize("rest", [1.0, 1e-6])
def test_floats_get_the_whole_matrixs_scales(tmp_path, bytes_read, string, rest):
    matrix, scheme = torch.randn(ROWS, COLUMNS) * rest, parse(string)
    matrix[0, 0] = 30  # in no slice
    source, values = source_of(tmp_path, {"weight": matrix}, (ROWS, COLUMNS)), exact(round_to_nearest(matrix, scheme))
    for cut in CUTS:
        bytes_read.clear()
        assert_slice(source, cut, values, scheme)
        local = rest == 1 and not (scheme.per_tensor or scheme.has_tensor_scale)
        if local and cut.axis == "rows":
            assert sum(bytes_read) == cut.width * COLUMNS * 4
        elif local and scheme.group_size:
            assert sum(bytes_read) <= (cut.width + 2 * scheme.group_size) * ROWS * 4
        assert torch.equal(ShardReader(source, cut, [], "cpu").floats(), cut.floats(matrix, []))


@pytest.mark.parametrize(
    ("name", "suffix", "harm", "message"),
    [
        ("awq-gemm", "scales", lambda tensor: tensor[:1], r"\[1, 384\], but .* needs .* \[5, 384\]"),
        ("awq-gemm", "qweight", lambda tensor: tensor[:320], r"\[320, 48\], but .* needs .* \[640, 48\]"),
        ("awq-gemm", "scales", lambda tensor: tensor * torch.inf, "NaN or infinite"),
        ("gptq-sym", "g_idx", lambda tensor: tensor // 2, "does not put 128 inputs"),
        ("fp8-block", "weight_scale_inv", lambda tensor: tensor[:1], r"needs .* \[3, 5\]"),
        ("compressed-int4", "weight_shape", lambda tensor: tensor * 2, r"says \[768, 1280\]"),
    ],
)
def test_damage_is_described_as_for_the_whole_tensor(tmp_path, name, suffix, harm, message):
    layout = packers.LAYOUTS[name]
    tensors = layout.pack(layout.weight(ROWS, COLUMNS))
    source = source_of(tmp_path, tensors | {suffix: harm(tensors[suffix])}, (ROWS, COLUMNS), layout.config)
    for cut in CUTS:
        with pytest.raises(ValueError, match=message):
            list(ShardReader(source, cut, [], "cpu").weights(None))


def test_a_nan_in_a_float_slice_is_refused(tmp_path):
    matrix = torch.randn(ROWS, COLUMNS)
    matrix[200, 200] = torch.nan
    with pytest.raises(ValueError, match="layer holds NaN"):
        list(
            ShardReader(source_of(tmp_path, {"weight": matrix}, matrix.shape), CUTS[0], [], "cpu").weights(
                parse("int8wo")
            )
        )
