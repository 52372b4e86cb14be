"""Finds the keys that the user has set.

A composed config cannot tell a default from the same value given on purpose, and some defaults apply only to a key that
was left alone: a pretrained model gets `clip_norm=1.0`, unless the user wrote `clip_norm=null`. So the command line and
the user's own config file are read again here.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml


def given_keys(arguments: Sequence[str]) -> frozenset[str]:
    """Returns the dotted names of the keys that a command sets, in its overrides or in the user's own config file.

    `arguments` are overrides, and the flags `--config-dir=DIR` and `--config-name=NAME`.
    """
    flags = {}
    keys = set()
    for text in arguments:
        if text.startswith("--"):
            flag, value = text.split("=", 1)
            flags[flag] = value
        else:
            keys.add(re.split("[=@]", text.lstrip("+~"))[0])
    if "--config-dir" in flags and "--config-name" in flags:
        keys.update(_keys_in_file(Path(flags["--config-dir"]), flags["--config-name"]))
    return frozenset(keys)


def is_given(key: str, given: Collection[str]) -> bool:
    """Returns whether `key`, or a key inside it, is among the `given` ones: "model.lora.r" also gives "model.lora"."""
    return any(each == key or each.startswith(f"{key}.") for each in given)


def _keys_in_file(folder: Path, name: str) -> Iterator[str]:
    """Yields the keys of a config file and of the files that it includes. Hydra has read them, so they are sound."""
    file = folder / f"{name.removesuffix('.yaml')}.yaml"
    if not file.is_file():
        return  # It is one of optforge's own configs.
    content = yaml.safe_load(file.read_bytes()) or {}
    for entry in content.pop("defaults", ()):
        if isinstance(entry, Mapping):  # It chooses an option, as in `- override /precision: bf16`.
            for group in entry:
                yield group.split()[-1].lstrip("/")
        else:
            yield from _keys_in_file(folder, entry)
    yield from _leaf_keys(content)


def _leaf_keys(values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in _leaf_keys(value))
        else:
            yield str(key)
