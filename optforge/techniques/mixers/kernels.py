"""fusion.mixers: the convolution and the gated delta rule of a `transformers` layer run as optforge's kernels.

Like the rotary function, these two are globals of each family's file. They hand a call to the causal-conv1d or the
flash-linear-attention package, which take `seq_idx` or `cu_seqlens`. Without those packages, or on a CPU, they run
plain code, and raise an error if they are told about records. So while the model runs, each global is replaced by a
stand-in that takes the same arguments. The stand-in leaves a call to the package wherever that can run it.

A function is recognised by its parameters, and by giving what the kernel's reference gives on random numbers.
"""

import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.kernels import private
from optforge.kernels.causal_conv import causal_conv, plain_causal_conv
from optforge.kernels.delta_rule import gated_delta_rule, plain_gated_delta_rule
from optforge.runtime.quiet import no_logging
from optforge.techniques.fusions.layers import replaceable
from optforge.techniques.mixers.records import Records
from optforge.techniques.patches import Patches
from optforge.tracing.parity import agrees_elementwise, outcome_of, random_values

_CONV_PARAMETERS = ["hidden_states", "weight", "bias", "activation", "dilation"]
_DELTA_RULE_PARAMETERS = ["query", "key", "value", "g", "beta", "chunk_size"]
# This leaves 1e-13 of the state. A much lower value would cost digits in the sums of the decays that follow it.
_FORGETTING_LOG_DECAY = -30.0


class StandIn(NamedTuple):
    """A function that takes the place of the `original` global `name` in a family's `namespace`."""

    namespace: dict[str, Any]
    name: str
    original: Callable[..., Any]
    function: Callable[..., Any]


_known: dict[type[nn.Module], list[StandIn]] = {}


def use_stand_ins(model: nn.Module, patches: Patches) -> bool:
    """Has the stand-ins in place whenever the model runs. Returns whether it has a layer that calls one."""
    classes = {type(module) for module in model.modules()}
    stand_ins = [stand_in for kind in classes for stand_in in stand_ins_of(kind)]
    if stand_ins:
        patches.scopes.append(lambda: standing_in(stand_ins))
    return bool(stand_ins)


def stand_ins_of(kind: type[nn.Module]) -> list[StandIn]:
    """Returns a stand-in for each known function that the class's forward method calls, directly or not."""
    if kind not in _known:
        found = []
        for namespace, name in _called_globals(kind.forward, seen=set()):
            original = _original_of(namespace[name])
            function = _stand_in_for(original)
            if function is not None:
                found.append(StandIn(namespace, name, original, function))
        _known[kind] = found
    return _known[kind]


@contextmanager
def standing_in(stand_ins: list[StandIn]) -> Iterator[None]:
    """Puts the stand-ins in their places, unless they are there already."""
    placed = []
    for stand_in in stand_ins:
        if stand_in.namespace.get(stand_in.name) is stand_in.original:
            stand_in.namespace[stand_in.name] = stand_in.function
            placed.append(stand_in)
    try:
        yield
    finally:
        for stand_in in placed:
            stand_in.namespace[stand_in.name] = stand_in.original


def told_about(records: Records, rows: int, length: int) -> dict[str, Tensor]:
    """Returns the keyword arguments by which a layer of `transformers` is told where its records begin."""
    return {"seq_idx": records.seq_idx(rows, length), "cu_seq_lens_q": records.cu_seqlens}


def _original_of(value: Any) -> Any:
    """Returns the family's own global, should a stand-in be in its place."""
    return getattr(value, "stands_in_for", value)


def _python_function(value: Any) -> Any:
    """Returns the function that a global stands for, without its decorators, or None."""
    value = _original_of(value)
    if isinstance(value, nn.Module):  # With the `kernels` package installed, transformers wraps functions in modules.
        enclosed = inspect.getclosurevars(type(value).forward).nonlocals.values()
        value = next(filter(inspect.isfunction, enclosed), None)
    if not inspect.isfunction(value):
        return None
    return inspect.unwrap(value)


def _called_globals(caller: Any, seen: set[str]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the namespace and the name of each function of the same file that `caller` can reach."""
    function = _python_function(caller)
    if not inspect.isfunction(function) or not function.__module__.startswith("transformers"):
        return
    namespace = function.__globals__
    for name in function.__code__.co_names:
        called = _python_function(namespace.get(name))
        if name not in seen and getattr(called, "__globals__", None) is namespace:
            seen.add(name)
            yield namespace, name
            yield from _called_globals(called, seen)


@functools.cache
def _stand_in_for(original: Callable[..., Any]) -> Callable[..., Any] | None:
    function = _python_function(original)
    parameters = list(inspect.signature(function).parameters)
    stand_in: Any
    with private.outside_the_step(), no_logging():
        if parameters[: len(_CONV_PARAMETERS)] == _CONV_PARAMETERS and _is_causal_conv(function):
            stand_in = _conv_stand_in(original)
        elif parameters[: len(_DELTA_RULE_PARAMETERS)] == _DELTA_RULE_PARAMETERS and _is_delta_rule(function):
            stand_in = _delta_rule_stand_in(original)
        else:
            return None
    stand_in.stands_in_for = original
    return stand_in


def _is_causal_conv(function: Callable[..., Any]) -> bool:
    inputs = random_values(2, 9, 5)
    weight = random_values(5, 3)
    bias = random_values(5)
    one_record = torch.zeros(2, 9, dtype=torch.int32, device="cpu")
    expected = F.silu(plain_causal_conv(inputs, weight, bias, one_record, dilation=2))
    return agrees_elementwise(outcome_of(function, inputs.mT, weight, bias, "silu", 2), expected.mT)


def _is_delta_rule(function: Callable[..., Any]) -> bool:
    query, key, value = random_values(3, 2, 7, 3, 4)
    decay, beta = random_values(2, 2, 7, 3).sigmoid()
    expected = plain_gated_delta_rule(query, key, value, decay.log(), beta)
    found = outcome_of(function, query, key, value, decay.log(), beta, use_qk_l2norm_in_kernel=True)
    return isinstance(found, tuple) and agrees_elementwise(found[0], expected)


def _conv_stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    from transformers.activations import ACT2FN

    has_package = importlib.util.find_spec("causal_conv1d") is not None

    def conv(
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> Tensor:
        seq_idx = kwargs.get("seq_idx")
        cu_seqlens = kwargs.get("cu_seq_lens_q")
        # The package takes `seq_idx` only with the channels last in memory.
        suits_package = has_package and hidden_states.is_cuda and dilation == 1 and hidden_states.stride(1) == 1
        if seq_idx is None or cu_seqlens is None or suits_package:
            return original(hidden_states, weight, bias, activation=activation, dilation=dilation, **kwargs)
        output = causal_conv(hidden_states.mT.to(weight.dtype), weight, bias, seq_idx, len(cu_seqlens), dilation)
        if activation in ("silu", "swish"):  # The compiler cannot follow ACT2FN, which builds a module.
            output = F.silu(output)
        elif activation is not None:
            output = ACT2FN[activation](output)
        return output.to(hidden_states.dtype).mT

    return conv


def _delta_rule_stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    has_package = importlib.util.find_spec("fla") is not None

    def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any) -> Any:
        operands = (query, key, value, g, beta)
        cu_seqlens = kwargs.get("cu_seqlens")
        seq_idx = kwargs.get("seq_idx")
        has_cache = kwargs.get("initial_state") is not None or kwargs.get("output_final_state")
        is_as_checked = kwargs.get("use_qk_l2norm_in_kernel") and g.ndim == 3 and not has_cache
        is_plain = torch.compiler.is_compiling() or replaceable.takes_kernels(*operands)
        if not is_as_checked or not is_plain:
            return original(query, key, value, g=g, beta=beta, **kwargs)
        if seq_idx is None and cu_seqlens is not None:
            seq_idx = Records(cu_seqlens, lengths=None).seq_idx(*query.shape[:2])
        if not (has_package and query.is_cuda):
            return gated_delta_rule(*operands, seq_idx), None

        # The package would read cu_seqlens on the host, and so wait for the GPU. A decay that leaves nothing of the
        # state at each record's first token keeps the records apart as well.
        if seq_idx is not None:
            begins_record = seq_idx.diff(prepend=seq_idx[:, :1]) != 0
            g = g.masked_fill(begins_record[..., None], _FORGETTING_LOG_DECAY)
        return original(query, key, value, g=g, beta=beta, use_qk_l2norm_in_kernel=True)

    return delta_rule
