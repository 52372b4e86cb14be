"""Which rank holds which weights under a pipeline, and how their gradients come together."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from optforge.backends import dtensors
from optforge.backends.base import Backend, Setup
from optforge.backends.gradients import norm_of
from optforge.backends.optimizers import check_survives_sharding, parameters_of, rebind
from optforge.backends.parallel import refuse_per_rank_changes, sparse_weights
from optforge.backends.pipeline.pieces import Gathered, ModelPiece, Route, Router
from optforge.backends.pipeline.plan import Plan, Planner, find_layers
from optforge.backends.pipeline.schedules import Runner
from optforge.backends.recurrent import flatten, keep_unflattened
from optforge.cost.layers import Skeleton, Source, Trace
from optforge.errors import RecipeError, first_line
from optforge.runtime import private
from optforge.runtime.quiet import no_logging
from optforge.runtime.trees import layout
from optforge.runtime.world import World
from optforge.storage.shards import Shard
from optforge.transforms.checkpointing import Checkpointed

_ROUTES_KEPT = 256


class PipelineBackend(Backend):
    """Until it has seen a batch, and so can be split, the model stays whole where the user built it."""

    name = "pipeline"

    def __init__(
        self, setup: Setup, along: World, skeleton: Skeleton, checkpointed: dict[nn.Module, Checkpointed]
    ) -> None:
        self.along, self.skeleton, self.settings = along, skeleton, setup.recipe.pipeline
        self.has_dtensors = setup.recipe.sharding.name in ("grad_op", "full")
        names = {module: name for name, module in setup.model.named_modules()}
        self._checkpointed = {names[module]: how.selective for module, how in checkpointed.items()}
        self.layers = find_layers(setup.model, [*setup.blocks, *checkpointed], self.settings.split_points)
        self.plan: Plan | None = None
        self.holders: dict[Tensor, tuple[int, ...]] = {}  # the stages that have each tensor, if not all do
        self._routes: dict[Any, Route] = {}
        super().__init__(setup)

    def distribute(self) -> None:
        names: dict[Tensor, str] = {weight: name for name, weight in self.model.named_parameters()}
        hooked = [weight for weight in names if private.has_post_accumulate_hooks(weight)]
        hooked += [weight for weight in names if self.has_dtensors and private.gradient_hooks(weight)]
        for weights, what in ((sparse_weights(self.model), "sparse gradients"), (hooked, "a gradient hook")):
            for weight in weights:
                raise RecipeError(f"{names[weight]} has {what}, which a pipeline cannot serve. Use pipeline=none.")
        if self.world.size > 1:
            refuse_per_rank_changes(self.model)
        if self.has_dtensors:
            keep_unflattened(self.model)
            self.mesh = DeviceMesh.from_group(self.world.group, self.world.device.type, mesh_dim_names=("shard",))
            check_survives_sharding(
                self.optimizer,
                {weight: name for weight, name in names.items() if dtensors.can_be_cut(weight)},
                self.setup.recipe.sharding.name,
                self.world.device,
                lambda tensor: [dtensors.cut(tensor, self.mesh)],
                lambda parts: dtensors.whole(parts[0]),
            )
        if self.settings.name == "zero_bubble":
            if self.setup.recipe.compile_mode.name != "none" and torch.__version__ < "2.13":
                raise RecipeError(
                    "pipeline=zero_bubble needs torch 2.13 or later to put off the backward pass of a compiled block. "
                    "Use compile_mode=none or pipeline=1f1b."
                )
            self.setup.patches.scopes.append(private.repeatable_compiled_backward)
        self.setup.weights.make_equal()
        shards = self.world.size if self.has_dtensors else 1
        self.details["mesh"] = {"stages": self.along.size, "replicate": self.world.size // shards, "shard": shards}

    def split(self, inputs: Any, micro_batches: int, holds_logits: bool) -> None:
        """`inputs` are those of one micro-batch. The first rank's decide."""

        def decide() -> tuple[Plan, set[str]]:
            trace, shards = self._trace(inputs), self.details["mesh"]["shard"]
            facts = (self.world.device, micro_batches, shards, self._checkpointed, holds_logits)
            return Planner(self.skeleton.model, trace, self.settings, *facts).plan(), _read_from_afar(trace)

        plan, read_from_afar = self.setup.everyone.on_first(decide)
        own = range(self.along.rank, self.settings.pieces, self.along.size)
        names = {name for piece in own for name in plan.calls_of(piece)}
        self.router = Router(self.model, plan, names, self.world.device, self.setup.patches)
        self.setup.weights.place([*self.model.buffers(), *self.setup.weights.outside])
        holders = {name: self._stages(plan.weights, name) for name, _ in self.model.named_parameters()}
        for name, weight in self.model.named_parameters():
            if self.along.rank not in holders[name]:
                self.setup.weights.leave_out(weight)
                self.optimizer.state.pop(weight, None)
        pieces = [self._make_piece(plan, index, read_from_afar) for index in own]
        for piece in pieces:
            flatten(piece)
        self.holders = {weight: holders[name] for name, weight in self.model.named_parameters()}
        self.holders |= dict.fromkeys(self.setup.weights.outside, (self.along.size - 1,))
        self._tied = {
            stages: self.setup.everyone.subset(
                [stage * self.world.size + replica for stage in stages] for replica in range(self.world.size)
            )
            for stages in sorted(set(holders.values()))
            if len(stages) > 1
        }
        self._buffer_slots = {
            slot: piece % self.along.size
            for piece in range(self.settings.pieces)
            for name in plan.calls_of(piece)
            for slot in private.stored_buffers(self.model.get_submodule(name))
        }
        self.plan, self.runner = plan, Runner(pieces, self.settings, self.along)
        self.details["pipeline"] = {
            "schedule": self.settings.name,
            "layers": [list(plan.calls_of(piece)) for piece in range(self.settings.pieces)],
            "predicted_cost_shares": list(plan.shares),
            "predicted_memory_bytes": list(plan.memory_bytes),
            "tied_across_stages": [name for name, stages in holders.items() if len(stages) > 1],
        }

    def route(self, inputs: Any) -> Route:
        assert self.plan is not None
        key = layout(inputs), bytes(module.training for module in self.model.modules())
        if key not in self._routes:
            if len(self._routes) == _ROUTES_KEPT:
                del self._routes[next(iter(self._routes))]
            self._routes[key] = Route(self._trace(inputs), self.plan)
        return self._routes[key]

    def foreign_weight_in(self, output: Tensor) -> str | None:
        """The name of a weight of another stage that went into `output`, as through a penalty in the loss."""
        used = {weight for _, weight in private.parameter_uses(output) if hasattr(weight, "on_another_stage")}
        return next((name for name, weight in self.model.named_parameters() if weight in used), None)

    def step(self, used: bytes, apply: Callable[[], None]) -> None:
        self.release()
        weights = [weight for weight in self.holders if not isinstance(weight, DTensor)]
        everyone = self.setup.everyone.gather(bytes(weight.grad is not None for weight in self.holders))
        was_used = dict(zip(self.holders, map(max, zip(*everyone, strict=True)), strict=True))
        weights = [weight for weight in weights if was_used[weight] and self.holds(weight)]
        gradients = {w: torch.zeros_like(w) if w.grad is None else w.grad for w in weights}
        if self.world.size > 1:
            for work in [dist.all_reduce(each, group=self.world.group, async_op=True) for each in gradients.values()]:
                work.wait()  # type: ignore[union-attr]
            for gradient in gradients.values():
                gradient /= self.world.size
        for weight, gradient in gradients.items():
            sharers = self._tied.get(self.holders[weight])
            weight.grad = sharers.sum(gradient) if sharers else gradient
        dtensors.unfuse_mixed_groups(self.optimizer)
        apply()

    def norm_and_totals(self, weights: list[Tensor], totals: Tensor) -> tuple[Tensor, Tensor]:
        """A tied weight counts on the first stage that has it."""
        gradients = [w.grad for w in weights if w.grad is not None and self.holders[w][0] == self.along.rank]
        shards, copies = (
            norm_of([g for g in gradients if isinstance(g, DTensor) is sharded], self.world.device)
            for sharded in (True, False)
        )
        norm = self.setup.everyone.sum(shards.square() + copies.square() / self.world.size).sqrt()
        return norm, self.world.sum(totals)

    def clear_gradients(self) -> None:
        super().clear_gradients()
        for piece in self.runner.pieces if self.plan else ():
            piece.anchor.grad = None

    def release(self) -> None:
        for piece in self.runner.pieces if self.plan else ():
            for module in (piece, *piece.layers):
                if isinstance(module, FSDPModule):
                    module.reshard()

    def holds(self, weight: Tensor) -> bool:
        return self.along.rank in self._holders_of(weight) or not self._holders_of(weight)

    def whole(self, tensor: Tensor) -> Tensor:
        if not (stages := self._holders_of(tensor)):
            return dtensors.whole(tensor)
        value = dtensors.whole(tensor) if self.holds(tensor) else tensor.new_empty(tensor.shape)
        self.along.copy_from_first(value, stages[0])
        return value

    def shard_of(self, tensor: Tensor) -> Shard:
        return dtensors.shard_of(tensor) if self.holds(tensor) else Shard(tensor.new_empty(0), 0, tensor.shape)

    def beside(self, weight: Tensor, value: Tensor) -> Tensor:
        if isinstance(weight, DTensor):
            return dtensors.cut_state(weight, value, self.mesh)
        return super().beside(weight, value)

    def _holders_of(self, tensor: Tensor) -> tuple[int, ...]:
        if tensor in self.holders or self.plan is None:
            return self.holders.get(tensor, ())
        # A layer may replace its buffer, so those are known by their place.
        return next(((stage,) for slot, stage in self._buffer_slots.items() if getattr(*slot) is tensor), ())

    def _stages(self, held: Sequence[frozenset[str]], name: str) -> tuple[int, ...]:
        return tuple(sorted({piece % self.along.size for piece, names in enumerate(held) if name in names}))

    def _trace(self, inputs: Any) -> Trace:
        try:
            with no_logging():
                return self.skeleton.trace(self.layers, inputs, self.setup.dtypes.autocast)
        except Exception as error:  # whatever the model's own code raises
            raise RecipeError(
                f"{type(self.model).__name__} cannot be split, since it does not run on weights that have no values "
                f"({type(error).__name__}: {first_line(error)[:160]}). If it branches on them, use pipeline=none."
            ) from error

    def _make_piece(self, plan: Plan, index: int, read_from_afar: set[str]) -> ModelPiece:
        """Places its weights, and under FSDP2 shards those that only one of its layers has."""
        named: dict[str, Tensor] = dict(self.model.named_parameters())
        layers = [self.model.get_submodule(name) for name in dict.fromkeys(plan.calls_of(index))]
        in_layers = {weight for layer in layers for weight in layer.parameters()}
        weights = [named[name] for name in named if name in plan.weights[index]]
        weights += self.setup.weights.outside if index == self.settings.pieces - 1 else []
        beside = [weight for weight in weights if weight not in in_layers and isinstance(weight, nn.Parameter)]
        piece = ModelPiece(index, self.router, layers, beside)
        if not self.has_dtensors:
            self.setup.weights.place(weights)
            rebind(self.optimizer, {weight: weight for weight in weights})
            return piece
        paths: Counter[Tensor] = Counter(weight for _, weight in self.model.named_parameters(remove_duplicate=False))
        shared = read_from_afar.union(*plan.weights[:index], *plan.weights[index + 1 :])
        sharded = {
            name: weight
            for name, weight in named.items()
            if weight in in_layers and name not in shared and paths[weight] == 1 and dtensors.can_be_cut(weight)
        }
        whole = {*weights, piece.anchor} - set(sharded.values())
        self.setup.weights.place(weight for weight in weights if weight in whole)
        rebind(self.optimizer, {weight: weight for weight in whole})
        by_block = self.setup.recipe.sharding.scope == "block"
        # zero_bubble comes back for the weights' gradients, which are lost if the weights were freed in between.
        frees = self.setup.recipe.sharding.name == "full" and self.settings.name != "zero_bubble"
        for place, layer in enumerate(layers):
            own = {name: weight for name, weight in sharded.items() if weight in set(layer.parameters())}
            if by_block and own and layer in self.setup.blocks and not private.has_forward_hooks(layer):
                piece.layers[place] = self.router.gathered[layer] = Gathered(layer)
                self._shard(piece.layers[place], own, whole, frees)
                sharded = {name: weight for name, weight in sharded.items() if name not in own}
        self._shard(piece, sharded, whole, False)
        return piece

    def _shard(self, module: nn.Module, weights: dict[str, Tensor], whole: set[Any], frees: bool) -> None:
        self.setup.weights.place(weights.values())
        for weight in weights.values():
            weight.data = weight.data.contiguous()
        policy = dtensors.dtype_policy(self.setup.dtypes, self.setup.recipe.sharding)
        fully_shard(module, mesh=self.mesh, reshard_after_forward=frees, mp_policy=policy, ignored_params=whole)
        trained = set(parameters_of(self.optimizer))
        for name, old in weights.items():
            if old in trained:
                new = self.model.get_parameter(name)
                rebind(self.optimizer, {old: new}, lambda weight, value: dtensors.cut_state(weight, value, self.mesh))
            old.data = old.new_empty(0)  # whoever still holds it would keep the whole weight alive


def _read_from_afar(trace: Trace) -> set[str]:
    """The weights that are read outside the layer that has them, where FSDP would not have gathered them."""

    def is_afar(source: Source, layer: str) -> bool:
        return source.kind == "weight" and not (layer and source.key.startswith(f"{layer}."))

    return {s.key for call in (*trace.calls, trace.result) for s in call.needs if is_afar(s, call.name)}
