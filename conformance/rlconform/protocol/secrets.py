"""Which values are secrets, and text without them."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

HIDDEN = "[secret]"
SHORTEST = 6  # A shorter value is hidden only where its name stands before it. It would match ordinary text.
SECRET_NAME = re.compile(
    r"(^|[._-])(token|secret|password|passwd|passphrase|credentials?|authorization|(api|access|private|secret)[_-]?key)"
    r"s?(_\d+)?$|(?-i:[A-Z]_(KEY|PAT|PASS|AUTH)S?(_\d+)?$|^[A-Z]*(KEY|PASSWORD|TOKEN)$)",
    re.IGNORECASE,
)
# In this field, most tokens are a model's, and most keys are columns.
ORDINARY_NAME = re.compile(
    r"(^|[._-])((bos|eos|pad|unk|sep|cls|mask|stop|special|end|start|image|video|audio|per|by|use|first|last)_token"
    r"|(prompt|response|messages|image|video|tools|fn|data|input|label|answer)_key|(?<!api_)(?<!access_)tokens)s?$",
    re.IGNORECASE,
)
# NAME=VALUE, "NAME": "VALUE", --NAME VALUE, and NAME: VALUE where the name is no word of a sentence.
ASSIGNMENT = re.compile(
    r"(?<![\w.-])(?=(?P<name>[\w.-]+))"
    r"""(?:[\w.-]+\\?["']?\s?=|[\w.-]+\\?["']:|--[\w-]+ |(?=[^\W_]*[_.-])[\w.-]+:|password:)\s?"""
    r"""(?=\\?["']?(?:Bearer )?(?P<value>[^\s"'\\,;(){}\[\]$-][^\s"'\\,;)}\]]*))"""
)
URL_CREDENTIALS = re.compile(r"://(?:[^\s/:@]*:)?(?P<value>[^\s/@]{6,})@|Bearer (?P<bearer>[\w.~+/=-]{8,})")
NO_SECRET = re.compile(r"true|false|none|null|empty|-?[\d.]{1,5}|<.*>|\$\{.*", re.IGNORECASE)

_known: set[str] = set()


def _is_secret(name: str, value: str) -> bool:
    return bool(SECRET_NAME.search(name)) and not ORDINARY_NAME.search(name) and not NO_SECRET.fullmatch(value)


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """The values of secrets' keys in a mapping, and of `NAME=VALUE` and addresses in a text."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from secrets_in(item, str(key))
    elif isinstance(value, list | tuple):
        for before, item in zip(["", *value], value, strict=False):  # As on a command line, a flag may name it.
            yield from secrets_in(item, before if isinstance(before, str) and before.startswith("--") else name)
    elif value and _is_secret(name, str(value)):
        yield str(value)
    elif isinstance(value, str):
        yield from (found["value"] for found in ASSIGNMENT.finditer(value) if _is_secret(*found.group("name", "value")))
        yield from (found["value"] or found["bearer"] for found in URL_CREDENTIALS.finditer(value))


def remember(secrets: Iterable[str]) -> None:
    """From here on they are hidden wherever they stand, also as JSON or Python would quote them."""
    for line in (line.strip() for secret in secrets for line in secret.splitlines()):
        _known.update([line, json.dumps(line)[1:-1], repr(line)[1:-1]] if len(line) >= SHORTEST else [])


def redacted(value: Any) -> Any:
    """A text, or a JSON value. Cut a text only after this, or a part of a secret may be left."""
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    if not isinstance(value, str):
        return value
    for secret in sorted(_known, key=len, reverse=True):
        value = value.replace(secret, HIDDEN)
    for secret in sorted(set(secrets_in(value)), key=len, reverse=True):
        before = "" if len(secret) >= SHORTEST else r"""(?<=[=:"' ])"""
        value = re.sub(rf"{before}{re.escape(secret)}(?!\w)", HIDDEN, value)
    return value


remember(secrets_in(dict(os.environ)))
