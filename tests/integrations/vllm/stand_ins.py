"""Plain products for the weights that vLLM's CPU build has no kernel for: 8-bit weight-only, and int4 without AVX-512.

They come last in vLLM's own lists of kernels. Reading the config, loading, fusing and unpacking are still vLLM's.
"""

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.mixed_precision import MPLinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.platforms import PlatformEnum, current_platform

USED = set()


class Plain:
    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        USED.add(type(self).__name__)
        self.matrix = self.values(layer)  # [K, N]

    def apply_weights(self, layer, x, bias=None):
        return (x.float() @ self.matrix + (0 if bias is None else bias)).to(x.dtype)


class Integers(Plain, MPLinearKernel):
    @classmethod
    def get_min_capability(cls):
        return -1

    def values(self, layer):
        kind = self.config.weight_type

        def read(parameter):
            values = parameter.data
            if hasattr(parameter, "packed_dim"):
                values = unpack_quantized_values_into_int32(values, kind, parameter.packed_dim)
            values = (values if parameter.output_dim == 1 else values.T).float()
            return values.repeat_interleave(self.config.partition_weight_shape[0] // len(values), 0)

        codes, scales, zeros = self._get_weight_params(layer)
        return (read(codes) - (read(zeros) if self.config.zero_points else kind.bias)) * read(scales)


class Fp8(Plain):
    def __init__(self, config, layer_param_names):
        self.config = config

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    def values(self, layer):
        return layer.weight.float() * layer.weight_scale.flatten()


def register():
    if not current_platform.is_cpu():
        return
    current_platform.import_kernels()
    if not hasattr(torch.ops._C, "cpu_gemm_wna16"):
        linear._POSSIBLE_KERNELS[PlatformEnum.CPU].remove(CPUWNA16LinearKernel)
    linear._POSSIBLE_KERNELS[PlatformEnum.CPU].append(Integers)
    linear._POSSIBLE_WFP8A16_KERNELS[PlatformEnum.CPU].append(Fp8)
