"""The DeepSpeed engine: ZeRO stages 1 to 3.

The engine partitions, reduces, offloads and gathers. It does not see the user's model, only holders of its parameters,
and it does not see the user's optimizer: when it steps its flat partition, the user's optimizer steps a view of that
partition for each parameter. So groups, schedulers, clipping and loss scaling are those of every other back end.
"""

import functools
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError, first_line
from optforge.parallel.data.saved_weights import saving_weights_themselves
from optforge.parallel.data.units import Unit, UnitBackend
from optforge.parallel.data.zero import private as zero_private
from optforge.parallel.optimizers import check_survives_sharding, parameters_of, rebind
from optforge.parallel.shards import Shard
from optforge.parallel.sync.lockstep import Action
from optforge.recipe.options.sharding import LARGEST_ZERO_BUCKET, zero_bucket_elements
from optforge.runtime import private
from optforge.runtime.trees import tensors_in, with_tensors
from optforge.techniques.patches import forward_of

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")


class _Holder(nn.Module):
    """A unit as the engine sees it: its parameters, and a forward pass from tensors to tensors."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        for index, weight in enumerate(weights):
            private.set_parameter(self, f"weight{index}", weight)  # type: ignore[arg-type]

    def forward(self, function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return function(*tensors)


def _through(holder: Callable[..., Any], function: Callable[[Any], Any], inputs: Any) -> Any:
    """`function(inputs)` by way of a holder, whose hooks then see the tensors in containers of any type."""
    outputs = []

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        outputs.append(function(with_tensors(inputs, tensors)))
        return tuple(tensors_in(outputs[0]))

    tensors = holder(flat, *tensors_in(inputs))
    return with_tensors(outputs.pop(), tensors)


class _PartitionStep(torch.optim.Optimizer):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__(weights, {"lr": 0.0})
        self.on_step: Callable[[Tensor], None] | None = None

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (partition,) = self.param_groups[0]["params"]
        assert self.on_step is not None
        self.on_step(partition)


class ZeroBackend(UnitBackend):
    name = "deepspeed"
    hides_gradients = True
    shard_errors = re.compile(r"must be (\d-D|a matrix)|at least \w+[- ]?[dD]|[(\[x]0[)\],]|shape \[?0")  # it is empty

    def distribute(self) -> None:
        option, self.stage = self.recipe.sharding.name, self.recipe.sharding.zero_stage
        self.reduces_once = self.stage == 1
        self._compiles = self.gathers_weights and self.recipe.compile_mode.is_on
        self._by_address: dict[int, Tensor] = {}  # the weights that the running forward pass has gathered
        self.deepspeed = import_deepspeed(self.device, option)
        held = [w for w in self.names if w not in self.sparse and w.is_floating_point() and w.numel()]
        self.trainable = [weight for weight in held if weight.requires_grad]
        self._check_trainable(option)
        self.make_units(held if self.gathers_weights else self.trainable)
        self.manage(self.trainable)

        in_units = {weight for unit in self.units for weight in unit.weights}
        self.placement.place([*(w for w in self.names if w not in in_units), *self.model.buffers()])
        self.placement.place(self.placement.outside)
        # Stage 3 replaces F.linear for the whole process, and would leave it so for every later run.
        self.patches.callback(setattr, nn.functional, "linear", nn.functional.linear)
        with _as_local_rank(self.device):
            self._start_engine(self._config())

        self._marked = 0  # units whose end is marked in this forward pass
        self._make_views()
        rebind(self.optimizer, {w: w for w in parameters_of(self.optimizer) if w not in self.views})
        self._bind_views()
        for unit in self.units[1:]:
            self._route_block(unit)
        self.route_direct_calls()
        self._note_versions()
        self.details.update(zero_stage=self.stage, mesh={"replicate": 1, "shard": self.data_group.size})

    def _start_engine(self, config: dict[str, Any]) -> None:
        self.deepspeed.init_distributed(dist_init_required=False, verbose=False)
        self._partition: zero_private.FlatPartition | None = None
        if self.gathers_weights and not self._weights_home():
            layout = self.trainable, self.data_group.size, self.dtypes.storage, self.device
            self._partition = zero_private.FlatPartition(*layout)
        self._holders = [self._hold(unit, config) for unit in self.units]
        for unit in self.units:
            for weight in filter(self.slots.__contains__, unit.weights):
                self.watch_in_unit(weight, self.slots[weight], unit)
        self._holders[0].blocks = nn.ModuleList(self._holders[1:])
        self._partition_step = _PartitionStep(self.trainable)
        with self._partition.given_to_engine(self.deepspeed) if self._partition else nullcontext():
            root = self._holders[0]
            self.engine, *_ = self.deepspeed.initialize(model=root, optimizer=self._partition_step, config=config)
        self.patches.callback(self.engine.destroy)
        for unit in self.units:
            for weight in unit.weights if self.half else ():
                zero_private.gather_in(self.dtypes.compute, weight)

    def _check_trainable(self, option: str) -> None:
        for weight in self.trainable:
            if self.dtypes.casts.get(id(weight), weight.dtype) != self.dtypes.storage:
                raise RecipeError(
                    f"sharding={option} keeps one dtype for all trainable weights, and {self.names[weight]} is "
                    f"{weight.dtype}. Call model.float() first, or use sharding=ddp."
                )
        if not self.trainable:
            raise RecipeError(f"sharding={option} found no dense, trainable weight to shard. Use sharding=ddp.")
        self.refuse_gradient_hooks()
        names = {weight: self.names[weight] for weight in self.trainable}
        cpu, halves = torch.device("cpu"), lambda tensor: [part.clone() for part in tensor.flatten().chunk(2)]
        check_survives_sharding(self.optimizer, names, option, cpu, halves, torch.cat)

    def _config(self) -> dict[str, Any]:
        total = sum(weight.numel() for weight in self.trainable)
        largest_unit = max(sum(weight.numel() for weight in unit.weights) for unit in self.units)
        zero: dict[str, Any] = {"stage": self.stage, "reduce_bucket_size": zero_bucket_elements(total)}
        zero["overlap_comm"] = True  # by default only stage 3 reduces during the backward pass
        host = {"device": "cpu", "pin_memory": self.device.type == "cuda"}
        if self.recipe.sharding.offloads:
            zero["offload_optimizer"] = host
        if self.stage == 3:
            zero.update(sub_group_size=total + 1, stage3_param_persistence_threshold=0, stage3_max_reuse_distance=0)
            zero["memory_efficient_linear"] = not self._compiles  # torch 2.11 cannot trace its F.linear
            zero["stage3_prefetch_bucket_size"] = min(LARGEST_ZERO_BUCKET, largest_unit)
            zero["sub_group_size"] += len(self.trainable) * self.data_group.size  # one partition, padding included
            if self.recipe.sharding.offloads:
                zero["offload_param"] = host
        elif "offload_optimizer" not in zero:  # with offload it insists on a norm of its own
            zero["compute_grad_norm"] = False
        config = {
            "zero_optimization": zero,
            "train_micro_batch_size_per_gpu": 1,  # only its throughput log would read this
            "managed_gradient_accumulation": self.stage == 1,  # or it cannot overlap; we set each boundary
            "gradient_clipping": 0.0,  # it defaults to 1.0
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        if self.dtypes.storage == torch.bfloat16:
            switches = ("enabled", "bf16_master_weights_and_grads", "bf16_optimizer_states")
            config["bf16"] = {**dict.fromkeys(switches, True), "check_grad_overflow": False}
        return config

    def _hold(self, unit: Unit, config: dict[str, Any]) -> _Holder:
        self.placement.place(unit.weights)
        for weight in unit.weights:
            weight.data = weight.data.contiguous()
        holder = _Holder(unit.weights)
        if self.stage == 3 and unit.weights:  # partitioned now, so that the next unit finds room
            self.deepspeed.zero.Init(module=holder, config_dict_or_path=config, remote_device=self._weights_home())
            if self._partition:
                self._partition.take_shards(unit.weights)
        return holder

    def _weights_home(self) -> str | None:
        return "cpu" if self.recipe.sharding.offloads else None

    def _make_views(self) -> None:
        """For each parameter: its elements on this rank, as a slice of it and as a view of the partition."""
        self.views: dict[Tensor, Tensor] = {}
        self._elements: dict[Tensor, slice] = {}
        self._in_partition: dict[Tensor, slice] = {}
        zero, rank = self.engine.optimizer, self.data_group.rank
        partition, spans = zero_private.partition_layout(zero, self.stage, self.trainable, rank)
        for weight, (start, offset, count) in spans.items():
            self._elements[weight] = slice(start, start + count)
            self._in_partition[weight] = slice(offset, offset + count)
            self.views[weight] = nn.Parameter(partition.detach()[self._in_partition[weight]])
        self.sharded = set(self.views.values())
        self._viewed = {view: weight for weight, view in self.views.items()}

    def _bind_views(self) -> None:
        def cut(weight: Tensor, value: Tensor) -> Tensor:
            return value.flatten()[self._elements[weight]].to(self.views[weight].device, copy=True)

        rebind(self.optimizer, self.views, cut)

    def _route_block(self, unit: Unit) -> None:
        inner, holder = forward_of(unit.module), self._holders[unit.index]

        def gathered(module: nn.Module, inputs: Any) -> Any:
            self.mark_end(unit, unit.weights)
            addresses = self._note_addresses(unit)
            output = inner(module, *inputs[0], **inputs[1])
            self._forget_addresses(addresses)
            return output

        @torch.compiler.disable(recursive=False)
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not self.gathers_weights:
                self._mark_up_to(unit.index)
                return inner(module, *args, **kwargs)
            self.check_order(Action.FORWARD, unit)
            output = _through(holder, functools.partial(gathered, module), (args, kwargs))
            self.watch_backward(unit, tensors_in(output))
            return output

        self.patches.set_forward(unit.module, forward)

    def saving_for_backward(self) -> AbstractContextManager[Any]:
        """Stage 3 frees a weight by dropping it, so a view that a compiled block saves would keep it alive."""
        return saving_weights_themselves(self._by_address) if self._compiles else super().saving_for_backward()

    @torch.compiler.disable
    def _note_addresses(self, unit: Unit) -> list[int]:
        found = {weight.untyped_storage().data_ptr(): weight for weight in unit.weights} if self._compiles else {}
        self._by_address.update(found)
        return list(found)

    @torch.compiler.disable
    def _forget_addresses(self, addresses: list[int]) -> None:
        for address in addresses:
            self._by_address.pop(address, None)

    @torch.compiler.disable
    def _mark_up_to(self, index: int) -> None:
        """With whole weights, a block that this rank skips ends in its turn, so ranks may run different blocks."""
        for unit in self.units[self._marked : index + 1]:
            self.mark_end(unit, unit.weights)
        self._marked = max(self._marked, index + 1)

    def call_root(self, function: Callable[[], Any]) -> Any:
        def run(_: Any) -> Any:
            self._marked = 0
            self._mark_up_to(0)
            self._by_address.clear()
            self._note_addresses(self.units[0])
            output = function()
            if not self.gathers_weights:
                self._mark_up_to(len(self.units))
            return output

        if self.gathers_weights:
            self._refuse_changes_to_shards()
        # The engine switches off an autocast that is not its own; `function` enters ours again.
        with torch.autocast(self.device.type, enabled=False), _as_local_rank(self.device):
            return _through(self.engine, run, None)

    def on_gradient(self, slot: int, gradient: Tensor) -> None:
        if not gradient.numel():
            raise self.used_outside_block(self.names[self.trainable[slot]])
        super().on_gradient(slot, gradient)

    def expects_update(self) -> bool:
        """Stage 1 can reduce only once an update, so it cannot act on a guess."""
        return self.lockstep.update_follows

    def run_backward(self, loss: Tensor, reduces: bool) -> None:
        if self._partition:
            self._partition.allocate_gradients(self.engine.optimizer)
            self._partition = None
        if self.reduces_once:
            self.engine.set_gradient_accumulation_boundary(reduces)
        try:
            self.engine.backward(self.with_ends(loss))
        except RuntimeError as error:  # an operator that ran on a released weight saw it as empty
            for node, weight in private.parameter_uses(loss) if "invalid gradient" in str(error) else []:
                if f"Function {node} " in str(error) and str(list(getattr(weight, "ds_shape", ()))) in str(error):
                    raise self.used_outside_block(self.names[weight]) from error
            self.explain_mixed_dtypes(error)
            raise

    def discard_gradients(self) -> None:
        super().discard_gradients()
        zero_private.drop_gradients(self.engine.optimizer, self.stage)

    def release(self) -> None:
        if self.gathers_weights:
            self.engine.empty_partition_cache()

    def loose_parameters(self) -> list[Tensor]:
        return [weight for weight in super().loose_parameters() if weight not in self.sharded]

    def step(self, used: bytes, apply: Callable[[], None]) -> None:
        def on_step(partition: Tensor) -> None:
            assert partition.grad is not None
            for weight, view in self.views.items():
                if used[self.slots[weight]] and view.numel():
                    view.grad = partition.grad[self._in_partition[weight]]
                if not self.gathers_weights and self._may_have_changed(weight):
                    view.data.copy_(weight.detach().view(-1)[self._elements[weight]])
            self.settle_gradients(used)
            apply()

        self.finish_gradients()
        self._bind_views()  # for groups that were added since
        self._partition_step.on_step = on_step
        self.engine.step()
        self._note_versions()

    def _may_have_changed(self, weight: Tensor) -> bool:
        """The engine would overwrite a change that the user made to a weight between steps with its own copy."""
        return self.views[weight].device == weight.device or private.version(weight) != self._versions[weight]

    def _note_versions(self) -> None:
        self._versions = {weight: private.version(weight) for unit in self.units for weight in unit.weights}

    def _refuse_changes_to_shards(self) -> None:
        for weight, version in self._versions.items():
            unfrozen = weight.requires_grad and weight not in self.slots
            if unfrozen or private.version(weight) != version:
                raise RecipeError(
                    f"{self.names[weight]} was {'unfrozen' if unfrozen else 'changed in place'} after apply_recipe, "
                    "which ZeRO-3 cannot follow. Do that first, or use sharding=full or sharding=zero2."
                )

    def is_released(self, tensor: Tensor) -> bool:
        return hasattr(tensor, "ds_numel") and not tensor.numel()

    def unsharded(self, tensor: Tensor) -> Tensor:
        if not self.is_released(tensor):
            return tensor.detach()
        with self.deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()

    def own_shard(self, tensor: Tensor) -> Shard:
        if (weight := self._viewed.get(tensor)) is not None:
            return Shard.flat(tensor.detach(), getattr(weight, "ds_shape", weight.shape), self._elements[weight].start)
        is_sharded = hasattr(tensor, "ds_tensor")
        return zero_private.stage_3_shard(tensor, self.data_group.rank) if is_sharded else Shard.whole(tensor)

    def weights_behind_optimizer(self) -> dict[Tensor, Tensor]:
        self._bind_views()
        return {held: self._viewed.get(held, held) for held in parameters_of(self.optimizer)}

    def weights_loaded(self) -> None:
        for weight, view in self.views.items():
            values = self.shard_of(weight).values
            view.data.copy_(values if self.gathers_weights else values.view(-1)[self._elements[weight]])
        self._note_versions()


@contextmanager
def _as_local_rank(device: torch.device) -> Iterator[None]:
    """DeepSpeed takes its device from these variables, whichever device the run has."""
    before = {name: os.environ.pop(name) for name in _LOCAL_RANKS if name in os.environ}
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    try:
        yield
    finally:
        del os.environ["LOCAL_RANK"]
        os.environ.update(before)


def import_deepspeed(device: torch.device, option: str) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    try:
        import deepspeed
    except ImportError as error:
        raise RecipeError(
            f"sharding={option} needs DeepSpeed, which cannot be imported ({first_line(error)}). "
            "On Linux run pip install deepspeed; elsewhere use sharding=full."
        ) from None
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # DeepSpeed calls these by their old names, and torch would say so at every collective.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor`", FutureWarning)
    if (chosen := deepspeed.get_accelerator().device_name()) != device.type:
        raise RecipeError(f"DeepSpeed is set up for {chosen}, not {device.type}. Set DS_ACCELERATOR={device.type}.")
    zero_private.skip_shared_memory_operator(deepspeed)
    return deepspeed
