"""What the back ends with several ranks share: which parameters were used, and the few that stay whole."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.parallel.backend import Backend, Setup
from optforge.parallel.gradients import average_gradient
from optforge.parallel.optimizers import parameters_of
from optforge.runtime import private


class DataParallelBackend(Backend):
    """Ranks must reduce the same gradients, so one that did not use a parameter reduces zeros for it.

    A parameter that no rank used then loses its gradient again: in a plain loop it has none, and the optimizer
    would otherwise decay it and count a step.
    """

    reduces_once = False  # an update, and not for every micro-batch

    def __init__(self, setup: Setup) -> None:
        model = setup.target.model
        self.names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        self.slots: dict[Tensor, int] = {}  # the place in `usage` of each parameter whose gradient the back end reduces
        self.sharded: set[Tensor] = set()
        self.sparse = sparse_weights(model)
        self.sparse_in_order = [weight for weight in self.names if weight in self.sparse]
        self._used = bytearray()
        self._batches, self._usual_batches, self._has_unreduced = 0, 1, False
        if setup.mesh.weight_group.size > 1:
            refuse_per_rank_changes(model)
        super().__init__(setup)

    def manage(self, weights: Iterable[Tensor]) -> None:
        self.slots = {weight: slot for slot, weight in enumerate(weights)}
        self._used = bytearray(len(self.slots))

    def watch(self, weight: Tensor, slot: int, on_none: Callable[[], None] | None = None) -> None:
        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                self.on_gradient(slot, gradient)
            elif on_none:
                on_none()

        self.patches.callback(weight.register_hook(note).remove)

    def on_gradient(self, slot: int, gradient: Tensor) -> None:
        if self.counts_as_use:
            self._used[slot] = 1

    def backward(self, loss: Tensor, last: bool) -> None:
        self._batches += last
        reduces = not self.reduces_once or (last and self.expects_update())
        self.run_backward(loss, reduces)
        self._has_unreduced = not reduces

    def expects_update(self) -> bool:
        """A loop of the user's own may put several batches into an update, likely as many as into the one before."""
        return self.lockstep.update_follows or self._batches >= self._usual_batches

    def run_backward(self, loss: Tensor, reduces: bool) -> None:
        raise NotImplementedError

    def reduce_early_update(self) -> None:
        """For an update that came unexpected: a backward pass that adds nothing, and reduces."""
        self.start_micro_batch()
        with torch.enable_grad():
            zero = torch.zeros((), device=self.device, requires_grad=True)
            self.run_backward(self.call(zero.clone), reduces=True)

    def finish_gradients(self) -> None:
        if self._has_unreduced:
            self.reduce_early_update()
        self._usual_batches, self._has_unreduced = self._batches, False

    def own_state(self) -> dict[str, Any]:
        return {"usual_batches": self._usual_batches}  # it decides the order of the sums

    def set_own_state(self, state: dict[str, Any]) -> None:
        self._usual_batches = state.get("usual_batches", 1)

    def loose_parameters(self) -> list[Tensor]:
        """Trained whole on every rank: sparse embeddings, a criterion's weights, whatever was unfrozen later."""
        weights = dict.fromkeys([*parameters_of(self.optimizer), *(self.sparse_in_order * self.leaves_gradients)])
        return [weight for weight in weights if weight.requires_grad and weight not in self.slots]

    def usage(self) -> bytes:
        return bytes(self._used) + bytes(weight.grad is not None for weight in self.loose_parameters())

    def step(self, used: bytes, apply: Callable[[], None]) -> None:
        self.finish_gradients()
        self.settle_gradients(used)
        apply()

    def settle_gradients(self, used: bytes) -> None:
        for weight, slot in self.slots.items():
            if not used[slot]:
                weight.grad = None
        for weight, was_used in zip(self.loose_parameters(), used[len(self._used) :], strict=True):
            if was_used and self.weight_group.size > 1:
                average_gradient(weight, self.weight_group, weight in self.sparse)

    def clear_gradients(self) -> None:
        super().clear_gradients()
        self._used = bytearray(len(self._used))
        self._batches, self._has_unreduced = 0, False

    @property
    def has_shards(self) -> bool:
        return bool(self.sharded)

    def copies_of(self, weight: Tensor) -> int:
        return self.mesh.layout.replicate if weight in self.sharded else self.weight_group.size

    def refuse_gradient_hooks(self) -> None:
        for weight, name in self.names.items():
            if private.has_post_accumulate_hooks(weight):
                raise RecipeError(
                    f"{name} has a post-accumulate-grad hook, and under sharding={self.recipe.sharding.name} "
                    "no rank holds its whole gradient. Remove the hook, or use sharding=ddp."
                )


def sparse_weights(model: nn.Module) -> set[Tensor]:
    return {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}


def refuse_per_rank_changes(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.max_norm or module.scale_grad_by_freq):
            option = "max_norm" if module.max_norm else "scale_grad_by_freq"
            raise RecipeError(
                f"{name} has {option}, which acts on the rows in one rank's batch, so the ranks would not train it as "
                f"one process does. Drop {option}, or use sharding=none."
            )
