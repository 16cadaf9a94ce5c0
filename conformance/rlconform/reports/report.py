"""The report: plain JSON data, from which the exit status and every other form follow."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from rlconform import __version__
from rlconform.errors import UsageError
from rlconform.files import is_a_stream, replace_file
from rlconform.reports.schema import Entry, Outcome, Report
from rlconform.testing.options import Options
from rlconform.testing.own import read_file

SCHEMA = 1
OUTCOMES = get_args(Outcome)

CONFORMS, DEVIATES, WRONG_USAGE, NOTHING_JUDGED, INTERRUPTED = 0, 1, 2, 125, 130


def new_report(options: Options) -> Report:
    return {
        "schema": SCHEMA,
        "rlconform": __version__,
        "backend": {"name": options.backend},
        "device": options.device,
        "tier": options.tier,
        "strict": options.strict,
        "complete": False,
        "findings": [],
        "cases": [],
    }


def has_verdict(case: Entry) -> bool:
    return case["outcome"] in ("passed", "failed", "known")


def fails_the_run(case: Entry, strict: bool) -> bool:
    """With exit status 1. A base or a list has turned the failures that it accepts into `known`."""
    if "stale" in case or case.get("change") == "no longer judged":
        return True
    if strict:
        return case["outcome"] not in ("passed", "known")
    return case["level"] == "must" and case["outcome"] in ("failed", "error")


def exit_status(report: Report) -> int:
    cases = report["cases"]
    if all(case["outcome"] == "unsupported" and "change" not in case for case in cases):
        return NOTHING_JUDGED
    if report.get("unmatched") or any(fails_the_run(case, report["strict"]) for case in cases):
        return DEVIATES
    return NOTHING_JUDGED if report.get("not_judged") or any(case["outcome"] == "error" for case in cases) else CONFORMS


def as_json(report: Report) -> str:
    """One finding or case a line, so that grep and diff work on it."""
    rest: dict[str, Any] = dict(report)
    lists = {key: rest.pop(key) for key in ("findings", "cases") if key in rest}
    text = json.dumps(rest, indent=1, ensure_ascii=False)[:-2]
    for key, items in lists.items():
        lines = ",\n".join(f"  {json.dumps(item, ensure_ascii=False, allow_nan=False)}" for item in items)
        text += f',\n "{key}": [\n{lines}\n ]'
    return f"{text}\n}}\n"


def load(path: str) -> Report:
    try:
        report = json.loads(read_file(Path(path)))
        if report["schema"] not in range(1, SCHEMA + 1):
            raise UsageError(f"{path} has schema {report['schema']!r}. One above {SCHEMA} needs a newer rlconform.")
        for case in report["cases"]:
            texts = (case["id"], case["rule"], case["level"], case.setdefault("reason", ""))
            if case["outcome"] not in OUTCOMES or not all(isinstance(text, str) for text in texts):
                raise ValueError(f"case {case['id']} is malformed")
            case.setdefault("observed", None)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise UsageError(f"{path} is no report ({problem}). `rlconform run --json FILE` writes one.") from error
    return report


def load_complete(path: str) -> Report:
    report = load(path)
    if not report.get("complete", True):
        raise UsageError(f"{path} is from a run that did not reach its end. Run it again.")
    return report


def check_writable(path: str, flag: str) -> None:
    """Before the run, so that no result is lost to a mistyped path."""
    file = Path(path)
    folder = next(place for place in file.resolve().parents or [file] if place.exists())
    if file.is_dir() or not (is_a_stream(file) or (folder.is_dir() and os.access(folder, os.W_OK))):
        raise UsageError(f"{flag} {path}: cannot write a file there. Name a file in a folder that you can write to.")


def write_text(path: str, text: str) -> None:
    try:
        replace_file(Path(path), text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from error


def withdraw(path: str, incomplete: str) -> None:
    """An earlier report must not pass for this run's, however that ends. A full disk still lets it be deleted."""
    if Path(path).is_file() and not is_a_stream(Path(path)):
        try:
            replace_file(Path(path), incomplete)
        except OSError:
            with suppress(OSError):
                Path(path).unlink()
