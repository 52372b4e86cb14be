"""Builds the small built-in models, which start from random weights: `model=tiny_gpt`, `encoder` and `lstm`."""

from optforge.interface import Interface
from optforge.losses.builtin import class_loss, token_loss
from optforge.models.bundle import ModelBundle
from optforge.models.encoder import Encoder
from optforge.models.gpt import Gpt, GptConfig
from optforge.models.lstm import LstmLanguageModel
from optforge.models.tokenizer import load_tokenizer
from optforge.recipe.settings import ModelSettings


def build_small(settings: ModelSettings) -> ModelBundle:
    """Builds the model that `settings.kind` names. Its vocabulary is that of its tokenizer, unless one is given."""
    tokenizer = load_tokenizer(settings.tokenizer, None, settings.trust_remote_code)
    vocab_size = settings.vocab_size or tokenizer.vocab_size

    if settings.kind == "encoder":
        classes = settings.classes or 2
        encoder = Encoder(
            vocab_size, settings.context, classes, settings.layers, settings.width, settings.heads, settings.dropout
        )
        interface = Interface("classification", vocab_size, settings.context, classes, tokenizer=lambda: tokenizer)
        return ModelBundle(encoder, interface, class_loss)

    if settings.kind == "lstm":
        lstm = LstmLanguageModel(vocab_size, settings.layers, settings.width, settings.dropout)
        interface = Interface("causal", vocab_size, tokenizer=lambda: tokenizer)
        return ModelBundle(lstm, interface, token_loss)

    config = GptConfig(vocab_size, settings.context, settings.layers, settings.width, settings.heads, settings.dropout)
    interface = Interface("causal", vocab_size, settings.context, tokenizer=lambda: tokenizer)
    return ModelBundle(Gpt(config), interface, token_loss)
