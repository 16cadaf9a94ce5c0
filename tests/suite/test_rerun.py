"""A rerun judges what an edit can reach, and gives the outcomes of a fresh run."""

import multiprocessing
import threading
from types import SimpleNamespace

import pytest
from helpers import ADAPTERS

from rlconform.engine.team import Team
from rlconform.rules import all_rules
from rlconform.rules.sweep.choices import Job

GEMMA, QWEN = (f"family.upgrade/{name}/multimodal" for name in ("gemma4", "qwen3_5"))
STACK = """
import functools

def for_gemma():
    return True

def unused():
    return True

{helper}

def is_multimodal(model_type, processor):
    return processor == "multimodal" and (for_gemma() if model_type == "gemma4" else {use})
"""
INNER = "def inner():\n    return bool(1)\n"
# What the cases other than Gemma's go through. Each has `bool(1)` in a place that at most the first of them runs.
HIDDEN = {
    "top level": ("SEES = bool(1)", "SEES"),
    "a default": ("def sees(answer=bool(1)):\n    return answer", "sees()"),
    "a call at import": (f"{INNER}SEES = inner()", "SEES"),
    "functools.cache": (f"{INNER}@functools.cache\ndef sees():\n    return inner()", "sees()"),
    "a dict": (
        f"{INNER}KEPT = {{}}\ndef sees():\n    if not KEPT:\n        KEPT[0] = inner()\n    return KEPT[0]",
        "sees()",
    ),
    "a global": (
        f"{INNER}K = None\ndef sees():\n    global K\n    K = inner() if K is None else K\n    return K",
        "sees()",
    ),
    "a class": (
        f"{INNER}class C:\n k = None\n def sees(self):\n  type(self).k = self.k or [inner()]\n  return self.k[0]",
        "C().sees()",
    ),
    "a closure": ("def make():\n    def sees():\n        return bool(1)\n    return sees\nsees = make()", "sees()"),
}


def outcomes(run):
    return {name: (case["outcome"], case.get("raised_at")) for name, case in run.cases.items()}


def judged(run):
    return {name for name, case in run.cases.items() if "carried_over" not in case}


@pytest.fixture
def judge(cli, tmp_path):
    def run(text, *more, source="fork"):
        (tmp_path / source / "tiny").mkdir(parents=True, exist_ok=True)
        (tmp_path / source / "tiny/__init__.py").write_text(text)
        flags = ["--backend", ADAPTERS / "checkout.py", "--rule", "family.upgrade", "--source", source]
        return cli("run", *flags, *more, env={"XDG_CACHE_HOME": str(tmp_path / "cache")})

    return run


PLAIN = STACK.format(helper="", use="True")


def edited(function, body):
    return PLAIN.replace(f"def {function}():\n    return True", f"def {function}():\n    {body}")


def test_only_the_cases_that_ran_an_edited_function_are_judged_again(judge):
    first = judge(PLAIN)
    assert judged(first) == set(first.cases)
    again = judge(edited("unused", "return False  # A comment."))
    assert (again.status, judged(again)) == (0, set())
    assert f"Carried over: {len(again.cases)} of {len(again.cases)} cases" in again.out
    broken = judge(edited("for_gemma", "return False"))
    assert (broken.status, judged(broken)) == (1, {GEMMA})
    assert (judge(PLAIN).status, judge(PLAIN, "--fresh").cases) == (0, first.cases)


@pytest.mark.parametrize("place", HIDDEN)
def test_in_doubt_all_are_judged_again(judge, place):
    text = STACK.format(helper=HIDDEN[place][0], use=HIDDEN[place][1])
    assert judge(text).status == 0
    rerun = judge(text.replace("bool(1)", "bool(0)"))
    assert (rerun.status, judged(rerun)) == (1, set(rerun.cases))


def test_an_adapter_may_keep_what_it_got_from_the_stack(judge, tmp_path):
    (tmp_path / "keeping.py").write_text(
        f"import sys; sys.path.append({str(ADAPTERS)!r})\nimport checkout, functools\n"
        "class Keeping(checkout.Tiny):\n    is_stateless = False\n"
        "    def choose_builder(self, model_type, **others):\n        return self.kept(others['processor'])\n"
        "    @functools.cache\n    def kept(self, processor):\n"
        "        return super().choose_builder('gemma4', processor)\n"
    )
    judge(PLAIN, "--backend", "keeping.py")
    rerun = judge(edited("for_gemma", "return False"), "--backend", "keeping.py")
    assert (rerun.cases[QWEN]["outcome"], rerun.cases[GEMMA]["outcome"]) == ("failed", "failed")


def test_a_failure_names_the_line_that_raises_now(judge):
    text = edited("for_gemma", "raise ValueError")
    judge(text)
    assert outcomes(judge(f"# A comment.\n{text}")) == outcomes(judge(f"# A comment.\n{text}", "--fresh"))


def test_a_case_that_is_named_runs(judge):
    judge(PLAIN)
    assert judged(judge(PLAIN, "--case", QWEN)) == {QWEN}


def test_a_base_gets_the_results_that_do_not_depend_on_what_differs(judge, tmp_path):
    judge(PLAIN, source="base")
    run = judge(edited("for_gemma", "return False"), "--against", "base")
    assert (run.status, judged(run), "Judging the base" in run.out) == (1, {GEMMA}, False)


def test_nothing_is_kept_of_a_stack_that_was_edited_during_the_run(judge):
    text = edited("for_gemma", "__import__('pathlib').Path(__file__).touch()\n    return True")
    judge(text)
    assert judged(again := judge(text)) == set(again.cases)


def test_a_report_in_the_checkout_is_no_edit(judge):
    judge(PLAIN, "--json", "fork/report.json")
    assert "Carried over" in judge(PLAIN, "--json", "fork/report.json").out


def test_a_damaged_cache_costs_only_time(judge, tmp_path):
    first = judge(PLAIN)
    (kept,) = (tmp_path / "cache/rlconform/results").iterdir()
    kept.write_bytes(kept.read_bytes()[:100])
    assert judge(PLAIN).cases == first.cases


def test_the_stack_is_imported_once_for_all_workers(judge, tmp_path):
    noting = f"open({str(tmp_path / 'imports')!r}, 'a').write('x')\n"
    run = judge(noting + edited("for_gemma", "__import__('os')._exit(3)"), "--jobs", "2", "--rule", "family")
    assert "exited with status 3" in run.cases[GEMMA]["reason"]
    assert (run.cases[QWEN]["outcome"], (tmp_path / "imports").read_text()) == ("passed", "x")


def test_a_stack_with_a_thread_of_its_own_is_not_forked(judge):
    pool = "import concurrent.futures\nPOOL = concurrent.futures.ThreadPoolExecutor(1)\nPOOL.submit(int).result()\n"
    assert judge(pool + edited("for_gemma", "return POOL.submit(bool, 1).result(5)")).status == 0


def test_an_error_on_a_helpers_thread_ends_the_run():
    all_rules()
    ours, theirs = multiprocessing.Pipe()
    cases, has_raised = [Job("v0").case, Job("v1").case], threading.Event()
    client = SimpleNamespace(modules=set(), server=None, become_a_fork_server=lambda: None)
    session = SimpleNamespace(client=client, oracle_client=client, run=lambda *_, **__: has_raised.wait())

    def help():
        theirs.recv()
        theirs.send((SimpleNamespace(entry={"id": theirs.recv()[0]}), set()))

    def on_result(_):
        has_raised.set()
        raise ZeroDivisionError

    threading.Thread(target=help, daemon=True).start()
    with pytest.raises(ZeroDivisionError):
        Team(session, [ours]).work(lambda: [cases.pop()] if cases else [], on_result)
