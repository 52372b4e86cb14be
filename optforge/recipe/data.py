"""The settings of a job's data, and what can be checked of them without reading it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from optforge.errors import RecipeError, suggest
from optforge.recipe.schema import Count, Fraction, Natural, Positive, checked, parse, unparse


@dataclass(frozen=True)
class DataSettings:
    kind: Literal["builtin", "text", "tokens", "hf", "synthetic", "custom"]
    arguments: dict[str, Any] = field(default_factory=dict)
    path: str | None = None
    val_path: str | None = None
    name: str | None = None
    split: str = "train"
    val_split: str | None = None
    field: str | None = None
    target_field: str | None = None
    label_field: str | None = None
    val_fraction: Fraction = 0.05
    encoding: str | None = None
    samples: Count = 4096
    workers: Natural | None = None
    _target_: str | None = None
    template: str | None = None
    context_fields: tuple[str, ...] = ()
    ignore_fields: tuple[str, ...] = ()
    preferred: bool = False
    turns: Literal["all", "last", "each"] = "all"
    pack: bool = False
    streaming: bool = False
    shuffle_buffer: Count = 10_000
    mix: tuple[dict[str, Any], ...] = ()


_OF_THE_WHOLE_MIX = ("mix", "streaming", "pack", "workers", "template")


def sources_of(data: DataSettings) -> dict[str, tuple[DataSettings, float]]:
    """Those of data.mix with their weights, by name. Each has the keys of `data`, unless it sets its own."""
    sources = {}
    for number, entry in enumerate(data.mix):
        prefix, own = (
            f"data.mix.{number}.",
            {key: value for key, value in entry.items() if key not in ("weight", "label")},
        )
        if shared := [key for key in own if key in _OF_THE_WHOLE_MIX]:
            raise RecipeError(f"{prefix}{shared[0]} holds for the whole mix. Set data.{shared[0]}.")
        settings = parse(DataSettings, unparse(data) | {"mix": ()} | own, prefix)
        if not settings.path or settings.kind not in ("text", "hf", "tokens"):
            raise RecipeError(f"{prefix[:-1]} needs a path, as in data.mix='[{{path:a.txt,weight:3}},{{path:b.txt}}]'.")
        name = str(entry.get("label") or Path(settings.path).name.partition(".")[0] or number)
        if name in sources:
            raise RecipeError(f"Two sources of data.mix are named {name}. Give one a label, as in label:books.")
        weight = checked(Positive, entry.get("weight", 1), f"{prefix}weight")
        if weight == math.inf:
            raise RecipeError(f"{prefix}weight is infinite. Give a number above 0.")
        sources[name] = settings, weight
    return sources


def check_data(data: DataSettings, task: str) -> None:
    if (data.streaming or data.mix) and data.kind not in ("text", "hf"):
        raise RecipeError(f"data.streaming and data.mix read files or hub sets. Use data=text, not data={data.kind}.")
    if data.mix:
        if data.path or data.val_path:
            raise RecipeError("Under data.mix each source has its own path and val_path. Move them into it.")
        for own, _ in sources_of(data).values():
            check_data(own, task)
        return
    if data.pack and data.kind not in ("text", "hf"):
        raise RecipeError(f"data.pack=true packs the records of data=text or hf. Drop it for data={data.kind}.")
    if data.kind not in ("text", "tokens", "hf"):
        return
    if not data.path and not (task in ("evaluate", "inspect") and data.val_path):
        raise RecipeError(f"data={data.kind} needs data.path.")
    for key, value in (("path", data.path), ("val_path", data.val_path)):
        path = Path(value or ".").expanduser()
        may_be_hub_id = data.kind == "hf" and not path.suffix and not str(value).startswith((".", "/", "~"))
        if not path.exists() and not may_be_hub_id:
            siblings = sorted(entry.name for entry in path.parent.iterdir()) if path.parent.is_dir() else []
            hint = suggest(path.name, siblings).partition("Choose from")[0]
            raise RecipeError(f"data.{key}={value} does not exist (looked from {Path.cwd()}). {hint}".strip())
