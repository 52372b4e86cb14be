"""fusion.gated_mlp: every layer that computes `down(activation(gate(x)) * up(x))` runs its middle as kernels/gated.py.

The parity check needs no weights. Each projection is replaced by a stand-in that notes its input and returns random
numbers. The layer is a gated MLP if the first stand-ins got `x`, the last got the gated product of their numbers, and
the layer returns what the last returned. The projections are still called as modules, so their hooks and adapters work.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.kernels import private
from optforge.kernels.gated import ACTIVATIONS, gated_activation, plain_gated_activation
from optforge.techniques.blocks import CONTAINERS
from optforge.techniques.fusions.layers import replaceable
from optforge.techniques.fusions.layers.peft_layers import base_layer_of, is_lora_linear
from optforge.techniques.patches import Forward
from optforge.techniques.technique import Transformed
from optforge.tracing.parity import agrees_elementwise, outcome_of, random_values

_FEWEST_VALUES = 512  # Each stand-in returns at least this many random numbers.
_ITSELF = ""  # The key of the layer's own settings, beside those of its children.


class _GatedMlp(NamedTuple):
    """What a layer was found to compute."""

    first: tuple[str, ...]  # The names of the one or two projections of `x`, in the order in which it calls them.
    gate_is_first: bool
    activation: str
    down: str


class _Observed(NamedTuple):
    """One call of a layer whose projections are stand-ins."""

    inputs: Tensor
    got: dict[str, Tensor]  # The input of each projection, in the order of their calls.
    gave: dict[str, Tensor]  # What each one returned.
    result: Tensor


class _Sizes(NamedTuple):
    inputs: int
    outputs: int


class _StandIn(nn.Module):
    """Takes a projection's place in the parity check. It notes its input in `calls`, and returns `output`."""

    def __init__(self, name: str, output: Tensor, calls: list[tuple[str, Tensor]]) -> None:
        super().__init__()
        self.name = name
        self.output = output
        self.calls = calls

    def forward(self, inputs: Tensor) -> Tensor:
        self.calls.append((self.name, inputs.clone()))
        return self.output.clone()


def fuse_gated_mlps(target: Transformed) -> None:
    """Patches each layer that passes the parity check, and notes why others that look like a gated MLP do not."""
    forwards: dict[tuple[Any, ...], Forward | None] = {}  # Layers of one kind share one check.
    for module, note_not_fused in replaceable.layers_of(target):
        if not _looks_gated(module):
            continue
        name = type(module).__name__
        replaced = {_ITSELF: module, **_skipped_children(module)}
        reasons = [reason for reason in map(replaceable.cannot_be_replaced, replaced.values()) if reason]
        if reasons:
            note_not_fused("gated_mlp", f"{name} {reasons[0]}")
            continue

        settings = {key: replaceable.settings_of(each) for key, each in replaced.items()}
        kind = _kind_of(module, settings)
        if kind not in forwards:
            with private.outside_the_step():
                found = _parity_check(module)
            forwards[kind] = None if found is None else _fused_forward(module, found, settings, target)

        forward = forwards[kind]
        if forward is None:
            note_not_fused("gated_mlp", f"{name} computes something other than SwiGLU or GeGLU with tanh")
            continue
        target.patches.set_forward(module, forward)
        target.note_fusion("gated_mlp")


def _kind_of(module: nn.Module, settings: dict[str, replaceable.Settings]) -> tuple[Any, ...]:
    """Returns a key that is equal for layers that compute the same, given the same weights."""
    child_types = tuple(type(child) for child in _skipped_children(module).values())
    sizes = tuple((name, _sizes(child)) for name, child in _projections(module).items())
    functions = tuple(id(value) for value in vars(module).values() if callable(value))  # Such as `F.silu`.
    return type(module), child_types, tuple(settings.items()), sizes, functions


def _sizes(projection: Any) -> _Sizes:
    return _Sizes(projection.in_features, projection.out_features)


def _projections(module: nn.Module) -> dict[str, nn.Module]:
    children = module.named_children()
    return {name: child for name, child in children if hasattr(child, "in_features") and hasattr(child, "out_features")}


def _skipped_children(module: nn.Module) -> dict[str, nn.Module]:
    """Returns the children that a fused layer does not call: the activation and any dropout."""
    projections = _projections(module)
    return {name: child for name, child in module.named_children() if name not in projections}


def _looks_gated(module: nn.Module) -> bool:
    """Whether its only weights are projections, and one of them takes half as many features as the others give."""
    sizes = [_sizes(child) for child in _projections(module).values()]
    if len(sizes) not in (2, 3) or isinstance(module, CONTAINERS):
        return False
    others: list[object] = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    for child in _skipped_children(module).values():
        others += [*child.parameters(), *child.buffers(), *child.children()]
    if others or not replaceable.takes_one_input(module):
        return False
    all_outputs = sum(each.outputs for each in sizes)
    return any(2 * down.inputs == all_outputs - down.outputs for down in sizes)


def _parity_check(module: nn.Module) -> _GatedMlp | None:
    """Returns what the layer computes, if that is one gated MLP in both modes and it keeps a half-precision dtype."""
    found = {_form_of(_observe(module, training, torch.float32)) for training in (True, False)}
    if len(found) > 1:
        return None
    for dtype in (torch.bfloat16, torch.float16):
        seen = _observe(module, True, dtype)
        if seen is None or any(tensor.dtype != dtype for tensor in (seen.result, *seen.got.values())):
            return None
    return found.pop()


def _observe(module: nn.Module, training: bool, dtype: torch.dtype) -> _Observed | None:
    """Runs a copy of the layer with stand-ins. Returns None unless it calls each one once and returns a tensor."""
    sizes = {name: _sizes(child) for name, child in _projections(module).items()}
    tokens = math.ceil(_FEWEST_VALUES / min(each.outputs for each in sizes.values()))
    gave = {}
    for number, name in enumerate(sizes):
        values = random_values(len(sizes), 2, tokens, sizes[name].outputs)[number]
        values[1] *= 1000  # The second sample is so large that a clamp would show.
        gave[name] = values.to(dtype)

    calls: list[tuple[str, Tensor]] = []
    parts: dict[str, nn.Module] = {name: _StandIn(name, output, calls) for name, output in gave.items()}
    parts |= {name: private.copy_with(child, {}) for name, child in _skipped_children(module).items()}
    copy = private.copy_with(module, parts).train(training)

    width = min(each.inputs for each in sizes.values())
    inputs = random_values(2, tokens, width).to(dtype)
    result = outcome_of(copy.forward, inputs.clone())
    if not isinstance(result, Tensor) or sorted(name for name, _ in calls) != sorted(sizes):
        return None
    return _Observed(inputs, dict(calls), gave, result)


def _form_of(seen: _Observed | None) -> _GatedMlp | None:
    """Returns the gated MLP that explains what was seen, if one does."""
    if seen is None:
        return None
    *first, down = seen.got
    if not agrees_elementwise(seen.result, seen.gave[down]):
        return None
    if not all(agrees_elementwise(seen.got[name], seen.inputs) for name in first):
        return None
    middle = seen.got[down]
    for gate_is_first in (True, False):
        gate, up = _gate_and_up([seen.gave[name] for name in first], gate_is_first)
        if not gate.shape == up.shape == middle.shape:
            return None
        for activation, function in ACTIVATIONS.items():
            if agrees_elementwise(middle / up, function(gate)):
                return _GatedMlp(tuple(first), gate_is_first, activation, down)
    return None


def _gate_and_up(outputs: list[Tensor], gate_is_first: bool) -> list[Tensor]:
    """Takes the outputs of two projections, or of one that gives both halves."""
    first, second = outputs[0].chunk(2, -1) if len(outputs) == 1 else outputs
    return [first, second] if gate_is_first else [second, first]


def _fused_forward(
    example: nn.Module, mlp: _GatedMlp, settings: dict[str, replaceable.Settings], target: Transformed
) -> Forward:
    """Returns the forward method for layers like `example`. A call that differs from the check runs their own."""
    plain = type(example).forward
    skipped_types = {name: type(child) for name, child in _skipped_children(example).items()}
    note_not_fused = target.note_not_fused

    def is_as_checked(module: nn.Module) -> bool:
        for name, kind in skipped_types.items():
            child = getattr(module, name)
            if private.has_hooks(child):
                note_not_fused("gated_mlp", f"{type(module).__name__}.{name} has hooks, so it has to be called")
                return False
            if type(child) is not kind or not replaceable.has_settings(child, settings[name]):
                return False
        return replaceable.has_settings(module, settings[_ITSELF])

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not replaceable.takes_kernels(args[0]) or not is_as_checked(module):
            return plain(module, *args, **kwargs)
        layers = [getattr(module, name) for name in mlp.first]
        outputs = [layer(args[0]) for layer in layers]
        if not mlp.gate_is_first:
            outputs = _gate_and_up(outputs, gate_is_first=False)
        if replaceable.takes_kernels(*outputs) and len({(each.shape, each.dtype) for each in outputs}) == 1:
            may_overwrite = all(_keeps_no_output(layer) for layer in layers)
            middle = gated_activation(outputs, mlp.activation, may_overwrite)
        else:
            middle = plain_gated_activation(outputs, mlp.activation)
        return getattr(module, mlp.down)(middle)

    return forward


def _keeps_no_output(layer: nn.Module) -> bool:
    """Whether nobody else has what this projection returned, so that its gradient may be written over it."""
    if is_lora_linear(layer):
        return not private.has_hooks(layer) and _keeps_no_output(base_layer_of(layer))
    return type(layer) is nn.Linear and not private.has_hooks(layer)
