"""A convention that is declared is held, and rules know a stack only by what its adapter declares."""

import ast
import re

import pytest
from helpers import REFERENCE_PYTHON, ROOT

from rlconform.engine.session import open_session
from rlconform.protocol.conventions import USUAL
from rlconform.rules import all_rules
from rlconform.testing.options import Options

# What the reference does not do, and cases of which one must say so.
WRONG = {
    "groups": ("by position", "advantage.declared/*"),
    "rewards": ("by response", "advantage.declared/*"),
    "advantages": ("by response", "advantage.formula/gae/*"),
    "alignment": ("right", "advantage.formula/rloo/*"),
    "epsilon": (1e-9, "advantage.declared/*"),
    "whitening": ("biased", "advantage.formula/gae/*"),
    "score_clamp": (10.0, "advantage.declared/*"),
    "kl_in_reward": ("after the baseline", "advantage.kl-in-reward/*"),
    "kl_clamps": ({"k1": 10.0, "k3": 10.0}, "loss.kl/k1/*"),
    "cispo_clip": ("above", "loss.formula/cispo/*"),
    "gspo_gradient": ("by sequence", "loss.formula/gspo/*"),
    "kl_mode": ("seq-mean-token-mean", "update.terms/kl/token-mean/whole"),
    "entropy_mode": ("seq-mean-token-mean", "update.terms/entropy/token-mean/whole"),
    "rloo_mode": ("seq-mean-token-sum", "run.plain-loop/v1/unclipped"),
    "weight_decay": ("matrices", "run.plain-loop/v1/decay"),
    "value_bias": (False, "update.critic/v0/llama/token-mean/pairs"),
}


@pytest.fixture(scope="module")
def session():
    with open_session(Options(python=REFERENCE_PYTHON, tier="full")) as opened:
        yield opened


def outcomes(session, glob):
    cases = [case for rule in all_rules() for case in rule.cases(session.scope) if case.matches(glob)]
    entries = session.run(cases)
    return {entry["outcome"] for entry in entries}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_declaration_fails(session, monkeypatch, name):
    value, glob = WRONG[name]
    assert outcomes(session, glob) == {"passed"}
    monkeypatch.setitem(session.backend.offers["conventions"], name, value)
    # An answer that is not in the declared layout is the adapter's error.
    assert ("error" if name == "advantages" else "failed") in outcomes(session, glob)


def test_each_convention_has_a_wrong_declaration():
    assert set(USUAL) - set(WRONG) == {"batch_whitening"}  # The reference lacks its option. TRL's list holds it.


def test_a_convention_that_does_not_exist_is_refused_by_name(cli, tmp_path):
    offers = "lambda _: {'conventions': {'eps': 1}}"
    source = f"from rlconform.backends import Adapter\nclass Mine(Adapter):\n    offers = {offers}"
    (tmp_path / "mine.py").write_text(source)
    run = cli("run", "--backend", "mine.py", "--rule", "loss")
    assert (run.status, "`eps`" in run.err, "epsilon" in run.err) == (125, True, True)


def test_no_rule_names_a_stack():
    """Apart from citing one, in its prose or as its source."""
    for file in (ROOT / "conformance/rlconform/rules").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            word = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
            if isinstance(word, str) and " " not in word:
                assert not re.search(r"(?<![a-z])(verl|trl|openrlhf|skyrl)", word, re.IGNORECASE), (file, word)
