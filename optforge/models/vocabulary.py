"""Gives a pretrained model rows for the tokens that were added to its tokenizer."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optforge.checkpoint.reader import MODEL, Checkpoint
from optforge.errors import RecipeError
from optforge.models.bundle import ModelBundle
from optforge.models.gpt import Gpt
from optforge.models.partial import plain_name


def tokenizer_rows(bundle: ModelBundle) -> int:
    try:
        return bundle.interface.tokenizer().vocab_size if bundle.interface.tokenizer else 0
    except RecipeError:  # whatever needs the tokenizer will say so
        return 0


def checkpoint_rows(bundle: ModelBundle, checkpoint: Checkpoint) -> int:
    table = _embedding(bundle.model).weight
    names = {name for name, weight in bundle.model.named_parameters(remove_duplicate=False) if weight is table}
    return next((shape[0] for key, shape in checkpoint.shapes(MODEL).items() if plain_name(key) in names), 0)


def grow_vocabulary(bundle: ModelBundle, rows: int) -> None:
    """Each new row starts as the mean of the old ones, which leaves the odds of the old tokens much as they were."""
    model: Any = bundle.model
    if rows <= (before := bundle.interface.vocab_size or rows):
        return
    shapes = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}
    with torch.random.fork_rng([]):  # so that adapters start the same with the new tokens and without
        if isinstance(model, Gpt):
            table = model.wte.weight.detach()
            added = table.new_empty(rows - before, table.shape[1])
            model.wte.weight = model.lm_head.weight = nn.Parameter(torch.cat([table, added]))
            model.wte.num_embeddings = model.lm_head.out_features = rows
            model.config = replace(model.config, vocab_size=rows)
        else:
            model.resize_token_embeddings(rows, mean_resizing=False)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.shape != shapes.get(name, weight.shape):
            weight.data[before:] = weight.data[:before].mean(0)
            bundle.source.new.add(name)
            bundle.source.grown.add(name)
    bundle.source.name = None
    bundle.interface = replace(bundle.interface, vocab_size=rows)


def _embedding(model: Any) -> nn.Embedding:
    return model.wte if isinstance(model, Gpt) else model.get_input_embeddings()
