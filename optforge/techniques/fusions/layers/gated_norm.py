"""fusion.norm, for the gated RMSNorm of linear attention and state space layers, which takes a second input.

Qwen3.5 computes `norm(x) * silu(gate)`, and Mamba-2 computes `norm(x * silu(gate))`. Either is the kernel of
kernels/norm.py and that of kernels/gated.py, one after the other. The layer's own code keeps each step in fp32 for the
backward pass, and these two keep three tensors of the input's dtype. The parity check is that of norm.py, with a gate.
"""

import inspect
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.kernels import private
from optforge.kernels.gated import gated_activation
from optforge.kernels.norm import plain_rms_norm, rms_norm
from optforge.techniques.fusions.layers import replaceable
from optforge.techniques.patches import Forward
from optforge.tracing.parity import agrees_elementwise, outcome_of, random_values


class _GatedNorm(NamedTuple):
    """What a layer was found to compute."""

    weight_name: str
    eps: float
    gates_first: bool
    dtypes: set[tuple[torch.dtype, torch.dtype]]  # the dtypes of input and weight with which it returns the input's


def takes_gate(module: nn.Module) -> bool:
    """Returns whether the layer has one weight, and a `forward` with two parameters besides `self`."""
    return len(inspect.signature(type(module).forward).parameters) == 3 and len(list(module.parameters())) == 1


def gated_norm_forward(
    module: nn.Module, inputs: Tensor, epsilons: list[float], settings: replaceable.Settings
) -> Forward | None:
    """Returns the fused forward method for layers like `module`, or None if it fails the parity check on `inputs`."""
    norm = _parity_check(module, inputs, epsilons)
    return None if norm is None else _fused_forward(type(module).forward, norm, settings)


def _parity_check(module: nn.Module, inputs: Tensor, epsilons: list[float]) -> _GatedNorm | None:
    ((weight_name, _),) = module.named_parameters()
    weight = random_values(inputs.shape[-1])
    gate = random_values(3, *inputs.shape)[0]
    gate[1] *= 30  # The second sample is so large that a clamp would show.

    def own_result(dtype: torch.dtype, weight_dtype: torch.dtype, training: bool = True) -> Any:
        copy = private.copy_with(module, {weight_name: weight.to(weight_dtype)})
        copy.training = training
        return outcome_of(copy.forward, inputs.to(dtype, copy=True), gate.to(dtype, copy=True))

    results = [own_result(torch.float32, torch.float32, training) for training in (True, False)]
    for eps, gates_first in itertools.product(epsilons, (False, True)):
        if gates_first:
            expected = plain_rms_norm(inputs * F.silu(gate), weight, eps)
        else:
            expected = plain_rms_norm(inputs, weight, eps) * F.silu(gate)
        if all(agrees_elementwise(result, expected) for result in results):
            pairs = itertools.product(replaceable.FLOATS, replaceable.FLOATS)
            dtypes = {pair for pair in pairs if getattr(own_result(*pair), "dtype", None) == pair[0]}
            return _GatedNorm(weight_name, eps, gates_first, dtypes)
    return None


def _fused_forward(plain: Forward, norm: _GatedNorm, settings: replaceable.Settings) -> Forward:
    """Returns the layers' new forward method. A call that differs from the check runs `plain`."""

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        weight = getattr(module, norm.weight_name)
        if kwargs or len(args) != 2 or not replaceable.takes_kernels(*args, weight):
            return plain(module, *args, **kwargs)
        inputs, gate = args
        has_checked_shapes = gate.shape == inputs.shape and weight.shape == inputs.shape[-1:]
        # A scan may return fp32 beside a gate in half precision, which the layer then widens.
        widened = replaceable.FLOATS if inputs.dtype == torch.float32 else ()
        has_checked_dtypes = (inputs.dtype, weight.dtype) in norm.dtypes and gate.dtype in (inputs.dtype, *widened)
        if not (has_checked_shapes and has_checked_dtypes and replaceable.has_settings(module, settings)):
            return plain(module, inputs, gate)

        gate = gate.to(inputs.dtype)
        if norm.gates_first:
            return rms_norm(gated_activation([gate, inputs], "silu", may_overwrite=False), weight, norm.eps)
        return gated_activation([gate, rms_norm(inputs, weight, norm.eps)], "silu", may_overwrite=False)

    return forward
