"""Checks a user's own YAML files for what Hydra would misread or report badly."""

import codecs
import re
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

from optforge.errors import RecipeError
from optforge.recipe.loading import JOB_GROUPS, group_options
from optforge.recipe.schema import option_error

# This matches `- compile_mode: off` in a defaults list. YAML reads the word as a boolean, and Hydra then fails without
# naming the group.
_SWITCH_IN_DEFAULTS = re.compile(
    rf"- +(?:override +)?/?(?P<group>{'|'.join(JOB_GROUPS)}): *(?P<word>on|off|yes|no|true|false)\b", re.IGNORECASE
)


def check_yaml_files(folder: Path, name: str, groups: Iterable[str]) -> None:
    """Checks the primary config `name` in the user's config `folder`, and the options that it has for `groups`."""
    if not folder.is_dir():
        raise RecipeError(f"The config folder {folder} does not exist. Check --config-dir.")
    candidates = [folder / f"{name.removesuffix('.yaml')}.yaml"]
    for group in groups:
        candidates += folder.glob(f"{group}/*.yaml")

    for file in candidates:
        if not file.is_file():
            continue
        built_in = files("optforge.conf").joinpath(str(file.relative_to(folder)))
        if built_in.is_file():
            raise RecipeError(f"{file} has the name of a built-in config, which Hydra would load instead. Rename it.")
        _check_content(file)


def _check_content(file: Path) -> None:
    content = file.read_bytes()
    if b"\x00" in content:
        raise RecipeError(f"{file}, line 1: the file is UTF-16, and Hydra reads UTF-8 only. Save it as UTF-8.")
    try:
        text = content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        byte = content[error.start]
        raise RecipeError(f"{file}, line {line}: the byte 0x{byte:02x} is not UTF-8. Save the file as UTF-8.") from None

    switch = _SWITCH_IN_DEFAULTS.search(text)
    if switch:
        line = text.count("\n", 0, switch.start()) + 1
        problem = option_error(switch["group"], switch["word"], group_options(switch["group"]))
        raise RecipeError(f"{file}, line {line}: {problem}")
    if content.startswith(codecs.BOM_UTF8) and b"@package" in content:
        raise RecipeError(
            f"{file}, line 1: its byte order mark hides @package from Hydra. Save it as UTF-8 without one."
        )
