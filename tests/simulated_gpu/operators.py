"""Gives torch's CUDA operators their values.

Every operator that has a CUDA kernel gets a new one, in Python, which does two things:

1. It calls the original. That checks the arguments, allocates the results and "launches" into the stub's log.
2. It computes the same operator on the CPU, over the same memory, and writes into those results.

An original often calls other operators. These inner calls take only the first step, since the outermost call computes
the final values anyway.
"""

import ctypes
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from tests.simulated_gpu import cudnn, graphs, log, stub, values
from tests.simulated_gpu.host import hide_from_dynamo, on_host, unseen
from tests.simulated_gpu.references import REFERENCES

aten = torch.ops.aten

# These launch nothing, or only call other operators.
_LEFT_AS_THEY_ARE = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_cudnn_attention_backward",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_backward",
    "empty",
    "empty_strided",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}
# Their CUDA code reads back what its own kernels wrote, such as the size of the result, and so it cannot run here.
_READING_BACK = {
    "_unique",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "repeat_interleave",
    "unique_consecutive",
    "unique_dim",
    "unique_dim_consecutive",
}
# What messages between ranks are made with. These are safe whatever their inputs hold, unlike a look-up or a division.
_MAKING_MESSAGES = {"cat", "copy_", "fill_", "mul", "zero_"}
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# With this key, which Inductor turns on, a call of the original would be dispatched to our kernel once more.
_PYTHON_DISPATCHER = torch._C.DispatchKeySet(torch._C.DispatchKey.PythonDispatcher)

# The 2 of `x * 2` reaches a Python kernel as a number, and torch refuses to pass a number on where a tensor is due.
# This constructor of a C++ guard lifts that rule for the thread. It is the one private C++ symbol in use.
_allow_numbers_as_tensors = ctypes.PyDLL("libtorch_python.so")._ZN5torch3jit29ToIValueAllowNumbersAsTensorsC1Eb
_GUARD_MEMORY = ctypes.create_string_buffer(8)

_library = torch.library.Library("aten", "IMPL")  # the kernels stay registered for as long as this lives


class _Running(threading.local):
    def __init__(self) -> None:
        self.events: list[list[str]] = []  # of each operator that this thread is inside, the outermost first


_running = _Running()


def is_inside_operator() -> bool:
    return bool(_running.events)


def hand_over_log() -> None:
    """Before a new call begins, what the stub has logged is given to the operator that it belongs to."""
    if not log.observers:
        return
    if _running.events:
        _running.events[-1] += stub.take_log()
    else:
        log.report()


def install() -> None:
    names = [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"]
    with warnings.catch_warnings(action="ignore"):  # torch warns that kernels are overridden
        for qualified_name in names:
            namespace, _, full_name = qualified_name.partition("::")
            name, _, overload = full_name.partition(".")
            if namespace != "aten" or name in _LEFT_AS_THEY_ARE:
                continue
            op = getattr(getattr(aten, name), overload or "default")
            if op is aten.pow.Scalar:
                _library.impl(op, _power_of_number, "CUDA", allow_override=True)
            elif not op.is_view:
                _library.impl(op, _Kernel(op).run, "CUDA", with_keyset=True, allow_override=True)
    hide_from_dynamo(_Kernel.run)
    hide_from_dynamo(_power_of_number)


class _Kernel:
    def __init__(self, op: Any) -> None:
        self.op = op
        self.original = torch.library.get_kernel(op, "CUDA")
        self.stand_in = cudnn.STAND_INS.get(op)
        self.makes_messages = op._opname in _MAKING_MESSAGES
        self.reads_back = op._opname in _READING_BACK
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.compute = REFERENCES.get(op) or _cpu_kernel(op)

    def run(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if self.reads_back and kwargs.get("output_size") is None:
                return self._read_back(args, kwargs)
            # An original that copies to the host goes on to read that copy, so this inner call needs its values too.
            gives_values = not _running.events or (self.op is aten.copy_.default and args[0].is_cpu)
            random_state = None
            if gives_values and values.are_computed and self._draws(args):
                random_state = graphs.next_random_state(kwargs.get("generator"))

            if self.stand_in:
                launch = functools.partial(self.stand_in, *args, **kwargs)
            else:
                launch = functools.partial(_call, self.original, keys - _PYTHON_DISPATCHER, *args, **kwargs)
            result = self._logged(launch, args, kwargs)

            if self.op is aten._local_scalar_dense.default:
                return on_host(args[0]).item()
            if gives_values and (values.are_computed or (self.makes_messages and values.is_message(result))):
                with unseen():
                    operands = on_host(args), on_host(kwargs), on_host(result)
                    graphs.run_or_record(functools.partial(self._write_values, *operands, random_state))
            return result

    def _logged(self, launch: Callable[[], Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        hand_over_log()
        _running.events.append([])
        try:
            result = launch()
        finally:
            own_events = _running.events.pop()
        log.report(self.op, args, kwargs, result, own_events)
        return result

    def _read_back(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        def wait_and_compute() -> Any:
            torch.empty((), device="cuda").item()
            return _on_gpu(self.compute(*on_host(args), **on_host(kwargs)))

        return self._logged(wait_and_compute, args, kwargs)

    def _draws(self, args: tuple) -> bool:
        """Attention counts as random in torch, but it draws only in its forward pass, and only with dropout."""
        if not self.is_random:
            return False
        if "attention" not in self.op._opname:
            return True
        given = dict(zip((argument.name for argument in self.op._schema.arguments), args, strict=False))
        return given.get("dropout_p", 0) > 0 and "backward" not in self.op._opname

    def _write_values(self, args: list, kwargs: dict[str, Any], results: Any, random_state: Any) -> None:
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            if random_state is None:
                computed = self.compute(*args, **kwargs)
            else:
                # The draws depend on CUDA's random state alone, so restoring that state repeats them.
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(hash(random_state()))
                    computed = self.compute(*args, **kwargs)
            _store(results, computed)


def _call(kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    _allow_numbers_as_tensors(_GUARD_MEMORY, True)
    return kernel.call_boxed(keys, *args, **kwargs)


def _cpu_kernel(op: Any) -> Callable[..., Any]:
    """torch's own CPU kernel. It is looked up now, before optforge can put a faster one in its place."""
    if torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        return functools.partial(_call, torch.library.get_kernel(op, "CPU"), _CPU_KEYS)

    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError(f"The simulated GPU has no values for {op}. Add it to simulated_gpu/references.py.")

    return refuse


def _store(target: Any, computed: Any) -> None:
    if computed is None:
        return
    if isinstance(target, list):
        for one_target, one_computed in zip(target, computed, strict=False):
            _store(one_target, one_computed)
    elif isinstance(target, torch.Tensor):
        was_in_place = target.data_ptr() == computed.data_ptr()
        if not was_in_place and target.numel() and computed.numel():
            target.copy_(computed.reshape(target.shape))


def _on_gpu(value: Any) -> Any:
    """A CUDA tensor with the values of a CPU tensor. No copy is logged."""
    if isinstance(value, tuple):
        return tuple(_on_gpu(item) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    placed = torch.empty_like(value, device="cuda")
    on_host(placed).copy_(value)
    return placed


def _power_of_number(base: Any, exponent: torch.Tensor) -> torch.Tensor:
    """torch's own code wraps `base` in a kind of CUDA tensor that cannot be passed to Python."""
    return exponent.new_full((), base, dtype=torch.result_type(base, exponent)) ** exponent
