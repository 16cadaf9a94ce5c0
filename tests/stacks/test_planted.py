"""Faults and harmless refactors in a copy of verl 0.9.1, judged against that release: `nox -s planted`."""

import re
import shutil
import sys

import pytest
from helpers import git, run_cli, start_repository
from releases import source

ALGOS, TRAINER, V1 = "trainer/ppo/core_algos.py", "trainer/ppo/ray_trainer.py", "trainer/ppo/v1/trainer_base.py"
MODEL, LOSSES, TOKENS = "workers/config/model.py", "workers/utils/losses.py", "utils/tokenizer/continuous_token.py"
ENGINE, LOOP = "workers/engine/fsdp/transformer_impl.py", "experimental/agent_loop/tool_agent_loop.py"
SCRIPT = "../examples/run.sh"
SCRIPT_TEXT = 'python3 -m verl.trainer.main_ppo actor_rollout_ref.rollout.name=vllm trainer.total_epochs=1 "$@"\n'

# The area that must catch it, a file, a pattern in it and its replacement.
FAULTS = {
    "a dataclass overwrites a bound": (
        "config",
        "workers/config/actor.py",
        r'(        """Validate actor configuration parameters."""\n)',
        r"\1        object.__setattr__(self, 'clip_ratio_high', self.clip_ratio)\n",
    ),
    "overrides are dropped": ("config", MODEL, r"override_config_kwargs.update\(override_config\)", "pass"),
    "the processor is always trusted": (
        "wiring",
        MODEL,
        r"(hf_processor\(self.local_tokenizer_path, trust_remote_code=)self.trust_remote_code",
        r"\1True",
    ),
    "validation takes the training limit": ("wiring", V1, '"val_max_samples"', '"train_max_samples"'),
    "Gemma's upgrade is lost": (
        "family",
        "utils/tokenizer/continuous_token_wiring.py",
        r"\S+GEMMA4: \S+GEMMA4_VL,",
        "",
    ),
    "an inserted token is trained": (
        "tokens",
        TOKENS,
        r"aligned_mask \+= \[0\] \* inserted",
        "aligned_mask += [1] * inserted",
    ),
    "a turn too many": ("tokens", LOOP, r"assistant_turns >= self.max", "assistant_turns > self.max"),
    "the rollout takes the text config's type": (
        "tokens",
        "experimental/agent_loop/agent_loop.py",
        r'getattr\(self.model_config.hf_config, "model_type"',
        'getattr(self.model_config.hf_config.get_text_config(), "model_type"',
    ),
    "the filter's limit is exclusive": ("data", "utils/dataset/rl_dataset.py", r"doc2len\(doc\) <=", "doc2len(doc) <"),
    "v0 crosses gamma and lambda": (
        "advantage",
        TRAINER,
        r"lam=self.config.algorithm.lam",
        "lam=self.config.algorithm.gamma",
    ),
    "v0 tiles its prompts": (
        "advantage",
        TRAINER,
        r"(gen_batch.repeat\(\s*repeat_times=rollout_n, interleave=)True",
        r"\1False",
    ),
    "whitening counts padding": (
        "advantage",
        "utils/torch_functional.py",
        r"mean, var = masked_mean\(values, mask\)",
        "mean, var = values.mean()",
    ),
    "CISPO's weight has a gradient": ("loss", ALGOS, r"clipped_ratio.detach\(\)", "clipped_ratio"),
    "k3 is reversed": ("loss", ALGOS, r"kl = ref_logprob - logprob", "kl = logprob - ref_logprob"),
    "the KL term is a mean of means": (
        "update",
        LOSSES,
        r"(loss_mat=kld, loss_mask=response_mask, loss_agg_mode=config.loss_agg_mode), \*\*config.global_batch_info",
        r"\1",
    ),
    "the SFT mask is not shifted": ("update", LOSSES, r"shifts=-1", "shifts=0"),
    "the schedule is not restored": (
        "run",
        "utils/checkpoint/fsdp_checkpoint_manager.py",
        r"self.lr_scheduler.load_state_dict\(lr_scheduler_state_dict\)",
        "pass",
    ),
    "v1 warms the critic a step too long": ("run", V1, r"critic_warmup <= self", "critic_warmup < self"),
    "the caller's arguments are dropped": ("recipe", SCRIPT, r' "\$@"', ""),
    "an NPU is asked for as a GPU": ("device", "plugin/platform/platform_npu.py", r'return "NPU"', 'return "GPU"'),
}
# They are in no function, or in one that runs at an import, so that a rerun is a fresh run.
REACH_ALL = {"Gemma's upgrade is lost", "the caller's arguments are dropped", "an NPU is asked for as a GPU"}
REFACTORS = {
    "a function is renamed": (ALGOS, "compute_rloo_outcome_advantage", "leave_one_out_advantage"),
    "a formula is rearranged": (ALGOS, r"pg_losses1 = -advantages \* ratio", "pg_losses1 = (ratio * advantages).neg()"),
    "an error is reworded": (
        "utils/tokenizer/continuous_token_wiring.py",
        "Model resolved to the",
        "This checkpoint has the",
    ),
    "a private method is renamed": (V1, r"\b_init_tokenizer\b", "_load_processing_classes"),
    "entropy is computed in another way": (
        "utils/torch_functional.py",
        r"entropy = torch.logsumexp\(logits, dim=-1\) - torch.sum\(pd \* logits, dim=-1\)",
        "entropy = -(pd * logits.log_softmax(-1)).sum(-1)",
    ),
}


def copy_to(folder):
    shutil.copytree(source("verl-0.9.1") / "verl", folder / "fork/verl")
    (folder / "fork/examples").mkdir()
    (folder / "fork/verl" / SCRIPT).write_text(SCRIPT_TEXT)
    return folder / "fork"


@pytest.fixture
def fork(tmp_path):
    return copy_to(tmp_path)


def edit(fork, file, pattern, replacement):
    text, count = re.subn(pattern, replacement, (fork / "verl" / file).read_text())
    assert count
    (fork / "verl" / file).write_text(text)


def objections(run):
    return [case for case in run.cases.values() if case["outcome"] in ("failed", "error") or "stale" in case]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(cli, fork, name):
    area, *change = FAULTS[name]
    edit(fork, *change)
    base = [] if area == "recipe" else ["--against", source("verl-0.9.1")]  # A release has no scripts.
    target = ["--backend", "verl", "--source", fork, *base]
    run = cli("run", *target, "--rule", area, "--tier", "full" if area == "run" else "quick")
    assert run.status == 1
    assert {(case["outcome"], case["level"]) for case in objections(run)} >= {("failed", "must")}
    assert len([finding for finding in run.report["findings"] if finding["new"]]) == 1


def test_a_colocated_workers_sync_that_is_not_awaited_stops_each_route_at_its_own_line(cli, fork):
    edit(
        fork, "single_controller/ray/base.py", r"async_func if inspect.iscoroutinefunction\(method\) else func", "func"
    )
    run = cli("run", "--backend", "verl", "--source", fork, "--against", source("verl-0.9.1"), "--rule", "sync")
    assert run.status == 1
    assert ["cannot pickle 'coroutine'" in finding["title"] for finding in run.report["findings"]] == [True, True]


def cached_in(folder):
    """verl reads the test's name, and another value would void all results."""
    return {"XDG_CACHE_HOME": str(folder), "PYTEST_CURRENT_TEST": ""}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """A cache with the quick tier's results on the unedited copy."""
    folder = tmp_path_factory.mktemp("earlier")
    run_cli("run", "--backend", "verl", "--source", copy_to(folder), cwd=folder, env=cached_in(folder))
    return folder / "rlconform"


@pytest.mark.parametrize("name", FAULTS)
def test_a_rerun_gives_the_outcomes_of_a_fresh_run(cli, fork, earlier, tmp_path, name):
    def outcomes(*flags):
        run = cli("run", "--backend", "verl", "--source", fork, *flags, env=cached_in(tmp_path))
        carried = sum("carried_over" in case for case in run.cases.values())
        print(f"{name}: {carried} of {len(run.cases)} carried over")
        return {case["id"]: (case["outcome"], case.get("raised_at")) for case in run.cases.values()}, carried

    shutil.copytree(earlier, tmp_path / "rlconform")
    edit(fork, *FAULTS[name][1:])
    rerun, carried = outcomes()
    assert rerun
    assert bool(carried) != (name in REACH_ALL)
    if carried:
        assert rerun == outcomes("--fresh")[0]


@pytest.mark.parametrize("refactored", [False, True])
def test_a_sweep_raises_no_alarm_on_the_same_behaviour(cli, fork, refactored):
    for change in REFACTORS.values() if refactored else ():
        edit(fork, *change)
    flags = ["--tier", "sweep", "--rule", "sweep", "--against", source("verl-0.9.1")]
    run = cli("run", "--backend", "verl", "--source", fork, *flags)
    assert (run.status, [case for case in run.cases.values() if "change" in case]) == (0, [])


def test_no_refactor_is_flagged(cli, fork):
    for change in REFACTORS.values():
        edit(fork, *change)
    run = cli("run", "--backend", "verl", "--source", fork, "--known", "verl-0.9.1")
    assert (run.status, objections(run)) == (0, [])


def test_against_a_revision_only_the_fault_is_named(cli, fork, tmp_path):
    def changes():
        flags = ["--backend", "verl", "--source", fork, "--against", "HEAD"]
        run = cli("run", *flags, env={"XDG_CACHE_HOME": str(tmp_path)})
        return run.status, [case for case in run.cases.values() if "change" in case]

    start_repository(fork)
    assert changes() == (0, [])
    for change in REFACTORS.values():
        edit(fork, *change)
    assert changes() == (0, [])
    edit(fork, *FAULTS["CISPO's weight has a gradient"][1:])
    status, changed = changes()
    assert (status, {case["params"]["loss"] for case in changed}) == (1, {"cispo"})


def test_git_bisect_names_the_commit(cli, fork):
    start_repository(fork)
    notes = {f"note {number}": (ENGINE, r"\Z", f"# {number}\n") for number in range(4)}
    for name, change in [
        *REFACTORS.items(),
        ("the fault", FAULTS["CISPO's weight has a gradient"][1:]),
        *notes.items(),
    ]:
        edit(fork, *change)
        git(fork, "commit", "-am", name)

    flags = ["--backend", "verl", "--source", str(fork), "--known", "verl-0.9.1"]
    found = objections(cli("run", *flags))
    assert {case["params"]["loss"] for case in found} == {"cispo"}
    git(fork, "bisect", "start", "HEAD", "HEAD~10")
    git(fork, "bisect", "run", sys.executable, "-m", "rlconform", "run", *flags, "--case", found[0]["id"])
    assert git(fork, "log", "-1", "--format=%s", "refs/bisect/bad") == "the fault\n"
