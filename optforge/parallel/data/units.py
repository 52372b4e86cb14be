"""What FSDP2 and DeepSpeed share: the model as units whose gradients every rank reduces in the same order."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from optforge.errors import RecipeError, first_line
from optforge.parallel.backend import Setup
from optforge.parallel.data.backend import DataParallelBackend
from optforge.parallel.data.saved_weights import saving_weights_themselves
from optforge.parallel.recurrent import keep_unflattened
from optforge.parallel.sync.lockstep import Action
from optforge.parallel.sync.side_channel import SideChannel
from optforge.runtime import private
from optforge.runtime.trees import tensors_in
from optforge.techniques.patches import forward_of

_MIXED_DTYPES = re.compile(r"(?=.*type).*(BFloat16|Half|float16)|mixed dtype")


@dataclass(eq=False)
class Unit:
    index: int
    name: str
    module: nn.Module
    weights: list[Tensor]
    in_backward: bool = False


def zero_gradient(weight: Tensor) -> Tensor:
    """A plain tensor, though the weight may have been gathered in float8."""
    return torch.zeros(weight.shape, dtype=weight.grad_dtype, device=weight.device)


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


class _FindsShardUse(TorchFunctionMode):
    """Notes the first weight that is computed with while only its shard is here."""

    def __init__(self, backend: "UnitBackend") -> None:
        super().__init__()
        self.is_released, self.found = backend.is_released, ""
        self.names: dict[Tensor, str] = {weight: name for name, weight in backend.model.named_parameters()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        released = (self.names[t] for t in tensors_in((args, kwargs)) if t in self.names and self.is_released(t))
        with private.plain_tensor_functions():
            before, self.found = self.found, self.found or next(released, "")
        output = func(*args, **(kwargs or {}))
        if getattr(output, "grad_fn", None) is None:  # the back end itself was at work
            self.found = before
        return output


class UnitBackend(DataParallelBackend):
    """Unit 0 holds the weights that are in no block, or in more than one."""

    shard_errors: re.Pattern[str]  # what torch says when it is given a shard in place of a weight

    def __init__(self, setup: Setup) -> None:
        sharding = setup.target.recipe.sharding
        self.gathers_weights, self.frees_after_forward = sharding.gathers_weights, sharding.frees_after_forward
        super().__init__(setup)

    def make_units(self, weights: list[Tensor]) -> None:
        owners = Counter(weight for module in self.model.modules() for weight in module.parameters(recurse=False))
        paths = Counter(weight for _, weight in self.model.named_parameters(remove_duplicate=False))
        module_paths = Counter(module for _, module in self.model.named_modules(remove_duplicate=False))
        module_names = {module: name for name, module in self.model.named_modules()}
        remaining = dict.fromkeys(weights)
        self.units = [Unit(0, "the model", self.model, [])]
        for block in self.target.blocks if self.recipe.sharding.by_block else []:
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
        self.lockstep.unit_names = [unit.name for unit in self.units]
        self.details["blocks_sharded"] = len(self.units) - 1
        self._ends: list[Tensor] = []
        self._anchor = torch.empty(0, device=self.device, requires_grad=True)
        self._in_call = False
        if self.gathers_weights and self.recipe.sharding.check_order and self.weight_group.size > 1:
            self.lockstep.side = SideChannel(self.lockstep.world)
            self.patches.callback(self.lockstep.side.close)
        self.half = self.dtypes.gathered if self.gathers_weights else None
        keep_unflattened(self.model)

    def route_direct_calls(self) -> None:
        """Lets the user call the model itself, as `generate` does."""
        inner = forward_of(self.model)

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if self._in_call:
                return inner(module, *args, **kwargs)
            kind = self.device.type  # DeepSpeed switches off the caller's autocast
            autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            return self.call(lambda: autocast(inner)(module, *args, **kwargs))

        self.patches.set_forward(self.model, forward)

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
            self.lockstep.explain(error)
            if self.gathers_weights and self.shard_errors.search(str(error)):  # which weight it was, torch does not say
                finder = _FindsShardUse(self)
                with suppress(RuntimeError, IndexError), torch.compiler.set_stance("force_eager"), finder:
                    self.call_root(function)
                if finder.found:
                    raise self.used_outside_block(finder.found) from error
            self.explain_mixed_dtypes(error)
            raise
        finally:
            self._in_call = False

    def explain_mixed_dtypes(self, error: Exception) -> None:
        if self.half and _MIXED_DTYPES.match(str(error)):
            raise RecipeError(
                f"The model mixes fp32 with weights that are gathered in {self.recipe.precision.name}, in an "
                f"operator that cannot ({first_line(error)[:160]}). Use sharding.gather=fp32."
            ) from error

    def start_micro_batch(self) -> None:
        self._ends.clear()
        for unit in self.units:
            unit.in_backward = False

    def mark_end(self, unit: Unit, weights: list[Tensor]) -> None:
        if self._in_call and self.weight_group.size > 1 and torch.is_grad_enabled():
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
                weight.grad = zero_gradient(weight)

        private.call_gradient_hooks_only_with_gradients(weight)
        self.watch(weight, slot, on_none)

    def check_order(self, action: Action, unit: Unit) -> None:
        self.lockstep.take_turn(action, unit.index)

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
            f"sharding={self.recipe.sharding.name} only a shard of it is there. Use sharding.scope=model and "
            "read it in the model or in the loss_fn of run.step, or use sharding=zero2 or sharding=ddp."
        )

    def saving_for_backward(self) -> AbstractContextManager[Any]:
        """With fp32 gathers, autocast would keep a half copy of every gathered weight for backward."""
        mixed = self.dtypes.compute != self.dtypes.storage and not self.half
        recasts = mixed and self.frees_after_forward and not self.recipe.compile_mode.is_on
        return saving_weights_themselves() if recasts else nullcontext()
