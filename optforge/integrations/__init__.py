"""A recipe inside the trainers of transformers, TRL and Lightning. docs/integrations.md shows both."""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from optforge.recipe.recipe import Recipe

__all__ = ["lightning_strategy", "with_recipe"]
_Trainer = TypeVar("_Trainer")


def with_recipe(trainer: type[_Trainer], recipe: "Recipe") -> type[_Trainer]:
    """A subclass of a transformers `Trainer` class that trains under `recipe`."""
    from optforge.integrations.transformers_trainer import subclass_of

    return subclass_of(trainer, recipe)


def lightning_strategy(recipe: "Recipe") -> Any:
    """For the `strategy` of a Lightning `Trainer`."""
    from optforge.integrations.lightning_trainer import RecipeStrategy

    return RecipeStrategy(recipe)
