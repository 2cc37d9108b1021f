"""`shard`: tensor and expert parallelism for a model that is already in memory."""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from aoquant.core.spec import Spec
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from aoquant.parallel import collectives
from aoquant.parallel.cuts import Cut, HeadsCut, Orders
from aoquant.parallel.rank_plan import RankPlan


def shard(model: Any, device_mesh: collectives.Group, *, ep_size: int = 1) -> Any:
    """Split a transformers model across ranks in place, and return it. Every rank calls it, with the same model.

    No quantized value changes. Every rank also takes rank 0's RNG state, so that all sample alike.

    Args:
        model: Quantized or float, on one device. From the CPU, the shards move to the mesh's type of device.
        device_mesh: A 1-D `DeviceMesh`, or a process group.
        ep_size: The expert-parallel size. Ranks with the same experts shard each of them by tensor parallelism.

    Raises:
        ValueError: Before anything changes, for a model or a size that cannot work. It names those that can.
    """
    plan = RankPlan(model, collectives.resolve(device_mesh), ep_size)
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or model.device.type == "meta":
        where = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"the model is on {where}, and must be on one real device. Or use aoquant.load(tp_size=).")
    for name, cut in plan.cuts.items():
        if isinstance(cut, HeadsCut) and isinstance(whole := model.get_parameter(name), QuantTensor):
            plan.cuts[name] = cut.settled(name, whole.unpack().rows(slice(1))) if whole.spec.reordered else cut
    leaders = {cut.follows for cut in plan.cuts.values()}
    orders = {name: _orders(model.get_parameter(name)) if name else [] for name in leaders}
    for name, cut in plan.cuts.items():
        path, _, parameter = name.rpartition(".")
        module = model.get_submodule(path)
        whole = getattr(module, parameter)
        if isinstance(whole, QuantTensor):
            layer.install(module, parameter, _slice(whole, cut, orders[cut.follows]))
        else:
            setattr(module, parameter, nn.Parameter(cut.floats(whole, orders[cut.follows]), requires_grad=False))
    if isinstance(device_mesh, dist.DeviceMesh) and model.device.type == "cpu":
        model.to(device_mesh.device_type)
    plan.connect()
    return model


def _orders(tensor: Tensor) -> Orders:
    reordered = isinstance(tensor, QuantTensor) and tensor.spec.reordered
    return [weight.order for weight in tensor.matrices()] if reordered else []  # type: ignore[attr-defined]


def _slice(whole: QuantTensor, cut: Cut, orders: Orders) -> QuantTensor:
    weights = cut.weights(whole.matrices(), orders)
    first, count = next(weights), None if cut.experts is None else len(cut.experts)
    return QuantTensor.placed(
        chain([first], weights), Spec.of(first), count, whole.transposed, whole.device, whole.dtype, whole.forced
    )
