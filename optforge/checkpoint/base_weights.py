"""The frozen weights that a checkpoint leaves out, and how it knows them again.

A LoRA checkpoint of an 8B model would be 16 GB with them, and is a few megabytes without. In their place, its manifest
names the published model, and has each weight's fingerprint and checksum from parallel/fingerprints.py.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

from torch import Tensor

from optforge.errors import RecipeError
from optforge.kernels.quantize import QuantizedLayout
from optforge.parallel.fingerprints import checksum_of, fingerprint_of


class BaseWeight(TypedDict):
    """The manifest's entry for one weight that is left out."""

    shape: tuple[int, ...] | list[int]
    fingerprint: int
    checksum: NotRequired[int | None]  # An older checkpoint has none.
    bits: int | None  # It is None if the weight was not quantized.


@dataclass(frozen=True)
class Base:
    """The model from which a checkpoint takes its frozen weights.

    Attributes:
        folder: The checkpoint's folder.
        name: The name of the published model, if the run knew it.
        quantization: The recipe's `quantization`.
        weights: The weights that are left out, by their key in the model's state dict.
        files: The folder that held the published safetensors files, if the run knew it.
    """

    folder: Path
    name: str | None
    quantization: str
    weights: dict[str, BaseWeight]
    files: str | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight that is left out."""
        return {key: tuple(weight["shape"]) for key, weight in self.weights.items()}

    def check(self, key: str, fingerprint: int | None, checksum: int | None) -> None:
        """Refuses a weight whose fingerprint or checksum is not that of the one that was left out."""
        stored = self.weights[key]
        stored_checksum = stored.get("checksum")
        checksum_differs = stored_checksum is not None and stored_checksum != checksum
        if fingerprint != stored["fingerprint"] or checksum_differs:
            source = self.name or "the model that it was trained on"
            option = f", with quantization={self.quantization}" if stored["bits"] else ""
            raise RecipeError(
                f"The checkpoint {self.folder} takes its frozen weights from {source}{option}, and {key} differs "
                "here. Use that model, in the same revision and with the same quantization."
            )

    def as_trained(self, key: str, published: Tensor) -> Tensor:
        """Checks the published weight, and returns it as the training saw it, which is rounded if it was quantized."""
        bits = self.weights[key]["bits"]
        weight = published
        if bits:
            weight = QuantizedLayout(bits, published.shape[-1], published.dtype).rounded(published)
        self.check(key, fingerprint_of(weight), checksum_of(published))
        return weight
