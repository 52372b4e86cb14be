"""From `generate.prompts` and `generate.images` to the inputs of a model that reads images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from optforge.data.chat.prompts import question_text
from optforge.data.read.image_files import decode_image, find_image
from optforge.data.records.image_places import IMAGE, PLACEHOLDER, with_places
from optforge.data.records.messages import Tools
from optforge.data.tokens.image_tokens import processed_ids
from optforge.errors import RecipeError
from optforge.interface import Processor, Tokenizer
from optforge.recipe.job import Job

_KEY = "generate.images"


class ImagePrompts(NamedTuple):
    """The tokens of each prompt, and all that the processor gives for them as one batch that is padded on the left."""

    ids: list[list[int]]
    inputs: dict[str, Any]


def prompts_with_images(job: Job, processor: Processor | None, tokenizer: Tokenizer, tools: Tools) -> ImagePrompts:
    """Asks each prompt as a question about its images, in the form that training gives such a question."""
    if processor is None:
        raise RecipeError(f"{_KEY} needs a vision-language model, and this model reads only text. Drop the images.")
    settings = job.generate
    files = [find_image(value, [Path.cwd()], _KEY, "Correct its path.") for value in settings.images]
    images = [decode_image(file, job.data.max_image_pixels, _KEY) for file in files]

    texts = []
    images_of_prompts = _shared_out(settings.prompts, images)
    for prompt, own in zip(settings.prompts, images_of_prompts, strict=True):
        question = with_places(prompt) if PLACEHOLDER in prompt else IMAGE * len(own) + prompt
        texts.append(question_text(tokenizer, question, settings.system, tools))
        if own:  # This gives the errors that name the prompt.
            processed_ids(processor, texts[-1], own, f"The prompt {prompt!r:.40}")
    inputs = processor.process(texts, images_of_prompts, on_left=True)
    rows = zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)
    return ImagePrompts([row[is_real].tolist() for row, is_real in rows], inputs)


def _shared_out(prompts: Sequence[str], images: list[Any]) -> list[list[Any]]:
    """Returns the images of each prompt."""
    counts = [prompt.count(PLACEHOLDER) for prompt in prompts]
    if not any(counts):
        return [[image] for image in images] if len(images) == len(prompts) else [images] * len(prompts)
    if sum(counts) != len(images):
        raise RecipeError(
            f"generate.prompts have {sum(counts)} placeholder(s) {PLACEHOLDER}, and {_KEY} lists {len(images)}. Give "
            "one image for each, in order."
        )
    unused = iter(images)
    return [[next(unused) for _ in range(count)] for count in counts]
