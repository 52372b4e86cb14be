"""task=generate."""

from optforge.errors import RecipeError
from optforge.generation.continuations import Continuations
from optforge.generation.inference import Inference
from optforge.jobs.context import Context
from optforge.runtime.clock import median_and_spread


def run_task(context: Context) -> None:
    job, bundle = context.job, context.build_model()
    if bundle.weights:
        raise RecipeError("task=generate needs a model that is not on meta. Use model.meta=false.")
    prompts = Continuations(job, bundle, context.emit)
    with Inference(bundle.model, job.recipe, context.world.device, decoding_rows=len(prompts.ids)) as inference:
        stream, applied = prompts.decode(bundle, inference, live=True), inference.applied
    texts = stream.texts
    for prompt, text in zip(job.generate.prompts[1:], texts[1:], strict=True):
        context.say(f"\n{prompt}{prompts.separator}{text}")
    rates = [len(texts) / (end - start) for start, end in zip(stream.times, stream.times[1:], strict=False)]
    metrics = {}
    if rates:
        median, spread = median_and_spread(rates)
        metrics = {"tokens_per_s": median, "spread": {"tokens_per_s": spread}}
    if not all(stream.tokens):
        fix = "" if prompts.is_chat else " If the prompt is a question, add generate.chat=true."
        context.say(f"The model ended a sequence at its first token.{fix}")
    generated = {"texts": texts, "tokens": stream.tokens, "chat": prompts.is_chat}
    context.report(applied=applied, metrics=metrics, generate=generated)
