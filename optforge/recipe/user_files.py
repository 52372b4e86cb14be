"""Checks a user's own YAML for what Hydra would misread or report badly."""

import codecs
import re
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

from optforge.errors import RecipeError
from optforge.recipe.loading import JOB_GROUPS, group_options
from optforge.recipe.schema import option_error

# YAML reads these as booleans, and Hydra then fails without naming the group.
_SWITCH_IN_DEFAULTS = re.compile(rf"- +(?:override +)?/?({'|'.join(JOB_GROUPS)}): *(on|off|yes|no|true|false)\b", re.I)


def check_yaml_files(folder: Path, name: str, groups: Iterable[str]) -> None:
    if not folder.is_dir():
        raise RecipeError(f"The config folder {folder} does not exist. Check --config-dir.")
    options = [file for group in groups for file in folder.glob(f"{group}/*.yaml")]
    for file in (folder / f"{name.removesuffix('.yaml')}.yaml", *options):
        if file.is_file():
            if files("optforge.conf").joinpath(str(file.relative_to(folder))).is_file():
                raise RecipeError(
                    f"{file} has the name of a built-in config, which Hydra would load instead. Rename it."
                )
            _check(file)


def _check(file: Path) -> None:
    content = file.read_bytes()
    if b"\x00" in content:
        raise RecipeError(f"{file}, line 1: the file is UTF-16, and Hydra reads UTF-8 only. Save it as UTF-8.")
    try:
        text = content.decode()
    except UnicodeDecodeError as error:
        line, byte = content.count(b"\n", 0, error.start) + 1, content[error.start]
        raise RecipeError(f"{file}, line {line}: the byte 0x{byte:02x} is not UTF-8. Save the file as UTF-8.") from None
    if switch := _SWITCH_IN_DEFAULTS.search(text):
        line = text.count("\n", 0, switch.start()) + 1
        raise RecipeError(f"{file}, line {line}: {option_error(switch[1], switch[2], group_options(switch[1]))}")
    if content.startswith(codecs.BOM_UTF8) and b"@package" in content:
        raise RecipeError(
            f"{file}, line 1: its byte order mark hides @package from Hydra. Save it as UTF-8 without one."
        )
