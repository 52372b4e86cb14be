"""Before each group of collectives the ranks say what they will do, so that they disagree aloud and never hang."""

from dataclasses import dataclass
from enum import IntEnum

from optforge.errors import RecipeError
from optforge.runtime.world import World


class Action(IntEnum):
    """When ranks differ, the lowest leads."""

    FORWARD = 0
    BACKWARD = 1
    STEP = 2
    MICROBATCHES = 3
    UPDATE = 4
    EVALUATE = 5
    FINISH_EVALUATING = 6
    STATE_DICT = 7
    SAVE = 8
    LOAD = 9
    CLOSE = 10


@dataclass(frozen=True)
class Message:
    action: Action
    values: tuple[float, ...]


class Lockstep:
    _WIDTH = 3  # every message has one size, so that any two can meet

    def __init__(self, world: World) -> None:
        self.world = world
        self.unit_names: list[str] = []
        self.wants_stop = False  # a signal handler may set it; it travels with the next message
        self.passes_on_stop: bool | None = None  # under a pipeline, whether any stage wants to stop
        self.stop_agreed = False

    def say(self, action: Action, *values: float) -> list[Message]:
        stop = self.wants_stop if self.passes_on_stop is None else self.passes_on_stop
        rows = self.world.exchange(action, stop, *values, *[0] * (self._WIDTH - len(values)))
        self.stop_agreed = any(row[1] for row in rows)
        return [Message(Action(int(row[0])), tuple(row[2:])) for row in rows]

    def expect_passes(self, action: Action, count: int) -> None:
        """All ranks have agreed to run `count` micro-batches next."""

    def explain(self, error: BaseException) -> None:
        """Raises the cause, if `error` comes from ranks that took different paths."""

    def agree(self, action: Action, unit: int) -> None:
        messages = self.say(action, unit)
        if len(set(messages)) > 1:
            raise self.disagreement(messages)

    def disagreement(self, messages: list[Message]) -> RecipeError:
        first = self._describe(messages[0])
        rank, other = next((n, text) for n, text in enumerate(map(self._describe, messages)) if text != first)
        fix = "Every rank has to make the same calls on the run, in the same order."
        if all(message.action <= Action.BACKWARD for message in messages):
            fix = (
                "A sharded block is gathered by all ranks together, so all have to run the same blocks. "
                "Use sharding.scope=model, sharding=zero2 or sharding=ddp."
            )
        return RecipeError(f"Rank 0 is at {first} while rank {rank} is at {other}. {fix}")

    def _describe(self, message: Message) -> str:
        if message.action <= Action.BACKWARD:
            return f"the {message.action.name.lower()} pass of {self.unit_names[int(message.values[0])]}"
        return (
            "the end of run.evaluate"
            if message.action is Action.FINISH_EVALUATING
            else f"run.{message.action.name.lower()}"
        )
