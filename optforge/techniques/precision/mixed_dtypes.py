"""Lets layers with half-precision weights run among fp32 tensors, where autocast alone does not."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from optforge.techniques.patches import Patches, forward_of

_STATISTICS_NORMS = (F.batch_norm, F.instance_norm)
_ONE_DTYPE = (F.layer_norm, F.group_norm, F.rms_norm, F.prelu, F.embedding_bag, torch.lerp, Tensor.lerp)
_PRODUCTS = (F.linear, F.bilinear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.einsum, torch.matmul, Tensor.matmul)
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_AUTOCAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def cast_inputs_to_weights(model: nn.Module, casts: dict[int, torch.dtype], patches: Patches, everywhere: bool) -> None:
    """For weights that are stored in half precision: each layer gets its input in the dtype of its own weights."""
    for module in model.modules():
        own = {casts.get(id(w), w.dtype) for w in module.parameters(recurse=False) if w.is_floating_point()}
        is_layer = not list(module.children()) or isinstance(module, nn.MultiheadAttention)
        if len(own) == 1 and is_layer and (everywhere or own != {torch.float32}):
            _cast_inputs(module, own.pop(), patches)


def widen_weights_to_inputs(model: nn.Module, half: torch.dtype, device: torch.device, patches: Patches) -> None:
    """For fp32 weights that are gathered in half precision: what the model computes in fp32 stays in fp32."""
    for module in model.modules():
        names = [name for name, weight in module.named_parameters(recurse=False) if weight.is_floating_point()]
        if not names or list(module.children()):
            continue
        if isinstance(module, nn.Embedding):
            if half == torch.float16:  # the sums of a residual stream outgrow its range
                _widen_output(module, patches)
        else:
            _widen_weights(module, names[0], device.type, patches)


def _cast_inputs(module: nn.Module, dtype: torch.dtype, patches: Patches) -> None:
    inner = forward_of(module)
    statistics = getattr(module, "running_mean", None)
    has_wider_statistics = isinstance(statistics, Tensor) and statistics.dtype != dtype

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        args = tuple(arg.to(dtype) if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args)
        if not has_wider_statistics:
            return inner(self, *args, **kwargs)
        with _Widening():
            return inner(self, *args, **kwargs)

    patches.set_forward(module, forward)


def _widen_output(module: nn.Module, patches: Patches) -> None:
    inner = forward_of(module)
    patches.set_forward(module, lambda self, *args, **kwargs: _wide(inner(self, *args, **kwargs)))


def _widen_weights(module: nn.Module, weight_name: str, device_type: str, patches: Patches) -> None:
    inner = forward_of(module)
    autocast_serves = isinstance(module, _AUTOCAST_LAYERS)
    may_widen_inside = isinstance(module, _NORMS) and type(module) not in _NORMS
    always = may_widen_inside or any(buffer.is_floating_point() for buffer in module.buffers())

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if autocast_serves and torch.is_autocast_enabled(device_type):
            return inner(self, *args, **kwargs)
        if not always and len(_float_dtypes(getattr(self, weight_name), *args, *kwargs.values())) == 1:
            return inner(self, *args, **kwargs)
        if inner is nn.Linear.forward:  # ZeRO-3 replaces F.linear by a function that no mode sees
            return F.linear(*(_wide(each) for each in (*args, *kwargs.values(), self.weight, self.bias)))
        with _Widening():
            return inner(self, *args, **kwargs)

    patches.set_forward(module, forward)


class _Widening(TorchFunctionMode):
    """Runs in fp32 the operators that get several dtypes and take only one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        keeps_input = func in _STATISTICS_NORMS  # their kernels take a half input if all else is fp32
        takes_one = keeps_input or func in _ONE_DTYPE or (func in _PRODUCTS and not _is_autocast(*args))
        if takes_one and len(_float_dtypes(*args, *kwargs.values())) > 1:
            args = (args[0] if keeps_input else _wide(args[0]), *(_wide(arg) for arg in args[1:]))
            kwargs = {key: _wide(arg) for key, arg in kwargs.items()}
        return func(*args, **kwargs)


def _is_autocast(*values: Any) -> bool:
    return any(isinstance(value, Tensor) and torch.is_autocast_enabled(value.device.type) for value in values)


def _float_dtypes(*values: Any) -> set[torch.dtype]:
    return {value.dtype for value in values if isinstance(value, Tensor) and value.is_floating_point()}


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value
