"""Several optimizers over one model, or none, as the one optimizer that the rest of optforge sees.

A user may pass `[Muon(matrices), AdamW(rest)]`, or None for a frozen model. `as_one_optimizer` wraps either in a
`JointOptimizer`, and leaves a single optimizer as it is. `as_given` undoes that, and `members_of` lists the real ones.
Schedulers are treated in the same way.
"""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optforge.errors import RecipeError

Scheduler = Any
"""Anything with a `step` method. Users bring schedulers that do not derive from torch's."""


class JointOptimizer(Optimizer):
    """Steps its `members` in turn.

    It holds no groups or state itself, so each member's own groups, state, hooks and scheduler keep working.
    """

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)
        # This sets up the tables of hooks. `Optimizer.__init__` would also ask for weights of its own.
        self.__setstate__({"defaults": {}})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The members' own groups, so that a change to one reaches its optimizer."""
        return [group for member in self.members for group in member.param_groups]

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Tensor, Any]:
        """A live view of the members' state."""
        return _JointState(self.members)

    @state.setter
    def state(self, values: MutableMapping[Tensor, Any]) -> None:
        for member in self.members:
            member.state = defaultdict(dict)
        self.state.update(values)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Steps every member. It does not call `closure`."""
        for member in self.members:
            member.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients of every member."""
        for member in self.members:
            member.zero_grad(set_to_none)


class _JointState(MutableMapping[Tensor, Any]):
    """The state of several optimizers as one mapping. Unlike theirs, it makes no entry when a missing one is read."""

    def __init__(self, members: list[Optimizer]) -> None:
        self.members = members

    def __getitem__(self, weight: Tensor) -> Any:
        return self._state_with(weight)[weight]

    def __delitem__(self, weight: Tensor) -> None:
        del self._state_with(weight)[weight]

    def __setitem__(self, weight: Tensor, value: Any) -> None:
        for member in self.members:
            if any(own is weight for group in member.param_groups for own in group["params"]):
                member.state[weight] = value
                return
        raise KeyError("None of the optimizers trains this weight.")

    def __iter__(self) -> Iterator[Tensor]:
        return (weight for member in self.members for weight in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self.members)

    def _state_with(self, weight: Tensor) -> dict[Tensor, Any]:
        """Returns the state of the member that has an entry for `weight`, or else an empty one."""
        for member in self.members:
            if weight in member.state:
                return member.state
        return {}


class JointScheduler:
    """Steps, saves and loads its `members` together."""

    def __init__(self, members: Sequence[Scheduler]) -> None:
        self.members = list(members)

    def step(self) -> None:
        """Steps every member."""
        for member in self.members:
            member.step()

    def state_dict(self) -> list[Any]:
        """Returns the members' states, in their order."""
        return [member.state_dict() for member in self.members]

    def load_state_dict(self, states: list[Any]) -> None:
        """Loads what `state_dict` returned."""
        for member, state in zip(self.members, states, strict=True):
            member.load_state_dict(state)


def members_of(joint: Optimizer | Scheduler | None) -> list[Any]:
    """Returns the user's own optimizers or schedulers: a joint one's members, a single one alone, or none for None."""
    if isinstance(joint, JointOptimizer | JointScheduler):
        return joint.members
    if joint is None:
        return []
    return [joint]


def class_name(joint: Optimizer | Scheduler | None) -> str:
    """Returns the name for messages and checkpoints, such as "AdamW" or "Muon+AdamW"."""
    return "+".join(type(member).__name__ for member in members_of(joint))


def as_given(joint: Optimizer | Scheduler | None) -> Any:
    """Returns an optimizer or a scheduler in the form in which the user passed it: one, a list, or None."""
    if isinstance(joint, JointOptimizer | JointScheduler):
        return joint.members or None
    return joint


def as_one_optimizer(given: Optimizer | Sequence[Optimizer] | None) -> Any:
    """Returns a single optimizer as it is, and a list of them, or None, as a `JointOptimizer`."""
    if given is None:
        return JointOptimizer([])
    if not isinstance(given, list | tuple):
        return given
    if not given or not all(isinstance(member, Optimizer) for member in given):
        raise RecipeError("A list of optimizers has to hold torch optimizers. For a frozen model, pass None.")
    return JointOptimizer(given)


def as_one_scheduler(given: Any, optimizer: Optimizer) -> Scheduler | None:
    """Returns the one scheduler that the run steps, or None.

    Args:
        given: A scheduler, or a *factory*, which is a function that makes one from an optimizer. A factory is called
            for each optimizer. It may also be a list of schedulers and factories, in which None stands for no
            scheduler. A list with a factory needs one entry for each optimizer.
        optimizer: What `as_one_optimizer` returned.
    """
    if given is None:
        return None
    optimizers = members_of(optimizer)
    if not optimizers:
        raise RecipeError("A frozen model has no learning rate. Drop the scheduler, or pass an optimizer.")

    if isinstance(given, list | tuple):
        entries = list(given)
    elif _is_factory(given):
        entries = [given for _ in optimizers]
    else:
        entries = [given]
    if len(entries) != len(optimizers) and any(_is_factory(entry) for entry in entries):
        raise RecipeError(f"Pass a scheduler, or None, for each of the {len(optimizers)} optimizers.")

    schedulers = []
    for index, entry in enumerate(entries):
        if _is_factory(entry):
            schedulers.append(entry(optimizers[index]))
        elif entry is not None:
            schedulers.append(entry)
    if len(schedulers) == 1 and not isinstance(optimizer, JointOptimizer):
        return schedulers[0]
    return JointScheduler(schedulers)


def _is_factory(scheduler: Any) -> bool:
    return isinstance(scheduler, type) or (callable(scheduler) and not hasattr(scheduler, "step"))
