"""What the back ends with several ranks share: which parameters were used, and when gradients are reduced.

Ranks must reduce the same gradients, so a rank that did not use a parameter reduces zeros for it. But a parameter that
no rank used has no gradient in a plain loop, and the optimizer then neither decays it nor counts a step. So each rank
notes what it has used, and the parameters that nobody used lose their gradient again before the step:

    parameter   expert 0   expert 1   expert 2
    rank 0      used       -          -
    rank 1      -          used       -
    stepped     yes        yes        no
"""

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
    """The base of DDP, FSDP2, ZeRO and the pipeline.

    A subclass reduces the gradients of the parameters that it has given to `manage`. This class averages those of the
    few others, the loose parameters, just before the step.
    """

    def __init__(self, setup: Setup) -> None:
        model = setup.target.model
        if setup.mesh.weight_group.size > 1:
            _refuse_per_rank_embedding_options(model)
        # The name of each weight that the model came with.
        self.names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        # The place in `usage` of each managed parameter.
        self.slots: dict[Tensor, int] = {}
        # The embeddings with sparse gradients, which no library reduces for us.
        self.sparse = _sparse_weights(model)
        self._sparse_in_order = [weight for weight in self.names if weight in self.sparse]
        self._used = bytearray()
        self._batches_in_update = 0
        self._batches_in_last_update = 1
        self._has_unreduced = False
        super().__init__(setup)

    def manage(self, weights: Iterable[Tensor]) -> None:
        """Declares the parameters whose gradients the subclass reduces, and numbers them in this order."""
        self.slots = {weight: slot for slot, weight in enumerate(weights)}
        self._used = bytearray(len(self.slots))

    def watch(self, weight: Tensor, slot: int, on_none: Callable[[], None] | None = None) -> None:
        """Calls `on_gradient` when `weight` gets a gradient, and `on_none` when autograd visits it without one."""

        def hook(gradient: Tensor | None) -> None:
            if gradient is not None:
                self.on_gradient(slot, gradient)
            elif on_none:
                on_none()

        handle = weight.register_hook(hook)
        self.target.patches.callback(handle.remove)

    def on_gradient(self, slot: int, gradient: Tensor) -> None:
        """Notes that this rank has used the parameter in that slot."""
        if self.counts_as_use:
            self._used[slot] = 1

    def backward(self, loss: Tensor, last: bool) -> None:
        if last:
            self._batches_in_update += 1
        reduces = not self.policy.reduces_once or (last and self.expects_update())
        self.run_backward(loss, reduces)
        self._has_unreduced = not reduces

    def run_backward(self, loss: Tensor, reduces: bool) -> None:
        """Runs the backward pass. Unless it `reduces`, the gradients wait on this rank."""
        raise NotImplementedError

    def expects_update(self) -> bool:
        """Whether an update is likely to follow this batch.

        `run.step` says so. A loop of the user's own may put several batches into an update, and is assumed to take as
        many as it did the last time. A wrong guess costs a collective, and does not change the result.
        """
        return self.lockstep.update_follows or self._batches_in_update >= self._batches_in_last_update

    def usage(self) -> bytes:
        loose_usage = bytes(weight.grad is not None for weight in self.loose_parameters())
        return bytes(self._used) + loose_usage

    def loose_parameters(self) -> list[Tensor]:
        """Returns the trained parameters that are not managed, and that every rank holds in full.

        They are sparse embeddings, a criterion's weights, and whatever was unfrozen after the run began.
        """
        weights = parameters_of(self.optimizer)
        if self.leaves_gradients:  # Another optimizer may step them, as SparseAdam often does.
            weights += self._sparse_in_order
        return [weight for weight in dict.fromkeys(weights) if weight.requires_grad and weight not in self.slots]

    def step(self, used: bytes, apply: Callable[[], None]) -> None:
        self.finish_gradients()
        self.settle_gradients(used)
        apply()

    def finish_gradients(self) -> None:
        """Reduces the gradients that still wait because the update came earlier than expected."""
        if self._has_unreduced:
            # The libraries reduce only during a backward pass, so this runs one that adds nothing.
            self.start_micro_batch()
            with torch.enable_grad():
                zero = torch.zeros((), device=self.target.device, requires_grad=True)
                self.run_backward(self.call(zero.clone), reduces=True)
        self._batches_in_last_update = self._batches_in_update
        self._has_unreduced = False

    def settle_gradients(self, used: bytes) -> None:
        """Drops the gradients of the managed parameters that no rank used, and averages those of the loose ones."""
        for weight, slot in self.slots.items():
            if not used[slot]:
                weight.grad = None

        weight_group = self.mesh.weight_group
        loose_usage = used[len(self._used) :]
        for weight, was_used in zip(self.loose_parameters(), loose_usage, strict=True):
            if was_used and weight_group.size > 1:
                average_gradient(weight, weight_group, sparse=weight in self.sparse)

    def clear_gradients(self) -> None:
        super().clear_gradients()
        self._used = bytearray(len(self._used))
        self._batches_in_update = 0
        self._has_unreduced = False

    def own_state(self) -> dict[str, Any]:
        # The guess decides the order in which gradients are summed, so an exact resume needs it.
        return {"usual_batches": self._batches_in_last_update}

    def set_own_state(self, state: dict[str, Any]) -> None:
        self._batches_in_last_update = state.get("usual_batches", 1)

    def refuse_gradient_hooks(self) -> None:
        """Refuses a hook that expects a weight's full gradient, for a back end that shards the gradients."""
        for weight, name in self.names.items():
            if private.has_post_accumulate_hooks(weight):
                raise RecipeError(
                    f"{name} has a post-accumulate-grad hook, and under sharding={self.target.recipe.sharding.name} "
                    "no rank holds its whole gradient. Remove the hook, or use sharding=ddp."
                )


def _sparse_weights(model: nn.Module) -> set[Tensor]:
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    return {embedding.weight for embedding in embeddings if embedding.sparse}


def _refuse_per_rank_embedding_options(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.max_norm or module.scale_grad_by_freq):
            option = "max_norm" if module.max_norm else "scale_grad_by_freq"
            raise RecipeError(
                f"{name} has {option}, which acts on the rows in one rank's batch, so the ranks would not train it as "
                f"one process does. Drop {option}, or use sharding=none."
            )
