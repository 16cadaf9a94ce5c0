"""The report as one page that needs nothing else, and as a job summary. Jinja escapes every value in them."""

import os
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import jinja2

from rlconform.reports.report import OUTCOMES
from rlconform.reports.schema import Entry, Report
from rlconform.reports.text import describe_backend, details, explain, extent, printable, tags, verdict
from rlconform.rules import all_rules

WORST_FIRST = ("error", "failed", "known", "unsupported", "passed")
SUMMARISED = 100  # Findings. GitHub drops a summary of more than a megabyte.


def _column(case: Entry) -> str:
    """The family rules name dozens of model types, which would each take a column."""
    keys = () if case["rule"].startswith("family.") else ("entrypoint", "model_type")
    return " ".join(case["params"][key] for key in keys if key in case["params"]) or "other"


def as_html(report: Report) -> str:
    by_rule: dict[str, list[Entry]] = defaultdict(list)
    matrix: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for case in report["cases"]:
        by_rule[case["rule"]].append(case)
        matrix[case["rule"], _column(case)][case["outcome"]] += 1
    findings = report.get("findings", [])
    return render(
        "page.html",
        report,
        findings=findings,
        finding_of={case_id: number for number, finding in enumerate(findings) for case_id in finding["cases"]},
        links=True,
        verdict=verdict(report),
        about=[*describe_backend(report), *extent(report)],
        counts={outcome: sum(case["outcome"] == outcome for case in report["cases"]) for outcome in OUTCOMES},
        rules={rule.id: rule for rule in all_rules()},
        by_rule=by_rule,
        columns=sorted({column for _, column in matrix}, key=lambda column: (column == "other", column)),
        matrix=dict(matrix),
        worst=lambda counts: next(outcome for outcome in WORST_FIRST if counts[outcome]),
        column_of=_column,
        details=details,
    )


def add_job_summary(report: Report, conclusion: str) -> None:
    """In GitHub Actions, which shows the HTML in a step's Markdown file on the page of the run."""
    if not (file := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    summary = render("summary.html", report, findings=report["findings"][:SUMMARISED], conclusion=conclusion)
    try:
        with Path(file).open("a", encoding="utf-8") as stream:
            stream.write(f"\n{' '.join(summary.split())}\n\n")  # Markdown would start again after an empty line.
    except OSError as error:  # As in a container that has the variable and not the file.
        print(f"rlconform: no job summary: cannot write {file}: {error.strerror}.", file=sys.stderr)


def render(template: str, report: Report, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rlconform.reports", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    cases = {case["id"]: case for case in report["cases"]}
    values |= {"tags": tags, "explain": lambda finding: explain(finding, cases, limit=2000)}
    return environment.get_template(template).render(report=report, **values)
