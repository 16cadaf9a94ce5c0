"""A pass means that something was judged, and the blame goes where it belongs."""

import inspect
import shutil
import sys

import pytest
from helpers import ADAPTERS, REFERENCE_PYTHON

from rlconform.engine.selection import all_cases
from rlconform.resources import RECIPES
from rlconform.testing import Scope


@pytest.fixture
def hollow(cli):
    def run(how, *arguments):
        target = ["--backend", ADAPTERS / "hollow.py", "--python", REFERENCE_PYTHON]
        return cli("run", *target, *arguments, env={"HOLLOW": how})

    return run


def of_the_new_name(run, outcome):
    return {
        case["rule"] for case in run.cases.values() if "new" in case["params"].values() and case["outcome"] == outcome
    }


ONLY_THE_NEW_NAME = ["--rule=advantage", "--rule=loss", "--skip=*.formula", "--skip=advantage.dispatch"]


def test_a_backend_that_always_raises_passes_no_case(hollow):
    run = hollow("raises", "--tier", "full")
    assert len(run.cases) > 1500
    assert [case["id"] for case in run.cases.values() if case["outcome"] in ("passed", "error")] == []
    assert run.status == 1


def test_a_sound_new_estimator_and_loss_pass(hollow):
    run = hollow("sound", "--strict", *ONLY_THE_NEW_NAME)
    assert run.status == 0, run.out
    assert {"advantage.direction", "loss.on-policy"} < of_the_new_name(run, "passed")


def test_a_constant_passes_no_invariance(hollow):
    run = hollow("zeros", *ONLY_THE_NEW_NAME)
    assert (run.status, of_the_new_name(run, "passed")) == (1, set())


def test_a_flipped_sign_fails_the_direction_alone(hollow):
    run = hollow("flipped", *ONLY_THE_NEW_NAME)
    assert (run.status, of_the_new_name(run, "failed")) == (1, {"advantage.direction", "loss.on-policy"})


def test_a_matrix_of_none_is_the_adapters_error_and_names_the_field(hollow):
    run = hollow("none", "--rule=advantage", "--skip=*.formula", "--skip=advantage.dispatch")
    (reason,) = {case["reason"] for case in run.cases.values() if case["params"].get("estimator") == "new"}
    assert reason == "the adapter's answer is malformed: `advantage.advantages[0][0]` is None, and should be a number"
    assert (run.status, of_the_new_name(run, "failed")) == (1, set())


def test_an_extra_key_is_ignored_and_a_wrong_shape_is_an_error(hollow):
    assert hollow("extra", "--strict", "--rule", "loss.kl").status == 0
    (case,) = hollow("short", "--case", "loss.kl/k1/ordinary").cases.values()
    assert case["outcome"] == "error"
    assert "`kl.kl[0]` has 3 tokens, and should have 4" in case["reason"]


def test_a_refusal_that_does_not_name_the_cause_fails_as_a_should(hollow):
    run = hollow("sound", "--case", "family.mismatch/qwen3")
    (case,) = run.cases.values()
    assert (run.status, case["outcome"], case["level"]) == (0, "failed", "should")


def test_an_oracle_that_crashes_is_an_error_and_one_without_its_libraries_lacks_an_environment(cli, tmp_path):
    def outcome(text):
        (tmp_path / "transformers.py").write_text(text)
        wrapper = tmp_path / "python"
        wrapper.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {REFERENCE_PYTHON} "$@"\n')
        wrapper.chmod(0o755)
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
        selection = ["--oracle-python", wrapper, "--case", "tokens.stream/chatml/user"]
        (case,) = cli("run", "--backend", ADAPTERS / "toy.py", *selection).cases.values()
        return case["outcome"], case.get("cause")

    hollow = "import sys\nsys.modules['transformers.utils'] = sys.modules[__name__]\n__getattr__ = lambda name: None"
    assert outcome(hollow) == ("error", None)
    assert outcome("import no_such_library") == ("unsupported", "environment")


def test_an_adapter_with_one_operation_is_partly_judged(toy):
    run = toy("", "--rule", "family.upgrade", "--rule", "loss")
    assert {case["cause"] for case in run.cases.values() if case["outcome"] != "passed"} == {"not-adapted"}
    assert run.status == 0
    assert run.out.splitlines()[-1].startswith(f"Partly judged: 9 of {len(run.cases)} cases")
    assert "Conforms" not in run.out


def test_a_run_in_which_no_trainer_took_a_step_is_no_pass_unless_the_user_says_so(toy, cli):
    selection = ["--python", REFERENCE_PYTHON, "--rule=family.upgrade", "--rule=metrics"]
    run = toy("", *selection, "--json", "run.json")
    assert (run.status, run.out.splitlines()[-1].startswith("Not judged. No step of the v1")) == (125, True)
    assert cli("diff", "run.json", "run.json").status == 125
    assert toy("", *selection, "--skip=update.step").status == 0


@pytest.mark.parametrize("named", ["--case=loss.kl/k1/ordinary", "--model=no-such/model"])
def test_a_case_or_a_model_that_the_user_named_must_get_a_verdict(toy, named):
    run = toy("", "--rule=family.upgrade", "--rule=wiring.plain-load", "--oracle-python", sys.executable, named)
    assert (run.status, "got no verdict" in run.out.splitlines()[-1]) == (125, True)


def test_every_gate_has_both_qwen3_5_types_on_both_trainers_for_the_three_changes():
    quick = {case.id for case in all_cases(Scope()) if case.tier == "quick"}
    wiring = ("trust-source", "tokenizer-path", "config-subclass", "use-fast-default", "use-shm")
    for model_type in ("qwen3_5", "qwen3_5_moe"):
        starts = [f"wiring.{rule}/{entrypoint}/{model_type}" for rule in wiring for entrypoint in ("v0", "v1")]
        starts += [f"family.upgrade/{model_type}", f"family.upgrade-logged/{model_type}"]
        assert [start for start in starts if not any(f"{case}/".startswith(f"{start}/") for case in quick)] == []
    recipes = {"recipes": {"run.sh": str(next(RECIPES.rglob("*.sh")))}, "pinned_recipes": ["run.sh"]}
    quick = {case.id for case in all_cases(Scope(offers=recipes)) if case.tier == "quick"}
    assert {f"recipe.values/run.sh/{device}" for device in ("cuda", "npu")} <= quick


def test_a_feature_that_the_stack_lacks_does_not_make_a_run_partial(toy):
    run = toy("unsupported")
    assert {case.get("cause") for case in run.cases.values()} == {None, "not-applicable"}
    assert run.out.splitlines()[-1] == "Conforms, apart from 3 cases that do not apply."


@pytest.mark.parametrize(
    ("offers", "message"),
    [
        ("None", "`offers` is None, and should be a mapping"),
        ("{'estimators': 'grpo'}", "`offers.estimators` is 'grpo', and should be a list"),
        ("{'traits': ['no entropy']}", "`offers.traits[0]` is 'no entropy', and should be one of"),
        ("{'losses': {'vanilla'}}", "set is not JSON serializable"),
    ],
)
def test_malformed_offers_get_one_line(cli, tmp_path, offers, message):
    source = f"""
        from rlconform.backends import Adapter

        class Mine(Adapter):
            def offers(self):
                return {offers}
    """
    (tmp_path / "mine.py").write_text(inspect.cleandoc(source))
    run = cli("run", "--backend", "mine.py", "--rule", "loss")
    assert (run.status, run.err.count("\n")) == (125, 1)
    assert message in run.err
