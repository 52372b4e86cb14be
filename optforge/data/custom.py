"""data=custom: the user's own torch Dataset."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from optforge.data.samples import Batch, Samples, hold_out
from optforge.errors import RecipeError
from optforge.recipe.data import DataSettings
from optforge.recipe.targets import call_target


def load_custom(settings: DataSettings, seq_len: int) -> tuple[Samples, Samples | None]:
    made = call_target(str(settings._target_), "data", settings.arguments, seq_len=seq_len)
    if isinstance(made, tuple) and len(made) == 2:
        return _Custom(made[0]), None if made[1] is None else _Custom(made[1])
    return hold_out(_Custom(made), settings.val_fraction, shuffle=True)


class _Custom(Samples):
    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, name) for name in ("__len__", "__getitem__")
        ):
            raise RecipeError(
                f"data._target_ gave a {type(dataset).__name__}. It needs __len__ and __getitem__, "
                "so that the batches do not depend on the ranks. For a stream, call apply_recipe in your own loop."
            )
        if not len(dataset):
            raise RecipeError("data._target_ gave an empty dataset. Check its arguments.")
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: Sequence[int]) -> Batch:
        batch = getattr(self.dataset, "collate_fn", default_collate)([self.dataset[index] for index in indices])
        if not isinstance(batch, tuple | list):
            return batch, None
        if len(batch) == 1:
            return batch[0], None
        return (batch[0] if len(batch) == 2 else tuple(batch[:-1])), batch[-1]
