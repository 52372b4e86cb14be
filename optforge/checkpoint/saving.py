"""What goes into a checkpoint of a run, and how it comes back."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from optforge.checkpoint.module_state import ModuleState
from optforge.checkpoint.optimizer_state import OptimizerState
from optforge.checkpoint.reader import MODEL, Checkpoint
from optforge.checkpoint.unpickling import pack
from optforge.checkpoint.writer import Contents, Writer
from optforge.errors import TrainingStoppedError
from optforge.parallel.backend import Backend
from optforge.parallel.shards import Shard
from optforge.parallel.sync.lockstep import Action
from optforge.runtime.randomness import random_state, set_random_state
from optforge.techniques.huggingface import without_peft_wrappers
from optforge.techniques.quantization.quantized_weights import QuantizedLayout

_OUTSIDE = "outside."  # trained beside the model, as a criterion's weights are


class UpdateState(Protocol):
    """The part of a checkpoint that the update owns: the count of steps, the scheduler and the loss scale."""

    steps: int

    def state(self) -> dict[str, Any]: ...

    def check_fits(self, state: dict[str, Any], source: object) -> None: ...

    def set_state(self, state: dict[str, Any]) -> None: ...


class Saver:
    def __init__(self, backend: Backend, updater: UpdateState, announce: Callable[[Action], None]) -> None:
        """`announce` tells the other ranks that this one is about to save or load, and waits for them."""
        self.backend = backend
        self.updater = updater
        self.announce = announce
        self.world = backend.mesh.all_ranks
        self.writer = Writer(self.world)
        self.quantized_layouts: dict[str, QuantizedLayout] = self.backend.target.quantized
        # The frozen weights that are left out, and where they come from. A job knows more of that than a run does.
        self.left_out = set(self.quantized_layouts)
        self.origin: dict[str, str | None] = {"name": None}
        self._inherited: dict[str, int | None] = {}

    def inherit_checksums(self, checkpoint: Checkpoint | None) -> None:
        """For a model that came with that checkpoint's weights, whose quantized base is no longer the published one."""
        weights = checkpoint.base.weights if checkpoint else {}
        self._inherited = {without_peft_wrappers(key): facts.get("checksum") for key, facts in weights.items()}

    def save(
        self,
        folder: str | os.PathLike[str],
        extra: Any,
        background: bool,
        notes: dict[str, Any] | None = None,
        then: Callable[[], None] | None = None,
    ) -> None:
        self.announce(Action.SAVE)
        self.writer.wait()
        folder = self.world.broadcast(Path(folder).expanduser().resolve())
        self.check_finite()
        module, tensors = self._tensors()
        shards, optimizer = self._optimizer(tensors).collect()
        own = {key: self.backend.shard_of(tensor) for key, tensor in tensors.items()}
        base = self._describe_base(module, own)
        shards |= {key: self._unpacked(key, s) for key, s in own.items() if key.removeprefix(MODEL) not in base}
        files: dict[str, bytes] = {}

        def pack_files() -> None:
            mine = {"extra": extra, "random": random_state(self.world.device), "backend": self.backend.own_state()}
            files[f"rank{self.world.rank}.pt"] = pack(mine, "`extra`")
            if self.world.rank == 0:
                state = {"optimizer": optimizer, "objects": module.objects, **self.updater.state()}
                state |= {"dropout_seed": self.backend.sharing.seed} if self.backend.sharing else {}
                files["state.pt"] = pack(state, "The state of the optimizer, the scheduler or the model")

        self.world.on_each(pack_files)
        aliases = {MODEL + alias: MODEL + key for alias, key in module.aliases.items() if key not in base}
        facts = {"step": self.updater.steps, "aliases": aliases, "notes": notes or {}}
        facts["base"] = self.origin | {"quantization": self.backend.recipe.quantization.name, "weights": base}
        self.writer.write(folder, Contents(shards, files, facts), background, then)

    def start_loading(self) -> None:
        self.announce(Action.LOAD)
        self.writer.wait()

    def load(self, checkpoint: Checkpoint) -> Any:
        """Returns `extra`."""
        return self.checked(checkpoint)()

    def checked(self, checkpoint: Checkpoint) -> Callable[[], Any]:
        """Returns what loads it. Nothing changes until everything is known to fit."""
        module, tensors = self._tensors()
        shards = {key: self.backend.shard_of(tensor) for key, tensor in tensors.items()}
        optimizer = self._optimizer(tensors)
        same_ranks = checkpoint.manifest["ranks"] == self.world.size
        has_own = self.world.rank < checkpoint.manifest["ranks"]
        own: dict[str, Any] = {}
        fingerprints, checksums = self._fingerprints()

        def check() -> None:
            module.check_fits(checkpoint, {key: self._shape(key, shards[MODEL + key]) for key in module.tensors})
            outside = {key.removeprefix(_OUTSIDE): s.shape for key, s in shards.items() if key.startswith(_OUTSIDE)}
            checkpoint.check_fits(outside, _OUTSIDE)
            optimizer.check_fits(checkpoint)
            self.updater.check_fits(checkpoint.state, checkpoint.folder)
            for key in checkpoint.base.weights:
                name = module.aliases.get(key, key)
                checkpoint.base.check(key, fingerprints.get(name), checksums.get(name))
            own.update(checkpoint.own_state(self.world.rank if has_own else 0))
            own["extra"] = own["extra"] if same_ranks else checkpoint.own_state(0)["extra"]
            checkpoint.reader.read_metadata()

        def read() -> None:
            stored = {key: s for key, s in shards.items() if key.removeprefix(MODEL) not in checkpoint.base.weights}
            for name, packing in self.quantized_layouts.items():
                if packed := stored.pop(MODEL + name, None):
                    rows = self._unpacked(MODEL + name, packed)
                    checkpoint.read_into({MODEL + name: rows})
                    packed.values.copy_(packing.encode(rows.values, self.world.device))
            checkpoint.read_into(stored)
            module.load_objects(self.backend.model, checkpoint)
            self.backend.weights_loaded()
            optimizer.load(checkpoint)

        def load() -> Any:
            self.world.on_each(read)
            self.left_out &= checkpoint.base.weights.keys()  # the others now have the checkpoint's values
            self.updater.set_state(checkpoint.state)
            if self.backend.sharing:
                self.backend.sharing.seed = checkpoint.state.get("dropout_seed", self.backend.sharing.seed)
            self.backend.set_own_state(own["backend"] if same_ranks else {})
            if has_own:  # a further rank keeps its own, or it would draw the same dropout as the first
                set_random_state(own["random"], self.world.device)
            return own["extra"]

        self.world.on_each(check)
        return load

    def optimizer_state(self) -> OptimizerState:
        return self._optimizer(self._tensors()[1])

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

    def _describe_base(self, module: ModuleState, shards: dict[str, Shard]) -> dict[str, Any]:
        fingerprints, checksums = self._fingerprints()
        base = {
            key: {
                "shape": self._shape(key, shards[MODEL + key]),
                "fingerprint": fingerprints[key],
                "checksum": checksums[key],
                "bits": self.quantized_layouts[key].bits if key in self.quantized_layouts else None,
            }
            for key in module.tensors
            if key in self.left_out and key in fingerprints
        }
        return base | {alias: base[key] for alias, key in module.aliases.items() if key in base}

    def _fingerprints(self) -> tuple[dict[str, int], dict[str, int | None]]:
        """And the checksums. A pipeline's stage has seen only its own weights."""
        placement = self.backend.placement
        fingerprints: dict[str, int] = {}
        checksums: dict[str, int | None] = {}
        for own_fingerprints, own_checksums in reversed(
            self.world.gather((placement.fingerprints, placement.checksums))
        ):
            fingerprints |= own_fingerprints
            checksums |= own_checksums
        return fingerprints, {
            key: self._inherited.get(without_peft_wrappers(key), own) for key, own in checksums.items()
        }

    def _shape(self, key: str, shard: Shard) -> tuple[int, ...]:
        return (
            (shard.shape[0], self.quantized_layouts[key].columns)
            if key in self.quantized_layouts
            else tuple(shard.shape)
        )

    def _unpacked(self, key: str, shard: Shard) -> Shard:
        """A checkpoint holds no packed weight, so that any run can read it."""
        if not (packing := self.quantized_layouts.get(key := key.removeprefix(MODEL))):
            return shard
        boxes = tuple((offsets, (rows, packing.columns)) for offsets, (rows, _) in shard.boxes)
        return Shard(packing.decode(shard.values).cpu(), torch.Size(self._shape(key, shard)), boxes)

    def _tensors(self) -> tuple[ModuleState, dict[str, Tensor]]:
        self.backend.release()
        module = ModuleState.of(self.backend.model)
        tensors = {MODEL + key: tensor for key, tensor in module.tensors.items()}
        return module, tensors | {f"{_OUTSIDE}{n}": tensor for n, tensor in enumerate(self.backend.placement.outside)}

    def _optimizer(self, tensors: dict[str, Tensor]) -> OptimizerState:
        return OptimizerState(self.backend, {tensor: key for key, tensor in tensors.items()})
