"""Random layers with every option of `LayerSpec`, and what follows their mixer in float64."""

from types import SimpleNamespace

import torch
from torch import nn

from aoquant.engine.spec import LayerSpec, Mlp, Moe, PerLayerInput, Router
from aoquant.kernels.cuda.norm.activation import Activation
from aoquant.kernels.cuda.norm.rms_norm import Norm
from aoquant.nn import layer as layers
from aoquant.nn.tensor import QuantTensor
from tests.weights import exact

GELU, CLAMPED = Activation.GELU_TANH, Activation.CLAMPED


class Experts(nn.Module):
    has_gate, activation = True, Activation.SILU

    def _apply_gate(self, rows):
        return self.activation(*(rows.chunk(2, -1) if self.is_concatenated else (rows[..., ::2], rows[..., 1::2])))


class Maker:
    """Makes the layer of each family. With no `kind`, its weights are float."""

    def __init__(self, kind, device, dtype, hidden, mixed, inner, experts=8, top_k=2):
        self.kind, self.device, self.dtype = kind, device, dtype
        self.hidden, self.mixed, self.inner, self.count, self.top_k = hidden, mixed, inner, experts, top_k

    def randn(self, *shape):
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def norm(self, plus_one=False):
        return Norm(self.randn(self.hidden) / 4 + (not plus_one), 0.01, plus_one)

    def install(self, module, name, *shape, transposed=False):
        if self.kind is None:
            matrix = self.randn(*shape) / shape[-1] ** 0.5
            setattr(module, name, nn.Parameter(matrix.mT.contiguous() if transposed else matrix, False))
        else:
            weight = self.kind.weight(*shape[-2:], experts=shape[:-2], device=self.device)
            tensor = QuantTensor.from_weight(weight, self.dtype, transposed=transposed, kernel="marlin")
            layers.install(module, name, tensor)

    def linear(self, rows, columns, bias=False):
        linear = nn.Linear(columns, rows, False, "meta")
        self.install(linear, "weight", rows, columns)
        linear.bias = nn.Parameter(self.randn(rows), False) if bias else None
        return linear

    def mlp(self, inner, activation=Activation.SILU, *, one_layer=False, bias=False):
        widths = [2 * inner] if one_layer else [inner, inner]
        gate_up = tuple(self.linear(rows, self.hidden, bias) for rows in widths)
        return Mlp(gate_up, self.linear(self.hidden, inner, bias), activation)

    def experts(self, activation=Activation.SILU):
        module, unusual = Experts(), activation is CLAMPED
        vars(module).update(activation=activation, has_bias=unusual, is_transposed=unusual, is_concatenated=not unusual)
        for name, *shape in ("gate_up_proj", 2 * self.inner, self.hidden), ("down_proj", self.hidden, self.inner):
            self.install(module, name, self.count, *shape, transposed=unusual)
            if unusual:
                setattr(module, f"{name}_bias", nn.Parameter(4 * self.randn(self.count, shape[0]), False))
        return module

    def router(self, **options):
        weight = self.randn(self.count, self.hidden) / (1 if "norm" in options else self.hidden**0.5)
        return Router(weight, self.top_k, **options)

    def layer(self, mlp, plus_one=False, bias=False, **options):
        mixer = SimpleNamespace(output=self.linear(self.hidden, self.mixed, bias))
        return LayerSpec(self.norm(plus_one), mixer, self.norm(plus_one), mlp, **options)

    def llama(self):
        return self.layer(self.mlp(self.inner))

    def granite(self):
        return self.layer(self.mlp(self.inner, one_layer=True, bias=True), residual_scale=0.25)

    def gemma(self):
        extra = PerLayerInput(self.linear(32, self.hidden), self.linear(self.hidden, 32), self.norm(), GELU)
        norms = {"post_mixer_norm": self.norm(True), "post_mlp_norm": self.norm(True)}
        scalar = self.randn(1).float().abs() + 0.5
        return self.layer(self.mlp(self.inner, GELU), True, **norms, per_layer_input=extra, scalar=scalar)

    def qwen3_moe(self):
        return self.layer(Moe(self.router(), self.experts()))

    def qwen3_5_moe(self):
        gate = nn.Linear(self.hidden, 1, False, self.device, self.dtype).requires_grad_(False)
        return self.layer(Moe(self.router(), self.experts(), shared=self.mlp(self.inner), shared_gate=gate), True)

    def granite_moe(self):
        moe = Moe(self.router(), self.experts(), shared=self.mlp(self.inner, one_layer=True))
        return self.layer(moe, residual_scale=0.25)

    def glm(self, groups=1):
        bias = self.randn(self.count).float() / 9
        options = {"num_groups": groups, "top_groups": max(1, groups // 2), "scale": 1.8}
        router = self.router(sigmoid=True, float32=True, choice_bias=bias, **options)
        router = router._replace(weight=router.weight.float() * 1.001) if groups > 1 else router
        return self.layer(Moe(router, self.experts(), shared=self.mlp(self.inner)))

    def deepseek(self):
        return self.glm(4)

    def gpt_oss(self):
        return self.layer(Moe(self.router(bias=self.randn(self.count)), self.experts(CLAMPED), CLAMPED), bias=True)

    def gemma_moe(self):
        router = self.router(norm=self.norm(), expert_scales=self.randn(self.count).abs() + 0.5)
        norms = self.norm(), self.norm(), self.norm()
        moe = Moe(router, self.experts(GELU), GELU, self.mlp(3 * self.inner, GELU), norms=norms)
        norms = {"post_mixer_norm": self.norm(), "post_mlp_norm": self.norm()}
        return self.layer(moe, **norms, scalar=self.randn(1).abs() + 0.5)


def normed(x, norm):
    if norm is None:
        return x
    factors = 1 if norm.weight is None else norm.weight.double() + norm.plus_one
    return x * (x.square().mean(1, True) + norm.eps).rsqrt() * factors


def through(linear, x):
    matrix = exact(linear.weight.unpack()) if type(linear.weight) is QuantTensor else linear.weight.double()
    return x @ matrix.T + (0 if linear.bias is None else linear.bias)


def _mlp(mlp, x):
    return through(mlp.down, mlp.activation(*torch.cat([through(each, x) for each in mlp.gate_up], 1).chunk(2, 1)))


def _through_expert(experts, name, index, x):
    stack = getattr(experts, name)
    if type(stack) is QuantTensor:
        x = x @ exact(stack.unpack(index)).T
    else:
        x = x @ (stack[index] if experts.is_transposed else stack[index].T).double()
    return x + getattr(experts, f"{name}_bias")[index] if experts.has_bias else x


def _gap(values, count):
    """Between the last that is chosen and the first that is not."""
    return -values.topk(count + 1).values[:, -2:].diff()[:, 0]


def _routing(router, residual, x):
    """Each token's weight for each expert, and by what margin its experts were chosen."""
    x = normed(residual, router.norm) * x.shape[1] ** -0.5 if router.norm else x
    logits = x @ router.weight.double().T + (0 if router.bias is None else router.bias)
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
    choice, margin = logits if router.choice_bias is None else 4 * (scores + router.choice_bias), torch.inf
    if router.num_groups > 1:
        groups = choice.unflatten(1, (router.num_groups, -1))
        sums = groups.topk(2).values.sum(2)
        dropped = sums < sums.topk(router.top_groups).values[:, -1:]
        choice, margin = groups.masked_fill(dropped[..., None], -9).flatten(1), _gap(sums, router.top_groups)
    weights = scores * (choice >= choice.topk(router.top_k).values[:, -1:])
    weights = router.scale * (weights / weights.sum(1, True) if router.normalize else weights)
    weights = weights if router.expert_scales is None else weights * router.expert_scales
    return weights, _gap(choice, router.top_k).clamp(max=margin)


def _moe(moe, residual, x):
    own_norm, after_shared, after_experts = moe.norms or (None, None, None)
    own = normed(residual, own_norm) if own_norm else x
    (weights, margins), total = _routing(moe.router, residual, own), torch.zeros_like(x)
    for index in weights.any(0).nonzero()[:, 0].tolist():
        rows = weights[:, index] != 0
        hidden = moe.experts._apply_gate(_through_expert(moe.experts, "gate_up_proj", index, own[rows]))
        total[rows] += weights[rows, index, None] * _through_expert(moe.experts, "down_proj", index, hidden)
    shared = normed(_mlp(moe.shared, x), after_shared) if moe.shared else 0
    gate = through(moe.shared_gate, x).sigmoid() if moe.shared_gate else 1
    return normed(total, after_experts) + gate * shared, margins


def rest(layer, base, mixed, per_layer_input):
    """The new residual, and for each token how far its routing is from a tie."""
    x = base.double() + layer.residual_scale * normed(
        through(layer.mixer.output, mixed.double()), layer.post_mixer_norm
    )
    inner = normed(x, layer.mlp_norm)
    y, margins = (
        _moe(layer.mlp, x, inner) if isinstance(layer.mlp, Moe) else (_mlp(layer.mlp, inner), x.new_ones(len(x)))
    )
    x = x + layer.residual_scale * normed(y, layer.post_mlp_norm)
    if extra := layer.per_layer_input:
        x = x + normed(through(extra.projection, extra.activation(through(extra.gate, x), per_layer_input)), extra.norm)
    return x * (1 if layer.scalar is None else layer.scalar), margins
