"""Has the ranks say what they will do before each group of collectives, so that they disagree aloud and never hang.

A call on the run, such as a step or a save, is always announced with one small message. A turn is the gather or the
reduction of one sharded unit inside such a call. Announcing every turn would cost a collective for each block, so the
ranks remember the path of turns that followed each kind of call:

    after (STEP, 1 micro-batch):  forward 0, forward 1, forward 2, backward 0, backward 2, backward 1, ..., the end

They announce each turn during the first two updates, and wherever the path is new. After that, a rank that follows the
path says nothing. A rank that leaves it stops before its collective, and asks the others through the side channel. If
they all leave it at the same turn, they announce their turns again for a while. Otherwise every rank gets an error that
says where they parted.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from optforge.errors import RecipeError
from optforge.parallel.sync.side_channel import SideChannel, Turn, Turns
from optforge.runtime.world import World

_run_numbers = itertools.count()
_CHECKED_UPDATES = 2  # They come at the start, and after the ranks have changed their path together.
_VALUES_A_MESSAGE = 3  # Every message has one size, so that any two can meet in one collective.


class Action(IntEnum):
    """What a rank is about to do. When the ranks' calls differ, the one with the lowest number leads."""

    # The turns of a unit.
    FORWARD = 0
    BACKWARD = 1
    BACKWARD_ENDS = 2
    # The calls on a run.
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
    CALL = 14  # A call of a frozen model.
    GIVE_UP = 15  # It takes the place of a step for which this rank has no batch.


@dataclass(frozen=True)
class Message:
    """What one rank has announced: its action, and the numbers that it passed to `say`, padded with zeros."""

    action: Action
    values: tuple[float, ...]


class _Received(NamedTuple):
    message: Message
    wants_stop: bool
    run_number: float


class Lockstep:
    """Keeps the ranks of `world` at the same calls and turns of one run.

    Attributes:
        wants_stop: Whether this rank wants the training to stop. A signal handler may set it.
        passes_on_stop: Under a pipeline, whether any stage wants to stop. It is sent in place of `wants_stop`.
        stop_agreed: Whether any rank wanted to stop, as of the last message.
        update_follows: Whether the micro-batches that are running end with an update.
        side: The side channel. A back end whose turns can differ sets it, and without one no turn is checked.
        unit_names: The name of each of that back end's units, for the errors.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.wants_stop = False
        self.passes_on_stop: bool | None = None
        self.stop_agreed = False
        self.update_follows = False
        self.side: SideChannel | None = None
        self.unit_names: list[str] = []

        self._run_number = world.broadcast(next(_run_numbers))  # All runs of a process talk on the same group.
        # The path that follows each kind of call. A None in it stands for the next call, which ends the path.
        self._paths: dict[Hashable, list[Turn | None]] = {}
        self._path: list[Turn | None] = []
        self._position = 0
        self._checked_updates_left = _CHECKED_UPDATES

    def say(self, action: Action, *values: float) -> list[Message]:
        """Announces a call on the run, with up to three numbers. Returns every rank's message."""
        if self.side:
            if self.side.found:  # The process groups are closed, and all that is left is to leave.
                if action is Action.CLOSE:
                    return [Message(action, ())]
                raise self._conflict(self.side.found)
            self._advance(None, shown_as=Turn(action, 0))

        messages = self._exchange(action, *values)
        leading_action = min(message.action for message in messages)
        if leading_action in (Action.UPDATE, Action.CALL) and self._checked_updates_left:
            self._checked_updates_left -= 1
        self._start_path(after=leading_action)
        return messages

    def expect_passes(self, action: Action, count: int) -> None:
        """Notes that all ranks have agreed to run `count` micro-batches next."""
        self.update_follows = action is Action.STEP
        self._start_path(after=(action, count))

    def take_turn(self, action: Action, unit: int) -> None:
        """Returns once it is safe to start the unit's collective."""
        if not self.side:
            return
        turn = Turn(action, unit)
        if self._advance(turn, shown_as=turn):
            return
        messages = self._exchange(action, unit)
        if len(set(messages)) > 1:
            self._paths.clear()  # The ranks have noted different turns in them.
            self._start_path(after=None)
            raise self.disagreement(messages)

    def explain(self, error: BaseException) -> None:
        """Raises the real cause, if `error` comes from a collective that was aborted because the ranks parted."""
        if self.side and isinstance(error, RuntimeError):
            turns = self.side.conflict()
            if turns:
                raise self._conflict(turns) from None

    def disagreement(self, messages: list[Message]) -> RecipeError:
        """Returns the refusal for ranks that have sent these different messages."""
        turns = {}
        for rank, message in enumerate(messages):
            unit = int(message.values[0]) if message.values else 0
            turns[rank] = Turn(message.action, unit)
        return self._conflict(turns)

    def _exchange(self, action: Action, *values: float) -> list[Message]:
        wants_stop = self.wants_stop if self.passes_on_stop is None else self.passes_on_stop
        padding = (0,) * (_VALUES_A_MESSAGE - len(values))
        try:
            rows = self.world.exchange(action, wants_stop, *values, *padding, self._run_number)
        except RuntimeError as error:
            self.explain(error)
            raise
        if self.side:
            self.side.confirm()

        received = [
            _Received(Message(Action(int(their_action)), tuple(their_values)), bool(their_stop), run_number)
            for their_action, their_stop, *their_values, run_number in rows
        ]
        if len({each.run_number for each in received}) > 1:
            raise RecipeError(
                "The ranks are at calls on different runs. With several runs, every rank has to make the same calls "
                "in the same order, and so needs as many batches."
            )
        self.stop_agreed = any(each.wants_stop for each in received)
        return [each.message for each in received]

    def _start_path(self, after: Hashable) -> None:
        self._path = self._paths.setdefault(after, [])
        self._position = 0

    def _advance(self, turn: Turn | None, shown_as: Turn) -> bool:
        """Moves one place along the path, and returns whether `turn` is the one that all ranks have agreed on there.

        If it is not, the path is rewritten from here on, and all ranks are about to send a message.
        """
        assert self.side is not None
        position = self._position
        self._position += 1
        path_is_trusted = not self._checked_updates_left and position < len(self._path)
        if path_is_trusted:
            if self._path[position] == turn:
                self.side.note(shown_as)
                return True
            differing_turns = self.side.ask(shown_as)
            if differing_turns:
                raise self._conflict(differing_turns)
            self._checked_updates_left = _CHECKED_UPDATES
        self._path[position:] = [turn]
        return False

    def _conflict(self, turns: Turns) -> RecipeError:
        places = {rank: self._describe(turn) for rank, turn in sorted(turns.items())}
        first = min(places)
        other = next((rank for rank, place in places.items() if place != places[first]), max(places))

        is_inside_model = [turn.action <= Action.BACKWARD_ENDS for turn in turns.values()]
        fixes = []
        if not all(is_inside_model):
            fixes.append("Every rank has to make the same calls on the run, in the same order.")
        if any(is_inside_model):
            fixes.append(
                "A sharded block is gathered by all ranks together, so all have to run the same blocks. "
                "Use sharding.scope=model, sharding=zero2 or sharding=ddp."
            )
        fix = " ".join(fixes)
        return RecipeError(f"Rank {first} is at {places[first]} while rank {other} is at {places[other]}. {fix}")

    def _describe(self, turn: Turn) -> str:
        action = Action(turn.action)
        if action in (Action.FORWARD, Action.BACKWARD):
            return f"the {action.name.lower()} pass of {self.unit_names[turn.unit]}"
        if action is Action.BACKWARD_ENDS:
            return "the end of the backward pass"
        if action is Action.FINISH_EVALUATING:
            return "the end of run.evaluate"
        return f"run.{action.name.lower()}"
