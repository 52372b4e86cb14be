"""The arguments that describe a user's model and its batches, which every public entry point takes alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from optforge.batches.counts import CountFn
from optforge.batches.micro_batches import SplitFn
from optforge.techniques.blocks import Blocks

LossFn = Callable[[Any, Any], Any]
TensorPlan = Mapping[str, Any]


@dataclass(frozen=True)
class ModelOptions:
    """What `apply_recipe`, `estimate`, `plan` and `verify` are told about a model, beside the recipe.

    Attributes:
        loss_fn: Takes the model's output and the target, and returns the loss. None if the model returns its own.
        blocks: The repeated blocks, as modules, classes or class names. None finds them.
        count_fn: Takes the inputs and the target of a micro-batch, and returns how many items its loss averages.
        split_fn: Takes the inputs, the target and a size, and yields micro-batches. None cuts the first dimension.
        tensor_plan: How tensor parallelism shards each layer, by a pattern of the layer's name.
    """

    loss_fn: LossFn | None = None
    blocks: Blocks | None = None
    count_fn: CountFn | None = None
    split_fn: SplitFn | None = None
    tensor_plan: TensorPlan | None = None

    def as_keywords(self) -> dict[str, Any]:
        """Returns the options as keyword arguments for a public entry point."""
        return {field.name: getattr(self, field.name) for field in fields(self)}
