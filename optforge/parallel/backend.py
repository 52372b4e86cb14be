"""What a back end does, written for one device. The others override the parts that differ."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from optforge.parallel.gradients import norm_of
from optforge.parallel.lockstep import Lockstep
from optforge.parallel.mesh import Mesh
from optforge.parallel.optimizers import parameters_of, rebind
from optforge.parallel.placement import Placement
from optforge.parallel.recurrent import flatten
from optforge.parallel.shards import Shard
from optforge.techniques.technique import Transformed


class Setup(NamedTuple):
    target: Transformed
    mesh: Mesh
    lockstep: Lockstep
    placement: Placement


class Backend:
    """Owns where weights and gradients lie, and how they come together. It knows nothing of batches or losses."""

    name = "single"
    has_dtensors = False

    def __init__(self, setup: Setup) -> None:
        self.target, self.mesh, self.lockstep, self.placement = setup
        target, mesh = setup.target, setup.mesh
        assert target.optimizer
        self.model, self.optimizer = target.model, target.optimizer
        self.recipe, self.device = target.recipe, target.device
        self.dtypes, self.patches, self.data_group = target.dtypes, target.patches, mesh.data_group
        self.counts_as_use = True  # false while this rank runs a batch only to keep the others company
        self.details: dict[str, Any] = {}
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
        self.model.zero_grad()

    def norm_and_totals(self, weights: list[Tensor], totals: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of these weights' gradients, and `totals` summed over the ranks: one collective serves both."""
        return norm_of([w.grad for w in weights if w.grad is not None], self.device), self.data_group.sum(totals)

    def release(self) -> None:
        """Free the weights that a forward pass with no backward has left gathered."""

    def whole(self, tensor: Tensor) -> Tensor:
        """An entry of the model's state dict, gathered if it is sharded."""
        return tensor.detach()

    def shard_of(self, tensor: Tensor) -> Shard:
        """What this rank holds of an entry of the state dict, or of one of the optimizer's parameters."""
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
