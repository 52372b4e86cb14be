"""A call of the user's loss that is no part of the training, and leaves no trace in its tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from optforge.runtime import private
from optforge.runtime.trees import map_tensors, tensors_in

_LARGE = 2**20  # elements


class Sandbox(private.TorchDispatchMode):
    """Undoes writes to tensors from outside, and skips the arithmetic on `blank` tensors."""

    def __init__(self, checks_labels: bool) -> None:
        super().__init__()
        self.checks_labels = checks_labels
        self.saw_values = False  # whether a value has become a Python number or a shape
        self._zeros: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        self._made: set[int] = set()
        self._before: list[tuple[Tensor, Tensor]] = []

    @contextmanager
    def around(self, loss_fn: Any) -> Iterator[None]:
        modules = list(loss_fn.modules()) if isinstance(loss_fn, nn.Module) else []
        attributes = [(vars(owner), dict(vars(owner))) for owner in modules]
        buffers = [(owner, *named) for owner in modules for named in owner.named_buffers(recurse=False)]
        try:
            with self:
                yield
        finally:
            while self._before:
                tensor, content = self._before.pop()
                tensor.data.copy_(content)
            self._made.clear()
            for current, before in attributes:
                current.clear()
                current.update(before)
            for owner, name, buffer in buffers:
                setattr(owner, name, buffer)

    def blank(self, like: Tensor, shape: Sequence[int], device: torch.device | None = None) -> Tensor:
        """Zeros that take no memory, if there are many."""
        key = like.dtype, device or like.device
        if torch.Size(shape).numel() < _LARGE:
            return torch.zeros(shape, dtype=key[0], device=key[1])
        if key not in self._zeros:
            self._zeros[key] = torch.zeros((), dtype=key[0], device=key[1])
        return self._zeros[key].expand(shape)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        self.saw_values |= torch.Tag.data_dependent_output in func.tags or _selects(func, tensors)
        if self.checks_labels and func.name().startswith("aten::nll_loss") and "forward" in func.name():
            _check_labels(*args)
        blank = next((tensor for tensor in tensors if self._is_blank(tensor)), None)
        written = tensors_in(private.written_arguments(func, args, kwargs))
        if any(map(self._is_blank, written)):
            return written[0]
        if blank is not None and not written and not func.is_view:
            with suppress(RuntimeError):  # its shape depends on values
                meta_args, meta_kwargs = map_tensors(lambda tensor: tensor.to("meta"), (args, kwargs))
                shapes = func(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
                return map_tensors(lambda tensor: self.blank(tensor, tensor.shape, blank.device), shapes)
        if "batch_norm" in func.name() and "backward" not in func.name():  # its schema hides that it writes these
            written += tensors_in(args[3:5])
        self._before += [(tensor, tensor.clone()) for tensor in written if _storage(tensor) not in self._made]
        result = func(*args, **kwargs)
        if not written and not func.is_view:
            self._made.update(map(_storage, tensors_in(result)))
        return result

    def _is_blank(self, tensor: Tensor) -> bool:
        zero = self._zeros.get((tensor.dtype, tensor.device))
        return zero is not None and _storage(tensor) == _storage(zero)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse else 0


def _selects(func: Any, tensors: list[Tensor]) -> bool:
    by_position = func.name().startswith("aten::index") and all(tensor.dtype != torch.bool for tensor in tensors)
    return torch.Tag.dynamic_output_shape in func.tags and not by_position


def _check_labels(scores: Tensor, labels: Tensor, _weights: Any, _reduction: int, ignored: int) -> None:
    """Rows that were joined may not fit the loss, and on a GPU a label out of range would end the process."""
    if ((labels != ignored) & ((labels < 0) | (labels >= scores.shape[min(1, scores.ndim - 1)]))).any():
        raise IndexError("A label is out of range.")
