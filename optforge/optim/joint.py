"""Several optimizers over one model, or none, as the one optimizer that the rest of optforge sees."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optforge.errors import RecipeError


class JointOptimizer(Optimizer):
    """It holds nothing itself, so each member's own groups, state, hooks and scheduler keep working."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)
        self.__setstate__({"defaults": {}})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Tensor, Any]:
        return _JointState(self.members)

    @state.setter
    def state(self, values: MutableMapping[Tensor, Any]) -> None:
        for member in self.members:
            member.state = defaultdict(dict)
        self.state.update(values)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.members:
            member.zero_grad(set_to_none)


class _JointState(MutableMapping[Tensor, Any]):
    def __init__(self, members: list[Optimizer]) -> None:
        self.members = members

    def __getitem__(self, weight: Tensor) -> Any:
        return self._holding(weight)[weight]

    def __delitem__(self, weight: Tensor) -> None:
        del self._holding(weight)[weight]

    def __setitem__(self, weight: Tensor, value: Any) -> None:
        owners = (m for m in self.members for group in m.param_groups if id(weight) in map(id, group["params"]))
        next(owners).state[weight] = value

    def __iter__(self) -> Iterator[Tensor]:
        return (weight for member in self.members for weight in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self.members)

    def _holding(self, weight: Tensor) -> dict[Tensor, Any]:
        return next((member.state for member in self.members if weight in member.state), {})


class JointScheduler:
    def __init__(self, members: Sequence[Any]) -> None:
        self.members = list(members)

    def step(self) -> None:
        for member in self.members:
            member.step()

    def state_dict(self) -> list[Any]:
        return [member.state_dict() for member in self.members]

    def load_state_dict(self, states: list[Any]) -> None:
        for member, state in zip(self.members, states, strict=True):
            member.load_state_dict(state)


def members_of(joint: Any) -> list[Any]:
    """Of an optimizer or a scheduler."""
    return joint.members if isinstance(joint, JointOptimizer | JointScheduler) else [] if joint is None else [joint]


def class_name(joint: Any) -> str:
    return "+".join(type(member).__name__ for member in members_of(joint))


def as_given(joint: Any) -> Any:
    return (joint.members or None) if isinstance(joint, JointOptimizer | JointScheduler) else joint


def as_one_optimizer(given: Any) -> Any:
    """From one, a list of them, or None."""
    if given is None:
        return JointOptimizer([])
    if not isinstance(given, list | tuple):
        return given
    if not given or not all(isinstance(member, Optimizer) for member in given):
        raise RecipeError("A list of optimizers has to hold torch optimizers. For a frozen model, pass None.")
    return JointOptimizer(given)


def as_one_scheduler(given: Any, optimizer: Any) -> Any:
    """An instance, or a function from an optimizer. With several optimizers also a list, in which None is none."""
    optimizers = members_of(optimizer)
    if given is None:
        return None
    if not optimizers:
        raise RecipeError("A frozen model has no learning rate. Drop the scheduler, or pass an optimizer.")
    listed = given if isinstance(given, list | tuple) else [given] * (len(optimizers) if _makes_one(given) else 1)
    if len(listed) != len(optimizers) and any(map(_makes_one, listed)):
        raise RecipeError(f"Pass a scheduler, or None, for each of the {len(optimizers)} optimizers.")
    made = [each(optimizers[n]) if _makes_one(each) else each for n, each in enumerate(listed) if each is not None]
    return made[0] if len(made) == 1 and not isinstance(optimizer, JointOptimizer) else JointScheduler(made)


def _makes_one(scheduler: Any) -> bool:
    return isinstance(scheduler, type) or (callable(scheduler) and not hasattr(scheduler, "step"))
