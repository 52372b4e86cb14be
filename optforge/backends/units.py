"""What FSDP2 and DeepSpeed share: the model as units whose gradients every rank reduces in the same order."""

import re
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from optforge.backends.lockstep import Action
from optforge.backends.parallel import ParallelBackend
from optforge.backends.recurrent import keep_unflattened
from optforge.backends.saved_weights import saving_weights_themselves
from optforge.backends.side_channel import SideChannel
from optforge.errors import RecipeError, first_line
from optforge.runtime import private
from optforge.runtime.trees import tensors_in
from optforge.transforms.patches import forward_of

_MIXED_DTYPES = re.compile(r"(?=.*type).*(BFloat16|Half|float16)|mixed dtype")


@dataclass(eq=False)
class Unit:
    index: int
    name: str
    module: nn.Module
    weights: list[Tensor]
    in_backward: bool = False


class _UnitEnd(torch.autograd.Function):
    """Lists a unit's parameters and gives them nothing, so that autograd visits each, used or not.

    Autograd runs later nodes first. Made as the unit's forward pass starts, this node runs as its backward pass ends,
    so the unit's gradients all become ready then, in one order, whichever of them this rank's batch used.
    """

    @staticmethod
    def forward(ctx: Any, on_end: Callable[[], None] | None, *weights: Tensor) -> Tensor:
        ctx.on_end, ctx.count = on_end, len(weights)
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        if ctx.on_end:
            ctx.on_end()
        return (None,) * (ctx.count + 1)


class UnitBackend(ParallelBackend):
    """Unit 0 holds the weights that are in no block, or in more than one."""

    gathers_weights = True
    frees_after_forward = True

    def make_units(self, weights: list[Tensor]) -> None:
        owners = Counter(weight for module in self.model.modules() for weight in module.parameters(recurse=False))
        paths = Counter(weight for _, weight in self.model.named_parameters(remove_duplicate=False))
        module_paths = Counter(module for _, module in self.model.named_modules(remove_duplicate=False))
        module_names = {module: name for name, module in self.model.named_modules()}
        remaining = dict.fromkeys(weights)
        self.units = [Unit(0, "the model", self.model, [])]
        for block in self.setup.blocks if self.setup.recipe.sharding.scope == "block" else []:
            inside = Counter(weight for _, weight in block.named_parameters(remove_duplicate=False))
            shares = any(paths[weight] != count * module_paths[block] for weight, count in inside.items())
            # Hooks such as weight_norm's would run before the block's own weights are gathered.
            hooked = private.has_forward_hooks(block) and any(owners[w] for w in block.parameters(recurse=False))
            own: list[Tensor] = [weight for weight in inside if weight in remaining]
            if own and not shares and not hooked:
                self.units.append(Unit(len(self.units), module_names[block], block, own))
                for weight in own:
                    del remaining[weight]
        self.units[0].weights = list(remaining)
        self.setup.lockstep.unit_names = [unit.name for unit in self.units]
        self.details["blocks_sharded"] = len(self.units) - 1
        self._ends: list[Tensor] = []
        self._anchor = torch.empty(0, device=self.world.device, requires_grad=True)
        self._in_call = False
        if self.gathers_weights and self.setup.recipe.sharding.check_order and self.world.size > 1:
            self.setup.lockstep.side = SideChannel(self.world)
            self.setup.patches.callback(self.setup.lockstep.side.close)
        self.half = self.setup.dtypes.gathered if self.gathers_weights else None
        keep_unflattened(self.model)

    def route_direct_calls(self) -> None:
        """Lets the user call the model itself, as `generate` does."""
        inner = forward_of(self.model)

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if self._in_call:
                return inner(module, *args, **kwargs)
            return self.call(lambda: inner(module, *args, **kwargs))

        self.setup.patches.set_forward(self.model, forward)

    def call_root(self, function: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def is_released(self, tensor: Tensor) -> bool:
        """Whether this is a parameter of which only a shard is here now."""
        raise NotImplementedError

    def call(self, function: Callable[[], Any]) -> Any:
        self.check_order(Action.FORWARD, self.units[0])
        self._in_call = True
        try:
            with self.saving_for_backward():
                return self.call_root(function)
        except (RuntimeError, IndexError) as error:
            self.setup.lockstep.explain(error)
            lost_a_peer = isinstance(error, torch.distributed.DistError) or "gloo" in str(error).lower()
            if not lost_a_peer and (name := self._released_in(error)):
                raise self.used_outside_block(name) from error
            self.explain_mixed_dtypes(error)
            raise
        finally:
            self._in_call = False

    def explain_mixed_dtypes(self, error: Exception) -> None:
        if self.half and _MIXED_DTYPES.match(str(error)):
            raise RecipeError(
                f"The model mixes fp32 with weights that are gathered in {self.setup.recipe.precision.name}, in an "
                f"operator that cannot ({first_line(error)[:160]}). Use sharding.gather=fp32."
            ) from error

    def start_piece(self) -> None:
        self._ends.clear()
        for unit in self.units:
            unit.in_backward = False

    def mark_end(self, unit: Unit, weights: list[Tensor]) -> None:
        if self._in_call and self.world.size > 1 and torch.is_grad_enabled():
            trainable = [weight for weight in weights if weight.requires_grad]
            if not unit.index:
                self._ends.append(_UnitEnd.apply(self.end_backward, self._anchor, *trainable))
            elif trainable:
                self._ends.append(_UnitEnd.apply(None, self._anchor, *trainable))

    def with_ends(self, loss: Tensor) -> Tensor:
        self.check_order(Action.BACKWARD, self.units[0])
        ends, self._ends = self._ends, []
        return loss + torch.cat(ends).sum() if ends else loss

    def end_backward(self) -> None:
        """Every block is done, and the last gradients are not yet reduced."""
        self.check_order(Action.BACKWARD_ENDS, self.units[0])

    def watch_in_unit(self, weight: Tensor, slot: int, unit: Unit) -> None:
        """Only a weight that got no gradient on this rank is given zeros, since another rank may have used it."""

        def on_none() -> None:
            if weight.grad is None and (unit.in_backward or not unit.index or not self.gathers_weights):
                weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)

        private.call_gradient_hooks_only_with_gradients(weight)
        self.watch(weight, slot, on_none)

    def check_order(self, action: Action, unit: Unit) -> None:
        self.setup.lockstep.take_turn(action, unit.index)

    def watch_backward(self, unit: Unit, outputs: list[Tensor]) -> None:
        """Call it before the back end hooks the same outputs, so that the check comes before its collective."""
        pending = True

        def begin(_: Tensor) -> None:
            nonlocal pending
            if pending:
                pending, unit.in_backward = False, True
                self.check_order(Action.BACKWARD, unit)

        for output in outputs:
            if output.requires_grad and not output.is_leaf:
                output.register_hook(begin)

    def used_outside_block(self, name: str) -> RecipeError:
        return RecipeError(
            f"{name} is used outside the forward pass that gathers it, and under "
            f"sharding={self.setup.recipe.sharding.name} only a shard of it is there. Use sharding.scope=model and "
            "read it in the model or in the loss_fn of run.step, or use sharding=zero2 or sharding=ddp."
        )

    def _released_in(self, error: BaseException) -> str | None:
        names: dict[Tensor, str] = {weight: name for name, weight in self.model.named_parameters()}
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            values = list(frame.f_locals.values())
            if isinstance(owner := frame.f_locals.get("self"), nn.Module):
                values += owner.parameters(recurse=False)
            candidates = tensors_in([value for value in values if isinstance(value, Tensor | tuple)])
            if found := next((names[t] for t in candidates if t in names and self.is_released(t)), None):
                return found
        return None

    def saving_for_backward(self) -> AbstractContextManager[Any]:
        """With fp32 gathers, autocast would keep a half copy of every gathered weight for backward."""
        setup = self.setup
        mixed = setup.dtypes.compute != setup.dtypes.storage and not self.half
        if (
            not (mixed and self.gathers_weights and self.frees_after_forward)
            or setup.recipe.compile_mode.name != "none"
        ):
            return nullcontext()
        return saving_weights_themselves()
