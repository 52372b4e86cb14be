"""The Run: what a user's loop holds."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from optforge.batches.micro_batches import Count, MicroBatch, described, is_count
from optforge.checkpoint.full_weights import FullWeights
from optforge.checkpoint.reader import open_checkpoint
from optforge.checkpoint.saving import Saver
from optforge.errors import RecipeError
from optforge.losses.counts import Evaluation
from optforge.losses.infer.replay import LossRecording
from optforge.losses.scoring import as_scored, is_loss
from optforge.optim.joint import as_given
from optforge.parallel.sync.lockstep import Action
from optforge.runtime.trees import tensors_in
from optforge.training.captured import CapturedStep
from optforge.training.gradient_cache import BY_GRADIENT_CACHE
from optforge.training.saving_together import load_together, save_together
from optforge.training.step_log import StepLog
from optforge.training.trainer import Trainer
from optforge.training.update import StepResult


@dataclass(frozen=True)
class RunParts:
    """What `assemble` builds, and a `Run` drives."""

    trainer: Trainer
    saver: Saver
    full_weights: FullWeights
    captured: CapturedStep | None
    log: StepLog | None


class Run:
    """A model and its optimizer under a recipe. `apply_recipe` makes one. Every rank makes the same calls on it."""

    def __init__(self, parts: RunParts) -> None:
        trainer, captured, log = parts.trainer, parts.captured, parts.log
        self.model = trainer.passes.model
        self.optimizer = as_given(trainer.updater.optimizer)
        self.scheduler = as_given(trainer.updater.scheduler)
        self.device = trainer.device
        self.data_rank, self.data_ranks = trainer.data_group.rank, trainer.data_group.size
        self._trainer, self._captured, self._log = trainer, captured, log
        self._saver, self._whole = parts.saver, parts.full_weights
        self._awaiting_backward: tuple[MicroBatch, bool] | None = None
        self._recording: LossRecording | None = None  # of the user's own loss, in the first updates
        self._in_microbatches = self._closed = False
        if captured is not None:
            trainer.normalizer.check_only_once()

    @property
    def applied(self) -> dict[str, Any]:
        """What really runs. What is compiled, fused and captured is known only once the model has run."""
        trainer, target, mesh = self._trainer, self._trainer.backend.target, self._trainer.backend.mesh
        applied = {
            "backend": trainer.backend.name,
            "ranks": mesh.all_ranks.size,
            "nodes": -(-mesh.all_ranks.size // mesh.all_ranks.local_size),
            "layout": mesh.layout._asdict(),
            "attention": target.recipe.attention.kernel or target.recipe.attention.name,
            "blocks": len(target.blocks),
            "blocks_checkpointed": len(target.checkpointed),
            **target.describe(),
            **trainer.backend.details,
            **(trainer.backend.sharing.describe() if trainer.backend.sharing else {}),
            "padded_micro_batches": trainer.padded_micro_batches,
            "skipped_steps": trainer.updater.skipped_steps,
        }
        if trainer.is_caching:
            applied["loss_rule"] = BY_GRADIENT_CACHE
        elif trainer.last_normalizer.description is not None:
            applied["loss_rule"] = trainer.last_normalizer.description
        if trainer.last_normalizer.checks.difference is not None:
            applied["loss_split_error"] = trainer.last_normalizer.checks.difference
        if callable(trainer.split.micro_batch):
            applied["micro_batch"] = trainer.split.micro_batch.last
        if trainer.updater.loss_scale is not None:
            applied["loss_scale"] = trainer.updater.loss_scale.value
        if self._captured is not None:
            graphs = self._captured.graphs
            applied |= {"captured_graphs": len(graphs.captured), "replays": graphs.replays}
        return applied

    @property
    def steps(self) -> int:
        """Updates so far, skipped ones and those of a loaded checkpoint included."""
        return self._trainer.updater.steps

    def step(self, inputs: Any, target: Any = None) -> StepResult:
        """One update on this rank's share of the global batch."""
        self._require_idle("step")
        self._require_optimizer()
        if self._log:
            self._log.start()
            self._log.count(inputs)
        with self._discarding_on_error():
            result = (self._captured or self._trainer.step)(inputs, target)
        if self._log:
            self._log.finish(result)
        return result

    def microbatches(self, inputs: Any, target: Any = None) -> Iterator[tuple[Any, Any]]:
        """The micro-batches, on the device. Each takes one `backward`. Several batches may share an `update`."""
        self._require_own_loop()
        if self._log and self._trainer.loss_counts is None:
            self._log.start()
        if self._log:
            self._log.count(inputs)
        return self._each_micro_batch(inputs, target)

    def autocast(self) -> AbstractContextManager[Any]:
        """The recipe's precision, for a loss that is computed outside the model."""
        return self._trainer.passes.dtypes.autocast(for_loss=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._require_open()
        if self._recording is not None:
            with self._recording.outside():
                output = self._trainer.passes.output(args, kwargs)
            self._recording.add_sources(output)
            return output
        if self.optimizer is not None:
            return self._trainer.passes.output(args, kwargs)
        if self._trainer.lockstep.side:
            self._trainer.meet(Action.CALL)
        has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
        with torch.set_grad_enabled(has_graph):
            return self._trainer.passes.output(args, kwargs)

    def backward(self, loss: Tensor | Mapping[str, Tensor], count: Count | None = None) -> None:
        """`loss` is the current micro-batch's. `count` is the number of items that it averaged, if it does not show."""
        self._require_own_loop()
        if self._awaiting_backward is None:
            raise RecipeError(
                "Call run.backward once for each piece of `for x, y in run.microbatches(inputs, target)`. "
                "With several losses, pass their sum."
            )
        if not is_loss(loss):
            raise RecipeError("run.backward takes the loss of the micro-batch, as a tensor with one element.")
        (micro_batch, last), self._awaiting_backward = self._awaiting_backward, None
        recording = self._stop_recording()
        if recording and count is None and isinstance(loss, Tensor):
            self._trainer.last_normalizer.checks.coupling = recording.coupling(loss)
        if count is not None:
            if isinstance(count, Mapping) or isinstance(loss, Mapping):
                raise RecipeError(
                    "The counts of several terms are needed before the first backward pass. Pass "
                    "count_fn(inputs, target), returning {name: count}, to apply_recipe, and leave out `count`."
                )
            if not is_count(count):
                raise RecipeError(f"count is one number of items, such as mask.sum(); it got {described(count)}.")
            micro_batch = replace(micro_batch, count=count.detach().reshape(()) if isinstance(count, Tensor) else count)
        with self._discarding_on_error():
            self._trainer.backward(micro_batch, as_scored(loss), last)

    def update(self) -> StepResult:
        """Unscale, clip, step the optimizer and the scheduler, and clear the gradients."""
        self._require_own_loop()
        if self._in_microbatches or self._trainer.loss_counts is None:
            raise RecipeError("Call run.update after the whole loop over run.microbatches, not before or inside it.")
        with self._discarding_on_error():
            result = self._trainer.update()
        if self._log:
            self._log.finish(result)
        return result

    def evaluate(self, batches: Iterable[Any]) -> Evaluation:
        """The loss and metrics over all ranks' batches: (inputs, target) pairs, or inputs that hold their labels."""
        self._require_idle("evaluate")
        if self._captured is not None:
            self._captured.graphs.make_room()
        result = self._trainer.evaluate(_as_pair(batch) for batch in batches)
        if self._log:
            self._log.validated(result)
        return result

    def state_dict(self, rank0_only: bool = False) -> dict[str, Any]:
        """A whole copy on the CPU, with the original model's keys. With `rank0_only` the other ranks get {}."""
        self._require_idle("state_dict")
        self._trainer.meet(Action.STATE_DICT)
        return self._whole.state_dict(keep=self._saver.world.rank == 0 or not rank0_only)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the weights to what `state_dict` gave. The optimizer's state stays."""
        self._require_idle("load_state_dict")
        self._trainer.meet(Action.LOAD_STATE_DICT)
        self._saver.writer.wait()
        self._whole.load(state)

    @contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        """The model with its whole weights, for reading. In the block, no rank waits for another."""
        self._require_idle("gathered")
        self._trainer.meet(Action.GATHERED)
        with self._whole.gathered() as model:
            yield model

    def save(self, dir: str | os.PathLike[str], extra: Any = None, *, background: bool = False) -> None:
        """Write a checkpoint into the folder `dir`. With `background`, the next save, load or close waits for it."""
        self._require_idle("save")
        self._saver.save(dir, extra, background)

    def load(self, dir: str | os.PathLike[str]) -> Any:
        """Continue from a checkpoint, or from the newest intact one in a folder of them. Returns its `extra`."""
        self._require_open()
        self._saver.start_loading()
        return self._saver.load(open_checkpoint(dir, self._saver.world))

    def close(self) -> None:
        """Finish logging and take the recipe's patches off the model. Sharded weights stay sharded."""
        if self._closed:
            return
        self._closed = True
        try:
            if sys.exception() is None:  # after an error the others must not be waited for
                self._trainer.meet(Action.CLOSE)
                self._saver.writer.wait()
        finally:
            self._trainer.backend.patches.__exit__(*sys.exc_info())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _each_micro_batch(self, inputs: Any, target: Any) -> Iterator[tuple[Any, Any]]:
        self._in_microbatches = True
        try:
            with self._discarding_on_error():
                micro_batches = self._trainer.start(Action.MICROBATCHES, inputs, target)
                for index, micro_batch in enumerate(micro_batches, 1):
                    with self._trainer.passes.running(micro_batch) as placed:
                        self._awaiting_backward = placed, index == len(micro_batches)
                        if index == 1 and self._trainer.checks_own_loss(placed):
                            self._recording = LossRecording(placed)
                        yield placed.inputs, placed.target
                    if self._awaiting_backward is not None:
                        raise RecipeError("A micro-batch got no run.backward(loss). Call that, not loss.backward().")
        finally:
            self._in_microbatches, self._awaiting_backward = False, None
            self._stop_recording()

    def _stop_recording(self) -> LossRecording | None:
        recording, self._recording = self._recording, None
        if recording:
            recording.stop()
        return recording

    @contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._trainer.discard()
            self._trainer.lockstep.explain(error)
            raise

    def _require_open(self) -> None:
        if self._closed:
            raise RecipeError("This run is closed. Use it inside its `with` block, or before run.close().")

    def _require_idle(self, call: str) -> None:
        self._require_open()
        if self._trainer.loss_counts is not None:
            raise RecipeError(f"run.{call} was called in the middle of an update. Call run.update() first.")

    def _require_optimizer(self) -> None:
        if self.optimizer is None:
            raise RecipeError("This run has no optimizer, so its model is frozen. Call it, as in run(inputs).")

    def _require_own_loop(self) -> None:
        self._require_open()
        self._require_optimizer()
        if self._captured is not None:
            raise RecipeError("cuda_graphs=step captures the whole update, so use run.step, or cuda_graphs=none.")
        if self._trainer.backend.recipe.pipeline.is_on:
            raise RecipeError("A pipeline's schedule orders the forward and backward passes, so use run.step.")
        if self._trainer.updater.needs_closure:
            raise RecipeError(
                f"{type(self.optimizer).__name__} runs the model several times an update, so use run.step."
            )


def save_runs(runs: Mapping[str, Run], dir: str | os.PathLike[str], extra: Any = None) -> None:
    """Write the runs, by name, as one checkpoint. Every rank calls it."""
    savers = _savers_of(runs)
    for run in runs.values():
        run._require_idle("save")
    save_together(savers, dir, extra)


def load_runs(runs: Mapping[str, Run], dir: str | os.PathLike[str]) -> Any:
    """Continue the runs from what `save_runs` wrote, or from the newest intact one in a folder. Returns its `extra`."""
    return load_together(_savers_of(runs), dir)


def _savers_of(runs: Mapping[str, Run]) -> dict[str, Saver]:
    if not isinstance(runs, Mapping) or not runs or not all(isinstance(run, Run) for run in runs.values()):
        raise RecipeError('Pass the runs by name, as in {"generator": run, "critic": other_run}.')
    return {name: run._saver for name, run in runs.items()}


def _as_pair(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping | Tensor):
        return batch, None
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise RecipeError("run.evaluate takes batches that are (inputs, target) pairs, or mappings with their labels.")
    return batch[0], batch[1]
