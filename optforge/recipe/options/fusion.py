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
    unpad: bool | None = None
    experts: bool | None = None
    norm: bool | None = None
    rotary: bool | None = None
    gated_mlp: bool | None = None
    lora: bool | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) is None:
                object.__setattr__(self, field.name, self.is_on)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle lacks the switches that are newer than it."""
        vars(self).update(state)
        self.__post_init__()

    def against_unpadding(self, recipe: Any, shapes_vary: bool) -> str | None:
        """Why this recipe cannot attend record by record, if it cannot."""
        compiling, attention = recipe.compile_mode, recipe.attention
        if recipe.pipeline.is_on:
            return "a pipeline's stages send each other the padded shapes"
        if shapes_vary and (recipe.cuda_graphs.is_on or compiling.makes_graphs):
            return "a CUDA graph needs fixed shapes, which data.pack=true gives"
        if compiling.is_on and not compiling.by_block:
            return "compile_mode.scope=model compiles the model with its padding"
        if attention.kernel or not attention.allows("flash"):
            return f"attention={attention.kernel or attention.name} chooses the kernel"
        return None

    def chunks_loss(self, recipe: Any) -> bool:
        """The chunked loss takes the head's gradient at once, which zero_bubble puts off."""
        return bool(self.vocab_loss or recipe.is_model_parallel) and not recipe.pipeline.splits_backward

    def as_traced(self, recipe: Any, machine: Machine) -> Self:
        traced = replace(self, vocab_loss=self.chunks_loss(recipe), cpu_heap=False, unpad=False)
        # A trace has neither float8 nor a pipeline, and so would fuse the adapters where a run does not.
        in_float8 = recipe.precision.in_float8 and not recipe.quantization.is_on
        if in_float8 or recipe.pipeline.splits_backward:
            traced = replace(traced, lora=False)
        return replace(traced, cpu_matmul=False, cpu_embedding=False) if machine.cuda else traced
