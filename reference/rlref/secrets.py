"""Keeping the secrets in a config out of files and messages."""

import os
import re
from typing import Any

SECRET_KEY = re.compile(
    r"(^|[_-])((api|access|private|secret)[_-]?key|(hf|api|auth|access|bearer)_token|secret|password|authorization)s?$"
    r"|^(token|key)$|(?-i:^[A-Z_]*(KEY|TOKEN)$)",
    re.IGNORECASE,
)
IN_AN_ADDRESS = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")
SHORTEST = 6  # A shorter one would be found in ordinary text.
MISSING = "???"  # OmegaConf asks for such a value when the file is used again.

_seen: set[str] = set()


def without_secrets(value: Any, key: str = "") -> Any:
    """A config as plain data. A secret from the environment turns into a reference to its variable."""
    if isinstance(value, dict):
        return {name: without_secrets(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, key) for item in value]
    if not isinstance(value, str) or value == MISSING:
        return value
    for name, secret in os.environ.items():
        is_named = SECRET_KEY.search(name) or (SECRET_KEY.search(key) and secret == value)
        if is_named and len(secret) >= SHORTEST and secret in value and not key.endswith(("prompt_key", "fn_key")):
            _seen.add(secret)
            return value.replace(secret, f"${{oc.env:{name}}}")
    if found := [value] if SECRET_KEY.search(key) and "${oc.env:" not in value else IN_AN_ADDRESS.findall(value):
        _seen.update(secret for secret in found if len(secret) >= SHORTEST)
        return MISSING
    return value


def redacted(text: str) -> str:
    """Without any secret that `without_secrets` has come across."""
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, "[secret]")
    return text
