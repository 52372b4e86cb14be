"""Says what the recipe, the model or the GPU has against running a batch with varlen attention."""

from optforge.techniques.attention.private_mask_making import MASKED_IMPLEMENTATIONS
from optforge.techniques.huggingface import causal_part, has_reversible_layers
from optforge.techniques.technique import Transformed
from optforge.techniques.unpad.decoder import Decoder
from optforge.techniques.unpad.kernel_checks import Feature, dropout_mismatch, kernel_mismatch
from optforge.techniques.unpad.parity import UnpadParityCheck
from optforge.techniques.unpad.rows import Form


class Obstacles:
    """Asks the recipe, the parity check and the checks of the kernels in turn. Each check runs once.

    Args:
        target: The model and its recipe. No technique may have changed the model yet.
        decoder: The model's decoder, if it has a known one.

    Attributes:
        latest: The latest reason for which a batch could not use varlen attention.
    """

    def __init__(self, target: Transformed, decoder: Decoder | None) -> None:
        self._target = target
        self.recipe = target.recipe
        self.model_name = type(causal_part(target.model) or target.model).__name__
        self.decoder = decoder
        self.parity_check = None if decoder is None else UnpadParityCheck(decoder)
        self.latest: str | None = None

    def allow_varlen(self, form: Form, longest: int, has_image_spans: bool = False) -> bool:
        """Returns whether `to_varlen` finds nothing. Otherwise it keeps the reason as `latest`."""
        reason = self.to_varlen(form, longest, has_image_spans)
        if reason is not None:
            self.latest = reason
        return reason is None

    def is_model_at_fault(self, form: Form) -> bool:
        """Returns whether the recipe allows unpadding, and the model has failed its parity check."""
        if self.parity_check is None or self.recipe.fusion.against_unpadding(self.recipe, shapes_vary=True):
            return False
        return self.parity_check.mismatch_with_varlen(form) is not None

    def to_varlen(self, form: Form, longest: int, has_image_spans: bool = False) -> str | None:
        """Returns why a batch with records of up to `longest` tokens cannot get varlen attention, or None if it can."""
        recipe = self.recipe
        name = self.model_name
        decoder = self.decoder
        parity_check = self.parity_check
        if decoder is None and has_reversible_layers(self._target.model):
            return f"{name} has reversible layers, which run the batch again in a backward pass of their own"
        if decoder is None or parity_check is None:
            return f"{name} is neither a causal transformers model nor optforge's GPT"
        if not recipe.fusion.unpad:
            return "fusion.unpad is off"
        if conflict := recipe.fusion.against_unpadding(recipe, shapes_vary=form not in ("packed", "full")):
            return conflict

        if decoder.attention not in MASKED_IMPLEMENTATIONS:
            return f"{name} runs {decoder.attention} attention, and not sdpa"
        if mismatch := parity_check.mismatch_with_varlen(form):
            return f"{name} was tried, and {mismatch}"
        if longest > parity_check.longest_record:
            return f"a record is longer than the attention window of {parity_check.longest_record} tokens"
        if (
            recipe.cuda_graphs.is_on
            and form == "packed"
            and not all(each.is_told for each in parity_check.mixers.values())
        ):
            return f"some layers of {name} have to be given their records apart, which a CUDA graph cannot do"
        if self._target.device.type != "cuda":
            return None

        device = self._target.device
        dtype = self._target.dtypes.compute
        features: list[Feature | None] = [None, *sorted(parity_check.features)]
        if has_image_spans:
            features.append("image spans")
        for feature in features:
            if mismatch := kernel_mismatch(device, dtype, feature):
                return mismatch.reason
        if decoder.module.training:
            for head_sizes in parity_check.heads_with_dropout:
                if mismatch := dropout_mismatch(device, dtype, head_sizes):
                    return mismatch.reason
        return None

    def allow_records_apart(self, form: Form) -> bool:
        """Returns whether the whole decoder can run on each record alone. Its blocks then run several times a pass."""
        recipe = self.recipe
        is_sharded = not recipe.sharding.keeps_full_weights
        ranks_step_together = is_sharded or recipe.is_model_parallel or recipe.pipeline.is_on
        needs_few_shapes = recipe.cuda_graphs.is_on or recipe.compile_mode.is_on
        if self.parity_check is None or ranks_step_together or needs_few_shapes:
            return False
        return self.parity_check.mismatch_when_apart(form) is None
