"""Runs a model on fake weights, to learn what each of its layers costs and which values it depends on."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from optforge.runtime import private
from optforge.runtime.randomness import random_state, set_random_state
from optforge.runtime.trees import as_arguments, map_tensors, tensors_in


class Source(NamedTuple):
    """Where a value comes from, as far as the inputs alone do not give it."""

    kind: str  # "weight", "output" of a call, "inside" a call, or a "random" draw between calls
    key: Any


@dataclass
class Call:
    """One call of a layer. What runs between two layers counts towards the second."""

    name: str
    needs: set[Source] = field(default_factory=set)
    output: Any = None  # with meta tensors
    flops: int = 0  # of the forward pass, as are the bytes
    moved_bytes: int = 0
    input_bytes: int = 0
    saved_bytes: int = 0  # kept for the backward pass
    matmul_bytes: int = 0


@dataclass
class Trace:
    calls: list[Call]
    result: Call  # what follows the last layer, up to the model's output
    changed_buffers: list[str]  # by code that is in no layer


class Skeleton:
    """A copy of a model with fake weights. What does not depend on them, such as a mask, is really computed."""

    def __init__(self, model: nn.Module, casts: dict[int, torch.dtype], device: torch.device) -> None:
        self.original, self.device = model, device
        stand_ins: dict[int, Any] = {}
        with private.fake_tensor_mode():
            for tensor in (*model.parameters(), *(buffer for buffer in model.buffers() if buffer.is_meta)):
                fake = torch.empty(tensor.shape, dtype=casts.get(id(tensor), tensor.dtype), device=device)
                is_weight = isinstance(tensor, nn.Parameter)
                stand_ins[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if is_weight else fake
        stand_ins |= {id(b): b.to(device, copy=True) for b in model.buffers() if not b.is_meta}
        self.model = copy.deepcopy(model, stand_ins)

    def trace(self, layers: Sequence[str], inputs: Any, autocast: Callable[[], AbstractContextManager[Any]]) -> Trace:
        for name, module in self.model.named_modules():
            module.training = self.original.get_submodule(name).training
        recorder = _Recorder(self.model)
        modules = {name: self.model.get_submodule(name) for name in layers}
        forwards = {name: vars(module).get("forward") for name, module in modules.items()}
        inside = {module for layer in modules.values() for module in layer.modules()}
        between = {slot: getattr(*slot) for slot in private.stored_buffers(self.model) if slot[0] not in inside}
        for name, module in modules.items():
            module.forward = recorder.around(name, module, module.forward)
        args, kwargs = as_arguments(map_tensors(torch.clone, inputs))
        before = random_state(self.device)
        try:
            with (
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(recorder.note_saved, lambda _: torch.empty(0)),
                autocast(),
                recorder,
            ):
                output = self.model(*args, **kwargs)
        finally:
            set_random_state(before, self.device)
            for name, module in modules.items():
                vars(module).pop("forward") if forwards[name] is None else setattr(module, "forward", forwards[name])
        result = recorder.current
        result.needs, result.output = recorder.sources_of(tensors_in(output)), map_tensors(_on_meta, output)
        replaced = [name for (owner, name), old in between.items() if getattr(owner, name) is not old]
        return Trace(recorder.calls, result, [*recorder.changed_buffers, *replaced])


class _Recorder(private.TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.current = Call("")
        self.changed_buffers: list[str] = []
        self._in_layer = False
        self._sources = {w.untyped_storage(): {Source("weight", name)} for name, w in model.named_parameters()}
        self._buffers = {getattr(*slot).untyped_storage(): slot[1] for slot in private.stored_buffers(model)}
        self._saved = {*self._sources, *self._buffers}
        self._draws = 0

    def sources_of(self, tensors: Iterable[Tensor]) -> set[Source]:
        return {source for tensor in tensors for source in self._sources.get(tensor.untyped_storage(), ())}

    def around(self, name: str, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if self._in_layer:
                return forward(*args, **kwargs)
            call, index, self._in_layer = self.current, len(self.calls), True
            call.name, call.input_bytes = name, sum(tensor.nbytes for tensor in tensors_in((args, kwargs)))
            if private.stored_buffers(module):  # BatchNorm does not declare that it writes its statistics
                call.needs |= {Source("inside", n) for n, earlier in enumerate(self.calls) if earlier.name == name}
            output = forward(*args, **kwargs)
            moved = call.moved_bytes
            output = map_tensors(torch.clone, output)  # so that it is never the same memory as an input
            for position, tensor in enumerate(tensors_in(output)):
                self._sources[tensor.untyped_storage()] = {Source("output", (index, position))}
            call.needs.discard(Source("inside", index))
            call.output, call.moved_bytes = map_tensors(_on_meta, output), moved
            self.calls.append(call)
            self.current, self._in_layer = Call(""), False
            return output

        return recorded

    def note_saved(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._saved:
            self._saved.add(storage)
            self.current.saved_bytes += storage.nbytes()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if not (outputs := tensors_in(result)):
            return result
        inputs, written = tensors_in((args, kwargs)), tensors_in(private.written_arguments(operator, args, kwargs))
        read = {tensor.untyped_storage() for tensor in inputs}
        made = [tensor for tensor in outputs if tensor.untyped_storage() not in read]
        sources = self.sources_of(inputs)
        if self._in_layer:
            self.current.needs |= sources
            sources = {Source("inside", len(self.calls))}
        else:
            self.changed_buffers += [name for t in written if (name := self._buffers.get(t.untyped_storage()))]
            if torch.Tag.nondeterministic_seeded in operator.tags:
                self._draws += 1
                sources.add(Source("random", self._draws))
        for tensor in (*made, *written):
            self._sources.setdefault(tensor.untyped_storage(), set()).update(sources)
        if made or written:
            flops = _flops(operator, args, kwargs, result)
            self.current.flops += flops
            self.current.matmul_bytes += sum(tensor.nbytes for tensor in made) if flops else 0
            self.current.moved_bytes += 2 * sum(tensor.nbytes for tensor in (*made, *written))
        return result


def _flops(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if "scaled_dot_product" in operator.name():  # torch has no formula for a CPU's, and 2.11 none for grouped queries
        query, key, value = args[:3]
        return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    if (formula := flop_registry.get(operator.overloadpacket)) is not None:
        return formula(*args, **kwargs, out_val=result)
    if "rnn" in operator.name():  # nor for fused recurrent layers
        matrices = [tensor for tensor in tensors_in(args[1:3]) if tensor.ndim == 2]
        return 2 * math.prod(args[0].shape[:-1]) * sum(matrix.numel() for matrix in matrices)
    return 0


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
