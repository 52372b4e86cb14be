"""A few updates of one model, as a plain loop or under a recipe, reduced to what can be compared."""

import copy
import math
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from optforge.api import apply_managed
from optforge.batches.micro_batches import MicroBatch, Splitter, rows_of, samples_in
from optforge.batches.parts import Part, joined
from optforge.errors import RecipeError
from optforge.losses.scoring import score
from optforge.optim.adamw_8bit import AdamW8bit
from optforge.optim.joint import as_one_optimizer, as_one_scheduler, members_of
from optforge.optim.muon import Muon
from optforge.parallel.data.full_muon_step import steps_full_weights
from optforge.parallel.model_parallel.dropout_seeds import dropout_rates
from optforge.parallel.optimizers import needs_closure, parameters_of
from optforge.recipe.layout import Layout
from optforge.recipe.options.option import Tolerance
from optforge.recipe.recipe import Recipe
from optforge.runtime.trees import as_arguments, local, tensors_in
from optforge.runtime.world import World
from optforge.techniques.cpu.matmul import speed_up_cpu_matmuls
from optforge.techniques.huggingface import causal_part
from optforge.techniques.patches import Patches
from optforge.techniques.precision.casting import without_cudnn_tf32
from optforge.techniques.quantization.quantized_linear import quantized_layouts
from optforge.training.managed_run import ManagedRun
from optforge.training.model_options import ModelOptions
from optforge.training.normalizers import make_normalizer

_MOST_OVERFLOWS = 32
_SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum")  # judged by their root, as the update uses them

Split = tuple[int | None, int, int]  # the micro-batch, the ranks that share out a batch, and the pipeline's depth


@dataclass
class Outcome:
    """On the CPU, by parameter name."""

    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    before: dict[str, Tensor] = field(default_factory=dict)
    after: dict[str, Tensor] = field(default_factory=dict)
    state_norms: dict[str, dict[str, float]] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)  # plain loops only: each element's first nonzero size
    repeated_batches: bool = False
    applied: dict[str, Any] = field(default_factory=dict)


@dataclass
class Trials:
    make_model: Callable[[], nn.Module]
    batches: list[tuple[Any, Any]]  # global
    make_optimizer: Callable[..., torch.optim.Optimizer]
    world: World
    seed: int
    options: ModelOptions
    make_scheduler: Callable[[torch.optim.Optimizer], Any] | None = None
    make_stored_model: Callable[[], tuple[nn.Module, Any]] | None = None  # a model on meta, and its weights
    dropout_layers: int = 0
    seeds_each_micro_batch: bool = False
    joins_outputs: bool = False  # whether the pieces' outputs go into one loss, as under a gradient cache
    optimizer_tolerance: Tolerance = field(default_factory=Tolerance)

    def model(self) -> nn.Module:
        torch.manual_seed(self.seed)
        return self._made_repeatable(self.make_model())

    def micro_batches(
        self, model: nn.Module, batch: tuple[Any, Any], micro_batch: int | None, ranks: int, depth: int = 1
    ) -> list[MicroBatch]:
        split = self._splitter(model, self.options.loss_fn, micro_batch, depth)
        return [micro_batch for rank in range(ranks) for micro_batch in split(*self._share(batch, rank, ranks))]

    def plain_backward(
        self, model: nn.Module, micro_batches: list[MicroBatch], loss_fn: Any, half: torch.dtype | None = None
    ) -> Tensor:
        """Their gradients, weighted as a run weights them. One micro-batch is the plain loop itself."""
        device, scale = self.world.device, 1024.0 if half == torch.float16 else 1.0
        if self.joins_outputs and len(micro_batches) > 1:
            return self._backward_of_joined(model, micro_batches, loss_fn, half)
        normalizer = make_normalizer(World(device, alone=True), self._splitter(model, loss_fn), half is not None)
        loss_counts = normalizer.begin_batch(micro_batches)
        for micro_batch in micro_batches:
            placed = micro_batch.to(device)
            args, kwargs = as_arguments(placed.inputs)
            with torch.autocast(device.type, half) if half else nullcontext():
                if len(micro_batches) == 1:
                    loss = score(model(*args, **kwargs), placed.target, loss_fn).loss
                else:
                    loss = normalizer.weigh_output(loss_counts, placed, model(*args, **kwargs))
            (loss * scale).backward()
        means, factor = loss_counts.finish() if len(micro_batches) > 1 else (None, None)
        if factor is not None or scale != 1:
            criterion = list(loss_fn.parameters()) if isinstance(loss_fn, nn.Module) else []
            for weight in {*model.parameters(), *criterion}:
                if weight.grad is not None:
                    weight.grad *= (1 if factor is None else factor) / scale
        return loss.detach() if means is None else means.loss

    def _backward_of_joined(
        self, model: nn.Module, micro_batches: list[MicroBatch], loss_fn: Any, half: torch.dtype | None
    ) -> Tensor:
        parts = []
        with torch.autocast(self.world.device.type, half) if half else nullcontext():
            for placed in (micro_batch.to(self.world.device) for micro_batch in micro_batches):
                args, kwargs = as_arguments(placed.inputs)
                parts.append(Part(model(*args, **kwargs), placed, ()))
            whole = joined(parts)
            loss = score(whole.output, whole.micro_batch.target, loss_fn).loss
        loss.backward()
        return loss.detach()

    def plain(self, recipe: Recipe, split: Split, half: torch.dtype | None = None, noise: float = 0) -> Outcome:
        """`half` and `noise` show what rounding does."""
        model, loss_fn = self.model().to(self.world.device), self.loss_fn()
        for name, packing in quantized_layouts(model, recipe.quantization).items():
            model.get_parameter(name).data = packing.rounded(model.get_parameter(name))
        for weight in model.parameters():
            stays = weight.dtype == half and not weight.requires_grad  # as in a run, whose norms then round too
            if weight.is_floating_point() and weight.dtype.itemsize < 4 and not stays:
                weight.data = weight.data.float()
            if noise and weight.is_floating_point():
                weight.data *= 1 + noise * torch.randn_like(weight)
        members = members_of(as_one_optimizer(self.make_optimizer(list(model.parameters()))))
        tolerances = [
            Muon.tolerance if steps_full_weights(each) else getattr(each, "tolerance", None) for each in members
        ]
        self.optimizer_tolerance = max((t for t in tolerances if isinstance(t, Tolerance)), default=Tolerance())
        members = [each.exact() if isinstance(each, AdamW8bit) else each for each in members]
        optimizer = as_one_optimizer(members if members[1:] else members[0])
        scheduler = as_one_scheduler(self.make_scheduler, optimizer)
        names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        outcome = Outcome(before=_copy(model.state_dict()))

        def closure() -> Tensor:
            optimizer.zero_grad()
            loss = self.plain_backward(model, self.micro_batches(model, batch, *split), loss_fn, half)
            trained = [weight for weight in parameters_of(optimizer) if weight.grad is not None]
            dense: list[Tensor] = [weight.grad.to_dense() for weight in trained]  # type: ignore[union-attr]
            norm = math.hypot(*map(_norm, dense))
            if len(outcome.losses) == step:
                outcome.losses.append(loss.item())
                outcome.grad_norms.append(norm)
                for weight, gradient in zip(trained, dense, strict=True):
                    if weight in names:
                        size = gradient.abs().cpu()
                        first = outcome.gradients.get(names[weight])
                        outcome.gradients[names[weight]] = size if first is None else first.where(first > 0, size)
            if recipe.clip_norm:
                for weight in trained:
                    weight.grad.mul_(min(1.0, recipe.clip_norm / (norm + 1e-6)))  # type: ignore[union-attr]
            return loss

        with Patches() as patches:
            if half and self.world.device.type == "cpu":
                speed_up_cpu_matmuls(half, patches)
            if self.world.device.type == "cuda":
                patches.scopes.append(without_cudnn_tf32)
            for step, batch in enumerate(self.batches):  # noqa: B007
                with patches.in_scope():
                    if needs_closure(optimizer):
                        optimizer.step(closure)  # type: ignore[arg-type]
                    else:
                        closure()
                        optimizer.step()
                if scheduler:
                    scheduler.step()
        for alias, weight in model.named_parameters(remove_duplicate=False):
            if names[weight] in outcome.gradients:
                outcome.gradients[alias] = outcome.gradients[names[weight]]
        outcome.after = _copy(model.state_dict())
        outcome.state_norms = _roots(_state_squares(optimizer, [names.get(w) for w in parameters_of(optimizer)]))
        return outcome

    def first_loss(self, split: Split) -> float:
        """Of the model as it is made."""
        model = self.model().to(self.world.device).float()
        return self.plain_backward(model, self.micro_batches(model, self.batches[0], *split), self.loss_fn()).item()

    def under(self, recipe: Recipe) -> Outcome:
        """Every rank calls it. The first gets the weights."""
        weights = None
        if self.make_stored_model:
            model, weights = self.make_stored_model()
            self._made_repeatable(model)
        else:
            model = self.model()
        optimizer = as_one_optimizer(self.make_optimizer(list(model.parameters())))
        names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        order = [names.get(weight) for weight in parameters_of(optimizer)]
        del names
        options = {**self.options.as_keywords(), "loss_fn": self.loss_fn(), "scheduler": self.make_scheduler}
        options["sample"] = self._share(self.batches[0], 0, Layout.of(recipe, self.world.size).data_ranks)
        with apply_managed(model, optimizer, recipe, device=self.world.device, weights=weights, **options) as run:
            outcome = Outcome(before=run.state_dict(rank0_only=True))
            for batch in self.batches:
                share = self._share(batch, run.data_rank, run.data_ranks)
                result = run.step(*share)
                # fp16 skips updates until its loss scale is low enough.
                scales = recipe.precision.scales_loss
                while result.skipped and scales and run.applied["skipped_steps"] < _MOST_OVERFLOWS:
                    result, outcome.repeated_batches = run.step(*share), True
                outcome.losses.append(result.loss.item())
                outcome.grad_norms.append(result.grad_norm.item())
            outcome.after, outcome.applied = run.state_dict(rank0_only=True), run.applied
            outcome.state_norms = _sharded_state_norms(run, order)
        return outcome

    def loss_fn(self) -> Any:
        loss_fn = self.options.loss_fn
        return copy.deepcopy(loss_fn).to(self.world.device) if isinstance(loss_fn, nn.Module) else loss_fn

    def _splitter(self, model: nn.Module, loss_fn: Any, micro_batch: int | None = None, depth: int = 1) -> Splitter:
        count_fn, split_fn = self.options.count_fn, self.options.split_fn
        return Splitter(micro_batch, loss_fn, count_fn, split_fn, causal_part(model) is not None, depth)

    def _share(self, batch: tuple[Any, Any], rank: int, ranks: int) -> tuple[Any, Any]:
        if ranks == 1:
            return batch
        size = samples_in(*batch)
        each = -(-size // ranks)
        if self.options.split_fn:
            shares = list(self.options.split_fn(*batch, each))
            return shares[rank] if rank < len(shares) else (None, None)
        rows = slice(rank * each, (rank + 1) * each)
        return (rows_of(batch[0], rows, size), rows_of(batch[1], rows, size)) if rank * each < size else (None, None)

    def _made_repeatable(self, model: nn.Module) -> nn.Module:
        """Dropout masks differ with the split, the dtype and the compiler, so dropout is switched off on both sides."""
        if not isinstance(model, nn.Module):
            raise RecipeError("make_model has to be a function that builds a new nn.Module each time it is called.")
        rates = dropout_rates(model)
        self.dropout_layers = len(rates)
        for module, name in rates:
            setattr(module, name, 0.0)
        if self.seeds_each_micro_batch:
            model.register_forward_pre_hook(_seed_from_inputs, with_kwargs=True)
        return model


def _seed_from_inputs(_: nn.Module, args: Any, kwargs: Any) -> None:
    first = tensors_in((args, kwargs))[0]
    signs = first > 0 if first.is_floating_point() else first  # the same in every precision
    torch.manual_seed(zlib.crc32(signs.cpu().contiguous().numpy().tobytes()))


def _norm(tensor: Tensor) -> float:
    """In parts: one long fp32 sum loses digits, and a float64 copy of a large tensor is slow."""
    parts = tensor.flatten().split(2**16)
    return math.hypot(*(part.to(torch.promote_types(part.dtype, torch.float32)).norm().item() for part in parts))


def _copy(state: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in state.items() if isinstance(value, Tensor)}


def _state_squares(optimizer: torch.optim.Optimizer, names: list[str | None]) -> dict[tuple[str, str], float]:
    squares: dict[tuple[str, str], float] = {}
    weights = [
        (w, group, each) for each in members_of(optimizer) for group in each.param_groups for w in group["params"]
    ]
    for name, (weight, group, member) in zip(names, weights, strict=True):
        state = optimizer.state.get(weight, {})
        state = {k: local(v) for k, v in state.items() if isinstance(v, Tensor) and v.shape == weight.shape}
        state = member.exact_state(weight, group) if isinstance(member, AdamW8bit) else state
        if name and weight.ndim:
            squares |= {(name, key): _norm(value.to_dense()) ** 2 for key, value in state.items()}
    return squares


def _sharded_state_norms(run: ManagedRun, names: list[str | None]) -> dict[str, dict[str, float]]:
    backend = run.backend
    boxes = {name: backend.shard_of(w).boxes for name, w in zip(names, parameters_of(backend.optimizer), strict=True)}
    own = {(name, key, boxes[name]): value for (name, key), value in _state_squares(backend.optimizer, names).items()}
    parts: dict[tuple[str, str, Any], float] = {}  # what several ranks hold counts once
    for theirs in backend.mesh.all_ranks.gather(own):
        parts |= {part: max(value, parts.get(part, 0.0)) for part, value in theirs.items()}
    total: dict[tuple[str, str], float] = {}
    for (name, key, _), value in parts.items():
        total[name, key] = total.get((name, key), 0.0) + value
    return _roots(total)


def _roots(squares: dict[tuple[str, str], float]) -> dict[str, dict[str, float]]:
    norms: dict[str, dict[str, float]] = {}
    for (name, key), value in squares.items():
        norms.setdefault(name, {})[key] = value ** (0.25 if key in _SECOND_MOMENTS else 0.5)
    return norms
