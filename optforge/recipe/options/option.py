"""What every group of a recipe says of itself. Code outside `recipe` reads these facts, and never an option's name."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


@dataclass(frozen=True)
class Machine:
    cuda: bool
    capability: tuple[int, int] = (0, 0)

    @property
    def from_ampere(self) -> bool:
        return self.capability >= (8, 0)


class PlanScope(NamedTuple):
    machine: Machine
    ranks: int
    allow_lossy: bool = False
    keeps_split: bool = False  # for a model whose samples are coupled
    can_capture: bool = True
    is_survey: bool = False  # of many GPUs, which has time for the main techniques only
    is_mostly_frozen: bool = False


class Tolerance(NamedTuple):
    """The relative errors that rounding alone may cause in `verify`. A recipe has the widest of its options'."""

    loss: float = 1e-4
    grad_norm: float = 2e-3
    update: float = 1e-2
    optimizer_state: float = 1e-2
    buffer: float = 1e-3
    rounding: str = "fp32"
    control_dtype: str | None = None  # under whose autocast a plain loop shows what such rounding does to this model
    control_is_alike: bool = False  # so that it can stand in for the fp32 loop


class Fact:
    """An attribute that is true for these options."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __get__(self, option: Any, _: type | None = None) -> bool:
        return option is not None and option.name in self.names


class Option:
    """The defaults suit a technique that refuses nothing, keeps the maths, and is left alone by a plan."""

    name: Any
    is_traced = True  # or else its cost is worked out from a trace without it

    @property
    def is_on(self) -> bool:
        return self.name != "none"

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance()

    def refusals(self, recipe: Any) -> Iterator[str]:
        """Each names the cause and the fix."""
        return iter(())

    def refusals_on(self, recipe: Any, machine: Machine) -> Iterator[str]:
        return iter(())

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        return []

    def as_traced(self, recipe: Any, machine: Machine) -> Self:
        """The option under which one CPU runs the operators that this one would."""
        return self if self.is_traced else type(self)()

    def unchecked(self, recipe: Any, machine: Machine, ranks: int) -> Iterator[str]:
        """The parts whose estimate has not been held against measurements."""
        return iter(())
