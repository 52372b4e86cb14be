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
    """Returns the FLOPs of one forward and backward pass over a batch, as MFU counts them.

    It traces a weightless copy in fp32, so nothing is computed and `model` is left as it is. `loss_of` takes the
    model's output and the target.
    """
    to_fp32 = {id(weight): torch.float32 for weight in model.parameters() if weight.is_floating_point()}
    model = weightless_copy(model, "", to_fp32)
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # the arithmetic is the same, and the tracer refuses sparse gradients
    inputs, target = map_tensors(_fp32_copy_on_cpu, (inputs, target))
    args, kwargs = as_arguments(inputs)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]

    flops_by_operator = []
    tracer = Tracer(assumed=None)
    tracer.on_call = lambda call: flops_by_operator.append(model_flops(call.op))
    with tracer.active():
        loss = loss_of(model(*args, **kwargs), target)
        loss.backward(inputs=trainable)
    return sum(flops_by_operator)


def _fp32_copy_on_cpu(tensor: Tensor) -> Tensor:
    tensor = tensor.to("cpu", copy=True)
    return tensor.float() if tensor.is_floating_point() else tensor
