"""Which rank holds which weights under a pipeline, and how their gradients come together."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from optforge.errors import RecipeError
from optforge.parallel.data import dtensors
from optforge.parallel.data.backend import DataParallelBackend
from optforge.parallel.data.ddp import Replicas
from optforge.parallel.model_parallel.sequence_parallel import SequenceSplit
from optforge.parallel.optimizers import rebind
from optforge.parallel.pipeline.chunks import Gathered, ModelChunk, Route, Router
from optforge.parallel.pipeline.schedules import Runner
from optforge.parallel.pipeline.split import Split, SplitPlanner, find_layers
from optforge.parallel.recurrent import flatten, keep_unflattened
from optforge.parallel.shards import Shard
from optforge.runtime import private
from optforge.runtime.trees import signature_of
from optforge.tracing.layers import LayerTrace, Source

_ROUTES_KEPT = 256


class PipelineBackend(DataParallelBackend):
    """Until it has seen a batch, and so can be split, the model stays whole where the user built it."""

    name = "pipeline"
    hides_gradients = True

    def distribute(self) -> None:
        self.pipeline_group, self.settings, layout = self.mesh.pipeline_group, self.recipe.pipeline, self.mesh.layout
        blocks = [*self.target.blocks, *self.target.checkpointed]
        self.layers = find_layers(self.model, blocks, self.settings.split_points)
        self.has_dtensors = self.recipe.sharding.uses_fsdp
        self.plan: Split | None = None
        self.holders: dict[Tensor, tuple[int, ...]] = {}  # the stages that have each tensor, if not all do
        self.replicas: Replicas | None = None
        self._buckets: dict[Tensor, Tensor] = {}  # where DDP keeps each gradient
        self._routes: dict[Any, Route] = {}
        hooked = [weight for weight in self.names if private.has_post_accumulate_hooks(weight)]
        hooked += [weight for weight in self.names if self.has_dtensors and private.gradient_hooks(weight)]
        for weights, what in ((self.sparse, "sparse gradients"), (hooked, "a gradient hook")):
            for weight in weights:
                raise RecipeError(f"{self.names[weight]} has {what}, which a pipeline cannot serve. Use pipeline=none.")
        if self.has_dtensors:
            keep_unflattened(self.model)
            self.sharder = dtensors.Sharder(
                self, {w: name for w, name in self.names.items() if dtensors.can_be_sharded(w)}
            )
        if self.settings.splits_backward:
            if self.recipe.compile_mode.is_on and torch.__version__ < "2.13":
                raise RecipeError(
                    "pipeline=zero_bubble needs torch 2.13 or later to put off the backward pass of a compiled block. "
                    "Use compile_mode=none or pipeline=1f1b."
                )
            self.patches.scopes.append(private.repeatable_compiled_backward)
        self.placement.make_equal()
        self.details["mesh"] = {"stages": layout.pipeline, "replicate": layout.replicate, "shard": layout.shard}

    def split(self, inputs: Any, micro_batches: int) -> None:
        """`inputs` are those of one micro-batch. The first rank's decide."""

        def decide() -> tuple[Split, set[str]]:
            trace, target, names = self._trace(inputs), self.target, {m: n for n, m in self.model.named_modules()}
            checkpointed = {names[module]: how.selective for module, how in target.checkpointed.items()}
            shards = self.weight_group.size if self.has_dtensors else 1
            facts = (self.device, micro_batches, shards, checkpointed, target.vocabulary_loss is None)
            return SplitPlanner(target.skeleton.model, trace, self.settings, *facts).plan(), _read_from_afar(trace)

        plan, read_from_afar = self.mesh.all_ranks.on_first(decide)
        own = range(self.pipeline_group.rank, self.settings.all_chunks, self.pipeline_group.size)
        names = {name for chunk in own for name in plan.calls_of(chunk)}
        self.router = Router(self.model, plan, names, self.device, self.patches)
        self.placement.place([*self.model.buffers(), *self.placement.outside])
        holders = {name: self._stages(plan.weights, name) for name, _ in self.model.named_parameters()}
        for name, weight in self.model.named_parameters():
            if self.pipeline_group.rank not in holders[name]:
                self.placement.leave_out(weight)
                self.optimizer.state.pop(weight, None)
        chunks = [self._make_chunk(plan, index, read_from_afar) for index in own]
        for chunk in chunks:
            flatten(chunk)
        self.holders = {weight: holders[name] for name, weight in self.model.named_parameters()}
        self.holders |= dict.fromkeys(self.placement.outside, (self.pipeline_group.size - 1,))
        self._tied = {stages: self.mesh.across_stages(stages) for stages in sorted(set(holders.values())) if stages[1:]}
        if self.weight_group.size > 1 and not self.has_dtensors and (trained := self.loose_parameters()):
            self._replicate(trained)
        self._buffer_slots = {
            slot: chunk % self.pipeline_group.size
            for chunk in range(self.settings.all_chunks)
            for name in plan.calls_of(chunk)
            for slot in private.stored_buffers(self.model.get_submodule(name))
        }
        self.plan, self.runner = plan, Runner(chunks, self.settings, self.pipeline_group)
        self.details["pipeline"] = {
            "schedule": self.settings.name,
            "layers": [list(plan.calls_of(chunk)) for chunk in range(self.settings.all_chunks)],
            "predicted_cost_shares": list(plan.shares),
            "predicted_memory_bytes": list(plan.memory_bytes),
            "tied_across_stages": [name for name, stages in holders.items() if len(stages) > 1],
        }

    def route(self, inputs: Any) -> Route:
        assert self.plan is not None
        key = signature_of(inputs), bytes(module.training for module in self.model.modules())
        if key not in self._routes:
            if len(self._routes) == _ROUTES_KEPT:
                del self._routes[next(iter(self._routes))]
            self._routes[key] = Route(self._trace(inputs), self.plan)
        return self._routes[key]

    def foreign_weight_in(self, output: Tensor) -> str | None:
        """The name of a weight of another stage that went into `output`, as through a penalty in the loss."""
        used = {weight for _, weight in private.parameter_uses(output) if hasattr(weight, "on_another_stage")}
        return next((name for name, weight in self.model.named_parameters() if weight in used), None)

    def start_micro_batch(self) -> None:
        """Gradients add up in DDP's buckets, or a stage would hold them twice."""
        if self._buckets and next(iter(self._buckets)).grad is None:
            for weight, bucket in self._buckets.items():
                weight.grad = bucket.zero_()

    def loose_parameters(self) -> list[Tensor]:
        return [w for w in super().loose_parameters() if self.holds(w) and not isinstance(w, DTensor)]

    def finish_gradients(self) -> None:
        if self.replicas:
            self.replicas.announce(torch.empty(0, device=self.device))
            self.replicas.complete(self, list(self.slots))

    def step(self, used: bytes, apply: Callable[[], None]) -> None:
        self.release()
        self.finish_gradients()
        self.settle_gradients(used)
        for stages, model_parallel_size in self._tied.items():
            if model_parallel_size is None:
                continue
            weights = [weight for weight, held_by in self.holders.items() if held_by == stages]
            rows = model_parallel_size.exchange(*(weight.grad is not None for weight in weights))
            for weight, *has_gradient in zip(weights, *rows, strict=True):
                if any(has_gradient):
                    weight.grad = model_parallel_size.sum(
                        torch.zeros_like(weight) if weight.grad is None else weight.grad
                    )
        dtensors.unfuse_mixed_groups(self.optimizer)
        apply()

    def norm_and_totals(self, weights: list[Tensor], totals: Tensor) -> tuple[Tensor, Tensor]:
        """A tied weight counts on the first stage that has it."""
        own = self.own_square([w for w in weights if self.holders[w][0] == self.pipeline_group.rank])
        return self.mesh.all_ranks.sum(own).sqrt(), self.data_group.sum(totals)

    def copies_of(self, weight: Tensor) -> int:
        return 1 if isinstance(weight, DTensor) else self.weight_group.size

    def clear_gradients(self) -> None:
        super().clear_gradients()
        for chunk in self.runner.chunks if self.plan else ():
            chunk.anchor.grad = None

    def release(self) -> None:
        for chunk in self.runner.chunks if self.plan else ():
            for module in (chunk, *chunk.layers):
                if isinstance(module, FSDPModule):
                    module.reshard()

    def holds(self, weight: Tensor) -> bool:
        return self.pipeline_group.rank in self._holders_of(weight) or not self._holders_of(weight)

    def unsharded(self, tensor: Tensor) -> Tensor:
        if not (stages := self._holders_of(tensor)):
            return dtensors.whole(tensor)
        value = dtensors.whole(tensor) if self.holds(tensor) else tensor.new_empty(tensor.shape)
        self.pipeline_group.copy_from_first(value, stages[0])
        return value

    def own_shard(self, tensor: Tensor) -> Shard:
        return dtensors.shard_of(tensor) if self.holds(tensor) else Shard(tensor.new_empty(0), tensor.shape)

    def weights_loaded(self) -> None:
        if self.has_dtensors:
            self.sharder.weights_changed()

    def state_like(self, weight: Tensor, value: Tensor) -> Tensor:
        return self.sharder.state_like(weight, value) if self.has_dtensors else super().state_like(weight, value)

    def _replicate(self, weights: list[Tensor]) -> None:
        self.manage(reversed(weights))
        self.replicas = Replicas(list(self.slots), self.weight_group, self.recipe.sharding)
        self.patches.callback(setattr, self, "replicas", None)
        self.finish_gradients()
        self._buckets = {weight: weight.grad for weight in weights if weight.grad is not None}
        self.clear_gradients()
        for weight, slot in self.slots.items():
            self.watch(weight, slot)

    def on_gradient(self, slot: int, gradient: Tensor) -> None:
        """Padding counts as use too, since a schedule runs its backward passes among those of real micro-batches."""
        self._used[slot] = 1

    def _holders_of(self, tensor: Tensor) -> tuple[int, ...]:
        if tensor in self.holders or self.plan is None:
            return self.holders.get(tensor, ())
        # A layer may replace its buffer, so those are known by their place.
        return next(((stage,) for slot, stage in self._buffer_slots.items() if getattr(*slot) is tensor), ())

    def _stages(self, held: Sequence[frozenset[str]], name: str) -> tuple[int, ...]:
        return tuple(sorted({chunk % self.pipeline_group.size for chunk, names in enumerate(held) if name in names}))

    def _trace(self, inputs: Any) -> LayerTrace:
        on_cpu = replace(self.dtypes, device=torch.device("cpu"))
        with self.sharing.tracing() if self.sharing else nullcontext():
            return self.target.skeleton.trace(self.layers, inputs, on_cpu.autocast())

    def _make_chunk(self, plan: Split, index: int, read_from_afar: set[str]) -> ModelChunk:
        """Places its weights, and under FSDP2 shards those that only one of its layers has."""
        named: dict[str, Tensor] = dict(self.model.named_parameters())
        layers = [self.model.get_submodule(name) for name in dict.fromkeys(plan.calls_of(index))]
        in_layers = {weight for layer in layers for weight in layer.parameters()}
        weights = [named[name] for name in named if name in plan.weights[index]]
        weights += self.placement.outside if index == self.settings.all_chunks - 1 else []
        loose = [weight for weight in weights if weight not in in_layers and isinstance(weight, nn.Parameter)]
        chunk = ModelChunk(index, self.router, layers, loose)
        if not self.has_dtensors:
            self.placement.place(weights)
            rebind(self.optimizer, {weight: weight for weight in weights})
            return chunk
        paths: Counter[Tensor] = Counter(weight for _, weight in self.model.named_parameters(remove_duplicate=False))
        shared = read_from_afar.union(*plan.weights[:index], *plan.weights[index + 1 :])
        own_alone = {w: name for name, w in named.items() if w in in_layers and name not in shared and paths[w] == 1}
        sharded = {weight: name for weight, name in own_alone.items() if dtensors.can_be_sharded(weight)}
        whole, sharding = {*weights, chunk.anchor} - set(sharded), self.recipe.sharding
        self.placement.place(weight for weight in weights if weight in whole)
        rebind(self.optimizer, {weight: weight for weight in whole})
        # zero_bubble comes back for the weights' gradients, which are lost if the weights were freed in between.
        frees = sharding.frees_after_forward and not self.settings.splits_backward
        for place, layer in enumerate(layers):
            is_unit = sharding.by_block and layer in self.target.blocks and not _reads_weights_in_hooks(layer)
            if is_unit and (own := {w: sharded.pop(w) for w in layer.parameters() if w in sharded}):
                chunk.layers[place] = self.router.gathered[layer] = Gathered(layer)
                self.sharder.shard(chunk.layers[place], own, whole, frees)
        self.sharder.shard(chunk, sharded, whole, False)
        return chunk


def _reads_weights_in_hooks(layer: nn.Module) -> bool:
    """They run before the layer is gathered. Those of shared samples read no weight."""
    return any(not isinstance(getattr(hook, "__self__", None), SequenceSplit) for hook in private.forward_hooks(layer))


def _read_from_afar(trace: LayerTrace) -> set[str]:
    """The weights that are read outside the layer that has them, where FSDP would not have gathered them."""

    def is_afar(source: Source, layer: str) -> bool:
        return source.kind == "weight" and not (layer and source.key.startswith(f"{layer}."))

    return {s.key for call in (*trace.calls, trace.result) for s in call.needs if is_afar(s, call.name)}
