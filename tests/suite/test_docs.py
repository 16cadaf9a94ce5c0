"""The manual's generated pages are current, its links lead somewhere, and its examples run."""

import importlib
import re
import subprocess

import pytest
from helpers import REFERENCE_PYTHON, ROOT


def example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)[1]


def test_the_generated_files_are_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    for file, text in importlib.import_module("generate_docs").generated():
        assert file.read_text("utf-8") == text, "Run `nox -s docs`."


def test_every_link_leads_to_a_file():
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
    targets = [
        page.parent / link for page in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8"))
    ]
    assert len(targets) > 10
    assert [target for target in targets if not target.exists()] == []


def test_the_example_workflow_runs_no_pull_request_on_a_self_hosted_runner():
    workflow = re.search(r"```yaml\n.*?jobs:(.*?)```", (ROOT / "docs/devices.md").read_text("utf-8"), re.DOTALL)[1]
    own = [job for job in re.split(r"\n  \w+:\n", workflow) if "self-hosted" in job]
    assert [job.splitlines()[0].strip() for job in own] == ["if: github.event_name == 'push'"]


def test_the_example_adapter_judges_a_stack(cli, tmp_path):
    (tmp_path / "my_adapter.py").write_text(example("adapters.md"))
    (tmp_path / "my_stack.py").write_text("def kl_penalty(x, reference, name):\n    return x - reference\n")
    run = cli("run", "--backend", "my_adapter.py", "--python", REFERENCE_PYTHON, "--source", ".", "--rule", "loss.kl")
    assert [run.cases[f"loss.kl/{name}/ordinary"]["outcome"] for name in ("k1", "k2")] == ["passed", "failed"]


@pytest.mark.parametrize(("edit", "status"), [("", 0), ("-", 1)])
def test_one_command_holds_the_example_idea_to_the_general_laws(cli, tmp_path, edit, status):
    (tmp_path / "my_idea.py").write_text(example("training.md").replace("= advantages", f"= {edit}advantages"))
    command = re.search(r"rlconform (run --external-lib \S+)", (ROOT / "docs/training.md").read_text("utf-8"))[1]
    run = cli(*command.split(), "--python", REFERENCE_PYTHON)
    assert run.status == status, run.out
    assert {case["rule"] for case in run.cases.values() if case["outcome"] != "unsupported"} >= {
        "advantage.direction",
        "advantage.masked",
        "loss.on-policy",
    }
    assert all({"curious", "annealed"} & set(case["params"].values()) for case in run.cases.values())


def test_the_example_of_the_builder_closes_a_turn_that_was_cut_off():
    out = subprocess.check_output([REFERENCE_PYTHON, "-c", example("architecture.md")], cwd=ROOT, text=True)
    assert "It is<|im_end|>\n<|im_start|>user\nSure?" in out
