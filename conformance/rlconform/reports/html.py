"""The report as one page that needs nothing else. Jinja escapes every value in it."""

from collections import Counter, defaultdict

import jinja2

from rlconform.reports.report import OUTCOMES, Entry, Report
from rlconform.reports.text import describe_backend, details, printable, verdict
from rlconform.rules import all_rules

WORST_FIRST = ("error", "failed", "known", "unsupported", "passed")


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
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rlconform.reports", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html").render(
        report=report,
        verdict=verdict(report),
        about=describe_backend(report),
        counts={outcome: sum(case["outcome"] == outcome for case in report["cases"]) for outcome in OUTCOMES},
        rules={rule.id: rule for rule in all_rules()},
        by_rule=by_rule,
        columns=sorted({column for _, column in matrix}, key=lambda column: (column == "other", column)),
        matrix=dict(matrix),
        worst=lambda counts: next(outcome for outcome in WORST_FIRST if counts[outcome]),
        column_of=_column,
        details=details,
    )
