"""Converts between our GPT and the published format of GPT-2 (`model=gpt2`), without importing transformers.

The two differ in two ways. A published name may have the prefix `transformer.`, and the matrices of the blocks are
stored transposed: `h.0.mlp.c_fc.weight` is (3072, 768) here, and (768, 3072) in the file.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.interface import Interface, Tokenizer
from optforge.losses.builtin import token_loss
from optforge.models import hub
from optforge.models.bundle import ModelBundle
from optforge.models.gpt import Gpt, GptConfig
from optforge.models.source import main_dtype, note_dtypes, note_generation, read_json, stored_weights
from optforge.models.tokenizer import load_tokenizer
from optforge.recipe.settings import ModelSettings

_SHORT_NAMES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
# A config that has other values for these keys describes a model that our GPT does not compute.
_STANDARD_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def build_gpt2(settings: ModelSettings, half: bool = False) -> ModelBundle:
    """Builds our GPT from a published GPT-2. With `half`, weights that are stored in half precision stay in it."""
    name = hub.location(str(settings.name))
    if name in _SHORT_NAMES and not Path(name).is_dir():
        name = f"openai-community/{name}"
    revision = settings.revision

    def tokenizer() -> Tokenizer:
        return load_tokenizer(settings.tokenizer, None) if settings.tokenizer else load_tokenizer(name, revision)

    with hub.loading(name):
        published_config = read_json(name, "config.json", revision)
        stored = stored_weights(name, revision, download=settings.pretrained)
        stored_dtype = main_dtype(stored, published_config)
        dtype = stored_dtype if half else torch.float32
        model = load_gpt2(name, revision, settings.dropout, settings.pretrained, dtype)
        interface = Interface("causal", model.config.vocab_size, model.config.context, tokenizer=tokenizer)
        bundle = ModelBundle(model, interface, token_loss)
        note_generation(bundle, name, revision, published_config)

    source = bundle.source
    source.config = published_config
    source.location = (name, revision)
    source.has_own_tokenizer = not settings.tokenizer
    if settings.pretrained:
        # `note_dtypes` may read a tensor again as it is stored, which would be wrong for a transposed matrix.
        vectors = {key: weight for key, weight in stored.items() if len(weight.shape) == 1}
        note_dtypes(bundle, vectors, stored_dtype)
        source.name = name
        source.revision = revision
    else:
        source.published_dtype = stored_dtype
    return bundle


def load_gpt2(
    name: str,
    revision: str | None = None,
    dropout: float = 0.0,
    pretrained: bool = True,
    dtype: torch.dtype = torch.float32,
) -> Gpt:
    """Returns our GPT with the sizes of the GPT-2 at `name`, and if `pretrained` with its weights in `dtype`."""
    published = read_json(name, "config.json", revision)
    is_standard = all(published.get(key, value) == value for key, value in _STANDARD_SETTINGS.items())
    if not published or not is_standard:
        raise RecipeError(f"{name} has no config.json of a standard GPT-2. For other models use model=hf.")
    config = GptConfig(
        vocab_size=published["vocab_size"],
        context=published["n_positions"],
        layers=published["n_layer"],
        width=published["n_embd"],
        heads=published["n_head"],
        dropout=dropout,
        norm_eps=published.get("layer_norm_epsilon", 1e-5),
    )
    if not pretrained:
        return Gpt(config)

    with torch.device("meta"):
        model = Gpt(config)
    stored = {}
    for file in hub.weight_files(name, revision):
        for key, value in load_file(file).items():
            stored[key.removeprefix("transformer.")] = value

    state = {}
    for key, _ in model.named_parameters():
        value = stored.pop(key).to(dtype)
        if _is_stored_transposed(key, value):
            value = value.t()
        # The file is only mapped into memory, so the model needs a copy.
        state[key] = nn.Parameter(value.clone(memory_format=torch.contiguous_format))
    state["lm_head.weight"] = state["wte.weight"]
    model.load_state_dict(state, assign=True)
    return model


def gpt2_config(model: Gpt, eos_id: int | None) -> dict[str, Any]:
    """Returns the config.json from which transformers builds the same model."""
    config = model.config
    return _STANDARD_SETTINGS | {
        "tie_word_embeddings": model.lm_head.weight is model.wte.weight,
        "vocab_size": config.vocab_size,
        "n_positions": config.context,
        "n_layer": config.layers,
        "n_embd": config.width,
        "n_head": config.heads,
        "embd_pdrop": config.dropout,
        "attn_pdrop": config.dropout,
        "resid_pdrop": config.dropout,
        "architectures": ["GPT2LMHeadModel"],
        "layer_norm_epsilon": config.norm_eps,
        "n_ctx": config.context,  # llama.cpp's converter reads this older name.
        "torch_dtype": str(model.wte.weight.dtype).removeprefix("torch."),
        "bos_token_id": eos_id,
        "eos_token_id": eos_id,
    }


def gpt2_weights(model: Gpt) -> dict[str, Tensor]:
    """Returns the model's weights with the names and shapes that they have in transformers."""
    weights = {}
    for name, weight in model.named_parameters():
        value = weight.t() if _is_stored_transposed(name, weight) else weight
        weights[transformers_name(name)] = value.detach().contiguous()
    return weights


def transformers_name(name: str) -> str:
    """Returns the name that a module or a weight of our GPT has in transformers."""
    return name if name.startswith("lm_head") else f"transformer.{name}"


def _is_stored_transposed(name: str, weight: Tensor) -> bool:
    return name.startswith("h.") and weight.ndim == 2
