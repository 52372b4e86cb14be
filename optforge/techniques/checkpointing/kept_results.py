"""Keeps the results of some operators in a checkpointed block, and hands them back when it is recomputed.

torch's selective checkpointing is used under compile only. In eager mode it fails when a kept result is changed in
place, and misses the change when F.linear adds its bias to the product of a non-contiguous input, which gives wrong
gradients.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optforge.runtime import private
from optforge.runtime.trees import map_tensors, tensors_in

_COSTLY = (
    *("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::_grouped_mm", "aten::convolution"),
    *("aten::_scaled_dot_product_", "aten::_flash_attention_f", "aten::_efficient_attention_f", "optforge::"),
)

Compute = Callable[[], Tensor]
_handle_whole: ContextVar[Callable[[Compute], Tensor] | None] = ContextVar("handle_whole", default=None)


def as_one_result(compute: Compute) -> Tensor:
    """For a product that several operators build up in place. Its final value is kept as a matmul's is."""
    handle = _handle_whole.get()
    return compute() if handle is None else handle(compute)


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
        self._in_whole = False  # inside `as_one_result`, whose own matmuls are not kept

    def keeping(self) -> Any:
        return self._handling(self._keep, self._keep_whole)

    def reusing(self) -> Any:
        """Each result is handed back once. Any further recomputation starts from nothing."""
        self._by_storage.clear()
        results, self.results = self.results, deque()
        return self._handling(functools.partial(self._reuse, results), functools.partial(self._reuse_whole, results))

    def is_kept(self, operator: Any, args: Any) -> bool:
        return self.costly and not self._in_whole and is_costly(operator)

    @contextmanager
    def _handling(self, operators: Any, wholes: Callable[[Compute], Tensor]) -> Iterator[None]:
        token = _handle_whole.set(wholes if self.costly else None)
        try:
            with _Mode(operators):
                yield
        finally:
            _handle_whole.reset(token)

    def _compute_whole(self, compute: Compute) -> Tensor:
        self._in_whole = True
        try:
            return compute()
        finally:
            self._in_whole = False

    def _keep_whole(self, compute: Compute) -> Tensor:
        output = self._compute_whole(compute)
        self._remember(output)
        return output

    def _reuse_whole(self, results: deque[_Result], compute: Compute) -> Tensor:
        value = results.popleft().value if results else None
        return self._compute_whole(compute) if value is None else value

    def _remember(self, output: Any) -> None:
        self.results.append(_Result(map_tensors(torch.detach, output)))
        for tensor in tensors_in(output):
            if not tensor.is_sparse:
                self._by_storage[tensor.untyped_storage().data_ptr()] = self.results[-1]

    def _keep(self, operator: Any, args: Any, kwargs: Any) -> Any:
        for tensor in tensors_in(private.written_arguments(operator, args, kwargs)):
            if not tensor.is_sparse and (changed := self._by_storage.pop(tensor.untyped_storage().data_ptr(), None)):
                changed.value = None
        output = operator(*args, **kwargs)
        if self.random and is_random(operator, args, kwargs):
            self.results.append(_Result(map_tensors(torch.clone, output)))  # cannot be recomputed, so it is a copy
        elif self.is_kept(operator, args):
            self._remember(output)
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
