"""The report of `rlconform audit`: its exit status, its last line, and its form in a terminal and as a page."""

from collections.abc import Sequence
from typing import Any

from rlconform.reports.html import render
from rlconform.reports.report import CONFORMS, DEVIATES, NOTHING_JUDGED
from rlconform.reports.schema import AuditedRun, Gaps, Report
from rlconform.reports.terminal import Terminal
from rlconform.reports.text import counted, errors_and_warnings, one_line

WIDTH, HEIGHT = 260, 130  # Of a plot.


def exit_status(report: Report) -> int:
    if any(finding["certain"] for finding in report["findings"]):
        return DEVIATES
    return CONFORMS if any(run["laws"] for run in report["runs"]) and not report["not_judged"] else NOTHING_JUDGED


def verdict(report: Report) -> str:
    counts = errors_and_warnings(report["findings"])
    if exit_status(report) == DEVIATES:
        return f"This run has a fault: {counts}."
    if report["not_judged"]:
        return f"Not audited: {one_line(report['not_judged'][0])[:600]}"
    if not (laws := {law for run in report["runs"] for law in run["laws"]}):
        return "Nothing was judged: no law has what it needs."
    rest = "" if {"law.old-policy", "law.sampler-log-probs"} <= laws else " The sampler or the trainer was not judged."
    return f"No certain fault under {counted(len(laws), 'law')}: {counts}.{rest}"


def _about(run: AuditedRun) -> str:
    steps = "steps {} to {}".format(*run["steps"]) if run["steps"] else "no step"
    return ", ".join(filter(None, [run["stack"], steps, run["rows"] and counted(run["rows"], "row")]))  # type: ignore[list-item]


def _gaps(gaps: Gaps) -> str:
    off = ", ".join(f"{name} {'not finite' if gap is None else f'{gap:.2g}'}" for name, gap in gaps["off"].items())
    weights = "its weights" if gaps["own_weights"] else "the first weights"
    return f"off a forward pass with {weights}: {off}; rounding alone {gaps['rounding']:.2g} ({gaps['tokens']} tokens)"


def _plot(points: Sequence[Sequence[float]], marks: Sequence[int] = (), square: bool = False) -> dict[str, Any]:
    """In the units of an SVG picture. A `square` one has one range for both axes."""
    xs, ys = ([point[axis] for point in points] for axis in (0, 1))
    xs, ys = (xs + ys, xs + ys) if square else ([*xs, *marks], ys)

    def scaled(value: float, values: list[float], size: int) -> float:
        low, high = min(values), max(values)
        return round(size * (value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else size / 2, 1)

    xs, ys, height = [min(xs), max(xs)], [min(ys), max(ys)], WIDTH if square else HEIGHT
    placed = [(scaled(x, xs, WIDTH), round(height - scaled(y, ys, height), 1)) for x, y in points]
    return {"points": placed, "marks": [scaled(mark, xs, WIDTH) for mark in marks], "x": xs, "y": ys, "height": height}


def _shade(values: dict[str, list[float | None]], place: int) -> float:
    """From 0 to 1, by how far the parties are apart on a token."""
    given = [column[place] for column in values.values() if place < len(column)]
    finite = [value for value in given if value is not None]
    return round(min(max(finite, default=0) - min(finite, default=0), 1), 2) if finite == given else 1


def as_html(report: Report) -> str:
    values = {"about": _about, "describe": _gaps, "plot": _plot, "shade": _shade, "width": WIDTH}
    return render("audit.html", report, verdict=verdict(report), findings=report["findings"], **values)


def show(report: Report, terminal: Terminal) -> None:
    terminal.line((f"rlconform {report['rlconform']}", "bold"), f": {one_line(report['path'])}")
    for run in report["runs"]:
        terminal.facts([(run["name"], one_line(_about(run)))])
        terminal.facts((f"  step {gaps['step']}", _gaps(gaps)) for gaps in run["gaps"])
    if "stages" in report:
        terminal.line()
        terminal.facts(
            (stage["outcome"], one_line(f"{stage['name']}: {stage['note']}".strip(": "))) for stage in report["stages"]
        )
    for finding in report["findings"]:
        heading, style = ("ERROR", "bold red") if finding["certain"] else ("WARNING", "yellow")
        where = f" ({finding['run']})" if report["runs"][1:] and "run" in finding else ""
        terminal.finding((f"{heading}{where} ", style), finding, {})
    terminal.line()
    terminal.line(("Not judged", "bold"))
    for reason in dict.fromkeys(reason for run in report["runs"] for reason in run["skipped"]):
        terminal.line(f"  {one_line(reason)[:500]}")
    terminal.line()
    colour = {CONFORMS: "green", DEVIATES: "red"}.get(exit_status(report), "yellow")
    terminal.line((verdict(report), f"bold {colour}"))
