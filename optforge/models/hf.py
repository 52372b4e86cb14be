"""Builds transformers models."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optforge.errors import RecipeError, suggest
from optforge.interface import Interface
from optforge.losses.builtin import class_loss, seq2seq_loss, token_and_balancing_loss, token_loss
from optforge.models import hub
from optforge.models.bundle import ModelBundle
from optforge.models.classes import set_labels
from optforge.models.source import main_dtype, note_dtypes, note_generation, read_json, stored_weights
from optforge.models.tokenizer import load_tokenizer
from optforge.parallel.placement import Stored, published_names
from optforge.recipe.job import ModelSettings
from optforge.techniques.blocks import find_blocks
from optforge.techniques.huggingface import initialise

_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "masked": "AutoModelForMaskedLM",
    "classification": "AutoModelForSequenceClassification",
    "image": "AutoModelForImageClassification",
}
_CAN_DEQUANTIZE = ("fp8", "mxfp4", "compressed-tensors")
_ONE_LABEL = "single_label_classification"
_HEAD_BY_ARCHITECTURE = {
    "ForCausalLM": "causal",
    "LMHeadModel": "causal",
    "ForMaskedLM": "masked",
    "ForSequenceClassification": "classification",
    "ForImageClassification": "classification",
}


def import_transformers() -> Any:
    """Imports it on first use, because that takes seconds and the built-in models do not need it."""
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers


def build_hf(settings: ModelSettings, half: bool = False) -> ModelBundle:
    """With `half`, weights that are stored in half precision stay in it."""
    transformers = import_transformers()
    name, revision = hub.location(str(settings.name)), settings.revision
    with hub.loading(name):
        config = transformers.AutoConfig.from_pretrained(name, revision=revision)
    published = config.to_dict()
    change_config(config, settings.config)
    objective = _objective(config, settings)
    if settings.pretrained:
        _ask_for_dequantizing(config, settings)
    if settings.classes and settings.classes != config.num_labels:
        set_labels(config, [f"LABEL_{number}" for number in range(settings.classes)])
    auto, weights, new = getattr(transformers, _AUTO_CLASSES[objective]), None, set()
    with hub.loading(name):
        stored = stored_weights(name, revision, download=settings.pretrained)
        dtype = main_dtype(stored, published)
        options: dict[str, Any] = {"dtype": dtype if half and settings.pretrained else torch.float32}
        if settings.meta:
            weights = hub.weight_files(name, revision)[0].parent
            with _weights_on_meta():
                model = auto.from_config(config, **options)
            new = _start_new_head(model, stored, objective)
        elif settings.pretrained:
            options |= {"ignore_mismatched_sizes": bool(settings.classes), "output_loading_info": True}
            model, loading = auto.from_pretrained(name, config=config, revision=revision, **options)
            _check_scales_were_read(model, stored, loading, name)
            new = {*loading["missing_keys"], *(k if isinstance(k, str) else k[0] for k in loading["mismatched_keys"])}
        else:
            model = auto.from_config(config, **options)
        bundle = describe(model, objective, (settings.tokenizer, None) if settings.tokenizer else (name, revision))
        note_generation(bundle, name, revision, published | settings.config)
        bundle.source.config = read_json(name, "config.json", revision)
    bundle.weights, bundle.source.new = weights, new
    bundle.source.location = name, revision
    bundle.source.changed_keys = tuple(settings.config)
    bundle.source.has_own_tokenizer = not settings.tokenizer
    if not settings.pretrained:
        bundle.source.published_dtype = dtype
        return bundle
    note_dtypes(bundle, stored, dtype)
    if stored and not published.get("quantization_config"):  # quantized files do not hold the model's own weights
        bundle.source.files = str(hub.weight_files(name, revision)[0].parent.absolute())
    same_config = not settings.config and published.get("pad_token_id") == getattr(config, "pad_token_id", None)
    same_loss = objective != "classification" or published.get("problem_type") in (None, _ONE_LABEL)
    if same_config and not new and same_loss:
        bundle.source.name, bundle.source.revision = name, revision
    return bundle


def _ask_for_dequantizing(config: Any, settings: ModelSettings) -> None:
    """The layers that transformers makes for these formats are for inference, and on a GPU it would keep them."""
    stored = getattr(config, "quantization_config", None)
    if not stored:
        return
    method = stored.get("quant_method", "bitsandbytes")
    if settings.meta:
        raise RecipeError(
            f"{settings.name} is stored quantized ({method}), and model.meta=true, which quantization implies, would "
            "read it without its scales. Use model.meta=false"
        )
    if method in _CAN_DEQUANTIZE:
        config.quantization_config = stored | {"dequantize": True}


def _check_scales_were_read(model: Any, stored: dict[str, Stored], loading: dict[str, Any], name: str) -> None:
    """With no quantization_config, or one that it does not know, transformers casts the codes and drops the scales."""
    weights = dict(model.named_parameters())
    for key in (key for key, each in stored.items() if each.is_quantized and key in weights):
        layer = key.rpartition(".")[0]
        has_lost_scales = any(other.startswith(f"{layer}.") for other in loading["unexpected_keys"])
        if weights[key].is_floating_point() and has_lost_scales:
            raise RecipeError(
                f"{name} stores {key} quantized, in a way that transformers does not read with its scales. Use the "
                "model's unquantized version."
            )


def change_config(config: Any, changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if not hasattr(config, key):
            raise RecipeError(f"{type(config).__name__} has no setting '{key}'. {suggest(key, config.to_dict())}")
        if isinstance(value, dict) and hasattr(getattr(config, key), "to_dict"):
            change_config(getattr(config, key), value)
        else:
            setattr(config, key, value)


def describe(model: Any, objective: Any, tokenizer: tuple[str | None, str | None]) -> ModelBundle:
    config = model.config
    if hasattr(config, "use_cache"):
        config.use_cache = False  # only decoding reads the cache
    class_ids = {name: int(number) for number, name in (config.id2label or {}).items()}  # label2id is often stale
    if objective in ("classification", "image"):
        config.problem_type = _ONE_LABEL  # so that an export computes the loss that was trained
    if objective == "image":
        size = getattr(config, "image_size", 224)
        interface = Interface("image", classes=config.num_labels, class_ids=class_ids, image_size=size)
        return ModelBundle(model.train(), interface, class_loss)
    if objective == "classification" and getattr(config, "pad_token_id", None) is None:
        end = getattr(config, "eos_token_id", None) or 0
        config.pad_token_id = end[0] if isinstance(end, list) else end  # a decoder finds its last token by this
    interface = Interface(
        objective,
        vocab_size=model.get_input_embeddings().weight.shape[0],
        context=_context(model),
        classes=config.num_labels,
        class_ids=class_ids,
        tokenizer=(lambda: load_tokenizer(*tokenizer)) if tokenizer[0] else None,
        pad_id=getattr(config, "pad_token_id", None) or 0,
        token_types=getattr(config, "type_vocab_size", 0) > 1,
    )
    loss_fn: Any = {"seq2seq": seq2seq_loss, "classification": class_loss}.get(objective, token_loss)
    if objective == "causal" and getattr(config, "output_router_logits", False):
        loss_fn = functools.partial(token_and_balancing_loss, config.router_aux_loss_coef)
        interface = replace(interface, needs_mask=True)
    return ModelBundle(model.train(), interface, loss_fn)


def _context(model: Any) -> int | None:
    positions = getattr(model.config, "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)  # RoBERTa counts its positions from after this index
    return positions - reserved - 1 if positions and reserved is not None else positions


def _objective(config: Any, settings: ModelSettings) -> str:
    head: str | None = settings.head
    if head == "auto" and settings.classes:
        head = "classification"
    elif head == "auto":
        architecture = (config.architectures or [""])[0]
        head = next((kind for suffix, kind in _HEAD_BY_ARCHITECTURE.items() if architecture.endswith(suffix)), None)
        if head != "classification" and getattr(config, "is_encoder_decoder", False):
            head = "seq2seq"
    if head is None:
        raise RecipeError(
            f"The config of {settings.name} does not say which head it has. "
            "Set model.head to causal, seq2seq, masked or classification."
        )
    return "image" if head == "classification" and hasattr(config, "num_channels") else head


def _start_new_head(model: Any, stored: dict[str, Stored], objective: str) -> set[str]:
    """Gives values to the meta weights that the files lack, and returns their names."""
    named = list(model.named_parameters(remove_duplicate=False))
    found = {
        weight
        for name, weight in named
        if any(key in stored and stored[key].shape == weight.shape for key in published_names(model, name))
    }
    new = {name: weight for name, weight in named if weight not in found}
    in_blocks = {weight for block in find_blocks(model) for weight in block.parameters()}
    for name, weight in new.items():
        if objective not in ("classification", "image") or weight in in_blocks:
            raise RecipeError(
                f"The files have no {name} of this shape, and model.meta=true, which quantization implies, reads them "
                "as they are. Use model.meta=false, under which transformers converts them."
            )
        torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros(weight.shape, dtype=weight.dtype)))
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in new):
        initialise(model, model.get_submodule(owner))
    return set(new)


@contextmanager
def _weights_on_meta() -> Iterator[None]:
    """Buffers stay real, since no checkpoint holds those that a model computes as it is built."""

    def to_meta(_: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
