"""task=generate."""

import json
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optforge.data.prompts import closing_text, end_of_turn, question_ids, text_ids
from optforge.data.samples import check_vocabulary
from optforge.errors import RecipeError, first_line
from optforge.interface import Tokenizer
from optforge.jobs.context import Context
from optforge.jobs.decoders import can_decode, make_decoder
from optforge.models.built import Built
from optforge.models.decoding import Sampling
from optforge.recipe.job import GenerateSettings
from optforge.runtime.clock import median_and_spread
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
    tokenizer = built.interface.tokenizer().with_template(job.data.template)
    if not all(settings.prompts):
        raise RecipeError("One of generate.prompts is empty. Give each prompt some text.")
    asks = _asks(context, built, tokenizer)
    prompts = [_prompt_ids(settings, built, tokenizer, prompt, asks) for prompt in settings.prompts]
    if not all(prompts):
        raise RecipeError("One of generate.prompts is empty to this tokenizer. Give each prompt some text.")
    check_vocabulary(max(map(max, prompts)), built.interface, "The prompt")
    answers = built.interface.objective == "causal" and (asks or built.answers)
    stop_text = _closing_mark(tokenizer) if answers and end_of_turn(tokenizer) is None else ""
    stream = _Stream(context, tokenizer, len(prompts), stop_ids_of(built, tokenizer, answers), stop_text)
    separator = "" if built.interface.objective == "causal" and not asks else "\n"

    with Inference(built.model, job.recipe, context.world.device, decoding_rows=len(prompts)) as inference:
        sampling = Sampling(settings.temperature, settings.top_k)
        decode = make_decoder(built, inference, prompts, settings.new_tokens, sampling)
        torch.manual_seed(job.seed)
        context.emit({"say": settings.prompts[0] + separator, "end": ""})
        decode(stream.add)
        stream.show(final=True)
        applied = inference.applied
    texts = [stream.text(row) for row in range(len(prompts))]
    for prompt, text in zip(settings.prompts[1:], texts[1:], strict=True):
        context.say(f"\n{prompt}{separator}{text}")
    rates = [len(prompts) / (end - start) for start, end in zip(stream.times, stream.times[1:], strict=False)]
    metrics = {}
    if rates:
        median, spread = median_and_spread(rates)
        metrics = {"tokens_per_s": median, "spread": {"tokens_per_s": spread}}
    if not all(stream.tokens):
        fix = "" if asks else " If the prompt is a question, add generate.chat=true."
        context.say(f"The model ended a sequence at its first token.{fix}")
    context.report(applied=applied, metrics=metrics, generate={"texts": texts, "tokens": stream.tokens, "chat": asks})


def stop_ids_of(built: Built, tokenizer: Tokenizer, answers: bool) -> tuple[int, ...]:
    ends = (*built.stop_ids, tokenizer.special_id("eos"), end_of_turn(tokenizer) if answers else None)
    return tuple(end for end in dict.fromkeys(ends) if end is not None)


def _asks(context: Context, built: Built, tokenizer: Tokenizer) -> bool:
    """Whether the prompts are put as questions."""
    settings = context.job.generate
    wanted = True if settings.system or settings.tools else settings.chat
    if built.interface.objective != "causal":
        if wanted:
            raise RecipeError("A seq2seq model takes its prompt as it is. Drop generate.chat, system and tools.")
        return False
    if wanted is not None:
        return wanted
    if not (built.answers or context.job.data.template):
        if tokenizer.chat_template():
            context.say("The prompt is continued as it is. generate.chat=true puts it through the chat template.")
        return False
    end = end_of_turn(tokenizer)
    mark = _closing_mark(tokenizer) if end is None else tokenizer.decode([end], special=True)
    return not (mark and any(mark in prompt for prompt in settings.prompts))  # unless the user wrote the turns out


def _closing_mark(tokenizer: Tokenizer) -> str:
    """What closes an answer, as it reads in decoded text."""
    return tokenizer.decode(tokenizer.encode([closing_text(tokenizer)])[0]).strip()


def _prompt_ids(settings: GenerateSettings, built: Built, tokenizer: Tokenizer, prompt: str, asks: bool) -> list[int]:
    if asks:
        return question_ids(tokenizer, prompt, settings.system, settings.tools and _tools(settings.tools))
    if built.interface.objective == "causal":
        return text_ids(tokenizer, prompt)
    return list(tokenizer.encode([prompt], special=True)[0])


def _tools(source: str) -> list[Any]:
    try:
        tools = json.loads(source if source.lstrip().startswith(("[", "{")) else Path(source).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise RecipeError(
            f"generate.tools cannot be read: {first_line(error)}. Give a JSON file, or JSON text, with a list of tools."
        ) from None
    return tools if isinstance(tools, list) else [tools]


class _Stream:
    """Collects the tokens up to each sequence's end, and prints the first sequence as it grows."""

    def __init__(
        self, context: Context, tokenizer: Tokenizer, sequences: int, stop_ids: Collection[int], stop_text: str
    ) -> None:
        """`stop_text` is for a template that closes a turn with several ordinary tokens."""
        self.context, self.tokenizer, self.stop_ids, self.stop_text = context, tokenizer, stop_ids, stop_text
        self.tokens: list[list[int]] = [[] for _ in range(sequences)]
        self.times: list[float] = []
        self._open, self._shown = set(range(sequences)), 0

    def add(self, step: Tensor) -> bool:
        for row, token in enumerate(step.tolist()):
            if token in self.stop_ids:
                self._open.discard(row)
            elif row in self._open:
                self.tokens[row].append(token)
                if self.stop_text and self.stop_text in self.tokenizer.decode(self.tokens[row]):
                    self._open.discard(row)
        self.times.append(time.perf_counter())
        self.show(final=False)
        return not self._open

    def text(self, row: int) -> str:
        text = self.tokenizer.decode(self.tokens[row])
        return text.partition(self.stop_text)[0] if self.stop_text else text

    def show(self, final: bool) -> None:
        text = self.text(0)
        if not final:  # a character, and the closing mark, may span several tokens
            text = text[: max(0, len(text) - len(self.stop_text))].rstrip("\ufffd")
        self.context.emit({"say": text[self._shown :], "end": "\n" if final else ""})
        self._shown = max(self._shown, len(text))
