"""task=evaluate."""

from optforge.data.records.labels import known_names
from optforge.data.samples import Samples
from optforge.data.summary import short_form
from optforge.errors import RecipeError
from optforge.interface import Interface
from optforge.jobs.context import Context
from optforge.jobs.feeds import parts_of
from optforge.training.step_log import labels_in


def run_task(context: Context) -> None:
    bundle = context.build_model()
    train, validation = context.build_data(bundle)
    if validation is None:
        raise RecipeError("task=evaluate has no validation data. Set data.val_path.")
    _check_classes(validation, bundle.interface, has_train=train is not None)
    context.describe(bundle)
    for line in short_form(None, validation):
        context.say(line)
    with context.apply(bundle, 1, validation) as run:
        log, labels = run.make_step_log(lambda row: context.emit({"row": row})), list[int]()
        figures = log.validated(context.validate(run, validation, lambda batch: labels.append(labels_in(*batch))))
        batches = context.batches_to_validate(is_last=True)
        sizes = [len(part) for part in parts_of(validation).values()]
        counted = sum(min(size, (batches or size) * context.job.batch_size) for size in sizes)
        figures["val_samples"], tokens = counted, ""
        if bundle.interface.objective in ("causal", "masked", "seq2seq"):
            figures["val_tokens"] = sum(context.mesh.data_group.gather(sum(labels)))
            tokens = f", with a loss on {figures['val_tokens']:,} tokens"
        context.say(f"Validated on {counted:,} of {len(validation):,} samples{tokens}.")
        context.report(applied=run.applied, metrics=figures)


def _check_classes(validation: Samples, interface: Interface, has_train: bool) -> None:
    """Training may number the classes anew. A loss under other numbers than the model's would mean nothing."""
    names, known = validation.facts.classes, known_names(interface)
    if not validation.classes_from_data:
        return
    if known:
        raise RecipeError(
            f"The data's classes ({', '.join(names[:20])}) are not all among the model's ({', '.join(known[:20])}). "
            "Use the model's names in the data, or its class numbers."
        )
    if not has_train and len(names) < (interface.classes or 0):
        raise RecipeError(
            f"The data names {len(names)} of the model's {interface.classes} classes, and the model has no names for "
            "them, so their numbers are not known. Give the training file as data.path too, or use class numbers."
        )
