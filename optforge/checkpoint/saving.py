"""Decides what goes into a checkpoint of a run, and brings it back.

A checkpoint holds the weights of the plain model, so that any run can read it. A quantized weight is usually left out,
with the other published frozen weights. If it has to be stored, it is stored decoded, and encoded again on loading.
"""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from optforge.checkpoint import folder as on_disk
from optforge.checkpoint.base_weights import BaseWeight
from optforge.checkpoint.module_state import ModuleState
from optforge.checkpoint.optimizer_state import OptimizerState
from optforge.checkpoint.reader import MODEL, Checkpoint
from optforge.checkpoint.unpickling import dump_plain_data
from optforge.checkpoint.writer import Contents, Writer
from optforge.errors import TrainingStoppedError
from optforge.kernels.quantize import QuantizedLayout
from optforge.parallel.backend import Backend
from optforge.parallel.full_tensors import shard_of
from optforge.parallel.shapes import Shape
from optforge.parallel.shards import Shard
from optforge.parallel.sync.lockstep import Action
from optforge.runtime.randomness import random_state, set_random_state
from optforge.techniques.huggingface import without_peft_wrappers

_OUTSIDE = "outside."  # The prefix of the keys of what is trained beside the model, such as a criterion's weights.


class UpdateState(Protocol):
    """The part of a checkpoint that the update owns: the count of steps, the scheduler and the loss scale."""

    steps: int

    def state(self) -> dict[str, Any]:
        """Returns its entries for state.pt."""

    def check_fits(self, state: dict[str, Any], source: object) -> None:
        """Refuses a state that it cannot take. The message names `source`."""

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes its entries from the contents of state.pt."""


@dataclass(frozen=True)
class _RunTensors:
    """What this rank holds of a run.

    Attributes:
        module: The model's state dict.
        model: The shard of each of its tensors, by the key in the state dict.
        outside: The shard of each tensor beside the model, by its number.
        optimizer: The optimizer's state.
    """

    module: ModuleState
    model: dict[str, Shard]
    outside: dict[str, Shard]
    optimizer: OptimizerState


class _FrozenWeights(NamedTuple):
    """What identifies the run's frozen weights, by name."""

    fingerprints: dict[str, int]
    checksums: dict[str, int | None]


class Saver:
    """Saves and loads one run. All ranks have to call each method together.

    Args:
        backend: The run's back end.
        updater: The owner of the steps, the scheduler and the loss scale.
        announce: Tells the other ranks that this one is about to save or load, and waits for them.

    Attributes:
        left_out: The names of the frozen weights that checkpoints leave out. A run knows only that of its quantized
            weights, while a job sets it to all that it has loaded from published files.
        origin: Where those weights come from, as the fields `name` and `files` of `Base`. A job sets it.
    """

    def __init__(self, backend: Backend, updater: UpdateState, announce: Callable[[Action], None]) -> None:
        self.backend = backend
        self.updater = updater
        self.announce = announce
        self.world = backend.mesh.all_ranks
        self.writer = Writer(self.world)
        self.quantized_layouts: dict[str, QuantizedLayout] = backend.target.quantized
        self.left_out = set(self.quantized_layouts)
        self.origin: dict[str, str | None] = {"name": None}
        self._inherited_checksums: dict[str, int | None] = {}

    def inherit_checksums(self, checkpoint: Checkpoint | None) -> None:
        """Keeps the base's checksums from the checkpoint whose weights the model came with.

        The model's frozen weights were then rounded as in that training, and no longer have the published checksums.
        """
        weights = checkpoint.base.weights if checkpoint else {}
        self._inherited_checksums = {without_peft_wrappers(key): each.get("checksum") for key, each in weights.items()}

    def optimizer_state(self) -> OptimizerState:
        """Returns the optimizer's state, for a trainer that stores it in its own way."""
        return self._run_tensors().optimizer

    # Saving.

    def save(
        self,
        folder: str | os.PathLike[str],
        extra: Any,
        background: bool,
        notes: dict[str, Any] | None = None,
        then: Callable[[], None] | None = None,
    ) -> None:
        """Writes a checkpoint.

        Args:
            folder: Where it goes. The first rank's counts.
            extra: Plain data of this rank's own, which `load` returns.
            background: Whether to return once the tensors are copied to the host, and write them in a thread.
            notes: What goes into the manifest under "notes".
            then: Runs on the first rank once the checkpoint is there.
        """
        self.announce(Action.SAVE)
        self.writer.wait()
        path = self.world.broadcast(Path(folder).expanduser().resolve())
        self.check_finite()

        run = self._run_tensors()
        shards, optimizer_state = run.optimizer.collect()
        base_weights = self._describe_base(run)
        for key, shard in run.model.items():
            if key in base_weights:
                continue
            layout = self.quantized_layouts.get(key)
            shards[MODEL + key] = _with_decoded_rows(shard, layout.decode(shard.values).cpu()) if layout else shard
        for key, shard in run.outside.items():
            shards[_OUTSIDE + key] = shard

        files: dict[str, bytes] = {}
        self.world.on_each(lambda: files.update(self._own_files(run, optimizer_state, extra)))

        aliases = {MODEL + alias: MODEL + key for alias, key in run.module.aliases.items() if key not in base_weights}
        quantization = self.backend.target.recipe.quantization.name
        manifest = {
            "step": self.updater.steps,
            "aliases": aliases,
            "notes": notes or {},
            "base": {**self.origin, "quantization": quantization, "weights": base_weights},
        }
        self.writer.write(path, Contents(shards, files, manifest), background, then)

    def check_finite(self, squares_too: bool = False) -> None:
        """Stops the training if a trained weight is NaN or infinite. Minus infinity passes, since it may be a mask.

        With `squares_too` it also stops at a weight whose square overflows, which can give no finite output.
        """
        self.backend.release()
        limit = math.sqrt(torch.finfo(torch.float32).max) if squares_too else math.inf

        def check() -> None:
            for name, weight in self.backend.model.named_parameters():
                values = self.backend.own_shard(weight).values
                if not (weight.requires_grad and values.is_floating_point() and values.numel()):
                    continue
                largest = values.max().item()
                if math.isnan(largest) or largest >= limit:
                    problem = "has diverged" if values.isfinite().all() else "is not finite"
                    raise TrainingStoppedError(
                        f"{name} {problem} after step {self.updater.steps}, so it is not saved, and the earlier "
                        "checkpoints are untouched. Use a lower learning rate, clip_norm or a wider precision."
                    )

        self.world.on_each(check)

    def _own_files(self, run: _RunTensors, optimizer_state: dict[str, Any], extra: Any) -> dict[str, bytes]:
        """Returns the contents of the files that this rank writes beside its shards, by name."""
        own_state = {"extra": extra, "random": random_state(self.world.device), "backend": self.backend.own_state()}
        files = {on_disk.rank_file(self.world.rank): dump_plain_data(own_state, "`extra`")}
        if self.world.rank == 0:
            state = {"optimizer": optimizer_state, "objects": run.module.objects, **self.updater.state()}
            if self.backend.model_parallel:
                state["dropout_seed"] = self.backend.model_parallel.seed
            files[on_disk.STATE_FILE] = dump_plain_data(state, "The state of the optimizer, the scheduler or the model")
        return files

    def _describe_base(self, run: _RunTensors) -> dict[str, BaseWeight]:
        """Returns the manifest's entries for the weights that are left out."""
        frozen = self._frozen_weights()
        base: dict[str, BaseWeight] = {}
        for key, shard in run.model.items():
            if key in self.left_out and key in frozen.fingerprints:
                layout = self.quantized_layouts.get(key)
                base[key] = {
                    "shape": self._plain_shape(key, shard),
                    "fingerprint": frozen.fingerprints[key],
                    "checksum": frozen.checksums[key],
                    "bits": layout.bits if layout else None,
                }
        for alias, key in run.module.aliases.items():
            if key in base:
                base[alias] = base[key]
        return base

    # Loading.

    def start_loading(self) -> None:
        """Waits for the other ranks, and for a save in the background. Call it before a checkpoint is opened."""
        self.announce(Action.LOAD)
        self.writer.wait()

    def load(self, checkpoint: Checkpoint) -> Any:
        """Checks and loads the checkpoint, and returns its `extra`."""
        load = self.checked(checkpoint)
        return load()

    def checked(self, checkpoint: Checkpoint) -> Callable[[], Any]:
        """Refuses a checkpoint that does not fit, and changes nothing. Returns the function that loads it."""
        run = self._run_tensors()
        frozen = self._frozen_weights()
        own_state: dict[str, Any] = {}

        def check() -> None:
            self._check_fits(checkpoint, run, frozen)
            own_state.update(self._read_own_state(checkpoint))
            checkpoint.reader.read_metadata()

        self.world.on_each(check)
        return functools.partial(self._load_checked, checkpoint, run, own_state)

    def _check_fits(self, checkpoint: Checkpoint, run: _RunTensors, frozen: _FrozenWeights) -> None:
        run.module.check_fits(checkpoint, {key: self._plain_shape(key, shard) for key, shard in run.model.items()})
        checkpoint.check_fits({key: shard.shape for key, shard in run.outside.items()}, _OUTSIDE)
        run.optimizer.check_fits(checkpoint)
        self.updater.check_fits(checkpoint.state, checkpoint.folder)
        for key in checkpoint.base.weights:
            name = run.module.aliases.get(key, key)
            checkpoint.base.check(key, frozen.fingerprints.get(name), frozen.checksums.get(name))

    def _read_own_state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Returns this rank's "extra", "backend" and "random", as far as they apply to this number of ranks."""
        stored_ranks = checkpoint.manifest["ranks"]
        if stored_ranks == self.world.size:
            return checkpoint.own_state(self.world.rank)
        state = {"extra": checkpoint.own_state(0)["extra"], "backend": {}}
        # A further rank keeps its own random state, or it would draw the same dropout as the first.
        if self.world.rank < stored_ranks:
            state["random"] = checkpoint.own_state(self.world.rank)["random"]
        return state

    def _load_checked(self, checkpoint: Checkpoint, run: _RunTensors, own_state: dict[str, Any]) -> Any:
        self.world.on_each(lambda: self._read_tensors(checkpoint, run))
        self.left_out &= checkpoint.base.weights.keys()  # The other frozen weights now have the checkpoint's values.
        self.updater.set_state(checkpoint.state)
        model_parallel = self.backend.model_parallel
        if model_parallel and "dropout_seed" in checkpoint.state:
            model_parallel.seed = checkpoint.state["dropout_seed"]
        self.backend.set_own_state(own_state["backend"])
        if "random" in own_state:
            set_random_state(own_state["random"], self.world.device)
        return own_state["extra"]

    def _read_tensors(self, checkpoint: Checkpoint, run: _RunTensors) -> None:
        in_place = {}
        for key, shard in run.model.items():
            if key in checkpoint.base.weights:
                continue
            if key in self.quantized_layouts:
                self._read_quantized(checkpoint, key, shard)
            else:
                in_place[MODEL + key] = shard
        for key, shard in run.outside.items():
            in_place[_OUTSIDE + key] = shard
        checkpoint.read_into(in_place)
        run.module.load_objects(self.backend.model, checkpoint)
        self.backend.weights_loaded()
        run.optimizer.load(checkpoint)

    def _read_quantized(self, checkpoint: Checkpoint, key: str, shard: Shard) -> None:
        """Reads this rank's rows of one weight into a buffer on the host, and encodes them."""
        layout = self.quantized_layouts[key]
        rows = torch.empty(*shard.values.shape[:-1], layout.columns, dtype=layout.dtype, device="cpu")
        checkpoint.read_into({MODEL + key: _with_decoded_rows(shard, rows)})
        shard.values.copy_(layout.encode(rows, self.world.device))

    # What both directions need.

    def _run_tensors(self) -> _RunTensors:
        backend = self.backend
        backend.release()
        module = ModuleState.of(backend.model)
        outside = {str(number): tensor for number, tensor in enumerate(backend.placement.outside)}
        keys = {tensor: MODEL + key for key, tensor in module.tensors.items()}
        keys |= {tensor: _OUTSIDE + key for key, tensor in outside.items()}
        return _RunTensors(
            module,
            model={key: shard_of(backend, tensor) for key, tensor in module.tensors.items()},
            outside={key: shard_of(backend, tensor) for key, tensor in outside.items()},
            optimizer=OptimizerState(backend, keys),
        )

    def _frozen_weights(self) -> _FrozenWeights:
        """Merges what all ranks know, since a pipeline's stage has placed only its own weights."""
        placement = self.backend.placement
        own = (placement.fingerprints, placement.checksums)
        frozen = _FrozenWeights({}, {})
        for fingerprints, checksums in reversed(self.world.gather(own)):  # The first rank's come last, and so count.
            frozen.fingerprints.update(fingerprints)
            for name, checksum in checksums.items():
                frozen.checksums[name] = self._inherited_checksums.get(without_peft_wrappers(name), checksum)
        return frozen

    def _plain_shape(self, key: str, shard: Shard) -> Shape:
        """Returns the full shape in the plain model. A quantized weight has its rows, but bytes for columns."""
        layout = self.quantized_layouts.get(key)
        return (*shard.shape[:-1], layout.columns) if layout else tuple(shard.shape)


def _with_decoded_rows(quantized: Shard, rows: Tensor) -> Shard:
    """Describes `rows` as the part of the plain weight that corresponds to this shard of the quantized one."""
    columns = rows.shape[-1]
    boxes = tuple((offsets, (*sizes[:-1], columns)) for offsets, sizes in quantized.boxes)
    return Shard(rows, torch.Size([*quantized.shape[:-1], columns]), boxes)
