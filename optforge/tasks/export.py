"""task=export."""

import shutil
from contextlib import suppress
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

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def run_task(context: Context) -> None:
    job = context.job
    folder = Path(job.export.dir or context.folder / "export").expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RecipeError(f"export.dir={folder} is not empty. Give a new or an empty folder.")
    if job.export.merge and job.model.lora is None:
        raise RecipeError("export.merge folds in LoRA adapters, and this model has none. Drop export.merge.")
    if job.model.meta:
        raise RecipeError("task=export holds the whole model on the CPU. Use model.meta=false.")
    checkpoint, as_adapter = context.stored_weights, job.model.lora is not None and not job.export.merge
    context.seed_model()
    bundle = build_source(job.model)
    source = checksums(bundle.model) if as_adapter else {}
    adapt(bundle, job.model, checkpoint, rounds_base=job.export.base == "trained")
    context.recall_training(bundle)
    if bundle.interface.tokenizer and bundle.interface.objective in ("causal", "seq2seq"):
        with suppress(RecipeError):  # a missing tokenizer is told as it is written
            bundle.stop_ids = stop_ids_of(bundle, bundle.interface.tokenizer(), bundle.answers)
    if job.export.merge:
        merge_adapters(bundle)
    draft, dtype = draft_of(folder), _DTYPES.get(job.export.dtype)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        written = (
            export_adapter(bundle, source, draft, folder, dtype) if as_adapter else export_full(bundle, draft, dtype)
        )
        draft.rename(folder)
    except (OSError, SafetensorError) as error:
        raise TrainingStoppedError(
            f"{folder} cannot be written: {first_line(error)}. Set another export.dir."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    paths = {kind: str(folder / name) for kind, name in written.items()}
    for kind, path in paths.items():
        context.say(f"{kind.capitalize()}: {path}")
    if "base" in paths:
        context.say("The adapter was trained on this base, which is not the published model. Keep the two together.")
    context.report(export=paths)
