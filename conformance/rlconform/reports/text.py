"""Wording that all forms of the report share."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from rlconform.laws.explanations import UNEXPLAINED
from rlconform.protocol.engines import ENGINES
from rlconform.protocol.offers import not_judged
from rlconform.reports.report import CONFORMS, DEVIATES, exit_status, fails_the_run, has_verdict
from rlconform.reports.schema import Entry, Finding, Report

# Control characters, and those that reorder text. XML cannot hold most of them, and a terminal obeys them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
MOST_SUSPECTS = 3
FAR_OFF = 1 / 3  # Of the files.


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shown(value: Any, limit: int = 2000) -> str:
    text = printable(json.dumps(value, ensure_ascii=False))
    return text if len(text) <= limit else f"{text[:limit]}… (the JSON report has all of it)"


def _reduced(precision: dict[str, str]) -> str:
    names = {"matmul": "products", "conv": "convolutions"}
    return " and ".join(name for key, name in names.items() if precision.get(key) == "reduced")


def details(case: Entry, limit: int = 2000) -> list[tuple[str, str]]:
    """The labelled lines that explain a case that did not pass."""
    fields: dict[str, Any] = dict(case)
    keys = ("stale", "known", "reason", "law", "explanation", "cause")
    lines = [(key, one_line(fields[key])[:limit]) for key in keys if fields.get(key)]
    if "artificial" in case:
        lines.append(("level", _why_a_should(case["artificial"])))
    lines += [("input", f"{request['op']} {shown(request['args'], limit)}") for request in case.get("input", [])[-3:]]
    lines += [(key, shown(fields[key], limit)) for key in ("expected", "observed") if key in case]
    if "stand_ins" in case:
        lines.append(("stand-ins", one_line(", ".join(case["stand_ins"]))))
    if reduced := _reduced(case.get("precision", {})):
        lines.append(("precision", f"TF32 or HF32 was on for {reduced}"))
    if base := case.get("base"):
        lines.append(("base", printable(str(base.get("observed", base["outcome"])))[:limit]))
    return lines


def _why_a_should(artificial: str) -> str:
    return f"a `should`, since no trainer's own pipeline produces {artificial}"


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def errors_and_warnings(findings: list[Finding]) -> str:
    errors = sum(finding["certain"] for finding in findings)
    return f"{counted(errors, 'error')} and {counted(len(findings) - errors, 'warning')}"


def tags(finding: Finding) -> str:
    """What it is ordered by."""
    if "certain" in finding:
        return "error" if finding["certain"] else "warning"
    words = ["new" if finding["new"] else "known", finding["level"], finding["harm"]]
    words.append("silent" if finding["silent"] else "loud")
    return ", ".join([*words, "artificial input"] if "artificial" in finding else words)


def _setting(key: str, value: Any) -> str:
    if value == "*":
        return f"{key} is set"
    values = value if isinstance(value, list) else [value]
    return f"{key}={' or '.join(each if isinstance(each, str) else json.dumps(each) for each in values)}"


def _suspects(functions: list[str]) -> str:
    """Too many to read give way to their files."""
    files = Counter(name.rpartition(":")[0] for name in functions)
    names = functions if len(functions) <= MOST_SUSPECTS else [file for file, _ in files.most_common()]
    return " or ".join(names[:MOST_SUSPECTS]) + (", among others" if len(names) > MOST_SUSPECTS else "")


def explain(finding: Finding, cases: Mapping[str, Entry], limit: int = 200) -> list[tuple[str, str]]:
    """The labelled lines under a finding's title. `cases` has the report's, by id."""
    conditions = [_setting(*item) for item in finding.get("trigger", {}).items()]
    if "when" in finding:
        conditions.append(finding["when"])
    lines = [("side", finding.get("side")), ("first at", finding["place"])] if "place" in finding else []
    lines += [("error", finding.get("error")), ("rule", finding.get("rule")), ("effect", finding.get("effect"))]
    if not finding["title"].startswith(finding.get("explanation", "")):
        lines.append(("cause", finding["explanation"]))
    elif finding["new"] and any(cases[case].get("explanation") == UNEXPLAINED for case in finding["cases"][:1]):
        lines.append(("cause", "Unexplained: none of the usual causes gives this result."))
    lines += [("when", "; ".join(conditions)), ("avoid it", finding.get("workaround"))]
    if "artificial" in finding:
        lines.append(("level", _why_a_should(finding["artificial"])))
    lines += [("source", finding.get("source")), ("suspect", _suspects(finding.get("suspects", [])))]
    if finding["cases"]:
        smallest, *others = finding["cases"]
        lines.append(("case", f"{smallest}, and {len(others)} more" if others else smallest))
        if finding["new"] and "raised_at" not in cases[smallest]:
            lines += [(key, shown(dict(cases[smallest])[key], limit)) for key in ("expected", "observed")]
    return [(label, one_line(text)) for label, text in lines if text]


def describe_backend(report: Report) -> list[tuple[str, str]]:
    backend = report["backend"]
    libraries = ", ".join(f"{name} {version}" for name, version in backend.get("libraries", {}).items())
    lines = [
        ("backend", f"{backend['name']} {backend.get('version', '')}".strip()),
        ("imported from", backend.get("path")),
        ("entrypoint", backend.get("entrypoint")),
        ("its own", ", ".join(backend.get("own", ()))),
        ("python", backend.get("python") and f"{backend['python']} ({backend.get('python_version')})"),
        ("libraries", libraries),
        ("device", report["device"] + (f" ({backend['device_name']})" if backend.get("device_name") else "")),
        ("network", {True: "the host's", False: "none"}.get(backend.get("network", ""))),
        ("stand-ins", "; ".join(backend.get("stand_ins", []))),
    ]
    if by_default := _reduced(backend.get("default_precision", {})):
        lines.insert(-1, ("precision", f"full in float32 cases. By default, the device reduces it for {by_default}."))
    if skipped := report.get("skipped"):
        lines.append(("skipped", f"{skipped['cases']} cases, by {' '.join(skipped['globs'])}"))
    if against := report.get("against"):
        lines.append(("against", f"{against['ref']} ({against['version']}, from {against['path']})"))
        lines.append(("base", nearness(against)))
    return [(label, printable(str(text))) for label, text in lines if text]


def extent(report: Report) -> Iterator[tuple[str, str]]:
    """What was not run now, and what is left."""
    if carried := sum("carried_over" in case for case in report["cases"]):
        yield (
            "carried over",
            f"{carried} of {len(report['cases'])} cases, which no edit reaches. --fresh runs them too.",
        )
    if sweep := report.get("sweep"):
        excused = Counter("raised_at" in case["excused"] for case in report["cases"] if "excused" in case)
        alone, pairs = sweep["all_alone"] - sweep["alone"], sweep["all_pairs"] - sweep["pairs"]
        left = f"Left: {alone} of {sweep['all_alone']} choices alone, and {pairs} of {sweep['all_pairs']} pairs"
        more = f"{left} of those that passed. The next run goes on from here." if alone or pairs else "None is left."
        passes = (
            f"{excused[True]} are refused with a reason, and {excused[False]} have a method or a length of their own"
        )
        yield "sweep", f"{sweep['jobs']} generated jobs. {passes}. {more}"


def partly_judged(report: Report) -> str:
    """A sentence, if the stack may have features that got no verdict."""
    cases = report["cases"]
    causes = Counter(case.get("cause") for case in cases)
    gaps = {"the adapter cannot reach": causes["not-adapted"], "the environment keeps out": causes["environment"]}
    if not any(gaps.values()):
        return ""
    why = " and ".join(f"{text} {count}" for text, count in gaps.items() if count)
    return f"Partly judged: {_judged(report)}; {why}."


def _judged(report: Report) -> str:
    judged = sum(map(has_verdict, report["cases"]))
    return f"{judged} of {len(report['cases']) + report.get('skipped', {}).get('cases', 0)} cases got a verdict"


def nearness(against: Mapping[str, Any]) -> str:
    """Of the base's files to the stack's."""
    if "files" not in against:
        return ""
    differ, count = against["files"]["differ"], against["files"]["all"]
    share = f"{differ} of the package's {count} files differ"
    if against["found_as"]:
        return f"The base is {against['ref']}, {against['found_as']}: {share}."
    advice = "so that upstream's own changes may be listed as yours. --against auto finds the nearest commit"
    return f"Warning: the base {against['ref']} is far off: {share}, {advice}." if differ > count * FAR_OFF else ""


def verdict(report: Report) -> str:
    unseen = one_line(not_judged(report["backend"].get("trainers", []))) if report["complete"] else ""
    return " ".join(filter(None, [_verdict(report), _engines_left_out(report), unseen]))


def _engines_left_out(report: Report) -> str:
    if not (left_out := report.get("engines_left_out")):
        return ""
    names = " or ".join(ENGINES[name].title for name in left_out)
    flags = " ".join(f"--engine {name}" for name, installed in left_out.items() if installed)
    return f"Nothing was judged on the real {names}" + (f": try {flags}." if flags else ", which is not installed.")


def _verdict(report: Report) -> str:
    cases, partly = report["cases"], partly_judged(report)
    if not report["complete"]:
        return f"Incomplete: the run stopped after {len(cases)} cases."
    gaps = " ".join(one_line(reason) for reason in report.get("not_judged", []))
    if exit_status(report) == DEVIATES:
        return f"{_why_it_fails(report)} {gaps or partly}".strip()
    if exit_status(report) != CONFORMS and any(map(has_verdict, cases)):
        errors = sum(case["outcome"] == "error" for case in cases)
        return f"Not judged. {gaps or f'{errors} cases ended in an error.'}"
    if exit_status(report) != CONFORMS:
        return "Nothing was judged: no selected case got a verdict."
    if "against" in report:
        return f"No worse than {report['against']['ref']} in any `must` case. {partly or f'{_judged(report)}.'}"
    counts = {
        "known deviations": sum(case["outcome"] == "known" for case in cases),
        "`should` cases": sum(case["outcome"] in ("failed", "error") for case in cases),
    }
    if not partly:
        counts["cases that do not apply"] = sum(case["outcome"] == "unsupported" for case in cases)
        counts["skipped cases"] = report.get("skipped", {}).get("cases", 0)
    exceptions = " and ".join(f"{count} {name}" for name, count in counts.items() if count)
    if partly:
        return f"{partly} Those judged pass" + (f", apart from {exceptions}." if exceptions else ".")
    return f"Conforms, apart from {exceptions}." if exceptions else f"Conforms: all {len(cases)} cases passed."


def _why_it_fails(report: Report) -> str:
    blocking = sum(fails_the_run(case, report["strict"]) for case in report["cases"])
    heading = f"Worse than {report['against']['ref']}" if "against" in report else "Deviates"
    if (
        all(case["outcome"] == "error" for case in report["cases"] if fails_the_run(case, report["strict"]))
        and blocking
    ):
        return f"Not judged: {blocking} of {len(report['cases'])} cases ended in an error."
    text = f"{heading}: the run fails on {blocking} of {len(report['cases'])} cases"
    if unmatched := report.get("unmatched"):
        return f"{text}, and on {len(unmatched)} entries of the list that match no case."
    return f"{text}."
