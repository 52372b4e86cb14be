"""The `Run`, which is what a user's loop holds, and the checkpoint of several runs."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from optforge.batches.counts import Count
from optforge.checkpoint.reader import open_checkpoint
from optforge.checkpoint.saving import Saver
from optforge.errors import RecipeError
from optforge.losses.counts import Evaluation
from optforge.optim.joint import as_given
from optforge.parallel.sync.lockstep import Action
from optforge.runtime.trees import tensors_in
from optforge.training.evaluation import evaluate
from optforge.training.own_loop import OwnLoop
from optforge.training.run_parts import RunParts
from optforge.training.saving_together import load_together, save_together
from optforge.training.update import StepResult


class Run:
    """A model and its optimizer under a recipe. `apply_recipe` makes one.

    Every rank makes the same calls on it, in the same order. It is a context manager, which closes it at the end.

    Attributes:
        model: The model that was passed to `apply_recipe`, changed in place. Its weights may be sharded.
        optimizer: The optimizer or the list of them, or None if the model is frozen.
        scheduler: The scheduler or the list of them, or None.
        device: This rank's device.
        data_rank: Which share of the global batch this rank has to pass. Ranks that work on the same samples, as under
            a pipeline or tensor parallelism, have the same number.
        data_ranks: The number of such shares.
    """

    def __init__(self, parts: RunParts) -> None:
        trainer = parts.trainer
        self.model = trainer.passes.model
        self.optimizer = as_given(trainer.updater.optimizer)
        self.scheduler = as_given(trainer.updater.scheduler)
        self.device = trainer.passes.device
        self.data_rank = trainer.data_group.rank
        self.data_ranks = trainer.data_group.size
        self._parts = parts
        self._trainer = trainer
        self._own_loop = OwnLoop(trainer)
        self._is_closed = False

    @property
    def applied(self) -> dict[str, Any]:
        """What really runs: the back end, the layout, the dtypes, the fusions, how the loss is weighted, and more.

        What is compiled, fused and captured is known only once the model has run.
        """
        return self._parts.describe()

    @property
    def steps(self) -> int:
        """The number of updates so far, skipped ones and those of a loaded checkpoint included."""
        return self._trainer.updater.steps

    def step(self, inputs: Any, target: Any = None) -> StepResult:
        """Makes one update, which equals that of the global batch in one piece however the recipe splits it.

        It splits the batch, runs the forward and backward passes, clips, and steps the optimizer and the scheduler.

        Args:
            inputs: This rank's share of the global batch, on any device: a tensor, a tuple of the model's arguments,
                or a mapping of its keyword arguments. A rank with no data passes None.
            target: The second argument of `loss_fn`. Leave it out if the model computes its own loss.

        Returns:
            The loss, the gradient norm and the metrics of the global batch, and whether fp16 skipped the update.
        """
        self._require_idle("step")
        self._require_optimizer()
        log = self._parts.log
        if log is not None:
            log.start()
            log.count(inputs)
        with self._trainer.discarding_on_error():
            if self._parts.captured is not None:
                result = self._parts.captured(inputs, target)
            else:
                result = self._trainer.step(inputs, target)
        if log is not None:
            log.finish(result)
        return result

    def microbatches(self, inputs: Any, target: Any = None) -> Iterator[tuple[Any, Any]]:
        """Splits a batch for a loop of your own, and yields each micro-batch's inputs and target on the device.

        Each micro-batch takes one `backward`. Several batches may share one `update`:

            for x, y in run.microbatches(inputs, target):
                with run.autocast():
                    loss = criterion(run(x), y)
                run.backward(loss)
            result = run.update()

        Args:
            inputs: This rank's share of the global batch, as for `step`.
            target: What your loss compares the output with. It is split like the inputs.
        """
        self._require_own_loop()
        log = self._parts.log
        if log is not None:
            if not self._is_in_update():
                log.start()
            log.count(inputs)
        return self._own_loop.micro_batches(inputs, target)

    def autocast(self) -> AbstractContextManager[Any]:
        """Returns the context of the recipe's precision, for a loss that is computed outside the model."""
        return self._trainer.passes.dtypes.autocast(for_loss=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model under the recipe, and returns its output.

        A frozen model builds no graph, unless one of its inputs requires a gradient.

        Args:
            *args: The model's arguments, on the run's device.
            **kwargs: Its keyword arguments.
        """
        self._require_open()
        if self.optimizer is not None:
            return self._own_loop.call_model(args, kwargs)

        gathers_weights = self._trainer.lockstep.side is not None
        if gathers_weights:  # No step announces a frozen model's passes, so the call itself does.
            self._trainer.meet(Action.CALL)
        inputs_need_gradients = any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
        with torch.set_grad_enabled(torch.is_grad_enabled() and inputs_need_gradients):
            return self._trainer.passes.output(args, kwargs)

    def backward(self, loss: Tensor | Mapping[str, Tensor], count: Count | None = None) -> None:
        """Weights the current micro-batch's loss by its share of the global batch, and runs its backward pass.

        Args:
            loss: The micro-batch's own mean or sum, not divided by the number of micro-batches or ranks. It may be
                `{name: term}` if `apply_recipe` was given a `count_fn` that returns `{name: count}`.
            count: The number of items that the loss averaged, such as `mask.sum()`. Without it, and without a
                `count_fn`, that number is inferred from the loss's autograd graph.
        """
        self._require_own_loop()
        self._own_loop.backward(loss, count)

    def update(self) -> StepResult:
        """Ends an update of your own loop: unscales, clips, steps the optimizer and scheduler, and clears gradients.

        Returns:
            The same figures as `step`, over all batches since the last update.
        """
        self._require_own_loop()
        result = self._own_loop.update()
        if self._parts.log is not None:
            self._parts.log.finish(result)
        return result

    def evaluate(self, batches: Iterable[Any]) -> Evaluation:
        """Scores batches in evaluation mode and without gradients, and then puts the model's modes back.

        Args:
            batches: This rank's batches: `(inputs, target)` pairs, or inputs that hold their labels. The ranks may
                have different numbers of them.

        Returns:
            The loss and the metrics of all ranks' batches as if they were one, and the count of items.
        """
        self._require_idle("evaluate")
        if self._parts.captured is not None:
            self._parts.captured.graphs.make_room()
        result = evaluate(self._trainer, (_as_pair(batch) for batch in batches))
        if self._parts.log is not None:
            self._parts.log.validated(result)
        return result

    def state_dict(self, rank0_only: bool = False) -> dict[str, Any]:
        """Returns a copy of the full weights and the buffers on the CPU, with the original model's keys and ties.

        Args:
            rank0_only: Whether only the first rank keeps the copy. The others then get an empty dict, but still have
                to make the call.
        """
        self._require_idle("state_dict")
        self._trainer.meet(Action.STATE_DICT)
        is_first_rank = self._trainer.backend.mesh.all_ranks.rank == 0
        return self._parts.full_weights.state_dict(keep=is_first_rank or not rank0_only)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sets the weights and the buffers. The optimizer's state stays as it is.

        Args:
            state: What `state_dict` returned. A rank that passes an empty dict gets the first rank's.
        """
        self._require_idle("load_state_dict")
        self._trainer.meet(Action.LOAD_STATE_DICT)
        self._parts.saver.writer.wait()
        self._parts.full_weights.load(state)

    @contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        """A context that gives the model with its full weights, to read: for `generate`, an EMA or a deep copy.

        Every rank has to enter it. Inside, no rank waits for another, so they may generate different lengths.
        """
        self._require_idle("gathered")
        self._trainer.meet(Action.GATHERED)
        with self._parts.full_weights.gathered() as model:
            yield model

    def save(self, dir: str | os.PathLike[str], extra: Any = None, *, background: bool = False) -> None:
        """Writes a checkpoint of the weights, the optimizer, the scheduler, the loss scale and the random state.

        The checkpoint appears complete or not at all, and can be loaded under another recipe and number of ranks.

        Args:
            dir: The folder to write.
            extra: State of your own, such as the position in the data. `load` gives it back.
            background: Whether to return as soon as the state is copied, and write it in a thread. The next save,
                load or close waits for that.
        """
        self._require_idle("save")
        self._parts.saver.save(dir, extra, background)

    def load(self, dir: str | os.PathLike[str]) -> Any:
        """Continues from a checkpoint. Nothing changes if it does not fit this run.

        Args:
            dir: A checkpoint, or a folder of them, of which the newest intact one is taken.

        Returns:
            The `extra` that was saved with it.
        """
        self._require_open()
        saver = self._parts.saver
        saver.start_loading()
        return saver.load(open_checkpoint(dir, saver.world))

    def close(self) -> None:
        """Finishes logging and saving, and takes the recipe's patches off the model.

        Sharded weights stay sharded, so call `state_dict` first if you need them.
        """
        if self._is_closed:
            return
        self._is_closed = True
        try:
            if sys.exception() is None:  # After an error, the other ranks may never arrive.
                self._trainer.meet(Action.CLOSE)
                self._parts.saver.writer.wait()
        finally:
            self._trainer.backend.target.patches.__exit__(*sys.exc_info())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_in_update(self) -> bool:
        return self._trainer.updater.loss_counts is not None

    def _require_open(self) -> None:
        if self._is_closed:
            raise RecipeError("This run is closed. Use it inside its `with` block, or before run.close().")

    def _require_idle(self, call: str) -> None:
        self._require_open()
        if self._is_in_update():
            raise RecipeError(f"run.{call} was called in the middle of an update. Call run.update() first.")

    def _require_optimizer(self) -> None:
        if self.optimizer is None:
            raise RecipeError("This run has no optimizer, so its model is frozen. Call it, as in run(inputs).")

    def _require_own_loop(self) -> None:
        self._require_open()
        self._require_optimizer()
        if self._parts.captured is not None:
            raise RecipeError("cuda_graphs=step captures the whole update, so use run.step, or cuda_graphs=none.")
        if self._trainer.pipeline is not None:
            raise RecipeError("A pipeline's schedule orders the forward and backward passes, so use run.step.")
        if self._trainer.updater.needs_closure:
            raise RecipeError(
                f"{type(self.optimizer).__name__} runs the model several times an update, so use run.step."
            )


def save_runs(runs: Mapping[str, Run], dir: str | os.PathLike[str], extra: Any = None) -> None:
    """Writes several runs as one checkpoint, which appears complete or not at all. Every rank calls it.

    Args:
        runs: The runs by name, as in `{"generator": run, "critic": other_run}`. Each name becomes a subfolder.
        dir: The folder to write.
        extra: State of your own, which `load_runs` gives back.
    """
    savers = _savers_of(runs)
    for run in runs.values():
        run._require_idle("save")
    save_together(savers, dir, extra)


def load_runs(runs: Mapping[str, Run], dir: str | os.PathLike[str]) -> Any:
    """Continues several runs from one checkpoint. None of them changes unless all fit. Every rank calls it.

    Args:
        runs: The runs, by the names with which they were saved.
        dir: What `save_runs` wrote, or a folder of such checkpoints, of which the newest intact one is taken.

    Returns:
        The `extra` that was saved with it.
    """
    return load_together(_savers_of(runs), dir)


def _savers_of(runs: Mapping[str, Run]) -> dict[str, Saver]:
    if not isinstance(runs, Mapping) or not runs or not all(isinstance(run, Run) for run in runs.values()):
        raise RecipeError('Pass the runs by name, as in {"generator": run, "critic": other_run}.')
    return {name: run._parts.saver for name, run in runs.items()}


def _as_pair(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping | Tensor):
        return batch, None
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise RecipeError("run.evaluate takes batches that are (inputs, target) pairs, or mappings with their labels.")
    inputs, target = batch
    return inputs, target
