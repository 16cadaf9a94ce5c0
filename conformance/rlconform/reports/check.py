"""The report of `rlconform check`: its exit status, its last line, and its form in a terminal and as a page."""

from itertools import groupby

from rlconform.protocol.rehearsal import ShownEpisode
from rlconform.reports.html import render
from rlconform.reports.report import CONFORMS, DEVIATES, NOTHING_JUDGED
from rlconform.reports.schema import LaunchEntry, Report
from rlconform.reports.terminal import Terminal
from rlconform.reports.text import counted, describe_backend, errors_and_warnings, one_line, printable


def exit_status(report: Report) -> int:
    if any(finding["certain"] for finding in report["findings"]):
        return DEVIATES
    checked = any(launch["checked"] for launch in report["launches"])
    return CONFORMS if checked and not report["not_judged"] else NOTHING_JUDGED


def verdict(report: Report) -> str:
    counts = errors_and_warnings(report["findings"])
    checked = sum(launch["checked"] for launch in report["launches"])
    if exit_status(report) == DEVIATES:
        return f"This job would meet a fault: {counts}."
    if gaps := report["not_judged"]:
        return f"Not checked. {one_line(gaps[0])[:600]}" + (
            f" There are {len(gaps) - 1} more gaps." if gaps[1:] else ""
        )
    if not checked:
        return "Nothing was checked: the adapter cannot check any of the script's launches."
    return f"No certain fault: {counts}, in {checked} of the script's {len(report['launches'])} launches."


def _about(launch: LaunchEntry) -> str:
    parts = [launch["module"]]
    if "entrypoint" in launch:
        parts += [
            f"{launch['entrypoint']} trainer",
            counted(launch["devices"], "device"),
            counted(launch["cases"], "case"),
        ]
    if "steps" in launch:
        parts.append(f"{counted(launch['steps'], 'shrunk step')} held to {counted(len(launch['laws']), 'law')}")
    return ", ".join(parts)


def _caption(episode: ShownEpisode) -> str:
    score = "" if episode["score"] is None else f", score {episode['score']:g}"
    return f"{episode['row']}: {len(episode['tokens'])} tokens, {sum(episode['mask'])} trained{score}"


def as_html(report: Report) -> str:
    values = {"about": _about, "caption": _caption, "findings": report["findings"]}
    return render("check.html", report, verdict=verdict(report), **values)


def _show_episode(episode: ShownEpisode, terminal: Terminal) -> None:
    """A line for each run of tokens with one mask, and for each of its line breaks."""
    terminal.line()
    terminal.line((one_line(_caption(episode)), "bold"))
    for bit, pairs in groupby(zip(episode["mask"], episode["tokens"], strict=True), lambda pair: pair[0]):
        text = "·".join(token.replace("\n", "↵") for _, token in pairs).replace("↵·", "↵\n")
        for line in text.split("\n"):
            terminal.line((f"  mask {bit}  ", "dim"), (printable(line), "green" if bit else ""))


def show(report: Report, terminal: Terminal, episodes: bool = False) -> None:
    terminal.line((f"rlconform {report['rlconform']}", "bold"), f": {one_line(report['script'])}")
    terminal.facts(fact for fact in describe_backend(report) if fact[0] in ("backend", "imported from", "python"))
    for number, launch in enumerate(report["launches"], start=1):
        terminal.facts([(f"launch {number}", _about(launch))])
        terminal.facts((f"  {split}", one_line(about)) for split, about in launch.get("data", {}).items())
        terminal.facts(("  not checked", one_line(reason)[:400]) for reason in launch["skipped"])
        if episodes and "episode" in launch:
            _show_episode(launch["episode"], terminal)
        elif episodes and "entrypoint" in launch:
            terminal.facts([("  no episode", "That takes the job's own tokenizer and rows, and a step.")])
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
