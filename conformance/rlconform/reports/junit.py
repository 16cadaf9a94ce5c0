"""The report as JUnit XML. A case is a failure or an error there exactly if it fails the run."""

from collections import Counter
from itertools import groupby
from xml.etree import ElementTree

from rlconform.reports.report import fails_the_run
from rlconform.reports.schema import Entry, Report
from rlconform.reports.text import details, printable


def _element(case: Entry, strict: bool) -> ElementTree.Element:
    element = ElementTree.Element("testcase", classname=case["rule"], name=printable(case["id"]), time="0")
    blocking = fails_the_run(case, strict) or case["outcome"] == "error"
    if blocking or case["outcome"] != "passed":
        lines = details(case)
        kind = "skipped" if not blocking else "error" if case["outcome"] == "error" else "failure"
        child = ElementTree.SubElement(element, kind, message=f"{case['outcome']} ({case['level']}): {lines[0][1]}")
        child.text = "\n".join(f"{label}: {text}" for label, text in lines)
    return element


def as_junit(report: Report) -> str:
    problems = dict.fromkeys(report.get("unmatched", []), "this entry of the list matches no case")
    problems |= {f"judged-{number}": why for number, why in enumerate(report.get("not_judged", []), start=1)}
    problems |= {} if report["complete"] else {"complete": "the run did not reach its end"}
    of_the_run = Entry(rule="rlconform.run", level="must", outcome="error")
    cases = [*report["cases"], *(of_the_run | Entry(id=name, stale=why) for name, why in problems.items())]
    root = ElementTree.Element("testsuites", name="rlconform")
    for area, group in groupby(cases, lambda case: case["rule"].partition(".")[0]):
        ElementTree.SubElement(root, "testsuite", name=area).extend(
            [_element(case, report["strict"]) for case in group]
        )
    for node in (root, *root):
        tags = Counter(element.tag for element in node.iter())
        counts = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
        node.attrib |= {name: str(tags[tag]) for name, tag in counts.items()}
    del root.attrib["skipped"]  # The schema of Jenkins's xUnit plug-in has it only on a <testsuite>.
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
