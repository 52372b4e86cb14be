"""Adds the images of chats to a batch.

A sample keeps only its tokens and where its images are, since pixel values are far larger than the files that they come
from. As a batch is made, the model's processor gets all of its chats at once, and so lays their images out as the model
expects them. What it gives for each token, such as `token_type_ids`, is fitted to the batch's `input_ids`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optforge.batches.media import media_in
from optforge.data.read.image_files import ImageFile, decode_image
from optforge.errors import RecipeError, first_line
from optforge.interface import IGNORE, Processor


class ChatImages(NamedTuple):
    """What the processor needs to give the pixel values of one sample.

    Attributes:
        where: The record, for messages.
        text: The rendered chat, with one placeholder for each image.
        files: The images.
        most_pixels: The value of `data.max_image_pixels`.
        processed_length: How many tokens the processor gives for the chat.
        added: The indices of the sample's tokens that the processor does not give, since they were split off another.
    """

    where: str
    text: str
    files: tuple[ImageFile, ...]
    most_pixels: int | None
    processed_length: int
    added: tuple[int, ...] = ()

    def decoded(self) -> list[Any]:
        """Returns the PIL images."""
        return [decode_image(file, self.most_pixels, self.where) for file in self.files]


def with_images(
    inputs: Any, chats: Sequence[ChatImages | None], lengths: Sequence[int], processor: Processor
) -> dict[str, Any]:
    """Returns a batch's inputs with all else that the processor gives for its images.

    Args:
        inputs: The `input_ids`, which are padded on the right, or a mapping that has them.
        chats: The images of each row, or None for a row that has none.
        lengths: The number of tokens in each row, without its padding.
        processor: The model's processor.
    """
    inputs = dict(inputs) if isinstance(inputs, Mapping) else {"input_ids": inputs}
    width = inputs["input_ids"].shape[1]
    texts = [chat.text if chat else "." for chat in chats]
    images = [chat.decoded() if chat else [] for chat in chats]
    try:
        processed = processor.process(texts, images)
    except ValueError as error:  # It has taken each of these chats alone.
        where = next(chat.where for chat in chats if chat)
        raise RecipeError(
            f"{where}: the model's processor refuses the batch with this record: {first_line(error).rstrip('.')}. "
            "If it needs an image in every record of a batch, leave out the records that have none."
        ) from None

    for chat, length in zip(chats, processed["attention_mask"].sum(1).tolist(), strict=True):
        if chat and length != chat.processed_length:
            raise RecipeError(
                f"{chat.where}: its images now give {length} tokens, and gave {chat.processed_length} when the data "
                "was read. If a file has changed, start the job again."
            )

    is_real = torch.arange(width) < torch.tensor(lengths)[:, None]
    inputs.setdefault("attention_mask", is_real.long())
    sources = torch.from_numpy(np.stack([_sources_of_tokens(chat, width) for chat in chats]))
    rows = torch.arange(len(chats))[:, None]
    media = media_in(processed)
    for name, value in processed.items():
        if name in inputs:
            continue
        if name not in media and isinstance(value, Tensor) and value.shape[:2] == processed["input_ids"].shape:
            value = value[rows, sources]
            value[~is_real] = 0
        inputs[name] = value
    return inputs


def with_causal_answers(inputs: dict[str, Any], labels: Tensor) -> dict[str, Any]:
    """Ends the prefix of a prefix language model, such as PaliGemma, where a row's first answer begins.

    Its processor is known by the labels that it makes. It has taken the whole chat for the prefix, whose tokens have
    the type 0 and see each other both ways. An answer among them would be read, and not predicted.
    """
    if "labels" not in inputs or "token_type_ids" not in inputs:
        return inputs
    predicts_answer = (labels != IGNORE).long()
    # The labels are shifted, so the first token that has one is the last of the prefix.
    follows_prefix = predicts_answer.cumsum(1) - predicts_answer > 0
    without_labels = {name: value for name, value in inputs.items() if name != "labels"}
    return without_labels | {"token_type_ids": follows_prefix.long()}


def _sources_of_tokens(chat: ChatImages | None, width: int) -> np.ndarray:
    """Returns for each place in a row the index of the processor's token that it comes from."""
    if chat is None:
        return np.zeros(width, np.int64)  # All of its tokens are text, as the first is.
    added_so_far = np.cumsum(np.isin(np.arange(width), chat.added))
    return np.minimum(np.arange(width) - added_so_far, chat.processed_length - 1)
