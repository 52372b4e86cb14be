"""Which keys the user has set. A composed config cannot tell a default from the same value given on purpose."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml


def given_keys(arguments: Sequence[str]) -> frozenset[str]:
    """As dotted names, from a command's overrides and from the user's own config file."""
    flags = dict(text.split("=", 1) for text in arguments if text.startswith("--"))
    keys = {re.split("[=@]", text.lstrip("+~"))[0] for text in arguments if not text.startswith("--")}
    if "--config-dir" in flags and "--config-name" in flags:
        keys.update(_keys_in_file(Path(flags["--config-dir"]), flags["--config-name"]))
    return frozenset(keys)


def is_given(key: str, given: Collection[str]) -> bool:
    """A key is given too where one inside it is."""
    return any(each == key or each.startswith(f"{key}.") for each in given)


def _keys_in_file(folder: Path, name: str) -> Iterator[str]:
    """Hydra has read the file by now, so it is sound. A name that is no file here is one of optforge's configs."""
    file = folder / f"{name.removesuffix('.yaml')}.yaml"
    content = yaml.safe_load(file.read_bytes()) or {} if file.is_file() else {}
    for entry in content.pop("defaults", ()):
        if isinstance(entry, Mapping):
            yield from (group.split()[-1].lstrip("/") for group in entry)
        else:
            yield from _keys_in_file(folder, entry)
    yield from _dotted(content)


def _dotted(values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in _dotted(value))
        else:
            yield str(key)
