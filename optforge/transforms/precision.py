"""What each precision stores and computes in. No back end casts anything, so a name means the same on all."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from optforge.errors import RecipeError
from optforge.transforms.patches import Patches, forward_of

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Dtypes:
    device: torch.device
    storage: torch.dtype
    compute: torch.dtype
    model_needs_autocast: bool
    casts: dict[int, torch.dtype]  # by the id of each weight; made as it is placed, once nothing can be refused

    def autocast(self, *, for_loss: bool = False) -> AbstractContextManager[Any]:
        """A model that is all half runs without, but its loss still gets fp32 from autocast."""
        if self.compute == torch.float32:
            return nullcontext()
        enabled = for_loss or self.model_needs_autocast
        # The cache would keep a cast of every weight alive, and would go stale inside a CUDA graph.
        return torch.autocast(self.device.type, self.compute, enabled, cache_enabled=False)

    def describe(self) -> dict[str, str]:
        names = {"weights": self.storage, "compute": self.compute, "gradient_sums": self.storage}
        return {key: str(dtype).removeprefix("torch.") for key, dtype in names.items()}


def compute_dtype(precision: str) -> torch.dtype:
    return _HALVES.get(precision[:4], torch.float32)


def set_precision(model: nn.Module, name: str, device: torch.device, patches: Patches) -> Dtypes:
    compute = compute_dtype(name)
    storage = compute if name.endswith("_true") else torch.float32
    floats = {key: weight for key, weight in model.named_parameters() if weight.is_floating_point()}
    for key, weight in floats.items():
        if weight.dtype == torch.float64 and compute != storage:
            raise RecipeError(f"{key} is float64, which precision={name} cannot lower. Call model.float() first.")
    casts = {}
    for weight in floats.values():
        narrows = storage != torch.float32 and weight.dtype.itemsize >= storage.itemsize
        if weight.dtype != storage and (narrows or (weight.requires_grad and weight.dtype.itemsize < 4)):
            casts[id(weight)] = storage

    in_use = {casts.get(id(t), t.dtype) for t in (*floats.values(), *model.buffers()) if t.is_floating_point()}
    if len(in_use | {storage}) > 1 and in_use != {torch.float64}:
        _cast_inputs_to_weights(model, casts, patches, everywhere=compute == torch.float32)
    if name == "tf32":
        patches.scopes.append(_tf32_matmuls)
    return Dtypes(device, storage, compute, in_use != {compute}, casts)


def _cast_inputs_to_weights(
    model: nn.Module, casts: dict[int, torch.dtype], patches: Patches, everywhere: bool
) -> None:
    """Where dtypes are mixed, each layer gets its input in the dtype of its own weights."""
    for module in model.modules():
        own = {casts.get(id(w), w.dtype) for w in module.parameters(recurse=False) if w.is_floating_point()}
        is_layer = not list(module.children()) or isinstance(module, nn.MultiheadAttention)
        if len(own) == 1 and is_layer and (everywhere or own != {torch.float32}):
            _cast_inputs(module, own.pop(), patches)


def _cast_inputs(module: nn.Module, dtype: torch.dtype, patches: Patches) -> None:
    inner = forward_of(module)
    statistics = getattr(module, "running_mean", None)
    has_wider_statistics = isinstance(statistics, Tensor) and statistics.dtype != dtype

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        args = tuple(arg.to(dtype) if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args)
        if not has_wider_statistics:
            return inner(self, *args, **kwargs)
        with _NormInFp32():
            return inner(self, *args, **kwargs)

    patches.set_forward(module, forward)


class _NormInFp32(TorchFunctionMode):
    """The norm kernels take half inputs with fp32 statistics only if the scale and shift are fp32 too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.batch_norm, F.instance_norm):
            args = (args[0], *(arg.float() if isinstance(arg, Tensor) else arg for arg in args[1:]))
            kwargs = {key: arg.float() if isinstance(arg, Tensor) else arg for key, arg in kwargs.items()}
        return func(*args, **kwargs)


@contextmanager
def _tf32_matmuls() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
