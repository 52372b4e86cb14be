"""Traces the real step of a run on one micro-batch, without memory."""

import copy
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from optforge.backends.pipeline.pieces import Route
from optforge.backends.pipeline.plan import Plan, Planner, find_layers
from optforge.backends.saved_weights import saving_weights_themselves
from optforge.cost.as_cuda import as_cuda, oldest_alike
from optforge.cost.fusing import compiled
from optforge.cost.hollow import Hollow, NeedsValuesError
from optforge.cost.layers import Skeleton
from optforge.cost.operators import frozen
from optforge.cost.tape import Event, Recorder, Tape
from optforge.cost.work import model_flops
from optforge.errors import RecipeError, first_line
from optforge.recipe.recipe import (
    Attention,
    CompileMode,
    CudaGraphs,
    Pipeline,
    Precision,
    Recipe,
    Sharding,
    gathers_in_half,
)
from optforge.recipe.rules import Machine
from optforge.runtime.quiet import no_logging
from optforge.runtime.trees import map_tensors
from optforge.runtime.world import tracing_alone
from optforge.training.apply import apply_recipe, with_usable_fusions
from optforge.training.pieces import Piece, SplitFn, rows_of, samples_in
from optforge.training.step_log import tokens_in
from optforge.transforms.blocks import find_blocks
from optforge.transforms.huggingface import drop_generation_cache
from optforge.transforms.patches import Patches
from optforge.transforms.precision import set_precision

Batch = tuple[Any, Any]
_CPU = torch.device("cpu")


@dataclass
class Traced:
    tape: Tape
    flops: float
    tokens: int
    branches: list[str]  # the assumptions about tests of values
    checkpointed: dict[str, bool]
    fusions: list[str]
    widening: dict[str, float]  # of each weight's shards, over the half copy that the tape has
    costs: dict[Any, Any] = field(default_factory=dict)  # of its segments, for each pace


@dataclass
class Workload:
    """What is trained. It keeps its traces, since most recipes differ only in what is worked out from them."""

    make_model: Callable[[], nn.Module]
    take: Callable[[int], Batch]  # a batch of that many samples
    batch_size: int  # global
    optimizer: Callable[..., torch.optim.Optimizer]
    options: dict[str, Any]  # for apply_recipe
    _traces: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, make_model: Any, make_batch: Any, optimizer: Any, **options: Any) -> "Workload":
        for name, value in {"make_model": make_model, "make_batch": make_batch, "optimizer": optimizer}.items():
            if not callable(value) or isinstance(value, nn.Module):
                raise RecipeError(f"The model is built without memory, so pass {name} as a function, not an instance.")
        with torch.random.fork_rng([]):
            batch = make_batch()
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise RecipeError("make_batch has to return (inputs, target). With no target, return (inputs, None).")
        size, split = samples_in(*batch), options.get("split_fn")
        return cls(make_model, lambda count: _first(batch, count, size, split), size, optimizer, options)

    def traced(self, recipe: Recipe, machine: Machine, samples: int) -> Traced:
        """Of one micro-batch of `samples`."""
        local, scope = _on_one_device(recipe, machine), recipe.compile_mode.scope
        compiles = recipe.compile_mode.name != "none"
        gathers = recipe.sharding.name in ("full", "hybrid", "offload", "zero3", "zero3_offload")
        recasts = gathers and recipe.precision.name in ("bf16", "fp16") and not (compiles or gathers_in_half(recipe))
        cacheless = compiles or recipe.pipeline.name != "none"
        kernels = (oldest_alike(machine.capability), recipe.attention.name) if machine.cuda else None
        key = (local, kernels, samples, recasts, cacheless, recipe.pipeline.split_points)
        if key not in self._traces:
            self._traces[key] = self._trace_either_way(*key)
        if not compiles:
            return self._traces[key]
        if (key, scope) not in self._traces:
            eager = self._traces[key]
            tape = compiled(eager.tape, _compiled_events(eager, scope, machine.cuda))
            self._traces[key, scope] = replace(eager, tape=tape, costs={})
        return self._traces[key, scope]

    def split(self, recipe: Recipe, machine: Machine, samples: int, count: int, shards: int) -> tuple[Plan, list[int]]:
        """The cuts that the pipeline itself would choose, and the bytes that go into each piece."""
        traced, settings = self.traced(recipe, machine, samples), recipe.pipeline
        key = ("layers", _on_one_device(recipe, machine).precision, samples, settings.split_points)
        if key not in self._traces:
            self._traces[key] = self._trace_layers(*key[1:])
        model, trace = self._traces[key]
        device = torch.device("cuda" if machine.cuda else "cpu")
        holds_logits = "vocab_loss" not in traced.fusions
        plan = Planner(model, trace, settings, device, count, shards, traced.checkpointed, holds_logits).plan()
        route = Route(trace, plan)
        sizes = [2 if settings.send_dtype else route.dtype(piece).itemsize for piece in range(settings.pieces + 1)]
        return plan, [route.elements(piece) * size for piece, size in enumerate(sizes)]

    def _trace_either_way(self, *settings: Any) -> Traced:
        """Where the model tests values, the costlier outcome is assumed."""
        outcomes: list[Traced] = []
        errors: list[Exception] = []
        for assumed in (False, True):
            hollow = Hollow(assumed)
            try:
                outcomes.append(self._trace(hollow, *settings))
            except Exception as error:  # the model's own code may raise anything on a path that it never takes
                if not hollow.branches:
                    raise
                errors.append(error)
            if not hollow.branches:
                break
        if not outcomes and isinstance(errors[0], RecipeError):
            raise errors[0]
        if not outcomes:
            raise NeedsValuesError(
                f"The test of a value at {next(iter(hollow.branches), 'the model')} fails as true and as false "
                f"({first_line(errors[0])}), and an estimate has no values. Measure the step with task=bench."
            )
        return max(outcomes, key=lambda traced: (traced.flops, len(traced.tape.events)))

    def _trace(
        self, hollow: Hollow, recipe: Recipe, kernels: Any, samples: int, recasts: bool, cacheless: bool, cuts: Any
    ) -> Traced:
        inputs, target = map_tensors(lambda tensor: tensor.to(_CPU, copy=True), self.take(samples))
        with ExitStack() as stack:
            stack.enter_context(_undisturbed())
            stack.enter_context(hollow.active())
            model = self._build(hollow)
            hollow.branches.clear()
            if cacheless:
                drop_generation_cache(model, stack.enter_context(Patches()))
            if kernels:
                stack.enter_context(as_cuda(*kernels))
            options = self.options | {"loss_fn": _own_copy(self.options.get("loss_fn"), hollow)}
            blocks = find_blocks(model, options.get("blocks"))
            stored = {name: 4 if w.requires_grad else w.element_size() for name, w in model.named_parameters()}
            run = stack.enter_context(apply_recipe(model, self.optimizer, recipe, device=_CPU, **options))
            hollow.forget_values(weight for group in run.optimizer.param_groups for weight in group["params"])
            for group in run.optimizer.param_groups if kernels else ():
                if group.get("foreach", False) is None and not group.get("fused"):
                    group["foreach"] = True
            recorder = Recorder(model, find_layers(model, blocks, cuts))
            hollow.on_call = recorder.note
            with saving_weights_themselves() if recasts else ExitStack():
                run.step(inputs, target)
            hollow.on_call = None
            tape = recorder.finish(run.optimizer, blocks)
            fusions = run.applied["fusions"]
        flops = sum(model_flops(event.op) for event in tape.events if not (event.is_view or event.recomputed))
        branches = [
            f"{where} tests a value that an estimate lacks. The costlier outcome, {hollow.assumed}, is assumed."
            for where in hollow.branches
        ]
        recomputed = {tape.calls[event.call] for event in tape.events if event.recomputed}
        checkpointed = dict.fromkeys(recomputed, recipe.checkpointing.name == "selective")
        halves = tape.weights if gathers_in_half(recipe) else {}
        widening = {
            name: stored[name] * weight.numel / weight.nbytes for name, weight in halves.items() if weight.numel
        }
        return Traced(tape, flops, tokens_in(inputs)[1], branches, checkpointed, fusions, widening)

    def _trace_layers(self, precision: Precision, samples: int, cuts: Any) -> Any:
        hollow = Hollow()
        with _undisturbed(), hollow.active():
            model = self._build(hollow)
        with Patches() as patches, no_logging():
            dtypes = set_precision(model, precision.name, _CPU, patches)
            drop_generation_cache(model, patches)
            floats = None if dtypes.storage == torch.float32 else dtypes.storage
            inputs = Piece(*self.take(samples), 0, 0).to(_CPU, floats).inputs
            layers = find_layers(model, find_blocks(model, self.options.get("blocks")), cuts)
            skeleton = Skeleton(model, dtypes.casts, _CPU)
            try:
                return skeleton.model, skeleton.trace(layers, inputs, dtypes.autocast)
            except Exception as error:  # whatever the model's own code raises
                raise RecipeError(
                    f"A pipeline cannot split this model: {first_line(error)}. Use pipeline=none."
                ) from None

    def _build(self, hollow: Hollow) -> nn.Module:
        model = self.make_model()
        if not isinstance(model, nn.Module):
            raise RecipeError(f"make_model returned a {type(model).__name__}. It has to return an nn.Module.")
        if not all(weight.is_cpu and hollow.made_here(weight) for weight in model.parameters()):
            model = _own_copy(model, hollow)
        hollow.forget_values(model.parameters())
        return model


def _own_copy(module: Any, hollow: Hollow) -> Any:
    """A module that existed before, or is on another device, is left as it is."""
    if not isinstance(module, nn.Module):
        return module
    copies: dict[int, Tensor] = {
        id(weight): nn.Parameter(hollow.new(frozen(weight)), weight.requires_grad) for weight in module.parameters()
    }
    copies |= {id(b): hollow.new(frozen(b)) if b.is_meta else b.to(_CPU, copy=True) for b in module.buffers()}
    return copy.deepcopy(module, copies)


def _first(batch: Any, count: int, size: int, split: SplitFn | None) -> Batch:
    if split and count > size:
        raise RecipeError(f"With a split_fn, the batch of {size} samples cannot be made larger. Pass a larger one.")
    if split:
        return next(iter(split(*batch, count)))  # type: ignore[call-arg]
    if count > size:
        rows = torch.arange(count) % size
        return map_tensors(lambda tensor: tensor[rows] if tensor.ndim and len(tensor) == size else tensor, tuple(batch))
    return rows_of(batch[0], slice(count), size), rows_of(batch[1], slice(count), size)


def _on_one_device(recipe: Recipe, machine: Machine) -> Recipe:
    """The part of a recipe that changes which operators run, in a form that a CPU accepts."""
    fusion = replace(with_usable_fusions(recipe).fusion, cpu_heap=False)
    attention = Attention(recipe.attention.name)
    if machine.cuda:
        fusion = replace(fusion, cpu_matmul=False, cpu_embedding=False)
        attention = Attention("flash") if attention.name in ("cudnn", "efficient") else attention
    precision = Precision("fp32") if recipe.precision.name == "tf32" else recipe.precision
    plain: dict[str, Any] = {
        "compile_mode": CompileMode(),
        "sharding": Sharding("full" if gathers_in_half(recipe) else "none"),
        "cuda_graphs": CudaGraphs(),
        "pipeline": Pipeline(),
    }
    plain |= {"micro_batch": None, "memory_limit_gb": None, "allow_resplit": False}
    return replace(recipe, precision=precision, attention=attention, fusion=fusion, **plain)


def _compiled_events(traced: Traced, scope: str, on_gpu: bool) -> Callable[[Event], bool]:
    tape = traced.tape
    loss_call = len(tape.calls) - 1 if on_gpu and "vocab_loss" in traced.fusions else None

    def is_compiled(event: Event) -> bool:
        if event.call == loss_call:
            return event.phase == "forward"
        if scope == "model" or not tape.blocks:
            return event.call < len(tape.calls) - 1
        return event.in_layer and tape.calls[event.call] in tape.blocks

    return is_compiled


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A collection in the middle of the step would make the tape differ from one trace to the next."""
    was_on, token = gc.isenabled(), tracing_alone.set(True)
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            yield
    finally:
        tracing_alone.reset(token)
        if was_on:
            gc.enable()
