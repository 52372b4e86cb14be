"""Builds transformers models (`model=hf`).

A model is built in one of three ways:

- `model.pretrained=true`: transformers loads the weights. Quantized files are decoded by checkpoint/published/.
- `model.meta=true`: the weights stay on the meta device, and the run reads them from the files block by block, so
  that no rank ever holds the full model. Quantization implies this.
- `model.pretrained=false`: the weights are random.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from optforge.checkpoint.published.quantized import Dequantized, check_can_dequantize, dequantized, quantization_of
from optforge.checkpoint.published.weights import PublishedWeights
from optforge.errors import RecipeError, suggest
from optforge.interface import Interface, Objective
from optforge.losses.builtin import class_loss, seq2seq_loss, token_and_balancing_loss, token_loss
from optforge.models import hub, quirks
from optforge.models.auto_classes import auto_class_of, objective_of
from optforge.models.bundle import ModelBundle
from optforge.models.classes import set_labels
from optforge.models.processor import processor_of
from optforge.models.source import main_dtype, note_dtypes, note_generation, read_json, stored_weights
from optforge.models.source_loading import (
    check_has_no_codes,
    match_files,
    read_weights,
    weights_on_meta,
)
from optforge.models.tokenizer import load_tokenizer
from optforge.recipe.settings import ModelSettings
from optforge.runtime.quiet import no_logging
from optforge.techniques.huggingface import text_config

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_SINGLE_LABEL = "single_label_classification"


def import_transformers() -> ModuleType:
    """Imports transformers on first use, because that takes seconds and the built-in models do not need it."""
    # The models of transformers import torchao, for which torch logs two warnings that no user can act on.
    with no_logging():
        import transformers
        import transformers.modeling_utils

    transformers.logging.disable_progress_bar()
    return transformers


def build_hf(settings: ModelSettings, half: bool = False) -> ModelBundle:
    """Builds the model at `settings.name`. With `half`, weights that are stored in half precision stay in it."""
    transformers = import_transformers()
    name = hub.location(str(settings.name))
    revision = settings.revision
    trusts = settings.trust_remote_code

    with hub.loading(name):
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trusts)
    published_config = config.to_dict()
    published_padding = getattr(config.get_text_config(), "pad_token_id", None)
    change_config(config, settings.config)
    objective = objective_of(config, settings)
    if objective == "causal":
        quirks.make_attention_causal(config, name)
    quantization = quantization_of(published_config)
    if quantization and settings.pretrained:
        check_can_dequantize(quantization)
    _forget_quantization(config)
    if settings.classes and settings.classes != config.num_labels:
        set_labels(config, [f"LABEL_{number}" for number in range(settings.classes)])

    auto_class = auto_class_of(config, objective, settings)
    published = None
    new_weights: set[str] = set()
    with hub.loading(name):
        if settings.meta or (quantization and settings.pretrained):
            hub.weight_files(name, revision)  # These need safetensors files, and this refuses a model without any.
        stored = stored_weights(name, revision, download=settings.pretrained)
        files = dequantized(stored, published_config) if settings.pretrained else Dequantized(stored)
        # Random weights stand in for dequantized ones, whose dtype is then taken from the config.
        stored_dtype = main_dtype({} if quantization and not settings.pretrained else files.tensors, published_config)
        dtype = stored_dtype if half and settings.pretrained else torch.float32

        if not settings.pretrained:
            model = _from_config(auto_class, config, dtype, settings)
        elif settings.meta or files.is_quantized:
            with weights_on_meta():
                model = _from_config(auto_class, config, dtype, settings)
            published, new_weights = match_files(model, files, objective, name)
            _load_generation_config(model, name, revision)
            if not settings.meta:
                read_weights(model, published.weights)
        else:
            random_state = torch.get_rng_state()
            model, loading_info = auto_class.from_pretrained(
                name,
                config=config,
                revision=revision,
                dtype=dtype,
                trust_remote_code=trusts,
                ignore_mismatched_sizes=bool(settings.classes),
                output_loading_info=True,
            )
            new_weights = _weights_not_loaded(loading_info)
            if not new_weights:
                # Qwen3.5 draws values that it then loads over. Adapters have to start as they do with `model.meta`.
                torch.set_rng_state(random_state)
            if stored:
                published = PublishedWeights(model, files)
                check_has_no_codes(model, published, name)

        if objective == "embedding":
            new_weights = quirks.drop_missing_pooler(model, new_weights)
        if settings.tokenizer:
            bundle = bundle_of(model, objective, settings.tokenizer, trust_remote_code=trusts)
        else:
            bundle = bundle_of(model, objective, name, revision, trusts)
        if objective == "causal":
            processor = processor_of(model, name, revision, settings.tokenizer, trusts)
            bundle.interface = replace(bundle.interface, processor=processor)
        note_generation(bundle, name, revision, published_config | settings.config)
        bundle.source.config = read_json(name, "config.json", revision)

    source = bundle.source
    source.new = new_weights
    source.location = (name, revision)
    source.changed_keys = tuple(settings.config)
    source.has_own_tokenizer = not settings.tokenizer
    if not settings.pretrained:
        source.published_dtype = stored_dtype
        return bundle

    note_dtypes(bundle, published.weights if published else {}, stored_dtype)
    if published:
        source.published = published
        source.files = str(hub.weight_files(name, revision)[0].parent.absolute())
        if settings.meta:
            bundle.weights = published.weights

    same_padding = published_padding == getattr(config.get_text_config(), "pad_token_id", None)
    has_classes = objective == "classification" and config.num_labels > 1
    same_loss = not has_classes or published_config.get("problem_type") in (None, _SINGLE_LABEL)
    if same_padding and same_loss and not settings.config and not new_weights:
        # `from_pretrained(name)` gives this very model, so an exported adapter can name it as its base.
        source.name = name
        source.revision = revision
    return bundle


def change_config(config: "PreTrainedConfig", changes: dict[str, Any]) -> None:
    """Applies `model.config` in place. A dict for a sub-config, such as `text_config`, changes only its own keys."""
    for key, value in changes.items():
        if not hasattr(config, key):
            holders = [name for name in config.sub_configs if hasattr(getattr(config, name, None), key)]
            places = " or ".join(f"model.config.{holder}.{key}" for holder in holders)
            fix = f"Set {places}." if holders else suggest(key, config.to_dict())
            raise RecipeError(f"{type(config).__name__} has no setting '{key}'. {fix}")
        current = getattr(config, key)
        if isinstance(value, dict) and hasattr(current, "to_dict"):
            change_config(current, value)
        else:
            setattr(config, key, value)


def bundle_of(
    model: "PreTrainedModel",
    objective: Objective,
    tokenizer_name: str | None,
    tokenizer_revision: str | None = None,
    trust_remote_code: bool = False,
) -> ModelBundle:
    """Sets a transformers model up for training, and returns it with its loss and the interface for its data."""
    config = model.config
    if hasattr(config, "use_cache"):
        config.use_cache = False  # Only decoding reads the cache.
    # A config's label2id is often stale, so the names come from id2label.
    class_ids = {name: int(number) for number, name in (config.id2label or {}).items()}
    # A model with one output gives a score, and transformers refuses to load it with this problem type.
    if objective in ("classification", "image") and config.num_labels > 1:
        config.problem_type = _SINGLE_LABEL  # An export then computes the loss that was trained.

    if objective == "image":
        image_size = getattr(config, "image_size", 224)
        interface = Interface("image", classes=config.num_labels, class_ids=class_ids, image_size=image_size)
        return ModelBundle(model.train(), interface, class_loss)

    quirks.supply_token_types(model)
    quirks.let_gradients_into_reversible_layers(model)
    # A multimodal model has these settings in the config of its language model.
    of_text = text_config(model)
    if objective == "classification" and getattr(of_text, "pad_token_id", None) is None:
        # A decoder classifies by its last token, which it finds as the last that is not padding.
        eos = getattr(of_text, "eos_token_id", None) or 0
        of_text.pad_token_id = eos[0] if isinstance(eos, list) else eos
    interface = Interface(
        objective,
        vocab_size=model.get_input_embeddings().weight.shape[0],
        context=_context_length(model),
        classes=config.num_labels,
        class_ids=class_ids,
        tokenizer=(lambda: load_tokenizer(tokenizer_name, tokenizer_revision, trust_remote_code))
        if tokenizer_name
        else None,
        pad_id=getattr(of_text, "pad_token_id", None) or 0,
        token_types=getattr(config, "type_vocab_size", 0) > 1,
    )

    loss_fn: Callable[[Any, Any], Any]
    if objective == "seq2seq":
        loss_fn = seq2seq_loss
    elif objective == "classification":
        loss_fn = class_loss
    elif objective == "causal" and getattr(of_text, "output_router_logits", False):
        loss_fn = functools.partial(token_and_balancing_loss, of_text.router_aux_loss_coef)
        interface = replace(interface, needs_mask=True)
    else:
        loss_fn = token_loss
    return ModelBundle(model.train(), interface, loss_fn)


def _context_length(model: "PreTrainedModel") -> int | None:
    """Returns the most tokens that a sample can have, if the model has such a limit."""
    positions = getattr(text_config(model), "max_position_embeddings", None)
    if positions is not None and positions <= 0:  # XLNet says -1 for no limit.
        return None
    embeddings = getattr(model.base_model, "embeddings", None)
    position_table = getattr(embeddings, "position_embeddings", None)
    padding_index = getattr(position_table, "padding_idx", None)
    if positions and padding_index is not None:
        # RoBERTa counts its positions from after this index, so 514 rows with an index of 1 take 512 tokens.
        return positions - padding_index - 1
    return positions


def _from_config(
    auto_class: Any, config: "PreTrainedConfig", dtype: torch.dtype, settings: ModelSettings
) -> "PreTrainedModel":
    """Builds the model without loading its weights."""
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    own_class = getattr(config, "auto_map", {}).get(auto_class.__name__)
    # Without this, transformers would run the repository's newest code, whichever revision the user has read.
    # A class in another repository, as in "owner/other--modeling.Model", does not share the revision.
    if settings.trust_remote_code and settings.revision and own_class and "--" not in own_class:
        options["code_revision"] = settings.revision
    return auto_class.from_config(config, **options)


def _forget_quantization(config: "PreTrainedConfig") -> None:
    """Makes the config that of an ordinary model, which is what the dequantized weights are."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def _load_generation_config(model: "PreTrainedModel", name: str, revision: str | None) -> None:
    """Gives a model that was built from its config the generation config that `from_pretrained` would."""
    if model.can_generate() and hub.fetch(name, "generation_config.json", revision):
        model.generation_config = import_transformers().GenerationConfig.from_pretrained(name, revision=revision)


def _weights_not_loaded(loading_info: dict[str, Any]) -> set[str]:
    """Returns the names of the weights that the files lack, or have in another shape."""
    names = set(loading_info["missing_keys"])
    for mismatch in loading_info["mismatched_keys"]:
        # An entry is a name, or a tuple of the name and the two shapes.
        names.add(mismatch if isinstance(mismatch, str) else mismatch[0])
    return names
