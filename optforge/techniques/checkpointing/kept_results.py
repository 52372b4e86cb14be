"""Keeps the results of some operators in a checkpointed block, and hands them back when it is recomputed.

torch's selective checkpointing is used under compile only. In eager mode it fails when a kept result is changed in
place, and misses the change when F.linear adds its bias to the product of a non-contiguous input, which gives wrong
gradients.
"""

import functools
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from optforge.runtime import private
from optforge.runtime.trees import map_tensors, tensors_in

_COSTLY = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::convolution", "aten::_scaled_dot_product_")
_COSTLY += ("aten::_flash_attention_f", "aten::_efficient_attention_f", "optforge::")  # type: ignore[assignment]


def is_costly(operator: Any) -> bool:
    name = operator.name()
    return name.startswith(_COSTLY) and not name.endswith(("_", "out", "::collective"))


def is_random(operator: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    return bool(private.named_arguments(operator, args, kwargs).get("dropout_p", "scaled_dot" not in operator.name()))


@dataclass
class _Result:
    value: Any  # None once it has been changed in place, so that it is recomputed


class KeptResults:
    def __init__(self, costly: bool, random: bool) -> None:
        self.costly, self.random = costly, random
        self.results: deque[_Result] = deque()
        self._by_storage: dict[int, _Result] = {}

    def keeping(self) -> Any:
        return _Mode(self._keep)

    def reusing(self) -> Any:
        """Each result is handed back once. Any further recomputation starts from nothing."""
        self._by_storage.clear()
        results, self.results = self.results, deque()
        return _Mode(functools.partial(self._reuse, results))

    def is_kept(self, operator: Any, args: Any) -> bool:
        return self.costly and is_costly(operator)

    def _keep(self, operator: Any, args: Any, kwargs: Any) -> Any:
        for tensor in tensors_in(private.written_arguments(operator, args, kwargs)):
            if not tensor.is_sparse and (changed := self._by_storage.pop(tensor.untyped_storage().data_ptr(), None)):
                changed.value = None
        output = operator(*args, **kwargs)
        if self.random and is_random(operator, args, kwargs):
            self.results.append(_Result(map_tensors(torch.clone, output)))  # cannot be recomputed, so it is a copy
        elif self.is_kept(operator, args):
            self.results.append(_Result(map_tensors(torch.detach, output)))
            for tensor in tensors_in(output):
                if not tensor.is_sparse:
                    self._by_storage[tensor.untyped_storage().data_ptr()] = self.results[-1]
        return output

    def _reuse(self, results: deque[_Result], operator: Any, args: Any, kwargs: Any) -> Any:
        kept = (self.random and is_random(operator, args, kwargs)) or self.is_kept(operator, args)
        value = results.popleft().value if kept and results else None
        if value is None:
            return operator(*args, **kwargs)
        written = private.written_arguments(operator, args, kwargs)
        return written[0].copy_(value) if written else value


class _Mode(private.TorchDispatchMode):
    def __init__(self, handle: Any) -> None:
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(func, args, kwargs or {})
