"""What goes into a checkpoint of a run, and how it comes back."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optforge.checkpoint.module_state import ModuleState
from optforge.checkpoint.reader import MODEL, Checkpoint
from optforge.checkpoint.unpickling import pack
from optforge.checkpoint.writer import Contents, Writer
from optforge.errors import TrainingStoppedError
from optforge.parallel.lockstep import Action
from optforge.runtime.randomness import random_state, set_random_state
from optforge.training.optimizer_state import OptimizerState
from optforge.training.trainer import Trainer

_OUTSIDE = "outside."  # trained beside the model, as a criterion's weights are


class Saver:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.backend, self.updater = trainer, trainer.backend, trainer.updater
        self.world = trainer.backend.mesh.all_ranks
        self.writer = Writer(self.world)

    def save(
        self,
        folder: str | os.PathLike[str],
        extra: Any,
        background: bool,
        notes: dict[str, Any] | None = None,
        then: Callable[[], None] | None = None,
    ) -> None:
        self.trainer.meet(Action.SAVE)
        self.writer.wait()
        folder = self.world.broadcast(Path(folder).expanduser().resolve())
        self.check_finite()
        module, tensors = self._tensors()
        shards, optimizer = self._optimizer(tensors).collect()
        shards |= {key: self.backend.shard_of(tensor) for key, tensor in tensors.items()}
        files: dict[str, bytes] = {}

        def pack_files() -> None:
            own = {"extra": extra, "random": random_state(self.world.device), "backend": self.backend.own_state()}
            files[f"rank{self.world.rank}.pt"] = pack(own, "`extra`")
            if self.world.rank == 0:
                state = {"optimizer": optimizer, "objects": module.objects, **self.updater.state()}
                files["state.pt"] = pack(state, "The state of the optimizer, the scheduler or the model")

        self.world.on_each(pack_files)
        aliases = {MODEL + alias: MODEL + key for alias, key in module.aliases.items()}
        facts = {"step": self.updater.steps, "aliases": aliases, "notes": notes or {}}
        self.writer.write(folder, Contents(shards, files, facts), background, then)

    def load(self, checkpoint: Checkpoint) -> Any:
        """Returns `extra`. Nothing changes until everything is known to fit."""
        module, tensors = self._tensors()
        shards = {key: self.backend.shard_of(tensor) for key, tensor in tensors.items()}
        optimizer = self._optimizer(tensors)
        same_ranks = checkpoint.manifest["ranks"] == self.world.size
        has_own = self.world.rank < checkpoint.manifest["ranks"]
        own: dict[str, Any] = {}

        def check() -> None:
            module.check_fits(checkpoint, {key: shards[MODEL + key] for key in module.tensors})
            outside = {key.removeprefix(_OUTSIDE): s.shape for key, s in shards.items() if key.startswith(_OUTSIDE)}
            checkpoint.check_fits(outside, _OUTSIDE)
            optimizer.check_fits(checkpoint)
            self.updater.check_fits(checkpoint.state, checkpoint.folder)
            own.update(checkpoint.own_state(self.world.rank if has_own else 0))
            own["extra"] = own["extra"] if same_ranks else checkpoint.own_state(0)["extra"]
            checkpoint.reader.read_metadata()

        def read() -> None:
            checkpoint.read_into(shards)
            module.load_objects(self.backend.model, checkpoint)
            self.backend.weights_loaded()
            optimizer.load(checkpoint)

        self.world.on_each(check)
        self.world.on_each(read)
        self.updater.set_state(checkpoint.state)
        self.backend.set_own_state(own["backend"] if same_ranks else {})
        if has_own:  # a further rank keeps its own, or it would draw the same dropout as the first
            set_random_state(own["random"], self.world.device)
        return own["extra"]

    def check_finite(self, squares_too: bool = False) -> None:
        """Minus infinity is let through: it may be a mask. A weight whose square overflows gives no finite output."""
        self.backend.release()
        limit = math.sqrt(torch.finfo(torch.float32).max) if squares_too else math.inf

        def check() -> None:
            for name, weight in self.backend.model.named_parameters():
                values = self.backend.shard_of(weight).values
                is_trained = weight.requires_grad and values.is_floating_point() and values.numel()
                if is_trained and not values.max().item() < limit:
                    state = "has diverged" if values.isfinite().all() else "is not finite"
                    raise TrainingStoppedError(
                        f"{name} {state} after step {self.updater.steps}, so it is not saved, and the earlier "
                        "checkpoints are untouched. Use a lower learning rate, clip_norm or a wider precision."
                    )

        self.world.on_each(check)

    def _tensors(self) -> tuple[ModuleState, dict[str, Tensor]]:
        self.backend.release()
        module = ModuleState.of(self.backend.model)
        tensors = {MODEL + key: tensor for key, tensor in module.tensors.items()}
        return module, tensors | {f"{_OUTSIDE}{n}": tensor for n, tensor in enumerate(self.backend.placement.outside)}

    def _optimizer(self, tensors: dict[str, Tensor]) -> OptimizerState:
        return OptimizerState(self.backend, {tensor: key for key, tensor in tensors.items()})
