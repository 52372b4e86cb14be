"""The kernels of `transformers`' recurrent layers, in forms that keep records apart on any device.

Each function here takes one of a family's own functions, and returns a stand-in with the same arguments (stand_ins.py).
It returns None unless the family's function has the expected parameters, and gives the expected results on random
numbers.

    the family's function   with its package, on a GPU           otherwise
    causal convolution      causal-conv1d, with `seq_idx`        kernels/causal_conv.py
    gated delta rule        flash-linear-attention, forgetting   kernels/delta_rule.py
    Kimi's delta rule       flash-linear-attention, forgetting   its own code, forgetting
    Mamba-2's scan          mamba-ssm, with `seq_idx`            its own code, forgetting

*Forgetting* is a decay at the start of each record that leaves nothing of the state. flash-linear-attention does take
cu_seqlens, but reads them on the host, which would wait for the GPU.
"""

import importlib.util
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.kernels.causal_conv import causal_conv, plain_causal_conv
from optforge.kernels.delta_rule import gated_delta_rule, plain_gated_delta_rule
from optforge.kernels.record_gaps import RecordGaps
from optforge.techniques.fusions.layers import replaceable
from optforge.techniques.mixers.records import Records
from optforge.tracing.parity import agrees_elementwise, outcome_of, random_values

Function = Callable[..., Any]

# This leaves 1e-13 of the state. A much lower value would cost digits in the sums of the decays that follow it.
_FORGETTING_LOG_DECAY = -30.0


def stand_in_for(original: Function, plain: Function) -> Function | None:
    """Returns the stand-in for a family's global, if it is a known kernel.

    Args:
        original: The global, which hands a call to the kernel's package where it can.
        plain: The plain torch code inside it.
    """
    parameters = list(inspect.signature(plain).parameters)
    if parameters[:5] == ["hidden_states", "weight", "bias", "activation", "dilation"]:
        return _convolution(original) if _is_causal_conv(plain) else None
    if parameters[:6] == ["query", "key", "value", "g", "beta", "chunk_size"]:
        is_gated = _is_delta_rule(plain, decays_by_channel=False)
        is_known = is_gated or _is_delta_rule(plain, decays_by_channel=True)
        return _delta_rule(original, has_own_kernel=is_gated) if is_known else None
    if parameters[:6] == ["hidden_states", "dt", "A", "B", "C", "chunk_size"]:
        return _state_space_scan(original) if _scan_can_forget(plain) else None
    if parameters[:2] == ["zxbcdt", "conv1d_weight"]:
        return _fused_state_space_layer(original)
    return None


def is_installed(package: str) -> bool:
    """Returns whether a kernel's package could be imported."""
    return importlib.util.find_spec(package) is not None


def _is_causal_conv(plain: Function) -> bool:
    inputs = random_values(2, 9, 5)
    weight = random_values(5, 3)
    bias = random_values(5)
    one_record = torch.zeros(2, 9, dtype=torch.int32, device="cpu")
    expected = F.silu(plain_causal_conv(inputs, weight, bias, one_record, dilation=2))
    return agrees_elementwise(outcome_of(plain, inputs.mT, weight, bias, "silu", 2), expected.mT)


def _convolution(original: Function) -> Function:
    from transformers.activations import ACT2FN

    has_package = is_installed("causal_conv1d")

    def convolution(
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

    return convolution


def _is_delta_rule(plain: Function, decays_by_channel: bool) -> bool:
    query, key, value = random_values(3, 2, 7, 3, 4)
    decay, beta = random_values(2, 2, 7, 3).sigmoid()
    expected = plain_gated_delta_rule(query, key, value, decay.log(), beta)
    log_decay = decay.log()[..., None].expand_as(key) if decays_by_channel else decay.log()
    found = outcome_of(plain, query, key, value, log_decay, beta, use_qk_l2norm_in_kernel=True)
    return isinstance(found, tuple) and agrees_elementwise(found[0], expected)


def _delta_rule(original: Function, has_own_kernel: bool) -> Function:
    has_package = is_installed("fla")

    def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any) -> Any:
        has_cache = kwargs.get("initial_state") is not None or kwargs.get("output_final_state")
        if has_cache or not kwargs.get("use_qk_l2norm_in_kernel"):
            return original(query, key, value, g=g, beta=beta, **kwargs)
        seq_idx = kwargs.pop("seq_idx", None)
        cu_seqlens = kwargs.pop("cu_seqlens", None)
        if seq_idx is None and cu_seqlens is not None:
            seq_idx = Records(cu_seqlens, lengths=None).seq_idx(*query.shape[:2])

        operands = (query, key, value, g, beta)
        are_plain = torch.compiler.is_compiling() or replaceable.takes_kernels(*operands)
        if has_own_kernel and are_plain and not (has_package and query.is_cuda):
            return gated_delta_rule(*operands, seq_idx), None
        if seq_idx is not None:
            begins_record = seq_idx.diff(prepend=seq_idx[:, :1]) != 0
            g = g.flatten(2).masked_fill(begins_record[..., None], _FORGETTING_LOG_DECAY).view(g.shape)
        return original(query, key, value, g=g, beta=beta, **kwargs)

    return delta_rule


def _scan_can_forget(plain: Function) -> bool:
    """Whether two records in one row get from `_scan_with_gaps` what each gets alone from `plain`."""
    inputs, writing, reading = random_values(3, 2, 5, 2, 4)
    steps = random_values(2, 5, 2)
    rates = -random_values(2).sigmoid()
    settings: dict[str, Any] = {"chunk_size": 4, "D": random_values(2), "dt_bias": rates, "dt_softplus": True}
    settings["dt_limit"] = (0.2, 1.0)
    alone = outcome_of(plain, inputs, steps, rates, writing, reading, **settings)
    gaps = RecordGaps(torch.arange(2, device="cpu")[:, None].expand(2, 5), records=2, gap=1)
    in_one_row = outcome_of(_scan_with_gaps, plain, gaps, inputs, steps, rates, writing, reading, **settings)
    return isinstance(alone, Tensor) and agrees_elementwise(in_one_row, alone)


def _state_space_scan(original: Function) -> Function:
    has_package = is_installed("mamba_ssm")

    def scan(inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        has_cache = kwargs.get("initial_states") is not None or kwargs.get("return_final_states")
        is_told = kwargs.get("seq_idx") is not None and kwargs.get("cu_seq_lens_q") is not None
        if not is_told or has_cache or kwargs.get("z") is not None or (has_package and inputs.is_cuda):
            return original(inputs, *args, **kwargs)
        gaps = RecordGaps(kwargs.pop("seq_idx"), len(kwargs.pop("cu_seq_lens_q")), gap=1)
        return _scan_with_gaps(original, gaps, inputs, *args, **kwargs)

    return scan


def _scan_with_gaps(
    scan: Function,
    gaps: RecordGaps,
    inputs: Tensor,
    steps: Tensor,
    rates: Tensor,
    writing: Tensor,
    reading: Tensor,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **kwargs: Any,
) -> Tensor:
    """Runs Mamba-2's scan, whose x, dt, A, B and C are the five tensors, with a forgetting token before each record.

    A token's step scales both its decay and its input, so a record's own first token cannot be the one that forgets.
    """
    if dt_bias is not None:
        steps = steps + dt_bias.to(steps.dtype)
    if dt_softplus:
        steps = F.softplus(steps)
    steps = gaps.spread(steps.clamp(*dt_limit).float(), filling=_FORGETTING_LOG_DECAY / rates)
    output = scan(gaps.spread(inputs), steps, rates, gaps.spread(writing), gaps.spread(reading), **kwargs)
    return gaps.without_gaps(output)


def _fused_state_space_layer(original: Function) -> Function:
    """Mamba-2 first tries one kernel for the whole layer. On None it runs the convolution and the scan instead."""
    has_package = is_installed("mamba_ssm")

    def fused_layer(projected: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if kwargs.get("seq_idx") is None or (has_package and projected.is_cuda):
            return original(projected, *args, **kwargs)
        return None

    return fused_layer
