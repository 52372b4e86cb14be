"""Runs the model forward and backward under the recipe's settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optforge.batches.micro_batches import MicroBatch
from optforge.errors import RecipeError
from optforge.losses.scoring import zero_from
from optforge.parallel.backend import Backend
from optforge.parallel.sync.batch_norm import share_statistics
from optforge.parallel.sync.buffers import BufferSync
from optforge.runtime.scattered import gathered
from optforge.runtime.trees import as_arguments, map_tensors
from optforge.techniques.attention.masks import known_masks
from optforge.techniques.huggingface import pretrained_parts
from optforge.techniques.unpad.unpadding import Unpadding
from optforge.training.other_runs import OtherRuns


class Passes:
    """Owns what surrounds one pass: the device, autocast, the techniques' scopes and the buffers."""

    def __init__(self, backend: Backend, loss_fn: Any, other_runs: OtherRuns) -> None:
        self.other_runs = other_runs
        target = backend.target
        self.backend, self.loss_fn, self._marks_steps = backend, loss_fn, target.compiled.inductor_cuda_graphs
        self.model, self.dtypes, self.in_scope = target.model, target.dtypes, target.patches.in_scope
        self.buffers = BufferSync(self.model, backend.data_group, target.recipe.allow_resplit)
        self._has_data: bool | None = None  # in the running micro-batch
        if backend.data_group.size > 1 and not target.recipe.allow_resplit and not target.recipe.pipeline.is_on:
            share_statistics(self.model, backend.data_group, target.patches, lambda: self._has_data)
        self.unpadding: Unpadding = target.unpadding
        self._deferring = target.vocabulary_loss.deferring if target.vocabulary_loss else nullcontext
        # For inputs on the host that another trainer has copied to the device already, those copies.
        self.device_copies: dict[Tensor, Tensor] = {}

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[MicroBatch]:
        """Gives it on the device. Padding leaves no trace in the buffers or in which weights count as used."""
        if self._marks_steps:
            torch.compiler.cudagraph_mark_step_begin()
        self.backend.start_micro_batch()
        self.backend.counts_as_use = not micro_batch.padding
        placed = self.placed(micro_batch)
        self.buffers.had_data |= not micro_batch.padding
        with (
            self._marked(micro_batch),
            self.other_runs.micro_batch(),
            self.buffers.unchanged(with_shared_statistics=False) if micro_batch.padding else nullcontext(),
            known_masks(self.model, micro_batch.inputs, placed.inputs),
            self.unpadding.running(
                micro_batch.inputs, micro_batch.target, placed.inputs, self.loss_fn, not micro_batch.padding
            ),
        ):
            yield placed

    @contextmanager
    def _marked(self, micro_batch: MicroBatch) -> Iterator[None]:
        self._has_data = not micro_batch.padding
        try:
            yield
        finally:
            self._has_data = None

    def placed(self, micro_batch: MicroBatch) -> MicroBatch:
        if self.device_copies:
            inputs = map_tensors(lambda tensor: self.device_copies.get(tensor, tensor), micro_batch.inputs)
            micro_batch = replace(micro_batch, inputs=inputs)
        return micro_batch.to(self.dtypes.device, None if self.dtypes.storage == torch.float32 else self.dtypes.storage)

    def output(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.other_runs.before_call()
        with self.in_scope():
            return self.backend.call(lambda: gathered(self._forward(args, kwargs)))

    def loss(self, micro_batch: MicroBatch, weigh: Callable[[Any], Tensor], traces_model: bool = False) -> Tensor:
        """What `weigh` makes of the model's output, while the weights outside the blocks are whole.

        In an evaluation, `traces_model` gives a loss that the model computes the graph from which its count is read.
        """
        args, kwargs = as_arguments(micro_batch.inputs)
        training = torch.is_grad_enabled()
        self.unpadding.expect_own_loss()
        counted_by_labels = "labels" in kwargs and not training and pretrained_parts(self.model)

        def forward() -> Tensor:
            tracing = _bare_graph() if traces_model and not training and not counted_by_labels else nullcontext()
            with self._deferring(), self.dtypes.autocast(for_loss=True), tracing:
                loss = weigh(self._forward(args, kwargs))
            if self.backend.sharing and training:
                self.backend.sharing.check_loss(loss)
            return loss if training else loss.detach()

        self.other_runs.is_scoring = True
        try:
            with self.in_scope():
                return self.backend.call(forward)
        finally:
            self.other_runs.is_scoring = False

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sharing = self.backend.sharing
        with sharing.calling(args, kwargs) if sharing else nullcontext(), self.dtypes.autocast():
            return self.model(*args, **kwargs)

    def zero_loss(self, micro_batch: MicroBatch) -> Tensor:
        """For a rank that joins a loop of the user's own, whose criterion it cannot know."""
        return zero_from(self.output(*as_arguments(micro_batch.inputs)))

    def backward(self, loss: Tensor, last: bool) -> None:
        if not loss.requires_grad:
            raise RecipeError(
                "The loss depends on no trainable weight. Check for torch.no_grad(), .detach() or freezing."
            )
        if self.backend.sharing:
            self.backend.sharing.check_loss(loss)
        with self.other_runs.backward_pass(), self.in_scope(), torch.autocast(self.dtypes.device.type, enabled=False):
            self.backend.backward(loss, last)


@contextmanager
def _bare_graph() -> Iterator[None]:
    """A graph that no backward pass will run, so it keeps no activations."""

    def kept(tensor: Tensor) -> Tensor:
        return tensor.new_empty(0) if tensor.requires_grad and tensor.numel() > 1 else tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(kept, lambda tensor: tensor):
        yield
