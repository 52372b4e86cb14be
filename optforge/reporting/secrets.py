"""Keeps secrets out of everything that a job writes, prints or logs.

A secret is recognised by the name that it is given under: a key of the config, an environment variable, a `name=value`
inside a text, or the password of a URL. From then on its value is masked wherever it turns up, also in a traceback:

    with hiding({"data": {"api_key": "sk-12345678"}}):
        redacted("401 for sk-12345678")  # "401 for ***"

`hiding` passes the secrets on in an environment variable, so that the job's ranks mask them too. Secrets in other
environment variables are always masked.
"""

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import yaml

MASK = "***"
# A shorter value, such as "true", would match ordinary text. It counts only under a name that is sure to be a secret's.
_SHORTEST_DISTINCTIVE = 8
# A secret of at least this length is masked wherever it stands as a word of its own.
_SHORTEST_WORD = 4
# This variable holds a JSON list of regular expressions, one for each spelling of each secret.
_HIDDEN_VARIABLE = "OPTFORGE_HIDDEN"

# These four patterns are matched against a name in snake case.
_SURE_NAME = re.compile(
    r"pass(word|wd|phrase)s?(_|$)|.pwd$|(^|_)(secrets?|credentials?|authorization)(_|$)"
    r"|(api|access|account|private|auth|license)_?keys?(_|$)|(^|_)(api|access|auth|bearer|hf|hub|refresh|sas)_?token$"
)
_LIKELY_NAME = re.compile(r"(^|_)(key|token|pass|pw|pwd|pat|auth|sig|signature|cookie)$")
_LIKELY_VARIABLE_NAME = re.compile(r"(^|_)(key|token|pass|pat|auth)_")
# These only sound like secrets: password_file, eos_token, text_key.
_HARMLESS_NAME = re.compile(
    r"_(file|path|dir|sock|env|field|column)$|^(old)?pwd$"
    r"|(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|image|start|end|stop|special)_token$"
    r"|(^|_)(text|label|input|output|target|source|prompt|answer|image|sort|primary|metric|cache)_key$"
)

# It finds the password in scheme://user:password@host, or the token in scheme://token@host.
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:([^\s/]+)@|://([^/:@\s]{20,})@")
# It finds the name and the value in name=value (a query or a connection string), in "name": value, and in the HTTP
# header name: Bearer value. It is a lookahead, so that an assignment inside another one's value is found too.
_ASSIGNMENT = re.compile(r"""(?<![\w-])(?=([\w-]+)(?:=|["']: ?|: (?:Bearer|Basic) )("[^"]*"|'[^']*'|[^\s&;,{}]+))""")
_OVERRIDE = re.compile(r"(?s)\+*(?P<key>[\w.]+)=(?P<value>.*)")
_VARIABLE_REFERENCE = re.compile(r"oc\.env:\s*['\"]?(\w+)")


class _Secret(NamedTuple):
    value: str
    prefix: str = ""  # This is the text before it, such as "password=". A very short secret is masked only after that.


def redacted(value: Any) -> Any:
    """Returns a copy of plain data (text, numbers, lists and dicts) with each secret replaced by ***."""
    return _masked(value, _pattern_of_secrets(tuple(os.environ.items())))


def redacted_by_name(value: Any) -> Any:
    """Masks only the values of keys that are named like secrets, and leaves all other text as it is.

    It is for data that is needed again, such as a checkpoint's config. With POSTGRES_PASSWORD=postgres set, `redacted`
    would turn the model "postgres-base" into "***-base".
    """
    return _masked(value, pattern=None)


@contextmanager
def hiding(*settings: Any) -> Iterator[None]:
    """Makes `redacted` know the secrets in these configs and command lines, within the block."""
    before = os.environ.get(_HIDDEN_VARIABLE)
    patterns = set(json.loads(before or "[]"))
    for secret in _secrets_in("", list(settings)):
        patterns.update(_patterns_for(secret))
    os.environ[_HIDDEN_VARIABLE] = json.dumps(sorted(patterns))
    try:
        yield
    finally:
        if before is None:
            del os.environ[_HIDDEN_VARIABLE]
        else:
            os.environ[_HIDDEN_VARIABLE] = before


def redact_yaml(file: Path) -> None:
    """Masks the secrets in a YAML file in place. Hydra stores the command line in such files as it was typed."""
    with suppress(OSError, yaml.YAMLError):
        stored = yaml.safe_load(file.read_bytes())
        clean = redacted(stored)
        if clean != stored:
            file.write_text(yaml.safe_dump(clean, sort_keys=False, allow_unicode=True), encoding="utf-8")


def _masked(value: Any, pattern: re.Pattern[str] | None, name: str = "") -> Any:
    """Masks `value` if the `name` of its key makes it a secret, and else the matches of `pattern` in it."""
    if isinstance(value, dict):
        return {key: _masked(item, pattern, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item, pattern, name) for item in value]
    if name and type(value) in (str, int) and _is_secret(name, value):
        return MASK
    if pattern and isinstance(value, str):
        return pattern.sub(MASK, value)
    return value


def _is_secret(name: str, value: object, is_variable: bool = False) -> bool:
    """Returns whether the value of a key, or of an environment variable, is a secret."""
    text = str(value)
    is_reference = text.lstrip("'\"").startswith("${")  # An example is ${oc.env:HF_TOKEN}.
    if not text or is_reference or text.lower() in ("true", "false", "null", MASK):
        return False

    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()
    if snake_case == "pwd":
        return not is_variable  # The variable PWD is the working folder.
    if _HARMLESS_NAME.search(snake_case):
        return False
    if _SURE_NAME.search(snake_case):
        return True
    is_likely = _LIKELY_NAME.search(snake_case) or (is_variable and _LIKELY_VARIABLE_NAME.search(snake_case))
    return bool(is_likely) and isinstance(value, str) and len(text) >= _SHORTEST_DISTINCTIVE


def _secrets_in(name: str, value: Any) -> Iterator[_Secret]:
    """Yields the secrets in a config or a command line. `name` is the key that `value` stands under."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            # Everything under a key such as `credentials` is secret, whatever its own name.
            inherits_name = _SURE_NAME.search(name.lower()) and not _HARMLESS_NAME.search(str(key).lower())
            yield from _secrets_in(name if inherits_name else str(key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(name, item)
    elif type(value) in (str, int):
        yield from _secrets_in_leaf(name, value)


def _secrets_in_leaf(name: str, value: str | int) -> list[_Secret]:
    text = str(value)
    secrets = []
    if _is_secret(name, value):
        secrets.append(_Secret(text, prefix=f"{name}="))
    for password in _passwords_in_urls(text):
        secrets.append(_Secret(password, prefix=":"))
    for key, assigned in _ASSIGNMENT.findall(text):
        unquoted = assigned.strip("'\"")
        if _is_secret(key, unquoted):
            secrets.append(_Secret(unquoted, prefix=f"{key}="))

    override = _OVERRIDE.fullmatch(text)
    if override and _is_secret(override["key"], override["value"]):
        # In a sweep, each of the values between the commas is a secret of its own.
        for typed in (override["value"], *override["value"].split(",")):
            secrets.append(_Secret(typed.strip("'\""), prefix=f"{override['key']}="))

    headers = [secret.value for secret in secrets if secret.value.startswith(("Bearer ", "Basic "))]
    for header in headers:
        secrets.append(_Secret(header.split()[-1]))

    for variable in _VARIABLE_REFERENCE.findall(text):
        content = os.environ.get(variable, "")
        if _is_secret(variable, content, is_variable=True):
            secrets.append(_Secret(content))
    return secrets


def _passwords_in_urls(text: str) -> list[str]:
    return [password or token for password, token in _PASSWORD_IN_URL.findall(text)]


@functools.lru_cache(maxsize=4)
def _pattern_of_secrets(environment: tuple[tuple[str, str], ...]) -> re.Pattern[str] | None:
    """Returns one regular expression for every secret that is known, or None if none is."""
    patterns = set()
    for name, value in environment:
        if name == _HIDDEN_VARIABLE:
            patterns.update(json.loads(value))
            continue
        secrets = _passwords_in_urls(value)
        if _is_secret(name, value, is_variable=True):
            secrets.append(value.strip())
        for secret in secrets:
            if len(secret) >= _SHORTEST_DISTINCTIVE:
                patterns.update(_patterns_for(_Secret(secret)))
    if not patterns:
        return None
    # The longest come first, so that a secret which begins with another one is masked to its end.
    return re.compile("|".join(sorted(patterns, key=len, reverse=True)))


def _patterns_for(secret: _Secret) -> Iterator[str]:
    """Yields a regular expression for each spelling of a secret. The shorter it is, the more context it needs."""
    for spelling in _spellings(secret.value):
        escaped = re.escape(spelling)
        if len(spelling) >= _SHORTEST_DISTINCTIVE:
            yield escaped
        elif len(spelling) >= _SHORTEST_WORD:
            yield rf"(?<![^\W_]){escaped}(?![^\W_])"  # No letter or digit may touch it.
        elif secret.prefix:
            ending = "(?=@)" if secret.prefix == ":" else r"(?!\w)"
            yield rf"(?<={re.escape(secret.prefix)}){escaped}{ending}"
        else:
            yield rf"\A{escaped}\Z"


def _spellings(secret: str) -> set[str]:
    """Returns a secret as it is, as it stands in a URL, line by line, and escaped as in Python or JSON."""
    spellings = {secret, quote(secret, "", errors="replace"), unquote(secret)}
    for line in secret.splitlines():
        if len(line.strip()) >= _SHORTEST_DISTINCTIVE:
            spellings.add(line.strip())
    for _ in range(2):  # It may be escaped twice, because an exception may quote the text of another.
        for text in list(spellings):
            spellings.add(repr(text)[1:-1])
            spellings.add(repr(text + '"')[1:-2])  # Beside a double quote, `repr` escapes the single quotes.
            spellings.add(json.dumps(text)[1:-1])
    return spellings - {""}
