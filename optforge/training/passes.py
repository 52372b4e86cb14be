"""Runs the model forward and backward under the recipe's settings."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optforge.backends.base import Backend
from optforge.backends.buffers import BufferSync
from optforge.errors import RecipeError
from optforge.runtime.trees import as_arguments, map_tensors, tensors_in
from optforge.training.pieces import Piece
from optforge.training.tally import Scored, score
from optforge.transforms.masks import known_masks
from optforge.transforms.vocab_loss import LazyLogits, VocabularyLoss


class Passes:
    def __init__(
        self, backend: Backend, loss_fn: Any, vocabulary_loss: VocabularyLoss | None, marks_steps: bool
    ) -> None:
        self.backend, self.loss_fn, self._marks_steps = backend, loss_fn, marks_steps
        self.model, self.dtypes, self.in_scope = backend.model, backend.setup.dtypes, backend.setup.patches.in_scope
        self.buffers = BufferSync(self.model, backend.world)
        self._deferring = vocabulary_loss.deferring if vocabulary_loss else nullcontext

    @contextmanager
    def running(self, piece: Piece) -> Iterator[Piece]:
        """Gives the piece on the device. Padding leaves no trace in the buffers or in which weights count as used."""
        if self._marks_steps:
            torch.compiler.cudagraph_mark_step_begin()
        self.backend.start_piece()
        self.backend.counts_as_use = not piece.padding
        placed = self.placed(piece)
        with (
            self.buffers.unchanged() if piece.padding else nullcontext(),
            known_masks(self.model, piece.inputs, placed.inputs),
        ):
            yield placed

    def placed(self, piece: Piece) -> Piece:
        return piece.to(self.dtypes.device, None if self.dtypes.storage == torch.float32 else self.dtypes.storage)

    def output(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.in_scope():
            return self.backend.call(lambda: self._forward(args, kwargs))

    def loss(self, piece: Piece) -> Scored:
        args, kwargs = as_arguments(piece.inputs)
        results = []

        def forward() -> Tensor:
            with self._deferring(), self.dtypes.autocast(for_loss=True):
                results.append(self._score(self._forward(args, kwargs), piece.target))
            return results[0].loss

        with self.in_scope():
            loss = self.backend.call(forward)
        return replace(results.pop(), loss=loss)  # as the back end has hooked it

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.dtypes.autocast():
            return self.model(*args, **kwargs)

    def _score(self, output: Any, target: Any) -> Scored:
        if (
            torch.is_grad_enabled()
            or self.loss_fn is None
            or any(isinstance(t, LazyLogits) for t in tensors_in(output))
        ):
            return score(output, target, self.loss_fn)
        with torch.enable_grad():  # gives the loss a small graph of its own, from which its count is read
            output = map_tensors(lambda t: t.detach().requires_grad_().clone() if t.is_floating_point() else t, output)
            return score(output, target, self.loss_fn)

    def zero_loss(self, piece: Piece) -> Tensor:
        """Reaches every output. For a rank that joins a loop of the user's own, whose criterion it cannot know."""
        outputs = [tensor for tensor in tensors_in(self.output(*as_arguments(piece.inputs))) if tensor.requires_grad]
        return torch.stack([tensor.float().sum() for tensor in outputs]).sum() * 0

    def backward(self, loss: Tensor, last: bool) -> None:
        if not loss.requires_grad:
            raise RecipeError(
                "The loss depends on no trainable weight. Check for torch.no_grad(), .detach() or freezing."
            )
        with self.in_scope(), torch.autocast(self.dtypes.device.type, enabled=False):
            self.backend.backward(loss, last)
