"""The layer fusions as one technique."""

from optforge.techniques.fusions.layers.gated_mlp import fuse_gated_mlps
from optforge.techniques.fusions.layers.lora import fuse_lora
from optforge.techniques.fusions.layers.norm import fuse_norms
from optforge.techniques.fusions.layers.rotary import fuse_rotary
from optforge.techniques.technique import Technique, Transformed


def _apply(target: Transformed) -> None:
    if target.optimizer is None:  # Decoding has kernels of its own, which read the model's layers as they are.
        return
    switches = target.recipe.fusion
    if switches.norm:
        fuse_norms(target)
    if switches.rotary:
        fuse_rotary(target)
    if switches.gated_mlp:
        fuse_gated_mlps(target)
    if switches.lora:
        fuse_lora(target)  # It comes last, since it wraps the MLP's forward method that the one before replaces.


LAYER_FUSIONS = Technique("fusion", _apply)
