"""The processor of a language model that reads images. `interface.Processor` documents its methods.

A processor turns images into pixel values, and replaces each image's placeholder in the text by as many image tokens
as the model needs for it. It is loaded only when the first image comes, so a job on text needs none of its files.

Reading a data set needs only the tokens, and nearly all of a processor's time goes into the pixels. What a placeholder
becomes depends only on the sizes of the images, so that text is remembered, and the pixels are computed once a size.
"""

import functools
import hashlib
import importlib.metadata
import inspect
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from optforge.batches.media import holds_pixels
from optforge.errors import RecipeError, import_extra
from optforge.interface import Tokenizer
from optforge.models import hub
from optforge.models.tokenizer import HubTokenizer

if TYPE_CHECKING:
    from transformers import BatchFeature, PreTrainedModel, ProcessorMixin

# chat_template.json is not among them, since a processor would prefer it to the template that was trained with.
_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class HubProcessor:
    """The processor of a model on the hub or in a folder.

    Attributes:
        name: The model's hub id or folder.
        revision: The revision of `name`.
        image_token_id: The image token that the model's config names.
        tokenizer_name: The value of `model.tokenizer`, which replaces the processor's own tokenizer.
        trust_remote_code: Whether transformers may run classes that come with the model's files.
    """

    name: str
    revision: str | None
    image_token_id: int | None
    tokenizer_name: str | None = None
    trust_remote_code: bool = False

    def fingerprint(self) -> str:
        contents = [file.read_bytes() for file in self.files()]
        return hashlib.sha256(repr((contents, importlib.metadata.version("transformers"))).encode()).hexdigest()

    def tokenizer(self) -> Tokenizer:
        return _tokenizer_of(self)

    def placeholder(self) -> str:
        token = getattr(_load(self), "image_token", None)
        if token is None:
            raise RecipeError(
                f"The processor of {self.name} has no placeholder for an image in a chat. Bring the data with "
                "data=custom."
            )
        return str(token)

    def token_ids(self, text: str, images: Sequence[Any]) -> list[int]:
        sizes = tuple(image.size for image in images)
        known = _expansions_by_sizes(self)
        if sizes in known:
            return self._expanded_ids(text, known[sizes])

        processed = self._call([text], [images], return_text_replacement_offsets=True)
        ids = processed["input_ids"][0].tolist()
        (replaced,) = processed.get("text_replacement_offsets") or [[]]
        expansions = [sys.intern(each["replacement"]) for each in replaced]  # Many sizes give the same long text.
        if len(expansions) == len(images) and self._expanded_ids(text, expansions) == ids:
            known[sizes] = expansions
        return ids

    def process(self, texts: Sequence[str], images: Sequence[Sequence[Any]], on_left: bool = False) -> dict[str, Any]:
        inputs = self._call(texts, images, padding=True, padding_side="left" if on_left else "right")
        # Llama 4's processor gives bf16, which weights in fp32 would refuse. The recipe chooses the dtype.
        return dict(inputs.to(torch.float32))

    def save(self, folder: Path) -> None:
        for file in self.files():
            shutil.copyfile(file, folder / file.name)

    def files(self) -> list[Path]:
        """Returns the files that hold its settings."""
        with hub.loading(self.name):
            found = [hub.fetch(self.name, file_name, self.revision) for file_name in _FILES]
        return [file for file in found if file]

    def _call(self, texts: Sequence[str], images: Sequence[Sequence[Any]], **options: Any) -> "BatchFeature":
        if self._has_bos(texts):
            options["add_special_tokens"] = False
        return _load(self)(text=list(texts), images=list(map(list, images)), return_tensors="pt", **options)

    def _has_bos(self, texts: Sequence[str]) -> bool:
        """As in `apply_chat_template`, a text that has its BOS written out gets no second one."""
        bos = _load(self).tokenizer.bos_token
        return bool(bos) and any(text.startswith(bos) for text in texts)

    def _expanded_ids(self, text: str, expansions: list[str]) -> list[int]:
        """Tokenizes a text with each of its placeholders replaced by the next of `expansions`."""
        expanded, *stretches = text.split(self.placeholder())
        for expansion, stretch in zip(expansions, stretches, strict=True):
            expanded += expansion + stretch
        return list(self.tokenizer().encode([expanded], special=not self._has_bos([text]))[0])


def processor_of(
    model: "PreTrainedModel",
    name: str,
    revision: str | None = None,
    tokenizer_name: str | None = None,
    trust_remote_code: bool = False,
) -> HubProcessor | None:
    """Returns the processor that is published at `name`, or None if the model takes no images. It reads no file."""
    if not any(map(holds_pixels, inspect.signature(model.forward).parameters)):
        return None
    image_token_id = getattr(model.config, "image_token_id", None)
    return HubProcessor(name, revision, image_token_id, tokenizer_name, trust_remote_code)


@functools.cache
def _load(described: HubProcessor) -> "ProcessorMixin":
    import transformers

    name = described.name
    if not described.files():
        raise RecipeError(
            f"Images need the model's processor, and {name} has no processor_config.json or "
            "preprocessor_config.json. Copy them from the model that it was made from."
        )
    import_extra("torchvision", "images", "A chat with images")
    trust = described.trust_remote_code
    with hub.loading(name):
        processor = transformers.AutoProcessor.from_pretrained(
            name, revision=described.revision, trust_remote_code=trust
        )
    # transformers gives a tokenizer or an image processor, if it finds no more.
    if not hasattr(processor, "tokenizer"):
        raise RecipeError(f"{name} has no processor for text with images. Bring the data with data=custom.")
    if described.tokenizer_name:
        location = hub.location(described.tokenizer_name, "model.tokenizer")
        with hub.loading(location, "model.tokenizer"):
            processor.tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=trust)
    return processor


@functools.cache
def _expansions_by_sizes(described: HubProcessor) -> dict[tuple[tuple[int, int], ...], list[str]]:
    """Returns the texts that have replaced the placeholders of a chat, by the sizes of all its images."""
    return {}


@functools.cache
def _tokenizer_of(described: HubProcessor) -> Tokenizer:
    loaded = _load(described).tokenizer
    if described.tokenizer_name:
        location = hub.location(described.tokenizer_name, "model.tokenizer")
        published = HubTokenizer(location, None, described.trust_remote_code)
    else:
        published = HubTokenizer(described.name, described.revision, described.trust_remote_code)
    return published.as_loaded_by_transformers(loaded)
