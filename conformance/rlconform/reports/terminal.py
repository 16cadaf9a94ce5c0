"""The report in a terminal. Text goes in as `Text`, so that none of it is read as markup."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from rlconform.catalog import Case, Rule, all_rules
from rlconform.options import Options
from rlconform.reports.report import CONFORMS, DEVIATES, OUTCOMES, Report, exit_status, fails_the_run
from rlconform.reports.text import describe_backend, details, printable

STYLES = {"passed": "green", "failed": "red", "known": "blue", "unsupported": "yellow", "error": "magenta"}


class Terminal:
    def __init__(self) -> None:
        self.console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)

    def line(self, *parts: str | tuple[str, str]) -> None:
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        self.console.print(Text.assemble(*((printable(text), style) for text, style in styled)))

    def header(self, report: Report, cases: Sequence[Case]) -> None:
        self.line((f"rlconform {report['rlconform']}", "bold"), f": {len(cases)} cases, {report['tier']} tier")
        for label, text in describe_backend(report):
            self.line((f"  {label:<14}", "dim"), text)
        self.line()

    @contextmanager
    def progress(self, cases: Sequence[Case]) -> Iterator[Callable[[], None]]:
        """A bar in a terminal. In a log, a line as each area starts."""
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(*columns, console=self.console, transient=True, disable=not self.console.is_terminal) as bar:
            task, waiting = bar.add_task("", total=len(cases)), enumerate(cases)

            def advance() -> None:
                for done, case in waiting:
                    bar.update(task, completed=done, description=case.id)
                    if bar.disable and (done == 0 or case.rule.area != cases[done - 1].rule.area):
                        self.line(f"[{done}/{len(cases)}] {case.rule.area}")
                    return

            advance()
            yield advance

    def results(self, report: Report, options: Options) -> None:
        statements = {rule.id: rule.statement for rule in all_rules()}
        bad = [case for case in report["cases"] if case["outcome"] in ("failed", "error")]
        for rule_id, group in groupby(bad, key=lambda case: case["rule"]):
            cases = list(group)
            self.line()
            self.line((f"{rule_id} ({cases[0]['level']})", "bold"), f"  {statements[rule_id]}")
            for case in cases:
                self.line((f"  {case['outcome'].upper()} ", STYLES[case["outcome"]]), case["id"])
                lines = details(case, limit=2000 if len(bad) <= 5 else 400)
                for label, text in [*lines, ("rerun", options.rerun_command(case["id"]))]:
                    self.line((f"    {label:<9}", "dim"), text)
        self._unsupported(report["cases"])
        self._summary(report)

    def _unsupported(self, cases: list[dict[str, Any]]) -> None:
        reasons = Counter(case["reason"] for case in cases if case["outcome"] == "unsupported")
        if reasons:
            self.line()
            self.line(("Not tested", "bold"))
        for reason, count in reasons.most_common():
            self.line((f"  {count:>4} ", "yellow"), " ".join(reason.split())[:300])

    def _summary(self, report: Report) -> None:
        table = Table("area", box=None)
        for outcome in OUTCOMES:
            table.add_column(outcome, justify="right")
        areas = [
            (area, list(group)) for area, group in groupby(report["cases"], lambda case: case["rule"].split(".")[0])
        ]
        for area, cases in [*areas, ("total", report["cases"])]:
            counts = Counter(case["outcome"] for case in cases)
            table.add_row(area, *(Text(str(counts[key]), STYLES[key] if counts[key] else "dim") for key in OUTCOMES))
        self.line()
        self.console.print(table, soft_wrap=False)
        self.line()
        self.line(_verdict(report))

    def rules(self, rules: Sequence[Rule]) -> None:
        for rule in rules:
            self.line((rule.id, "bold"), f" ({rule.level})")
            for label, text in (("", rule.statement), ("Why: ", rule.why), ("Source: ", rule.source)):
                self.line((f"  {label}", "dim"), text)
            self.line()


def _verdict(report: Report) -> tuple[str, str]:
    if not report["complete"]:
        return f"Incomplete: the run stopped after {len(report['cases'])} cases.", "bold yellow"
    status = exit_status(report)
    blocking = sum(fails_the_run(case, report["strict"]) for case in report["cases"])
    if status == DEVIATES:
        return f"Deviates: the run fails on {blocking} of {len(report['cases'])} cases.", "bold red"
    if status != CONFORMS:
        return "Nothing was judged: no selected case got a verdict.", "bold yellow"
    advisory = sum(case["outcome"] in ("failed", "error") for case in report["cases"])
    return "Conforms" + (f", apart from {advisory} `should` cases." if advisory else "."), "bold green"
