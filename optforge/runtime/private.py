"""The private APIs of torch's core that optforge calls, each in this one place.

A new torch may rename any of them. Each function says which API it wraps and why no public one does the job, so that
whoever upgrades torch knows what to look for, and when a wrapper can go. Most have a test of their own in
tests/runtime/test_private_apis.py.

A few other files named `private*.py` hold the private APIs of one subject, such as the compiler, process groups,
attention kernels or DeepSpeed.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# torch documents dispatch modes, but exports their base class only from this private module.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# The function that a tensor subclass's `__torch_function__` is given when `version` reads the tensor.
READS_VERSION = Tensor._version.__get__  # type: ignore[attr-defined]
# The attribute that makes a `transformers` model choose kernels from the hub. Its public setter also swaps the layers.
CHOOSES_HUB_KERNELS = "_use_kernels"
# A dispatch key that comes before the CPU's autocast, and belongs to no device that optforge runs on.
SPARE_KEY = "AutocastPrivateUse1"

Hook = Callable[..., Any]


# Lists of tensors. The `torch._foreach_*` operators handle a list in a few kernels, and have no public names. The
# public way is a Python loop, with a kernel launch for each tensor.


def norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the 2-norm of each tensor, summed in at least fp32.

    It wraps `torch._foreach_norm`. The public `get_total_norm` returns only the total, in the tensors' own dtype.
    """
    all_are_half = all(tensor.dtype.itemsize < 4 for tensor in tensors)
    return list(torch._foreach_norm(list(tensors), 2, dtype=torch.float32 if all_are_half else None))


def amax_of_each(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the largest absolute value (amax) of each tensor, by `torch._foreach_norm` in place of a loop."""
    return torch.stack(torch._foreach_norm(list(tensors), float("inf")))


def scale_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiplies each tensor by `factor` in place, by `torch._foreach_mul_` in place of a loop."""
    torch._foreach_mul_(list(tensors), factor)


def copy_each_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each source into its target, by `torch._foreach_copy_` in place of a loop."""
    torch._foreach_copy_(list(targets), list(sources))


def decay_and_add_(weights: Sequence[Tensor], factor: float, directions: Sequence[Tensor], rate: float) -> None:
    """Sets each weight to `factor * weight + rate * direction`, by `torch._foreach_mul_` and `_foreach_add_`."""
    if factor != 1:
        torch._foreach_mul_(list(weights), factor)
    torch._foreach_add_(list(weights), list(directions), alpha=rate)


# Single tensors.


def version(tensor: Tensor) -> int:
    """Returns `Tensor._version`, which goes up with each change in place. Nothing public shows such a change."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    """Returns whether autograd treats `tensor` as a view. Only `Tensor._base` says so."""
    return tensor._base is not None


def sparse_values(tensor: Tensor) -> Tensor:
    """Returns the stored values of a sparse tensor, sharing its memory.

    It wraps `Tensor._values`. The public `values` refuses a tensor that is not coalesced, and coalescing makes a copy.
    """
    return tensor._values()


# Hooks. torch has public functions to register a hook, and none to list the hooks or to remove one without its handle.


def gradient_hooks(parameter: Tensor) -> list[Hook]:
    """Returns the hooks from `register_hook`, which only `Tensor._backward_hooks` lists."""
    return list((parameter._backward_hooks or {}).values())


def reattach_gradient_hooks(parameter: Tensor) -> None:
    """Makes autograd call a parameter's hooks again after `torch.utils.swap_tensors`.

    The swap leaves them listed in `Tensor._backward_hooks`, but no longer called. That attribute's setter registers
    them anew and keeps the user's handles valid, which `register_hook` would not.
    """
    if parameter._backward_hooks:
        parameter._backward_hooks = parameter._backward_hooks


def call_gradient_hooks_only_with_gradients(parameter: Tensor) -> None:
    """Wraps each hook in `Tensor._backward_hooks`, so that it is skipped if the gradient is None.

    Autograd calls the hooks with None if a node lists the parameter as an input and gives it no gradient. No public API
    replaces a hook that the user has registered.
    """
    hooks: Any = parameter._backward_hooks or {}
    for key, hook in hooks.items():
        hooks[key] = _skipping_none(hook)


def _skipping_none(hook: Hook) -> Hook:
    def guarded(gradient: Tensor | None) -> Any:
        return None if gradient is None else hook(gradient)

    return guarded


def has_post_accumulate_hooks(parameter: Tensor) -> bool:
    """Returns whether a parameter has such hooks, which only `Tensor._post_accumulate_grad_hooks` lists."""
    return bool(parameter._post_accumulate_grad_hooks)


def forward_hooks(module: nn.Module) -> list[Hook]:
    """Returns a module's own forward hooks and pre-hooks, which only `_forward_hooks` and `_forward_pre_hooks` list."""
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def has_forward_hooks(module: nn.Module) -> bool:
    """Returns whether `forward_hooks` finds any."""
    return bool(forward_hooks(module))


def drop_forward_hooks(module: nn.Module) -> None:
    """Empties `_forward_hooks` and `_forward_pre_hooks`. The public way needs the handles, which a copy lacks."""
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()


def hooks_that_see_tensors(modules: Iterable[nn.Module]) -> Iterator[Hook]:
    """Yields the global forward and backward hooks, and those of `modules`, from the private tables that list them."""
    registry = torch.nn.modules.module
    yield from registry._global_forward_hooks.values()
    yield from registry._global_forward_pre_hooks.values()
    yield from registry._global_backward_hooks.values()
    for module in modules:
        tables = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
        for table in tables:
            if table:
                yield from table.values()


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Returns whether an optimizer has hooks around `step`, which only its `_optimizer_step_*_hooks` list."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def copy_without_hooks(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Returns a shallow copy whose `step` neither the user's hooks nor a scheduler's wrapper of `step` can see.

    It replaces the `_optimizer_step_*_hooks` tables. `copy.copy` will not do: it keeps only the defaults, the state and
    the groups, and so loses any other attribute of a subclass.
    """
    clone = object.__new__(type(optimizer))
    vars(clone).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    vars(clone).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    return clone


# Modules.


def stored_buffers(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns the owner and the name of each persistent buffer, which is one that the state dict has.

    It reads `Module._non_persistent_buffers_set`. The public way is to build a state dict, which runs hooks.
    """
    found = []
    for owner in module.modules():
        for name, _ in owner.named_buffers(recurse=False):
            if name not in owner._non_persistent_buffers_set:
                found.append((owner, name))
    return found


def set_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Writes to `Module._parameters`. The public `register_parameter` runs the hooks that model loaders install."""
    module._parameters[name] = parameter


@contextmanager
def without_last_children(holder: nn.Module, count: int) -> Iterator[None]:
    """Hides the last `count` children of a module within the block.

    It swaps `Module._modules`. Lists, dicts and plain modules have no common public way to take children out and put
    them back in order.
    """
    children = holder._modules
    holder._modules = dict(list(children.items())[:-count])
    try:
        yield
    finally:
        holder._modules = children


def allow_swapping_weights(recurrent: nn.RNNBase) -> None:
    """Makes a recurrent layer's weak references to its weights strong, since `torch.utils.swap_tensors` refuses those.

    The layer calls them only to notice that a weight has been replaced.
    """
    references: list[Any] = [lambda weight=weight: weight for weight in recurrent._flat_weights]
    recurrent._flat_weight_refs = references


# Autograd.


def cast_source(tensor: Tensor) -> Tensor | None:
    """Returns the parameter that `tensor` is a cast of, or a view of a cast of, and None for any other tensor.

    It reads `Tensor._base`, the name of the cast's node, and the undocumented `variable` of the node that accumulates a
    leaf's gradient. Autocast has no public way to ask where a copy came from.
    """
    base = tensor if tensor._base is None else tensor._base
    node = base.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    input_node, _ = node.next_functions[0]
    return getattr(input_node, "variable", None)


def parameter_uses(tensor: Tensor, since: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Yields the name of an autograd node and a parameter that it read, for each such pair that `tensor` came from.

    The search stops at nodes that were made before `next_node_number` returned `since`. It reads `Node._sequence_nr`
    and the undocumented `variable` of a leaf's node. The public way to find a tensor's leaves is to run a backward
    pass.
    """
    pending = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set()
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


def next_node_number() -> int:
    """Returns the number that this thread's next autograd node will get.

    It wraps `torch.autograd._get_sequence_nr`. Nothing public tells in which order the nodes were made.
    """
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """Returns the number of the autograd node that is running, or None outside a backward pass.

    It wraps `torch._C._current_autograd_node`. The public way would be a hook on every node of the graph.
    """
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_in_backward_pass() -> bool:
    """Returns whether this thread is working on a backward pass, in a node, a hook or a callback at its end.

    It wraps `torch._C._current_graph_task_id`. Nothing public tells autograd's threads from any others.
    """
    return torch._C._current_graph_task_id() != -1


def accumulates_gradients() -> bool:
    """Returns whether the running backward pass fills every `.grad`, as `backward()` does and `autograd.grad` does not.

    It wraps `torch.autograd._is_checkpoint_valid`. A hook is told nothing public about the call that runs it.
    """
    return torch.autograd._is_checkpoint_valid()


# Operators, as a dispatch mode is given them. `OpOverload._schema` is the only description of their arguments and
# results.


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a call by their names in the operator's `_schema`."""
    positional = {argument.name: value for argument, value in zip(operator._schema.arguments, args, strict=False)}
    return positional | kwargs


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments of a call that the operator changes in place, according to its `_schema`."""
    if not operator._schema.is_mutable:
        return []
    values = named_arguments(operator, args, kwargs)
    return [values.get(argument.name) for argument in operator._schema.arguments if _is_written(argument)]


def returns_its_arguments(operator: Any) -> bool:
    """Returns whether the operator's `_schema` says that it works in place and makes no tensor of its own."""
    schema = operator._schema
    return schema.is_mutable and all(_is_written(result) for result in schema.returns)


def returns_anything(operator: Any) -> bool:
    """Returns whether the operator's `_schema` has a result. That of `_foreach_add_` has none."""
    return bool(operator._schema.returns)


def returns_several(operator: Any) -> bool:
    """Returns whether the operator's `_schema` has a tuple of results."""
    return len(operator._schema.returns) > 1


def _is_written(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write)


# The dispatcher, modes and fake tensors.


def plain_tensor_functions() -> AbstractContextManager[Any]:
    """Returns a context in which torch's functions treat tensor subclasses as plain tensors.

    It wraps `torch._C.DisableTorchFunctionSubclass`, which `Tensor.__torch_function__` itself uses. That public method
    would also turn each result into the subclass.
    """
    return torch._C.DisableTorchFunctionSubclass()


def add_function_mode(mode: TorchFunctionMode) -> None:
    """Enters a mode by `torch._C._push_on_torch_function_stack`.

    It is for a mode that ends in another call than the one in which it begins, so that no `with` block can hold it.
    """
    torch._C._push_on_torch_function_stack(mode)


def remove_function_mode(mode: TorchFunctionMode) -> None:
    """Takes a mode off the stack of function modes, wherever it is, by `torch._C._pop_torch_function_stack`.

    The public `__exit__` pops the top of the stack, and the user's code may have entered modes of its own since.
    """
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(modes):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


def without_cpu_autocast() -> AbstractContextManager[Any]:
    """Returns a context in which operators skip the CPU's autocast, by `torch._C._ExcludeDispatchKeyGuard`.

    It runs around each traced operator. The public `autocast(enabled=False)` would also save and restore autocast's
    dtype, cache setting and nesting count each time.
    """
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU))


def spare_dispatch_key(on: bool) -> AbstractContextManager[Any]:
    """Returns a context that sends this thread's operators through the kernels of `SPARE_KEY`, or past them.

    It wraps `torch._C._ForceDispatchKeyGuard`. `torch.library` can register a kernel for any key, but nothing public
    turns a key on for one thread.
    """
    key = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, SPARE_KEY))
    included = torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set()
    excluded = excluded - key if on else excluded | key
    return torch._C._ForceDispatchKeyGuard(included | key, excluded)


def unregister(library: torch.library.Library) -> None:
    """Removes a library's kernels now, by `Library._destroy`. The public way is to wait until it is collected."""
    library._destroy()


_of_this_thread = threading.local()


@contextmanager
def fake_tensor_mode() -> Iterator[None]:
    """Gives the block tensors that have shapes and dtypes but no memory. It accepts real tensors as inputs too.

    `FakeTensorMode` is exported only from `torch._subclasses`. The public meta device would not choose the CPU's
    kernels. The mode logs each error that it raises, which is left to the caller here.
    """
    from torch._subclasses import fake_tensor

    was_disabled = fake_tensor.log.disabled
    fake_tensor.log.disabled = True
    try:
        with _fake_mode():
            yield
    finally:
        fake_tensor.log.disabled = was_disabled


def fake_on_cpu(on_meta: Tensor) -> Tensor:
    """Returns a CPU tensor for `fake_tensor_mode` with the layout of a meta tensor. Call it outside that mode.

    `FakeTensor` is exported only from `torch._subclasses`. `torch.empty` in the mode takes much longer.
    """
    from torch._subclasses import fake_tensor

    return fake_tensor.FakeTensor(_fake_mode(), on_meta, torch.device("cpu"))


def _fake_mode() -> Any:
    """Making a mode takes longer than most calls in it, so each thread keeps one. Its callers cache their results."""
    from torch._subclasses import fake_tensor

    if not hasattr(_of_this_thread, "fake_mode"):
        _of_this_thread.fake_mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
        _of_this_thread.fake_mode.cache_enabled = False
    return _of_this_thread.fake_mode


def value_dependent_errors() -> tuple[type[Exception], ...]:
    """Returns what fake tensors raise when a result's shape or value depends on the values that they lack.

    These classes are exported only from `torch._subclasses`.
    """
    from torch._subclasses import fake_tensor

    return fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException


# Memory.


def cpu_allocations(profile: Any) -> list[tuple[int, int]]:
    """Returns the address and the bytes of each CPU allocation (positive) and free (negative) in a profile, in order.

    `profile` is a finished `torch.autograd.profiler.profile`. This reads Kineto's `experimental_event_tree` and
    `torch._C._profiler._EventType`, because the profiler's public events have no addresses.
    """
    found = []
    pending = list(profile.kineto_results.experimental_event_tree())
    while pending:
        event = pending.pop()
        pending += event.children
        if event.tag == torch._C._profiler._EventType.Allocation and event.extra_fields.device.type == "cpu":
            found.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
    return [(address, size) for _time, address, size in sorted(found)]


def cpu_operator_times_ms(profile: Any) -> list[float]:
    """Returns the time of each operator or compiled graph in a profile that no other operator has called.

    Collectives are left out, and so is what a DataLoader runs. It reads Kineto's `experimental_event_tree`, because the
    profiler's public events take seconds to build for one step of a real model.
    """
    times_ms = []
    pending = list(profile.kineto_results.experimental_event_tree())
    while pending:
        event = pending.pop()
        name = event.name
        if name.startswith(("c10d::", "_c10d_functional::", "gloo:", "enumerate(DataLoader)")):
            continue
        namespace, is_qualified, _ = name.partition("::")
        # The profiler's names for the nodes of autograd, and for the hooks of DDP and FSDP2, are qualified too.
        is_operator = is_qualified and namespace not in ("autograd", "torch", "FSDP") and "." not in namespace
        if is_operator or "CompiledFxGraph" in name:
            times_ms.append(event.duration_time_ns / 1e6)
        else:
            pending += event.children
    return times_ms


def stop_allocating_from(pool: Any, device: torch.device) -> None:
    """Ends the allocator's use of a CUDA graph's memory pool, by `torch._C._cuda_endAllocateToPool`.

    The public `capture_end` does this too, but raises before it gets there if the capture has failed.
    """
    index = torch.cuda.current_device() if device.index is None else device.index
    torch._C._cuda_endAllocateToPool(index, pool)


# oneDNN, which torch calls mkldnn. The operators in `torch.ops.mkldnn` are the ones that Inductor generates calls to.


def cpu_has_native(dtype: torch.dtype) -> bool:
    """Returns whether this CPU has instructions for matmuls in `dtype`, which is bf16 or fp16.

    It wraps `mkldnn._is_mkldnn_*_supported` and `torch.cpu._is_avx512_*supported`. The public `get_cpu_capability`
    names only the width of the vectors.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        is_accepted = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    else:
        is_accepted = torch.ops.mkldnn._is_mkldnn_fp16_supported()
    if not is_accepted:
        return False
    # oneDNN also accepts bf16 on plain AVX-512, where it emulates it.
    is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return not is_emulated


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear` with oneDNN, by `mkldnn._linear_pointwise`. In fp32 the public function uses MKL."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def onednn_prepack(weight: Tensor, rows: int) -> Tensor:
    """Returns a copy of `weight` in the layout that oneDNN reads fastest when it multiplies `rows` rows.

    It wraps `mkldnn._reorder_linear_weight`. The public `to_mkldnn` does not choose a layout for the product.
    """
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def onednn_extent(packed: Tensor) -> tuple[int, int]:
    """Returns the address and the bytes of a result of `onednn_prepack`.

    It wraps `mkldnn.data_ptr` and `mkldnn._nbytes`, because such a tensor has no storage that `Tensor.data_ptr` could
    read.
    """
    return torch.ops.mkldnn.data_ptr(packed), torch.ops.mkldnn._nbytes(packed)


# Lightning.


def syncs_batch_norm(strategy: Any) -> bool:
    """Returns whether a Lightning trainer was given `sync_batchnorm`. A strategy has that only as `_layer_sync`."""
    return strategy._layer_sync is not None


def keep_samplers(trainer: Any) -> None:
    """Stops a Lightning trainer from replacing the loaders' samplers.

    Under a `DDPStrategy` it would shuffle a loader that it leaves as it is on one device. The public switch is an
    argument of `Trainer`, which a strategy can reach only through `_accelerator_connector`.
    """
    trainer._accelerator_connector.use_distributed_sampler = False
