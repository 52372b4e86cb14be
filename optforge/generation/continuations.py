"""From generate.prompts to their tokens, and from the decoded tokens to texts."""

import json
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optforge.data.chat.prompts import closing_text, end_of_turn, question_ids, text_ids
from optforge.data.samples import check_vocabulary
from optforge.errors import RecipeError, first_line
from optforge.generation.decoders import can_decode, make_decoder
from optforge.generation.gpt_decoder import Sampling
from optforge.generation.inference import Inference
from optforge.interface import Tokenizer
from optforge.jobs.context import Context
from optforge.models.bundle import ModelBundle
from optforge.recipe.job import GenerateSettings
from optforge.reporting.events import Emit


class Continuations:
    def __init__(self, context: Context, bundle: ModelBundle) -> None:
        self.context, settings = context, context.job.generate
        if not can_decode(bundle):
            raise RecipeError("Generating needs model=gpt2, tiny_gpt, or a causal or seq2seq model=hf.")
        if bundle.interface.tokenizer is None:
            raise RecipeError("Generating needs a tokenizer. Set model.tokenizer.")
        self.tokenizer = tokenizer = bundle.interface.tokenizer().with_template(context.job.data.template)
        if not settings.prompts or not all(settings.prompts):
            raise RecipeError("One of generate.prompts is empty. Give each prompt some text.")
        self.asks = asks = _asks(context, bundle, tokenizer)
        self.ids = [_prompt_ids(settings, bundle, tokenizer, prompt, asks) for prompt in settings.prompts]
        if not all(self.ids):
            raise RecipeError("One of generate.prompts is empty to this tokenizer. Give each prompt some text.")
        check_vocabulary(max(map(max, self.ids)), bundle.interface, "The prompt")
        answers = bundle.interface.objective == "causal" and (asks or bundle.answers)
        self.stop_text = _closing_mark(tokenizer) if answers and end_of_turn(tokenizer) is None else ""
        self.stop_ids = stop_ids_of(bundle, tokenizer, answers)
        self.separator = "" if bundle.interface.objective == "causal" and not asks else "\n"

    def decode(self, bundle: ModelBundle, inference: Inference, live: bool = False) -> "_Stream":
        """With `live`, the first text is printed as it grows."""
        job, emit = self.context.job, self.context.emit if live else lambda _: None
        stream = _Stream(emit, self.tokenizer, len(self.ids), self.stop_ids, self.stop_text)
        sampling = Sampling(job.generate.temperature, job.generate.top_k)
        decode = make_decoder(bundle, inference, self.ids, job.generate.new_tokens, sampling)
        torch.manual_seed(job.seed)
        emit({"say": job.generate.prompts[0] + self.separator, "end": ""})
        decode(stream.add)
        stream.show(final=True)
        return stream


def stop_ids_of(bundle: ModelBundle, tokenizer: Tokenizer, answers: bool) -> tuple[int, ...]:
    ends = (*bundle.stop_ids, tokenizer.special_id("eos"), end_of_turn(tokenizer) if answers else None)
    return tuple(end for end in dict.fromkeys(ends) if end is not None)


def _asks(context: Context, bundle: ModelBundle, tokenizer: Tokenizer) -> bool:
    """Whether the prompts are put as questions."""
    settings = context.job.generate
    wanted = True if settings.system or settings.tools else settings.chat
    if bundle.interface.objective != "causal":
        if wanted:
            raise RecipeError("A seq2seq model takes its prompt as it is. Drop generate.chat, system and tools.")
        return False
    if wanted is not None:
        return wanted
    if not (bundle.answers or context.job.data.template):
        if tokenizer.chat_template():
            context.say("The prompt is continued as it is. generate.chat=true puts it through the chat template.")
        return False
    end = end_of_turn(tokenizer)
    mark = _closing_mark(tokenizer) if end is None else tokenizer.decode([end], special=True)
    return not (mark and any(mark in prompt for prompt in settings.prompts))  # unless the user wrote the turns out


def _closing_mark(tokenizer: Tokenizer) -> str:
    """What closes an answer, as it reads in decoded text."""
    return tokenizer.decode(tokenizer.encode([closing_text(tokenizer)])[0]).strip()


def _prompt_ids(
    settings: GenerateSettings, bundle: ModelBundle, tokenizer: Tokenizer, prompt: str, asks: bool
) -> list[int]:
    if asks:
        return question_ids(tokenizer, prompt, settings.system, settings.tools and _tools(settings.tools))
    if bundle.interface.objective == "causal":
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
        self, emit: Emit, tokenizer: Tokenizer, sequences: int, stop_ids: Collection[int], stop_text: str
    ) -> None:
        """`stop_text` is for a template that closes a turn with several ordinary tokens."""
        self.emit, self.tokenizer, self.stop_ids, self.stop_text = emit, tokenizer, stop_ids, stop_text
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

    @property
    def texts(self) -> list[str]:
        return [self.text(row) for row in range(len(self.tokens))]

    def text(self, row: int) -> str:
        text = self.tokenizer.decode(self.tokens[row])
        return text.partition(self.stop_text)[0] if self.stop_text else text

    def show(self, final: bool) -> None:
        text = self.text(0)
        if not final:  # a character, and the closing mark, may span several tokens
            text = text[: max(0, len(text) - len(self.stop_text))].rstrip("\ufffd")
        self.emit({"say": text[self._shown :], "end": "\n" if final else ""})
        self._shown = max(self._shown, len(text))
