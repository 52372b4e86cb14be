"""From model settings to a model."""

from typing import Any

from torch import nn

from optforge.checkpoint.module_state import load_plain, widen_to
from optforge.checkpoint.reader import Checkpoint
from optforge.checkpoint.weight_files import list_weights, over_published
from optforge.errors import RecipeError
from optforge.interface import Interface
from optforge.losses.builtin import class_loss, token_loss
from optforge.models.bundle import ModelBundle
from optforge.models.hf import build_hf
from optforge.models.identity import check_same_model, has_adapters
from optforge.models.own import build_gpt2, build_small
from optforge.models.partial import add_lora, freeze, plain_name, reads_base
from optforge.models.presets import build_preset
from optforge.models.tokenizer import load_tokenizer
from optforge.models.vision import build_timm
from optforge.models.vocabulary import checkpoint_rows, grow_vocabulary, tokenizer_rows
from optforge.optim.muon import mark_hidden_matrices
from optforge.recipe.job import ModelSettings
from optforge.recipe.targets import call_target, import_target
from optforge.techniques.quantization.quantized_weights import QuantizedLayout


def build_model(
    settings: ModelSettings,
    checkpoint: Checkpoint | None = None,
    *,
    half: bool = False,
    grow: bool = False,
    resumed: Checkpoint | None = None,
) -> ModelBundle:
    """`checkpoint` is that of `model.weights`, and `resumed` one that a run will load into the model.

    With `half`, weights stay in the half precision that they are stored in, and the recipe widens those that train.
    With `grow`, the embedding gets rows for all of the tokenizer.
    """
    bundle = build_source(settings, half)
    adapt(bundle, settings, checkpoint, grow=grow, resumed=resumed)
    if half and bundle.source.published_dtype and not checkpoint:
        for weight in bundle.model.parameters():
            if not weight.requires_grad and weight.is_floating_point():
                weight.data = weight.data.to(bundle.source.published_dtype)
    if resumed:
        widen_to(bundle.model, resumed)
    return bundle


def build_source(settings: ModelSettings, half: bool = False) -> ModelBundle:
    """The model as it is published, or as its class makes it."""
    if settings.kind in ("hf", "gpt2"):
        bundle = (build_hf if settings.kind == "hf" else build_gpt2)(settings, half)
    else:
        builders = {"timm": build_timm, "preset": build_preset, "custom": _build_custom}
        bundle = builders.get(settings.kind, build_small)(settings)
    if not bundle.source.dtypes:
        bundle.source.dtypes = {key: w.dtype for key, w in bundle.model.named_parameters(remove_duplicate=False)}
    # Only safetensors say which dtype a weight is stored in, so only they load the same under every precision.
    if bundle.source.files or (settings.kind == "gpt2" and settings.pretrained):
        bundle.source.origin = "@".join(filter(None, (settings.name, settings.revision)))
        bundle.source.unchanged = {name for name, _ in bundle.model.named_parameters(remove_duplicate=False)}
    return bundle


def adapt(
    bundle: ModelBundle,
    settings: ModelSettings,
    checkpoint: Checkpoint | None,
    *,
    grow: bool = False,
    resumed: Checkpoint | None = None,
    rounds_base: bool = True,
) -> None:
    """Gives it its added tokens, the checkpoint's weights and its adapters, and freezes what does not train.

    Without `rounds_base`, the weights that the checkpoint's run had quantized stay as they are published.
    """
    can_grow = settings.kind in ("hf", "gpt2", "preset") and bundle.interface.objective not in ("image", "image_text")
    can_grow = can_grow and "vocab_size" not in settings.config
    # The weights of a plain run can be the base of a LoRA run.
    into_base = settings.lora is None or not (checkpoint and has_adapters(checkpoint))
    if checkpoint and can_grow:
        grow_vocabulary(bundle, checkpoint_rows(bundle, checkpoint))
    if checkpoint and into_base:
        _load(bundle, settings, checkpoint, rounds_base)
    if can_grow and into_base and (resumed or grow):
        rows = checkpoint_rows(bundle, resumed) if resumed else tokenizer_rows(bundle)
        if settings.meta and rows > (bundle.interface.vocab_size or rows):
            raise RecipeError(
                f"The tokenizer has {rows:,} tokens and the model {bundle.interface.vocab_size:,}, and model.meta=true "
                "loads only weights that are stored. Use model.meta=false, which adds rows for the new tokens."
            )
        grow_vocabulary(bundle, rows)
    if settings.lora is not None:
        bundle.model = add_lora(bundle.model, settings.lora, bundle.interface.objective)
        if reads_base(settings.lora):  # and so may have changed it
            bundle.source.unchanged.clear()
        for name, weight in bundle.model.named_parameters():
            if plain_name(name) in bundle.source.grown:  # no adapter could teach a new token
                weight.requires_grad_(True)
    if checkpoint and not into_base:
        _load(bundle, settings, checkpoint, rounds_base)
    if settings.freeze:
        freeze(bundle.model, settings.freeze)
    mark_hidden_matrices(bundle.model)


def published_and_frozen(bundle: ModelBundle, quantized_layouts: dict[str, QuantizedLayout]) -> set[str]:
    """The weights that a checkpoint can leave to the published model, under a run that packs those."""
    source, bits = bundle.source, {plain_name(name): packing.bits for name, packing in quantized_layouts.items()}
    unchanged = source.unchanged - source.new - {key for key, had in source.rounded.items() if bits.get(key) != had}
    return {
        name for name, w in bundle.model.named_parameters() if not w.requires_grad and plain_name(name) in unchanged
    }


def _load(bundle: ModelBundle, settings: ModelSettings, checkpoint: Checkpoint, rounds_base: bool) -> None:
    check_same_model(settings, bundle, checkpoint)
    load_plain(bundle.model, checkpoint, rounds_base)
    bundle.source.unchanged &= {plain_name(key) for key in checkpoint.base.weights}
    bundle.source.rounded = {
        plain_name(key): facts["bits"] for key, facts in checkpoint.base.weights.items() if facts["bits"]
    }
    if bundle.weights:
        bundle.weights = over_published(checkpoint, list_weights(bundle.weights))


def _build_custom(settings: ModelSettings) -> ModelBundle:
    if settings.head in ("seq2seq", "masked"):
        raise RecipeError("For model=custom, model.head is causal or classification, or auto with data=custom.")
    tokenizer = load_tokenizer(settings.tokenizer)
    reads_text = settings.head != "auto"
    vocab_size = settings.vocab_size or (tokenizer.vocab_size if reads_text else None)
    offered = {"vocab_size": vocab_size, "classes": settings.classes}
    model = call_target(str(settings._target_), "model", settings.arguments, **offered)
    if not isinstance(model, nn.Module):
        raise RecipeError(
            f"model._target_={settings._target_} gave a {type(model).__name__}. It has to give an nn.Module."
        )
    loss_fn: Any = {"causal": token_loss, "classification": class_loss}.get(settings.head)
    if settings.loss:
        loss_fn = import_target(settings.loss, "model.loss")
        loss_fn = loss_fn() if isinstance(loss_fn, type) else loss_fn
    objective: Any = settings.head if reads_text else "custom"
    interface = Interface(objective, vocab_size, classes=settings.classes, tokenizer=lambda: tokenizer)
    return ModelBundle(model, interface, loss_fn)
