"""Keeps secrets out of everything that is written or logged. They are known by the name of their key or variable."""

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import yaml

MASK = "***"
_SHORTEST = 8  # of a value that may be none: shorter ones, such as "true", would match ordinary text
_SHORTEST_WORD = 4  # of a sure one that is looked for in running text
_HIDDEN = "OPTFORGE_HIDDEN"  # in the environment, so that the job's ranks know them too

_SURE = re.compile(
    r"pass(word|wd|phrase)s?(_|$)|.pwd$|(^|_)(secrets?|credentials?|authorization)(_|$)"
    r"|(api|access|account|private|auth|license)_?keys?(_|$)|(^|_)(api|access|auth|bearer|hf|hub|refresh|sas)_?token$"
)
_LIKELY = re.compile(r"(^|_)(key|token|pass|pw|pwd|pat|auth|sig|signature|cookie)$")
_LIKELY_VARIABLE = re.compile(r"(^|_)(key|token|pass|pat|auth)_")
_HARMLESS = re.compile(
    r"_(file|path|dir|sock|env|field|column)$|^(old)?pwd$"
    r"|(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|image|start|end|stop|special)_token$"
    r"|(^|_)(text|label|input|output|target|source|prompt|answer|image|sort|primary|metric|cache)_key$"
)
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:([^\s/]+)@|://([^/:@\s]{20,})@")
# name=value, as in a query or a connection string; "name": value; and an HTTP header
_ASSIGNMENT = re.compile(r"""(?<![\w-])(?=([\w-]+)(?:=|["']: ?|: (?:Bearer|Basic) )("[^"]*"|'[^']*'|[^\s&;,{}]+))""")
_OVERRIDE = re.compile(r"(?s)\+*([\w.]+)=(.*)")
_VARIABLE = re.compile(r"oc\.env:\s*['\"]?(\w+)")


def redacted(value: Any) -> Any:
    """A copy of plain data, with each secret replaced by ***."""
    return _without(value, _pattern(tuple(os.environ.items())))


def redacted_by_name(value: Any) -> Any:
    """As `redacted`, but only the values of keys that are named like secrets. For what is needed again."""
    return _without(value, None)


@contextmanager
def hiding(*settings: Any) -> Iterator[None]:
    """Within it, `redacted` also knows the secrets in these configs and command lines."""
    before = os.environ.get(_HIDDEN)
    os.environ[_HIDDEN] = json.dumps(sorted({*json.loads(before or "[]"), *_secrets_in("", list(settings))}))
    try:
        yield
    finally:
        if before is None:
            del os.environ[_HIDDEN]
        else:
            os.environ[_HIDDEN] = before


def redact_yaml(file: Path) -> None:
    """Hydra keeps the command line as it was typed."""
    with suppress(OSError, yaml.YAMLError):
        stored = yaml.safe_load(file.read_bytes())
        if (clean := redacted(stored)) != stored:
            file.write_text(yaml.safe_dump(clean, sort_keys=False, allow_unicode=True), encoding="utf-8")


def _without(value: Any, pattern: re.Pattern[str] | None, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without(item, pattern, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without(item, pattern, name) for item in value]
    if name and type(value) in (str, int) and _is_secret(name, value):
        return MASK
    return pattern.sub(MASK, value) if pattern and isinstance(value, str) else value


def _is_secret(name: str, value: object, variable: bool = False) -> bool:
    """A reference to a variable is none."""
    words, text = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower(), str(value)
    if not text or text.lstrip("'\"").startswith("${") or text.lower() in ("true", "false", "null", MASK):
        return False
    if _HARMLESS.search(words) and (variable or words != "pwd"):
        return False
    likely = _LIKELY.search(words) or (variable and _LIKELY_VARIABLE.search(words))
    return bool(_SURE.search(words) or words == "pwd" or (likely and isinstance(value, str) and len(text) >= _SHORTEST))


def _secrets_in(name: str, value: Any) -> Iterator[str]:
    """As regular expressions."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            is_all_secret = _SURE.search(name.lower()) and not _HARMLESS.search(str(key).lower())
            yield from _secrets_in(name if is_all_secret else str(key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(name, item)
    elif type(value) in (str, int):
        text = str(value)
        found = [(f"{name}=", text)] if _is_secret(name, value) else []
        found += [(":", password or token) for password, token in _PASSWORD_IN_URL.findall(text)]
        for key, assigned in _ASSIGNMENT.findall(text):
            if _is_secret(key, bare := assigned.strip("'\"")):
                found.append((f"{key}=", bare))
        if (override := _OVERRIDE.fullmatch(text)) and _is_secret(override[1], override[2]):
            found += [(f"{override[1]}=", typed.strip("'\"")) for typed in (override[2], *override[2].split(","))]
        found += [("", secret.split()[-1]) for _, secret in found if secret.startswith(("Bearer ", "Basic "))]
        for variable in _VARIABLE.findall(text):
            held = os.environ.get(variable, "")
            found += [("", held)] if _is_secret(variable, held, variable=True) else []
        for before, secret in found:
            yield from _spellings(secret, before)


@functools.lru_cache(maxsize=4)
def _pattern(environment: tuple[tuple[str, str], ...]) -> re.Pattern[str] | None:
    known = set()
    for name, value in environment:
        if name == _HIDDEN:
            known |= set(json.loads(value))
            continue
        found = [password or token for password, token in _PASSWORD_IN_URL.findall(value)]
        found += [value.strip()] if _is_secret(name, value, variable=True) else []
        known |= {spelling for secret in found if len(secret) >= _SHORTEST for spelling in _spellings(secret)}
    return re.compile("|".join(sorted(known, key=len, reverse=True))) if known else None


def _spellings(secret: str, before: str = "") -> Iterator[str]:
    """As it is, line by line, in a URL and escaped. A short one counts only as a word, or after `before`."""
    forms = {secret, quote(secret, "", errors="replace"), unquote(secret)}
    forms |= {line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST}
    for _ in range(2):  # an exception may quote the text of another
        forms |= {each for text in forms for each in (repr(text)[1:-1], repr(text + '"')[1:-2], json.dumps(text)[1:-1])}
    for form in filter(None, forms):
        if len(form) >= _SHORTEST:
            yield re.escape(form)
        elif len(form) >= _SHORTEST_WORD:
            yield rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
        elif before:
            yield rf"(?<={re.escape(before)}){re.escape(form)}" + ("(?=@)" if before == ":" else r"(?!\w)")
        else:
            yield rf"\A{re.escape(form)}\Z"
