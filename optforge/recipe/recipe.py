"""The Recipe: how to train, apart from what is trained."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf

from optforge.errors import RecipeError
from optforge.recipe.options.attention import Attention
from optforge.recipe.options.checkpointing import Checkpointing
from optforge.recipe.options.compile_mode import CompileMode
from optforge.recipe.options.cuda_graphs import CudaGraphs
from optforge.recipe.options.fusion import Fusion
from optforge.recipe.options.model_parallel import model_parallel_refusals
from optforge.recipe.options.option import Machine, Option, Tolerance
from optforge.recipe.options.pipeline import Pipeline
from optforge.recipe.options.precision import Precision
from optforge.recipe.options.quantization import Quantization
from optforge.recipe.options.sharding import Sharding
from optforge.recipe.schema import Count, Positive, parse


@dataclass(frozen=True)
class Recipe:
    """Make one with `load_recipe` or `Recipe.from_config`."""

    precision: Precision = Precision()
    compile_mode: CompileMode = CompileMode()
    checkpointing: Checkpointing = Checkpointing()
    sharding: Sharding = Sharding()
    cuda_graphs: CudaGraphs = CudaGraphs()
    attention: Attention = Attention()
    fusion: Fusion = Fusion()
    pipeline: Pipeline = Pipeline()
    micro_batch: Count | Literal["auto"] | None = None
    clip_norm: Positive | None = None
    memory_limit_gb: Positive | None = None
    allow_resplit: bool = False
    quantization: Quantization = Quantization()
    tensor_parallel: Count = 1
    context_parallel: Count = 1

    def __post_init__(self) -> None:
        for group in GROUPS:
            if not is_dataclass(getattr(self, group)):
                value = getattr(self, group)
                raise RecipeError(f'Build a recipe with load_recipe("{group}={value}") or Recipe.from_config.')
        for option in options_of(self).values():
            for refusal in option.refusals(self):
                raise RecipeError(refusal)
        for refusal in model_parallel_refusals(self):
            raise RecipeError(refusal)
        if self.memory_limit_gb and self.micro_batch != "auto":
            raise RecipeError(
                "memory_limit_gb is the limit of micro_batch=auto. Add that, or for a plan use plan.memory_limit_gb."
            )

    @classmethod
    def from_config(cls, cfg: DictConfig | Mapping[str, Any]) -> "Recipe":
        """Read the recipe's keys from a config, and leave its other keys alone."""
        values = {}
        for field in fields(cls):
            if field.name in cfg:
                value = cfg[field.name]
                is_node = OmegaConf.is_config(value)
                values[field.name] = OmegaConf.to_container(value, resolve=True) if is_node else value
        return parse(cls, values)

    @property
    def uses_ddp(self) -> bool:
        """Context ranks each hold all the weights, so DDP sums their gradients even under sharding=none."""
        if self.pipeline.is_on or self.sharding.zero_stage or self.sharding.uses_fsdp:
            return False
        return self.sharding.is_on or self.context_parallel > 1

    @property
    def is_model_parallel(self) -> bool:
        """Whether several ranks compute each layer of a sample together."""
        return self.tensor_parallel * self.context_parallel > 1

    @property
    def gathers_in_half(self) -> bool:
        """Whether the forward pass sees half-precision copies of fp32 shards."""
        return self.sharding.gathers_weights and self.sharding.gather == "auto" and self.precision.is_mixed


def check_is_recipe(recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise RecipeError(f"recipe is a {type(recipe).__name__}. Make one with load_recipe or Recipe.from_config.")


def options_of(recipe: Recipe) -> dict[str, Option]:
    return {group: getattr(recipe, group) for group in GROUPS}


def check_hardware(recipe: Recipe, machine: Machine) -> None:
    for option in options_of(recipe).values():
        for refusal in option.refusals_on(recipe, machine):
            raise RecipeError(refusal)


def tolerance_of(recipe: Recipe) -> Tolerance:
    return max(option.tolerance for option in options_of(recipe).values())


def as_traced(recipe: Recipe, machine: Machine) -> Recipe:
    """The part of a recipe that changes which operators run, in a form that one CPU accepts."""
    options: dict[str, Any] = {group: each.as_traced(recipe, machine) for group, each in options_of(recipe).items()}
    sizes = {"tensor_parallel": recipe.tensor_parallel, "context_parallel": recipe.context_parallel}
    return Recipe(**options, **sizes, clip_norm=recipe.clip_norm)  # type: ignore[arg-type]


def for_frozen_model(recipe: Recipe) -> Recipe:
    """Without what only an update needs."""
    if recipe.pipeline.is_on:
        raise RecipeError("A frozen model is called as a whole, which a pipeline cannot do. Give it sharding=full.")
    changes: dict[str, Any] = {"micro_batch": None, "memory_limit_gb": None} if recipe.micro_batch == "auto" else {}
    return replace(recipe, sharding=recipe.sharding.for_frozen_model(), cuda_graphs=CudaGraphs(), **changes)


def runs_alone(recipe: Recipe) -> bool:
    return not (recipe.sharding.is_on or recipe.pipeline.is_on or recipe.is_model_parallel)


def keys_set_in(recipe: Recipe) -> set[str]:
    """Those that are off their defaults, or that `load_recipe` was given."""
    changed = {field.name for field in fields(recipe) if getattr(recipe, field.name) != field.default}
    return changed | getattr(recipe, "_named", set())


def overrides_of(recipe: Recipe) -> list[str]:
    """The fewest that give this recipe, but always with its precision."""

    def differences(own: Any, usual: Any, prefix: str) -> list[str]:
        values = {field.name: getattr(own, field.name) for field in fields(own)}
        changed = {key: now for key, now in values.items() if now != getattr(usual, key) and not is_dataclass(now)}
        return [f"{prefix}{key}={_written(value)}" for key, value in changed.items()]

    found = []
    for group, part in options_of(recipe).items():
        if part.name != DEFAULT_OPTIONS[group] or group == "precision":
            found.append(f"{group}={part.name}")
        found += differences(part, type(getattr(Recipe, group))(part.name), f"{group}.")
    return found + differences(recipe, Recipe(), "")


def _written(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(value)}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


GROUPS = tuple(field.name for field in fields(Recipe) if is_dataclass(field.default))
DEFAULT_OPTIONS = {group: getattr(Recipe, group).name for group in GROUPS}
