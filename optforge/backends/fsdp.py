"""FSDP2: torch.distributed.fsdp.fully_shard."""

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from optforge.backends import dtensors
from optforge.backends.lockstep import Action
from optforge.backends.optimizers import check_survives_sharding, parameters_of, rebind
from optforge.backends.units import Unit, UnitBackend
from optforge.errors import RecipeError
from optforge.recipe.recipe import hybrid_shard_size
from optforge.runtime import private
from optforge.runtime.trees import map_tensors, tensors_in
from optforge.runtime.world import share_timeout
from optforge.storage.shards import Shard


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


class _FindsShardUse(TorchFunctionMode):
    def __init__(self, backend: "FsdpBackend") -> None:
        super().__init__()
        self.backend = backend
        self.names: dict[Tensor, str] = {
            weight: name for name, weight in backend.model.named_parameters() if isinstance(weight, DTensor)
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if isinstance(output, DTensor) and output.grad_fn is not None:
            for tensor in tensors_in((args, kwargs)):
                if tensor in self.names:
                    raise self.backend.used_outside_block(self.names[tensor])
        return output


class FsdpBackend(UnitBackend):
    name = "fsdp2"
    has_dtensors = True

    def distribute(self) -> None:
        setup, option = self.setup, self.setup.recipe.sharding.name
        self.frees_after_forward = option != "grad_op"
        self.mesh = self._make_mesh()
        self.details["compression"] = setup.recipe.sharding.compression
        # Sums that wait for their reduction are kept in its dtype, and bf16 would lose the small ones.
        has_room = option == "grad_op" or self.details["mesh"]["replicate"] > 1
        self.reduces_once = has_room and self.world.size > 1 and setup.recipe.sharding.compression == "none"
        whole = self.sparse | {w for w in self.names if not dtensors.can_be_cut(w)}
        names = {weight: name for weight, name in self.names.items() if weight not in whole}
        self.refuse_gradient_hooks()
        check_survives_sharding(
            self.optimizer,
            names,
            option,
            self.world.device,
            lambda t: [dtensors.cut(t, self.mesh)],
            lambda parts: self.whole(parts[0]),
        )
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

        setup.weights.place(
            [*(weight for weight in self.names if weight in whole), *self.model.buffers(), *setup.weights.outside]
        )
        in_optimizer = set(parameters_of(self.optimizer))
        for unit in [*self.units[1:], self.units[0]]:
            self._shard(unit, whole)
            for old, (_, owner, attribute) in zip(unit.weights, self._places[unit], strict=True):
                if old in in_optimizer:
                    rebind(self.optimizer, {old: getattr(owner, attribute)}, self._cut_state)
                old.data = old.new_empty(0)  # whoever still holds it would keep the whole weight alive
        rebind(self.optimizer, {weight: weight for weight in (*whole, *setup.weights.outside)})
        current = dict(self.model.named_parameters())
        self.manage(current[name] for name in names.values())
        self.sharded = set(self.slots)
        self.route_direct_calls()

    def _make_mesh(self) -> DeviceMesh:
        sharding, size = self.setup.recipe.sharding, self.world.size
        if sharding.name != "hybrid":
            self.details["mesh"] = {"replicate": 1, "shard": size}
            return init_device_mesh(self.world.device.type, (size,), mesh_dim_names=("shard",))
        shard = hybrid_shard_size(sharding, size, self.world.local_size)
        self.details["mesh"] = {"replicate": size // shard, "shard": shard}
        if shard == size and self.world.rank == 0:
            print(f"sharding=hybrid on {size} rank(s) has one replica, so it acts as sharding=full.", file=sys.stderr)
        mesh = init_device_mesh(self.world.device.type, (size // shard, shard), mesh_dim_names=("replicate", "shard"))
        share_timeout(mesh.get_all_groups(), self.world.device)
        return mesh

    def _places_of(self, unit: Unit) -> list[tuple[int, nn.Module, str]]:
        """Slot, owner and attribute of each weight: FSDP swaps the objects as it gathers them."""
        paths = [self.names[weight].rpartition(".") for weight in unit.weights]
        return [
            (self.slots[weight], self.model.get_submodule(owner), attribute)
            for weight, (owner, _, attribute) in zip(unit.weights, paths, strict=True)
        ]

    def _shard(self, unit: Unit, whole: set[Tensor]) -> None:
        self.setup.weights.place(unit.weights)
        for weight in unit.weights:
            weight.data = weight.data.contiguous()
        module = unit.module if unit.index else self.root
        if unit.index:
            module.register_forward_hook(torch.compiler.disable(functools.partial(self._after_forward, unit)))
        offload = self.setup.recipe.sharding.name == "offload"
        fully_shard(
            module,
            mesh=self.mesh,
            reshard_after_forward=self.frees_after_forward and unit.index > 0,
            offload_policy=CPUOffloadPolicy(pin_memory=self.world.device.type == "cuda")
            if offload
            else OffloadPolicy(),
            mp_policy=dtensors.dtype_policy(self.setup.dtypes, self.setup.recipe.sharding),
            ignored_params=whole,  # type: ignore[arg-type]
        )
        module.register_forward_pre_hook(torch.compiler.disable(functools.partial(self._before_forward, unit)))
        if unit.index:
            check = torch.compiler.disable(lambda *_: self.check_order(Action.FORWARD, unit) if self._in_call else None)
            module.register_forward_pre_hook(check, prepend=True)
            module.register_forward_hook(torch.compiler.disable(lambda _, args, box: box[0]()))

    def _before_forward(self, unit: Unit, *_: Any) -> None:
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
        for old, weight, address in zip(
            unit.weights, self._gathered[unit], self._addresses.pop(unit, ()), strict=False
        ):
            if weight.data_ptr() != address:
                raise RecipeError(
                    f"The forward pass replaces the data of {self.names[old]}, and under "
                    f"sharding={self.setup.recipe.sharding.name} it would never see an update again. "
                    "Compute a new tensor from the weight, or use sharding=ddp."
                )

    def call_root(self, function: Callable[[], Any]) -> Any:
        def run() -> Any:
            try:
                output = function()
            except RuntimeError as error:
                if "mixed torch.Tensor and DTensor" in str(error):  # which parameter, torch does not say
                    with torch.compiler.set_stance("force_eager"), _FindsShardUse(self):
                        function()
                raise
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
                weight.grad = weight.new_zeros(weight.shape) if weight.requires_grad else None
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

    def is_released(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor)

    def whole(self, tensor: Tensor) -> Tensor:
        return dtensors.whole(tensor)

    def shard_of(self, tensor: Tensor) -> Shard:
        return dtensors.shard_of(tensor)

    def beside(self, weight: Tensor, value: Tensor) -> Tensor:
        return self._cut_state(weight, value) if isinstance(weight, DTensor) else super().beside(weight, value)

    def release(self) -> None:
        """A forward pass with no backward leaves weights gathered, and they would go stale."""
        for unit in self.units:
            self._module_of(unit).reshard()

    def _module_of(self, unit: Unit) -> FSDPModule:
        return cast(FSDPModule, unit.module if unit.index else self.root)

    def _cut_state(self, weight: Tensor, value: Tensor) -> Tensor:
        cut = dtensors.cut_state(weight, value, self.mesh)
        return cut.cpu() if self.setup.recipe.sharding.name == "offload" else cut
