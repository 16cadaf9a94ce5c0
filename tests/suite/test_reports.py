"""JUnit XML, and the HTML page in a real browser."""

import json
from xml.etree import ElementTree

import pytest
from helpers import browsing

from rlconform.engine import known
from rlconform.findings import findings_in
from rlconform.reports.html import as_html

BROKEN = "family.upgrade/gemma4/multimodal"
MARKUP = "<script>document.title='owned'</script>"


@pytest.mark.parametrize(("trouble", "tag"), [("markup", "failure"), ("bug", "error"), ("unsupported", "skipped")])
def test_junit_is_well_formed_and_counts_its_cases(toy, tmp_path, trouble, tag):
    toy(trouble, "--junit", "out/junit.xml")
    root = ElementTree.parse(tmp_path / "out" / "junit.xml").getroot()
    assert [child.tag for child in root.find(f".//testcase[@name='{BROKEN}']")] == [tag]
    counts = {"failures": "0", "errors": "0", "skipped": "0", tag if tag == "skipped" else f"{tag}s": "3"}
    assert root.find("testsuite").attrib == {"name": "family", "tests": "9", **counts}
    del counts["skipped"]  # Jenkins's junit-10.xsd has no such attribute on <testsuites>.
    assert root.attrib == {"name": "rlconform", "tests": "9", **counts}


def test_junit_of_a_run_that_judged_nothing_is_not_green(toy, tmp_path):
    toy("start", "--junit", "junit.xml")
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "1"


@pytest.fixture
def page(toy, tmp_path):
    report = toy("markup").report
    streams = {side: {"tokens": ["a", MARKUP, side], "mask": [0, 1, 1]} for side in ("expected", "observed")}
    report["cases"][-1] |= {"exhibit": {**streams, "first_difference": 2}, "tolerance_used": 3.5}
    report["backend"]["name"] = f"</title>{MARKUP}"
    with opened(report, tmp_path / "report.html") as page:
        yield page


def opened(report, file, **settings):
    file.write_text(as_html(json.loads(json.dumps(report))), encoding="utf-8")
    return browsing(file, **settings)


def test_a_backends_markup_stays_text(page):
    assert page.title().startswith("rlconform: </title><script>")
    assert page.locator("script").count() == 1
    assert MARKUP in page.locator(f"[data-id='{BROKEN}']").text_content()


def test_filters_and_the_matrix_choose_the_cases(page):
    shown = page.locator(".case:visible")
    assert shown.count() == 3
    page.check("input[name=passed]")
    assert shown.count() == 9
    page.fill("input[name=text]", "qwen3_5_moe")
    assert shown.count() == 3
    page.click("#overview summary")
    page.click("#matrix button")
    assert (page.inner_text("#matrix button"), shown.count()) == ("6/9", 9)


def test_a_stream_shows_its_mask_and_its_first_difference_and_an_error_its_tolerance(page):
    case = page.locator(".case").last
    case.locator("summary").click()
    assert case.locator(".first").all_inner_texts() == ["expected", "observed"]
    colours = (
        case.locator(".stream")
        .first.locator("span")
        .evaluate_all("s => s.map(e => getComputedStyle(e).backgroundColor)")
    )
    assert colours[0] != colours[1] == colours[2]
    assert "3.5 × the tolerance" in case.inner_text()


@pytest.mark.parametrize(("width", "height"), [(1366, 768), (375, 667)])
def test_a_page_of_2000_cases_opens_on_its_findings_and_fits_the_screen(toy, tmp_path, width, height):
    listed, report = known.load("verl-0.9.1"), toy().report
    failure = {"outcome": "failed", "reason": "wrong", "expected": 0}
    outcomes = {case_id: failure | {"observed": each.observed} for case_id, each in listed.deviations.items()}
    outcomes |= {case_id: {"outcome": "passed"} for case_id in sorted(listed.passed)[: 2000 - len(outcomes)]}
    report["cases"] = [
        {"id": case_id, "rule": case_id.partition("/")[0], "level": "must", "params": {}, **outcome}
        for case_id, outcome in outcomes.items()
    ]
    report["backend"] |= {"path": "/verl", "version": "0.9.1"}
    report["findings"] = findings_in(report, {})
    with opened(report, tmp_path / "report.html", viewport={"width": width, "height": height}) as page:
        assert (page.locator(".case").count(), page.locator(".finding").count()) == (2000, len(report["findings"]))
        first = page.locator(".finding").first
        assert report["findings"][0]["title"] in first.inner_text()
        assert first.bounding_box()["y"] < height / 2
        first.locator("button").click()
        shown = page.locator(".case:visible")
        assert sorted(shown.evaluate_all("all => all.map(e => e.dataset.id)")) == sorted(report["findings"][0]["cases"])
        assert shown.first.bounding_box()["y"] < height
        page.select_option("select[name=finding]", "")
        page.evaluate("document.querySelectorAll('details').forEach(e => e.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
