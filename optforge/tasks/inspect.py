"""`task=inspect`: the first samples as the model gets them, and the counts of the whole data. It loads no weights."""

from optforge.data.builder import Splits
from optforge.data.mixing import parts_of
from optforge.data.preview import CLOSE, OPEN, preview
from optforge.data.samples import Samples, Subset
from optforge.data.summary import figures, headline, long_form
from optforge.data.tokens.packing import PackedRows
from optforge.jobs.context import Context


def run_task(context: Context) -> None:
    """Prints the samples and the counts, and reports the counts."""
    job = context.job
    bundle = context.build_model(weightless=True)
    interface = bundle.interface
    splits = context.build_data(bundle)
    sources = _sources_as_read(splits)

    tokenizer = None
    if interface.tokenizer and interface.objective != "image" and job.data.kind not in ("synthetic", "custom"):
        tokenizer = interface.tokenizer()
    if tokenizer and job.inspect.records:
        context.say(f"The first samples, as the model gets them. It learns what is between {OPEN} and {CLOSE}.\n")
    training_sources = sources[: len(job.data.mix) or 1]
    for samples in training_sources:
        for text in preview(samples, job.inspect.records, interface, tokenizer):
            context.say(text + "\n")

    if job.data.streaming:
        context.say("These counts are of the first few records. data.streaming=false counts them all.")
    for samples in sources:
        if samples.counts:
            for line in long_form(samples.counts, samples.seq_len):
                context.say(line)
    classes = sources[0].facts.classes
    if classes:
        context.say(f"Classes: {', '.join(f'{number} {name}' for number, name in enumerate(classes))}")
    context.say("\n".join(headline(splits.train, splits.validation)))
    context.report(data=figures(splits.train, splits.validation))


def _sources_as_read(splits: Splits) -> list[Samples]:
    """Returns the dataset of each source before mixing, packing and holding out. Those for training come first."""
    sources: list[Samples] = []
    for split in filter(None, splits):
        for samples in parts_of(split).values():
            if isinstance(samples, PackedRows):
                samples = samples.records
            if isinstance(samples, Subset):
                samples = samples.parent
            if samples not in sources:
                sources.append(samples)
    return sources
