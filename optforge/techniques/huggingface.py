"""Where transformers and PEFT keep things: the modules, attributes and names of weights that the techniques rely on.

When a release of either library moves something, this is the file to mend. Two others know more of one part each:
attention/private_masking.py replaces the functions that build masks, and fusions/layers/peft_layers.py reads PEFT's
LoRA layers.

Neither library is imported here. A process that has one of their models has imported it already, so their modules are
looked up in `sys.modules`. Their classes cannot be named for the same reason, and are typed as `Any`.
"""

import re
import sys
from typing import Any, NamedTuple

from torch import Tensor, nn

from optforge.runtime import private
from optforge.techniques.patches import Patches

# Models.

SENTENCE_HEAD = "sentence_head"  # The child by which optforge makes an embedding model of one without a head.


def config_of_layer(config: Any, index: int | None) -> Any:
    """Returns the config that gives one layer's sizes. Where they differ, as in Gemma 4, the whole config refuses."""
    if index is not None and getattr(config, "is_heterogeneous", False):
        return config.per_layer_config[index]
    return config


def pretrained_model_class() -> Any:
    """Returns transformers' `PreTrainedModel`, or None if this process has no transformers model."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return None if modeling is None else modeling.PreTrainedModel


def pretrained_parts(model: nn.Module) -> list[Any]:
    """Returns the transformers models in `model`, outermost first: say a `LlamaForCausalLM` and its `LlamaModel`."""
    base_class = pretrained_model_class()
    if base_class is None:
        return []
    return [module for module in model.modules() if isinstance(module, base_class)]


def outermost_part(model: nn.Module) -> Any:
    """Returns the first of the `pretrained_parts` without looking through the others, or None if there is none."""
    base_class = pretrained_model_class()
    if base_class is None:
        return None
    return next((module for module in model.modules() if isinstance(module, base_class)), None)


def causal_part(model: nn.Module) -> Any:
    """Returns the outermost transformers model in `model` if it predicts each next token, and otherwise None.

    That is a `LlamaForCausalLM`, and also a `Gemma3ForConditionalGeneration`, which may be shown images with its text.
    """
    outermost = outermost_part(model)
    if outermost is None:
        return None
    if getattr(outermost.config, "is_encoder_decoder", False):
        return None
    if any(cls.__name__.endswith(("ForCausalLM", "LMHeadModel")) for cls in type(outermost).__mro__):
        return outermost
    generates_from_text = outermost.can_generate() and outermost.main_input_name == "input_ids"
    if generates_from_text and (_is_listed_as_causal(outermost) or _nested_language_model(outermost) is not None):
        return outermost
    return None


def _is_listed_as_causal(model: Any) -> bool:
    """Whether an Auto class for language models builds this one, whatever its name is."""
    auto_models = sys.modules.get("transformers.models.auto.modeling_auto")
    tables = ("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES")
    names = {getattr(auto_models, table, {}).get(model.config.model_type) for table in tables}
    return any(cls.__name__ in names for cls in type(model).__mro__)


def has_reversible_layers(model: nn.Module) -> bool:
    """Whether the model's layers recompute their inputs in a backward pass of their own, as in Reformer."""
    return any(hasattr(module, "backward_pass") for module in model.modules())


def output_head(model: nn.Module | None) -> nn.Module | None:
    """Returns the vocabulary head of a model that names one in transformers' way, as optforge's own models do too."""
    get_head = getattr(model, "get_output_embeddings", None)
    head = None if get_head is None else get_head()
    if head is None and model is not None and get_head is not None:
        # A multimodal model may name no head, and leave that to the complete language model inside it.
        parts = pretrained_parts(model)
        nested = _nested_language_model(parts[0]) if parts else None
        return None if nested is None else nested.get_output_embeddings()
    return head


def initialise(model: Any, module: nn.Module) -> None:
    """Gives one module of a transformers model its first values."""
    model._init_weights(module)


def drop_generation_cache(model: nn.Module, patches: Patches) -> None:
    """Turns `use_cache` off.

    A recomputed block would add its keys to the cache twice, and a compiled one would be recompiled for each layer.
    """
    for part in pretrained_parts(model):
        if getattr(part.config, "use_cache", False):
            patches.set_attribute(part.config, "use_cache", False)


def attention_implementation(model: Any) -> str:
    """Returns the attention that a transformers model is set to: "eager", "sdpa" or the name of another kernel."""
    return model.config._attn_implementation


def uses_hub_kernels(model: Any) -> bool:
    """Whether a transformers model chooses its layers' code from the hub at each `train()` and `eval()`."""
    return bool(getattr(model, "use_kernels", False))


def stop_choosing_hub_kernels(model: Any, patches: Patches) -> None:
    """Makes a transformers model keep the code that its layers have now."""
    patches.set_attribute(model, private.CHOOSES_HUB_KERNELS, False)


# The parts of a multimodal model. Its language model is an ordinary transformers model, built from its text config.
#
#     Gemma3ForConditionalGeneration       causal_part
#         model.vision_tower               towers
#         model.multi_modal_projector      towers
#         model.language_model             language_model, text_decoder
#         lm_head                          output_head
#
# Llama 4 nests a complete `Llama4ForCausalLM`. That is its language model, with the decoder and the head inside.


def language_model(model: nn.Module) -> Any:
    """Returns the transformers model that holds the text's embedding and blocks, and no tower.

    For a model of text alone that is the outermost one. It is None if `model` has no transformers model.
    """
    outermost = outermost_part(model)
    if outermost is None:
        return None
    nested = _nested_language_model(outermost)
    return outermost if nested is None else nested


def text_decoder(model: nn.Module) -> Any:
    """Returns the module that takes a causal model's tokens or embeddings through its blocks, or None if it has none.

    A multimodal model calls it with `inputs_embeds`, into which it has put the features of the images.
    """
    causal = causal_part(model)
    # No technique that wraps a decoder's forward pass would reach the recomputation in reversible layers.
    if causal is None or has_reversible_layers(causal):
        return None
    owner = language_model(causal)
    head = output_head(causal)
    headless = [part for part in pretrained_parts(owner) if part is not causal and head not in part.modules()]
    named_decoder = owner.get_decoder()
    if named_decoder in headless:
        return named_decoder
    # `get_decoder` goes by names, and in some families returns the head, or the model that holds it.
    try:
        embedding = owner.get_input_embeddings()
    except NotImplementedError:
        return None
    return next((part for part in headless if embedding in part.modules()), None)


def text_config(model: nn.Module) -> Any:
    """Returns the config with the sizes of the language model, or None if `model` has no transformers model."""
    owner = language_model(model)
    return None if owner is None else owner.config


def towers(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules that text never reaches, by their names in `model`: vision and audio towers, and projectors.

    None of them is inside another. The result is empty for a model of text alone.
    """
    found = {part for part in _beside_language_model(model) if isinstance(part, nn.Module)}
    if not found:
        return {}
    return {name: module for name, module in model.named_modules() if module in found}


def tower_weights(model: nn.Module) -> set[nn.Parameter]:
    """Returns the weights of the `towers`, and the loose ones that lie beside them, such as LLaVA's `image_newline`."""
    weights: set[nn.Parameter] = set()
    for part in _beside_language_model(model):
        weights.update(part.parameters() if isinstance(part, nn.Module) else [part])
    if weights:
        weights -= set(outermost_part(model).get_input_embeddings().parameters())
    return weights


def _nested_language_model(outermost: Any) -> Any:
    """Returns the language model inside a multimodal model, and None for any other model."""
    config = outermost.config
    if getattr(config, "is_encoder_decoder", False):
        return None
    text_config_class = type(config.get_text_config())
    if text_config_class is type(config):
        return None
    # CLIP has a text config too, but its two halves are equals. A classifier cannot generate, but its family can.
    auto_models = sys.modules.get("transformers.models.auto.modeling_auto")
    is_of_a_generating_family = config.model_type in getattr(auto_models, "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES", ())
    if not (outermost.can_generate() or is_of_a_generating_family):
        return None
    return next((part for part in pretrained_parts(outermost) if type(part.config) is text_config_class), None)


def _beside_language_model(model: nn.Module) -> list[nn.Module | nn.Parameter]:
    """Returns the modules and loose weights of a multimodal model that are neither its language model nor its head."""
    outermost = outermost_part(model)
    if outermost is None:
        return []
    nested = _nested_language_model(outermost)
    if nested is None:
        # A few causal models keep a tower among the layers of their decoder. It is known by what it reads.
        if causal_part(outermost) is None:
            return []
        others = [part for part in pretrained_parts(model)[1:] if "text" not in part.input_modalities]
        return [part for part in others if not any(part in pretrained_parts(other)[1:] for other in others)]

    beside: list[nn.Module | nn.Parameter] = []
    head = output_head(outermost)
    # A classifier names no head. Its layers are those that it adds to its base model.
    parent = outermost if outermost.can_generate() else outermost.base_model
    while parent is not nested:
        [towards_nested] = [child for child in parent.children() if nested in child.modules()]
        beside += parent.parameters(recurse=False)
        for child in parent.children():
            has_weights = next(child.parameters(), None) is not None
            if has_weights and child is not towards_nested and head not in child.modules():
                beside.append(child)
        parent = towards_nested
    return beside


# Layers.

LIBRARY_HOOK_MODULES = ("peft.", "accelerate.", "transformers.utils.", "transformers.modeling_utils")
"""The prefixes of the modules whose hooks only move or hand on tensors. NEFTune's hook is defined in none of them."""


def is_transposed_linear(module: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, `Conv1D`, whose weight is (inputs, outputs)."""
    return _is_exactly(module, "transformers.pytorch_utils", "Conv1D")


def is_spelled_out_gelu(module: nn.Module) -> bool:
    """Whether this is GPT-2's activation, which writes the tanh GELU out in eight operators."""
    return _is_exactly(module, "transformers.activations", "NewGELUActivation")


def _is_exactly(module: nn.Module, module_name: str, class_name: str) -> bool:
    return type(module).__module__ == module_name and type(module).__name__ == class_name


def is_marked_as_block(module: nn.Module) -> bool:
    """Whether transformers marks this module as a layer that can be checkpointed."""
    return hasattr(module, "gradient_checkpointing")


def longest_unscaled_input(module: Any) -> int | None:
    """For a rotary embedding that rescales itself for long inputs, returns the longest input that it leaves alone.

    For any other module it returns None. The rescaling is done by a decorator on the class's forward method.
    """
    rope_type = getattr(module, "rope_type", None)
    if not isinstance(rope_type, str) or not hasattr(type(module).forward, "__wrapped__"):
        return None
    if rope_type == "longrope":
        return getattr(module.config, "rope_parameters", {}).get("original_max_position_embeddings")
    if "dynamic" in rope_type:
        return module.original_max_seq_len - 1
    return None


# The experts of a mixture. One module holds all of a layer's experts, with their weights stacked along dimension 0.

_EXPERTS_ATTRIBUTES = ("has_bias", "is_transposed", "down_proj", "_apply_gate")


class ExpertsProjection(NamedTuple):
    """One of the two linear maps that every expert has."""

    weight: Tensor  # It is (experts, outputs, inputs), or (experts, inputs, outputs) if it is transposed.
    bias: Tensor | None  # It is (experts, outputs).
    is_transposed: bool


def is_experts(module: nn.Module) -> bool:
    """Whether this module holds the experts of one layer, and transformers has not spread them over ranks itself."""
    has_attributes = all(hasattr(module, name) for name in _EXPERTS_ATTRIBUTES)
    return has_attributes and not getattr(module, "_is_expert_parallel", False)


def experts_up(experts: Any) -> ExpertsProjection:
    """Returns the projection to the hidden features. In gated experts it gives the gate's features too."""
    return _experts_projection(experts, "gate_up_proj" if _has_gate(experts) else "up_proj")


def experts_down(experts: Any) -> ExpertsProjection:
    """Returns the projection from the hidden features back to the model's width."""
    return _experts_projection(experts, "down_proj")


def _experts_projection(experts: Any, name: str) -> ExpertsProjection:
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    return ExpertsProjection(getattr(experts, name), bias, experts.is_transposed)


def _has_gate(experts: Any) -> bool:
    return getattr(experts, "has_gate", True)


def has_concatenated_gate(experts: Any) -> bool:
    """Whether the up projection gives all the gate's features and then all the others. gpt-oss interleaves them."""
    return _has_gate(experts) and getattr(experts, "is_concatenated", not experts.is_transposed)


def experts_activation(experts: Any, projected: Tensor) -> Tensor:
    """Returns the hidden features, from the output of the up projection."""
    if _has_gate(experts):
        return experts._apply_gate(projected)
    return experts.act_fn(projected)


def experts_output_norm(experts: Any, rows: Tensor, expert_of_row: Tensor) -> Tensor:
    """Applies the norm that some families have after each expert. Otherwise it returns `rows`."""
    if getattr(experts, "has_post_expert_norm", False):
        return experts._apply_post_expert_norm(rows, expert_of_row)
    return rows


# The names of weights under PEFT. It wraps the model, and each layer that it adapts:
#
#     model.q_proj.weight  ->  base_model.model.model.q_proj.base_layer.weight
#                              base_model.model.model.q_proj.lora_A.default.weight

PEFT_PREFIX = "base_model.model."
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save\.default)(?=\.)")
_PEFT_ADDITIONS = re.compile(r"(^|\.)(lora_\w+|modules_to_save)\.")


def without_peft_wrappers(name: str) -> str:
    """Returns the name that a weight has in the model before PEFT wraps it."""
    return _PEFT_WRAPPERS.sub("", name)


def base_weight_name(layer_name: str) -> str:
    """Returns the name of the frozen weight inside the adapted layer `layer_name`."""
    return f"{layer_name}.base_layer.weight".lstrip(".")


def is_added_by_peft(weight_name: str) -> bool:
    """Whether this weight belongs to an adapter, or to a trained copy of a layer under `modules_to_save`."""
    return _PEFT_ADDITIONS.search(weight_name) is not None


def is_in_lora_adapter(name: str) -> bool:
    """Whether this module or weight is part of a LoRA adapter."""
    return ".lora_" in name


def has_dora(model: nn.Module) -> bool:
    """Whether any of the model's adapters is DoRA."""
    return any("lora_magnitude_vector" in name for name, _ in model.named_parameters())
