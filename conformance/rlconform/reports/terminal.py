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
from rlconform.reports.diff import KINDS
from rlconform.reports.report import CONFORMS, DEVIATES, OUTCOMES, Report, exit_status
from rlconform.reports.text import describe_backend, details, printable, verdict

STYLES = {"passed": "green", "failed": "red", "known": "blue", "unsupported": "yellow", "error": "magenta"}


class Terminal:
    def __init__(self) -> None:
        self.console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)

    def line(self, *parts: str | tuple[str, str]) -> None:
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        self.console.print(Text.assemble(*((printable(text), style) for text, style in styled)))

    def header(self, report: Report, cases: Sequence[Case], options: Options) -> None:
        self.line((f"rlconform {report['rlconform']}", "bold"), f": {len(cases)} cases, {report['tier']} tier")
        for label, text in describe_backend(report):
            self.line((f"  {label:<14}", "dim"), text)
        if not (options.selects_all or options.rule or options.case):
            self.line((f"  {'selection':<14}", "dim"), "the cases on your own files. Add --rule '*' for all.")
        self.line()

    @contextmanager
    def progress(self, cases: Sequence[Case]) -> Iterator[Callable[[dict[str, Any]], None]]:
        """A bar in a terminal. In a log, a line as each area is done."""
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        left = Counter(case.rule.area for case in cases)
        with Progress(*columns, console=self.console, transient=True, disable=not self.console.is_terminal) as bar:
            task = bar.add_task("", total=len(cases))

            def advance(entry: dict[str, Any]) -> None:
                left[area := entry["rule"].partition(".")[0]] -= 1
                bar.update(task, advance=1, description=entry["rule"])
                if bar.disable and not left[area]:
                    self.line(f"[{len(cases) - left.total()}/{len(cases)}] {area}")

            yield advance

    def results(self, report: Report, options: Options) -> None:
        statements = {rule.id: rule.statement for rule in all_rules()}
        bad = [case for case in report["cases"] if case["outcome"] in ("failed", "error") or "stale" in case]
        for rule_id, group in groupby(bad, key=lambda case: case["rule"]):
            cases = list(group)
            self.line()
            self.line((f"{rule_id} ({cases[0]['level']})", "bold"), f"  {statements[rule_id]}")
            for case in cases:
                self.line(
                    ("  STALE ", "red")
                    if "stale" in case
                    else (f"  {case['outcome'].upper()} ", STYLES[case["outcome"]]),
                    case["id"],
                )
                lines = details(case, limit=2000 if len(bad) <= 5 else 400)
                for label, text in [*lines, ("rerun", options.rerun_command(case["id"]))]:
                    self.line((f"    {label:<9}", "dim"), text)
        for case_id in report.get("unmatched", []):
            self.line(("STALE ", "red"), f"{case_id} is a known deviation that matches no case. Remove its line.")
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
        colour = (
            "yellow"
            if not report["complete"]
            else {CONFORMS: "green", DEVIATES: "red"}.get(exit_status(report), "yellow")
        )
        self.line((verdict(report), f"bold {colour}"))

    def rules(self, rules: Sequence[Rule]) -> None:
        for rule in rules:
            self.line((rule.id, "bold"), f" ({rule.level})")
            for label, text in (("", rule.statement), ("Why: ", rule.why), ("Source: ", rule.source)):
                self.line((f"  {label}", "dim"), text)
            self.line()

    def changes(self, found: dict[str, list[dict[str, Any]]]) -> None:
        for kind, cases in found.items():
            self.line((f"{kind} ({len(cases)})", "bold red" if KINDS[kind] else "bold green"))
            for case in cases:
                reason = " ".join(case["reason"].split())[:200] if KINDS[kind] else ""
                self.line(f"  {case['id']} ({case['level']})", (f"  {reason}".rstrip(), "dim"))
        if not found:
            self.line("No case changed.")
