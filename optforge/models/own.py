"""Builds our own models."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from optforge.errors import RecipeError
from optforge.interface import Interface
from optforge.losses.builtin import class_loss, token_loss
from optforge.models import hub
from optforge.models.bundle import ModelBundle
from optforge.models.encoder import Encoder
from optforge.models.gpt import Gpt, GptConfig
from optforge.models.lstm import LstmLanguageModel
from optforge.models.source import main_dtype, note_dtypes, note_generation, read_json, stored_weights
from optforge.models.tokenizer import load_tokenizer
from optforge.recipe.job import ModelSettings

_GPT2_SIZES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
GPT2_SIZE_KEYS = ("vocab_size", "n_positions", "n_layer", "n_embd", "n_head")
GPT2_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def is_transposed(key: str, weight: torch.Tensor) -> bool:
    """Published checkpoints hold the blocks' matrices transposed."""
    return key.startswith("h.") and weight.ndim == 2


def build_small(settings: ModelSettings) -> ModelBundle:
    tokenizer = load_tokenizer(settings.tokenizer)
    vocab_size, context = settings.vocab_size or tokenizer.vocab_size, settings.context
    layers, width, dropout = settings.layers, settings.width, settings.dropout
    if settings.kind == "encoder":
        classes = settings.classes or 2
        encoder = Encoder(vocab_size, context, classes, layers, width, settings.heads, dropout)
        interface = Interface("classification", vocab_size, context, classes, tokenizer=lambda: tokenizer)
        return ModelBundle(encoder, interface, class_loss)
    if settings.kind == "lstm":
        lstm = LstmLanguageModel(vocab_size, layers, width, dropout)
        return ModelBundle(lstm, Interface("causal", vocab_size, tokenizer=lambda: tokenizer), token_loss)
    gpt = Gpt(GptConfig(vocab_size, context, layers, width, settings.heads, dropout))
    return ModelBundle(gpt, Interface("causal", vocab_size, context, tokenizer=lambda: tokenizer), token_loss)


def build_gpt2(settings: ModelSettings, half: bool = False) -> ModelBundle:
    """With `half`, weights that are stored in half precision stay in it."""
    name, revision = hub.location(str(settings.name)), settings.revision
    name = f"openai-community/{name}" if name in _GPT2_SIZES and not Path(name).is_dir() else name
    source = (settings.tokenizer, None) if settings.tokenizer else (name, revision)
    with hub.loading(name):
        published = read_json(name, "config.json", revision)
        stored = stored_weights(name, revision, download=settings.pretrained)
        dtype = main_dtype(stored, published)
        model = load_gpt2(name, revision, settings.dropout, settings.pretrained, dtype if half else torch.float32)
        sizes = model.config.vocab_size, model.config.context
        interface = Interface("causal", *sizes, tokenizer=lambda: load_tokenizer(*source))
        bundle = ModelBundle(model, interface, token_loss)
        note_generation(bundle, name, revision, published)
    bundle.source.config = published
    bundle.source.location = name, revision
    bundle.source.has_own_tokenizer = not settings.tokenizer
    if settings.pretrained:
        note_dtypes(bundle, {key: weight for key, weight in stored.items() if len(weight.shape) == 1}, dtype)
        bundle.source.name, bundle.source.revision = name, revision
    else:
        bundle.source.published_dtype = dtype
    return bundle


def load_gpt2(
    name: str,
    revision: str | None = None,
    dropout: float = 0.0,
    pretrained: bool = True,
    dtype: torch.dtype = torch.float32,
) -> Gpt:
    stored = read_json(name, "config.json", revision)
    if not stored or any(stored.get(key, value) != value for key, value in GPT2_SETTINGS.items()):
        raise RecipeError(f"{name} has no config.json of a standard GPT-2. For other models use model=hf.")
    sizes = (stored[key] for key in GPT2_SIZE_KEYS)
    config = GptConfig(*sizes, dropout, stored.get("layer_norm_epsilon", 1e-5))  # type: ignore[call-arg]
    if not pretrained:
        return Gpt(config)
    with torch.device("meta"):
        model = Gpt(config)
    files = map(load_file, hub.weight_files(name, revision))
    weights = {key.removeprefix("transformer."): value for file in files for key, value in file.items()}
    state = {}
    for key, _ in model.named_parameters():
        # Copied, since the file is only mapped.
        value = weights.pop(key).to(dtype)
        value = value.t() if is_transposed(key, value) else value
        state[key] = nn.Parameter(value.clone(memory_format=torch.contiguous_format))
    model.load_state_dict({**state, "lm_head.weight": state["wte.weight"]}, assign=True)
    return model
