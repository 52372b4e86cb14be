"""Finds out whether a loss that the user's own loop computes couples its samples.

Such a loss cannot be called again. So in the first updates, the torch calls between the model's output and
`run.backward` are recorded, and then replayed: as they were, and with other values in half of the samples. If
the samples are independent, the gradient of the untouched half changes at most by one factor, as when a count changes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from optforge.batches.micro_batches import MicroBatch
from optforge.batches.parts import Part
from optforge.runtime import private
from optforge.runtime.trees import map_tensors, tensors_in

_MOST_ELEMENTS = 2**25  # of the outputs, which are copied
_SCALES = (0.1, 8.0)  # so that the changed samples once win a ranking, and once lose it
_MOST_CALLS = 2**10  # past this many, the loss runs a model of its own
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")
_NOT_REPLAYED = ("backward", "grad", "register_hook", "retain_grad", "__set__", "__get__")


class _Call(NamedTuple):
    func: Any
    arguments: tuple[Any, Any]
    results: list[Tensor]
    has_gradients: bool
    copies: dict[int, Tensor]  # of the tensors from outside that it overwrites, as they were before


class LossRecording(TorchFunctionMode):
    """Records from its making until `stop`. It keeps only the calls that read an output or a target."""

    def __init__(self, micro_batch: MicroBatch) -> None:
        super().__init__()
        self.micro_batch = micro_batch
        self._layout = Part(None, micro_batch, ())
        self._sources: list[tuple[Tensor, Tensor]] = []  # each with a copy of its first values
        self._derived: set[int] = set()
        self._calls: list[_Call] = []
        self._is_usable = micro_batch.rows > 1 and micro_batch.in_rows
        given = {id(tensor) for tensor in tensors_in(micro_batch.inputs)}
        self.add_sources([tensor for tensor in tensors_in(micro_batch.target) if id(tensor) not in given])
        private.add_function_mode(self)

    def stop(self) -> None:
        private.remove_function_mode(self)

    @contextmanager
    def outside(self) -> Iterator[None]:
        """The model runs as it does in every later update, so nothing is compiled for the recording's sake."""
        self.stop()
        try:
            yield
        finally:
            private.add_function_mode(self)

    def add_sources(self, tree: Any) -> None:
        for tensor in tensors_in(tree):
            is_new = type(tensor) is Tensor and id(tensor) not in self._derived
            if is_new and tensor.is_floating_point() and self._layout.has_rows(tensor):
                elements = tensor.numel() + sum(first_values.numel() for _, first_values in self._sources)
                self._is_usable &= elements <= _MOST_ELEMENTS
                if self._is_usable:
                    self._sources.append((tensor, tensor.detach().clone()))
                    self._derived.add(id(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self._is_usable:
            return func(*args, **kwargs)
        operands = tensors_in((args, kwargs))
        if self._derived.isdisjoint(map(id, operands)):
            return func(*args, **kwargs)

        name = getattr(func, "__name__", "")
        is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        written = tensors_in(args[:1]) if is_in_place else []
        copies = {id(tensor): tensor.detach().clone() for tensor in written if id(tensor) not in self._derived}
        result = func(*args, **kwargs)
        results = written or tensors_in(result)
        is_property = name == "__get__" and func.__self__.__name__ in ("T", "mT", "data")
        if results and (name not in _NOT_REPLAYED or is_property):
            self._calls.append(_Call(func, (args, kwargs), results, torch.is_grad_enabled(), copies))
            self._derived.update(map(id, results))
        runs_a_model = any(isinstance(tensor, nn.Parameter) and tensor.ndim > 1 for tensor in operands)
        self._is_usable = not runs_a_model and len(self._calls) < _MOST_CALLS
        return result

    def coupling(self, loss: Tensor) -> float | None:
        """How far the untouched samples' gradient is from a multiple of what it was. None if that cannot be told."""
        if not self._is_usable or id(loss) not in self._derived:
            return None
        gpus = [loss.device] if loss.is_cuda else []
        gradients = []
        try:
            for scale in (None, *_SCALES):
                with torch.random.fork_rng(gpus), torch.autocast(loss.device.type, enabled=False):
                    gradients.append(self._gradient_of_first_half(loss, scale))
        except Exception:  # whatever the user's calls raise on other values
            return None
        before, *others = gradients
        finite = [after for after in others if (before + after).isfinite().all()]
        return max((_distance_from_multiple(after, before) for after in finite), default=None)

    def _gradient_of_first_half(self, loss: Tensor, scale: float | None) -> Tensor:
        """In fp32, so that rounding does not pass for a difference."""
        generator = torch.Generator().manual_seed(0)
        values: dict[int, Tensor] = {}
        leaves = []
        for source, first_values in self._sources:
            value = _widened(first_values).clone()
            if scale is not None:
                _change(value[self._half_of(value) :], scale, generator)
            if source.requires_grad:
                leaves.append(value.requires_grad_())
            values[id(source)] = value.clone()

        def replayed(tensor: Tensor) -> Tensor:
            return values[id(tensor)] if id(tensor) in values else _widened(tensor.detach())

        for call in self._calls:
            values.update({key: _widened(copy).clone() for key, copy in call.copies.items()})
            args, kwargs = map_tensors(replayed, call.arguments)
            with torch.set_grad_enabled(call.has_gradients):
                result = call.func(*args, **kwargs)
            values.update(zip(map(id, call.results), tensors_in(result), strict=False))
        gradients = torch.autograd.grad(values[id(loss)], leaves, materialize_grads=True)
        return torch.cat([gradient[: self._half_of(gradient)].flatten() for gradient in gradients])

    def _half_of(self, tensor: Tensor) -> int:
        rows = self.micro_batch.rows
        return len(tensor) // rows * ((rows + 1) // 2)


def _change(values: Tensor, scale: float, generator: torch.Generator) -> None:
    """Masks stay. Other values keep their signs, and probabilities stay under one."""
    if ((values == 0) | (values.abs() == 1)).all():
        return
    are_probabilities = bool(((values >= 0) & (values <= 1)).all())
    factors = torch.rand(values.shape, generator=generator).to(values.device)
    values.mul_(factors * (min(1.0, scale) if are_probabilities else scale))


def _distance_from_multiple(after: Tensor, before: Tensor) -> float:
    """As a share of its own size. A gradient that comes or goes with the other samples is no multiple."""
    if not (before.any() and after.any()):
        return float(before.any() or after.any())
    factor = before.dot(after) / before.dot(before)
    return float((after - factor * before).norm() / after.norm())


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
