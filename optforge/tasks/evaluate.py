"""task=evaluate."""

from optforge.errors import RecipeError
from optforge.tasks.context import Context
from optforge.training.run import trainer_of
from optforge.training.step_log import StepLog


def run_task(context: Context) -> None:
    built = context.build_model()
    _, validation = context.build_data(built)
    if validation is None:
        raise RecipeError("task=evaluate has no validation data. Set data.val_path.")
    context.describe(built)
    with context.apply(built, 1, validation) as run:
        log = StepLog(trainer_of(run).updater, lambda row: context.emit({"row": row}))
        figures = log.validated(run.evaluate(context.validation_batches(validation)))
        job = context.job
        counted = min(len(validation), job.eval_batches * job.batch_size) if job.eval_batches else len(validation)
        context.say(f"Validated on {counted:,} of {len(validation):,} samples.")
        context.report(applied=run.applied, metrics=figures | {"val_samples": counted})
