"""The report in a terminal. Text goes in as `Text`, so that none of it is read as markup."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from rlconform.reports.diff import KINDS
from rlconform.reports.report import CONFORMS, DEVIATES, OUTCOMES, REGRESSIONS, Entry, Report, exit_status
from rlconform.reports.text import describe_backend, details, partly_judged, printable, verdict
from rlconform.rules import all_rules
from rlconform.testing.catalog import Case, Rule
from rlconform.testing.options import Options

STYLES = {"passed": "green", "failed": "red", "known": "blue", "unsupported": "yellow", "error": "magenta"}
LACK = re.compile(r"the stack has no (?P<thing>[^,;]+)(?P<advice>; .*)?")
THINGS_NAMED = 8


def _state(case: Entry) -> str:
    return "stale" if "stale" in case and "change" not in case else case["outcome"]


class Terminal:
    def __init__(self) -> None:
        self.console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)

    def line(self, *parts: str | tuple[str, str]) -> None:
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        self.console.print(Text.assemble(*((printable(text), style) for text, style in styled)))

    def facts(self, facts: Iterable[tuple[str, str]]) -> None:
        for label, text in facts:
            self.line((f"  {label:<14}", "yellow" if label == "warning" else "dim"), text)

    def area_trial(self, area: str, entries: list[Entry]) -> None:
        """Of one case for each rule."""
        judged = sum(entry["outcome"] in ("passed", "failed") for entry in entries)
        style = "green" if judged == len(entries) else "yellow" if judged else "red"
        self.line(f"  {area:<14}", (f"{judged} of {len(entries)} rules tried can be judged", style))
        others = [entry for entry in entries if entry["outcome"] in ("unsupported", "error")]
        self._reasons([{"cause": "error", **entry} for entry in others])

    def header(self, report: Report, cases: Sequence[Case], options: Options) -> None:
        self.line((f"rlconform {report['rlconform']}", "bold"), f": {len(cases)} cases, {report['tier']} tier")
        self.facts(describe_backend(report))
        if not (options.selects_all or options.rule or options.case):
            self.line((f"  {'selection':<14}", "dim"), "the cases on your own files. Add --rule '*' for all.")
        self.line()

    @contextmanager
    def progress(self, cases: Sequence[Case]) -> Iterator[Callable[[Entry], None]]:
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

            def advance(entry: Entry) -> None:
                left[area := entry["rule"].partition(".")[0]] -= 1
                bar.update(task, advance=1, description=entry["rule"])
                if bar.disable and not left[area]:
                    self.line(f"[{len(cases) - left.total()}/{len(cases)}] {area}")

            yield advance

    def results(self, report: Report, options: Options) -> None:
        cases = report["cases"]
        lost = [case for case in cases if case.get("change") == "no longer judged"]
        shown = ("stale",) if "against" in report else ("stale", "failed", "error")
        self._failures([case for case in cases if _state(case) in shown], options)
        self._not_tested([case for case in cases if "change" not in case])
        if "against" in report:
            self._against(report, options)
        elif lost:
            self.line()
            self.line((f"No longer judged, though the list has a verdict ({len(lost)})", "bold red"))
            self._reasons(lost, name_rules=True)
        for case_id in report.get("unmatched", []):
            self.line(("STALE ", "red"), f"{case_id} is in the list, and matches no case. Remove it.")
        self._summary(report)

    def _failures(self, bad: list[Entry], options: Options) -> None:
        statements = {rule.id: rule.statement for rule in all_rules()}
        for (rule_id, level), group in groupby(bad, key=lambda case: (case["rule"], case["level"])):
            self.line()
            self.line((f"{rule_id} ({level})", "bold"), f"  {statements[rule_id]}")
            for case in group:
                outcome = "failed" if "stale" in case else case["outcome"]
                self.line((f"  {'STALE' if 'stale' in case else outcome.upper()} ", STYLES[outcome]), case["id"])
                lines = details(case, limit=2000 if len(bad) <= 5 else 400)
                for label, text in [*lines, ("rerun", options.rerun_command(case["id"]))]:
                    self.line((f"    {label:<10}", "dim"), text)

    def _against(self, report: Report, options: Options) -> None:
        """What changed, by rule. A `must` shows its first case, and the reports have the others."""
        against, statements = report["against"], {rule.id: rule.statement for rule in all_rules()}
        changed = [case for case in report["cases"] if "change" in case]
        self.line()
        self.line((f"Against {against['ref']}", "bold"), ":" if changed else ": no case changed.")
        for change in (*REGRESSIONS, "fixed"):
            for level in ("must", "should"):
                cases = [case for case in changed if (case["change"], case["level"]) == (change, level)]
                if not cases:
                    continue
                style = "green" if change == "fixed" else "red" if level == "must" else "yellow"
                self.line((f"{change.capitalize()}, {level} ({len(cases)})", f"bold {style}"))
                if change == "no longer judged":
                    self._reasons(cases, name_rules=True)
                    continue
                for rule_id, group in groupby(cases, key=lambda case: case["rule"]):
                    first, *others = group
                    self.line(f"  {first['id']}", (f" and {len(others)} more" if others else "", "dim"))
                    if style == "red":
                        lines = [line for line in details(first, limit=200) if line[0] != "input"]
                        for label, text in [("rule", statements[rule_id]), *lines]:
                            self.line((f"    {label:<10}", "dim"), text)
        if first_failure := next((case for case in changed if case["outcome"] in ("failed", "error")), None):
            self.line(("Rerun a case with ", "dim"), options.rerun_command(first_failure["id"]))

    def _not_tested(self, cases: list[Entry]) -> None:
        if unsupported := [case for case in cases if case["outcome"] == "unsupported"]:
            self.line()
            self.line(("Not tested", "bold"))
            self._reasons(unsupported)

    def _reasons(self, cases: list[Entry], name_rules: bool = False) -> None:
        """Each reason once. What the stack merely lacks shares a line."""
        groups: dict[tuple[str, bool, str], list[Entry]] = defaultdict(list)
        for case in cases:
            lack = LACK.fullmatch(case["reason"])
            groups[case["cause"], bool(lack), lack["advice"] or "" if lack else case["reason"]].append(case)
        for (cause, lacking, text), group in sorted(groups.items(), key=lambda item: (item[0][0], -len(item[1]))):
            if lacking:
                counts = Counter(LACK.sub(r"\g<thing>", case["reason"]) for case in group)
                things = [thing for thing, _ in counts.most_common(THINGS_NAMED)]
                if len(counts) > THINGS_NAMED:
                    things.append(f"and {len(counts) - THINGS_NAMED} more")
                text = f"the stack has no {', '.join(things)}{text}"
            rules = f" ({', '.join(dict.fromkeys(case['rule'] for case in group))})" if name_rules else ""
            self.line((f"  {len(group):>4} {cause:<15}", "yellow"), " ".join(text.split())[:600], (rules, "dim"))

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
        colour = "yellow"
        if report["complete"] and exit_status(report) == DEVIATES:
            colour = "red"
        elif report["complete"] and exit_status(report) == CONFORMS and not partly_judged(report):
            colour = "green"
        self.line((verdict(report), f"bold {colour}"))

    def rules(self, rules: Sequence[Rule]) -> None:
        for rule in rules:
            self.line((rule.id, "bold"), f" ({rule.level})")
            for label, text in (("", rule.statement), ("Why: ", rule.why), ("Source: ", rule.source)):
                self.line((f"  {label}", "dim"), text)
            self.line()

    def changes(self, found: dict[str, list[Entry]]) -> None:
        for kind, cases in found.items():
            self.line((f"{kind} ({len(cases)})", "bold red" if KINDS[kind] else "bold green"))
            for case in cases:
                reason = " ".join(case["reason"].split())[:200] if KINDS[kind] else ""
                self.line(f"  {case['id']} ({case['level']})", (f"  {reason}".rstrip(), "dim"))
        if not found:
            self.line("No case changed.")
