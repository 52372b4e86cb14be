"""What a back end does, written for one device. The others override the parts that differ.

A back end owns where the weights and gradients lie, and how the ranks' gradients come together. It knows nothing of
batches or losses. One update calls it in this order:

    for each micro-batch:
        backend.start_micro_batch()
        loss = backend.call(forward_and_loss)
        backend.backward(loss, last)
    used = backend.usage()  # which the trainer merges with that of the other ranks
    backend.step(used, clip_and_step)  # inside which the trainer calls norm_and_totals
    backend.clear_gradients()
"""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.parallel.gradients import norm_of
from optforge.parallel.mesh import Mesh
from optforge.parallel.optimizers import move_state_to_weights, parameters_of
from optforge.parallel.placement import Placement
from optforge.parallel.policy import ShardingPolicy
from optforge.parallel.recurrent import flatten_rnn_weights
from optforge.parallel.shards import Shard
from optforge.parallel.sync.lockstep import Lockstep
from optforge.parallel.tensor.shard_spec import shard_spec_of
from optforge.techniques.technique import Transformed

if TYPE_CHECKING:  # It imports torch's tensor package, which takes a second.
    from optforge.parallel.model_parallel.apply import ModelParallel

Result = TypeVar("Result")


class Setup(NamedTuple):
    """Everything that a back end is made from.

    Attributes:
        target: The model and its optimizer after the techniques have been applied, with the recipe and the device.
        mesh: The ranks, and the groups in which they talk.
        lockstep: Checks that the ranks of a stage start the same collectives.
        placement: Brings the weights to the device. The back end decides which, and when.
        model_parallel: The tensor and context parallelism, or None if the recipe has neither.
    """

    target: Transformed
    mesh: Mesh
    lockstep: Lockstep
    placement: Placement
    model_parallel: "ModelParallel | None" = None


class Backend:
    """Trains on one device, or on tensor-parallel ranks alone. Making one distributes the model's weights."""

    name = "single"
    # Whether the model's parameters become DTensors.
    has_dtensors = False
    # Whether the gradients never appear on the model's parameters in a form that another optimizer could use.
    hides_gradients = False

    def __init__(self, setup: Setup) -> None:
        target = setup.target
        assert target.optimizer is not None
        self.target = target
        self.mesh = setup.mesh
        self.lockstep = setup.lockstep
        self.placement = setup.placement
        self.model_parallel = setup.model_parallel
        self.model = target.model
        self.optimizer = target.optimizer
        self.policy = ShardingPolicy.of(target.recipe, setup.mesh.layout)

        # Whether the weights that the run does not step keep their gradients, for an optimizer of the user's own.
        # A CUDA graph needs all gradients to stay where it has put them.
        self.leaves_gradients = not self.hides_gradients and not target.recipe.cuda_graphs.is_on
        # It is false while this rank runs a padding micro-batch, only to take part in the collectives.
        self.counts_as_use = True
        # The optimizer's parameters of which this rank holds only a data-parallel shard.
        self.sharded: set[Tensor] = set()
        # The parameter that stands for each one that the model came with, if the back end has made new ones.
        self.replaced: dict[Tensor, Tensor] = {}
        # What `run.applied` says about the back end.
        self.details: dict[str, Any] = {}

        self.placement.follow(target)
        self.distribute()

    def distribute(self) -> None:
        """Puts the weights where they belong, and points the optimizer at them."""
        self.placement.place_all()
        flatten_rnn_weights(self.model)
        move_state_to_weights(self.optimizer, parameters_of(self.optimizer))

    # The passes of a micro-batch.

    def start_micro_batch(self) -> None:
        """Forgets any forward pass that had no backward pass."""

    def call(self, function: Callable[[], Result]) -> Result:
        """Runs `function`, a forward pass, during which the weights outside the blocks are gathered."""
        return function()

    def backward(self, loss: Tensor, last: bool) -> None:
        """Adds to the gradients, averaged over the ranks. `last` marks the last micro-batch of a batch."""
        loss.backward()

    def release(self) -> None:
        """Frees the weights that a forward pass with no backward pass has left gathered."""

    # The update.

    def usage(self) -> bytes:
        """Returns one byte for each parameter, which says whether this rank's batches gave it a gradient."""
        return b""

    def step(self, used: bytes, apply: Callable[[], None]) -> None:
        """Calls `apply` while the optimizer's parameters have their final gradients.

        Args:
            used: The result of `usage`, merged over the ranks.
            apply: Clips the gradients and steps the optimizer.
        """
        apply()

    def norm_and_totals(self, weights: list[Tensor], totals: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the global norm of these weights' gradients, and `totals` summed over the data-parallel ranks.

        They are computed together so that one collective serves both.
        """
        mesh = self.mesh
        if not self.sharded and mesh.tensor_group.size == 1:
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            return norm_of(gradients, self.target.device), mesh.data_group.sum(totals)

        # The model-parallel ranks of a sample have the same totals, so only the first of them adds its own.
        own_totals = totals if mesh.sample_group.rank == 0 else torch.zeros_like(totals)
        own_square = self._own_squared_norm(weights).to(totals.dtype).view(1)
        summed = mesh.stage_group.sum(torch.cat([own_totals, own_square]))
        return summed[-1].float().sqrt(), summed[:-1]

    def clear_gradients(self) -> None:
        """Clears the gradients after an update."""
        self.optimizer.zero_grad()
        if not self.leaves_gradients:
            self.model.zero_grad()

    def discard_gradients(self) -> None:
        """Clears the gradients of an update that will not be made."""
        self.clear_gradients()

    # Other optimizers, which the user's loop steps over weights that the run does not.

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Prepares such an optimizer for this back end's parameters, or refuses it."""
        if not self.leaves_gradients:
            raise RecipeError(
                f"Under DeepSpeed, a pipeline or cuda_graphs=step, this {type(optimizer).__name__} would find no "
                "gradients. Pass all optimizers to apply_recipe, as a list."
            )

    def live_weights(self) -> dict[Tensor, Tensor]:
        """Maps each tensor that gets a gradient in a backward pass to the model's weight that it stands for."""
        return {weight: weight for weight in self.model.parameters()}

    # Where the state lies, for saving and loading. full_tensors.py adds tensor parallelism to the first two.

    def unsharded(self, tensor: Tensor) -> Tensor:
        """Gathers an entry of the model's state dict over the data-parallel ranks and the stages."""
        return tensor.detach()

    def own_shard(self, tensor: Tensor) -> Shard:
        """Returns what this rank holds of `unsharded(tensor)`. It also takes the optimizer's parameters."""
        return Shard.full(tensor)

    def holds(self, weight: Tensor) -> bool:
        """Whether this rank takes part in updating one of the optimizer's parameters."""
        return weight.numel() > 0

    def copies_of(self, weight: Tensor) -> int:
        """Returns how many ranks of the weight group hold the same values of `weight` as this one."""
        return self.policy.replicas if weight in self.sharded else self.mesh.weight_group.size

    def weights_behind_optimizer(self) -> dict[Tensor, Tensor]:
        """Maps each of the optimizer's parameters to the model's weight that it stands for."""
        return {weight: weight for weight in parameters_of(self.optimizer)}

    def state_like(self, weight: Tensor, value: Tensor) -> Tensor:
        """Returns a copy of the full tensor `value` that the optimizer can use with its parameter `weight`."""
        return value.to(weight.device, copy=True)

    def weights_loaded(self) -> None:
        """Catches up after new values were written into the shards of the model's weights."""

    def own_state(self) -> dict[str, Any]:
        """Returns whatever else this rank carries from step to step, for a checkpoint."""
        return {}

    def set_own_state(self, state: dict[str, Any]) -> None:
        """Takes back the result of `own_state`, which may be empty or come from another back end."""

    def _own_squared_norm(self, weights: list[Tensor]) -> Tensor:
        """Returns this rank's term in the squared norm. A gradient that n ranks hold counts 1/n on each."""
        gradients_by_copies = defaultdict(list)
        for weight in weights:
            if weight.grad is None:
                continue
            tensor_copies = 1 if shard_spec_of(weight) else self.mesh.layout.tensor
            gradients_by_copies[self.copies_of(weight) * tensor_copies].append(weight.grad)

        device = self.target.device
        terms = [norm_of(gradients, device).square() / copies for copies, gradients in gradients_by_copies.items()]
        if not terms:
            return torch.zeros((), device=device)
        return sum(terms[1:], start=terms[0])


class AsGathered(Backend):
    """The back end of the estimator's traces when weights are gathered in half precision.

    It runs on one device, on which every weight is the half copy that a real rank's passes would see.
    """

    def distribute(self) -> None:
        compute = self.target.dtypes.compute
        self.placement.casts = {id(weight): compute for weight in self.model.parameters() if weight.is_floating_point()}
        super().distribute()
