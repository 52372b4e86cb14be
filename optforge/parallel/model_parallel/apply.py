"""Applies tensor_parallel and context_parallel to a model, around the techniques and before the back end."""

import functools
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.kernels.linear_cross_entropy import LossShards
from optforge.parallel.context.ulysses import UlyssesAttention
from optforge.parallel.mesh import Mesh
from optforge.parallel.model_parallel import dropout_seeds
from optforge.parallel.model_parallel.parity import ModelParallelParityCheck
from optforge.parallel.model_parallel.sequence_parallel import SequenceSplit
from optforge.parallel.optimizers import check_survives_tensor_sharding
from optforge.parallel.tensor.plan import TensorPlan, styles_by_name
from optforge.parallel.tensor.shard_spec import ShardSpec, shard_spec_of
from optforge.parallel.tensor.styles import TensorSharder
from optforge.runtime import private
from optforge.runtime.collectives import Ranks, shapes_only
from optforge.runtime.scattered import Scattered
from optforge.runtime.world import tracing_alone
from optforge.techniques.fusions.vocab_loss import find_vocabulary_head
from optforge.techniques.huggingface import drop_generation_cache
from optforge.techniques.patches import Patches, forward_of
from optforge.techniques.technique import Transformed
from optforge.techniques.unpad.parity import decoder_of
from optforge.tracing.operators import frozen
from optforge.tracing.weightless import weightless


class ModelParallel:
    """Owns the cuts, the split of the sequence, and the seeds of the ranks that share each sample."""

    def __init__(self, target: Transformed, mesh: Mesh, plan: TensorPlan | None) -> None:
        self.target, self.mesh, model = target, mesh, target.model
        self._groups = mesh.tensor_group, mesh.group("context")
        self._is_traced, sizes = tracing_alone.get(), (target.recipe.tensor_parallel, target.recipe.context_parallel)
        tensor, context = map(Ranks, sizes) if self._is_traced else map(Ranks.of, self._groups)
        _warn_across_machines(mesh)
        styles = styles_by_name(model, plan) if tensor.size > 1 else {}
        if styles and (sparse := [name for name, each in model.named_modules() if getattr(each, "sparse", 0) is True]):
            raise RecipeError(f"{sparse[0]} has sparse gradients, which tensor_parallel cannot sum. Use sparse=False.")
        on_host = (tensor, context) if self._is_traced else [Ranks.of(group, on_host=True) for group in self._groups]
        self._proof: ModelParallelParityCheck | None = ModelParallelParityCheck(model, target.blocks, styles, *on_host)
        head = find_vocabulary_head(model) or _last_linear(model, target.blocks)
        self.split, self._facts = SequenceSplit(target.blocks, tensor, context), dict[str, Any]()
        self._trade = UlyssesAttention(self.split) if context.size > 1 else None
        # Once weights are cut, the model cannot run without these, so they outlive the run.
        lasting, self._hooks = Patches(), target.patches.enter_context(Patches())
        target.patches.callback(lambda: None if any(map(shard_spec_of, model.parameters())) else lasting.close())
        sharder = TensorSharder(model, self.split, lasting)
        sharder.apply(styles, mesh.device_mesh["tensor"] if styles and not self._is_traced else None)
        self.cuts: dict[str, ShardSpec] = {
            name: sharder.cuts[w] for name, w in model.named_parameters() if w in sharder.cuts
        }
        target.cuts = self.cuts
        if target.optimizer and not self._is_traced:
            check_survives_tensor_sharding(
                target.optimizer, {model.get_parameter(name): name for name in self.cuts}, target.device
            )
        if styles:
            lasting.enter_context(model.register_state_dict_post_hook(functools.partial(_refuse_parts, self.cuts)))
        if decoder := decoder_of(model):
            target.patches.set_forward(decoder.module, self.split.around_decoder(forward_of(*decoder)), decoder.method)
            self.settle(None)
        drop_generation_cache(model, target.patches)
        self.split.attach(model, self._hooks)
        self._head_weights = {name for name, w in model.named_parameters() if head and w in set(head.parameters())}
        head_style = next((style for name, style in styles.items() if model.get_submodule(name) is head), None)
        if head is not None and head_style in (None, "colwise_gather_output"):
            start = sharder.cuts[head.weight].spans[0][0] if head_style else 0
            target.vocab_parallel_head = (
                head,
                LossShards(tensor if head_style else Ranks(), context, len(head.weight), start),
            )
        self.seed: int = mesh.all_ranks.broadcast(dropout_seeds.next_seed())
        self.steps: Callable[[], int] = lambda: 0
        self._is_rehearsal = False
        self._calls, self._end_of_model, self._checks_loss = (0, 0), 0, bool(styles)

    def after_techniques(self) -> None:
        target = self.target
        target.patches.scopes += [self.split.running, *([self._trade.in_place] if self._trade else [])]
        for block in target.blocks:
            target.patches.set_forward(block, self.split.around_block(forward_of(block)))
        if target.recipe.compile_mode.is_on:
            private.never_trace(Scattered)
        for name, cut in self.cuts.items() if target.recipe.pipeline.is_on else ():
            weight = target.skeleton.model.get_parameter(name)
            weight.data = weightless(frozen(weight.new_empty(cut.own_shape(weight.shape), device="meta")))

    def after_backend(self, steps: Callable[[], int]) -> None:
        """FSDP2's hooks on the blocks have to see this rank's positions, and not the stand-ins."""
        self.steps = steps
        self._hooks.close()
        self.split.attach(self.target.model, self._hooks)

    def settle(self, arguments: Any) -> None:
        """Runs the trial, if that has not happened yet."""
        if self._proof is None:
            return
        tensor, context = self._groups
        if self._is_traced:
            self.split.way, self._proof = self._proof.likely_way(arguments), None
            return
        way = self.split.way = self._proof.way(self.mesh.sample_group, arguments)
        if tensor.size > 1:
            why = {"sequence_whole_because": self._proof.whole_between_layers or "it has no blocks"}
            self._facts["tensor_parallel"] = {"weights_cut": len(self.cuts), "sequence_cut": way.over_tensor}
            self._facts["tensor_parallel"] |= {} if way.over_tensor else why
        if context.size > 1:
            self._facts["context_parallel"] = {"modules_on_whole_sequences": sorted(way.gathers_for_attention)}
        if way.gathers_for_attention:
            warnings.warn(
                f"{', '.join(sorted(way.gathers_for_attention))} in each block has to see every position, so "
                "context_parallel saves less memory. Compute the positions outside the blocks, and pass them in.",
                stacklevel=2,
            )
        self._proof = None

    def describe(self) -> dict[str, Any]:
        return dict(self._facts)

    @contextmanager
    def calling(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """Around one forward pass."""
        self.settle((args, kwargs))
        self.split.begin_pass()
        steps, mesh = self.steps(), self.mesh
        if torch.is_grad_enabled() or self._is_rehearsal:  # so that an evaluation changes no later dropout
            self._calls = steps, self._calls[1] + 1 if self._calls[0] == steps else 1
        facts = self.seed, self._calls, mesh.data_group.rank, mesh.pipeline_group.rank
        with dropout_seeds.seeded(zlib.crc32(repr(facts).encode()), self.target.device):
            yield
        self._end_of_model = private.next_node_number()

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """The passes in it get the dropout that the next ones will get again."""
        calls = self._calls
        self._is_rehearsal = True
        try:
            yield
        finally:
            self._is_rehearsal = False
            self._calls = calls

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with Patches() as scopes, shapes_only():
            scopes.enter_context(self.split.running())
            if self._trade:
                scopes.enter_context(self._trade.in_place())
            yield

    def check_loss(self, loss: Tensor) -> None:
        if not self._checks_loss or not loss.requires_grad:
            return
        used = {weight for _, weight in private.parameter_uses(loss, self._end_of_model)}
        for name in self.cuts.keys() - self._head_weights:
            if self.target.model.get_parameter(name) in used:
                raise RecipeError(
                    f"The loss reads {name}, of which each tensor rank holds a part. Use the optimizer's weight_decay "
                    "for a penalty, or tensor_parallel=1."
                )
        self._checks_loss = False


def _last_linear(model: nn.Module, blocks: list[nn.Module]) -> nn.Linear | None:
    """The head of a model that does not name it."""
    last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]
    in_blocks = {module for block in blocks for module in block.modules()}
    return next((m for m in last if forward_of(m) is nn.Linear.forward and m not in in_blocks), None)


def _refuse_parts(cuts: dict[str, ShardSpec], model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in cuts:
        if not isinstance(state.get(prefix + name), nn.Parameter) and shard_spec_of(model.get_parameter(name)):
            raise RecipeError(f"Under tensor_parallel this rank holds a part of {name}. Use run.state_dict().")


def _warn_across_machines(mesh: Mesh) -> None:
    world, size = mesh.all_ranks, mesh.layout.tensor
    if world.rank == 0 and world.local_size < world.size and world.local_size % size:
        warnings.warn(
            f"tensor_parallel={size} spans machines of {world.local_size} rank(s), and its ranks talk in every layer. "
            f"Use a tensor_parallel that divides {world.local_size}, and sharding or pipeline across machines.",
            stacklevel=2,
        )
