"""Keeps the secrets of the environment out of everything that is written or logged."""

import os
import re
from typing import Any

_SECRET_NAME = re.compile(r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS|PAT|CREDENTIALS?|AUTH)(_|$)", re.I)
_NAMES_A_PLACE = re.compile(r"_(FILE|PATH|DIR|SOCK)$", re.I)
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_SHORTEST = 8  # shorter values, such as "true", would match ordinary text


def redacted(value: Any) -> Any:
    """A copy of plain data, with each secret replaced by ***."""
    if isinstance(value, str):
        for secret in _secrets():
            value = value.replace(secret, "***")
    elif isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    return value


def _secrets() -> list[str]:
    found = set()
    for name, value in os.environ.items():
        found |= set(_PASSWORD_IN_URL.findall(value))
        if _SECRET_NAME.search(name) and not _NAMES_A_PLACE.search(name):
            found.add(value.strip())
    return sorted((secret for secret in found if len(secret) >= _SHORTEST), key=len, reverse=True)
