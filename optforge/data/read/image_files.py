"""The one place that finds and decodes the images of chats. It never fetches a URL."""

import base64
import binascii
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

from optforge.data.read.files import File
from optforge.errors import RecipeError, first_line, import_extra

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")

_DATA_URI = re.compile(r"data:[^,]*,", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
# How a PNG, a JPEG, a GIF and a WebP file begin in base64.
_BASE64_OF_AN_IMAGE = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{20,}")


@dataclass(frozen=True)
class ImageFile:
    """The encoded bytes of one image, in a file or in memory.

    Attributes:
        name: What messages call it.
        path: The file that holds it, or None if `content` does.
        part: Where it starts and stops in that file, if the file holds several.
        content: Its bytes, if it has no file.
    """

    name: str
    path: Path | None = None
    part: tuple[int, int] | None = None
    content: bytes = field(default=b"", repr=False)

    def read(self) -> bytes:
        """Returns its bytes."""
        if self.path is None:
            return self.content
        if self.part is None:
            return self.path.read_bytes()
        start, stop = self.part
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)


def find_image(value: Any, folders: Sequence[File], where: str, fix: str) -> ImageFile:
    """Returns the image that a path, a data URI, base64 text or bytes stand for.

    Args:
        value: The image as the data gives it.
        folders: Where a relative path is looked for, in order.
        where: The record or the setting, for messages.
        fix: What to do about a file that is missing.
    """
    if isinstance(value, bytes):
        return ImageFile("an embedded image", content=value)
    if not isinstance(value, str):
        raise RecipeError(f"{where}: {value!r:.40} is no image. Give a path, a data URI or the bytes of a file.")
    header = _DATA_URI.match(value)
    if header or _BASE64_OF_AN_IMAGE.fullmatch(value):
        return _from_base64(value[header.end() :] if header else value, where)
    if value.startswith("file://"):
        value = unquote(value.removeprefix("file://"))
    if _URL.match(value):
        raise RecipeError(
            f"{where}: the image {value:.80} is a URL, and nothing is fetched for you. Download the images, and give "
            "their paths."
        )

    for folder in folders:
        for spelling in _spellings_of(value):
            found = _file_at(folder, spelling)
            if isinstance(found, Path):
                return ImageFile(f"the image {value}", found.absolute())
            if found is not None:  # It lies in a zip archive, beside the records.
                return ImageFile(f"the image {value}", content=found.read_bytes())
    looked = " and in ".join(dict.fromkeys(_full_name(folder) for folder in folders))
    place = "" if Path(value).is_absolute() else f" (looked in {looked})"
    raise RecipeError(f"{where}: the image {value!r:.200} does not exist{place}. {fix}")


def decode_image(file: ImageFile, most_pixels: int | None, where: str) -> Any:
    """Returns an upright PIL image in RGB, as transformers loads it. A larger one is shrunk to `most_pixels`."""
    pillow = import_extra("PIL.Image", "images", "A chat with images")
    operations = import_extra("PIL.ImageOps", "images", "A chat with images")
    try:
        image = operations.exif_transpose(pillow.open(io.BytesIO(file.read())))
        is_deep = image.mode.startswith(("I", "F"))
        image = image.convert("RGB")
    except Exception as error:  # Each of Pillow's decoders raises its own kinds.
        is_unknown = isinstance(error, pillow.UnidentifiedImageError)
        cause = "it is not in a format that Pillow knows" if is_unknown else first_line(error).rstrip(".")
        raise RecipeError(f"{where}: {file.name} cannot be read: {cause}. Replace it, or leave it out.") from None
    if is_deep:
        raise RecipeError(
            f"{where}: {file.name} has more than 8 bits of grey, and the model would see all values past 255 as "
            "white. Scale it to 8 bits."
        )

    pixels = image.width * image.height
    if most_pixels is None or pixels <= most_pixels:
        return image
    scale = (most_pixels / pixels) ** 0.5
    return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))


def _from_base64(text: str, where: str) -> ImageFile:
    try:
        # A few programs leave out the padding, and too much of it does no harm.
        return ImageFile("an embedded image", content=base64.urlsafe_b64decode(text + "=="))
    except (binascii.Error, ValueError):
        raise RecipeError(f"{where}: an embedded image is not valid base64. Encode it again.") from None


def _spellings_of(path: str) -> list[str]:
    """Windows separates folders by a backslash, and macOS may store an accent as a character of its own."""
    with_slashes = path.replace("\\", "/")
    return list(dict.fromkeys([path, with_slashes, *(normalize(form, with_slashes) for form in ("NFC", "NFD"))]))


def _file_at(folder: File, path: str) -> File | None:
    try:
        expanded = Path(path).expanduser()
        file = expanded if expanded.is_absolute() else folder / expanded.as_posix()
        return file if file.is_file() else None
    except (OSError, RuntimeError):  # The name is too long for a file, or names the home of no user.
        return None


def _full_name(folder: File) -> str:
    return str(folder.absolute() if isinstance(folder, Path) else folder)
