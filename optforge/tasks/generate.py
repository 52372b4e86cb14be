"""`task=generate`: prints what the model generates for each of `generate.prompts`."""

from itertools import pairwise
from typing import Any

from optforge.errors import RecipeError
from optforge.generation.continuations import Continuations, Generated
from optforge.generation.inference import Inference
from optforge.jobs.context import Context
from optforge.runtime.clock import median_and_spread


def run_task(context: Context) -> None:
    """Decodes all prompts as one batch. The first text is printed as it grows, and the others at the end."""
    job = context.job
    bundle = context.build_model()
    if bundle.weights:
        raise RecipeError("task=generate needs a model that is not on meta. Use model.meta=false.")
    prompts = Continuations(job, bundle, context.emit)
    with Inference(bundle.model, job.recipe, context.world.device, decoding_rows=len(prompts.ids)) as inference:
        generated = prompts.decode(bundle, inference, live=True)
        applied = inference.applied

    texts = generated.texts
    for prompt, text in zip(job.generate.prompts[1:], texts[1:], strict=True):
        context.say(f"\n{prompt}{prompts.separator}{text}")
    if not all(generated.tokens):
        fix = "" if prompts.is_chat else " If the prompt is a question, add generate.chat=true."
        context.say(f"The model ended a sequence at its first token.{fix}")
    details = {"texts": texts, "tokens": generated.tokens, "chat": prompts.is_chat}
    context.report(applied=applied, metrics=_speed(generated), generate=details)


def _speed(generated: Generated) -> dict[str, Any]:
    """Returns the median speed of the steps after the first, which reads the prompts."""
    sequences = len(generated.tokens)
    rates = [sequences / (end - start) for start, end in pairwise(generated.times)]
    if not rates:
        return {}
    median, spread = median_and_spread(rates)
    return {"tokens_per_s": median, "spread": {"tokens_per_s": spread}}
