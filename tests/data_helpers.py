"""Builds data as a job does, without a model."""

import json

import numpy as np

from optforge.data.preview import preview
from optforge.data.splits import build_data
from optforge.interface import Interface
from optforge.methods.sft import Supervised
from optforge.models.tokenizer import load_tokenizer
from optforge.recipe.data import DataSettings

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def splits(path, kind="text", objective="causal", tokenizer=None, seq_len=8, classes=None, model=(), **settings):
    loaded = load_tokenizer(tokenizer and str(tokenizer))
    interface = Interface(
        objective, loaded.vocab_size, classes=classes, tokenizer=lambda: loaded, image_size=8, **dict(model)
    )
    settings = {"val_fraction": 0, **settings}
    return build_data(DataSettings(kind, path=path and str(path), **settings), interface, seq_len, 0, Supervised())


def dataset(path, *arguments, **options):
    return splits(path, *arguments, **options)[0]


def tokens(path, *arguments, **options):
    return stream_of(dataset(path, *arguments, **options))


def stream_of(samples):
    return np.fromfile(samples.file, samples.dtype).tolist()


def everything(samples):
    return samples.batch(range(len(samples)))


def shown(samples):
    """Each sample's text as task=inspect gives it, with what is learned between « and »."""
    interface = samples.collator.interface
    return [text.partition("\n")[2] for text in preview(samples, len(samples), interface, interface.tokenizer())]


def written(path, content):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_lists(sample):
    return sample.ids.tolist(), sample.labels.tolist()
