"""The settings of a command-line job: what the recipe runs on."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from optforge.errors import RecipeError, suggest
from optforge.recipe.data import DataSettings, check_data
from optforge.recipe.defaults import AUTO, WITHOUT_A_FILE, is_pretrained, with_defaults
from optforge.recipe.given import is_given
from optforge.recipe.hardware import read_hardware
from optforge.recipe.layout import Layout
from optforge.recipe.limits import check_limits
from optforge.recipe.objective import direction
from optforge.recipe.recipe import Recipe, runs_alone
from optforge.recipe.schema import Count, Fraction, Natural, NonNegative, Positive, parse


@dataclass(frozen=True)
class ModelSettings:
    kind: Literal["tiny_gpt", "gpt2", "encoder", "lstm", "hf", "timm", "custom", "preset"]
    name: str | None = None
    head: Literal["auto", "causal", "seq2seq", "masked", "classification"] = "auto"
    pretrained: bool = True
    revision: str | None = None
    tokenizer: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    meta: bool | None = False
    weights: str | None = None
    layers: Count = 4
    width: Count = 128
    heads: Count = 4
    context: Count = 1024
    vocab_size: Count | None = None
    classes: Count | None = None
    dropout: Fraction = 0.0
    freeze: tuple[str, ...] = ()
    lora: Count | dict[str, Any] | None = None
    lr: NonNegative = 1e-3
    loss: str | None = None
    _target_: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class OptimizerSettings:
    kind: Literal["adamw", "adam", "sgd", "custom", "adamw_8bit", "muon"]
    lr: NonNegative = 1e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: Positive | None = None
    momentum: Fraction = 0.0
    weight_decay: NonNegative | None = None
    _target_: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ScheduleSettings:
    kind: Literal["cosine", "linear", "constant", "wsd"]
    warmup: Natural | Fraction = 0
    decay: Fraction = 0.2

    def warmup_steps(self, steps: int) -> int:
        return round(self.warmup * steps if self.warmup < 1 else self.warmup)


@dataclass(frozen=True)
class LoggerSettings:
    kind: Literal["wandb", "none"] = "wandb"
    project: str = "optforge"
    entity: str | None = None
    name: str | None = None
    tags: tuple[str, ...] = ()
    mode: Literal["online", "offline", "disabled"] | None = None


@dataclass(frozen=True)
class GenerateSettings:
    prompts: tuple[str, ...]
    new_tokens: Count
    temperature: NonNegative
    top_k: Count | None
    chat: bool | None = None
    system: str | None = None
    tools: str | None = None
    at_eval: bool = False


@dataclass(frozen=True)
class EarlyStopSettings:
    patience: Count | None = None
    metric: str = "val_loss"
    min_delta: NonNegative = 0.0
    mode: Literal["min", "max"] | None = None

    @property
    def direction(self) -> str | None:
        """Without a mode it is known only of a loss and of an accuracy."""
        last_word = self.metric.partition("/")[0].rpartition("_")[2]
        return self.mode or {"loss": "min", "accuracy": "max"}.get(last_word)


@dataclass(frozen=True)
class InspectSettings:
    records: Natural = 3


@dataclass(frozen=True)
class BenchSettings:
    train_batches: tuple[Count, ...]
    decode_batches: tuple[Count, ...]
    new_tokens: Count
    accumulation: Count
    repeats: Count


@dataclass(frozen=True)
class VerifySettings:
    steps: Count
    tolerance: Positive | None


@dataclass(frozen=True)
class EstimateSettings:
    mode: Literal["learned", "roofline", "measured"]
    check: bool
    cases: tuple[str, ...]


@dataclass(frozen=True)
class PlanSettings:
    objective: Literal["speed", "memory"] = "speed"
    memory_limit_gb: Positive | None = None
    allow_lossy: bool = False
    measure: Natural = 0
    top: Count = 5
    hardware: Literal["all"] | None = None
    prices: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CompareSettings:
    paths: tuple[str, ...]


@dataclass(frozen=True)
class SaveSettings:
    dir: str | None
    every: Count | None
    keep: Count | None
    best: bool
    final: bool | None
    background: bool

    @property
    def enabled(self) -> bool:
        return bool(self.final or self.every or self.best)


@dataclass(frozen=True)
class ExportSettings:
    dir: str | None
    merge: bool
    dtype: Literal["source", "fp32", "bf16", "fp16"] = "source"
    base: Literal["published", "trained"] = "published"


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    task: Literal[
        "train", "evaluate", "generate", "bench", "verify", "compare", "export", "estimate", "plan", "inspect"
    ]
    model: ModelSettings
    data: DataSettings
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    logger: LoggerSettings
    generate: GenerateSettings
    bench: BenchSettings
    verify: VerifySettings
    hardware: dict[str, Any]
    estimate: EstimateSettings
    plan: PlanSettings
    compare: CompareSettings
    save: SaveSettings
    export: ExportSettings
    steps: Count
    epochs: Count | None
    batch_size: Count
    seq_len: Count
    image_size: Count | None
    eval_every: Natural | None
    eval_batches: Natural | None
    log_every: Count
    device: str
    ranks: Count | Literal["auto"]
    seed: Natural
    profile: bool
    objective: str
    timeout_s: Positive | None
    resume: str | None
    max_restarts: Natural
    stall_s: Positive
    inspect: InspectSettings = InspectSettings()
    early_stop: EarlyStopSettings = EarlyStopSettings()
    allow_data_change: bool = False
    config: dict[str, Any] = field(default_factory=dict, compare=False)  # that it was parsed from
    given: tuple[str, ...] = field(default=(), compare=False)  # the keys that the user has set

    @property
    def is_fine_tune(self) -> bool:
        return is_pretrained(self.config)

    @property
    def reads_files(self) -> bool:
        return self.data.kind in ("text", "hf")

    def follows_data(self, key: str) -> bool:
        """Whether `steps`, `seq_len` or `eval_batches` is to be chosen from the data. Until then it has a stand-in."""
        return self.config.get(key) == AUTO and self.reads_files

    @property
    def splits_by_tokens(self) -> bool:
        """CUDA graphs and pipelines need shapes that are known beforehand."""
        recipe = self.recipe
        has_fixed_shapes = recipe.cuda_graphs.is_on or recipe.compile_mode.makes_graphs or recipe.pipeline.is_on
        is_open = recipe.micro_batch is None and not is_given("micro_batch", self.given)
        return self.is_fine_tune and self.reads_files and is_open and not has_fixed_shapes

    @property
    def predicts(self) -> bool:
        """Such a job has no weights, and is one process whatever its `ranks`."""
        return self.task in ("estimate", "plan", "inspect")

    @property
    def in_half(self) -> bool:
        """Whether it computes in a half precision, mixed or not."""
        return self.recipe.precision.in_half

    @property
    def tokenizes(self) -> bool:
        return self.task == "generate" or self.data.kind in ("builtin", "text", "hf")


_OF_FINE_TUNING = {"freeze", "lora", "lr", "weights"}
# A custom part takes every other key as an argument, even one that a built-in option uses for something else.
_OWN_KEYS_OF_CUSTOM = {
    "model": {"kind", "_target_", "head", "loss", "tokenizer", "vocab_size", "classes"} | _OF_FINE_TUNING,
    "data": {"kind", "_target_", "val_fraction", "workers"},
    "optimizer": {"kind", "_target_", "lr", "weight_decay"},
}


def parse_job(config: Mapping[str, Any], in_sweep: bool = False, given: Collection[str] = ()) -> Job:
    """Check a resolved config as far as that is possible without torch. `given` has the keys that the user has set."""
    config = with_defaults(config, given)
    recipe_keys = {field.name for field in fields(Recipe)}
    values = {key: value for key, value in config.items() if key not in (*recipe_keys, "choices")}
    values |= {key: stand_in for key, stand_in in WITHOUT_A_FILE.items() if values.get(key) == AUTO}
    for group, own in _OWN_KEYS_OF_CUSTOM.items():
        part = values.get(group)
        if isinstance(part, Mapping) and part.get("kind") == "custom":
            values[group] = {key: value for key, value in part.items() if key in own}
            values[group]["arguments"] = {key: value for key, value in part.items() if key not in own}
            if not part.get("_target_"):
                raise RecipeError(f"{group}=custom needs {group}._target_, as in {group}._target_=my_module.MyClass.")
    job = parse(Job, {**values, "recipe": Recipe.from_config(config)})
    job = replace(job, config=config, given=tuple(sorted(given)))
    direction(job.objective)
    if job.task == "compare":
        if not job.compare.paths:
            raise RecipeError("task=compare needs folders of earlier jobs, as in compare.paths=[multirun,outputs].")
        return job
    job = _with_checkpoints_settled(job, in_sweep)
    if job.model.meta is None:
        streams = job.recipe.quantization.is_on and job.model.pretrained and job.task in ("train", "evaluate", "verify")
        job = replace(job, model=replace(job.model, meta=streams))
    check_limits(job)
    _check_model(job.model)
    if job.task not in ("generate", "export"):
        check_data(job.data, "evaluate" if job.task == "inspect" else job.task)
    elif not runs_alone(job.recipe):
        plain = (
            "tensor_parallel=1 and context_parallel=1"
            if job.recipe.is_model_parallel
            else "sharding=none and pipeline=none"
        )
        raise RecipeError(f"task={job.task} runs on one device. Use {plain}.")
    elif job.task == "generate" and not job.generate.prompts:
        raise RecipeError("task=generate needs a prompt, as in generate.prompts='Once upon a time'.")
    if job.generate.chat is False and (job.generate.system or job.generate.tools):
        raise RecipeError("generate.system and generate.tools go through the chat template. Drop generate.chat=false.")
    if job.task == "inspect":
        return job
    if job.profile and job.task not in ("train", "bench"):
        raise RecipeError(f"profile=true works with task=train and task=bench, not task={job.task}.")
    if job.task == "bench" and job.bench.accumulation > 1 and job.recipe.micro_batch:
        raise RecipeError("bench.accumulation and micro_batch each set the micro-batches. Drop one of them.")
    if job.task == "evaluate" and job.eval_batches == 0:
        raise RecipeError("task=evaluate has nothing to do with eval_batches=0. Use 1 or more, or null for all.")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", job.device):
        raise RecipeError(
            f"Unknown option device={job.device}. {suggest(job.device, ['auto', 'cpu', 'cuda', 'cuda:N'])}"
        )
    _check_prediction(job)
    if job.ranks != "auto" and job.task != "plan":
        check_job_ranks(job, job.ranks)
    return job


def _check_prediction(job: Job) -> None:
    named = read_hardware(job.hardware)
    if named and not job.predicts:
        raise RecipeError(
            f"hardware={named.name} is for task=estimate and task=plan; task={job.task} runs on this machine. Drop it."
        )
    if named and job.task == "estimate" and job.estimate.check:
        raise RecipeError(f"estimate.check runs the step on this machine, not on a {named.name}. Use hardware=local.")
    if job.predicts and job.timeout_s:
        raise RecipeError(f"timeout_s acts on ranks, and task={job.task} starts none. Drop it.")


def check_job_ranks(job: Job, ranks: int) -> None:
    layout = Layout.of(job.recipe, ranks)
    if ranks > 1 and ":" in job.device:
        raise RecipeError(
            f"device={job.device} is one GPU, and the job has {ranks} ranks. "
            "Use device=cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if job.task == "bench":
        for size in job.bench.train_batches:
            layout.check_batch(size, "bench.train_batches")
    elif job.task not in ("evaluate", "estimate"):
        layout.check_batch(job.batch_size)


def _with_checkpoints_settled(job: Job, in_sweep: bool) -> Job:
    """Outside training only a checkpoint's weights matter, so there `resume` stands for `model.weights`."""
    save = job.save
    if save.final is None:
        save = replace(save, final=not in_sweep or save.dir is not None)
    for key, value in (("resume", None if job.resume == "auto" else job.resume), ("model.weights", job.model.weights)):
        if value and not Path(value).expanduser().parent.is_dir():
            raise RecipeError(f"{key}={value} does not exist (looked from {Path.cwd()}).")
    if job.task == "train":
        if save.best and job.eval_batches == 0:
            raise RecipeError("save.best ranks checkpoints by their validation loss. Use eval_batches=1 or more.")
        if job.early_stop.patience and not (job.eval_every and job.eval_batches != 0):
            raise RecipeError("early_stop needs evaluations during the training. Set eval_every and eval_batches.")
        if job.epochs and (job.data.streaming or job.data.mix):
            raise RecipeError("A stream has no known length, and a mix no one epoch. Use steps, not epochs.")
        if job.data.streaming and job.follows_data("steps"):
            raise RecipeError("A stream has no known length for the steps to follow from. Give them, as in steps=1000")
        if job.early_stop.patience and job.early_stop.direction is None:
            raise RecipeError(
                f"It is not known whether a higher or a lower {job.early_stop.metric} is better. Set "
                "early_stop.mode=max or early_stop.mode=min."
            )
        return replace(job, save=replace(save, best=save.best or bool(job.early_stop.patience)))
    if job.max_restarts:
        raise RecipeError(f"max_restarts continues a training from its checkpoints. Drop it for task={job.task}.")
    if job.resume and job.model.weights:
        raise RecipeError(f"resume and model.weights each name a checkpoint. Give task={job.task} one of them.")
    weights = job.model.weights or (save.dir if job.resume == "auto" else job.resume)
    if not weights and (job.resume or job.task == "export"):
        raise RecipeError(
            f"task={job.task} needs the checkpoint's folder, as in model.weights=outputs/.../checkpoints."
        )
    return replace(job, model=replace(job.model, weights=weights), resume=None)


def _check_model(model: ModelSettings) -> None:
    if model.kind in ("hf", "timm", "gpt2") and not model.name:
        raise RecipeError(f"model={model.kind} needs model.name: a hub id or a folder.")
    if model.kind in ("tiny_gpt", "encoder") and model.width % model.heads:
        valid = ", ".join(str(n) for n in range(1, 33) if model.width % n == 0)
        raise RecipeError(f"model.heads={model.heads} does not divide model.width={model.width}. Use one of: {valid}.")
    if model.meta and not model.pretrained:
        raise RecipeError("model.meta=true loads stored weights block by block. Use model.pretrained=true with it.")
