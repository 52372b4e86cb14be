"""Before each group of collectives the ranks say what they will do, so that they disagree aloud and never hang."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum

from optforge.errors import RecipeError
from optforge.parallel.sync.side_channel import SideChannel
from optforge.runtime.world import World

_numbers = itertools.count()
_CHECKED_UPDATES = 2  # at the start, and after the ranks have changed their path together


class Action(IntEnum):
    """When ranks differ, the lowest leads."""

    FORWARD = 0
    BACKWARD = 1
    BACKWARD_ENDS = 2
    STEP = 3
    MICROBATCHES = 4
    UPDATE = 5
    EVALUATE = 6
    FINISH_EVALUATING = 7
    STATE_DICT = 8
    SAVE = 9
    LOAD = 10
    CLOSE = 11
    GATHERED = 12
    LOAD_STATE_DICT = 13
    CALL = 14  # of a frozen model
    GIVE_UP = 15  # in place of a step, for which this rank has no batch


@dataclass(frozen=True)
class Message:
    action: Action
    values: tuple[float, ...]


Turn = tuple[Action, int]  # what a rank does next, and to which unit


class Lockstep:
    """Calls on the run are always announced. Turns through the sharded units are announced only while they are new.

    All ranks remember the path of turns that they last agreed on after each kind of call. A rank that follows it says
    nothing. One that leaves it stops before its collective, and asks the others through the side channel.
    """

    _WIDTH = 3  # every message has one size, so that any two can meet

    def __init__(self, world: World) -> None:
        self.world = world
        self._number = world.broadcast(next(_numbers))  # runs share the group on which they talk
        self.unit_names: list[str] = []
        self.wants_stop = False  # a signal handler may set it; it travels with the next message
        self.passes_on_stop: bool | None = None  # under a pipeline, whether any stage wants to stop
        self.stop_agreed = False
        self.update_follows = False  # the micro-batches that are running
        self.side: SideChannel | None = None  # set by a back end whose turns matter
        self._paths: dict[Hashable, list[Turn | None]] = {}  # None ends a path: a message comes next
        self._path: list[Turn | None] = []
        self._position = 0
        self._checked_updates = _CHECKED_UPDATES

    def say(self, action: Action, *values: float) -> list[Message]:
        if self.side and self.side.found:  # the groups are closed, and all that is left is to leave
            if action is Action.CLOSE:
                return [Message(action, ())]
            raise self._conflict(self.side.found)
        if self.side:
            self._follows(None, (action, 0))
        messages = self._exchange(action, *values)
        lead = min(message.action for message in messages)
        if lead in (Action.UPDATE, Action.CALL):
            self._checked_updates = max(0, self._checked_updates - 1)
        self._start_path(lead)
        return messages

    def expect_passes(self, action: Action, count: int) -> None:
        """All ranks have agreed to run `count` micro-batches next."""
        self.update_follows = action is Action.STEP
        self._start_path((action, count))

    def take_turn(self, action: Action, unit: int) -> None:
        """Returns once it is safe to start the unit's collective."""
        if self.side and not self._follows((action, unit), (action, unit)):
            messages = self._exchange(action, unit)
            if len(set(messages)) > 1:
                self._paths.clear()  # the ranks have noted different turns
                self._start_path(None)
                raise self.disagreement(messages)

    def explain(self, error: BaseException) -> None:
        """Raises the cause, if `error` comes from ranks that took different paths."""
        if self.side and isinstance(error, RuntimeError) and (turns := self.side.conflict()):
            raise self._conflict(turns) from None

    def disagreement(self, messages: list[Message]) -> RecipeError:
        return self._conflict({n: (m.action, int(m.values[0]) if m.values else 0) for n, m in enumerate(messages)})

    def _exchange(self, action: Action, *values: float) -> list[Message]:
        stop = self.wants_stop if self.passes_on_stop is None else self.passes_on_stop
        try:
            rows = self.world.exchange(action, stop, *values, *[0] * (self._WIDTH - len(values)), self._number)
        except RuntimeError as error:
            self.explain(error)
            raise
        if self.side:
            self.side.rest()
        if len({row[-1] for row in rows}) > 1:
            raise RecipeError(
                "The ranks are at calls on different runs. With several runs, every rank has to make the same calls "
                "in the same order, and so needs as many batches."
            )
        self.stop_agreed = any(row[1] for row in rows)
        return [Message(Action(int(row[0])), tuple(row[2:-1])) for row in rows]

    def _start_path(self, after: Hashable) -> None:
        self._path, self._position = self._paths.setdefault(after, []), 0

    def _follows(self, turn: Turn | None, shown_as: Turn) -> bool:
        """Whether all ranks are known to take this turn. If not, all of them will now send a message."""
        assert self.side is not None
        position, self._position = self._position, self._position + 1
        if not self._checked_updates and position < len(self._path):
            if self._path[position] == turn:
                self.side.note(shown_as)
                return True
            if turns := self.side.ask(shown_as):
                raise self._conflict(turns)
            self._checked_updates = _CHECKED_UPDATES
        self._path[position:] = [turn]
        return False

    def _conflict(self, turns: dict[int, tuple[int, int]]) -> RecipeError:
        texts = {rank: self._describe(Action(action), unit) for rank, (action, unit) in sorted(turns.items())}
        first = min(texts)
        other = next((rank for rank, text in texts.items() if text != texts[first]), max(texts))
        fix = "Every rank has to make the same calls on the run, in the same order."
        if any(action <= Action.BACKWARD_ENDS for action, _ in turns.values()):
            blocks = (
                "A sharded block is gathered by all ranks together, so all have to run the same blocks. "
                "Use sharding.scope=model, sharding=zero2 or sharding=ddp."
            )
            fix = blocks if all(action <= Action.BACKWARD_ENDS for action, _ in turns.values()) else f"{fix} {blocks}"
        return RecipeError(f"Rank {first} is at {texts[first]} while rank {other} is at {texts[other]}. {fix}")

    def _describe(self, action: Action, unit: int) -> str:
        if action <= Action.BACKWARD:
            return f"the {action.name.lower()} pass of {self.unit_names[unit]}"
        ends = {
            Action.BACKWARD_ENDS: "the end of the backward pass",
            Action.FINISH_EVALUATING: "the end of run.evaluate",
        }
        return ends.get(action, f"run.{action.name.lower()}")
