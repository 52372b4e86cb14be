"""The private torch APIs, apart from autograd's graph. Each has a test, most in tests/runtime/test_private_apis.py."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

READS_VERSION = Tensor._version.__get__  # type: ignore[attr-defined]  # as a tensor subclass sees `version`
CHOOSES_HUB_KERNELS = "_use_kernels"  # of a transformers model; its public setter would also swap the layers
_UNUSED_TAG = 2**20
SPARE_KEY = "AutocastPrivateUse1"  # comes before the CPU's autocast, and belongs to no device that optforge runs on


def norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The 2-norm of each tensor, summed in at least fp32."""
    wide = torch.float32 if all(tensor.dtype.itemsize < 4 for tensor in tensors) else None
    return list(torch._foreach_norm(list(tensors), 2, dtype=wide))


def scale_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(list(tensors), factor)


def copy_each_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def decay_and_add_(weights: Sequence[Tensor], factor: float, directions: Sequence[Tensor], rate: float) -> None:
    if factor != 1:
        torch._foreach_mul_(list(weights), factor)
    torch._foreach_add_(list(weights), list(directions), alpha=rate)


def version(tensor: Tensor) -> int:
    """Goes up when the tensor is changed in place."""
    return tensor._version


def gradient_hooks(parameter: Tensor) -> list[Callable[..., Any]]:
    return list((parameter._backward_hooks or {}).values())


def reattach_gradient_hooks(parameter: Tensor) -> None:
    """After swap_tensors the hooks are still listed, but no longer called."""
    if parameter._backward_hooks:
        parameter._backward_hooks = parameter._backward_hooks


def has_post_accumulate_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(forward_hooks(module))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def stored_buffers(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """Owner and name of each buffer that is in the state dict."""
    slots = ((owner, name) for owner in module.modules() for name, _ in owner.named_buffers(recurse=False))
    return [(owner, name) for owner, name in slots if name not in owner._non_persistent_buffers_set]


def cast_source(tensor: Tensor) -> Tensor | None:
    """The parameter that `tensor` is a cast of, or a view of a cast of."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    return getattr(node.next_functions[0][0], "variable", None)


def parameter_uses(tensor: Tensor, since: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each parameter that `tensor` was computed from, with the name of the autograd node that read it.

    The search stops at nodes with numbers below `since`.
    """
    pending, seen = [tensor.grad_fn] if tensor.grad_fn else [], set()
    while pending:
        node = pending.pop()
        if node._sequence_nr() < since:
            continue
        for child, _ in node.next_functions:
            if hasattr(child, "variable"):
                yield node.name(), child.variable  # type: ignore[union-attr]
            elif child is not None and child not in seen:
                seen.add(child)
                pending.append(child)


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(operator._schema.arguments, args, strict=False)} | kwargs


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    values = named_arguments(operator, args, kwargs)
    return [values.get(a.name) for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]


def plain_tensor_functions() -> AbstractContextManager[Any]:
    """Treats tensor subclasses as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def fake_tensor_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def cpu_allocations(profile: Any) -> list[tuple[int, int]]:
    """Address and bytes of what an autograd profile saw taken (positive) and given back (negative), in order."""
    found, pending = [], list(profile.kineto_results.experimental_event_tree())
    while pending:
        event = pending.pop()
        pending += event.children
        if event.tag == torch._C._profiler._EventType.Allocation and event.extra_fields.device.type == "cpu":
            found.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
    return [(address, size) for _, address, size in sorted(found)]


def cpu_has_native(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    mkldnn = torch.ops.mkldnn
    if not (mkldnn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else mkldnn._is_mkldnn_fp16_supported()):
        return False
    # oneDNN also accepts bf16 on plain AVX-512, where it emulates it.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return not emulated


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def onednn_pack(weight: Tensor, rows: int) -> Tensor:
    """The weight in the layout that oneDNN reads fastest when it multiplies `rows` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def onednn_extent(packed: Tensor) -> tuple[int, int]:
    """The address and the bytes of a packed weight."""
    return torch.ops.mkldnn.data_ptr(packed), torch.ops.mkldnn._nbytes(packed)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def inductor_backend(mode: str, on_graph: Callable[[], None]) -> Callable[..., Any]:
    """torch.compile's own back end for `mode`, which also reports each graph that it compiles."""

    class Reporting(torch._TorchCompileInductorWrapper):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            on_graph()
            return super().__call__(*args, **kwargs)

        def __eq__(self, other: object) -> bool:
            return self is other  # or Dynamo would reuse another run's graphs, unreported

        __hash__ = object.__hash__  # type: ignore[assignment]

    return Reporting(mode, None, None)


def untraceable_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo import exc

    return exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError


@contextmanager
def dynamo_settings(limit: int) -> Iterator[None]:
    """Allows `limit` recompiles, and Python side effects in a checkpointed block, which then happen once."""
    from torch._dynamo import config

    limit = max(limit, config.recompile_limit)
    with config.patch(recompile_limit=limit, skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        yield


def repeatable_compiled_backward() -> AbstractContextManager[Any]:
    """Lets a compiled block's backward pass run twice, by not reusing the memory of what it saved."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


def never_trace(tensor_class: type) -> None:
    from torch._dynamo import config

    config.nontraceable_tensor_subclasses.add(tensor_class)


def cpp_compiler_found() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except exc.InvalidCxxCompiler:
        return False


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values, coalesced or not, sharing the tensor's memory."""
    return tensor._values()


def set_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Registers a parameter without the hooks that loaders install."""
    module._parameters[name] = parameter


def copy_without_hooks(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """A shallow copy that neither the user's hooks nor a scheduler's wrapper of `step` can see."""
    clone = object.__new__(type(optimizer))
    vars(clone).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    vars(clone).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    return clone


def accumulates_gradients() -> bool:
    """In a backward pass: whether it fills every `.grad`, which torch.autograd.grad does not."""
    return torch.autograd._is_checkpoint_valid()


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def fix_ddp_buckets(ddp: Any) -> None:
    """Fills the buckets in the parameters' order, now.

    DDP would rearrange them after its first step. That changes the order of its sums, so the first step after a
    resume would round differently from the same step of an unbroken run.
    """
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()


def next_node_number() -> int:
    """The number that the next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """The number of the autograd node that is running, or None outside a backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def returns_its_arguments(operator: Any) -> bool:
    """Whether an operator works in place and makes no tensor of its own."""
    schema = operator._schema
    return schema.is_mutable and all(result.alias_info and result.alias_info.is_write for result in schema.returns)


def value_dependent_errors() -> tuple[type[Exception], ...]:
    """What fake tensors raise when a result's shape or value depends on the values that they lack."""
    from torch._subclasses import fake_tensor

    return fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException


def without_cpu_autocast() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU))


def spare_dispatch_key(on: bool) -> AbstractContextManager[Any]:
    """Sends this thread's operators through the kernels of SPARE_KEY, or past them."""
    key = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, SPARE_KEY))
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return torch._C._ForceDispatchKeyGuard(included | key, excluded - key if on else excluded | key)


def local_box(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offsets and sizes of this rank's part of a DTensor."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(chunk.sizes)


def returns_anything(operator: Any) -> bool:
    return bool(operator._schema.returns)


def returns_several(operator: Any) -> bool:
    return len(operator._schema.returns) > 1


def default_store() -> Any:
    """The key-value store through which the ranks met."""
    return dist.distributed_c10d._get_default_store()


def abort_process_groups() -> None:
    """Makes every collective of this rank fail, those that it waits for too. Safe from a second thread."""
    for group in list(dist.distributed_c10d._world.pg_map):
        if "nccl" in dist.get_backend(group):
            group.abort()
        if "gloo" in dist.get_backend(group):
            # gloo cannot abort, but it closes all connections of a group when a receive times out.
            for peer in set(range(group.size())) - {group.rank()}:
                with suppress(RuntimeError):
                    group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def drop_unreduced_gradients(module: Any) -> None:
    """What FSDP2 has summed for a module and not yet reduced."""
    if group := module._get_fsdp_state()._fsdp_param_group:
        group._partial_reduce_output = None
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None


def call_gradient_hooks_only_with_gradients(parameter: Tensor) -> None:
    """Autograd calls them with None if a node lists the parameter and gives it nothing."""
    hooks: Any = parameter._backward_hooks or {}
    for key, hook in hooks.items():
        hooks[key] = lambda gradient, hook=hook: None if gradient is None else hook(gradient)


def stop_allocating_from(pool: Any, device: torch.device) -> None:
    torch._C._cuda_endAllocateToPool(torch.cuda.current_device() if device.index is None else device.index, pool)


def abort_all_groups() -> None:
    """Unlike destroying them, this waits for no other rank."""
    dist.distributed_c10d._abort_process_group()


def timeout_of(group: Any, device: torch.device) -> timedelta:
    return group._get_backend(device).options._timeout


def set_timeout(group: Any, timeout: timedelta) -> None:
    public = getattr(dist.distributed_c10d, "set_timeout", None)  # from torch 2.14
    (public or dist.distributed_c10d._set_pg_timeout)(timeout, group)


def mark_static_address(tensor: Tensor) -> None:
    """Inductor makes no CUDA graph of code that changes an input in place, unless that input never moves."""
    from torch._dynamo import decorators

    decorators.mark_static_address(tensor, guard=False)


def cuda_graphs_skipped() -> int:
    """How often in this process Inductor was asked for a CUDA graph and went on without one."""
    from torch._dynamo.utils import counters

    return counters["inductor"]["cudagraph_skips"]


def add_function_mode(mode: Any) -> None:
    """For a mode that no `with` block can hold, since it ends in another call than it begins in."""
    torch._C._push_on_torch_function_stack(mode)


def remove_function_mode(mode: Any) -> None:
    """Wherever it is on the stack. The user's code may have entered modes of its own since."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(modes):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


def hooks_that_see_tensors(modules: Iterable[nn.Module]) -> Iterator[Callable[..., Any]]:
    """The forward and backward hooks of these modules, and those of all modules."""
    every = torch.nn.modules.module
    for table in (every._global_forward_hooks, every._global_forward_pre_hooks, every._global_backward_hooks):
        yield from table.values()
    for module in modules:
        for table in (
            module._forward_hooks,
            module._forward_pre_hooks,
            module._backward_hooks,
            module._backward_pre_hooks,
        ):
            if table:
                yield from table.values()


def drop_forward_hooks(module: nn.Module) -> None:
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """A compiled function then takes any size of `dim` with its first graph, if its code allows that."""
    from torch._dynamo import decorators

    decorators.maybe_mark_dynamic(tensor, dim)


def fully_shard_with_integers(module: Any, **options: Any) -> None:
    """In torch 2.11, FSDP2 asks every new shard for a gradient, and casts integers to the dtype of its gathers."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    usual, nn.Parameter.__new__.__defaults__ = nn.Parameter.__new__.__defaults__, (None, False)
    try:
        fully_shard(module, **options)
    finally:
        nn.Parameter.__new__.__defaults__ = usual
    for each in module._get_fsdp_state()._fsdp_param_group.fsdp_params:
        if not each.sharded_param.is_floating_point():
            each.init_dtype_attrs = lambda _, plain=each.init_dtype_attrs: plain(MixedPrecisionPolicy())


def collective(tensor: Tensor, kind: str, size: int, group: str) -> Tensor:
    """Over the first dimension, by the operators that DTensor uses, which the compiler can schedule."""
    operators = torch.ops._c10d_functional
    if kind == "all_gather":
        pending = operators.all_gather_into_tensor(tensor, size, group)
    elif kind == "reduce_scatter":
        pending = operators.reduce_scatter_tensor(tensor, "sum", size, group)
    elif kind == "all_to_all":
        pending = operators.all_to_all_single(tensor, [1] * size, [1] * size, group)
    else:
        pending = operators.all_reduce(tensor, "sum", group)
    return operators.wait_tensor(pending)


def shard_storage(parameter: Any) -> Tensor:
    """The tensor on which FSDP2 looks for the methods that change how a parameter is gathered."""
    return parameter._local_tensor


def largest_sizes(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors), float("inf")))


def syncs_batch_norm(strategy: Any) -> bool:
    """Whether a Lightning trainer was given sync_batchnorm."""
    return strategy._layer_sync is not None


def keep_samplers(trainer: Any) -> None:
    """Under a DDPStrategy, Lightning would shuffle a loader that it leaves as it is on one device."""
    trainer._accelerator_connector.use_distributed_sampler = False


@contextmanager
def without_last_children(holder: torch.nn.Module, count: int) -> Iterator[None]:
    whole = holder._modules
    holder._modules = dict(list(whole.items())[:-count])
    try:
        yield
    finally:
        holder._modules = whole
