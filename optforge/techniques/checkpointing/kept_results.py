"""Keeps the results of some operators in a checkpointed block, and hands them back when the block is recomputed.

A dispatch mode sees every operator of the block. In the forward pass it appends the results that are to be kept to a
queue. The recomputation runs the same operators in the same order, so there it pops a result in place of running each
of those. Under checkpointing=selective, `down(gelu(up(norm(x))))` keeps the two matmuls, and recomputes only the norm
and the GELU.

torch has selective checkpointing of its own, which is used under torch.compile only. In eager mode it fails when a kept
result is changed in place. It also misses the change when F.linear adds its bias to the product of a non-contiguous
input, which gives wrong gradients. Here a result that is changed in place is dropped, and is recomputed.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optforge.runtime import private
from optforge.runtime.trees import map_tensors, tensors_in

_COSTLY_PREFIXES = (
    "aten::mm",
    "aten::addmm",
    "aten::bmm",
    "aten::baddbmm",
    "aten::_grouped_mm",
    "aten::convolution",
    "aten::_scaled_dot_product_",
    "aten::_flash_attention_f",
    "aten::_efficient_attention_f",
    "optforge::",
)
# These are the forms that write to an argument, and optforge's collectives.
_NEVER_KEPT_SUFFIXES = ("_", "out", "::collective")

Compute = Callable[[], Tensor]
_OperatorHandler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # It takes an operator, its args and kwargs.
_CompositeHandler = Callable[[Compute], Tensor]

_composite_handler: ContextVar[_CompositeHandler | None] = ContextVar("composite_handler", default=None)


def as_one_result(compute: Compute) -> Tensor:
    """Returns `compute()`, which selective checkpointing keeps as if it were one matmul.

    This is for a *composite*: a product that several operators build up in place, as LoRA's is. Its first matmul would
    otherwise be dropped as soon as the second one adds to it.
    """
    handler = _composite_handler.get()
    if handler is None:
        return compute()
    return handler(compute)


def is_costly(operator: Any) -> bool:
    """Whether selective checkpointing keeps this operator's result: that of a matmul, a convolution or attention."""
    name = operator.name()
    return name.startswith(_COSTLY_PREFIXES) and not name.endswith(_NEVER_KEPT_SUFFIXES)


def is_random(operator: Any, args: Any, kwargs: Any) -> bool:
    """Whether this call draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    # Attention has that tag too, but draws only if it has dropout. An argument that is at its default is not passed.
    arguments = private.named_arguments(operator, args, kwargs)
    if "dropout_p" in arguments:
        return bool(arguments["dropout_p"])
    return "scaled_dot" not in operator.name()


@dataclass
class _Result:
    value: Any  # It becomes None if the tensor is changed in place, and the operator then runs again.


class KeptResults:
    """The results that one call of one block keeps.

    Args:
        costly: Whether to keep those of matmuls and attention, as checkpointing=selective does.
        random: Whether to keep random results. A CUDA graph cannot rewind the random state to draw them again.
    """

    def __init__(self, costly: bool, random: bool) -> None:
        self.costly = costly
        self.random = random
        self._results: deque[_Result] = deque()
        self._by_storage: dict[int, _Result] = {}
        self._is_in_composite = False

    def keeping(self) -> AbstractContextManager[None]:
        """Returns the context for the forward pass."""
        return self._handling(self._keep, self._keep_composite)

    def reusing(self) -> AbstractContextManager[None]:
        """Returns the context for a recomputation. It uses the results up, so a second one computes everything."""
        results = self._results
        self._results = deque()
        self._by_storage.clear()
        reuse = functools.partial(self._reuse, results)
        reuse_composite = functools.partial(self._reuse_composite, results)
        return self._handling(reuse, reuse_composite)

    def is_kept(self, operator: Any, args: Any) -> bool:
        """Whether this call's result is kept for its cost. A composite's own matmuls are not."""
        return self.costly and not self._is_in_composite and is_costly(operator)

    @contextmanager
    def _handling(self, on_operator: _OperatorHandler, on_composite: _CompositeHandler) -> Iterator[None]:
        token = _composite_handler.set(on_composite if self.costly else None)
        try:
            with _HandlingMode(on_operator):
                yield
        finally:
            _composite_handler.reset(token)

    def _keep(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in(private.written_arguments(operator, args, kwargs)):
            self._drop_result_in(tensor)
        output = operator(*args, **kwargs)
        if self.random and is_random(operator, args, kwargs):
            # A random result cannot be computed again if it is changed in place, so a copy is kept.
            self._results.append(_Result(map_tensors(torch.clone, output)))
        elif self.is_kept(operator, args):
            self._remember(output)
        return output

    def _reuse(self, results: deque[_Result], operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        was_kept = (self.random and is_random(operator, args, kwargs)) or self.is_kept(operator, args)
        value = _next_value(results) if was_kept else None
        if value is None:
            return operator(*args, **kwargs)
        written = private.written_arguments(operator, args, kwargs)
        if written:  # A random operator such as `bernoulli_` fills its argument.
            return written[0].copy_(value)
        return value

    def _keep_composite(self, compute: Compute) -> Tensor:
        output = self._compute_composite(compute)
        self._remember(output)
        return output

    def _reuse_composite(self, results: deque[_Result], compute: Compute) -> Tensor:
        value = _next_value(results)
        if value is None:
            return self._compute_composite(compute)
        return value

    def _compute_composite(self, compute: Compute) -> Tensor:
        self._is_in_composite = True
        try:
            return compute()
        finally:
            self._is_in_composite = False

    def _remember(self, output: Any) -> None:
        result = _Result(map_tensors(torch.detach, output))
        self._results.append(result)
        for tensor in tensors_in(output):
            if not tensor.is_sparse:
                self._by_storage[tensor.untyped_storage().data_ptr()] = result

    def _drop_result_in(self, tensor: Tensor) -> None:
        """Drops the kept result, if any, whose memory `tensor` shares and is about to change."""
        if tensor.is_sparse:
            return
        result = self._by_storage.pop(tensor.untyped_storage().data_ptr(), None)
        if result is not None:
            result.value = None


def _next_value(results: deque[_Result]) -> Any:
    return results.popleft().value if results else None


class _HandlingMode(private.TorchDispatchMode):
    """Hands every operator to one function."""

    def __init__(self, handler: _OperatorHandler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, args, kwargs or {})
