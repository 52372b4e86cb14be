"""From model settings to a model."""

from typing import Any

from torch import nn

from optforge.errors import RecipeError
from optforge.interface import Interface
from optforge.models.built import Built, class_loss, token_loss
from optforge.models.hf import build_hf
from optforge.models.own import build_gpt2, build_small
from optforge.models.partial import add_lora, freeze
from optforge.models.presets import build_preset
from optforge.models.tokenizer import load_tokenizer
from optforge.models.vision import build_timm
from optforge.recipe.job import ModelSettings
from optforge.recipe.targets import call_target, import_target


def build_model(settings: ModelSettings) -> Built:
    builders = {"gpt2": build_gpt2, "hf": build_hf, "timm": build_timm, "preset": build_preset, "custom": _build_custom}
    built = builders.get(settings.kind, build_small)(settings)
    if settings.lora is not None:
        if settings.meta:
            raise RecipeError("model.lora starts its adapters beside real weights. Use model.meta=false with it.")
        built.model = add_lora(built.model, settings.lora, built.interface.objective)
    if settings.freeze:
        freeze(built.model, settings.freeze)
    return built


def _build_custom(settings: ModelSettings) -> Built:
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
    return Built(
        model, Interface(objective, vocab_size, classes=settings.classes, tokenizer=lambda: tokenizer), loss_fn
    )
