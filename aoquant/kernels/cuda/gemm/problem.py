"""A matmul problem, and the arguments of the kernels that read packed weights."""

from __future__ import annotations

from dataclasses import dataclass

from aoquant.kernels.cuda.gemm import tables
from aoquant.kernels.cuda.gemm.packing import Layout
from aoquant.kernels.cuda.norm.activation import Activation
from aoquant.kernels.cuda.norm.rms_norm import PENDING, NormForm
from aoquant.kernels.cuda.router import ROUTING, RouterForm
from aoquant.kernels.cuda.runtime import Constant, Gpu, Struct

MAX_MATRICES = 4
# One of the matrices that are multiplied as if they were stacked, wherever each lies.
MATRIX = Struct("Matrix", codes="const u8*", row_scales="const float*", bias="const u16*", first_tile="i64")
# The two halves of a later gated matrix, and how much of each of their tiles to fetch into L2.
AHEAD = Struct("Ahead", codes=("const u8*", 2), tiles="u32", tile_bytes="u32", head_bytes="u32")
ARGS = Struct(
    x="const u8*",
    x_stride="i64",  # in bytes
    y="u8*",
    codes="const u8*",
    row_scales="const float*",  # where the records hold no scales
    order="const int*",  # [2, 128 * k_tiles]: the input of each stored column, then the stored column of each input
    bias="const u16*",
    x_scales="const float*",  # of quantized activations, one a row
    topk_ids="const i64*",  # [m]: the expert of each slot
    routes="int*",  # the slots sorted by expert: see routes.cuh
    topk_weights="const void*",  # [m]
    pending=(PENDING, 1),  # x is the base of this residual
    routing=(ROUTING, 1),
    board="u64*",  # see gemv_route.cuh
    ahead=(AHEAD, 1),
    residual="const u16*",
    more_matrices=(MATRIX, MAX_MATRICES - 1),
    **dict.fromkeys(["m", "n", "k", "n_tiles", "k_tiles", "num_experts", "top_k"], "int"),  # k is a multiple of 8
    num_blocks="int",  # of the GEMV
    max_m_blocks="int",  # that `routes` has room for
)


@dataclass(frozen=True)
class Problem:
    """`y[m, n] = x[m, k] @ weight.T`. With experts, a row of y is a slot: one of a token's top-k choices."""

    layout: Layout
    gpu: Gpu
    bf16: bool
    m: int
    num_experts: int = 0  # 0 for a dense weight
    top_k: int = 1  # slots that read one row of x
    gated: bool = False  # give activation(gate, up)
    activation: Activation = Activation.SILU
    interleaved: bool = False  # the gate's rows and the up projection's take turns, and are not two halves
    biased: bool = False  # a gated or weighted result has a bias; any other may have one without this
    sum_top_k: int = 0  # give the weighted sum of each token's slots, of which there are this many
    fp32_topk_weights: bool = False
    merged: bool = False  # the tiles belong to several dense matrices
    # `plan.fuses` says which tilings do these:
    norm: NormForm | None = None  # add x's pending terms and apply an RMSNorm first
    router: RouterForm | None = None  # and then choose the one token's experts
    weighted: bool = False  # multiply each row of a dense result by its entry of `topk_weights`
    residual: bool = False  # add a residual in the epilogue
    scale: float = 1.0  # of the result, as it is added to that residual
    shared_slots: int = 0  # each token's last slots are this many equal slices of a shared expert
    specialized: bool = False  # a model's layer: its bias is a weight, and its GEMV is compiled for its sizes
    model_hidden_size: int = 0  # where it is not the matrix's shorter side

    @property
    def n(self) -> int:
        return self.layout.spec.out_features // (2 if self.gated else 1)

    @property
    def out_tiles(self) -> int:
        return self.layout.n_tiles // (2 if self.gated else 1)

    @property
    def hidden_size(self) -> int:
        """Of the model that the matrix comes from."""
        return self.model_hidden_size or min(self.layout.spec.out_features, self.layout.spec.in_features)

    @property
    def widens(self) -> bool:
        """Whether it is the first matmul of an attention or an MLP. Two of those seldom follow each other."""
        return self.gated or (not self.num_experts and self.layout.spec.in_features == self.hidden_size != self.n)

    @property
    def prefers_half_sm(self) -> bool:
        return self.gpu.prefers_half_sm(self.hidden_size, self.m)

    @property
    def config(self) -> dict[str, Constant]:
        """The members of `Config` that every kernel on packed weights has."""
        flags = {"MOE": self.num_experts > 0, "GATED": self.gated, "MERGED": self.merged}
        flags |= {"INTERLEAVED": self.interleaved, "BIASED": self.biased, "FP32_TOPK_WEIGHTS": self.fp32_topk_weights}
        return {
            **self.layout.config,
            **tables.config(self.layout, self.bf16),
            **flags,
            "ACTIVATION": self.activation,
            "RESULT_SCALE": float(self.scale),
        }

    @property
    def sizes(self) -> dict[str, int]:
        """The fields of `ARGS` that the problem fixes."""
        tiles = {"n_tiles": self.layout.n_tiles, "k_tiles": self.layout.k_tiles}
        experts = {"num_experts": max(1, self.num_experts), "top_k": self.top_k}
        return {"m": self.m, "n": self.n, "k": self.layout.k, **tiles, **experts}
