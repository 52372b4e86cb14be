"""Lets layers with half-precision weights run among fp32 tensors, where autocast alone does not.

Autocast casts the operands of matmuls, but many operators, such as `layer_norm`, fail on operands of two dtypes. There
are two cases, which are mended in opposite directions:

- The weights are *stored* in half precision, as a frozen bf16 base is under fp32 adapters. The user chose that dtype,
  so each layer's inputs are cast to the dtype of its weights.
- The weights are fp32, and sharding only *gathers* them in half precision. The result should be that of one device, so
  an operator that meets a half weight and an fp32 input runs in fp32.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from optforge.techniques.patches import Forward, Patches, forward_of

_NORMS_WITH_STATISTICS = (F.batch_norm, F.instance_norm)
_TAKE_ONE_DTYPE = (F.layer_norm, F.group_norm, F.rms_norm, F.prelu, F.embedding_bag, torch.lerp, Tensor.lerp)
_PRODUCTS = (F.linear, F.bilinear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.einsum, torch.matmul, Tensor.matmul)
_NORM_LAYERS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_AUTOCAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def cast_inputs_to_weights(
    model: nn.Module, casts: dict[int, torch.dtype], patches: Patches, also_fp32_layers: bool
) -> None:
    """Gives each layer its inputs in the dtype of its own weights.

    Args:
        model: A model that stores some of its weights in half precision.
        casts: The dtypes that weights will get when they are placed, by their ids.
        patches: Where the changes are recorded.
        also_fp32_layers: Whether fp32 layers need the cast too, as they do without autocast.
    """
    for module in model.modules():
        # MultiheadAttention has a child, but uses its weights without calling it.
        if _has_children(module) and not isinstance(module, nn.MultiheadAttention):
            continue
        dtypes = {casts.get(id(weight), weight.dtype) for weight in _own_float_weights(module).values()}
        if len(dtypes) != 1:
            continue
        dtype = dtypes.pop()
        if also_fp32_layers or dtype != torch.float32:
            _cast_inputs(module, dtype, patches)


def widen_weights_to_inputs(model: nn.Module, half: torch.dtype, device: torch.device, patches: Patches) -> None:
    """Keeps in fp32 what the model computes in fp32, although its fp32 weights are gathered in the dtype `half`."""
    for module in model.modules():
        weight_names = list(_own_float_weights(module))
        if not weight_names or _has_children(module):
            continue
        if not isinstance(module, nn.Embedding):
            _widen_weights(module, weight_names[0], device.type, patches)
        elif half == torch.float16:
            # The embedding's dtype becomes that of the residual stream, whose sums outgrow fp16's range.
            _widen_output(module, patches)


def without_dtype_casts(forward: Forward) -> Forward:
    """Returns the forward method that lies inside this file's patches, if it has any."""
    while hasattr(forward, "__wrapped__") and forward.__globals__ is globals():
        forward = forward.__wrapped__
    return forward


def _has_children(module: nn.Module) -> bool:
    return bool(list(module.children()))


def _own_float_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters(recurse=False) if weight.is_floating_point()}


def _cast_inputs(module: nn.Module, dtype: torch.dtype, patches: Patches) -> None:
    inner = forward_of(module)
    # Buffers are never cast, so a half-precision BatchNorm still has its running statistics in fp32.
    running_mean = getattr(module, "running_mean", None)
    has_wider_statistics = isinstance(running_mean, Tensor) and running_mean.dtype != dtype

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        args = tuple(arg.to(dtype) if _is_float(arg) else arg for arg in args)
        if not has_wider_statistics:
            return inner(self, *args, **kwargs)
        with _Widening():
            return inner(self, *args, **kwargs)

    patches.set_forward(module, forward)


def _widen_output(module: nn.Module, patches: Patches) -> None:
    inner = forward_of(module)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _widened(inner(self, *args, **kwargs))

    patches.set_forward(module, forward)


def _widen_weights(module: nn.Module, weight_name: str, device_type: str, patches: Patches) -> None:
    inner = forward_of(module)
    autocast_serves = isinstance(module, _AUTOCAST_LAYERS)
    # A subclass of a norm often casts its input to fp32 itself, and a buffer stays in fp32. Either then meets the half
    # weight, even if the layer's arguments have the weight's dtype.
    is_custom_norm = isinstance(module, _NORM_LAYERS) and type(module) not in _NORM_LAYERS
    may_mix_inside = is_custom_norm or any(buffer.is_floating_point() for buffer in module.buffers())

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if autocast_serves and torch.is_autocast_enabled(device_type):
            return inner(self, *args, **kwargs)
        if not may_mix_inside and len(_float_dtypes(getattr(self, weight_name), *args, *kwargs.values())) == 1:
            return inner(self, *args, **kwargs)
        if inner is nn.Linear.forward:  # ZeRO-3 replaces F.linear by a function that no mode sees.
            operands = (*args, *kwargs.values(), self.weight, self.bias)
            return F.linear(*(_widened(operand) for operand in operands))
        with _Widening():
            return inner(self, *args, **kwargs)

    patches.set_forward(module, forward)


class _Widening(TorchFunctionMode):
    """Runs an operator in fp32 if it gets several dtypes and takes only one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _takes_one_dtype(func, args) and len(_float_dtypes(*args, *kwargs.values())) > 1:
            first = args[0]
            if func not in _NORMS_WITH_STATISTICS:  # Their kernels take a half input if all else is fp32.
                first = _widened(first)
            args = (first, *(_widened(arg) for arg in args[1:]))
            kwargs = {key: _widened(arg) for key, arg in kwargs.items()}
        return func(*args, **kwargs)


def _takes_one_dtype(func: Any, args: tuple[Any, ...]) -> bool:
    if func in _PRODUCTS:  # Under autocast these get one dtype anyway.
        return not any(isinstance(arg, Tensor) and torch.is_autocast_enabled(arg.device.type) for arg in args)
    return func in _NORMS_WITH_STATISTICS or func in _TAKE_ONE_DTYPE


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _float_dtypes(*values: Any) -> set[torch.dtype]:
    return {value.dtype for value in values if _is_float(value)}


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return value
