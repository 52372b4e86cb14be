"""What precision=fp8 does to an estimate.

The step is traced in bf16, and the matmuls that would run in float8 are marked afterwards. A trace does not say which
layer a matmul belongs to, so they are recognised by their sizes. A layer with a weight of (outputs, inputs) has three:

    forward                 (tokens, inputs)  @ (inputs, outputs)
    gradient of the input   (tokens, outputs) @ (outputs, inputs)
    gradient of the weight  (outputs, tokens) @ (tokens, inputs), or its transpose
"""

from dataclasses import replace

from optforge.recipe.options.precision import Precision
from optforge.techniques.huggingface import is_in_lora_adapter
from optforge.techniques.precision.float8_sizes import no_layer_suits, suits_float8
from optforge.tracing.operator_costs import Float8Casts
from optforge.tracing.trace import Event, StepTrace
from optforge.tracing.traced_step import TracedStep


def float8_step(traced: TracedStep, settings: Precision, on_gpu: bool) -> TracedStep:
    """Returns the traced step with its float8 matmuls marked, for the cost model to price."""
    if not settings.in_float8 or not on_gpu:
        return traced
    trace = traced.trace
    shapes = _float8_weight_shapes(trace, settings)
    if not shapes:
        raise no_layer_suits("this model")

    mark = (("float8", Float8Casts(settings.scales_by_row)),)
    events = []
    for event in trace.events:
        if _is_float8_matmul(event, trace, shapes):
            event = replace(event, op=event.op._replace(kwargs=mark))
        events.append(event)

    trace = _without_saved_casts(replace(trace, events=events))
    # With one scale for each weight, FSDP2 gathers it in float8, at half the bytes.
    gathered_share = 1 if settings.scales_by_row else 0.5
    return replace(traced, trace=trace, gathered_share=gathered_share, costs={})


def _float8_weight_shapes(trace: StepTrace, settings: Precision) -> set[tuple[int, int]]:
    """Returns the (outputs, inputs) of the weights that would be multiplied in float8."""
    names = [name for names in trace.blocks.values() for name in names if not is_in_lora_adapter(name)]
    shapes = set()
    for name in names or trace.weights:
        weight = trace.weights[name]
        if not weight.rows:
            continue
        inputs = weight.numel // weight.rows
        if suits_float8(settings, weight.rows, inputs, on_gpu=True):
            shapes.add((weight.rows, inputs))
    return shapes


def _is_float8_matmul(event: Event, trace: StepTrace, weight_shapes: set[tuple[int, int]]) -> bool:
    if event.op.base not in ("mm", "addmm"):
        return False
    if trace.blocks and trace.calls[event.call] not in trace.blocks:
        return False
    left, right = event.op.inputs[-2:]
    rows, depth = left.shape
    _, columns = right.shape
    possible_weights = [(columns, depth)]
    if event.phase == "backward" and not event.recomputed:
        possible_weights += [(depth, columns), (rows, columns), (columns, rows)]
    return not weight_shapes.isdisjoint(possible_weights)


def _without_saved_casts(trace: StepTrace) -> StepTrace:
    """Frees the cast of each weight right after its forward matmul.

    A bf16 layer saves that cast for the backward pass. A float8 layer casts the weight again instead.
    """
    last_reads: dict[int, int] = {}  # For each buffer that is a cast, the index of the matmul that reads it.
    for index, event in enumerate(trace.events):
        is_forward = event.phase == "forward" or event.recomputed
        if is_forward and "float8" in dict(event.op.kwargs):
            weight = event.reads[-1]
            if trace.buffers[weight].role in ("activations", "temporaries"):
                last_reads[weight] = index

    events = [replace(event, freed=[each for each in event.freed if each not in last_reads]) for event in trace.events]
    buffers = list(trace.buffers)
    for cast, index in last_reads.items():
        events[index].freed.append(cast)
        buffers[cast] = replace(buffers[cast], role="temporaries")
    return replace(trace, events=events, buffers=buffers)
