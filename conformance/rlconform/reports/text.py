"""Wording that all forms of the report share."""

import json
import re
from typing import Any

# Control characters, and those that reorder text. XML cannot hold most of them, and a terminal obeys them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shown(value: Any, limit: int = 2000) -> str:
    text = printable(json.dumps(value, ensure_ascii=False))
    return text if len(text) <= limit else f"{text[:limit]}… (the JSON report has all of it)"


def details(case: dict[str, Any], limit: int = 2000) -> list[tuple[str, str]]:
    """The labelled lines that explain a case that did not pass."""
    lines = [("reason", printable(" ".join(case["reason"].split()))[:limit])] if "reason" in case else []
    lines += [("input", f"{request['op']} {shown(request['args'], limit)}") for request in case.get("input", [])[-3:]]
    return lines + [(key, shown(case[key], limit)) for key in ("expected", "observed") if key in case]


def describe_backend(report: dict[str, Any]) -> list[tuple[str, str]]:
    backend = report["backend"]
    libraries = ", ".join(f"{name} {version}" for name, version in backend.get("libraries", {}).items())
    lines = [
        ("backend", f"{backend['name']} {backend.get('version', '')}".strip()),
        ("imported from", backend.get("path")),
        ("python", backend.get("python") and f"{backend['python']} ({backend.get('python_version')})"),
        ("libraries", libraries),
        ("device", report["device"] + (f" ({backend['device_name']})" if backend.get("device_name") else "")),
        ("stand-ins", "; ".join(backend.get("stand_ins", []))),
    ]
    return [(label, printable(str(text))) for label, text in lines if text]
