"""The weights of a model that is being exported, each as a function that reads it.

A transformers model is exported from the meta device, so that the host never holds all of it. A weight then comes from
the checkpoint or from the published files, and its adapter is merged into it as it is read:

    model.layers.0.mlp.up_proj.weight   read from the published files, in fp32, plus scaling * B @ A
    model.norm.weight                   read from the published files
    lm_head.weight                      read from the checkpoint, if `modules_to_save` has trained it

Any other model is in memory, and goes through the same functions.
"""

import functools
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from optforge.checkpoint.base_weights import Base
from optforge.checkpoint.reader import Checkpoint
from optforge.errors import RecipeError
from optforge.kernels.quantize import QuantizedLayout
from optforge.models.bundle import ModelBundle
from optforge.models.gpt import Gpt
from optforge.parallel.fingerprints import checksum_of, fingerprint_of
from optforge.parallel.stored_weights import Stored, match_stored_weights
from optforge.techniques.huggingface import is_added_by_peft, without_peft_wrappers

if TYPE_CHECKING:
    from peft import PeftModel


def weights_of(bundle: ModelBundle) -> dict[str, Stored]:
    """Returns each tensor of the model's state dict by its key. The keys of a tied weight have one `Stored`."""
    tensors = {key: each for key, each in bundle.model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}
    is_on_meta = any(tensor.is_meta for tensor in tensors.values())
    by_identity = match_stored_weights(bundle.model, bundle.weights) if is_on_meta else {}
    for tensor in tensors.values():
        in_memory = Stored(tuple(tensor.shape), tensor.dtype, tensor.detach)
        # Each gets a `Stored` of its own, since two weights that are not tied may be read from the same key.
        by_identity[id(tensor)] = by_identity.get(id(tensor), in_memory)._replace()
    return {key: by_identity[id(tensor)] for key, tensor in tensors.items()}


def choose_base(bundle: ModelBundle, checkpoint: Checkpoint, rounds_base: bool) -> None:
    """Says how a model on the meta device reads the weights that the checkpoint's run had quantized.

    With `rounds_base` they are rounded as that run saw them, and otherwise they stay as they are published.
    """
    published = bundle.source.published
    if not bundle.weights or published is None:
        return
    for key, facts in checkpoint.base.weights.items():
        stored = published.weights.get(without_peft_wrappers(key))
        if facts["bits"] and stored:
            read = functools.partial(_read_base, checkpoint.base, key, stored, rounds_base)
            bundle.weights[key] = stored._replace(read=read)


def merge_adapters(bundle: ModelBundle) -> None:
    """Folds the adapters into the base weights, and leaves a model without PEFT's wrappers in `bundle`.

    An adapter changes only one use of a tied weight, such as the head and not the embedding. A merge would change
    both, so the weights are untied first.
    """
    wrapped: PeftModel = bundle.model
    model = wrapped.get_base_model()
    weights = weights_of(bundle)
    tied_name = _first_tied_and_adapted(model)
    if tied_name is not None:
        _untie(model, tied_name)
    if not bundle.weights:
        bundle.model = wrapped.merge_and_unload()
        return

    merged = _without_adapters(weights)
    merged |= {without_peft_wrappers(key): stored for key, stored in weights.items() if ".modules_to_save." in key}
    for layer_name, layer in wrapped.named_modules():
        if not hasattr(layer, "lora_A"):
            continue
        prefix = without_peft_wrappers(f"{layer_name}.")
        # An adapter on stacked experts names its weight. Any other may change a bias too.
        attributes = [layer.parameter_name] if hasattr(layer, "parameter_name") else ["weight", "bias"]
        before = {attribute: merged[prefix + attribute] for attribute in attributes if prefix + attribute in merged}
        for attribute, stored in before.items():
            if attribute != "bias" or any(layer.lora_bias.values()):
                read = functools.partial(_read_merged, layer, before, attribute)
                merged[prefix + attribute] = stored._replace(dtype=torch.float32, read=read)
                # Only a weight on the meta device is read from `bundle.weights`.
                setattr(layer.get_base_layer(), attribute, nn.Parameter(torch.empty(stored.shape, device="meta")))
    bundle.model = _unwrapped(wrapped, keeps_copies=True)
    bundle.weights = merged


def remove_adapters(bundle: ModelBundle) -> None:
    """Leaves the base in `bundle`, without the adapters and without the trained copies of `modules_to_save`."""
    wrapped: PeftModel = bundle.model
    if bundle.weights:
        bundle.weights = _without_adapters(weights_of(bundle))
    bundle.model = _unwrapped(wrapped, keeps_copies=False)


def _unwrapped(wrapped: "PeftModel", keeps_copies: bool) -> nn.Module:
    """Returns the model without PEFT's wrappers, with the originals of `modules_to_save` or with their copies."""
    for module in list(wrapped.modules()):
        if isinstance(getattr(module, "modules_to_save", None), nn.ModuleDict):
            # Versions of PEFT differ in which of the two they leave, so both become the one that is wanted.
            kept = module.modules_to_save["default"] if keeps_copies else module.original_module
            module.modules_to_save["default"] = kept
            module.original_module = kept
    return wrapped.unload()


def _without_adapters(weights: dict[str, Stored]) -> dict[str, Stored]:
    return {without_peft_wrappers(key): stored for key, stored in weights.items() if not is_added_by_peft(key)}


def _read_base(base: Base, key: str, stored: Stored, rounds: bool) -> Tensor:
    weight = stored.read()
    if rounds:
        return base.as_trained(key, weight.float())
    # The check needs only a sample to be rounded, which saves quantizing the whole model on the CPU.
    layout = QuantizedLayout(base.weights[key]["bits"] or 0, weight.shape[-1], weight.dtype)
    base.check(key, fingerprint_of(weight, layout), checksum_of(weight))
    return weight


@torch.no_grad()
def _read_merged(layer: Any, before: dict[str, Stored], wanted: str) -> Tensor:
    """Lends one of PEFT's layers its base weights in fp32, has it merge into them, and returns the `wanted` one."""
    base_layer = layer.get_base_layer()
    on_meta = {attribute: getattr(base_layer, attribute) for attribute in before}
    for attribute, stored in before.items():
        setattr(base_layer, attribute, nn.Parameter(stored.read().to(torch.float32, copy=True), requires_grad=False))
    layer.merge()
    merged = getattr(base_layer, wanted).data

    layer.merged_adapters.clear()
    for attribute, weight in on_meta.items():
        setattr(base_layer, attribute, weight)
    return merged


def _first_tied_and_adapted(model: nn.Module) -> str | None:
    """Returns the published name of a weight that PEFT has wrapped and that another module uses too."""
    uses = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    for module_name, module in model.named_modules():
        if not module_name.endswith((".base_layer", ".original_module")):
            continue
        for weight_name, weight in module.named_parameters():
            if uses[weight] > 1:
                return without_peft_wrappers(f"{module_name}.{weight_name}")
    return None


def _untie(model: nn.Module, tied_name: str) -> None:
    """Gives each use of a tied weight its own copy. A model that would be tied again as it loads is refused."""
    config: Any = getattr(model, "config", None)
    config_can_untie = hasattr(config, "tie_word_embeddings") and not getattr(config, "is_encoder_decoder", False)
    if not (config_can_untie or isinstance(model, Gpt)):
        raise RecipeError(
            f"{tied_name} is tied to another weight, which merging its adapter would change too, and this model cannot "
            "be loaded untied. Drop export.merge, to export the adapter."
        )
    seen = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in seen:
                setattr(module, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
            seen.add(weight)
    if config_can_untie:
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False
