"""Counts the arithmetic that a model needs, whatever a recipe adds to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from optforge.runtime.trees import as_arguments, map_tensors
from optforge.tracing.operator_costs import model_flops
from optforge.tracing.tracer import Tracer
from optforge.tracing.weightless import weightless_copy


def training_flops(model: nn.Module, inputs: Any, target: Any, loss_of: Callable[[Any, Any], Tensor]) -> float:
    """Of one forward and backward pass, as MFU counts them."""
    floats = {id(weight): torch.float32 for weight in model.parameters() if weight.is_floating_point()}
    model, tracer, counts = weightless_copy(model, "", floats), Tracer(assumed=None), []
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # the same arithmetic
    inputs, target = map_tensors(lambda tensor: tensor.to("cpu", copy=True), (inputs, target))
    inputs, target = map_tensors(lambda t: t.float() if t.is_floating_point() else t, (inputs, target))
    args, kwargs = as_arguments(inputs)
    tracer.on_call = lambda call: counts.append(model_flops(call.op))
    with tracer.active():
        loss_of(model(*args, **kwargs), target).backward(inputs=[w for w in model.parameters() if w.requires_grad])
    return sum(counts)
