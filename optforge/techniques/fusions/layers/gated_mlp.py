"""fusion.gated_mlp: every layer that computes `down(activation(gate(x)) * up(x))` runs its middle as kernels/gated.py.

The parity check needs no weights. Each projection is replaced by a stand-in that notes its input and returns random
numbers. The layer is a gated MLP if the first stand-ins got `x`, the last got the gated product of their numbers, and
the layer returns what the last returned. The projections are still called as modules, so their hooks and adapters work.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.kernels import private
from optforge.kernels.gated import ACTIVATIONS, gated_activation, plain_gated_activation
from optforge.techniques.fusions.layers import parity
from optforge.techniques.fusions.layers.peft_layers import is_lora_linear
from optforge.techniques.patches import Forward
from optforge.techniques.technique import Transformed

_FEWEST_VALUES = 512


class _GatedMlp(NamedTuple):
    """What a layer was found to compute."""

    first: tuple[str, ...]  # the names of the one or two projections of `x`, in the order in which it calls them
    gate_is_first: bool
    activation: str
    down: str


class _Observed(NamedTuple):
    """One call of a layer whose projections are stand-ins."""

    inputs: Tensor
    got: dict[str, Tensor]  # by each projection, in the order of their calls
    gave: dict[str, Tensor]
    result: Tensor


class _StandIn(nn.Module):
    def __init__(self, name: str, output: Tensor, calls: list[tuple[str, Tensor]]) -> None:
        super().__init__()
        self.name = name
        self.output = output
        self.calls = calls

    def forward(self, inputs: Tensor) -> Tensor:
        self.calls.append((self.name, inputs.clone()))
        return self.output.clone()


def fuse_gated_mlps(target: Transformed) -> None:
    forwards: dict[Any, Forward | None] = {}  # layers that are alike share one check
    for module in filter(_looks_gated, target.model.modules()):
        name = type(module).__name__
        skipped = _skipped_children(module)
        reasons = [parity.cannot_be_replaced(each) for each in (module, *skipped.values())]
        if reason := next(filter(None, reasons), None):
            target.note_not_fused("gated_mlp", f"{name} {reason}")
            continue
        settings = {key: parity.settings_of(each) for key, each in {"": module, **skipped}.items()}
        sizes = [(key, _sizes(child)) for key, child in _projections(module).items()]
        functions = [value for value in vars(module).values() if callable(value)]
        kind = type(module), *map(type, skipped.values()), *settings.items(), *sizes, *map(id, functions)
        if kind not in forwards:
            with private.outside_the_step():
                found = _parity_check(module)
            forwards[kind] = found and _fused_forward(module, found, settings, target)
        forward = forwards[kind]
        if forward is None:
            target.note_not_fused("gated_mlp", f"{name} computes something other than SwiGLU or GeGLU with tanh")
            continue
        target.patches.set_forward(module, forward)
        target.note_fusion("gated_mlp")


def _sizes(projection: Any) -> tuple[int, int]:
    return projection.in_features, projection.out_features


def _projections(module: nn.Module) -> dict[str, nn.Module]:
    children = module.named_children()
    return {name: child for name, child in children if hasattr(child, "in_features") and hasattr(child, "out_features")}


def _skipped_children(module: nn.Module) -> dict[str, nn.Module]:
    """The activation and any dropout, which a fused layer does not call."""
    projections = _projections(module)
    return {name: child for name, child in module.named_children() if name not in projections}


def _looks_gated(module: nn.Module) -> bool:
    """Its only weights are projections, and one of them takes half as many features as the others give."""
    sizes = [_sizes(child) for child in _projections(module).values()]
    if len(sizes) not in (2, 3) or isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return False
    others: list[object] = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    for child in _skipped_children(module).values():
        others += [*child.parameters(), *child.buffers(), *child.children()]
    if others or not parity.takes_one_input(module):
        return False
    outputs = sum(size[1] for size in sizes)
    return any(2 * inner == outputs - own_outputs for inner, own_outputs in sizes)


def _parity_check(module: nn.Module) -> _GatedMlp | None:
    found = {_form_of(_observe(module, training, torch.float32)) for training in (True, False)}
    if len(found) > 1:
        return None
    for dtype in (torch.bfloat16, torch.float16):
        seen = _observe(module, True, dtype)
        if seen is None or any(tensor.dtype != dtype for tensor in (seen.result, *seen.got.values())):
            return None
    return found.pop()


def _observe(module: nn.Module, training: bool, dtype: torch.dtype) -> _Observed | None:
    """None unless the layer calls each projection once, and returns a tensor."""
    sizes = {name: _sizes(child) for name, child in _projections(module).items()}
    tokens = -(-_FEWEST_VALUES // min(outputs for _, outputs in sizes.values()))
    gave = {}
    for number, (name, (_, width)) in enumerate(sizes.items()):
        values = parity.random_values(len(sizes), 2, tokens, width)[number]
        values[1] *= 1000  # so that a clamp shows
        gave[name] = values.to(dtype)
    calls: list[tuple[str, Tensor]] = []
    parts: dict[str, nn.Module] = {name: _StandIn(name, output, calls) for name, output in gave.items()}
    parts |= {name: private.copy_with(child, {}) for name, child in _skipped_children(module).items()}
    copy = private.copy_with(module, parts).train(training)
    inputs = parity.random_values(2, tokens, min(inner for inner, _ in sizes.values())).to(dtype)
    result = parity.outcome_of(copy.forward, inputs.clone())
    if not isinstance(result, Tensor) or sorted(name for name, _ in calls) != sorted(sizes):
        return None
    return _Observed(inputs, dict(calls), gave, result)


def _form_of(seen: _Observed | None) -> _GatedMlp | None:
    if seen is None:
        return None
    *first, down = seen.got
    if not parity.agree(seen.result, seen.gave[down]):
        return None
    if not all(parity.agree(seen.got[name], seen.inputs) for name in first):
        return None
    middle = seen.got[down]
    for gate_is_first in (True, False):
        gate, up = _gate_and_up([seen.gave[name] for name in first], gate_is_first)
        if not gate.shape == up.shape == middle.shape:
            return None
        for activation, function in ACTIVATIONS.items():
            if parity.agree(middle / up, function(gate)):
                return _GatedMlp(tuple(first), gate_is_first, activation, down)
    return None


def _gate_and_up(outputs: list[Tensor], gate_is_first: bool) -> list[Tensor]:
    both = list(outputs[0].chunk(2, -1)) if len(outputs) == 1 else outputs
    return both if gate_is_first else both[::-1]


def _fused_forward(
    example: nn.Module, mlp: _GatedMlp, settings: dict[str, parity.Settings], target: Transformed
) -> Forward:
    plain = type(example).forward
    skipped_types = {name: type(child) for name, child in _skipped_children(example).items()}
    note_not_fused = target.note_not_fused

    def is_as_checked(module: nn.Module) -> bool:
        for name, kind in skipped_types.items():
            child = getattr(module, name)
            if private.has_hooks(child):
                note_not_fused("gated_mlp", f"{type(module).__name__}.{name} has hooks, so it has to be called")
                return False
            if type(child) is not kind or not parity.has_settings(child, settings[name]):
                return False
        return parity.has_settings(module, settings[""])

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not parity.takes_kernels(args[0]) or not is_as_checked(module):
            return plain(module, *args, **kwargs)
        layers = [getattr(module, name) for name in mlp.first]
        outputs = [layer(args[0]) for layer in layers]
        if not mlp.gate_is_first:
            outputs = _gate_and_up(outputs, gate_is_first=False)
        if parity.takes_kernels(*outputs) and len({(each.shape, each.dtype) for each in outputs}) == 1:
            middle = gated_activation(outputs, mlp.activation, all(map(_keeps_no_output, layers)))
        else:
            middle = plain_gated_activation(outputs, mlp.activation)
        return getattr(module, mlp.down)(middle)

    return forward


def _keeps_no_output(layer: Any) -> bool:
    """Whether nobody else has what this projection returned, so that its gradient may be written over it."""
    if is_lora_linear(layer):
        return not private.has_hooks(layer) and _keeps_no_output(layer.base_layer)
    return type(layer) is nn.Linear and not private.has_hooks(layer)
