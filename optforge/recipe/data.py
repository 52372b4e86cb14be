"""The settings of a job's data, and what can be checked of them without reading it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from optforge.errors import RecipeError, suggest
from optforge.recipe.schema import Count, Fraction, Natural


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


def check_data(data: DataSettings, task: str) -> None:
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
