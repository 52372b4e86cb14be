"""Frozen linear layers whose weight is packed, and is decoded for each product, forward and backward."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.errors import RecipeError, first_line
from optforge.kernels.dequantize import dequantize
from optforge.runtime.world import tracing_alone
from optforge.techniques.blocks import names_part
from optforge.techniques.huggingface import is_transposed_linear
from optforge.techniques.patches import Forward, forward_of
from optforge.techniques.quantization.quantized_weights import QuantizedLayout, torchao_quantization
from optforge.techniques.technique import Technique, Transformed

_ADAPTERS = re.compile(r"(^|\.)(lora_\w+|modules_to_save)\.")
_READS_PACKED = re.compile(r"\bChar\b|signed char|int8")


def quantized_layouts(model: nn.Module, settings: Any) -> dict[str, QuantizedLayout]:
    """By the name of each weight that `settings` quantizes. The vocabulary head and tied weights stay as they are."""
    if not settings.is_on:
        return {}
    uses = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    head = getattr(model, "get_output_embeddings", lambda: None)()
    layers: dict[str, Any] = {
        f"{name}.weight".lstrip("."): module
        for name, module in model.named_modules()
        if (type(module) is nn.Linear or is_transposed_linear(module)) and module is not head
    }
    for pattern in settings.skip:
        if not any(names_part(pattern, name) for name in layers):
            raise RecipeError(f"quantization.skip: '{pattern}' is part of no linear layer's name. Drop it.")
    found = {
        name: QuantizedLayout(4 if settings.in_4_bits else 8, layer.weight.shape[1], layer.weight.dtype)
        for name, layer in layers.items()
        if uses[layer.weight] == 1 and not layer.weight.requires_grad and layer.weight.is_floating_point()
        if not _ADAPTERS.search(name) and not any(names_part(pattern, name) for pattern in settings.skip)
    }
    if not found:
        raise RecipeError(
            f"quantization={settings.name} stores frozen linear weights, and this model has none. "
            "Add model.lora=16, freeze some layers, or use quantization=none."
        )
    if any("lora_magnitude_vector" in name for name, _ in model.named_parameters()):
        raise RecipeError(f"DoRA reads the weights that quantization={settings.name} packs. Drop use_dora.")
    return found


def _apply(target: Transformed) -> None:
    target.quantized = quantized_layouts(target.model, target.recipe.quantization)
    if not target.quantized:
        return
    if not tracing_alone.get():
        torchao_quantization()
    for name, packing in target.quantized.items():
        layer: Any = target.model.get_submodule(name.rpartition(".")[0])
        if (
            name in target.cuts
            and "forward" in vars(layer)
            and not any(layer in set(b.modules()) for b in target.blocks)
        ):
            raise RecipeError(
                f"{name} lies outside the model's blocks, where a quantized layer cannot be summed over tensor ranks. "
                f"Add it to quantization.skip."
            )
        forward = _forward_for(packing, forward_of(layer), is_transposed_linear(layer))
        target.patches.callback(_stay_packed, layer, forward)
        target.patches.set_forward(layer, forward)
        if not target.optimizer:  # or else it is packed as it is placed
            layer.weight.data = packing.encode(layer.weight, target.device)
    target.patches.scopes.append(functools.partial(_explaining, target.recipe.quantization.name))


QUANTIZATION = Technique("quantization", _apply)


def _stay_packed(layer: Any, forward: Forward) -> None:
    """After the run, when the whole weights may well not fit."""
    if not layer.weight.is_floating_point():
        layer.forward = MethodType(forward, layer)


def _forward_for(packing: QuantizedLayout, plain: Forward, is_transposed: bool) -> Forward:
    def forward(layer: Any, input: Tensor) -> Tensor:
        if layer.weight.is_floating_point():
            return plain(layer, input)
        kind = input.device.type
        input = input.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else input
        output = _Product.apply(input, layer.weight, packing.bits, packing.columns, not is_transposed)
        return output if layer.bias is None else output + layer.bias.to(output.dtype)

    return forward


def _product(inputs: Tensor, packed: Tensor, bits: int, columns: int, over_columns: bool) -> Tensor:
    weight = dequantize(packed, bits, columns, inputs.dtype)
    return F.linear(inputs, weight if over_columns else weight.t())


# One operator to the compiler, which would otherwise keep the decoded weight for the backward pass.
_opaque_product = torch.library.custom_op("optforge::packed_product", _product, mutates_args=())


@_opaque_product.register_fake
def _product_like(inputs: Tensor, packed: Tensor, bits: int, columns: int, over_columns: bool) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], packed.shape[0] if over_columns else columns)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed: Tensor, bits: int, columns: int, over_columns: bool) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.settings = bits, columns, not over_columns
        product = _opaque_product if torch.compiler.is_compiling() else _product
        return product(inputs, packed, bits, columns, over_columns)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        product = _opaque_product if torch.compiler.is_compiling() else _product
        return product(upstream, ctx.saved_tensors[0], *ctx.settings), None, None, None, None


@contextmanager
def _explaining(option: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _READS_PACKED.search(str(error)) and "shapes cannot be multiplied" not in str(error):
            raise
        raise RecipeError(
            f"{first_line(error)[:160]}\nIf the model reads a layer's weight without calling the layer, "
            f"quantization={option} cannot pack that one. Name it in quantization.skip=[...]."
        ) from error
