"""quantization=nf4 and int8: frozen linear layers store their weights quantized, as in QLoRA (Dettmers et al., 2023).

A layer keeps its class and its `weight`, whose data becomes the int8 tensor of kernels/quantize.py. For training, this
technique only chooses the weights and patches their layers. Each weight is quantized later, as it is placed on its
device, so the full model never has to fit there. quantized_experts.py does the same for the experts of a mixture.
"""

import copy
import functools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError, first_line
from optforge.kernels.private import outside_the_step
from optforge.kernels.quantize import QuantizedLayout, torchao_quantization
from optforge.kernels.quantized_matmul import quantized_linear
from optforge.recipe.options.quantization import Quantization
from optforge.runtime.world import tracing_alone
from optforge.techniques.autocast import matmul_dtype
from optforge.techniques.blocks import names_part
from optforge.techniques.huggingface import (
    has_dora,
    is_added_by_peft,
    is_in_lora_adapter,
    is_transposed_linear,
    output_head,
    without_peft_wrappers,
)
from optforge.techniques.patches import Forward, forward_of
from optforge.techniques.quantization.direct_reads import weights_read_directly
from optforge.techniques.quantization.quantized_experts import run_experts_quantized, stacked_weights
from optforge.techniques.technique import Technique, Transformed
from optforge.tracing.parity import agrees_elementwise, outcome_of, random_values

# What torch says when code multiplies by the int8 tensor as if it were the weight.
_ERRORS_OF_A_DIRECT_READ = re.compile(r"\bChar\b|signed char|int8|shapes cannot be multiplied")
_KINDS_SHOWN = 5


def _apply(target: Transformed) -> None:
    settings = target.recipe.quantization
    target.quantized = quantized_layouts(target.model, settings)
    if not target.quantized:
        return
    target.not_quantized = _other_matrices(target.model, target.quantized)
    if not tracing_alone.get():
        torchao_quantization()  # If the import fails, it should do so before any weight has changed.

    run_experts_quantized(target.model, target.quantized, target.patches)
    of_experts = stacked_weights(target.model)
    for name, layout in target.quantized.items():
        if name in of_experts:
            continue
        layer_name = name.rpartition(".")[0]
        layer: Any = target.model.get_submodule(layer_name)
        if name in target.shard_specs:
            _check_tensor_parallel_layer(name, layer, target.blocks)
        forward = _quantized_forward(layout, forward_of(layer), is_transposed_linear(layer))
        target.patches.callback(_stay_quantized, layer, forward)
        target.patches.set_forward(layer, forward)
    if target.optimizer is None:
        for name, layout in target.quantized.items():
            weight = target.model.get_parameter(name)
            weight.data = layout.encode(weight, target.device)
    target.patches.scopes.append(functools.partial(_explaining_direct_reads, settings.name))


QUANTIZATION = Technique("quantization", _apply)


def quantized_layouts(model: nn.Module, settings: Quantization) -> dict[str, QuantizedLayout]:
    """Returns the layout of each weight that `settings` quantizes, by the weight's name.

    Those are the frozen weights of plain linear layers and of experts. The vocabulary head, tied weights, adapters,
    weights that the model reads by itself and whatever `quantization.skip` names stay as they are.
    """
    if not settings.is_on:
        return {}
    weights = _linear_weights(model) | stacked_weights(model)
    for pattern in settings.skip:
        if not any(names_part(pattern, name) for name in weights):
            raise RecipeError(f"quantization.skip: '{pattern}' is part of no linear layer's name. Drop it.")

    bits = 4 if settings.in_4_bits else 8
    uses: Counter[Tensor] = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    read_directly = weights_read_directly(model)
    layouts = {}
    for name, weight in weights.items():
        is_tied = uses[weight] != 1
        if is_tied or weight in read_directly or weight.requires_grad or not weight.is_floating_point():
            continue
        if is_added_by_peft(name) or any(names_part(pattern, name) for pattern in settings.skip):
            continue
        layouts[name] = QuantizedLayout(bits, weight.shape[-1], weight.dtype)

    if not layouts:
        raise RecipeError(
            f"quantization={settings.name} stores frozen linear weights, and this model has none. "
            "Add model.lora=16, freeze some layers, or use quantization=none."
        )
    if has_dora(model):
        raise RecipeError(f"DoRA reads the weights that quantization={settings.name} quantizes. Drop use_dora.")
    return layouts


def describe_quantization(applied: dict[str, Any]) -> str:
    """Returns the console's line on what a run has quantized and what it has not, from `run.applied`."""
    kinds = [f"{kind} ({count:,})" for kind, count in applied["not_quantized"].items()]
    if len(kinds) > _KINDS_SHOWN:
        kinds[_KINDS_SHOWN:] = [f"{len(kinds) - _KINDS_SHOWN} smaller kinds of matrices"]
    others = ", ".join([*kinds, "norms, biases and adapters"])
    return f"Quantized to {applied['quantization']}: {applied['layers_quantized']} weights. Not quantized: {others}."


def _other_matrices(model: nn.Module, quantized: dict[str, QuantizedLayout]) -> dict[str, int]:
    """Counts the parameters of the matrices that stay as they are. A kind is a name with `*` for its layer's number."""
    counts: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        is_matrix = weight.ndim > 1 and weight.is_floating_point() and not name.endswith("bias")
        if is_matrix and name not in quantized and not is_in_lora_adapter(name):
            kind = re.sub(r"\.\d+\.", ".*.", without_peft_wrappers(name))
            counts[kind.removesuffix(".weight")] += weight.numel()
    return dict(counts.most_common())


def _linear_weights(model: nn.Module) -> dict[str, Any]:
    """Returns the weights of the plain linear layers that can be quantized, by name."""
    head = output_head(model)
    weights = {}
    for name, module in model.named_modules():
        if module is head:
            continue
        if type(module) is nn.Linear or is_transposed_linear(module) or _is_linear_written_out(module):
            weights[f"{name}.weight".lstrip(".")] = module.weight
    return weights


def _is_linear_written_out(module: nn.Module) -> bool:
    """Whether this is a family's own subclass of `nn.Linear` that computes the same, as Falcon's layers do."""
    if not isinstance(module, nn.Linear) or not type(module).__module__.startswith("transformers"):
        return False
    if {name for name, _ in module.named_parameters()} - {"weight", "bias"}:
        return False
    with outside_the_step():
        weight = random_values(6, 4)
        bias = random_values(6)
        input = random_values(2, 3, 4)

        def output_in(dtype: torch.dtype) -> Any:
            small = copy.copy(module)
            vars(small).update(weight=weight.to(dtype), bias=bias.to(dtype))
            return outcome_of(type(module).forward, small, input.to(dtype))

        keeps_dtype = getattr(output_in(torch.bfloat16), "dtype", None) == torch.bfloat16
        return keeps_dtype and agrees_elementwise(output_in(torch.float32), input @ weight.T + bias)


def _check_tensor_parallel_layer(name: str, layer: nn.Module, blocks: list[nn.Module]) -> None:
    """Outside the blocks, tensor parallelism puts its collectives in the layer's forward method, which is replaced."""
    if "forward" not in vars(layer):
        return
    if not any(layer in set(block.modules()) for block in blocks):
        raise RecipeError(
            f"{name} lies outside the model's blocks, where a quantized layer cannot be summed over tensor ranks. "
            "Add it to quantization.skip."
        )


def _quantized_forward(layout: QuantizedLayout, plain: Forward, is_transposed: bool) -> Forward:
    def forward(layer: Any, input: Tensor) -> Tensor:
        if layer.weight.is_floating_point():  # The weight has not been placed yet.
            return plain(layer, input)
        input = input.to(matmul_dtype(input.device.type, input.dtype))
        output = quantized_linear(input, layer.weight, layout, is_transposed)
        if layer.bias is None:
            return output
        return output + layer.bias.to(output.dtype)

    return forward


def _stay_quantized(layer: Any, forward: Forward) -> None:
    """Keeps the layer working after the run has closed. Its weight is not decoded then, since that may not fit."""
    if not layer.weight.is_floating_point():
        layer.forward = MethodType(forward, layer)


@contextmanager
def _explaining_direct_reads(option_name: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _ERRORS_OF_A_DIRECT_READ.search(str(error)):
            raise
        raise RecipeError(
            f"{first_line(error)[:160]}\nIf the model reads a layer's weight without calling the layer, "
            f"quantization={option_name} cannot quantize that one. Name it in quantization.skip=[...]."
        ) from error
