"""A record of one training step: each operator, and the memory that it takes and gives back."""

import bisect
import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from optforge.runtime import private
from optforge.tracing.operators import Op
from optforge.tracing.tracer import OperatorCall

Phase = Literal["forward", "backward", "update"]
Role = Literal["parameters", "gradients", "optimizer_state", "activations", "temporaries", "communication"]
_LAST_NODE = 2**63  # the nodes that store a gradient are numbered past this


@dataclass(slots=True)
class Buffer:
    nbytes: int
    role: Role = "temporaries"
    call: int | None = None  # None if it is there before the step
    weight: str | None = None  # that it is, or is the gradient, state or update of


@dataclass(slots=True)
class Event:
    op: Op
    phase: Phase
    call: int  # the call of a layer that it belongs to; what runs between two counts towards the second
    in_layer: bool
    reads: tuple[int, ...]
    made: tuple[int, ...]
    freed: list[int] = field(default_factory=list)  # before the next event
    finished: list[int] = field(default_factory=list)  # gradients that are complete after it
    recomputed: bool = False
    group: int | None = None  # the compiled kernel that it is part of

    @property
    def is_view(self) -> bool:
        return not (self.op.args or self.op.kwargs)


@dataclass(frozen=True)
class Weight:
    nbytes: int
    numel: int
    rows: int
    trainable: bool


@dataclass
class StepTrace:
    events: list[Event]
    buffers: list[Buffer]
    calls: list[str]  # the layers' names, and last "loss"
    weights: dict[str, Weight]
    blocks: dict[str, list[str]]  # the weights that each block alone has

    @functools.cached_property
    def segments(self) -> dict[Phase, list[tuple[int, list[Event]]]]:
        """Each phase as runs of events that belong to one call."""
        found: dict[Phase, list[tuple[int, list[Event]]]] = {"forward": [], "backward": [], "update": []}
        for (phase, call), events in itertools.groupby(self.events, lambda event: (event.phase, event.call)):
            found[phase].append((call, list(events)))
        return found

    @functools.cached_property
    def saved_bytes(self) -> Counter[int]:
        """The activations that each call keeps for the backward pass."""
        forward, saved = [event for event in self.events if event.phase == "forward"], Counter[int]()
        passing = {number for event in forward for number in event.freed}
        for event in forward:
            kept = (self.buffers[number] for number in event.made if number not in passing)
            saved[event.call] += sum(buffer.nbytes for buffer in kept if buffer.role == "activations")
        return saved


class Recorder:
    """Give `note` every operator call of one step."""

    def __init__(self, model: nn.Module, layers: Iterable[str]) -> None:
        self.model = model
        self.events: list[Event] = []
        self.buffers: list[Buffer] = []
        self.calls: list[str] = []
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._watchers: list[weakref.finalize] = []
        self._starts: list[int] = []  # the first autograd node inside each call
        self._ends: list[int] = []
        self._phase: Phase = "forward"
        self._call, self._in_layer = 0, False
        for name, weight in model.named_parameters():
            self._hold(weight, "parameters", name)
        for buffer in model.buffers():
            self._hold(buffer, "parameters", None)
        for name in layers:
            layer = model.get_submodule(name)
            layer.forward = self._around(name, layer.forward)

    def note(self, call: OperatorCall) -> None:
        self._advance()
        reads = tuple(self._number(tensor, None) for tensor in call.inputs if not tensor.is_meta)
        first_new = len(self.buffers)
        for tensor in call.outputs:
            if not tensor.is_meta:
                self._number(tensor, self._call)
        made = tuple(range(first_new, len(self.buffers)))
        if self._phase == "update":
            for number, source in zip(made, reads, strict=False):  # a foreach operator has an input for each output
                self.buffers[number].weight = self.buffers[source].weight
        self.events.append(Event(call.op, self._phase, self._call, self._in_layer, reads, made))
        if (
            self._phase == "forward"
            and not self._in_layer
            and len(self.events) > 1
            and all(_is_scalar(t) for t in call.outputs)
        ):
            self.events[-1].call = self.events[
                -2
            ].call  # a hook's stand-in for the layer's output, which frees its input
        self.events[-1].recomputed = self._phase == "backward" and torch.is_grad_enabled()

    def finish(self, optimizer: torch.optim.Optimizer, blocks: Iterable[nn.Module]) -> StepTrace:
        for watcher in self._watchers:
            watcher.detach()
        names: dict[Tensor, str] = {weight: name for name, weight in self.model.named_parameters()}
        for weight, state in optimizer.state.items():
            for value in state.values():
                if isinstance(value, Tensor) and value.ndim:
                    self._hold(value, "optimizer_state", names.get(weight))
        self._sum_gradients_in_place()
        self._mark_activations()
        self._mark_finished_gradients()
        weights = {n: Weight(w.nbytes, w.numel(), len(w) if w.ndim else 1, w.requires_grad) for w, n in names.items()}
        paths = [weight for _, weight in self.model.named_parameters(remove_duplicate=False)]
        shared = {weight for weight, count in Counter(paths).items() if count > 1}
        modules = {module: name for name, module in self.model.named_modules()}
        own = {modules[block]: [names[w] for w in block.parameters() if w not in shared] for block in blocks}
        return StepTrace(self.events, self.buffers, [*self.calls, "loss"], weights, own)

    def _around(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if self._in_layer or self._phase != "forward":
                return forward(*args, **kwargs)
            self.calls.append(name)
            self._starts.append(private.next_node_number())
            self._in_layer = True
            try:
                return forward(*args, **kwargs)
            finally:
                self._ends.append(private.next_node_number())
                self._call, self._in_layer = len(self.calls), False

        return recorded

    def _advance(self) -> None:
        node = private.running_node_number()
        if node is not None and node < _LAST_NODE:
            self._phase, self._call = "backward", bisect.bisect_right(self._ends, node)
            self._in_layer = self._call < len(self._starts) and node >= self._starts[self._call]
        elif node is None and self._phase == "backward":
            self._phase, self._call, self._in_layer = "update", len(self.calls), False
            for name, weight in self.model.named_parameters():
                if weight.grad is not None:
                    self._hold(weight.grad, "gradients", name)

    def _hold(self, tensor: Tensor, role: Role, weight: str | None) -> None:
        buffer = self.buffers[self._number(tensor, None)]
        buffer.role, buffer.weight = role, weight

    def _number(self, tensor: Tensor, call: int | None) -> int:
        storage = tensor.untyped_storage()
        if (number := self._numbers.get(storage)) is None:
            number = self._numbers[storage] = len(self.buffers)
            self.buffers.append(Buffer(storage.nbytes(), "activations" if call is None else "temporaries", call))
            self._watchers.append(weakref.finalize(storage, self._freed, number))
        return number

    def _freed(self, number: int) -> None:
        if self.events:
            self.events[-1].freed.append(number)

    def _sum_gradients_in_place(self) -> None:
        """Autograd adds into a gradient that nothing else holds, except while it is being traced."""
        same: dict[int, int] = {}
        for event in self.events:
            if same:
                event.reads = tuple(same.get(number, number) for number in event.reads)
                event.freed = [same.get(number, number) for number in event.freed]
            if event.phase == "backward" and event.op.name == "aten.add.Tensor" and not event.recomputed and event.made:
                old, new = event.reads[0], event.made[0]
                if old in event.freed and self.buffers[old].nbytes == self.buffers[new].nbytes:
                    same[new], event.made = old, ()
                    event.freed.remove(old)
                    self.buffers[old].role, self.buffers[old].weight = self.buffers[new].role, self.buffers[new].weight

    def _mark_activations(self) -> None:
        forward = [event for event in self.events if event.phase == "forward"]
        passing = {number for event in forward for number in event.freed}
        for number in {number for event in forward for number in event.made} - passing:
            if self.buffers[number].role == "temporaries":
                self.buffers[number].role = "activations"

    def _mark_finished_gradients(self) -> None:
        last: dict[int, Event] = {}
        for event in self.events:
            if event.phase == "backward":
                last |= {n: event for n in (*event.made, *event.reads) if self.buffers[n].role == "gradients"}
        for number, event in last.items():
            event.finished.append(number)


def _is_scalar(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() <= tensor.element_size()
