"""Where a model can be cut for a pipeline, and what then has to cross each cut.

The model is seen as a sequence of calls of its layers, which tracing/layers.py records. A cut at n lies before call n.
For a GPT whose calls are wte, wpe, h.0, h.1, ln_f and lm_head:

    a cut at 3 is crossed by the output of h.0
    a cut at 2 is crossed by the outputs of both wte and wpe, since their sum is computed outside any layer
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from optforge.errors import RecipeError, suggest
from optforge.runtime import private
from optforge.runtime.trees import tensors_in
from optforge.tracing.layers import LayerTrace


class Value(NamedTuple):
    """One tensor in the output of a call."""

    call: int
    place: int  # It counts the tensors of that output.


def find_layers(model: nn.Module, blocks: Iterable[nn.Module], split_points: Iterable[str]) -> list[str]:
    """Returns the names of the layers, between which the model may be cut.

    They are the blocks, the modules in `split_points`, and the outermost other modules that have weights or state.
    """
    modules = dict(model.named_modules())
    names = {module: name for name, module in modules.items()}
    blocks = set(blocks)
    wanted = set(blocks)
    for name in split_points:
        if not name or name not in modules:
            raise RecipeError(f"pipeline.split_points: the model has no module '{name}'. {suggest(name, modules)}")
        wanted.add(modules[name])

    def layers_inside(parent: nn.Module) -> Iterator[str]:
        for child in parent.children():
            holds_wanted = any(module in wanted for module in child.modules() if module is not child)
            is_container = type(child).forward is nn.Module.forward
            if child not in blocks and (holds_wanted or is_container):
                yield from layers_inside(child)
            elif child in wanted or list(child.parameters()) or private.stored_buffers(child):
                yield names[child]

    return list(dict.fromkeys(layers_inside(model)))


def values_crossing(trace: LayerTrace, cut: int) -> list[Value]:
    """Returns what the calls before the cut send to those after it. Refuses a cut that anything else crosses."""
    needed_before = {source for call in trace.calls[:cut] for source in call.needs}
    needed_after = {source for call in (*trace.calls[cut:], trace.result) for source in call.needs}

    def refusal(problem: str) -> RecipeError:
        return RecipeError(f"The model cannot be cut before {trace.calls[cut].name}: {problem}.")

    leaking_calls = [source.key for source in needed_after if source.kind == "inside" and source.key < cut]
    if leaking_calls:
        name = trace.calls[min(leaking_calls)].name
        raise refusal(f"a value from inside {name}, which it does not return, is used later")
    if any(source.kind == "random" for source in needed_before & needed_after):
        raise refusal("both sides use one random draw")

    outputs = [Value(*source.key) for source in needed_after if source.kind == "output"]
    values = sorted(value for value in outputs if value.call < cut)
    for value in values:
        tensor = traced_tensor(trace, value)
        if not tensor.is_floating_point():
            raise refusal(f"{trace.calls[value.call].name} returns a tensor of {tensor.dtype} that is used later")
    return values


def traced_tensor(trace: LayerTrace, value: Value) -> Tensor:
    """Returns a meta tensor with the value's shape and dtype."""
    return tensors_in(trace.calls[value.call].output)[value.place]


def weights_read(trace: LayerTrace, first: int, end: int) -> set[str]:
    """Returns the names of the weights that the calls from `first` up to `end` read.

    What the model does after its last layer counts towards that layer.
    """
    calls = trace.calls[first:end]
    if end == len(trace.calls):
        calls = [*calls, trace.result]
    return {source.key for call in calls for source in call.needs if source.kind == "weight"}


def weights_read_outside_their_layer(trace: LayerTrace) -> set[str]:
    """Returns the names of the weights that are read where FSDP2 would not have gathered them with their layer."""
    names = set()
    for call in (*trace.calls, trace.result):
        for source in call.needs:
            if source.kind == "weight" and not (call.name and source.key.startswith(f"{call.name}.")):
                names.add(source.key)
    return names
