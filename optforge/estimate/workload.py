"""Traces the real step of a run on one micro-batch, without memory."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from optforge.batches.micro_batches import MicroBatch, SplitFn, rows_of, samples_in
from optforge.errors import RecipeError, first_line
from optforge.estimate.lengths import Lengths
from optforge.optim.adamw_8bit import AdamW8bit
from optforge.optim.joint import as_one_optimizer, members_of
from optforge.parallel.data.saved_weights import saving_weights_themselves
from optforge.parallel.pipeline.chunks import Route
from optforge.parallel.pipeline.split import Split, SplitPlanner, find_layers
from optforge.recipe.layout import Layout
from optforge.recipe.options.attention import Attention
from optforge.recipe.options.checkpointing import Checkpointing
from optforge.recipe.options.fusion import Fusion
from optforge.recipe.options.option import Machine
from optforge.recipe.options.precision import Precision
from optforge.recipe.recipe import Recipe, as_traced
from optforge.runtime import private
from optforge.runtime.trees import map_tensors
from optforge.runtime.world import tracing_alone
from optforge.techniques.blocks import find_blocks
from optforge.techniques.huggingface import drop_generation_cache, pretrained_parts
from optforge.techniques.order import TECHNIQUES
from optforge.techniques.patches import Patches
from optforge.techniques.precision.casting import set_precision
from optforge.tracing.as_cuda import as_on, oldest_alike
from optforge.tracing.coupling import coupling_in_operators
from optforge.tracing.layers import Skeleton
from optforge.tracing.operator_costs import has_known_cost
from optforge.tracing.repeats import WHOLE, Pattern, Repeats, pattern_of
from optforge.tracing.trace import Recorder
from optforge.tracing.traced_step import TracedStep
from optforge.tracing.tracer import NeedsValuesError, Tracer
from optforge.tracing.weightless import forget_values, weightless_copy
from optforge.training import validation
from optforge.training.assembly import assemble
from optforge.training.model_options import ModelOptions
from optforge.training.run import Run
from optforge.training.step_log import tokens_in
from optforge.training.validation import check_are_functions, made_batch

Batch = tuple[Any, Any]
Shape = tuple[int, int | None]  # samples, and the length that they are cut to
_CPU = torch.device("cpu")


class _IrregularError(Exception):
    """The blocks look alike, and do not run alike."""


@dataclass
class Workload:
    """What is trained. It keeps its traces, since most recipes differ only in what is worked out from them."""

    make_model: Callable[[], nn.Module]
    take: Callable[[int], Batch]  # a batch of that many samples
    batch_size: int  # global
    optimizer: Callable[..., torch.optim.Optimizer]
    options: ModelOptions
    _traces: dict[Any, Any] = field(default_factory=dict)
    lengths: Lengths | None = None  # of real data, whose longest shape `take` gives
    take_real: Callable[[int], Batch] | None = None  # for a measurement
    may_shorten: bool = True  # false if the optimizer counts on every weight
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, make_model: Any, make_batch: Any, optimizer: Any, options: ModelOptions) -> "Workload":
        check_are_functions(make_model=make_model, make_batch=make_batch, optimizer=optimizer)
        with torch.random.fork_rng([]):
            batch = made_batch(make_batch)
        size, split = samples_in(*batch), options.split_fn
        return cls(make_model, lambda count: _first(batch, count, size, split), size, optimizer, options)

    def start_from(self, model: nn.Module) -> None:
        """Takes a weightless one that `make_model` has built already."""
        self._traces["model"] = model, pattern_of(model, find_blocks(model, self.options.blocks))

    def traced(self, recipe: Recipe, machine: Machine, samples: int, length: int | None = None) -> TracedStep:
        """Of one micro-batch of `samples`, which are cut to `length`."""
        if (key := (_effect_on_traces(recipe, machine), machine, samples, length)) not in self._traces:
            repeats, found = self._repeats(recipe), None
            if repeats.stretches:
                with suppress(
                    IndexError, KeyError, _IrregularError
                ):  # the model or the optimizer counts on every block
                    found = self._with_costs(recipe, machine, (samples, length), repeats)
            self._traces[key] = found or self._with_costs(recipe, machine, (samples, length), WHOLE)
        return self._traces[key]

    def _with_costs(self, recipe: Recipe, machine: Machine, shape: Shape, repeats: Repeats) -> TracedStep:
        if (count := recipe.checkpointing.blocks) and repeats.stretches:
            kept = count - sum(
                each.left_out for each in repeats.stretches if each.middle + repeats.shifts(each.middle)[0] < count
            )
            recipe = replace(recipe, checkpointing=replace(recipe.checkpointing, blocks=kept))
        compiles = recipe.compile_mode.is_on
        gathers_fp32 = recipe.sharding.frees_after_forward and not recipe.gathers_in_half
        recasts = gathers_fp32 and recipe.precision.is_mixed and not compiles
        kernels = Machine(machine.cuda, oldest_alike(machine.capability)), Attention(recipe.attention.name)
        cacheless = (compiles or recipe.pipeline.is_on) and self._keeps_cache()
        left_out, cuts = repeats.left_out, recipe.pipeline.split_points
        key: Any = (as_traced(recipe, machine), kernels, shape, recasts, cacheless, cuts, left_out)
        raw = self._once(key, self._trace_either_way, *key)
        if not self._once((key, repeats.period), replace(raw, repeats=repeats).replay.is_regular):
            raise _IrregularError
        for group, _, cost in TECHNIQUES:
            if cost:
                key = key, cost, (option := getattr(recipe, group))
                raw = self._once(key, cost, raw, option, machine.cuda)
        spread: Any = {name: repeats.spread(getattr(raw, name)) for name in ("checkpointed", "widening")}
        return replace(raw, repeats=repeats, **spread)

    def _once(self, key: Any, make: Callable[..., Any], *arguments: Any) -> Any:
        """A refusal is remembered too."""
        if key not in self._traces:
            try:
                self._traces[key] = make(*arguments)
            except RecipeError as error:
                self._traces[key] = error
        if isinstance(found := self._traces[key], RecipeError):
            raise found
        return found

    def _template(self) -> tuple[nn.Module, Pattern | None]:
        if "model" not in self._traces:
            with _undisturbed(), (tracer := Tracer()).active():
                self.start_from(self._build(tracer, 0))
        return self._traces["model"]

    def _keeps_cache(self) -> bool:
        return any(getattr(part.config, "use_cache", False) for part in pretrained_parts(self._template()[0]))

    def _repeats(self, recipe: Recipe) -> Repeats:
        pattern, settings = self._template()[1], recipe.checkpointing
        by_number: object = recipe.pipeline.split_points or any(map(str.isdigit, "".join(recipe.quantization.skip)))
        by_number = by_number or (settings.modules and (settings.blocks or settings.skips_every_other))
        if not (pattern and self.may_shorten) or by_number or (settings.blocks or 0) > pattern.blocks:
            return WHOLE
        return pattern.repeats(settings.blocks, 2 if settings.skips_every_other else 1)

    def coupling(self) -> str | None:
        """What couples the samples of a batch, if anything does."""
        if self.batch_size == 1:
            return None
        sizes = (2, 3) if self.batch_size > 2 or not self.options.split_fn else (1, 2)
        # The experts of transformers have shapes that follow the routing, which a trace does not know.
        plain = Recipe(fusion=Fusion("none", experts=True))
        small, large = (self.traced(plain, Machine(False), size).trace for size in sizes)
        return coupling_in_operators(small, large, sizes[1] / sizes[0])

    def split(
        self, recipe: Recipe, machine: Machine, traced: TracedStep, shape: Shape, count: int, layout: Layout
    ) -> tuple[Split, list[int]]:
        """The cuts that the pipeline itself would choose, and the bytes that go into each chunk."""
        settings, plain = recipe.pipeline, replace(recipe, checkpointing=Checkpointing())
        repeats = self._repeats(plain) if traced.repeats.stretches else WHOLE
        alike = Machine(machine.cuda, oldest_alike(machine.capability))
        key: Any = ("layers", as_traced(recipe, machine).precision, alike, shape, settings.split_points, repeats)
        model, trace = self._once(key, self._trace_layers, *key[1:])
        device = torch.device("cuda" if machine.cuda else "cpu")
        facts = count, layout.shard, traced.checkpointed, "vocab_loss" not in traced.fusions

        def plan() -> tuple[Split, Route]:
            found = SplitPlanner(model, trace, settings, device, *facts, repeats).plan()
            return found, Route(trace, found)

        limited = (settings, *facts[:2]) if settings.memory_limit_mb else settings.all_chunks
        found, route = self._once((key, limited, frozenset(traced.checkpointed.items()), facts[3]), plan)
        sizes = [2 if settings.send_dtype else route.dtype(chunk).itemsize for chunk in range(settings.all_chunks + 1)]
        return found, [route.elements(chunk) * size // layout.sample_ranks for chunk, size in enumerate(sizes)]

    def _trace_either_way(self, *settings: Any) -> TracedStep:
        """Where the model tests values, the costlier outcome is assumed."""
        outcomes: list[TracedStep] = []
        errors: list[Exception] = []
        for assumed in (False, True):
            tracer = Tracer(assumed)
            try:
                outcomes.append(self._trace(tracer, *settings))
            except Exception as error:  # the model's own code may raise anything on a path that it never takes
                if not tracer.branches:
                    raise
                errors.append(error)
            if not tracer.branches:
                break
        if not outcomes and isinstance(errors[0], RecipeError):
            raise errors[0]
        if not outcomes:
            raise NeedsValuesError(
                f"The test of a value at {next(iter(tracer.branches), 'the model')} fails as true and as false "
                f"({first_line(errors[0])}), and an estimate has no values. Measure the step with task=bench."
            )
        return max(outcomes, key=lambda traced: (traced.replay.flops, len(traced.trace.events)))

    def _trace(
        self,
        tracer: Tracer,
        recipe: Recipe,
        kernels: Any,
        shape: Shape,
        recasts: bool,
        cacheless: bool,
        cuts: Any,
        left_out: int,
    ) -> TracedStep:
        inputs, target = map_tensors(lambda tensor: tensor.to(_CPU, copy=True), self._batch(*shape))
        with ExitStack() as stack:
            stack.enter_context(_undisturbed())
            stack.enter_context(tracer.active())
            model = self._build(tracer, left_out)
            tracer.branches.clear()
            if cacheless:
                drop_generation_cache(model, stack.enter_context(Patches()))
            stack.enter_context(as_on(*kernels))
            options = self.options
            if isinstance(options.loss_fn, nn.Module):
                options = replace(options, loss_fn=weightless_copy(options.loss_fn, "Use a function as loss_fn."))
            blocks = find_blocks(model, options.blocks)
            stored = {name: 4 if w.requires_grad else w.element_size() for name, w in model.named_parameters()}
            validation.check_model(model, recipe)
            optimizer = as_one_optimizer(self.optimizer(list(model.parameters())))
            validation.check_optimizer(optimizer, None, model, recipe)
            run = stack.enter_context(Run(assemble(model, optimizer, recipe, _CPU, options)))
            stored |= {name: 1 for name, weight in model.named_parameters() if weight.dtype == torch.int8}
            forget_values(weight for weight in model.parameters() if weight.dtype == torch.int8)
            forget_values(weight for group in optimizer.param_groups for weight in group["params"])
            for group in optimizer.param_groups if kernels[0].cuda else ():
                if group.get("foreach", False) is None and not group.get("fused"):
                    group["foreach"] = True
            recorder = Recorder(model, find_layers(model, blocks, cuts))
            tracer.on_call = recorder.note
            with saving_weights_themselves() if recasts else ExitStack():
                run.step(inputs, target)
            tracer.on_call = None
            trace = recorder.finish(optimizer, blocks)
            compiles_itself = all(isinstance(member, AdamW8bit) for member in members_of(optimizer))
            fusions = [*run.applied["fusions"], *["compiled_optimizer"] * compiles_itself]
        assumed = f"tests a value that an estimate lacks. The costlier outcome, {tracer.assumed}, is assumed."
        notes = [f"{where} {assumed}" for where in tracer.branches]
        operators = {event.op for event in trace.events if not event.is_view}
        if unknown := ", ".join(sorted({op.name.rpartition(".")[0] for op in operators if not has_known_cost(op)})):
            notes.append(f"No cost is known for {unknown}. Its arithmetic is left out, unless it is timed.")
        if "experts" in fusions:
            notes.append("The tokens are taken to be routed evenly over the experts.")
        recomputed = {trace.calls[event.call] for event in trace.events if event.recomputed}
        checkpointed = dict.fromkeys(recomputed, recipe.checkpointing.keeps_matmuls)
        halves = trace.weights if recipe.gathers_in_half else {}
        widening = {name: stored[name] * each.numel / each.nbytes for name, each in halves.items() if each.numel}
        tokens = tokens_in(inputs)[1]
        return TracedStep(trace, tokens, notes, checkpointed, widening, fusions, tests_values=bool(tracer.branches))

    def _trace_layers(self, precision: Precision, machine: Machine, shape: Shape, cuts: Any, repeats: Repeats) -> Any:
        tracer = Tracer()
        with _undisturbed(), tracer.active():
            model = self._build(tracer, repeats.left_out)
        with Patches() as patches:
            dtypes = set_precision(model, precision, _CPU, patches)
            drop_generation_cache(model, patches)
            floats = None if dtypes.storage == torch.float32 else dtypes.storage
            inputs = MicroBatch(*self._batch(*shape), 0, 0).to(_CPU, floats).inputs
            layers = find_layers(model, find_blocks(model, self.options.blocks), cuts)
            skeleton = Skeleton(model, dtypes.casts, machine)
            return skeleton.model, skeleton.trace(layers, inputs, dtypes.autocast()).spread(repeats)

    def _batch(self, samples: int, length: int | None) -> Batch:
        longest = self.lengths.seq_len if self.lengths and length else None
        return map_tensors(lambda t: t[:, :length].contiguous() if t.shape[1:] == (longest,) else t, self.take(samples))

    def _build(self, tracer: Tracer, left_out: int) -> nn.Module:
        if left_out:
            template, pattern = self._traces["model"]
            with private.without_last_children(template.get_submodule(pattern.owner), left_out):
                return weightless_copy(template, "Build a model that copy.deepcopy can copy.")
        model = self.make_model()
        if not isinstance(model, nn.Module):
            raise RecipeError(f"make_model returned a {type(model).__name__}. It has to return an nn.Module.")
        if not all(weight.is_cpu and tracer.made_here(weight) for weight in model.parameters()):
            model = weightless_copy(model, "Build a new one in make_model.")  # one that existed before is left as it is
        forget_values(model.parameters())
        return model


def _effect_on_traces(recipe: Recipe, machine: Machine) -> Any:
    """Recipes that agree in this are played from the same trace."""
    of_sharding = recipe.sharding.frees_after_forward and not recipe.gathers_in_half
    costed = tuple(getattr(recipe, group) for group, _, cost in TECHNIQUES if cost)
    return (
        as_traced(recipe, machine),
        recipe.attention,
        costed,
        of_sharding,
        recipe.pipeline.is_on,
        recipe.pipeline.split_points,
    )


def _first(batch: Any, count: int, size: int, split: SplitFn | None) -> Batch:
    if split and count > size:
        raise RecipeError(f"With a split_fn, the batch of {size} samples cannot be made larger. Pass a larger one.")
    if split:
        return next(iter(split(*batch, count)))  # type: ignore[call-arg]
    if count > size:
        rows = torch.arange(count) % size
        return map_tensors(lambda tensor: tensor[rows] if tensor.ndim and len(tensor) == size else tensor, tuple(batch))
    return rows_of(batch[0], slice(count), size), rows_of(batch[1], slice(count), size)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A collection in the middle of the step would make the trace differ from one trace to the next."""
    was_on, token = gc.isenabled(), tracing_alone.set(True)
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            yield
    finally:
        tracing_alone.reset(token)
        if was_on:
            gc.enable()
