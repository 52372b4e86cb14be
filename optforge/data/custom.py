"""`data=custom`: the user's own torch Dataset."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from optforge.data.samples import Batch, Samples, hold_out
from optforge.errors import RecipeError
from optforge.recipe.data import DataSettings
from optforge.recipe.targets import call_target


def load_custom(settings: DataSettings, seq_len: int) -> tuple[Samples, Samples | None]:
    """Calls `data._target_`, which returns a dataset, or a pair of datasets for training and validation."""
    made = call_target(str(settings._target_), "data", settings.arguments, seq_len=seq_len)
    if isinstance(made, tuple) and len(made) == 2:
        train, validation = made
        return _UserDataset(train), None if validation is None else _UserDataset(validation)
    return hold_out(_UserDataset(made), settings.val_fraction, shuffle=True)


class _UserDataset(Samples):
    def __init__(self, dataset: Any) -> None:
        can_be_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset) or not can_be_indexed:
            raise RecipeError(
                f"data._target_ gave a {type(dataset).__name__}. It needs __len__ and __getitem__, "
                "so that the batches do not depend on the ranks. For a stream, call apply_recipe in your own loop."
            )
        if not len(dataset):
            raise RecipeError("data._target_ gave an empty dataset. Check its arguments.")
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def batch(self, indices: Sequence[int]) -> Batch:
        """Where a sample has several parts, the last is the target and the others are the model's arguments."""
        collate = getattr(self._dataset, "collate_fn", default_collate)
        batch = collate([self._dataset[index] for index in indices])
        if not isinstance(batch, tuple | list):
            return batch, None
        if len(batch) == 1:
            return batch[0], None
        *inputs, target = batch
        if len(inputs) == 1:
            return inputs[0], target
        return tuple(inputs), target
