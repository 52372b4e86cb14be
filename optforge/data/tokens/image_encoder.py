"""From a rendered chat with images to its sample."""

from pathlib import Path

import numpy as np

from optforge.data.chat.images import SpannedText
from optforge.data.image_batches import ChatImages
from optforge.data.notes import Notes
from optforge.data.read.image_files import ImageFile, decode_image, find_image
from optforge.data.records.conversation import Conversation
from optforge.data.records.image_places import PLACEHOLDER, StoredImage
from optforge.data.samples import Sample
from optforge.data.tokens.image_tokens import processed_tokens
from optforge.data.tokens.span_labels import label_tokens
from optforge.errors import RecipeError
from optforge.interface import IGNORE, Processor
from optforge.recipe.data import DataSettings

_WITHOUT_IMAGES = "To train on the text alone, set data.ignore_fields=[images]"


class ImageEncoder:
    """Encodes the chats with images of one source. In each method, `where` names the record for messages.

    Args:
        processor: The model's processor, or None if the model reads no images.
        method_takes_images: Whether the job's method learns from images.
        settings: The job's `data.*`.
        seq_len: The length at which a sample is cut.
    """

    def __init__(
        self, processor: Processor | None, method_takes_images: bool, settings: DataSettings, seq_len: int
    ) -> None:
        self.processor = processor
        self._method_takes_images = method_takes_images
        self._settings = settings
        self._seq_len = seq_len

    def check(self, conversation: Conversation, where: str, notes: Notes) -> None:
        """Refuses images that this job cannot learn from, and remarks on a placeholder that has no image."""
        if conversation.images and self.processor is None:
            raise RecipeError(
                f"{where}: the record has images, and this model reads only text. Use a vision-language model. "
                f"{_WITHOUT_IMAGES}"
            )
        if conversation.images and not self._method_takes_images:
            raise RecipeError(
                f"{where}: the record has images, and this method learns only from text. Use method=sft. "
                f"{_WITHOUT_IMAGES}"
            )
        questions = [message["content"] for message in conversation.messages if message["role"] == "user"]
        if self.processor and any(PLACEHOLDER in question for question in questions):
            notes.remark(
                f"A question has the placeholder {PLACEHOLDER} with no image for it, so the model reads it as text. If "
                "the record has a field of images, name that with data.image_field.",
                where,
            )

    def check_text(self, ids: list[int], where: str) -> None:
        """Refuses an image token in a chat without images. In a batch, it would take another sample's image."""
        if self.processor and self.processor.image_token_id in ids:
            raise RecipeError(
                f"{where}: its text has the model's token for an image, and the record has no image for it. Add the "
                "image, or remove the placeholder."
            )

    def encode(self, conversation: Conversation, chat: SpannedText, where: str, notes: Notes) -> Sample:
        """Returns the sample of a conversation, whose `chat` has the template's placeholders for the images."""
        assert self.processor is not None
        most_pixels = self._settings.max_image_pixels
        files = tuple(self._find(image, where) for image in conversation.images_shown)
        images = [decode_image(file, most_pixels, where) for file in files]
        processed = processed_tokens(self.processor, chat, images, where)
        tokenizer = self.processor.tokenizer()
        tokens = label_tokens(tokenizer, chat.text, processed.ids, processed.ends, chat.learned, chat.unlearned)

        # A causal model predicts each token from those before it.
        ids = np.array(tokens.ids[:-1], dtype=np.int64)
        labels = np.array(tokens.labels[1:], dtype=np.int64)
        if len(ids) > self._seq_len and processed.after_images + len(tokens.added) > self._seq_len:
            labels[:] = IGNORE  # The model refuses an image that lacks some of its tokens.
            notes.remark(
                f"seq_len={self._seq_len} would cut the record before the end of an image, so it is left out. Raise "
                "seq_len, or shrink the images with data.max_image_pixels.",
                where,
            )
        shown = ChatImages(where, chat.text, files, most_pixels, len(processed.ids), tokens.added)
        return Sample(ids[: self._seq_len], labels[: self._seq_len], uncut_length=len(ids), images=shown)

    def _find(self, image: StoredImage, where: str) -> ImageFile:
        given = self._settings.image_folder
        folders = [Path(given).expanduser()] if given else [image.folder or Path.cwd(), Path.cwd()]
        return find_image(image.value, folders, where, "Correct its path, or set data.image_folder.")
