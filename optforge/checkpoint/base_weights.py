"""The frozen weights that a checkpoint leaves out, and how it knows them again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from optforge.errors import RecipeError
from optforge.parallel.placement import checksum_of, fingerprint_of
from optforge.techniques.quantization.quantized_weights import QuantizedLayout


@dataclass(frozen=True)
class Base:
    folder: Path  # of the checkpoint
    name: str | None  # of the published model, if the run knew it
    quantization: str
    weights: dict[str, dict[str, Any]]  # the shape, fingerprint, checksum and bits (None if not quantized) of each key
    files: str | None = None  # the folder that held its safetensors

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: tuple(facts["shape"]) for key, facts in self.weights.items()}

    def check(self, key: str, fingerprint: int | None, checksum: int | None) -> None:
        """The fingerprint is of a sample as it was trained on, and the checksum of the whole published weight.

        An older checkpoint has only the first.
        """
        stored = self.weights[key]
        if fingerprint != stored["fingerprint"] or stored.get("checksum") not in (None, checksum):
            source = self.name or "the model that it was trained on"
            option = f", with quantization={self.quantization}" if self.weights[key]["bits"] else ""
            raise RecipeError(
                f"The checkpoint {self.folder} takes its frozen weights from {source}{option}, and {key} differs "
                "here. Use that model, in the same revision and with the same quantization."
            )

    def as_trained(self, key: str, published: Tensor) -> Tensor:
        """The weight as the training saw it."""
        bits = self.weights[key]["bits"]
        weight = QuantizedLayout(bits, published.shape[1], published.dtype).rounded(published) if bits else published
        self.check(key, fingerprint_of(weight), checksum_of(published))
        return weight
