"""fusion.norm: every layer that computes an RMSNorm over the last dimension runs as kernels/norm.py.

Each model family has a class of its own for this norm, and names its epsilon and its weight in its own way. So the
parity check runs the layer's code on random rows, and looks for an epsilon among its attributes and an offset with
which `x / sqrt(mean(x^2) + eps) * (offset + weight)` gives the same. For Llama it finds the offset 0, and for Gemma 1.
gated_norm.py has the norms that take a gate as well.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.kernels import private
from optforge.kernels.norm import plain_rms_norm, rms_norm
from optforge.techniques.fusions.layers import replaceable
from optforge.techniques.fusions.layers.gated_norm import gated_norm_forward, takes_gate
from optforge.techniques.patches import Forward
from optforge.techniques.technique import Transformed
from optforge.tracing.parity import agrees_elementwise, outcome_of, random_values

_LARGEST_EPS = 1e-2
_WIDTH_WITHOUT_WEIGHT = 24
_OFFSETS = (0.0, 1.0)
# The check's rows run from so small that the epsilon decides their result to so large that a clamp would show.
_ROW_SIZES = (1e-7, 1e-5, 1e-3, 1e-1, 1e1, 1e4)


class _Norm(NamedTuple):
    """What a layer was found to compute."""

    weight_name: str | None
    eps: float
    offset: float
    # Families differ in whether they round before or after the weight, and so in the dtype of their result.
    # The key is the dtype of the input and that of the weight.
    result_dtypes: dict[tuple[torch.dtype, torch.dtype | None], torch.dtype]


def fuse_norms(target: Transformed) -> None:
    """Patches each layer that passes the parity check, and notes why others that look like a norm do not."""
    forwards: dict[tuple[Any, ...], Forward | None] = {}  # Layers of one kind share one check.
    for module, note_not_fused in replaceable.layers_of(target):
        if not _looks_like_norm(module):
            continue
        name = type(module).__name__
        if reason := replaceable.cannot_be_replaced(module):
            note_not_fused("norm", f"{name} {reason}")
            continue
        settings = replaceable.settings_of(module)
        shapes = tuple(weight.shape for weight in module.parameters())
        kind = (type(module), settings, shapes)
        if kind not in forwards:
            with private.outside_the_step():
                forwards[kind] = _checked_forward(module, settings)
        forward = forwards[kind]
        if forward is None:
            note_not_fused("norm", f"{name} computes something other than RMSNorm")
            continue
        target.patches.set_forward(module, forward)
        target.note_fusion("norm")


def _looks_like_norm(module: nn.Module) -> bool:
    """Whether it has an epsilon and at most one vector. torch's own norms are left out, since they have kernels."""
    if list(module.children()):  # This comes first, since listing the buffers walks every module inside.
        return False
    if list(module.buffers()) or type(module).forward.__module__.startswith("torch."):
        return False
    weights = list(module.parameters())
    if len(weights) > 1 or any(weight.ndim != 1 for weight in weights):
        return False
    return bool(_epsilons(module)) and (replaceable.takes_one_input(module) or takes_gate(module))


def _epsilons(module: nn.Module) -> list[float]:
    """Returns the layer's attributes that could be its epsilon."""
    return [
        value for _, value in replaceable.settings_of(module) if isinstance(value, float) and 0 < value <= _LARGEST_EPS
    ]


def _checked_forward(module: nn.Module, settings: replaceable.Settings) -> Forward | None:
    if takes_gate(module):
        (weight,) = module.parameters()
        return gated_norm_forward(module, _rows_of_all_sizes(len(weight)), _epsilons(module), settings)
    found = _parity_check(module)
    return None if found is None else _fused_forward(type(module).forward, found, settings)


def _rows_of_all_sizes(width: int) -> Tensor:
    return random_values(2, len(_ROW_SIZES), width) * torch.tensor(_ROW_SIZES, device="cpu")[:, None]


def _parity_check(module: nn.Module) -> _Norm | None:
    """Returns the RMSNorm that the layer computes in both training and evaluation, if it computes one."""
    weight_name, own_weight = next(module.named_parameters(), (None, None))
    width = _WIDTH_WITHOUT_WEIGHT if own_weight is None else len(own_weight)
    weight = None if own_weight is None else random_values(width)
    inputs = _rows_of_all_sizes(width)

    def own_result(inputs: Tensor, weight: Tensor | None, training: bool = True) -> Any:
        copy = private.copy_with(module, {weight_name: weight} if weight_name else {})
        copy.training = training
        return outcome_of(copy.forward, inputs.clone())

    results = [own_result(inputs, weight, training) for training in (True, False)]
    for eps, offset in itertools.product(_epsilons(module), _OFFSETS):
        expected = plain_rms_norm(inputs, weight, eps, offset)
        if all(agrees_elementwise(result, expected) for result in results):
            break
    else:
        return None

    # A pair of dtypes for which the layer raises, or gives an unusual dtype, is left to its own code.
    result_dtypes = {}
    weights = [None] if weight is None else [weight.to(dtype) for dtype in replaceable.FLOATS]
    for input_dtype, cast in itertools.product(replaceable.FLOATS, weights):
        result = own_result(inputs[:1, :1].to(input_dtype), cast)
        if result is not None and result.dtype in (input_dtype, torch.float32):
            result_dtypes[input_dtype, None if cast is None else cast.dtype] = result.dtype
    return _Norm(weight_name, eps, offset, result_dtypes)


def _fused_forward(plain: Forward, norm: _Norm, settings: replaceable.Settings) -> Forward:
    """Returns the layers' new forward method. A call that differs from the check runs `plain`."""

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (
            kwargs
            or len(args) != 1
            or not replaceable.takes_kernels(args[0])
            or not replaceable.has_settings(module, settings)
        ):
            return plain(module, *args, **kwargs)
        inputs = args[0]
        weight = getattr(module, norm.weight_name) if norm.weight_name else None
        if weight is not None and not (replaceable.is_plain_float(weight) and weight.shape == inputs.shape[-1:]):
            return plain(module, inputs)
        dtype = norm.result_dtypes.get((inputs.dtype, None if weight is None else weight.dtype))
        if dtype is None:
            return plain(module, inputs)
        return rms_norm(inputs.to(dtype), weight, norm.eps, norm.offset)

    return forward
