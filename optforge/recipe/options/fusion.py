"""The fusion group."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from optforge.recipe.options.option import Machine, Option


@dataclass(frozen=True)
class Fusion(Option):
    """A switch that is left unset follows `name`."""

    name: Literal["auto", "none"] = "auto"
    optimizer: bool | None = None
    vocab_loss: bool | None = None
    activations: bool | None = None
    cpu_matmul: bool | None = None
    cpu_heap: bool | None = None
    cpu_embedding: bool | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) is None:
                object.__setattr__(self, field.name, self.is_on)

    def chunks_loss(self, recipe: Any) -> bool:
        """The chunked loss takes the head's gradient at once, which zero_bubble puts off."""
        return bool(self.vocab_loss) and not recipe.pipeline.splits_backward

    def as_traced(self, recipe: Any, machine: Machine) -> Self:
        traced = replace(self, vocab_loss=self.chunks_loss(recipe), cpu_heap=False)
        return replace(traced, cpu_matmul=False, cpu_embedding=False) if machine.cuda else traced
