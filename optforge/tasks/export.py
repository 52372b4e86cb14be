"""task=export."""

import shutil
from pathlib import Path

from safetensors import SafetensorError

from optforge.errors import RecipeError, TrainingStoppedError, first_line
from optforge.models.export import export_model
from optforge.storage.folder import draft_of
from optforge.tasks.context import Context


def run_task(context: Context) -> None:
    job = context.job
    folder = Path(job.export.dir or context.folder / "export").expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RecipeError(f"export.dir={folder} is not empty. Give a new or an empty folder.")
    if job.export.merge and job.model.lora is None:
        raise RecipeError("export.merge folds in LoRA adapters. Give the run's model.lora too, or drop export.merge.")
    if job.model.meta:
        raise RecipeError("task=export holds the whole model on the CPU. Use model.meta=false.")
    built, draft = context.build_model(), draft_of(folder)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        written = export_model(built, job.export.merge, draft)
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
    context.report(export=paths)
