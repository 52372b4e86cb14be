"""The processor of a language model that reads images. `interface.Processor` documents its methods.

A processor turns images into pixel values, and replaces each image's placeholder in the text by as many image tokens
as the model needs for it. It is loaded only when the first image comes, so a job on text needs none of its files.
"""

import functools
import hashlib
import importlib.metadata
import inspect
import shutil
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
    from transformers import PreTrainedModel, ProcessorMixin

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
        return self.process([text], [images])["input_ids"][0].tolist()

    def process(self, texts: Sequence[str], images: Sequence[Sequence[Any]], on_left: bool = False) -> dict[str, Any]:
        processor = _load(self)
        # As in `apply_chat_template`, a text that has its BOS written out gets no second one.
        bos = processor.tokenizer.bos_token
        options: dict[str, Any] = {"padding": True, "padding_side": "left" if on_left else "right"}
        if bos and any(text.startswith(bos) for text in texts):
            options["add_special_tokens"] = False
        inputs = processor(text=list(texts), images=list(map(list, images)), return_tensors="pt", **options)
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
def _tokenizer_of(described: HubProcessor) -> Tokenizer:
    loaded = _load(described).tokenizer
    if described.tokenizer_name:
        location = hub.location(described.tokenizer_name, "model.tokenizer")
        published = HubTokenizer(location, None, described.trust_remote_code)
    else:
        published = HubTokenizer(described.name, described.revision, described.trust_remote_code)
    return published.as_loaded_by_transformers(loaded)
