"""precision=fp8: the blocks' linear layers multiply in float8, by torchao's kernels and with its dynamic scales.

torchao would replace each layer by a `Float8Linear`. Here a layer keeps its class, and only its forward method calls
torchao's product. Everything else runs as under precision=bf16: layers outside the blocks, adapters, quantized layers,
experts, and layers that are too small. float8_cost.py adds float8 to an estimate.
"""

import warnings
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from optforge.runtime.quiet import no_logging
from optforge.techniques.huggingface import is_experts, is_in_lora_adapter
from optforge.techniques.patches import Forward
from optforge.techniques.precision.float8_cost import float8_step
from optforge.techniques.precision.float8_sizes import MULTIPLE, no_layer_suits, suits_float8
from optforge.techniques.technique import Float8Layers, Technique, Transformed


def _apply(target: Transformed) -> None:
    settings = target.recipe.precision
    if not settings.in_float8 or target.optimizer is None:
        return
    on_cpu = target.device.type == "cpu"
    float8 = torchao_float8()
    config = float8.Float8LinearConfig.from_recipe_name(settings.scaling)
    # The number of tokens is the inner size of the weight's gradient, and it need not be a multiple of 16.
    config = replace(config, emulate=on_cpu, pad_inner_dim=True)
    # torchao works out the settings of its matmuls only in a layer's constructor.
    example = float8.float8_linear.Float8Linear(MULTIPLE, MULTIPLE, device="meta", config=config)
    found = Float8Layers(config, example.linear_mm_config)
    target.float8 = found

    blocks = target.blocks or [target.model]
    in_blocks = {module for block in blocks for module in block.modules()}
    for name, module in target.model.named_modules():
        if module not in in_blocks:
            continue
        if isinstance(module, nn.Linear) and _takes_float8(name, module, target):
            found.layers[name] = module
            target.patches.set_forward(module, _float8_forward(found))
        elif isinstance(module, nn.Linear) or is_experts(module):
            found.in_bf16.append(name)

    if not found.layers:
        raise no_layer_suits(type(target.model).__name__)
    if on_cpu:
        warnings.warn("On a CPU, precision=fp8 is emulated: it rounds as a GPU does, and is slower.", stacklevel=2)


FLOAT8 = Technique("precision", _apply, float8_step)


def torchao_float8() -> ModuleType:
    """Imports `torchao.float8`, without the messages that it logs."""
    with no_logging():
        import torchao.float8

    return torchao.float8


def bias_of(layer: Any) -> Tensor | None:
    """Returns the bias that this rank adds. Tensor-parallel ranks whose outputs are summed each add only a share."""
    share = getattr(layer, "bias_share", 1)
    if layer.bias is None or share == 1:
        return layer.bias
    return layer.bias * share


def _takes_float8(name: str, layer: nn.Linear, target: Transformed) -> bool:
    has_own_code = type(layer).forward is not nn.Linear.forward
    if has_own_code or f"{name}.weight" in target.quantized or is_in_lora_adapter(name):
        return False
    outputs, inputs = target.local_shape(f"{name}.weight")
    return suits_float8(target.recipe.precision, outputs, inputs, on_gpu=target.device.type != "cpu")


def _float8_forward(layers: Float8Layers) -> Forward:
    product = torchao_float8().float8_linear.matmul_with_hp_or_float8_args
    matmul_config = layers.matmul_config
    config = layers.config

    def forward(layer: nn.Linear, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            output = product.apply(input.to(torch.bfloat16), layer.weight.t(), matmul_config, config)
        bias = bias_of(layer)
        if bias is None:
            return output
        return output + bias.to(output.dtype)

    return forward
