"""`task=export`: turns a checkpoint into files that transformers, PEFT, timm or plain PyTorch load.

models/exporters.py and models/adapters.py show what is written.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError

from optforge.checkpoint.folder import draft_of
from optforge.errors import RecipeError, TrainingStoppedError, first_line
from optforge.generation.continuations import stop_ids_of
from optforge.jobs.context import Context
from optforge.models.adapters import checksums, export_adapter, merge_adapters
from optforge.models.build import adapt, build_source
from optforge.models.exporters import export_full
from optforge.recipe.job import Job

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def run_task(context: Context) -> None:
    """Builds the trained model on the CPU, and writes it to `export.dir`."""
    job = context.job
    folder = Path(job.export.dir or context.folder / "export").expanduser().resolve()
    _check_can_export(job, folder)
    as_adapter = job.model.lora is not None and not job.export.merge

    checkpoint = context.stored_weights
    context.seed_model()
    bundle = build_source(job.model)
    published_checksums = checksums(bundle.model) if as_adapter else {}
    adapt(bundle, job.model, checkpoint, rounds_base=job.export.base == "trained")
    context.recall_training(bundle)
    if bundle.interface.tokenizer and bundle.interface.objective in ("causal", "seq2seq"):
        with suppress(RecipeError):  # Writing the tokenizer warns if it is missing.
            bundle.stop_ids = stop_ids_of(bundle, bundle.interface.tokenizer(), bundle.answers)
    if job.export.merge:
        merge_adapters(bundle)

    dtype = _DTYPES.get(job.export.dtype)  # `source` gives None.
    with _written_atomically(folder) as draft:
        if as_adapter:
            written = export_adapter(bundle, published_checksums, draft, folder, dtype)
        else:
            written = export_full(bundle, draft, dtype)

    paths = {kind: str(folder / name) for kind, name in written.items()}
    for kind, path in paths.items():
        context.say(f"{kind.capitalize()}: {path}")
    if "base" in paths:
        context.say("The adapter was trained on this base, which is not the published model. Keep the two together.")
    context.report(export=paths)


def _check_can_export(job: Job, folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RecipeError(f"export.dir={folder} is not empty. Give a new or an empty folder.")
    if job.export.merge and job.model.lora is None:
        raise RecipeError("export.merge folds in LoRA adapters, and this model has none. Drop export.merge.")
    if job.model.meta:
        raise RecipeError("task=export holds the whole model on the CPU. Use model.meta=false.")


@contextmanager
def _written_atomically(folder: Path) -> Iterator[Path]:
    """Gives a draft folder to write to, which becomes `folder` only if all goes well."""
    draft = draft_of(folder)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        draft.rename(folder)
    except (OSError, SafetensorError) as error:
        raise TrainingStoppedError(
            f"{folder} cannot be written: {first_line(error)}. Set another export.dir."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
