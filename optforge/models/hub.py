"""Finds the files of a model, on the Hugging Face hub or in a folder.

In each function, `name` is a hub id or the path of a folder, and `revision` is a branch, tag or commit on the hub.
"""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optforge.errors import RecipeError, first_line

# The commit that each (name, revision) had when this process fetched the first of its files.
_commits: dict[tuple[str, str | None], str] = {}


def location(name: str, key: str = "model.name") -> str:
    """Returns the expanded path if `name` is a folder, and otherwise `name` as a hub id.

    A name that can be neither is refused, with `key` as the setting to correct.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path)
    looks_like_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    if path.exists() or looks_like_path:
        raise RecipeError(f"{key}={name} is not a folder. Give a folder with the model's files, or a hub id.")
    return name


@contextmanager
def loading(name: str, key: str = "model.name") -> Iterator[None]:
    """Turns an error in loading the model's files into a refusal that names the setting `key`."""
    try:
        yield
    except (RecipeError, MemoryError):
        raise
    except Exception as error:  # The hub client, its HTTP library and each file format raise their own kinds.
        # transformers says this of a config, a model, a tokenizer and a processor alike.
        if "trust_remote_code=True" in str(error):
            raise own_code_refusal(name) from None
        is_local = Path(name).is_dir()
        fix = "Check the files in that folder." if is_local else "Check the id, the revision and the connection."
        raise RecipeError(f"{key}={name} cannot be loaded: {first_line(error)}\n{fix}") from None


def own_code_refusal(name: str) -> RecipeError:
    """Returns the error for a model that needs its own Python files, if the user has not said that they may run."""
    return RecipeError(
        f"{name} needs Python files of its own, which can do anything on this machine. If you have read them or "
        "trust their authors, set model.trust_remote_code=true."
    )


def fetch(name: str, file: str, revision: str | None) -> Path | None:
    """Returns the local path of one file, which is downloaded if necessary, or None if the model has no such file."""
    if Path(name).is_dir():
        path = Path(name, file)
        return path if path.exists() else None

    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return _download(name, file, revision)
    except LocalEntryNotFoundError:
        # The hub cannot be reached, and the file is not in the cache. Only config.json is known to exist.
        if file == "config.json":
            raise
        return None


@functools.cache
def _download(name: str, file: str, revision: str | None) -> Path | None:
    """Asks the hub about a file once in each process, and names later files by the commit of the first.

    A cached file costs a request if it is named by its branch, and none if it is named by its commit.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        path = Path(hf_hub_download(name, file, revision=_commits.get((name, revision), revision)))
    except LocalEntryNotFoundError:
        raise  # This is no answer of the hub's, so it is not kept.
    except EntryNotFoundError:
        return None
    snapshot = path.parents[file.count("/")]  # The hub's cache keeps a file at snapshots/<commit>/<file>.
    _commits.setdefault((name, revision), snapshot.name)
    return path


def files_of(name: str, revision: str | None, ignored: list[str]) -> list[Path]:
    """Returns the files at the top of the model's folder. Those that match `ignored` are not downloaded."""
    folder = Path(name)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        with loading(name):
            folder = Path(snapshot_download(name, revision=revision, ignore_patterns=ignored))
    return sorted(file for file in folder.iterdir() if file.is_file())


def weight_files(name: str, revision: str | None) -> list[Path]:
    """Returns the model's safetensors files, which all lie in one folder. A model that lacks any is refused."""
    file_names = ["model.safetensors"]
    if fetch(name, "model.safetensors", revision) is None:
        index = fetch(name, "model.safetensors.index.json", revision)
        if index is not None:
            file_of_weight = json.loads(index.read_bytes())["weight_map"]
            file_names = sorted(set(file_of_weight.values()))

    files = []
    for file_name in file_names:
        file = fetch(name, file_name, revision)
        if file is None:
            raise RecipeError(f"{name} lacks {' or '.join(file_names)}. Save the model in the safetensors format.")
        files.append(file)
    return files
