"""Gives a pretrained model embedding rows for the tokens that were added to its tokenizer."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from optforge.checkpoint.reader import MODEL, Checkpoint
from optforge.checkpoint.weight_files import list_weights
from optforge.errors import RecipeError
from optforge.interface import Tokenizer
from optforge.models.bundle import ModelBundle
from optforge.models.gpt import Gpt
from optforge.models.source import read_json
from optforge.parallel.stored_weights import Stored
from optforge.techniques.huggingface import without_peft_wrappers

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def tokenizer_rows(bundle: ModelBundle) -> int:
    """Returns how many rows the model's tokenizer needs, or 0 if it has none."""
    if bundle.interface.tokenizer is None:
        return 0
    try:
        tokenizer = bundle.interface.tokenizer()
    except RecipeError:  # Whatever needs the tokenizer will report that it cannot be loaded.
        return 0
    if _has_only_an_image_token_more(bundle, tokenizer):
        return tokenizer.vocab_size - 1
    return tokenizer.vocab_size


def checkpoint_rows(bundle: ModelBundle, checkpoint: Checkpoint) -> int:
    """Returns how many rows the embedding has in `checkpoint`, or 0 if that leaves it to the published model."""
    model: PreTrainedModel | Gpt = bundle.model
    embedding = model.wte if isinstance(model, Gpt) else model.get_input_embeddings()
    # A tied head has the same weight under a second name.
    names = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight is embedding.weight}
    for key, shape in checkpoint.shapes(MODEL).items():
        if without_peft_wrappers(key) in names:
            return shape[0]
    return 0


def grow_vocabulary(bundle: ModelBundle, rows: int) -> None:
    """Grows the embedding and the head to `rows` rows, if they have fewer.

    Each new row starts as the mean of the old ones, which leaves the odds of the old tokens much as they were.
    """
    old_rows = bundle.interface.vocab_size
    if not old_rows or rows <= old_rows:
        return
    model: PreTrainedModel | Gpt = bundle.model
    old_shapes = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}

    # Resizing draws random numbers. With the state put back, adapters start the same with and without new tokens.
    with torch.random.fork_rng([]):
        if isinstance(model, Gpt):
            _resize_gpt(model, rows)
        else:
            model.resize_token_embeddings(rows, mean_resizing=False)

    for name, weight in model.named_parameters(remove_duplicate=False):
        if name in old_shapes and weight.shape != old_shapes[name]:
            if weight.is_meta:
                _read_first_rows(weight, _stored_weight(bundle, weight))
            weight.data[old_rows:] = weight.data[:old_rows].mean(0)
            bundle.source.new.add(name)
            bundle.source.grown.add(name)
    bundle.source.name = None  # The published config has the old size, so it does not build this model.
    bundle.interface = replace(bundle.interface, vocab_size=rows)


def _has_only_an_image_token_more(bundle: ModelBundle, tokenizer: Tokenizer) -> bool:
    """Gemma 3's text models share a tokenizer with those that read images, and have no row for its image token.

    No text needs that row, and under LoRA it would make the whole embedding train.
    """
    rows = bundle.interface.vocab_size
    source = bundle.source
    if not (rows and tokenizer.vocab_size == rows + 1 and source.location and source.has_own_tokenizer):
        return False
    name, revision = source.location
    image_token = read_json(name, "tokenizer_config.json", revision).get("image_token")
    return bundle.interface.processor is None and tokenizer.decode([rows], special=True) == image_token


def _stored_weight(bundle: ModelBundle, weight: nn.Parameter) -> Stored:
    """Returns where a meta weight's values are stored. A tied weight is stored under only one of its names."""
    stored = {without_peft_wrappers(key): each for key, each in list_weights(bundle.weights).items()}
    named_weights = bundle.model.named_parameters(remove_duplicate=False)
    return next(stored[name] for name, other in named_weights if other is weight and name in stored)


def _read_first_rows(weight: nn.Parameter, stored: Stored) -> None:
    """Takes a grown weight off the meta device, since the files no longer have its shape."""
    grown = torch.empty(weight.shape, dtype=weight.dtype)
    grown[: stored.shape[0]] = stored.read()
    torch.utils.swap_tensors(weight, nn.Parameter(grown, weight.requires_grad))


def _resize_gpt(model: Gpt, rows: int) -> None:
    """Appends rows without values to the embedding, and keeps the head tied to it."""
    table = model.wte.weight.detach()
    old_rows, width = table.shape
    grown = nn.Parameter(torch.cat([table, table.new_empty(rows - old_rows, width)]))
    model.wte.weight = grown
    model.wte.num_embeddings = rows
    model.lm_head.weight = grown
    model.lm_head.out_features = rows
    model.config = replace(model.config, vocab_size=rows)
