"""fusion.mixers: recurrent layers run the kernels of told_kernels.py for every batch, also one that is not unpadded."""

from optforge.techniques.huggingface import drop_generation_cache
from optforge.techniques.mixers.stand_ins import stand_ins_in, standing_in
from optforge.techniques.technique import Technique, Transformed


def _apply(target: Transformed) -> None:
    if target.optimizer is None or not target.recipe.fusion.mixers:
        return
    stand_ins = stand_ins_in(target.model)
    if stand_ins:
        target.patches.scopes.append(lambda: standing_in(stand_ins))
        drop_generation_cache(target.model, target.patches)  # The kernels return no state for a cache to keep.
        target.note_fusion("mixers")


MIXER_KERNELS = Technique("fusion", _apply)
