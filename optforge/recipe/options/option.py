"""The base class of a recipe's groups, and the small types that their methods use.

Code outside `recipe` never compares an option's name. It reads a fact that the group declares:

    class Sharding(Option):
        uses_fsdp = Fact("grad_op", "full", "hybrid", "offload")

    if recipe.sharding.uses_fsdp: ...

So a new option is added to the facts that hold for it, in one file, and the training, the estimator and the planner
follow.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

# The `Recipe` that an option is part of. That type cannot be named here, because recipe.py imports the options.
ParentRecipe: TypeAlias = Any


@dataclass(frozen=True)
class Machine:
    """What an option needs to know of a device: whether it is a CUDA GPU, and its compute capability."""

    cuda: bool
    capability: tuple[int, int] = (0, 0)

    @property
    def from_ampere(self) -> bool:
        """Whether it is a GPU of the Ampere generation or later, which have bf16, TF32 and flash attention."""
        return self.capability >= (8, 0)


class PlanScope(NamedTuple):
    """What a plan is searching for, from which each group chooses the options that are worth trying.

    Attributes:
        machine: The device that the plan is for.
        ranks: The number of ranks.
        allow_lossy: Whether options that change the maths may be tried.
        keeps_split: Whether the batch must not be split further, because the model's samples depend on each other.
        can_capture: Whether the model's step can be captured as a CUDA graph.
        is_survey: Whether the plan compares many GPUs, and so has time for the main techniques only.
        is_mostly_frozen: Whether most weights are frozen, so that quantizing them would save memory.
    """

    machine: Machine
    ranks: int
    allow_lossy: bool = False
    keeps_split: bool = False
    can_capture: bool = True
    is_survey: bool = False
    is_mostly_frozen: bool = False


class Tolerance(NamedTuple):
    """The relative errors against a plain fp32 loop that rounding alone may cause in `verify`.

    The defaults are those of fp32. Tolerances compare as tuples, so `max` of several is the one with the widest `loss`.

    Attributes:
        loss: The error of a step's loss.
        grad_norm: The error of the gradients' norm.
        update: The error of a weight's update.
        optimizer_state: The error of the optimizer's state.
        buffer: The error of a buffer, such as BatchNorm's running mean.
        rounding: The name of the format whose rounding this allows for, for messages.
        control_dtype: The autocast dtype of a control: a second plain loop, which shows what such rounding does to the
            model at hand. None means that there is no control.
        control_is_alike: Whether the control rounds as the recipe does, so that it can stand in for the fp32 loop.
    """

    loss: float = 1e-4
    grad_norm: float = 2e-3
    update: float = 1e-2
    optimizer_state: float = 1e-2
    buffer: float = 1e-3
    rounding: str = "fp32"
    control_dtype: str | None = None
    control_is_alike: bool = False


class Fact:
    """A read-only attribute of a group that is true for the options with these names."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __get__(self, option: "Option | None", _: type | None = None) -> bool:
        return option is not None and option.name in self.names


class Option:
    """One group of a recipe. A subclass is a frozen dataclass whose first field, `name`, is the chosen option.

    The defaults suit a technique that refuses nothing, keeps the maths, and is left alone by a plan.
    """

    name: Any  # Each subclass narrows this to a `Literal` of its options.

    # Whether the estimator traces a step with the option. If not, it works out the cost from a trace without it.
    is_traced = True

    @property
    def is_on(self) -> bool:
        """Whether an option other than `none` is chosen."""
        return self.name != "none"

    @property
    def tolerance(self) -> Tolerance:
        """The errors that `verify` allows a recipe with this option."""
        return Tolerance()

    def refusals(self, recipe: ParentRecipe) -> Iterator[str]:
        """Yields a message for each conflict with the rest of `recipe`. Each names the cause and the fix."""
        return iter(())

    def refusals_on(self, recipe: ParentRecipe, machine: Machine) -> Iterator[str]:
        """Yields a message for each reason why this option cannot run on `machine`."""
        return iter(())

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        """Returns the options that a plan tries, with the default first. With none, the plan leaves the group alone."""
        return []

    def as_traced(self, recipe: ParentRecipe, machine: Machine) -> Self:
        """Returns the option under which one CPU runs the operators that this one would run on `machine`."""
        return self if self.is_traced else type(self)()

    def unchecked(self, recipe: ParentRecipe, machine: Machine, ranks: int) -> Iterator[str]:
        """Yields the parts of this option whose estimate has not been compared with measurements, for a note."""
        return iter(())
