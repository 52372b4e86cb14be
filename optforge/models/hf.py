"""Builds transformers models (`model=hf`).

A model is built in one of three ways:

- `model.pretrained=true`: transformers loads the weights.
- `model.meta=true`: the weights stay on the meta device, and the run reads them from the files block by block, so
  that no rank ever holds the full model. Quantization implies this.
- `model.pretrained=false`: the weights are random.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from optforge.errors import RecipeError, suggest
from optforge.interface import Interface, Objective
from optforge.losses.builtin import class_loss, seq2seq_loss, token_and_balancing_loss, token_loss
from optforge.models import hub
from optforge.models.auto_classes import auto_class_of, objective_of
from optforge.models.bundle import ModelBundle
from optforge.models.classes import set_labels
from optforge.models.processor import processor_of
from optforge.models.source import main_dtype, note_dtypes, note_generation, read_json, stored_weights
from optforge.models.tokenizer import load_tokenizer
from optforge.parallel.stored_weights import Stored, published_names
from optforge.recipe.settings import ModelSettings
from optforge.techniques.blocks import find_blocks
from optforge.techniques.huggingface import initialise, text_config

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_CAN_DEQUANTIZE = ("fp8", "mxfp4", "compressed-tensors")
_SINGLE_LABEL = "single_label_classification"


def import_transformers() -> ModuleType:
    """Imports transformers on first use, because that takes seconds and the built-in models do not need it."""
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers


def build_hf(settings: ModelSettings, half: bool = False) -> ModelBundle:
    """Builds the model at `settings.name`. With `half`, weights that are stored in half precision stay in it."""
    transformers = import_transformers()
    name = hub.location(str(settings.name))
    revision = settings.revision
    trusts = settings.trust_remote_code

    with hub.loading(name):
        _check_may_run_own_code(name, settings)
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trusts)
    published_config = config.to_dict()
    published_padding = getattr(config.get_text_config(), "pad_token_id", None)
    change_config(config, settings.config)
    objective = objective_of(config, settings)
    if settings.pretrained:
        _ask_for_dequantizing(config, settings)
    if settings.classes and settings.classes != config.num_labels:
        set_labels(config, [f"LABEL_{number}" for number in range(settings.classes)])

    auto_class = auto_class_of(config, objective, settings)
    weights_folder = None
    new_weights: set[str] = set()
    with hub.loading(name):
        stored = stored_weights(name, revision, download=settings.pretrained)
        stored_dtype = main_dtype(stored, published_config)
        dtype = stored_dtype if half and settings.pretrained else torch.float32
        if settings.meta:
            weights_folder = hub.weight_files(name, revision)[0].parent
            with _weights_on_meta():
                model = auto_class.from_config(config, dtype=dtype, trust_remote_code=trusts)
            new_weights = _initialise_new_head(model, stored, objective)
        elif settings.pretrained:
            model, loading_info = auto_class.from_pretrained(
                name,
                config=config,
                revision=revision,
                dtype=dtype,
                trust_remote_code=trusts,
                ignore_mismatched_sizes=bool(settings.classes),
                output_loading_info=True,
            )
            _check_scales_were_read(model, stored, loading_info, name)
            new_weights = _weights_not_loaded(loading_info)
        else:
            model = auto_class.from_config(config, dtype=dtype, trust_remote_code=trusts)

        if settings.tokenizer:
            bundle = bundle_of(model, objective, settings.tokenizer, trust_remote_code=trusts)
        else:
            bundle = bundle_of(model, objective, name, revision, trusts)
        if objective == "causal":
            processor = processor_of(model, name, revision, settings.tokenizer, trusts)
            bundle.interface = replace(bundle.interface, processor=processor)
        note_generation(bundle, name, revision, published_config | settings.config)
        bundle.source.config = read_json(name, "config.json", revision)

    bundle.weights = weights_folder
    source = bundle.source
    source.new = new_weights
    source.location = (name, revision)
    source.changed_keys = tuple(settings.config)
    source.has_own_tokenizer = not settings.tokenizer
    if not settings.pretrained:
        source.published_dtype = stored_dtype
        return bundle

    note_dtypes(bundle, stored, stored_dtype)
    # Quantized files hold codes and scales, and not the weights that this model has.
    if stored and not published_config.get("quantization_config"):
        source.files = str(hub.weight_files(name, revision)[0].parent.absolute())

    same_padding = published_padding == getattr(config.get_text_config(), "pad_token_id", None)
    same_loss = objective != "classification" or published_config.get("problem_type") in (None, _SINGLE_LABEL)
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
    if objective in ("classification", "image"):
        config.problem_type = _SINGLE_LABEL  # An export then computes the loss that was trained.

    if objective == "image":
        image_size = getattr(config, "image_size", 224)
        interface = Interface("image", classes=config.num_labels, class_ids=class_ids, image_size=image_size)
        return ModelBundle(model.train(), interface, class_loss)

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


def _check_may_run_own_code(name: str, settings: ModelSettings) -> None:
    """Refuses a model that only its own Python files can build, unless the user has said that those may run."""
    config = read_json(name, "config.json", settings.revision)
    is_known = config.get("model_type") in import_transformers().CONFIG_MAPPING
    if config.get("auto_map") and not is_known and not settings.trust_remote_code:
        raise RecipeError(
            f"{name} is built by Python files of its own, which can do anything on this machine. If you have read "
            "them or trust their authors, set model.trust_remote_code=true."
        )


def _context_length(model: "PreTrainedModel") -> int | None:
    """Returns the most tokens that a sample can have, if the model has such a limit."""
    positions = getattr(text_config(model), "max_position_embeddings", None)
    embeddings = getattr(model.base_model, "embeddings", None)
    position_table = getattr(embeddings, "position_embeddings", None)
    padding_index = getattr(position_table, "padding_idx", None)
    if positions and padding_index is not None:
        # RoBERTa counts its positions from after this index, so 514 rows with an index of 1 take 512 tokens.
        return positions - padding_index - 1
    return positions


def _ask_for_dequantizing(config: "PreTrainedConfig", settings: ModelSettings) -> None:
    """Has transformers load a quantized checkpoint as ordinary weights.

    The layers that it makes for these formats are for inference only, and on a GPU it would keep them.
    """
    quantization = getattr(config, "quantization_config", None)
    if not quantization:
        return
    method = quantization.get("quant_method", "bitsandbytes")
    if settings.meta:
        raise RecipeError(
            f"{settings.name} is stored quantized ({method}), and model.meta=true, which quantization implies, would "
            "read it without its scales. Use model.meta=false"
        )
    if method in _CAN_DEQUANTIZE:
        config.quantization_config = quantization | {"dequantize": True}


def _check_scales_were_read(
    model: nn.Module, stored: dict[str, Stored], loading_info: dict[str, Any], name: str
) -> None:
    """Refuses a quantized checkpoint that transformers has loaded without its scales.

    With no quantization_config, or one that it does not know, it casts the codes to floats and drops the scales.
    """
    weights = dict(model.named_parameters())
    for key, stored_weight in stored.items():
        if not stored_weight.is_quantized or key not in weights:
            continue
        layer_name, _, _ = key.rpartition(".")
        has_lost_scales = any(unread.startswith(f"{layer_name}.") for unread in loading_info["unexpected_keys"])
        if weights[key].is_floating_point() and has_lost_scales:
            raise RecipeError(
                f"{name} stores {key} quantized, in a way that transformers does not read with its scales. Use the "
                "model's unquantized version."
            )


def _weights_not_loaded(loading_info: dict[str, Any]) -> set[str]:
    """Returns the names of the weights that the files lack, or have in another shape."""
    names = set(loading_info["missing_keys"])
    for mismatch in loading_info["mismatched_keys"]:
        # An entry is a name, or a tuple of the name and the two shapes.
        names.add(mismatch if isinstance(mismatch, str) else mismatch[0])
    return names


def _initialise_new_head(model: "PreTrainedModel", stored: dict[str, Stored], objective: Objective) -> set[str]:
    """Gives values to the meta weights that the files lack, and returns their names.

    Only a classifier may lack any, and only outside its blocks.
    """
    named_weights = list(model.named_parameters(remove_duplicate=False))
    # This is a set of weights and not of names, since the files have a tied weight under only one of its names.
    in_files = set()
    for name, weight in named_weights:
        if any(key in stored and stored[key].shape == weight.shape for key in published_names(model, name)):
            in_files.add(weight)
    new = {name: weight for name, weight in named_weights if weight not in in_files}

    in_blocks = {weight for block in find_blocks(model) for weight in block.parameters()}
    for name, weight in new.items():
        if objective not in ("classification", "image") or weight in in_blocks:
            raise RecipeError(
                f"The files have no {name} of this shape, and model.meta=true, which quantization implies, reads them "
                "as they are. Use model.meta=false, under which transformers converts them."
            )
        torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros(weight.shape, dtype=weight.dtype)))

    module_names = dict.fromkeys(name.rpartition(".")[0] for name in new)
    for module_name in module_names:
        initialise(model, model.get_submodule(module_name))
    return set(new)


@contextmanager
def _weights_on_meta() -> Iterator[None]:
    """Moves each parameter to the meta device as a module registers it.

    Unlike under `torch.device("meta")`, buffers stay real: no file holds those that a model computes as it is built.
    """

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        # None keeps the parameter as it is, and with it any tie.
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
