"""The report in a terminal. Text goes in as `Text`, so that none of it is read as markup."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from rlconform.reports.report import CONFORMS, DEVIATES, OUTCOMES, exit_status, has_verdict
from rlconform.reports.schema import Entry, Finding, Report
from rlconform.reports.text import (
    describe_backend,
    details,
    explain,
    extent,
    nearness,
    one_line,
    partly_judged,
    printable,
    tags,
    verdict,
)
from rlconform.rules import all_rules
from rlconform.testing.catalog import Case, Rule
from rlconform.testing.options import Options

STYLES = {"passed": "green", "failed": "red", "known": "blue", "unsupported": "yellow", "error": "magenta"}
HEADINGS = {
    "newly failing": "broke",
    "fails differently": "fails differently",
    "no longer judged": "no longer tested",
    "fixed": "fixed",
}
LACK = re.compile(r"the stack has no (?P<thing>[^,;]+)(?P<advice>; .*)?")
FILES_NAMED, FUNCTIONS_NAMED = 12, 3
THINGS_NAMED = 8
IN_FULL, NEW_IN_FULL, IN_SHORT = 5, 12, 60  # Findings.


def _state(case: Entry) -> str:
    return "stale" if "stale" in case and case["outcome"] != "unsupported" else case["outcome"]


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
        self._reasons([Entry(cause="error") | entry for entry in others])

    def header(self, report: Report, cases: Sequence[Case], options: Options, narrowed: bool = False) -> None:
        """A run is `narrowed` if it has only the cases that go through a project's entrypoint."""
        self.line((f"rlconform {report['rlconform']}", "bold"), f": {len(cases)} cases, {report['tier']} tier")
        self.facts(fact for fact in describe_backend(report) if fact[0] != "stand-ins")  # The cases add to those.
        if not (options.selects_all or options.rule or options.case or options.engine):
            self.line((f"  {'selection':<14}", "dim"), "the cases on your own files. Add --rule '*' for all.")
        elif narrowed:
            self.facts(
                [("selection", "the cases through the entrypoint. --against or --rule '*' adds verl's functions.")]
            )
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

    @contextmanager
    def sweeping(self, minutes: float) -> Iterator[Callable[[int], None]]:
        began = time.monotonic()
        with self.working(every=60) as say:
            yield lambda jobs: say(f"[{(time.monotonic() - began) / 60:.0f}/{minutes:g} min] {jobs} generated jobs")

    @contextmanager
    def working(self, every: float = 5) -> Iterator[Callable[[str], None]]:
        """What goes on: beside a spinner in a terminal, and in a log `every` so many seconds."""
        said = [time.monotonic()]

        def say(what: str) -> None:
            status.update(Text(what))
            if not self.console.is_terminal and time.monotonic() - said[0] > every:
                said[0] = time.monotonic()
                self.line(what)

        with self.console.status("") as status:
            yield say

    def results(self, report: Report, options: Options) -> None:
        """With `--verbose` or `--case`, each failing case too."""
        cases, verbose = report["cases"], options.verbose or bool(options.case)
        if verbose:
            self._cases([case for case in cases if _state(case) in ("stale", "failed", "error")], options)
        if "against" in report:
            self.line()
            if sentence := nearness(report["against"]):
                self.line((sentence, "" if report["against"]["found_as"] else "bold yellow"))
            changed = any("change" in case for case in cases)
            self.line((f"Against {report['against']['ref']}", "bold"), ":" if changed else ": no case changed.")
        self._findings(report, options, verbose)
        self._changes(report)
        self._errors([case for case in cases if case["outcome"] == "error"])
        self._not_tested([case for case in cases if "change" not in case])
        self._coverage(report, verbose)
        self._verdict(report)

    def finding(self, heading: tuple[str, str], finding: Finding, cases: Mapping[str, Entry]) -> None:
        self.line()
        self.line(heading, (one_line(finding["title"]), "bold"))
        for label, text in explain(finding, cases):
            self.line((f"    {label:<10}", "dim"), text)

    def _findings(self, report: Report, options: Options, verbose: bool) -> None:
        """The first in full, and the others in a line each. What a base or a list accepts is only counted."""
        cases = {case["id"]: case for case in report["cases"]}
        findings = [finding for finding in report["findings"] if cases[finding["cases"][0]]["outcome"] == "failed"]
        new = sum(finding["new"] for finding in findings)
        in_full = len(findings) if verbose else max(min(new, NEW_IN_FULL), IN_FULL)
        last = len(findings) if verbose else in_full + IN_SHORT
        for number, finding in enumerate(findings[:last], start=1):
            style = "yellow" if finding["level"] == "should" else "red"
            heading = (f"{number:>2}. [{tags(finding)}] ", style)
            if number <= in_full:
                self.finding(heading, finding, cases)
                continue
            if number == in_full + 1:
                self.line()
            self.line(heading, one_line(finding["title"]))
        if findings:
            self.line()
            left_out = f", of which {len(findings) - last} are not shown" if len(findings) > last else ""
            self.line(f"Findings: {len(findings)}{left_out}. New: {new}. --verbose shows each in full, with its cases.")
        if findings and not verbose:
            self.line(("Rerun a case with ", "dim"), options.rerun_command(findings[0]["cases"][0]))

    def _cases(self, bad: list[Entry], options: Options) -> None:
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

    def _changes(self, report: Report) -> None:
        """Those against the base or the list that are no failure."""
        cases = report["cases"]
        if lost := [case for case in cases if case.get("change") == "no longer judged"]:
            self.line()
            other = "base" if "against" in report else "list"
            self.line((f"No longer judged, though the {other} has a verdict ({len(lost)})", "bold red"))
            self._reasons(lost, name_rules=True)
        fixed = [case for case in cases if case.get("change") == "fixed"]
        self._by_rule("Fixed", "green", [case for case in fixed if "stale" not in case])
        stale = [case for case in fixed if "stale" in case]
        self._by_rule("STALE: in the list, but passing. `rlconform accept` removes them", "red", stale)
        for case_id in report.get("unmatched", []):
            self.line(("STALE ", "red"), f"{case_id} is in the list, and matches no case. Remove it.")
        if errors := report.get("against", {}).get("errors"):
            heading = "Errors in the base, which excuse no failure"
            self._errors([{"id": case_id, "reason": reason} for case_id, reason in errors.items()], heading)
        if "functions" in report.get("against", {}):
            self._changed_and_not_run(report["against"]["functions"])

    def _by_rule(self, heading: str, style: str, cases: list[Entry]) -> None:
        if cases:
            self.line()
            self.line((f"{heading} ({len(cases)})", f"bold {style}"))
        for _, group in groupby(cases, key=lambda case: case["rule"]):
            first, *others = group
            self.line(f"  {first['id']}", (f" and {len(others)} more" if others else "", "dim"))

    def _errors(self, cases: list[Entry], heading: str = "Errors of the adapter, an oracle or a worker") -> None:
        by_reason = defaultdict(list)
        for case in cases:
            by_reason[one_line(case["reason"])[:600]].append(case["id"])
        if cases:
            self.line()
            self.line((f"{heading} ({len(cases)})", "bold magenta"))
        for reason, (first, *others) in by_reason.items():
            self.line(f"  {first}", (f" and {len(others)} more" if others else "", "dim"), f": {reason}")

    def _changed_and_not_run(self, functions: dict[str, list[str]]) -> None:
        """By file, with those first that have the most."""
        if not (dark := functions["not_run"]):
            return
        total, by_file = len(dark) + len(functions["ran"]), defaultdict(list)
        for name in dark:
            by_file[name.rpartition(":")[0]].append(name.rpartition(":")[2])
        self.line()
        self.line((f"Changed, and run by no case ({len(dark)} of {total} changed functions)", "bold yellow"))
        for file in sorted(by_file, key=lambda file: -len(by_file[file]))[:FILES_NAMED]:
            names = by_file[file]
            more = f" and {len(names) - FUNCTIONS_NAMED} more" if len(names) > FUNCTIONS_NAMED else ""
            self.line(f"  {file}: {', '.join(names[:FUNCTIONS_NAMED])}", (more, "dim"))
        if len(by_file) > FILES_NAMED:
            self.line((f"  and {len(by_file) - FILES_NAMED} more files. The JSON report has them all.", "dim"))

    def _coverage(self, report: Report, verbose: bool) -> None:
        areas = [
            (area, list(group)) for area, group in groupby(report["cases"], lambda case: case["rule"].split(".")[0])
        ]
        self.line()
        if verbose:
            self._table([*areas, ("total", report["cases"])])
        elif areas:
            counts = (f"{area} {sum(map(has_verdict, cases))}/{len(cases)}" for area, cases in areas)
            self.line(("Judged: ", "bold"), ", ".join(counts))
        if stand_ins := report["backend"].get("stand_ins"):
            named = stand_ins if verbose else [text.partition(": ")[0] for text in stand_ins]
            self.line(("Stand-ins: ", "bold"), ("; " if verbose else ", ").join(named))
        for label, text in extent(report):
            self.line((f"{label.capitalize()}: ", "bold"), text)
        if functions := report.get("functions"):
            ran, total = len(functions["ran"]), sum(map(len, functions.values()))
            self.line(f"The cases ran {ran} of the stack's {total} functions. The JSON report names them.")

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

    def _table(self, areas: list[tuple[str, list[Entry]]]) -> None:
        table = Table("area", box=None)
        for outcome in OUTCOMES:
            table.add_column(outcome, justify="right")
        for area, cases in areas:
            counts = Counter(case["outcome"] for case in cases)
            table.add_row(area, *(Text(str(counts[key]), STYLES[key] if counts[key] else "dim") for key in OUTCOMES))
        self.console.print(table, soft_wrap=False)

    def _verdict(self, report: Report) -> None:
        colour = "yellow"
        if report["complete"] and exit_status(report) == DEVIATES:
            colour = "red"
        elif report["complete"] and exit_status(report) == CONFORMS and not partly_judged(report):
            colour = "yellow" if "trainers" in report["backend"] else "green"
        self.line((verdict(report), f"bold {colour}"))

    def rules(self, rules: Sequence[Rule]) -> None:
        for rule in rules:
            self.line((rule.id, "bold"), f" ({rule.level})")
            for label, text in (("", rule.statement), ("Why: ", rule.why), ("Source: ", rule.source)):
                self.line((f"  {label}", "dim"), text)
            self.line()

    def changes(self, report: Report, newly_judged: list[Entry]) -> None:
        """Between two runs, for `diff`."""
        found = {heading: [c for c in report["cases"] if c.get("change") == kind] for kind, heading in HEADINGS.items()}
        found["newly tested"] = [case for case in newly_judged if case["outcome"] in ("passed", "known")]
        for heading, cases in ((heading, cases) for heading, cases in found.items() if cases):
            worse = heading not in ("fixed", "newly tested")
            self.line((f"{heading} ({len(cases)})", "bold red" if worse else "bold green"))
            for case in cases:
                reason = one_line(case["reason"])[:200] if worse else ""
                self.line(f"  {case['id']} ({case['level']})", (f"  {reason}".rstrip(), "dim"))
        if not any(found.values()):
            self.line("No case changed.")
        for reason in report["not_judged"]:
            self.line((one_line(reason), "bold yellow"))
