"""Holds the command line's fine-tunes of one saved model to a plain loop.

Every check trains, saves a checkpoint and exports it. It then loads the export with transformers or PEFT alone, and
compares that with the plain loop's weights. A check raises `Refused` if optforge says that it cannot do the job, and
`Mismatch` if it does the job wrongly.
"""

import functools
import json
from pathlib import Path
from typing import Any

import peft
import torch
from omegaconf import OmegaConf
from torch import Tensor

from benchmarks.architectures import plain_loop
from optforge.launch.run_job import run_job
from optforge.recipe.loading import compose_config
from optforge.reporting.results import Origin
from optforge.techniques.huggingface import has_reversible_layers

# The distance from the plain loop's weights, as a share of how far those have moved.
_TOLERANCE = 1e-3
_TOLERANCE_OF_ONE_WEIGHT = 2e-2
_ROUNDING = 2e-7  # An element may be off by this much however little it has moved.
_TRAINING = (
    "optimizer=sgd",
    f"optimizer.lr={plain_loop.LEARNING_RATE}",
    f"steps={plain_loop.STEPS}",
    "schedule=constant",
    "schedule.warmup=0",
    "clip_norm=null",
    "precision=fp32",
    "data.val_fraction=0",
)
_SCRATCH = "/scratch-folder"  # This stands for the real folder while a config is composed.

Weights = dict[str, Tensor]


class Refused(Exception):
    """optforge has refused a job, with this cause."""


class Mismatch(Exception):
    """A job has failed, or its result is not the plain loop's."""


class Checks:
    """The checks of the model in the folder `published`, which `auto_class` loads. They write into `scratch`.

    Each returns the "applied" of its job's results.json.
    """

    def __init__(self, published: Path, auto_class: Any, scratch: Path) -> None:
        self.published = published
        self.auto_class = auto_class
        self.scratch = scratch
        self.records = scratch / "records.jsonl"
        self.jobs = 0
        plain_loop.write_records(self.records)

    def default(self) -> dict[str, Any]:
        """Fine-tunes every weight, on one batch of records of different lengths."""
        return self._full_fine_tune(f"batch_size={len(plain_loop.RECORDS)}")

    def packed(self) -> dict[str, Any]:
        """Does the same with all the records packed into one row."""
        return self._full_fine_tune("data.pack=true", "seq_len=160", "batch_size=1")

    def qlora(self) -> dict[str, Any]:
        """Trains QLoRA with every block checkpointed, and loads both the adapter and the merged model."""
        recipe = ("model.lora=8", "quantization=nf4", "checkpointing=full", f"batch_size={len(plain_loop.RECORDS)}")
        results = self._train(*recipe, "save.every=1", "save.keep=null")
        last = Path(results["checkpoints"]["last"])
        first = min(last.parent.glob("step-*"))
        if not results["applied"]["layers_quantized"] or not results["applied"]["blocks_checkpointed"]:
            raise Mismatch("No layer was quantized, or no block was checkpointed.")

        # B starts at zero, so the first step leaves A as it began. The first checkpoint thus gives the whole start.
        start = self._export(first, "export.base=trained")
        plain = peft.PeftModel.from_pretrained(self._load(start / "base"), start / "adapter", is_trainable=True)
        if has_reversible_layers(plain):
            plain.enable_input_require_grads()  # They get no gradients without it.
        with torch.no_grad():
            for name, weight in plain.named_parameters():
                if "lora_B" in name:
                    weight.zero_()
        start_weights = _trained_weights(plain)
        plain_loop.train_plainly(plain)

        adapted = peft.PeftModel.from_pretrained(self._load(self.published), self._export(last) / "adapter")
        _compare_weights(dict(adapted.named_parameters()), _trained_weights(plain), start_weights)
        merged = self._load(self._export(last, "export.merge=true", "export.base=trained") / "pretrained")
        _compare_logits(merged, plain)
        return results["applied"]

    def _full_fine_tune(self, *overrides: str) -> dict[str, Any]:
        results = self._train(*overrides)
        exported = self._load(self._export(results["checkpoints"]["last"]) / "pretrained")
        plain = self._load(self.published)
        if type(exported) is not type(plain):
            raise Mismatch(f"The export is a {type(exported).__name__}, and its source a {type(plain).__name__}.")
        start_weights = _trained_weights(plain)
        plain_loop.train_plainly(plain)
        _compare_weights(dict(exported.named_parameters()), _trained_weights(plain), start_weights)
        return results["applied"]

    def _train(self, *overrides: str) -> dict[str, Any]:
        model = ("model=hf", f"model.name={self.published}")
        return self._job(*model, "data=text", f"data.path={self.records}", *_TRAINING, *overrides)

    def _export(self, checkpoint: Path | str, *overrides: str) -> Path:
        folder = self.scratch / f"export-{self.jobs}"
        self._job("task=export", f"model.weights={checkpoint}", f"export.dir={folder}", *overrides)
        return folder

    def _job(self, *overrides: str) -> dict[str, Any]:
        folder = self.scratch / f"job-{self.jobs}"
        folder.mkdir()
        self.jobs += 1
        anywhere = tuple(override.replace(str(self.scratch), _SCRATCH) for override in overrides)
        config = json.loads(_composed(anywhere).replace(_SCRATCH, str(self.scratch)))
        run_job({**config, "choices": {}}, folder, Origin(list(overrides)))
        results = json.loads((folder / "results.json").read_text())
        if results["status"] == "refused":
            raise Refused(results["reason"])
        if results["status"] != "ok":
            raise Mismatch(f"{results['reason']}\n{(folder / 'rank0.log').read_text()}")
        return results

    def _load(self, folder: Path) -> Any:
        model, report = self.auto_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        if report["missing_keys"] and folder != self.published:
            raise Mismatch(f"The export lacks {min(report['missing_keys'])}.")
        return model


@functools.cache
def _composed(overrides: tuple[str, ...]) -> str:
    """Returns a job's config as JSON. Hydra takes as long as a tiny model's job does, so each is composed once."""
    return json.dumps(OmegaConf.to_container(compose_config("config", ["logger=none", *overrides]), resolve=True))


def _trained_weights(model: Any) -> Weights:
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


@torch.no_grad()
def _compare_weights(ours: Weights, plain: Weights, start: Weights) -> None:
    errors = {name: (ours[name] - plain[name]).norm() for name in plain}
    moves = {name: (plain[name] - start[name]).norm() for name in plain}
    share = torch.stack(list(errors.values())).norm() / torch.stack(list(moves.values())).norm()
    if not share <= _TOLERANCE:
        raise Mismatch(f"The update is {share:.2%} off the plain loop's, most of all in {max(errors, key=errors.get)}.")
    for name, error in errors.items():
        if error > _TOLERANCE_OF_ONE_WEIGHT * moves[name] + _ROUNDING * plain[name].numel() ** 0.5:
            raise Mismatch(f"The update of {name} is {error / moves[name]:.2%} off the plain loop's.")


@torch.no_grad()
def _compare_logits(merged: Any, plain: Any) -> None:
    """The merged model has to be far nearer to the adapted model than the base is."""
    record = plain_loop.RECORDS[1]
    found, _ = plain_loop.answer_logits(merged.eval(), record)
    wanted, _ = plain_loop.answer_logits(plain.eval(), record)
    with plain.disable_adapter():
        unadapted, _ = plain_loop.answer_logits(plain, record)
    share = (found - wanted).norm() / (unadapted - wanted).norm()
    if not share <= _TOLERANCE_OF_ONE_WEIGHT:
        raise Mismatch(f"The merged model's logits are off by {share:.2%} of the adapter's effect.")
