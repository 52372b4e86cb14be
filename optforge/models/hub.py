"""Files of a model, from the Hugging Face hub or a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optforge.errors import RecipeError, first_line


def location(name: str, key: str = "model.name") -> str:
    """A folder's path, or a hub id."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path)
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise RecipeError(f"{key}={name} is not a folder. Give a folder with the model's files, or a hub id.")
    return name


@contextmanager
def loading(name: str, key: str = "model.name") -> Iterator[None]:
    try:
        yield
    except (RecipeError, MemoryError):
        raise
    except Exception as error:  # the hub client, its HTTP library and each file format raise their own kinds
        is_local = Path(name).is_dir()
        fix = "Check the files in that folder." if is_local else "Check the id, the revision and the connection."
        raise RecipeError(f"{key}={name} cannot be loaded: {first_line(error)}\n{fix}") from None


def fetch(name: str, file: str, revision: str | None) -> Path | None:
    """None if the model has no such file."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).exists() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except LocalEntryNotFoundError:
        if file == "config.json":
            raise
        return None
    except EntryNotFoundError:
        return None


def files_of(name: str, revision: str | None, ignored: list[str]) -> list[Path]:
    """Those at the top of a model's folder. From the hub, the `ignored` patterns are not downloaded."""
    folder = Path(name)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        with loading(name):
            folder = Path(snapshot_download(name, revision=revision, ignore_patterns=ignored))
    return sorted(file for file in folder.iterdir() if file.is_file())


def weight_files(name: str, revision: str | None) -> list[Path]:
    """The safetensors files, which lie in one folder."""
    names = ["model.safetensors"]
    if fetch(name, names[0], revision) is None and (index := fetch(name, "model.safetensors.index.json", revision)):
        names = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    files = [file for part in names if (file := fetch(name, part, revision))]
    if len(files) < len(names):
        raise RecipeError(f"{name} lacks {' or '.join(names)}. Save the model in the safetensors format.")
    return files
