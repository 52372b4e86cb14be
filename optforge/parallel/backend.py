"""What a back end does, written for one device. The others override the parts that differ."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.parallel.gradients import norm_of, sum_gradients
from optforge.parallel.mesh import Mesh
from optforge.parallel.optimizers import parameters_of, rebind
from optforge.parallel.placement import Placement
from optforge.parallel.recurrent import flatten
from optforge.parallel.shards import Shard
from optforge.parallel.sync.lockstep import Lockstep
from optforge.parallel.tensor.shard_spec import shard_spec_of
from optforge.techniques.technique import Transformed


class Setup(NamedTuple):
    target: Transformed
    mesh: Mesh
    lockstep: Lockstep
    placement: Placement
    sharing: Any = None  # `ModelParallel`, if ranks share each sample


class Backend:
    """Owns where weights and gradients lie, and how they come together. It knows nothing of batches or losses."""

    name = "single"
    has_dtensors = False
    hides_gradients = False  # so that only the run's own optimizer can use them

    def __init__(self, setup: Setup) -> None:
        self.target, self.mesh, self.lockstep, self.placement, self.sharing = setup
        target, mesh = setup.target, setup.mesh
        assert target.optimizer
        self.model, self.optimizer = target.model, target.optimizer
        self.recipe, self.device = target.recipe, target.device
        self.dtypes, self.patches, self.data_group = target.dtypes, target.patches, mesh.data_group
        self.weight_group = mesh.weight_group
        self.counts_as_use = True  # false while this rank runs a batch only to keep the others company
        self.details: dict[str, Any] = {}
        self.replaced: dict[Tensor, Tensor] = {}  # the parameter that now stands for each that the model came with
        self.distribute()

    def distribute(self) -> None:
        """Put the weights where they belong, and point the optimizer at them."""
        self.placement.place_all()
        flatten(self.model)
        rebind(self.optimizer, {weight: weight for weight in parameters_of(self.optimizer)})

    def call(self, function: Callable[[], Any]) -> Any:
        """Run a forward pass, during which the weights outside the blocks are whole."""
        return function()

    def start_micro_batch(self) -> None:
        """Forget any forward pass that had no backward."""

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradients, averaged over the ranks."""
        loss.backward()

    def usage(self) -> bytes:
        """For each parameter, whether this rank's batches gave it a gradient."""
        return b""

    def step(self, used: bytes, apply: Callable[[], None]) -> None:
        """Call `apply` with gradients on the optimizer's parameters, unless the back end itself skips the update."""
        apply()

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad()
        if not self.leaves_gradients:
            self.model.zero_grad()

    def discard_gradients(self) -> None:
        """Of an update that will not be made."""
        self.clear_gradients()

    @property
    def leaves_gradients(self) -> bool:
        """Whether the weights that the run does not step keep theirs. A graph needs its own to stay where they are."""
        return not (self.hides_gradients or self.recipe.cuda_graphs.is_on)

    @property
    def serves_plain_loops(self) -> bool:
        """Whether `loss.backward()` alone gives the gradients of all ranks."""
        averages = self.weight_group.size == 1 or self.has_dtensors
        return averages and not self.hides_gradients and self.sharing is None

    def unstepped_weights(self) -> list[Tensor]:
        """The trainable ones that the run's optimizer lacks."""
        stepped = set(parameters_of(self.optimizer))
        weights = self.model.parameters() if self.leaves_gradients else ()
        return [weight for weight in weights if weight.requires_grad and weight not in stepped]

    def live_weights(self) -> dict[Tensor, Tensor]:
        """For each tensor that gets a gradient in a backward pass, the model's weight that it stands for."""
        return {weight: weight for weight in self.model.parameters()}

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """For one that the user's loop steps, over weights that the run does not."""
        if not self.leaves_gradients:
            raise RecipeError(
                f"Under DeepSpeed, a pipeline or cuda_graphs=step, this {type(optimizer).__name__} would find no "
                "gradients. Pass all optimizers to apply_recipe, as a list."
            )

    def sum_over_tensor_ranks(self, unstepped: list[Tensor]) -> None:
        """Each has a part of the gradient of a weight that all hold whole."""
        if self.mesh.tensor_group.size > 1:
            whole = (
                weight.grad for weight in (*parameters_of(self.optimizer), *unstepped) if not shard_spec_of(weight)
            )
            sum_gradients((gradient for gradient in whole if gradient is not None), self.mesh.tensor_group)

    def norm_and_totals(self, weights: list[Tensor], totals: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of these weights' gradients, and `totals` summed over the ranks: one collective serves both."""
        if not self.has_shards and self.mesh.tensor_group.size == 1:
            return norm_of([w.grad for w in weights if w.grad is not None], self.device), self.data_group.sum(totals)
        own = totals if self.mesh.sample_group.rank == 0 else torch.zeros_like(totals)
        summed = self.mesh.stage_group.sum(torch.cat([own, self.own_square(weights).to(totals.dtype).view(1)]))
        return summed[-1].float().sqrt(), summed[:-1]

    def own_square(self, weights: list[Tensor]) -> Tensor:
        """This rank's part of the squared norm of these weights' gradients."""
        by_copies = defaultdict(list)
        for weight in weights:
            if weight.grad is not None:
                by_copies[self.copies_of(weight) * (1 if shard_spec_of(weight) else self.mesh.layout.tensor)].append(
                    weight.grad
                )
        squares = [norm_of(gradients, self.device).square() / copies for copies, gradients in by_copies.items()]
        return functools.reduce(torch.add, squares) if squares else torch.zeros((), device=self.device)

    @property
    def has_shards(self) -> bool:
        return False

    def copies_of(self, weight: Tensor) -> int:
        """How many ranks of the weight group have the values that this one has."""
        return self.weight_group.size

    def release(self) -> None:
        """Free the weights that a forward pass with no backward has left gathered."""

    def whole(self, tensor: Tensor) -> Tensor:
        """An entry of the model's state dict, gathered if it is sharded or cut."""
        cut = shard_spec_of(tensor)
        return cut.whole(self.unsharded(tensor), self.mesh.tensor_group) if cut else self.unsharded(tensor)

    def shard_of(self, tensor: Tensor) -> Shard:
        """What this rank holds of an entry of the state dict, or of one of the optimizer's parameters."""
        cut = shard_spec_of(tensor)
        return cut.in_full_tensor(self.own_shard(tensor)) if cut else self.own_shard(tensor)

    def unsharded(self, tensor: Tensor) -> Tensor:
        """As `whole`, within what this tensor rank has."""
        return tensor.detach()

    def own_shard(self, tensor: Tensor) -> Shard:
        """As `shard_of`, within what this tensor rank has."""
        return Shard.whole(tensor)

    def holds(self, weight: Tensor) -> bool:
        """Whether this rank takes part in updating one of the optimizer's parameters."""
        return weight.numel() > 0

    def weights_behind_optimizer(self) -> dict[Tensor, Tensor]:
        """For each of the optimizer's parameters, the weight that it stands for."""
        return {weight: weight for weight in parameters_of(self.optimizer)}

    def state_like(self, weight: Tensor, value: Tensor) -> Tensor:
        """A copy of `value` that the optimizer can use together with its parameter `weight`."""
        return value.to(weight.device, copy=True)

    def weights_loaded(self) -> None:
        """Called after new values were written into the shards of the model's weights."""

    def own_state(self) -> dict[str, Any]:
        """What else this rank carries from step to step."""
        return {}

    def set_own_state(self, state: dict[str, Any]) -> None:
        """`state` may be that of another back end."""


class AsGathered(Backend):
    """For the estimator's traces: one device on which the weights are what a rank's passes see of half gathers."""

    def distribute(self) -> None:
        floats = (weight for weight in self.model.parameters() if weight.is_floating_point())
        self.placement.casts = {id(weight): self.dtypes.compute for weight in floats}
        super().distribute()
