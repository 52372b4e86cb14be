"""How far estimates were from published runs of each kind. scripts/validate_estimates measures it."""

from typing import NamedTuple

from optforge.recipe.layout import Layout
from optforge.recipe.recipe import Recipe


class LikelyError(NamedTuple):
    """Mean relative errors."""

    runs: str
    time: float
    memory: float


_ONE_GPU = LikelyError("on one H100", 0.07, 0.01)
_ADAPTERS = LikelyError("with LoRA or QLoRA", 0.09, 0.07)
_SHARDED = LikelyError("that are sharded or compiled", 0.07, 0.05)
_LAYOUTS = LikelyError("with tensor or context parallelism, or a pipeline", 0.23, 0.15)


def likely_error(recipe: Recipe, layout: Layout, is_mostly_frozen: bool) -> LikelyError:
    if layout.data_ranks < layout.ranks:
        return _LAYOUTS
    if is_mostly_frozen:
        return _ADAPTERS
    return _SHARDED if layout.ranks > 1 or recipe.compile_mode.is_on else _ONE_GPU
