"""Finds the images of a record, and the place of each in its messages.

A message's content stays plain text, in which `IMAGE` stands for an image. All of these become the text
"{IMAGE}What is it?" with the one image cat.png:

    "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}, {"type": "text", "text": "What is it?"}]
    "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]     beside "images": ["cat.png"]
    "content": "<image>\\nWhat is it?"                                           beside "image": "cat.png"
    "content": "What is it?"                                                    beside "image": "cat.png"

Nothing here opens a file. read/image_files.py does that.
"""

import ast
import re
from typing import Any, NamedTuple

from optforge.data.field_names import CHAT_IMAGES
from optforge.data.read.files import File
from optforge.data.read.record import is_null
from optforge.data.records.fields import Fields, as_list, holds_media
from optforge.errors import RecipeError
from optforge.recipe.data import DataSettings

IMAGE = "@@739154image@@"  # A chat template passes it on unchanged, and real text is unlikely to hold it.
PLACEHOLDER = "<image>"  # what LLaVA, LLaMA-Factory and ms-swift write for an image

# The line break beside a placeholder is LLaVA's way to set an image apart. A chat template has its own.
_PLACEHOLDER_ON_ITS_LINE = re.compile(rf"\n?{PLACEHOLDER}\n?")
_PLACE = re.compile(f"{IMAGE}|{PLACEHOLDER}")
_PART_TYPES = ("image", "image_url", "input_image", "image_path", "image_pil")
_VERTEX_PARTS = ("inlineData", "inline_data", "fileData", "file_data")
# The keys under which an object holds an image, or another such object. Embedded bytes win over the path beside them.
_HOLDERS = (
    *("bytes", "data", "base64", *_PART_TYPES, *_VERTEX_PARTS, "source", "s3Location"),
    *("url", "uri", "fileUri", "file_uri", "path", "value"),
)


class StoredImage(NamedTuple):
    """An image as a record gives it."""

    value: Any  # a path, a URL, base64 text or bytes
    folder: File | None  # that of the record's file


class FromField(NamedTuple):
    """Stands for the image of a typed part that holds none, and so takes one from the record's field of images."""

    number: int | None = None  # in that field; None takes the next


def is_image_part(kind: str, part: dict[str, Any]) -> bool:
    """Whether a typed part of this kind shows an image. Vertex AI has the same parts for every type of file."""
    if kind in _VERTEX_PARTS and isinstance(part.get(kind), dict):
        media_type = part[kind].get("mimeType") or part[kind].get("mime_type") or "image/"
        return str(media_type).startswith("image/")
    return kind in _PART_TYPES


def image_of_part(part: dict[str, Any]) -> Any:
    """Returns the image that a typed part holds, or `FromField`."""
    image = _unwrapped(part)
    if image is not None:
        return image
    return FromField(part["index"] if isinstance(part.get("index"), int) else None)


def images_in(value: Any) -> list[Any]:
    """Returns the images that a field holds. The cell of a table has a list as text, in JSON or as Python prints it."""
    if isinstance(value, str) and re.fullmatch(r"(?s)\s*\[.*\]\s*", value):
        try:
            value = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            return [value]
    images = [_unwrapped(item) for item in as_list(value)]
    return [image for image in images if image is not None]


def with_places(text: str) -> str:
    """Turns each placeholder of a text into `IMAGE`."""
    return _PLACEHOLDER_ON_ITS_LINE.sub(IMAGE, text)


def take_images(messages: list[dict[str, Any]], fields: Fields, settings: DataSettings) -> tuple[StoredImage, ...]:
    """Returns a record's images in the order in which they are shown, and puts an `IMAGE` in `messages` for each.

    It removes the key `images` from the messages, under which each has listed the images of its typed parts.
    """
    of_parts = [image for message in messages for image in message.pop("images", ())]
    name = _field_of_images(fields, settings)
    of_field = images_in(fields.take(name))
    if "images" in settings.ignore_fields:
        for message in messages:
            message["content"] = message["content"].replace(IMAGE, "")
        return ()

    # Beside typed parts, or in a record with no field of images, "<image>" is text. It is also a tag of SVG.
    has_placeholders = name is not None and not any(isinstance(image, FromField) for image in of_parts)
    if of_parts and not of_field:
        has_placeholders = False

    places = []
    unplaced = iter(of_parts)
    for message in messages:
        reads_placeholders = has_placeholders and message["role"] in ("user", "tool")
        for found in _PLACE.findall(message["content"]):
            if found == IMAGE:
                places.append(next(unplaced, FromField()))
            elif reads_placeholders:
                places.append(FromField())
        if reads_placeholders:
            message["content"] = with_places(message["content"])

    first_question = next((message for message in messages if message["role"] == "user"), None)
    if of_field and not places and first_question:
        first_question["content"] = IMAGE * len(of_field) + first_question["content"]
        places = [FromField()] * len(of_field)
    images = _filled(places, of_field, name, fields.where)
    return tuple(StoredImage(image, fields.folder) for image in images)


def _field_of_images(fields: Fields, settings: DataSettings) -> str | None:
    """Returns the name of the field with the record's images. That field may be empty."""
    if settings.image_field:
        return fields.find(settings.image_field, filled=False)
    # A field such as "image": 7 is an id, and "file_name": "notes.txt" says where a text is from.
    for name in filter(None, map(fields.find, (*CHAT_IMAGES, "file_name", "file_names"))):
        if holds_media(name, fields.values[name]):
            return name
    empty = [name for name in fields.values if fields.values[name] in (None, "", "[]", [])]
    return next((name for name in empty if name.lower() in CHAT_IMAGES), None)


def _filled(places: list[Any], of_field: list[Any], name: str | None, where: str) -> list[Any]:
    """Gives each place that waits for an image the one from the field."""
    waiting = [place for place in places if isinstance(place, FromField)]
    numbers = [order if place.number is None else place.number for order, place in enumerate(waiting)]
    if set(numbers) != set(range(len(of_field))):
        given = f"'{name}' holds {len(of_field)}" if name else "it has no field 'images'"
        raise RecipeError(
            f"{where}: the messages of the role 'user' have placeholders for {len(waiting)} image(s), and {given}. "
            f"Give one image for each {PLACEHOLDER} or empty image part."
        )
    in_order = iter(numbers)
    return [of_field[next(in_order)] if isinstance(place, FromField) else place for place in places]


def _unwrapped(value: Any) -> Any:
    """Takes an image out of the objects around it, such as {"image_url": {"url": ...}}. Returns None for no image."""
    if isinstance(value, dict):
        inner = (_unwrapped(value.get(key)) for key in _HOLDERS)
        return next((image for image in inner if image is not None), None)
    if isinstance(value, str):
        return value.strip() or None
    return None if is_null(value) else value
