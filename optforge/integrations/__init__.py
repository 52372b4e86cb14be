"""A recipe inside the trainers of transformers, TRL and Lightning. docs/integrations.md shows both functions in use.

Each imports its trainer's library only when it is called. Both build on trainer_adapter.py.
"""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from optforge.integrations.lightning_trainer import RecipeStrategy
    from optforge.recipe.recipe import Recipe

__all__ = ["lightning_strategy", "with_recipe"]
_Trainer = TypeVar("_Trainer")


def with_recipe(trainer: type[_Trainer], recipe: "Recipe") -> type[_Trainer]:
    """Returns a subclass of a transformers or TRL trainer class that trains under `recipe`.

    The subclass takes the same arguments, and keeps the trainer's callbacks, logging, evaluation and checkpoints:

        trainer = with_recipe(SFTTrainer, recipe)(model, args, train_dataset=dataset)
        trainer.train()
        print(trainer.run.applied)

    Its `run` is the `optforge.Run`, or None until the recipe is applied. Start several ranks with torchrun. Training
    arguments that contradict the recipe, such as `fsdp` or another precision, are refused as the trainer is made.

    Args:
        trainer: `transformers.Trainer` or a subclass of it, such as `trl.SFTTrainer`. Pass the class, not an instance.
        recipe: The recipe, as from `optforge.load_recipe`. A reference model, as in DPO, gets the same one.

    Raises:
        RecipeError: If `trainer` is no such class, or if the recipe has `micro_batch`, `pipeline`, `tensor_parallel`,
            `context_parallel` or `cuda_graphs=step`. Those need to order the passes, which the trainer does itself.
    """
    from optforge.integrations.transformers_trainer import subclass_of

    return subclass_of(trainer, recipe)


def lightning_strategy(recipe: "Recipe") -> "RecipeStrategy":
    """Returns a Lightning strategy that trains under `recipe`.

        trainer = lightning.Trainer(strategy=lightning_strategy(recipe), devices=2)

    Lightning starts the ranks, and `fit` applies the recipe. From then on, the strategy's `run` is the `optforge.Run`.
    The module has to use automatic optimization. A `precision` or `gradient_clip_val` that contradicts the recipe is
    refused. With the `pytorch_lightning` package, import that before the first call of this function.

    Args:
        recipe: The recipe, as from `optforge.load_recipe`.

    Raises:
        RecipeError: If Lightning is not installed, or if the recipe has `micro_batch`, `pipeline`, `tensor_parallel`,
            `context_parallel` or `cuda_graphs=step`. Those need to order the passes, which Lightning does itself.
    """
    from optforge.integrations.lightning_trainer import RecipeStrategy

    return RecipeStrategy(recipe)
