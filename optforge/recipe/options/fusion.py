"""The fusion group: the speed-ups that keep the maths, each with a switch of its own."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from optforge.recipe.options.option import Machine, Option, ParentRecipe


@dataclass(frozen=True)
class Fusion(Option):
    """The fusions. A switch that is left as None follows `name`.

    Attributes:
        name: `auto` turns every switch on, and `none` turns every switch off.
        optimizer: Uses the fused kernel of torch's Adam, AdamW or SGD.
        vocab_loss: Computes the cross-entropy over the vocabulary a few rows at a time, without the full logits.
        activations: Replaces the spelled-out GELU of `transformers` with torch's.
        cpu_matmul: Uses the fastest matmuls that a CPU has, and widens half-precision ones where it lacks that dtype.
        cpu_heap: Stops glibc from handing freed memory back to the system between steps.
        cpu_embedding: On a CPU, adds each micro-batch's rows to a large embedding's gradient without a second dense
            one.
        unpad: Runs a padded batch without its padding, with varlen attention.
        experts: Runs the experts of a mixture as grouped matmuls.
        norm: Runs each RMSNorm as one kernel.
        rotary: Applies rotary position embeddings in one kernel.
        gated_mlp: Runs the activation and the product of a gated MLP as one kernel.
        mixers: Runs the gated delta rule of linear attention with a backward pass of its own.
        lora: Runs a LoRA adapter together with its base layer.
    """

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
    mixers: bool | None = None
    lora: bool | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) is None:
                object.__setattr__(self, field.name, self.is_on)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loads a pickle. The switches that are newer than the pickle follow `name`."""
        vars(self).update(state)
        self.__post_init__()

    def against_unpadding(self, recipe: ParentRecipe, shapes_vary: bool) -> str | None:
        """Returns the reason why `recipe` cannot use varlen attention, or None if it can.

        `shapes_vary` says whether the number of tokens changes from batch to batch. With packed sequences it does not.
        """
        compile_mode = recipe.compile_mode
        attention = recipe.attention
        if recipe.pipeline.is_on:
            return "a pipeline's stages send each other the padded shapes"
        if shapes_vary and (recipe.cuda_graphs.is_on or compile_mode.makes_graphs):
            return "a CUDA graph needs fixed shapes, which data.pack=true gives"
        if compile_mode.is_on and not compile_mode.by_block:
            return "compile_mode.scope=model compiles the model with its padding"
        if attention.kernel or not attention.allows("flash"):
            return f"attention={attention.kernel or attention.name} chooses the kernel"
        return None

    def chunks_loss(self, recipe: ParentRecipe) -> bool:
        """Returns whether the loss over the vocabulary is computed in chunks, as model parallelism always asks."""
        if recipe.pipeline.splits_backward:
            return False  # The chunked loss takes the head's gradient at once, and this schedule defers it.
        return bool(self.vocab_loss or recipe.is_model_parallel)

    def as_traced(self, recipe: ParentRecipe, machine: Machine) -> Self:
        # A trace has full rows. Those get varlen attention where the model would otherwise make a dense mask.
        takes_varlen = self.unpad and not self.against_unpadding(recipe, shapes_vary=False)
        traced = replace(self, vocab_loss=self.chunks_loss(recipe), cpu_heap=False, unpad=takes_varlen)
        # A trace has neither float8 nor a pipeline, so it would fuse the adapters where a run does not.
        in_float8 = recipe.precision.in_float8 and not recipe.quantization.is_on
        if in_float8 or recipe.pipeline.splits_backward:
            traced = replace(traced, lora=False)
        if machine.cuda:
            traced = replace(traced, cpu_matmul=False, cpu_embedding=False)
        return traced
