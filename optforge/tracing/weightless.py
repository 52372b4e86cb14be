"""Tensors, and copies of models, that have shapes and no values: they lie in address space that is never touched."""

import copy
import mmap
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError, first_line
from optforge.runtime.memory import without_values
from optforge.tracing.operators import Spec, frozen

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def weightless(spec: Spec) -> Tensor:
    tensor = torch.empty(0, dtype=spec.dtype, device="cpu")
    if spec.numel:
        pages = mmap.mmap(-1, spec.span * spec.dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANON | _NO_RESERVE)
        tensor = torch.frombuffer(pages, dtype=spec.dtype)
    without_values.add(tensor.untyped_storage())
    return tensor.as_strided_(spec.shape, spec.strides)


def lacks_values(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.untyped_storage() in without_values


def forget_values(tensors: Iterable[Tensor]) -> None:
    """From now on a tracer neither reads nor writes them."""
    without_values.update(tensor.untyped_storage() for tensor in tensors)


def weightless_copy(model: nn.Module, fix: str, casts: Mapping[int, torch.dtype] | None = None) -> nn.Module:
    """On the CPU, with the buffers' values. `casts` has new dtypes by id, and `fix` ends a refusal."""

    def stand_in(tensor: Tensor) -> Tensor:
        return weightless(frozen(tensor)._replace(dtype=(casts or {}).get(id(tensor), tensor.dtype)))

    derived = [t for module in model.modules() for t in vars(module).values() if isinstance(t, Tensor) and t.grad_fn]
    copies: dict[int, Any] = {id(tensor): stand_in(tensor) for tensor in derived}  # as weight_norm leaves them
    copies |= {id(w): nn.Parameter(stand_in(w), w.requires_grad) for w in model.parameters()}
    for weight in model.parameters():
        vars(copies[id(weight)]).update({key: mark for key, mark in vars(weight).items() if isinstance(mark, bool)})
    copies |= {id(b): stand_in(b) if b.is_meta or lacks_values(b) else b.to("cpu", copy=True) for b in model.buffers()}
    try:
        return copy.deepcopy(model, copies)
    except (RuntimeError, TypeError) as error:
        name, cause = type(model).__name__, first_line(error)[:160]
        raise RecipeError(f"A copy of the model is traced, and {name} cannot be copied ({cause}). {fix}") from None
