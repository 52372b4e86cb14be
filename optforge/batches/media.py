"""Says which rows of a batch's image tensors belong to which of its samples.

A processor stacks the images of all samples, so the first dimension of `pixel_values` counts images, tiles or patches,
and not samples. Only the image tokens in `input_ids` tell whose they are. For samples with 2, 0 and 1 images:

    input_ids          . I I I I . I I . .     6 image tokens
                       . . . . . . . . . .     none
                       . . I I I . . . . .     3 image tokens
    image_grid_thw     (1, 4, 4)  (1, 2, 4)  (1, 2, 6)     16, 8 and 12 patches, so a token stands for 4 of them
    pixel_values       36 rows, of which 0 to 24 are the first sample's, and 24 to 36 are the third's

An *entry* is an image, or a tile of one, whichever the tensors list. The entries fill the image tokens in order, so a
sample owns those whose tokens add up to its own. Videos are split in the same way, by their own token.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.techniques.huggingface import pretrained_parts

MediaTokens = Mapping[str, int]  # the id of the token for "image" and of that for "video", as far as a model has them

_PIXELS = re.compile(r"pixel_values|patches$")
_ABOUT_MEDIA = re.compile(r"pixel|image|video|patch|grid|aspect_ratio|spatial_shapes|target_sizes")
_DIMENSIONS_OF_STACKED_IMAGES = 4
_IMAGES_OF_EACH = "batch_num_images"  # LLaVA-OneVision counts the images of each sample that has any.


class MediaNotSplittableError(RecipeError):
    """A batch's images are laid out in a way from which their samples cannot be told."""


def media_tokens_of(model: nn.Module) -> MediaTokens:
    """Returns the tokens at whose places a model puts the features of images and of videos."""
    tokens: dict[str, int] = {}
    for part in pretrained_parts(model):
        for kind in ("image", "video"):
            token = getattr(part.config, f"{kind}_token_id", None)
            if isinstance(token, int):
                tokens.setdefault(kind, token)
    return tokens


def holds_pixels(name: str) -> bool:
    """Returns whether an input of this name holds the pixels of images or videos."""
    return _PIXELS.search(name) is not None


def media_in(inputs: Any) -> dict[str, Tensor]:
    """Returns the tensors that describe the images and videos beside a batch's input_ids, and not its tokens."""
    if not isinstance(inputs, Mapping):
        return {}
    input_ids = inputs.get("input_ids")
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
        return {}
    media = {}
    for name, value in inputs.items():
        if not isinstance(value, Tensor) or not value.ndim or not _ABOUT_MEDIA.search(str(name)):
            continue
        is_for_each_token = name.endswith("mask") and value.shape[:2] == input_ids.shape and "pixel" not in name
        if not is_for_each_token:
            media[name] = value
    return media if any(map(holds_pixels, media)) else {}


class MediaRows:
    """The image and video tensors of one batch, with the rows of each that every sample owns.

    Args:
        inputs: The batch's inputs, which have `input_ids`.
        tokens: The result of `media_tokens_of`.
    """

    def __init__(self, inputs: Mapping[str, Any], tokens: MediaTokens) -> None:
        self._media = media_in(inputs)
        input_ids = _on_host(inputs["input_ids"])
        # Sample i owns the rows from limits[i] to limits[i + 1].
        self._limits: dict[str, np.ndarray] = {}
        self._shows_media = np.isin(input_ids, list(tokens.values())).any(1)
        for kind in ("image", "video"):
            tensors = {name: tensor for name, tensor in self._media.items() if _kind_of(name) == kind}
            if tensors:
                # A model with no token for videos marks their frames as images.
                token = tokens.get(kind, tokens.get("image"))
                self._limits |= _limits_of_samples(tensors, input_ids == token)

    def take(self, samples: Sequence[int]) -> dict[str, Tensor]:
        """Returns the tensors of these samples. Samples that have no image get none, as from a processor."""
        if self._shows_media.any() and not self._shows_media[list(samples)].any():
            return {}  # Their rows, if they have any, are only padding.
        taken = {}
        for name, tensor in self._media.items():
            limits = self._limits[name].tolist()
            spans = _joined_where_adjacent([(limits[sample], limits[sample + 1]) for sample in samples])
            if len(spans) == 1:
                taken[name] = tensor[spans[0][0] : spans[0][1]]
            elif spans:
                # A copy to the GPU from memory that is not pinned would make the host wait.
                rows = sum(stop - start for start, stop in spans)
                joined = tensor.new_empty((rows, *tensor.shape[1:]), pin_memory=tensor.is_pinned())
                taken[name] = torch.cat([tensor[start:stop] for start, stop in spans], out=joined)
        kinds_with_pixels = {_kind_of(name) for name in taken if holds_pixels(name)}
        return {name: tensor for name, tensor in taken.items() if _kind_of(name) in kinds_with_pixels}


def _kind_of(name: str) -> str:
    return "video" if "video" in name or name == "second_per_grid_ts" else "image"


def _limits_of_samples(tensors: dict[str, Tensor], is_media_token: np.ndarray) -> dict[str, np.ndarray]:
    """Returns for each tensor the row at which each sample's rows start, and the one at which the last sample's end."""
    samples = len(is_media_token)
    one_row_each = np.arange(samples + 1)
    if _has_a_row_for_each_sample(tensors, is_media_token):
        return dict.fromkeys(tensors, one_row_each)

    entry_limits = _entries_of_samples(tensors, is_media_token)
    entries = entry_limits[-1]
    limits = {}
    for name, tensor in tensors.items():
        if name == _IMAGES_OF_EACH and len(tensor) != samples:
            limits[name] = _running_total(is_media_token.any(1))
            continue
        if len(tensor) == entries and name != _IMAGES_OF_EACH:
            limits[name] = entry_limits
            continue
        rows_of_entries = next((rows for rows in _rows_of_entries(tensors, entries) if rows.sum() == len(tensor)), None)
        if rows_of_entries is not None:
            limits[name] = _running_total(rows_of_entries)[entry_limits]
        elif len(tensor) == samples:
            limits[name] = one_row_each
        else:
            raise _not_splittable(name, tensor)
    return limits


def _has_a_row_for_each_sample(tensors: dict[str, Tensor], is_media_token: np.ndarray) -> bool:
    """Idefics and Llama 3.2 pad every sample to the same number of images, and BLIP has one image and no token."""
    if any(len(tensor) != len(is_media_token) for tensor in tensors.values()):
        return False
    if not is_media_token.any():
        return True
    # LLaVA-NeXT's further dimension is the tiles of one image, and a video's is its frames.
    lists_entries = any("sizes" in name or _kind_of(name) == "video" for name in tensors)
    return not lists_entries and any(tensor.ndim > _DIMENSIONS_OF_STACKED_IMAGES for tensor in tensors.values())


def _entries_of_samples(tensors: dict[str, Tensor], is_media_token: np.ndarray) -> np.ndarray:
    """Returns how many entries come before each sample, and the number of all."""
    if _IMAGES_OF_EACH in tensors:
        stated = _on_host(tensors[_IMAGES_OF_EACH])
        has_images = is_media_token.any(1)
        if np.count_nonzero(stated) == has_images.sum():
            counts = np.zeros(len(has_images), np.int64)
            counts[has_images] = stated[stated > 0]
            return _running_total(counts)

    listing = [tensor for name, tensor in tensors.items() if not holds_pixels(name) and name != _IMAGES_OF_EACH]
    entries = min(map(len, listing or tensors.values()))

    # Most models put another token between two entries, so that each is one run of image tokens.
    starts_run = np.diff(is_media_token.astype(np.int8), axis=1, prepend=0) == 1
    has_grid = any("grid_" in name for name in tensors)
    if starts_run.sum() == entries and not has_grid:
        return _running_total(starts_run.sum(1))

    # Otherwise the tokens are shared out by the entries' sizes. Both sides are scaled to the same total.
    tokens_before_sample = _running_total(is_media_token.sum(1))
    for sizes in _sizes_of_entries(tensors, entries):
        size_before_entry = _running_total(sizes)
        entry_starts = size_before_entry * tokens_before_sample[-1]
        sample_starts = tokens_before_sample * size_before_entry[-1]
        if tokens_before_sample[-1] and np.isin(sample_starts, entry_starts).all():
            return np.searchsorted(entry_starts, sample_starts)
    if starts_run.sum() == entries:  # The model adds tokens of its own to a grid, such as one for each line.
        return _running_total(starts_run.sum(1))
    raise _not_splittable(*next(iter(tensors.items())))


def _sizes_of_entries(tensors: dict[str, Tensor], entries: int) -> Iterator[np.ndarray]:
    """Yields numbers to which the entries' tokens may be proportional, the likeliest first."""
    for name, tensor in tensors.items():
        if len(tensor) != entries or tensor.is_floating_point() or holds_pixels(name):
            continue
        if tensor.ndim == 2 and "mask" not in name:  # a grid of patches, or a height and a width
            yield _on_host(tensor).prod(1)
        elif "position_ids" in name:  # Gemma 4 pads each image with patches at the position -1.
            yield (_on_host(tensor) >= 0).all(-1).sum(1)
    yield np.ones(entries, np.int64)


def _rows_of_entries(tensors: dict[str, Tensor], entries: int) -> Iterator[np.ndarray]:
    """Yields the ways in which the batch counts the patches or the tiles of each entry."""
    for tensor in tensors.values():
        if len(tensor) == entries and tensor.ndim <= 2 and not tensor.is_floating_point():
            yield _on_host(tensor).reshape(entries, -1).prod(1)


def _on_host(tensor: Tensor) -> np.ndarray:
    if not tensor.is_cpu:
        warnings.warn(
            "A batch with images is on the GPU already, so splitting it waits for the GPU in every step. Pass the "
            "batch as the processor returns it; the run moves each micro-batch itself.",
            stacklevel=1,
        )
    return np.from_dlpack(tensor.long().cpu())


def _running_total(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)])


def _joined_where_adjacent(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Drops the empty spans and joins those that touch, so that consecutive samples get a view and no copy."""
    joined: list[tuple[int, int]] = []
    for start, stop in spans:
        if joined and joined[-1][1] == start:
            joined[-1] = (joined[-1][0], stop)
        elif start < stop:
            joined.append((start, stop))
    return joined


def _not_splittable(name: str, tensor: Tensor) -> MediaNotSplittableError:
    return MediaNotSplittableError(
        f"The batch cannot be split into micro-batches: its image tokens do not show which sample each row of {name} "
        f"{tuple(tensor.shape)} belongs to. If the text was truncated inside an image, leave that sample out. "
        "Otherwise pass split_fn(inputs, target, micro_batch) to apply_recipe, or use micro_batch=null."
    )
