"""The combinations that are refused, and why."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from optforge.errors import RecipeError

if TYPE_CHECKING:
    from optforge.recipe.recipe import Recipe

INDUCTOR_GRAPH_MODES = ("reduce-overhead", "max-autotune")


@dataclass(frozen=True)
class Machine:
    cuda: bool
    capability: tuple[int, int] = (0, 0)


# Messages are formatted with the recipe as `r`.
COMBINATIONS: list[tuple[Callable[["Recipe"], object], str]] = [
    (
        lambda r: r.sharding.shard_size and r.sharding.name != "hybrid",
        "sharding.shard_size sets the mesh of sharding=hybrid, not of sharding={r.sharding.name}. "
        "Use sharding=hybrid, or drop sharding.shard_size.",
    ),
    (
        lambda r: r.sharding.compression == "bf16" and r.sharding.name.startswith(("none", "zero")),
        "sharding.compression=bf16 is torch's own, which sharding={r.sharding.name} does not use. "
        "Use sharding=ddp, full or hybrid, or sharding.compression=none.",
    ),
    (
        lambda r: r.sharding.compression == "powersgd" and r.sharding.name != "ddp",
        "sharding.compression=powersgd is a hook of DDP, not of sharding={r.sharding.name}. Use sharding=ddp.",
    ),
    (
        lambda r: r.sharding.compression != "none" and r.precision.name.endswith("_true"),
        "sharding.compression works on fp32 gradients, and those of precision={r.precision.name} are half already. "
        "Use precision=bf16 or sharding.compression=none.",
    ),
    (
        lambda r: r.sharding.compression == "powersgd" and r.precision.name == "fp16",
        "PowerSGD carries its error from step to step, so one overflow of precision=fp16 would spoil every later "
        "update. Use precision=bf16 or sharding.compression=bf16.",
    ),
    (
        lambda r: r.checkpointing.blocks and r.checkpointing.name in ("none", "half"),
        "checkpointing={r.checkpointing.name} sets the number of blocks itself. "
        "Use checkpointing=full or selective with checkpointing.blocks.",
    ),
    (
        lambda r: r.memory_limit_gb and r.micro_batch != "auto",
        "memory_limit_gb is the limit of micro_batch=auto. Add that, or for a plan use plan.memory_limit_gb.",
    ),
    (
        lambda r: r.checkpointing.modules and r.checkpointing.name == "none",
        "checkpointing.modules has no effect with checkpointing=none. Add checkpointing=full.",
    ),
    (
        lambda r: r.precision.name == "fp16_true" and r.sharding.name.startswith("zero"),
        "DeepSpeed always keeps fp32 optimizer state for fp16 weights, so sharding={r.sharding.name} cannot give "
        "precision=fp16_true. Use precision=fp16, precision=bf16_true or sharding=full.",
    ),
    (
        lambda r: r.precision.name == "bf16_true" and r.sharding.name.endswith("_offload"),
        "DeepSpeed offloads bf16 optimizer state only with its own Adam, so sharding={r.sharding.name} cannot give "
        "precision=bf16_true. Use precision=bf16 or sharding=offload.",
    ),
    (
        lambda r: r.attention.kernel and r.attention.name != "auto",
        "attention.kernel and attention={r.attention.name} each choose a kernel. Drop one of them.",
    ),
    (
        lambda r: r.cuda_graphs.name == "step" and r.sharding.name != "none",
        "cuda_graphs=step cannot capture the host-side work of sharding={r.sharding.name}. "
        "Use sharding=none or cuda_graphs=none.",
    ),
    (
        lambda r: r.cuda_graphs.name == "step" and r.compile_mode.name in INDUCTOR_GRAPH_MODES,
        "compile_mode={r.compile_mode.name} makes CUDA graphs of its own, which cuda_graphs=step cannot capture. "
        "Use compile_mode=default or cuda_graphs=none.",
    ),
    (
        lambda r: r.cuda_graphs.name == "step" and r.precision.name == "fp16" and not r.fusion.optimizer,
        "cuda_graphs=step with precision=fp16 needs the fused optimizer, which can skip an overflowed update on the "
        "device. Use fusion.optimizer=true or precision=bf16.",
    ),
]

PIPELINES: list[tuple[Callable[["Recipe"], object], str]] = [
    (lambda r: r.pipeline.stages < 2, "A pipeline has two or more stages. Use pipeline.stages=2 or pipeline=none."),
    (
        lambda r: r.sharding.name not in ("none", "ddp", "grad_op", "full"),
        "A pipeline's stages can be replicated or sharded over the remaining ranks, but not with "
        "sharding={r.sharding.name}. Use sharding=ddp, grad_op or full.",
    ),
    (
        lambda r: r.sharding.compression != "none",
        "A pipeline reduces its gradients without torch's hooks. Use sharding.compression=none.",
    ),
    (
        lambda r: r.cuda_graphs.name != "none",
        "cuda_graphs=step cannot capture the sends between a pipeline's stages. Use cuda_graphs=none.",
    ),
    (
        lambda r: r.compile_mode.name != "none" and r.compile_mode.scope == "model",
        "No rank of a pipeline runs the whole model. Use compile_mode.scope=block.",
    ),
    (
        lambda r: r.pipeline.name in ("gpipe", "1f1b") and r.pipeline.chunks != 1,
        "pipeline={r.pipeline.name} holds one chunk on each rank. Use pipeline=interleaved, or pipeline.chunks=1.",
    ),
    (
        lambda r: r.pipeline.name == "interleaved" and r.pipeline.chunks == 1,
        "pipeline=interleaved with one chunk has nothing to interleave. Use pipeline.chunks=2, or pipeline=1f1b.",
    ),
    (
        lambda r: r.pipeline.max_in_flight and r.pipeline.name != "gpipe",
        "pipeline.max_in_flight caps pipeline=gpipe; pipeline={r.pipeline.name} has its own limit. Drop it.",
    ),
    (
        lambda r: r.pipeline.split_points and len(r.pipeline.split_points) != r.pipeline.pieces - 1,
        "pipeline.split_points has to cut the model into {r.pipeline.pieces} pieces, so it names one module fewer.",
    ),
]

HARDWARE: list[tuple[Callable[["Recipe", Machine], object], str]] = [
    (
        lambda r, m: r.cuda_graphs.name == "step" and not m.cuda,
        "cuda_graphs=step needs a CUDA GPU, and this job runs on a CPU. Use cuda_graphs=none.",
    ),
    (
        lambda r, m: r.precision.name == "tf32" and m.capability < (8, 0),
        "precision=tf32 needs a CUDA GPU of the Ampere generation or later. Use precision=fp32.",
    ),
    (
        lambda r, m: r.precision.name.startswith("bf16") and m.cuda and m.capability < (8, 0),
        "This GPU has no bf16 tensor cores, which precision={r.precision.name} needs. Use precision=fp16.",
    ),
    (
        lambda r, m: r.attention.name in ("cudnn", "efficient") and not m.cuda,
        "attention={r.attention.name} needs a CUDA GPU. On a CPU use attention=auto, flash or math.",
    ),
    (
        lambda r, m: r.attention.name in ("flash", "cudnn") and m.cuda and m.capability < (8, 0),
        "attention={r.attention.name} needs a GPU of the Ampere generation or later. Use attention=efficient.",
    ),
    (
        lambda r, m: r.attention.name in ("flash", "cudnn") and m.cuda and r.precision.name in ("fp32", "tf32"),
        "On a GPU, attention={r.attention.name} needs half precision. Use precision=bf16 or attention=efficient.",
    ),
    (
        lambda r, m: r.compile_mode.name in INDUCTOR_GRAPH_MODES and m.cuda and r.pipeline.name != "none",
        "The CUDA graphs of compile_mode={r.compile_mode.name} would overwrite a pipeline's micro-batches in flight. "
        "Use compile_mode=default.",
    ),
    (
        lambda r, m: r.compile_mode.name in INDUCTOR_GRAPH_MODES and m.cuda and r.micro_batch,
        "The CUDA graphs of compile_mode={r.compile_mode.name} overwrite the gradients that micro_batch accumulates. "
        "Use compile_mode=default with cuda_graphs=step, or micro_batch=null.",
    ),
]


def check_combination(recipe: "Recipe") -> None:
    for applies, message in COMBINATIONS + (PIPELINES if recipe.pipeline.name != "none" else []):
        if applies(recipe):
            raise RecipeError(message.format(r=recipe))


def check_hardware(recipe: "Recipe", machine: Machine) -> None:
    for applies, message in HARDWARE:
        if applies(recipe, machine):
            raise RecipeError(message.format(r=recipe))


def check_ranks(recipe: "Recipe", ranks: int) -> None:
    depth = recipe.pipeline.depth
    if ranks % depth:
        raise RecipeError(f"pipeline.stages={depth} does not divide {ranks} rank(s). Use {depth} ranks, or a multiple.")
    if recipe.sharding.name == "none" and ranks > depth > 1:
        raise RecipeError(f"pipeline.stages={depth} uses {depth} of {ranks} ranks. Add sharding=ddp, or use {depth}.")
    if recipe.sharding.name == "none" and ranks > depth:
        raise RecipeError(f"sharding=none runs on one rank, not {ranks}. Use sharding=ddp, or one rank.")
    size = recipe.sharding.shard_size
    if size and ranks % size:
        valid = ", ".join(str(n) for n in range(1, ranks + 1) if ranks % n == 0)
        raise RecipeError(f"sharding.shard_size={size} does not divide {ranks} ranks. Use one of: {valid}.")


def check_batch(batch_size: int, ranks: int, depth: int, key: str = "batch_size") -> None:
    ranks //= depth
    if batch_size % ranks:
        below = batch_size // ranks * ranks
        sizes = " or ".join(f"{key}={n}" for n in (below, below + ranks) if n)
        fewer = max(n for n in range(1, ranks) if batch_size % n == 0)
        raise RecipeError(
            f"{key}={batch_size} cannot be split evenly over {ranks} ranks. Use {sizes}, or ranks={fewer * depth}."
        )
