"""`--entrypoint`, on the small project beside this file."""

import shutil
from pathlib import Path

import pytest
from helpers import git, run_cli, start_repository
from releases import source

ENTRYPOINT = ["--entrypoint", "tally.main"]
JOBS = ["--rule=law", "--rule=reward", "--rule=sync.weights", "--rule=advantage.dispatch", "--rule=update.step"]
BEFORE_THE_UPDATE = "        metrics = reduce_metrics("
REWARDS = 'columns["token_level_rewards"] = columns["rm_scores"]'
ROLLED = 'columns["advantages"] = columns["advantages"][:, :1].roll(1, 0) * columns["response_mask"]'
# The text of the trainer, what takes its place, and how the finding begins.
PLANTED = {
    "no-sync": (
        "self.checkpoint_manager.update_weights()  # The sampler follows the policy.",
        "pass",
        "Sync: the sampler is asked",
    ),
    "no-rewards": (REWARDS, f"{REWARDS} * 0", "The reward in the batch is 0 for every sample"),
    "other-rows": (
        BEFORE_THE_UPDATE,
        f"        {ROLLED}\n{BEFORE_THE_UPDATE}",
        "The advantage estimate gives its values to the wrong rows",
    ),
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def project(tmp_path):
    start_repository(shutil.copytree(Path(__file__).with_name("project"), tmp_path / "project"))
    return tmp_path / "project"


@pytest.fixture
def judge(project, cache):
    return lambda *words, command="run": run_cli(command, *words, cwd=project, env={"XDG_CACHE_HOME": str(cache)})


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def before_the_update(project, line):
    edit(project / "tally/trainer.py", BEFORE_THE_UPDATE, f"        {line}\n{BEFORE_THE_UPDATE}")


def new_findings(run):
    return [finding for finding in run.report["findings"] if finding["new"]]


def test_a_sound_project_has_only_verls_faults_and_its_files_stay(judge, project):
    run = judge(*ENTRYPOINT, "--coverage")
    assert not new_findings(run), run.out
    assert not [case["id"] for case in run.cases.values() if case.get("cause", "not-applicable") != "not-applicable"]
    for case in ("update.step/v0", "law.gradient/v0", "sync.weights/v0/colocated/tied", "rollout.tool-arguments/v0"):
        assert run.cases[case]["outcome"] == "passed"
    assert "the project refuses it" in run.cases["advantage.dispatch/gae/discounted/v0"]["reason"]
    assert not [case for case in run.cases if "/v1" in case or case.startswith("loss.")]
    assert "tally/trainer.py:TallyTrainer.learn" in run.report["functions"]["ran"]
    assert git(project, "status", "--porcelain", "--ignored") == "?? report.json\n"


@pytest.mark.parametrize("name", PLANTED)
@pytest.mark.slow
def test_a_planted_fault_is_the_one_new_finding_and_names_the_projects_file(judge, project, name):
    old, new, title = PLANTED[name]
    edit(project / "tally/trainer.py", old, new)
    run = judge(*ENTRYPOINT, *JOBS, "--against", "HEAD")
    (finding,) = new_findings(run)
    assert (run.status, finding["level"], finding["title"][: len(title)]) == (1, "must", title)
    assert [name.partition(":")[0] for name in finding["suspects"]] == ["tally/trainer.py"]


def test_a_method_of_its_own_is_held_to_the_general_laws(judge, project):
    before_the_update(project, 'columns["advantages"] = columns["advantages"].tanh()')
    laws = [*ENTRYPOINT, "--case=law.advantages/v0", "--case=law.better-is-reinforced/v0", "--case=law.scores/v0"]
    undeclared = judge(*laws)
    (finding,) = new_findings(undeclared)
    assert (undeclared.status, finding["level"], "--own advantage" in finding["workaround"]) == (0, "should", True)
    assert judge(*laws, "--against", "HEAD").status == 1
    declared = judge(*laws, "--own", "advantage")
    assert [case["outcome"] for case in declared.cases.values()] == ["unsupported", "passed", "passed"]
    before_the_update(project, 'columns["advantages"] *= -1')
    assert judge(*laws, "--own", "advantage").cases["law.better-is-reinforced/v0"]["outcome"] == "failed"


def test_an_exception_names_the_projects_line_and_its_own_keys_must_be_read(judge, project):
    edit(project / "tally/trainer.py", "batch, use_critic=False", "batch, use_critic=True")
    edit(project / "tally/config/tally.yaml", "  use_v1: false", "  use_v1: false\n  tally_rate: 1")
    run = judge(*ENTRYPOINT, "--rule=update.step", "--case=config.unread/v0/trainer")
    assert "called from tally/trainer.py:" in run.report["findings"][0]["source"]
    assert "trainer.tally_rate" in run.cases["config.unread/v0/trainer"]["observed"]


def test_without_the_flag_the_verdict_says_what_was_not_judged(judge, project):
    flag = "pass --entrypoint tally.main"
    beside_an_installed_verl = judge("--backend=verl", "--source=.")
    assert (beside_an_installed_verl.status, flag in beside_an_installed_verl.err) == (125, True)

    shutil.copytree(source("verl-0.9.1") / "verl", project / "third_party/verl")
    start_repository(project)
    before_the_update(project, "pass")
    vendored = judge("--backend=verl", "--source=.", "--rule=loss.value", "--against=HEAD")
    assert (vendored.status, flag in vendored.out.splitlines()[-1]) == (0, True)
    assert vendored.report["against"]["functions"]["not_run"] == ["tally/trainer.py:TallyTrainer.learn"]


@pytest.mark.slow
def test_a_base_without_the_project_only_tells_which_faults_are_verls(judge):
    cases = ["--case=config.effect/v0/actor_rollout_ref.actor.clip_ratio", "--rule=update.critic"]
    run = judge(*ENTRYPOINT, *cases, "--against", source("verl-0.9.1"))
    assert (run.status, {case["outcome"] for case in run.cases.values()}) == (0, {"known", "unsupported"}), run.out


@pytest.mark.slow
def test_a_project_that_needs_a_key_is_not_judged_until_it_gets_it(judge, project):
    before_the_update(project, 'assert self.config.tally.metric == "count", "name the metric"')
    without, given = (judge(*ENTRYPOINT, "--rule=update.step", *more) for more in ([], ["--set=tally.metric=count"]))
    assert (without.status, "pass it with --set" in without.out, given.status) == (125, True, 0)


def test_a_subclass_names_the_function_and_the_config(judge, project):
    (project / "adapter.py").write_text(
        "from rlconform.backends.verl import VerlAdapter\n"
        "class Tally(VerlAdapter):\n"
        '    entrypoint, config_file, own = "tally.main:launch", "tally/config/tally.yaml", ("loss",)\n'
    )
    run = judge("--backend=adapter.py", "--source=.", "--case=law.moves/v0", "--coverage")
    assert (run.status, run.report["backend"]["own"]) == (0, ["loss"])
    assert {"tally/main.py:launch", "tally/main.py:main"} & set(run.report["functions"]["ran"]) == {
        "tally/main.py:launch"
    }


@pytest.mark.parametrize(("entrypoint", "hint"), [("tally.mian", "It has tally.main"), ("tally.trainer", ":FUNCTION")])
def test_a_wrong_entrypoint_is_wrong_usage(judge, entrypoint, hint):
    run = judge("--entrypoint", entrypoint)
    assert (run.status, hint in run.err, "Traceback" in run.err) == (2, True, False)


def test_a_rewrite_is_told_that_it_needs_an_adapter(judge, project):
    (project / "verl").mkdir()
    (project / "verl/__init__.py").write_text("def collate_fn(rows): ...")
    run = judge("--backend=verl", "--source=.")
    assert (run.status, "needs an adapter of its own" in run.err) == (125, True)


def test_check_goes_through_the_scripts_entrypoint(judge, project):
    sizes = "".join(
        f" actor_rollout_ref.{role}_micro_batch_size_per_gpu=1" for role in ("actor.ppo", "rollout.log_prob")
    )
    keys = f"algorithm.adv_estimator=grpo actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=4{sizes}"
    (project / "run.sh").write_text(f"python3 -m tally.main {keys} tally.metric=count\n")
    sound = judge("run.sh", command="check")
    assert sound.status == 0, sound.out
    edit(project / "tally/trainer.py", *PLANTED["no-rewards"][:2])
    faulty = judge("run.sh", command="check")
    assert (faulty.status, f"ERROR {PLANTED['no-rewards'][2]}" in faulty.out) == (1, True), faulty.out
