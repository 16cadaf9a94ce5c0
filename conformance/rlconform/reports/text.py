"""Wording that all forms of the report share."""

import json
import re
from typing import Any

from rlconform.reports.report import CONFORMS, DEVIATES, Report, exit_status, fails_the_run

# Control characters, and those that reorder text. XML cannot hold most of them, and a terminal obeys them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shown(value: Any, limit: int = 2000) -> str:
    text = printable(json.dumps(value, ensure_ascii=False))
    return text if len(text) <= limit else f"{text[:limit]}… (the JSON report has all of it)"


def details(case: dict[str, Any], limit: int = 2000) -> list[tuple[str, str]]:
    """The labelled lines that explain a case that did not pass."""
    texts = ((key, case[key]) for key in ("stale", "known", "reason") if case.get(key))
    lines = [(key, printable(" ".join(text.split()))[:limit]) for key, text in texts]
    lines += [("input", f"{request['op']} {shown(request['args'], limit)}") for request in case.get("input", [])[-3:]]
    lines += [(key, shown(case[key], limit)) for key in ("expected", "observed") if key in case]
    if base := case.get("base"):
        lines.append(("base", shown(base["observed"], limit) if "observed" in base else base["outcome"]))
    return lines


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
    if skipped := report.get("skipped"):
        lines.append(("skipped", f"{skipped['cases']} cases, by {' '.join(skipped['globs'])}"))
    if against := report.get("against"):
        lines.append(("against", f"{against['ref']} ({against['version']}, from {against['path']})"))
    return [(label, printable(str(text))) for label, text in lines if text]


def verdict(report: Report) -> str:
    cases = report["cases"]
    if not report["complete"]:
        return f"Incomplete: the run stopped after {len(cases)} cases."
    status = exit_status(report)
    blocking = sum(fails_the_run(case, report["strict"]) for case in cases)
    if status == DEVIATES and "against" in report:
        return f"Worse than {report['against']['ref']}: the run fails on {blocking} of {len(cases)} cases."
    if status == DEVIATES:
        unmatched = (
            f", and on {len(report['unmatched'])} known deviations that match no case"
            if report.get("unmatched")
            else ""
        )
        return f"Deviates: the run fails on {blocking} of {len(cases)} cases{unmatched}."
    if status != CONFORMS:
        return "Nothing was judged: no selected case got a verdict."
    counts = {
        "known deviations": sum(case["outcome"] == "known" for case in cases),
        "`should` cases": sum(case["outcome"] in ("failed", "error") for case in cases),
        "cases that were not tested": sum(case["outcome"] == "unsupported" for case in cases),
        "skipped cases": report.get("skipped", {}).get("cases", 0),
    }
    if "against" in report:
        judged = sum(case["outcome"] in ("passed", "failed", "known") for case in cases)
        total = len(cases) + counts["skipped cases"]
        return f"No worse than {report['against']['ref']} in any `must` case. {judged} of {total} cases were judged."
    exceptions = " and ".join(f"{count} {name}" for name, count in counts.items() if count)
    return f"Conforms, apart from {exceptions}." if exceptions else f"Conforms: all {len(cases)} cases passed."
