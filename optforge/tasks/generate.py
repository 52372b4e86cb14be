"""task=generate."""

import time

import torch
from torch import Tensor

from optforge.data.samples import check_vocabulary
from optforge.errors import RecipeError
from optforge.interface import Tokenizer
from optforge.models.decoding import Sampling
from optforge.runtime.clock import median_and_spread
from optforge.tasks.context import Context
from optforge.tasks.decoders import can_decode, make_decoder
from optforge.training.inference import Inference


def run_task(context: Context) -> None:
    job, settings = context.job, context.job.generate
    built = context.build_model()
    if not can_decode(built) or built.weights:
        raise RecipeError(
            "task=generate needs model=gpt2, tiny_gpt, or a causal or seq2seq model=hf that is not on meta."
        )
    if built.interface.tokenizer is None:
        raise RecipeError("task=generate needs a tokenizer. Set model.tokenizer.")
    tokenizer = built.interface.tokenizer()
    prompts = [list(ids) for ids in tokenizer.encode(settings.prompts, special=True)]
    if not all(prompts):
        raise RecipeError("One of generate.prompts is empty. Give each prompt some text.")
    check_vocabulary(max(map(max, prompts)), built.interface, "The prompt")
    stream = _Stream(context, tokenizer, len(prompts))
    separator = "" if built.interface.objective == "causal" else "\n"

    with Inference(built.model, job.recipe, context.world.device, decoding_rows=len(prompts)) as inference:
        decode = make_decoder(
            built, inference, prompts, settings.new_tokens, Sampling(settings.temperature, settings.top_k)
        )
        torch.manual_seed(job.seed)
        context.emit({"say": settings.prompts[0] + separator, "end": ""})
        decode(stream.add)
        stream.show(final=True)
        applied = inference.applied
    texts = [tokenizer.decode(tokens) for tokens in stream.tokens]
    for prompt, text in zip(settings.prompts[1:], texts[1:], strict=True):
        context.say(f"\n{prompt}{separator}{text}")
    rates = [len(prompts) / (end - start) for start, end in zip(stream.times, stream.times[1:], strict=False)]
    metrics = {}
    if rates:
        median, spread = median_and_spread(rates)
        metrics = {"tokens_per_s": median, "spread": {"tokens_per_s": spread}}
    context.report(applied=applied, metrics=metrics, generate={"texts": texts, "tokens": stream.tokens})


class _Stream:
    """Collects the tokens up to each sequence's end, and prints the first sequence as it grows."""

    def __init__(self, context: Context, tokenizer: Tokenizer, sequences: int) -> None:
        self.context, self.tokenizer = context, tokenizer
        self.tokens: list[list[int]] = [[] for _ in range(sequences)]
        self.times: list[float] = []
        self._open, self._shown = set(range(sequences)), 0

    def add(self, step: Tensor) -> bool:
        for row, token in enumerate(step.tolist()):
            if token == self.tokenizer.special_id("eos"):
                self._open.discard(row)
            elif row in self._open:
                self.tokens[row].append(token)
        self.times.append(time.perf_counter())
        self.show(final=False)
        return not self._open

    def show(self, final: bool) -> None:
        text = self.tokenizer.decode(self.tokens[0])
        text = text if final else text.rstrip("\ufffd")  # a character may span several tokens
        self.context.emit({"say": text[self._shown :], "end": "\n" if final else ""})
        self._shown = max(self._shown, len(text))
