"""`ModelSpec` and `LayerSpec`: a causal model as data, for the runners that stand in for its forward pass.

    x ─▶ norm ─▶ mixer ─▶ (norm) ─▶ + x ─▶ norm ─▶ MLP or MoE ─▶ (norm) ─▶ + x ─▶ (per-layer input) ─▶ (scalar)

The mixer is attention, latent attention or the gated delta rule. A spec names the model's own modules and weights. It
does not keep the whole model alive, and copies only the norms' weights that are not in the model's dtype. A router's
weight and biases, `a_log` and `dt_bias` may be in float32.
"""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aoquant.engine.batch import Needs
from aoquant.engine.pages import PAGE_SIZE
from aoquant.kernels.cuda.norm.activation import Activation
from aoquant.kernels.cuda.norm.rms_norm import Norm


class Rope(NamedTuple):
    """Rotary embeddings on the first `dim` values of a head, where value i turns with value i + dim / 2."""

    module: nn.Module
    dim: int
    layer_type: str | None = None  # what the module is told, if its frequencies depend on the kind of layer
    interleaved: bool = False  # value 2i turns with value 2i + 1 instead
    query_growth: tuple[float, int] | None = None  # (beta, n): queries are scaled by 1 + beta * ln(1 + position // n)
    long_from: int = 0  # a sequence of more tokens than this turns at other frequencies; 0 if none does
    axes: int = 1  # of a position, such as the time, row and column of an image's patch

    def cos_sin(self, positions: Tensor, like: Tensor, long: bool = False) -> Tensor:
        """The model's own cosines and sines for `[tokens]` or `[axes, tokens]` positions, as `[tokens, dim / 2, 2]`.

        With `long` they are a long sequence's. Without, the rows of positions from `long_from` on are of no use.
        """
        module, count, positions = self.module, positions.shape[-1], positions.expand(self.axes, -1)
        if self.long_from:  # the module goes by the largest position, and keeps the frequencies that it chose
            module = copy.deepcopy(module)
            beyond = positions.new_full((self.axes, 1), self.long_from)
            positions = torch.cat([positions, beyond], 1) if long else positions.clamp(max=self.long_from - 1)
        cos, sin = module(like, positions[:, None] if self.axes > 1 else positions, *filter(None, [self.layer_type]))
        return torch.stack([cos[0], sin[0]], 2)[:count, : self.dim // 2].contiguous()


class Attention(NamedTuple):
    """Causal grouped-query attention."""

    qkv: tuple[nn.Linear, ...]  # their outputs side by side have the `widths`
    output: nn.Linear
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int = 0  # how many tokens each one sees, or 0 for all before it
    q_norm: Norm | None = None  # of each head, or of all at once if its weight is as wide as they are
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    gated: bool = False  # each query head is followed by head_dim more values, whose sigmoid multiplies its output
    sinks: Tensor | None = None  # one more score for each head, which has no value
    soft_cap: float = 0.0  # scores become soft_cap * tanh(score / soft_cap)
    values_are_keys: bool = False  # as the keys are before their norm and RoPE
    kv_source: int | None = None  # the earlier layer whose keys and values it reads, having none of its own

    @property
    def widths(self) -> list[int]:
        """Of the queries, and of the keys and values where they are projected."""
        projected = 0 if self.kv_source is not None else 1 if self.values_are_keys else 2
        return [self.num_heads * self.head_dim * (1 + self.gated), *[self.num_kv_heads * self.head_dim] * projected]

    @property
    def cached_values(self) -> int:
        """For each token."""
        return 2 * self.num_kv_heads * self.head_dim * (self.kv_source is None)


class LatentAttention(NamedTuple):
    """Multi-head latent attention (MLA). The cache holds each token's normed latent and its one rotary key."""

    q_down: nn.Linear | None
    q_norm: Norm | None
    q_up: nn.Linear  # for each head, nope_dim values and then rope.dim
    kv_down: nn.Linear  # the latent and then the rotary key
    kv_norm: Norm
    kv_up: nn.Linear  # for each head, nope_dim values of the key and then value_dim
    output: nn.Linear
    num_heads: int
    nope_dim: int
    value_dim: int
    scale: float
    rope: Rope

    @property
    def window(self) -> int:
        return 0

    @property
    def cached_values(self) -> int:
        """For each token."""
        return self.kv_down.weight.shape[0]


class GatedDelta(NamedTuple):
    """The gated delta rule, after a depthwise convolution with SiLU, and before a norm that is gated by silu(z).

    The outputs of `qkvz` side by side are q | k | v | z, and those of `gates` are b | a. With `grouped` they hold that
    for one key head after another.
    """

    qkvz: tuple[nn.Linear, ...]
    gates: tuple[nn.Linear, ...]
    conv: Tensor  # [channels of q | k | v, 1, width]
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm
    output: nn.Linear
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    grouped: bool = False

    @property
    def state_bytes(self) -> int:
        """For each sequence: the float32 state, and the convolution's earlier inputs."""
        channels, _, width = self.conv.shape
        return self.num_value_heads * self.key_dim * self.value_dim * 4 + channels * (width - 1) * self.conv.itemsize


class Mlp(NamedTuple):
    """`down(activation(gate(x), up(x)))`"""

    gate_up: tuple[nn.Linear, ...]  # two layers, or one whose first half is the gate
    down: nn.Linear
    activation: Activation = Activation.SILU


class Router(NamedTuple):
    """The top-k of a softmax, or of a sigmoid, of `linear(x, weight, bias)`."""

    weight: Tensor
    top_k: int
    normalize: bool = True  # the chosen weights add up to 1, before any scale
    bias: Tensor | None = None
    sigmoid: bool = False
    float32: bool = False  # the logits are not rounded to the model's dtype
    choice_bias: Tensor | None = None  # added to the scores for the choice, and not for the weights
    num_groups: int = 1  # of which only the `top_groups` with the largest sums of their best two scores count
    top_groups: int = 1
    scale: float = 1.0
    expert_scales: Tensor | None = None
    norm: Norm | None = None  # it reads this norm of the residual stream, times hidden_size ** -0.5, in place of x


class Moe(NamedTuple):
    router: Router
    experts: Any  # as `nn.moe` describes; it may have biases, and interleave its gate with its up projection
    activation: Activation = Activation.SILU
    shared: Mlp | None = None
    shared_gate: nn.Linear | None = None  # whose sigmoid multiplies the shared expert's output
    norms: tuple[Norm, Norm, Norm] | None = None  # the experts' own input norm; after the shared one; after the experts
    module: nn.Module | None = None  # the whole block, where it is one, whose own forward pass can stand in


class PerLayerInput(NamedTuple):
    """`x + norm(projection(activation(gate(x), the layer's input for the token)))`"""

    gate: nn.Linear
    projection: nn.Linear
    norm: Norm
    activation: Activation


class LayerSpec(NamedTuple):
    mixer_norm: Norm
    mixer: Attention | LatentAttention | GatedDelta
    mlp_norm: Norm
    mlp: Mlp | Moe
    post_mixer_norm: Norm | None = None
    post_mlp_norm: Norm | None = None
    residual_scale: float = 1.0  # of the mixer's output and the MLP's, as they are added
    per_layer_input: PerLayerInput | None = None
    scalar: Tensor | None = None  # multiplies the residual stream at the end


class PerLayerTable(NamedTuple):
    """`(norm(projection(embedding) * projection_scale) + table(ids)) * scale`, cut into parts as wide as the norm.

    Layer i takes part i. There may be more parts than layers.
    """

    table: nn.Module
    projection: nn.Linear
    projection_scale: float
    norm: Norm
    scale: float


class ModelSpec(NamedTuple):
    embed: nn.Embedding  # or a subclass that scales its rows
    layers: list[LayerSpec]
    norm: Norm
    head: nn.Linear
    is_split: bool  # over several ranks
    embed_scale: float = 1.0
    per_layer_table: PerLayerTable | None = None
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # logits become logit_cap * tanh(logit / logit_cap)
    id_aliases: tuple[tuple[int, int], ...] = ()  # (id, other): the tables read the other's row for this id

    @property
    def like(self) -> Tensor:
        """A tensor of the model's hidden size, dtype and device."""
        assert self.norm.weight is not None
        return self.norm.weight

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer.mixer, GatedDelta) for layer in self.layers)

    @property
    def paged_mixers(self) -> list[Attention | LatentAttention]:
        return [layer.mixer for layer in self.layers if not isinstance(layer.mixer, GatedDelta)]

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(mixer.cached_values for mixer in self.paged_mixers) * self.dtype.itemsize

    @property
    def page_bytes(self) -> int:
        """Of one of `Request.pages`, in the model's dtype. `needs` counts in these."""
        mixers = [mixer for mixer in self.paged_mixers if not mixer.window] or self.paged_mixers
        return sum(mixer.cached_values for mixer in mixers) * self.dtype.itemsize * PAGE_SIZE

    @property
    def needs(self) -> Needs:
        windows, page = [mixer.window for mixer in self.paged_mixers], self.page_bytes
        slot = sum(layer.mixer.state_bytes for layer in self.layers if isinstance(layer.mixer, GatedDelta))
        return Needs(
            slot_cost=slot / page,
            window=0 if all(windows) else max(windows),
            window_cost=(self.kv_bytes_per_token * PAGE_SIZE - page) / page,
            long_from=max(mixer.rope.long_from for mixer in self.paged_mixers),
        )
