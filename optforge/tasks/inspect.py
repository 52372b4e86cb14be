"""task=inspect."""

from optforge.data.preview import CLOSE, OPEN, preview
from optforge.data.samples import Part
from optforge.data.summary import figures, long_form, short_form
from optforge.data.tokens.packing import PackedRows
from optforge.jobs.context import Context
from optforge.jobs.feeds import parts_of


def run_task(context: Context) -> None:
    job = context.job
    bundle = context.build_model(weightless=True)
    interface = bundle.interface
    train, validation = context.build_data(bundle)
    sources = [part for split in (train, validation) if split for part in parts_of(split).values()]
    parts = [part.records if isinstance(part, PackedRows) else part for part in sources]
    wholes = list(dict.fromkeys(part.whole if isinstance(part, Part) else part for part in parts if part))
    tokenizer = None
    if interface.tokenizer and interface.objective != "image" and job.data.kind not in ("synthetic", "custom"):
        tokenizer = interface.tokenizer()
    if tokenizer and job.inspect.records:
        context.say(f"The first samples, as the model gets them. It learns what is between {OPEN} and {CLOSE}.\n")
    for samples in wholes[: len(job.data.mix) or 1]:
        for text in preview(samples, job.inspect.records, interface, tokenizer):
            context.say(text + "\n")
    if job.data.streaming:
        context.say("These counts are of the first few records. data.streaming=false counts them all.")
    for samples in wholes:
        for line in long_form(samples.counts, samples.seq_len) if samples.counts else ():
            context.say(line)
    if classes := wholes[0].facts.classes:
        context.say(f"Classes: {', '.join(f'{number} {name}' for number, name in enumerate(classes))}")
    context.say("\n".join(short_form(train, validation)[: 2 if (job.data.pack or job.data.mix) and train else 1]))
    context.report(data=figures(train, validation))
