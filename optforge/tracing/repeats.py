"""Finds the blocks of a model that repeat, so that a trace can leave most of them out.

Of each stretch five units are traced. The first and the last may differ at their edges, and the middle one of the three
between them stands for all that are left out.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

_TRACED_UNITS = 5
_LONGEST_PERIOD = 8
# Their models loop over the list as it is. Another's forward method may treat a block by its number.
_LOOPS_PLAINLY = ("transformers.", "optforge.", "torch.nn.", "timm.")
_PLAIN_VALUES = (bool, int, float, str, type(None))


class Stretch(NamedTuple):
    middle: int  # the first block of the unit that stands for the others, among those that are traced
    left_out: int  # blocks


class Repeats(NamedTuple):
    """With no stretches, the trace is of the whole model."""

    prefix: str = ""  # of the blocks' names
    period: int = 1
    stretches: tuple[Stretch, ...] = ()

    @property
    def left_out(self) -> int:
        return sum(each.left_out for each in self.stretches)

    def number_in(self, name: str) -> int | None:
        """Of the block that a module or weight of this name is in."""
        number = name.removeprefix(self.prefix).partition(".")[0]
        return int(number) if self.stretches and name.startswith(self.prefix) and number.isdigit() else None

    def shifts(self, block: int) -> range:
        """How much later in the whole model each block is that this one stands for."""
        before = sum(each.left_out for each in self.stretches if each.middle + self.period <= block)
        own = sum(each.left_out for each in self.stretches if 0 <= block - each.middle < self.period)
        return range(before, before + own + 1, self.period)

    def shifted(self, name: str, shift: int) -> str:
        if not shift or (number := self.number_in(name)) is None:
            return name
        return f"{self.prefix}{number + shift}{name.removeprefix(f'{self.prefix}{number}')}"

    def shifts_of(self, name: str) -> range:
        return range(1) if (number := self.number_in(name)) is None else self.shifts(number)

    def spread(self, by_name: dict[str, Any]) -> dict[str, Any]:
        """With an entry for each name in the whole model."""
        found = {self.shifted(name, shift): value for name, value in by_name.items() for shift in self.shifts_of(name)}
        return {name: found[name] for name in self.by_block(list(found), str)}

    def by_block(self, items: list[Any], name_of: Callable[[Any], str]) -> list[Any]:
        """In the model's order. What is in no block stays after the blocks that came before it."""
        keys, latest = [], -1
        for number in map(self.number_in, map(name_of, items)):
            keys.append(latest if number is None else number)
            latest = max(latest, keys[-1])
        return [items[index] for index in sorted(range(len(items)), key=keys.__getitem__)]

    def order(self, calls: Sequence[str]) -> list[tuple[int, int]]:
        """The whole model's calls, each as a traced call and its shift in blocks."""
        found: list[tuple[int, int]] = []
        passed = 0
        for index, name in enumerate(calls):
            number = self.number_in(name)
            shifts = range(passed, passed + 1) if number is None else self.shifts(number)
            found, passed = found + [(index, shift) for shift in shifts], shifts[-1]
        return sorted(found, key=sum)


WHOLE = Repeats()


class Pattern(NamedTuple):
    """From `start` on, each of the blocks in the list `owner` is like the one `period` before it."""

    owner: str
    blocks: int
    start: int
    period: int

    def repeats(self, cut: int | None = None, every: int = 1) -> Repeats:
        """If a technique treats the blocks before `cut` apart, or one in `every`."""
        period, stretches, gone = math.lcm(self.period, every), [], 0
        bounds = sorted({self.start, min(self.blocks, max(self.start, cut or 0)), self.blocks})
        for first, end in itertools.pairwise(bounds):
            if (left_out := ((end - first) // period - _TRACED_UNITS) * period) > 0:
                stretches.append(Stretch(first - gone + 2 * period, left_out))
                gone += left_out
        return Repeats(f"{self.owner}." if self.owner else "", period, tuple(stretches))


def pattern_of(model: nn.Module, blocks: list[nn.Module]) -> Pattern | None:
    lists = ((name, each) for name, each in model.named_modules() if type(each) in (nn.ModuleList, nn.Sequential))
    owner, holder = next(((name, each) for name, each in lists if list(each) == blocks), ("", None))
    if holder is None or len(blocks) <= _TRACED_UNITS or any(not n.isdigit() for n, _ in holder.named_children()):
        return None
    parent = model.get_submodule(owner.rpartition(".")[0])
    weights = [weight for block in blocks for weight in block.parameters()]
    if not type(parent).__module__.startswith(_LOOPS_PLAINLY) or len(set(weights)) < len(weights):
        return None
    settings = vars(parent.config).values() if hasattr(parent, "config") else ()
    by_block = [value for value in settings if isinstance(value, list | tuple) and len(value) == len(blocks)]
    looks = [(_look_of(block), [values[number] for values in by_block]) for number, block in enumerate(blocks)]

    def pattern(period: int) -> Pattern:
        odd = (number + 1 for number in reversed(range(len(looks) - period)) if looks[number] != looks[number + period])
        return Pattern(owner, len(blocks), next(odd, 0), period)

    return min(map(pattern, range(1, _LONGEST_PERIOD + 1)), key=lambda each: each.start + _TRACED_UNITS * each.period)


def _look_of(block: nn.Module) -> list[Any]:
    found: list[Any] = [(name, w.shape, w.dtype, w.requires_grad) for name, w in block.named_parameters()]
    for module in block.modules():
        own = {key: value for key, value in vars(module).items() if isinstance(value, _PLAIN_VALUES)}
        found.append((type(module), {key: value for key, value in own.items() if not key.endswith(("_idx", "_id"))}))
    return found
