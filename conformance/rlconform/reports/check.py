"""The report of `rlconform check`: its exit status, its last line, and its form in a terminal."""

from rlconform.reports.report import CONFORMS, DEVIATES, NOTHING_JUDGED
from rlconform.reports.schema import Report
from rlconform.reports.terminal import Terminal
from rlconform.reports.text import describe_backend, one_line


def exit_status(report: Report) -> int:
    if any(finding["certain"] for finding in report["findings"]):
        return DEVIATES
    checked = any(launch["checked"] for launch in report["launches"])
    return CONFORMS if checked and not report["not_judged"] else NOTHING_JUDGED


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def verdict(report: Report) -> str:
    errors = sum(finding["certain"] for finding in report["findings"])
    counts = f"{_count(errors, 'error')} and {_count(len(report['findings']) - errors, 'warning')}"
    checked = sum(launch["checked"] for launch in report["launches"])
    if errors:
        return f"This job would meet a fault: {counts}."
    if gaps := report["not_judged"]:
        return f"Not checked. {one_line(gaps[0])[:600]}" + (
            f" There are {len(gaps) - 1} more gaps." if gaps[1:] else ""
        )
    if not checked:
        return "Nothing was checked: the adapter cannot check any of the script's launches."
    return f"No certain fault: {counts}, in {checked} of the script's {len(report['launches'])} launches."


def show(report: Report, terminal: Terminal) -> None:
    terminal.line((f"rlconform {report['rlconform']}", "bold"), f": {report['script']}")
    terminal.facts(fact for fact in describe_backend(report) if fact[0] in ("backend", "imported from", "python"))
    for number, launch in enumerate(report["launches"], start=1):
        about = [launch["module"]]
        if "entrypoint" in launch:
            about += [
                f"{launch['entrypoint']} trainer",
                _count(launch["devices"], "device"),
                _count(launch["cases"], "case"),
            ]
        terminal.facts([(f"launch {number}", ", ".join(about))])
        terminal.facts(("  not checked", one_line(reason)[:400]) for reason in launch["skipped"])
    cases = {case["id"]: case for case in report["cases"]}
    for finding in report["findings"]:
        heading, style = ("ERROR", "bold red") if finding["certain"] else ("WARNING", "yellow")
        if len(report["launches"]) > 1 and "launches" in finding:
            heading += f" (launch {', '.join(map(str, finding['launches']))})"
        terminal.finding((f"{heading} ", style), finding, cases)
    terminal.line()
    terminal.line(
        (verdict(report), {CONFORMS: "bold green", DEVIATES: "bold red"}.get(exit_status(report), "bold yellow"))
    )
