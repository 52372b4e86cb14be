"""Whose gradients are whose, when a loop has several runs or goes round one.

A run's update begins with its first micro-batch, where a plain loop has `zero_grad`. What another run's backward pass
leaves in its model before that is dropped, and what arrives later counts.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from optforge.errors import RecipeError
from optforge.optim.joint import members_of
from optforge.parallel.optimizers import parameters_of
from optforge.runtime import private
from optforge.runtime.trees import tensors_in
from optforge.training.update import Updater

_USE_THE_RUN = (
    "Use run.step, or run.backward(loss) and run.update(). For a transformers Trainer or Lightning, use "
    "optforge.integrations."
)
# Not by thread, since CUDA runs a backward pass on a thread of its own.
_micro_batches: list[tuple["OtherRuns", ExitStack]] = []
_backward_passes: list[tuple["OtherRuns", ExitStack]] = []
_open: "weakref.WeakSet[OtherRuns]" = weakref.WeakSet()


class OtherRuns:
    def __init__(self, updater: Updater) -> None:
        self.updater, self.backend, self.model = updater, updater.backend, updater.backend.model
        self.is_scoring = False  # the run's own pass, whose backward pass is the run's too
        self._is_guest = self._has_strays = self._diverts = self._warned = False
        self._adopted: weakref.WeakSet[Any] = weakref.WeakSet()
        if not members_of(updater.optimizer):
            return
        patches = self.backend.patches
        patches.enter_context(self.model.register_forward_pre_hook(_Hook(self.before_call)))
        patches.enter_context(self.model.register_forward_hook(_Hook(self._after_call)))
        _watch_optimizers()
        _open.add(self)
        patches.callback(_open.discard, self)

    def allow(self, optimizer: torch.optim.Optimizer) -> None:
        """Its step is no misuse."""
        self._adopted.add(optimizer)

    def micro_batch(self) -> Any:
        return self._entered(_micro_batches)

    def backward_pass(self) -> Any:
        return self._entered(_backward_passes)

    def begin_update(self) -> None:
        if self._is_guest:
            raise RecipeError(
                "This run's model was called in another run's micro-batch, where its weights get no gradients. End "
                "that loop first. For one loss over both models, put them in one nn.ModuleDict under one run."
            )
        if self._has_strays:
            self.backend.clear_gradients()
        self._has_strays = False

    def before_call(self, *_: Any) -> None:
        """In another run's micro-batch the weights are frozen, which saves computing and sending their gradients."""
        if not _micro_batches or self._is_guest or self.updater.loss_counts or not torch.is_grad_enabled():
            return
        if self.backend.has_dtensors and not self.updater.steps:  # FSDP2 notes its dtypes from the trainable weights
            return
        host, at_end = _micro_batches[-1]
        shared = set(host.model.parameters())
        self._is_guest = True
        at_end.callback(setattr, self, "_is_guest", False)
        for weight in self.model.parameters():
            if weight.requires_grad and weight not in shared:
                at_end.callback(weight.requires_grad_(False).requires_grad_)

    def before_step_of(self, optimizer: torch.optim.Optimizer) -> None:
        own, backend = members_of(self.updater.optimizer), self.backend
        if optimizer is self.updater.optimizer or optimizer in self._adopted or any(optimizer is o for o in own):
            if not self.updater.is_stepping and optimizer not in self._adopted:
                self._went_round("optimizer.step()")
            return
        stepped, theirs = set(backend.weights_behind_optimizer().values()), set(parameters_of(optimizer))
        theirs = {backend.replaced.get(weight, weight) for weight in theirs}
        if theirs & stepped and not self.updater.is_stepping:
            self._went_round(f"{type(optimizer).__name__}.step()")
        elif theirs & set(self.model.parameters()) - stepped:
            backend.adopt(optimizer)
            self.allow(optimizer)

    @contextmanager
    def _entered(self, stack: list[tuple["OtherRuns", ExitStack]]) -> Iterator[None]:
        with ExitStack() as at_end:
            stack.append(entry := (self, at_end))
            at_end.callback(stack.remove, entry)
            yield

    def _after_call(self, _: nn.Module, __: Any, output: Any) -> None:
        for tensor in () if self.is_scoring or self._is_guest else tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._on_gradient)

    def _on_gradient(self, _: Tensor) -> None:
        if not private.accumulates_gradients() or any(run is self for run, _ in _backward_passes):
            return
        if not _backward_passes:
            self._went_round("loss.backward()")
        elif self.updater.loss_counts is None and not self.backend.recipe.sharding.zero_stage:
            self._has_strays = True
        elif not self._diverts:
            self._divert(*_backward_passes[-1])

    def _divert(self, host: "OtherRuns", at_end: ExitStack) -> None:
        """The other run has weighted its loss by its own counts, so these gradients are kept apart."""
        if self.backend.recipe.sharding.zero_stage or self.backend.sharing:
            raise RecipeError(
                "Another run's backward pass reaches this run's weights, and under DeepSpeed, tensor_parallel or "
                "context_parallel their gradients cannot be kept apart. Detach this model's output, or call it inside "
                "the other run's micro-batch and between its own updates."
            )
        assert host.updater.loss_counts is not None
        sums = self.updater.foreign_gradients.setdefault((host.updater, host.updater.loss_counts), {})
        self._diverts = True
        at_end.callback(setattr, self, "_diverts", False)
        for live, weight in self.backend.live_weights().items():
            if live.requires_grad:
                at_end.callback(live.register_hook(functools.partial(_keep_apart, sums, weight)).remove)

    def _went_round(self, call: str) -> None:
        if not self.backend.serves_plain_loops:
            raise RecipeError(f"{call} goes round the run, and these ranks would not train as one. {_USE_THE_RUN}")
        if not self._warned:
            self._warned = True
            lost = "clip_norm, loss scaling, the scheduler and the count of steps"
            warnings.warn(f"{call} goes round the run, and so round its {lost}. {_USE_THE_RUN}", stacklevel=2)


def _keep_apart(sums: dict[Tensor, Tensor], weight: Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    sums[weight] = gradient.to(weight.dtype) + sums.get(weight, 0)
    return torch.zeros_like(gradient)


class _Hook:
    """A copy or a pickle of the model does not get the run with it."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self.function = function

    @torch.compiler.disable
    def __call__(self, *arguments: Any) -> None:
        if self.function:
            self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


@functools.cache
def _watch_optimizers() -> None:
    @torch.compiler.disable
    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for each in [] if any(run.updater.steps_now(optimizer) for run in _open) else list(_open):
            each.before_step_of(optimizer)

    register_optimizer_step_pre_hook(before_step)
