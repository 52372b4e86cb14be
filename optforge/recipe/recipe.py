"""The Recipe: how to train, apart from what is trained."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf

from optforge.errors import RecipeError
from optforge.recipe.rules import check_combination
from optforge.recipe.schema import Count, Positive, parse


@dataclass(frozen=True)
class Precision:
    name: Literal["fp32", "tf32", "bf16", "fp16", "bf16_true", "fp16_true"] = "fp32"


@dataclass(frozen=True)
class CompileMode:
    name: Literal["none", "default", "reduce-overhead", "max-autotune"] = "none"
    scope: Literal["block", "model"] = "block"


@dataclass(frozen=True)
class Checkpointing:
    name: Literal["none", "full", "half", "selective"] = "none"
    modules: tuple[str, ...] = ()
    blocks: Count | None = None


@dataclass(frozen=True)
class Sharding:
    name: Literal[
        "none", "ddp", "grad_op", "full", "hybrid", "offload",
        "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload",
    ] = "none"  # fmt: skip
    shard_size: Count | None = None
    scope: Literal["block", "model"] = "block"
    check_order: bool = True
    compression: Literal["none", "bf16", "powersgd"] = "none"
    powersgd_rank: Count = 4
    gather: Literal["auto", "fp32"] = "auto"


@dataclass(frozen=True)
class CudaGraphs:
    name: Literal["none", "step"] = "none"


@dataclass(frozen=True)
class Attention:
    name: Literal["auto", "flash", "cudnn", "efficient", "math"] = "auto"
    kernel: str | None = None


@dataclass(frozen=True)
class Fusion:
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
                object.__setattr__(self, field.name, self.name == "auto")


@dataclass(frozen=True)
class Pipeline:
    name: Literal["none", "gpipe", "1f1b", "interleaved", "zero_bubble"] = "none"
    stages: Count = 2
    chunks: Count | None = None  # unset is 2 for interleaved, and else 1
    split_points: tuple[str, ...] = ()
    memory_limit_mb: Positive | None = None
    max_in_flight: Count | None = None
    send_dtype: Literal["bf16"] | None = None

    def __post_init__(self) -> None:
        if self.chunks is None:
            object.__setattr__(self, "chunks", 2 if self.name == "interleaved" else 1)

    @property
    def depth(self) -> int:
        """Ranks that share one batch."""
        return 1 if self.name == "none" else self.stages

    @property
    def pieces(self) -> int:
        return self.stages * (self.chunks or 1)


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

    def __post_init__(self) -> None:
        for group in GROUPS:
            if not is_dataclass(getattr(self, group)):
                value = getattr(self, group)
                raise RecipeError(f'Build a recipe with load_recipe("{group}={value}") or Recipe.from_config.')
        check_combination(self)

    @classmethod
    def from_config(cls, cfg: DictConfig | Mapping[str, Any]) -> "Recipe":
        """Read the recipe's keys from a config, and leave its other keys alone."""
        values = {}
        for field in fields(cls):
            if field.name in cfg:
                value = cfg[field.name]
                values[field.name] = (
                    OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
                )
        return parse(cls, values)


def runs_alone(recipe: Recipe) -> bool:
    return recipe.sharding.name == recipe.pipeline.name == "none"


def gathers_in_half(recipe: Recipe) -> bool:
    """Whether the forward pass sees half-precision copies of fp32 shards."""
    gathers = recipe.sharding.name in ("grad_op", "full", "hybrid", "offload", "zero3", "zero3_offload")
    return gathers and recipe.sharding.gather == "auto" and recipe.precision.name in ("bf16", "fp16")


def keys_set_in(recipe: Recipe) -> set[str]:
    """Those that are off their defaults, or that `load_recipe` was given."""
    changed = {field.name for field in fields(recipe) if getattr(recipe, field.name) != field.default}
    return changed | getattr(recipe, "_named", set())


def overrides_of(recipe: Recipe) -> list[str]:
    """The fewest that give this recipe, but always with its precision."""

    def differences(own: Any, usual: Any, prefix: str) -> list[str]:
        values = {field.name: getattr(own, field.name) for field in fields(own)}
        changed = {
            key: value for key, value in values.items() if value != getattr(usual, key) and not is_dataclass(value)
        }
        return [f"{prefix}{key}={_written(value)}" for key, value in changed.items()]

    found = []
    for group in GROUPS:
        part = getattr(recipe, group)
        found += [f"{group}={part.name}"] * (part.name != DEFAULT_OPTIONS[group] or group == "precision")
        found += differences(part, type(part)(part.name), f"{group}.")
    return found + differences(recipe, Recipe(), "")


def _written(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(value)}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def hybrid_shard_size(sharding: Sharding, ranks: int, on_this_node: int) -> int:
    on_one_node = ranks // 2 if ranks >= 4 and ranks % 2 == 0 else ranks
    return sharding.shard_size or (on_this_node if on_this_node < ranks else on_one_node)


def zero_bucket_elements(trained_elements: int) -> int:
    """DeepSpeed's default would be 2 GB for any model."""
    return min(LARGEST_ZERO_BUCKET, max(trained_elements // 8, 4096)) // 4 * 4


LARGEST_ZERO_BUCKET = 50_000_000
GROUPS = tuple(field.name for field in fields(Recipe) if is_dataclass(field.default))
DEFAULT_OPTIONS = {group: getattr(Recipe, group).name for group in GROUPS}
