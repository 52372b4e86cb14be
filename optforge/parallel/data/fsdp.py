"""FSDP2: torch.distributed.fsdp.fully_shard."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from optforge.errors import RecipeError
from optforge.parallel.data import dtensors
from optforge.parallel.data.units import Unit, UnitBackend, zero_gradient
from optforge.parallel.optimizers import rebind
from optforge.parallel.shards import Shard
from optforge.parallel.sync.lockstep import Action
from optforge.runtime import private
from optforge.runtime.trees import map_tensors, tensors_in


class _Root(nn.Module):
    """FSDP's root. It runs the loss too, and shows FSDP the tensors in an output of any type."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> tuple[Callable[[], Any], list[Tensor]]:
        return _boxed(function())


def _boxed(output: Any) -> tuple[Callable[[], Any], list[Tensor]]:
    # FSDP hooks these tensors, and a hook on a view is lost if the view is later changed in place.
    output = map_tensors(lambda t: t.clone() if t.requires_grad and private.is_view(t) else t, output)
    return lambda: output, tensors_in(output)


class FsdpBackend(UnitBackend):
    name = "fsdp2"
    has_dtensors = True
    shard_errors = re.compile("DTensor")

    def distribute(self) -> None:
        sharding, layout = self.recipe.sharding, self.mesh.layout
        self.details["compression"] = sharding.compression
        self.details["mesh"] = {"replicate": layout.replicate, "shard": layout.shard * layout.context}
        if sharding.is_hybrid and layout.replicate == 1 and self.mesh.all_ranks.rank == 0:
            note = f"sharding=hybrid on {layout.shard} rank(s) has one replica, so it acts as sharding=full."
            print(note, file=sys.stderr)
        # Sums that wait for their reduction are kept in its dtype, and bf16 would lose the small ones.
        has_room = not self.frees_after_forward or layout.replicate > 1
        self.reduces_once = has_room and self.weight_group.size > 1 and not sharding.reduces_in_bf16
        whole = self.sparse | {w for w in self.names if not dtensors.can_be_sharded(w)}
        names = {weight: name for weight, name in self.names.items() if weight not in whole}
        self.refuse_gradient_hooks()
        self.sharder = dtensors.Sharder(self, names)
        self.make_units(list(names))
        self.root: Any = _Root(self.model)
        self._user_hooks = [private.gradient_hooks(weight) for weight in names]
        self._watched: set[int] = set()
        self._gathered: dict[Unit, list[Tensor]] = {}  # of the units that have run; FSDP keeps these objects
        self._waiting: set[Unit] = set()  # those with gradients that are not yet reduced
        self._addresses: dict[Unit, list[int]] = {}
        self._reduces = True
        self.manage(names)
        self._places = {unit: self._places_of(unit) for unit in self.units}

        self.placement.place([*(w for w in self.names if w in whole), *self.model.buffers(), *self.placement.outside])
        for unit in [*self.units[1:], self.units[0]]:
            self._shard(unit, whole)
        rebind(self.optimizer, {weight: weight for weight in (*whole, *self.placement.outside)})
        current = dict(self.model.named_parameters())
        self.manage(current[name] for name in names.values())
        self.sharded = set(self.slots)
        self.route_direct_calls()

    def _places_of(self, unit: Unit) -> list[tuple[int, nn.Module, str]]:
        """Slot, owner and attribute of each weight: FSDP swaps the objects as it gathers them."""
        paths = [self.names[weight].rpartition(".") for weight in unit.weights]
        return [
            (self.slots[weight], self.model.get_submodule(owner), attribute)
            for weight, (owner, _, attribute) in zip(unit.weights, paths, strict=True)
        ]

    def _shard(self, unit: Unit, whole: set[Tensor]) -> None:
        module = unit.module if unit.index else self.root
        if unit.index:
            module.register_forward_hook(torch.compiler.disable(functools.partial(self._after_forward, unit)))
        weights = {weight: self.names[weight] for weight in unit.weights}
        self.sharder.shard(module, weights, whole, self.frees_after_forward and unit.index > 0)
        module.register_forward_pre_hook(torch.compiler.disable(functools.partial(self._before_forward, unit)))
        if unit.index:
            check = torch.compiler.disable(lambda *_: self.check_order(Action.FORWARD, unit) if self._in_call else None)
            module.register_forward_pre_hook(check, prepend=True)
            module.register_forward_hook(torch.compiler.disable(lambda _, args, box: box[0]()))

    def _before_forward(self, unit: Unit, *_arguments: Any) -> None:
        gathered = [getattr(owner, attribute) for _, owner, attribute in self._places[unit]]
        if unit not in self._gathered:
            self._addresses[unit] = [weight.data_ptr() for weight in gathered]
        self._gathered[unit] = gathered
        for (slot, _, _), weight in zip(self._places[unit], gathered, strict=True):
            if slot not in self._watched and weight.requires_grad and not isinstance(weight, DTensor):
                self._watched.add(slot)
                for hook in self._user_hooks[slot]:
                    weight.register_hook(hook)
                self.watch_in_unit(weight, slot, unit)
        self.mark_end(unit, gathered)

    def _after_forward(self, unit: Unit, _: nn.Module, args: Any, output: Any) -> Any:
        self._refuse_moved_weights(unit)
        box = _boxed(output)
        self.watch_backward(unit, box[1])
        return box

    def _refuse_moved_weights(self, unit: Unit) -> None:
        """After a unit's first forward pass. FSDP would go on writing new values to where the weight was."""
        addresses = self._addresses.pop(unit, ())
        for old, weight, address in zip(unit.weights, self._gathered[unit], addresses, strict=False):
            if weight.data_ptr() != address:
                raise RecipeError(
                    f"The forward pass replaces the data of {self.names[old]}, and under "
                    f"sharding={self.recipe.sharding.name} it would never see an update again. "
                    "Compute a new tensor from the weight, or use sharding=ddp."
                )

    def call_root(self, function: Callable[[], Any]) -> Any:
        def run() -> Any:
            output = function()
            self._refuse_moved_weights(self.units[0])
            return output

        output = self.root(run)[0]()
        if not torch.is_grad_enabled():
            self.release()
        return output

    def run_backward(self, loss: Tensor, reduces: bool) -> None:
        self._reduces = reduces
        for unit in self._gathered if self.reduces_once else ():
            module = self._module_of(unit)
            if self.frees_after_forward:
                module.set_requires_all_reduce(reduces, recurse=False)
            else:  # the weights then stay gathered for the next micro-batch too
                module.set_requires_gradient_sync(reduces, recurse=False)
                module.set_reshard_after_backward(reduces, recurse=False)
        self.with_ends(loss).backward()

    def end_backward(self) -> None:
        super().end_backward()
        if not self.reduces_once:
            return
        ran = {unit for unit in self._gathered if unit.in_backward}
        # FSDP sends a block's sum to the other replicas only together with new gradients.
        for unit in self._waiting - ran if self._reduces and self.frees_after_forward else ():
            for weight in self._gathered[unit]:
                weight.grad = zero_gradient(weight) if weight.requires_grad else None
        self._waiting = set() if self._reduces else self._waiting | ran

    def clear_gradients(self) -> None:
        if self._has_unreduced or self._waiting:  # an update was given up
            self._waiting.clear()
            self.release()
            for unit, weights in self._gathered.items():
                private.drop_unreduced_gradients(self._module_of(unit))
                for weight in weights:
                    weight.grad = None
        super().clear_gradients()

    def step(self, used: bytes, apply: Callable[[], None]) -> None:
        self.release()
        dtensors.unfuse_mixed_groups(self.optimizer)
        super().step(used, apply)

    def live_weights(self) -> dict[Tensor, Tensor]:
        shards = list(self.slots)
        live = {
            w: shards[place[0]]
            for unit, ws in self._gathered.items()
            for w, place in zip(ws, self._places[unit], strict=True)
        }
        return live | {weight: weight for weight in self.loose_parameters()}

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """It may hold the parameters that the model came with."""
        rebind(optimizer, self.replaced, lambda old, value: self.state_like(self.replaced[old], value))
        self.sharder.prepare(optimizer, {w: name for name, w in self.model.named_parameters() if w in self.sharded})
        dtensors.unfuse_mixed_groups(optimizer)

    def is_released(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor)

    def unsharded(self, tensor: Tensor) -> Tensor:
        return dtensors.whole(tensor)

    def own_shard(self, tensor: Tensor) -> Shard:
        return dtensors.shard_of(tensor)

    def state_like(self, weight: Tensor, value: Tensor) -> Tensor:
        return self.sharder.state_like(weight, value)

    def weights_loaded(self) -> None:
        self.sharder.weights_changed()

    def release(self) -> None:
        """A forward pass with no backward leaves weights gathered, and they would go stale."""
        for unit in self.units:
            self._module_of(unit).reshard()

    def _module_of(self, unit: Unit) -> FSDPModule:
        return cast(FSDPModule, unit.module if unit.index else self.root)
