"""What every task starts from on each rank."""

import functools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from optforge.api import apply_managed
from optforge.checkpoint.reader import Checkpoint, open_best
from optforge.data.loader import load, validation_order
from optforge.data.mixing import Mixed
from optforge.data.samples import Batch, Facts, Samples
from optforge.data.splits import Splits, build_data
from optforge.errors import RecipeError
from optforge.interface import Interface
from optforge.losses.builtin import seq2seq_loss
from optforge.losses.counts import Evaluation
from optforge.models.build import build_model, published_and_frozen
from optforge.models.bundle import ModelBundle
from optforge.models.classes import name_classes
from optforge.models.identity import check_tokenizer
from optforge.optim.adamw_8bit import AdamW8bit
from optforge.optim.muon import Muon, by_hidden_matrices
from optforge.parallel.mesh import Mesh
from optforge.recipe.job import Job
from optforge.recipe.recipe import Recipe
from optforge.recipe.targets import call_target
from optforge.reporting.events import Emit
from optforge.runtime.world import World
from optforge.techniques.huggingface import causal_part
from optforge.techniques.unpad.packed_batches import mismatch_when_packed
from optforge.techniques.unpad.parity import UnpadParityCheck, decoder_of
from optforge.tracing.tracer import Tracer
from optforge.training.managed_run import ManagedRun
from optforge.training.token_split import SplitByTokens, gpu_bytes_of, tokens_that_fit


@dataclass
class Context:
    job: Job
    folder: Path
    world: World
    emit: Emit  # does nothing on ranks other than the first
    arguments: Sequence[str] = ()  # of the command line
    config: Any = None  # resolved, for a task that runs in the process that reports
    resumed: Checkpoint | None = None  # that the training continues

    @functools.cached_property
    def stored_weights(self) -> Checkpoint | None:
        """Every rank has to ask the first time."""
        if not self.job.model.weights:
            return None
        checkpoint, is_best = open_best(self.job.model.weights, self.world, self.say)
        which = ", which validated best" if is_best else ""
        self.say(f"Weights from {checkpoint.folder}, step {checkpoint.step}{which}.")
        return checkpoint

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.world, self.job.recipe)

    def say(self, text: str) -> None:
        self.emit({"say": text})

    def report(self, **parts: dict[str, Any]) -> None:
        self.emit({"results": parts})

    @property
    def trained_on(self) -> Facts:
        """What the checkpoint that the model comes from says of its data."""
        checkpoint = self.resumed or self.stored_weights
        return Facts(**checkpoint.manifest["notes"].get("data", {})) if checkpoint else Facts()

    def build_model(self, *, weightless: bool = False, half: bool | None = None) -> ModelBundle:
        """A `weightless` model has the shapes, the tokenizer and the classes of the real one, and no values."""
        job, stored = self.job, self.stored_weights
        half = job.in_half if half is None else half
        self.seed_model()
        if weightless:
            bundle = weightless_model(job)
        else:
            # Rows that a checkpoint lacks would be untrained, so only a job that trains adds them to one.
            grow = job.tokenizes and (stored is None or job.task not in ("evaluate", "generate"))
            bundle = build_model(job.model, stored, half=half, grow=grow, resumed=self.resumed)
        _seed(job.seed + self.world.rank // self.mesh.layout.sample_ranks)  # each draws its own, for its own samples
        if job.image_size:
            bundle.interface = replace(bundle.interface, image_size=job.image_size)
        self.recall_training(bundle)
        return bundle

    def seed_model(self) -> None:
        _seed(self.job.seed)

    def recall_training(self, bundle: ModelBundle) -> None:
        """Gives the model the class names and the chat template with which its checkpoint was trained."""
        facts, tokenizer = self.trained_on, bundle.interface.tokenizer
        if checkpoint := self.resumed or self.stored_weights:
            check_tokenizer(bundle, checkpoint)
        name_classes(bundle, facts.classes)
        bundle.answers |= facts.answers
        if facts.template and tokenizer:
            bundle.interface = replace(bundle.interface, tokenizer=lambda: tokenizer().with_template(facts.template))

    def build_data(self, bundle: ModelBundle) -> Splits:
        """From here on, a `seq_len` that was left to the data has its value."""
        self.job, splits = read_data(self.job, bundle.interface)
        check_has_loss(bundle, splits[0] or splits[1])
        if self.job.data.pack and splits[0] and splits[0].facts.answers:
            _check_records_stay_apart(bundle.model)
        return splits

    def apply(
        self,
        bundle: ModelBundle,
        steps: int,
        samples: Samples,
        recipe: Recipe | None = None,
        batch_size: int | None = None,
    ) -> ManagedRun:
        share = max(1, (batch_size or self.job.batch_size) // self.mesh.data_group.size)
        pipelined = self.job.recipe.pipeline.is_on
        by_tokens = recipe is None and self.job.splits_by_tokens and bundle.interface.objective != "image"
        run = apply_managed(
            bundle.model,
            self.make_optimizer,
            recipe or self.job.recipe,
            loss_fn=bundle.loss_fn,
            scheduler=lambda optimizer: self.make_scheduler(optimizer, steps),
            device=self.world.device,
            split_fn=SplitByTokens(self.token_budget(bundle)) if by_tokens else None,
            weights=bundle.weights,
            sample=samples.batch([index % len(samples) for index in range(share)]) if pipelined else None,
        )
        saver = run.saver
        saver.origin = {"name": bundle.source.origin, "files": bundle.source.files}
        saver.left_out = published_and_frozen(bundle, saver.quantized_layouts)
        saver.inherit_checksums(self.stored_weights)
        self.report(applied=run.applied)
        if pipelined:
            ends = [dict.fromkeys((layers[0], layers[-1])) for layers in run.applied["pipeline"]["layers"]]
            self.say(f"Pipeline: {' | '.join(' to '.join(each) for each in ends)}")
        return run

    def token_budget(self, bundle: ModelBundle) -> int:
        """Ask before the recipe shards or packs the weights."""
        return tokens_that_fit(bundle.model, self.job.recipe, gpu_bytes_of(self.world.device), self.world.size)

    def describe(self, bundle: ModelBundle) -> None:
        weights, device, ranks = list(bundle.model.parameters()), self.world.device, self.world.size
        total, trained = (sum(w.numel() for w in weights if w.requires_grad or every) for every in (True, False))
        share = f" ({trained:,} trainable)" if trained != total else ""
        name = self.job.model.name or self.job.model._target_ or self.job.model.kind
        plural = "s" if ranks > 1 else ""
        self.say(f"{name}: {total:,} parameters{share}, on {ranks} {device.type.upper()} rank{plural}")
        if bundle.source.grown:
            whole = " The whole embedding trains beside the adapters, unless model.freeze names it."
            rows = f"The embedding grew to {bundle.interface.vocab_size:,} rows, for the tokens added to the tokenizer."
            self.say(rows + whole if self.job.model.lora is not None and self.job.task == "train" else rows)
        self.report(metrics={"parameters": total, "trainable_parameters": trained})

    def batches(self, samples: Samples, order: Iterable[Sequence[int]], *, prefetch: bool = True) -> Iterator[Batch]:
        on_gpu, workers = self.world.device.type == "cuda", self.job.data.workers
        workers = (2 if on_gpu else 0) if workers is None else workers
        data_group = self.mesh.data_group
        batches = load(samples, order, data_group.rank, data_group.size, workers=workers if prefetch else 0, pin=on_gpu)
        # A user's dataset may be random, and the ranks that share a sample have to see the same batch.
        if self.job.data.kind == "custom":
            return map(self.mesh.group("pipeline", "context", "tensor").broadcast, batches)
        return batches

    def batches_to_validate(self, is_last: bool) -> int | None:
        """None is the whole set. Validations from which the best is picked have to cover the same samples."""
        if self.job.follows_data("eval_batches") and (is_last or self.job.save.best):
            return None
        return self.job.eval_batches

    def validation_batches(self, samples: Samples, is_last: bool = True) -> Iterator[Batch]:
        order = validation_order(len(samples), self.job.batch_size, self.batches_to_validate(is_last))
        return self.batches(samples, order, prefetch=len(order) > 16)

    def validate(
        self, run: ManagedRun, samples: Samples, each: Callable[[Batch], None], is_last: bool = True
    ) -> Evaluation:
        """`each` sees every batch. The loss of a mix is that of its sources, weighted as they are."""

        def batches(part: Samples) -> Iterator[Batch]:
            for batch in self.validation_batches(part, is_last):
                each(batch)
                yield batch

        if not isinstance(samples, Mixed):
            return run.evaluate(batches(samples))
        losses = {name: run.evaluate(batches(part)).loss for name, part in samples.parts.items()}
        whole = torch.stack([samples.shares[name] * loss for name, loss in losses.items()]).sum()
        return Evaluation(whole, {f"loss/{name}": loss for name, loss in losses.items()})

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        return make_optimizer(self.job, parameters)

    def make_scheduler(self, optimizer: torch.optim.Optimizer, steps: int) -> Any:
        warmup = self.job.schedule.warmup_steps(steps)
        decays: dict[str, Callable[[float], float]] = {
            "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
            "linear": lambda done: 1 - done,
            "constant": lambda done: 1.0,
            "wsd": lambda done: min(1, (1 - done) * max(1, steps - warmup) / max(1, self.job.schedule.decay * steps)),
        }
        decay = decays[self.job.schedule.kind]

        def factor(step: int) -> float:
            return (step + 1) / warmup if step < warmup else decay(min(1, (step - warmup) / max(1, steps - warmup)))

        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def read_data(job: Job, interface: Interface) -> tuple[Job, Splits]:
    """Also returns the job with the `seq_len` that its data needs, if that was left to the data."""
    is_auto = job.follows_data("seq_len")
    splits = build_data(job.data, interface, None if is_auto else job.seq_len, job.seed)
    if is_auto:
        job = replace(job, seq_len=max(part.seq_len for part in splits if part) or job.seq_len)
    return job, splits


def build_with_random_weights(job: Job) -> ModelBundle:
    settings = replace(job.model, pretrained=False, meta=False, weights=None)
    return build_model(settings, half=job.in_half, grow=job.tokenizes)


def weightless_model(job: Job) -> ModelBundle:
    with Tracer().active():
        return build_with_random_weights(job)


def make_optimizer(job: Job, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    settings = job.optimizer
    weights = [weight for weight in parameters if weight.requires_grad]
    groups: list[dict[str, Any]] = [{"params": weights}]
    if settings.weight_decay is not None:
        groups = [
            {"params": [w for w in weights if w.ndim >= 2], "weight_decay": settings.weight_decay},
            {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
        ]
    groups = [group for group in groups if group["params"]]
    if settings.kind == "custom":
        return call_target(str(settings._target_), "optimizer", settings.arguments, groups, lr=settings.lr)
    if settings.kind == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr, momentum=settings.momentum)
    eps = settings.eps or (1e-4 if job.recipe.precision.stores_fp16 else 1e-8)
    if settings.kind == "muon":
        dtype = None if job.recipe.precision.in_half else torch.float32  # None is the fastest on the device
        options: dict[str, Any] = {"momentum": settings.momentum, "betas": settings.betas, "eps": eps, "dtype": dtype}
        return Muon(by_hidden_matrices(groups), lr=settings.lr, **options)
    kind: Any = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "adamw_8bit": AdamW8bit}[settings.kind]
    return kind(groups, lr=settings.lr, betas=settings.betas, eps=eps)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def check_has_loss(bundle: ModelBundle, samples: Samples | None) -> None:
    if bundle.loss_fn in (None, seq2seq_loss) and samples is not None and samples.batch([0])[1] is not None:
        raise RecipeError("The data has targets, and the model no loss. Set one, as in model.loss=torch.nn.MSELoss.")


def _check_records_stay_apart(model: nn.Module) -> None:
    decoder = decoder_of(model)
    if mismatch := mismatch_when_packed(UnpadParityCheck(decoder) if decoder else None):
        name = type(causal_part(model) or model).__name__
        raise RecipeError(f"data.pack=true cannot keep records apart in {name}: {mismatch}. Use data.pack=false.")
