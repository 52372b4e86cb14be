"""Makes calls of the user's loss that are no part of the training, and leave no trace in its state.

A criterion may count its calls, or keep a running mean in a buffer. The sandbox undoes such writes afterwards.

It also makes a call cheap where only the counts matter, and not the loss. Those follow from the target, so the outputs
can be `blank`: logits of [8, 2048, 50000] are then one zero, expanded. Every operation on a blank tensor only computes
the shape of its result, which is blank again.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.runtime import private
from optforge.runtime.trees import map_tensors, tensors_in

_LARGE = 2**20  # A blank tensor with fewer elements is made of real zeros, which are simpler and cost little.


class _Overwritten(NamedTuple):
    tensor: Tensor
    earlier_values: Tensor


class Sandbox(private.TorchDispatchMode):
    """Undoes writes to tensors from outside, and skips the arithmetic on `blank` tensors.

    Attributes:
        checks_labels: Whether a label that is out of range raises on the host. This reads the labels.
        saw_values: Whether the loss has turned a tensor's value into a Python number or into a shape.
    """

    def __init__(self, checks_labels: bool) -> None:
        super().__init__()
        self.checks_labels = checks_labels
        self.saw_values = False
        self._zeros: dict[tuple[torch.dtype, torch.device], Tensor] = {}  # All blank tensors view one of these.
        self._made_inside: set[int] = set()  # The addresses of the storages that the call itself has made.
        self._overwritten: list[_Overwritten] = []

    @contextmanager
    def around(self, loss_fn: object) -> Iterator[None]:
        """The context for one call. If `loss_fn` is a module, its attributes and buffers are put back too."""
        modules = list(loss_fn.modules()) if isinstance(loss_fn, nn.Module) else []
        attributes = [dict(vars(module)) for module in modules]
        buffers = [dict(module.named_buffers(recurse=False)) for module in modules]
        try:
            with self:
                yield
        finally:
            while self._overwritten:
                tensor, earlier_values = self._overwritten.pop()
                tensor.data.copy_(earlier_values)
            self._made_inside.clear()
            for module, own_attributes, own_buffers in zip(modules, attributes, buffers, strict=True):
                vars(module).clear()
                vars(module).update(own_attributes)
                for name, buffer in own_buffers.items():
                    setattr(module, name, buffer)

    def blank(self, like: Tensor, shape: Sequence[int], device: torch.device | None = None) -> Tensor:
        """Returns zeros of this shape with the dtype of `like`. If there are many, they take no memory."""
        device = device or like.device
        if math.prod(shape) < _LARGE:
            return torch.zeros(shape, dtype=like.dtype, device=device)
        if (like.dtype, device) not in self._zeros:
            self._zeros[like.dtype, device] = torch.zeros((), dtype=like.dtype, device=device)
        return self._zeros[like.dtype, device].expand(shape)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.name()
        tensors = tensors_in((args, kwargs))
        self.saw_values |= torch.Tag.data_dependent_output in func.tags or _selects_by_value(func, tensors)
        if self.checks_labels and name.startswith("aten::nll_loss") and "forward" in name:
            _check_labels(*args)

        written = tensors_in(private.written_arguments(func, args, kwargs))
        if any(self._is_blank(tensor) for tensor in written):
            return written[0]
        blank = next((tensor for tensor in tensors if self._is_blank(tensor)), None)
        if blank is not None and not written and not func.is_view:
            try:
                return self._blank_result(func, args, kwargs, blank.device)
            except RuntimeError:
                pass  # The shape of its result depends on values, so it has to run.

        if "batch_norm" in name and "backward" not in name:
            running_statistics = args[3:5]  # The operator's schema hides that it writes them.
            written += tensors_in(running_statistics)
        for tensor in written:
            if _address_of(tensor) not in self._made_inside:
                self._overwritten.append(_Overwritten(tensor, tensor.clone()))
        result = func(*args, **kwargs)
        if not written and not func.is_view:
            self._made_inside.update(_address_of(tensor) for tensor in tensors_in(result))
        return result

    def _blank_result(self, func: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
        """Runs the operator on the meta device, to learn the shapes of its results."""
        meta_args, meta_kwargs = map_tensors(lambda tensor: tensor.to("meta"), (args, kwargs))
        if "device" in meta_kwargs:
            meta_kwargs = {**meta_kwargs, "device": "meta"}
        result = func(*meta_args, **meta_kwargs)
        return map_tensors(lambda tensor: self.blank(tensor, tensor.shape, device), result)

    def _is_blank(self, tensor: Tensor) -> bool:
        zero = self._zeros.get((tensor.dtype, tensor.device))
        return zero is not None and _address_of(tensor) == _address_of(zero)


def _address_of(tensor: Tensor) -> int:
    """Returns the address of the tensor's storage, or 0 for a tensor that has no plain one."""
    if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse:
        return tensor.untyped_storage().data_ptr()
    return 0


def _selects_by_value(func: Any, tensors: list[Tensor]) -> bool:
    """Returns whether the shape of the result depends on values, as that of `errors[mask]` does."""
    indexes_by_position = func.name().startswith("aten::index") and all(each.dtype != torch.bool for each in tensors)
    return torch.Tag.dynamic_output_shape in func.tags and not indexes_by_position


def _check_labels(scores: Tensor, labels: Tensor, _weights: Any, _reduction: int, ignored: int) -> None:
    """Rows that were cut and joined may not fit the loss, and on a GPU a label out of range would end the process."""
    classes = scores.shape[min(1, scores.ndim - 1)]
    is_out_of_range = (labels < 0) | (labels >= classes)
    if ((labels != ignored) & is_out_of_range).any():
        raise IndexError("A label is out of range.")
