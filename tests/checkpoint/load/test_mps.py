"""Reading a quantized checkpoint for Apple's MPS, which has no float8 dtypes. The CPU stands in for it."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from aoquant.checkpoint.load import loader
from aoquant.checkpoint.load.hf_quantizer import LoadRequest
from tests.checkpoint.checkpoints import TOOL_FREE, quantized_checkpoint


class Mps(TorchFunctionMode):
    """Keeps on the CPU each tensor that is made on or moved to "mps", and notes its dtype."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def is_mps(value):
            return isinstance(value, str | torch.device) and str(value) == "mps"

        kwargs = kwargs or {}
        if func is torch.device or not any(map(is_mps, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        args = ["cpu" if is_mps(value) else value for value in args]
        out = func(*args, **{key: "cpu" if is_mps(value) else value for key, value in kwargs.items()})
        self.dtypes.add(out.dtype)
        return out


@pytest.mark.parametrize("layout", TOOL_FREE)
def test_codes_reach_the_device_as_bytes(tmp_path, layout):
    twin, _ = quantized_checkpoint(tmp_path, TOOL_FREE[layout], num_hidden_layers=1)
    name = "model.layers.0.mlp.up_proj.weight"
    loader.run(request := LoadRequest(None), tmp_path, device_map="meta")
    with Mps() as device:
        [[weight]] = request.plan.sources[name].matrices("mps")
    assert torch.uint8 in device.dtypes and not device.dtypes & {torch.float8_e4m3fn, torch.float64}
    torch.testing.assert_close(weight.dequantize(torch.float32), twin.get_parameter(name))
