"""precision=fp8: the blocks' linear layers multiply in float8, by torchao's kernels and with its dynamic scales."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.recipe.options.precision import Precision
from optforge.runtime.quiet import no_logging
from optforge.techniques.experts import is_experts
from optforge.techniques.technique import Float8Layers, Technique, Transformed
from optforge.tracing.operator_costs import Float8Casts
from optforge.tracing.trace import Event, StepTrace
from optforge.tracing.traced_step import TracedStep

_MULTIPLE = 16  # of both sizes of a weight, for the kernels


def torchao_float8() -> Any:
    with no_logging():
        import torchao.float8

    return torchao.float8


def bias_of(layer: Any) -> Tensor | None:
    """Tensor ranks whose outputs are summed each add their share."""
    share = getattr(layer, "bias_share", 1)
    return layer.bias if layer.bias is None or share == 1 else layer.bias * share


def _apply(target: Transformed) -> None:
    settings, on_cpu = target.recipe.precision, target.device.type == "cpu"
    if not (settings.in_float8 and target.optimizer):
        return
    float8 = torchao_float8()
    config = float8.Float8LinearConfig.from_recipe_name(settings.scaling)
    config = replace(config, emulate=on_cpu, pad_inner_dim=True)  # the tokens are the inner size of one product
    example = float8.float8_linear.Float8Linear(_MULTIPLE, _MULTIPLE, device="meta", config=config)
    found = target.float8 = Float8Layers(config, example.linear_mm_config)
    in_blocks = {module for block in target.blocks or [target.model] for module in block.modules()}
    product = float8.float8_linear.matmul_with_hp_or_float8_args
    forward = functools.partial(_forward, product, found.matmul_config, config)
    for name, module in target.model.named_modules():
        if module not in in_blocks or not (isinstance(module, nn.Linear) or is_experts(module)):
            continue
        is_plain = type(module).forward is nn.Linear.forward and f"{name}.weight" not in target.quantized
        shape = target.own_shape(f"{name}.weight") if is_plain and ".lora_" not in name else (1, 1)
        if not _suits(settings, shape, not on_cpu):
            found.in_bf16.append(name)
        else:
            found.layers[name] = module  # type: ignore[assignment]
            target.patches.set_forward(module, lambda layer, input: forward(layer, input))
    if not found.layers:
        raise _none_suits(type(target.model).__name__)
    if on_cpu:
        warnings.warn("On a CPU, precision=fp8 is emulated: it rounds as a GPU does, and is slower.", stacklevel=2)


def _cost(traced: TracedStep, settings: Precision, on_gpu: bool) -> TracedStep:
    """The trace is of bf16. A product is a layer's if two of its three sizes are those of the layer's weight."""
    if not (settings.in_float8 and on_gpu):
        return traced
    trace = traced.trace
    weights = [trace.weights[name] for names in trace.blocks.values() for name in names if ".lora_" not in name]
    shapes = {(each.rows, each.numel // each.rows) for each in weights or trace.weights.values() if each.rows}
    shapes = {shape for shape in shapes if _suits(settings, shape, on_gpu)}
    if not shapes:
        raise _none_suits("this model")
    marked = (("float8", Float8Casts(settings.scales_by_row)),)

    def in_float8(event: Event) -> Event:
        if event.op.base not in ("mm", "addmm") or (trace.blocks and trace.calls[event.call] not in trace.blocks):
            return event
        (rows, depth), (_, columns) = (spec.shape for spec in event.op.inputs[-2:])
        of_gradients = [(depth, columns), (rows, columns), (columns, rows)] if event.phase == "backward" else []
        is_own = not shapes.isdisjoint([(columns, depth), *of_gradients[: 0 if event.recomputed else None]])
        return replace(event, op=event.op._replace(kwargs=marked)) if is_own else event

    trace = _without_saved_casts(replace(trace, events=[*map(in_float8, trace.events)]))
    return replace(traced, trace=trace, gathered_share=1 if settings.scales_by_row else 0.5, costs={})


def _without_saved_casts(trace: StepTrace) -> StepTrace:
    """A bf16 layer saves the cast of its weight for the backward pass. A float8 layer casts the weight again."""
    last_uses: dict[int, int] = {}  # for each cast, the place of the forward product that reads it
    for place, event in enumerate(trace.events):
        is_forward = event.phase == "forward" or event.recomputed
        if is_forward and "float8" in dict(event.op.kwargs):
            weight = event.reads[-1]
            if trace.buffers[weight].role in ("activations", "temporaries"):
                last_uses[weight] = place

    events = [replace(event, freed=[each for each in event.freed if each not in last_uses]) for event in trace.events]
    buffers = list(trace.buffers)
    for cast, place in last_uses.items():
        events[place].freed.append(cast)
        buffers[cast] = replace(buffers[cast], role="temporaries")
    return replace(trace, events=events, buffers=buffers)


def _suits(settings: Precision, shape: Sequence[int], on_gpu: bool) -> bool:
    divides = not (shape[0] % _MULTIPLE or shape[1] % _MULTIPLE)
    return divides and settings.gains_from_float8(shape[0], shape[1], on_gpu)


def _none_suits(name: str) -> RecipeError:
    return RecipeError(
        f"No linear layer of {name} is large enough to gain from precision=fp8, with sizes "
        f"that divide by {_MULTIPLE}. Use precision=bf16, or lower precision.min_width."
    )


FLOAT8 = Technique("precision", _apply, _cost)


def _forward(product: Any, matmul_config: Any, config: Any, layer: nn.Linear, input: Tensor) -> Tensor:
    with torch.autocast(input.device.type, enabled=False):
        output = product.apply(input.to(torch.bfloat16), layer.weight.t(), matmul_config, config)
    bias = bias_of(layer)
    return output if bias is None else output + bias.to(output.dtype)
