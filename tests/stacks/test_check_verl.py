"""`rlconform check` and `run --recipe` on verl 0.9.1."""

import re

import pytest
from faults.direct import compose
from launching import ACTOR, GRPO, PPO, REWARD, ROLLOUT, SFT, chats, check, check_all, expect_answer, rows, write
from omegaconf import OmegaConf

from rlconform.findings.faults import faults_of

GEO_MEAN = f"{ACTOR}.policy_loss.loss_mode=geo_mean"
JOBS = {
    "sound": (PPO, None),
    "by its path": (f"python3.11 /code/verl/trainer/main_ppo.py {GRPO}", None),
    "geo_mean": (f"{PPO} {GEO_MEAN}", "loss_mode=gspo or vanilla"),
    "geo_mean in one micro-batch": (f"{PPO} {GEO_MEAN} {ACTOR}.ppo_micro_batch_size_per_gpu=4", None),
    "a misspelt module": (f"python3 -m verl.trainer.main_pop {GRPO}", "Did you mean verl.trainer.main_ppo?"),
    "a misspelt package": (f"python3 -m vrel.trainer.main_ppo {GRPO}", "Did you mean verl.trainer.main_ppo?"),
    "a misspelt key": (f"{PPO} data.shufle=false", "data.shufle"),
    "a key that nothing reads": (f"{PPO} +data.shufle=false", "?Nothing reads data.shufle"),
    "a misspelt estimator": (f"{PPO} algorithm.adv_estimator=rlooo", "Set algorithm.adv_estimator=rloo."),
    "an algorithm for an estimator": (f"{PPO} algorithm.adv_estimator=ppo", "knows no algorithm.adv_estimator=ppo"),
    "a misspelt name that is not read": (f"{PPO} algorithm.kl_penalty=k4", "?has no effect with"),
    "text for false": (f"{PPO} {ACTOR}.use_dynamic_bsz=false data.shuffle=no", "data.shuffle=no turns it on"),
    "verl's own validation": (f"{PPO} {ACTOR}.ppo_mini_batch_size=32", "must be >= actor.ppo_mini_batch_size"),
    "tensor parallelism": (f"{PPO} {ROLLOUT}.tensor_model_parallel_size=3", "does not divide the job's 8 devices"),
    "attention heads": (f"{PPO} {ROLLOUT}.tensor_model_parallel_size=8", "attention heads"),
    "a micro-batch": (f"{PPO} {ACTOR}.ppo_micro_batch_size_per_gpu=3", "a replica's 4 samples"),
    "visible devices": (f"CUDA_VISIBLE_DEVICES=0,1 {PPO}", "Set trainer.n_gpus_per_node=2."),
    "a count from a program": (f"{PPO} trainer.n_gpus_per_node=$(nvidia-smi -L | wc -l)", "?the real nvidia-smi"),
    "a token budget": (
        f"{PPO} {ACTOR}.use_dynamic_bsz=true {ACTOR}.ppo_max_token_len_per_gpu=1000",
        "?ppo_max_token_len_per_gpu=1024",
    ),
    "absent files": (f"{PPO} data.train_files=/no/rows.parquet", "?/no/rows.parquet is not on this machine"),
    "an absent model": (f"{PPO} actor_rollout_ref.model.path=/no/model", "?/no/model is not on this machine"),
    "a pointer for a file": (f"{PPO} data.val_files=pointer.parquet", "pointer.parquet cannot be read"),
    "too few rows": (f"{PPO} data.train_batch_size=64", "have 40 rows, and a batch takes 64"),
    "long prompts": (f"{PPO} data.max_prompt_length=4", "?data.filter_overlong_prompts=true"),
    "another column": (f"{PPO} data.train_files=other.jsonl data.val_files=other.jsonl", "other.jsonl, row 1"),
    "no template": (f"{PPO} actor_rollout_ref.model.path=base", "The chat template fails"),
    "an unknown source": (f"{PPO} data.val_files=unknown.parquet", "not implemented for data_source='mine'"),
    "an own reward": (f"{PPO} data.val_files=unknown.parquet {REWARD}.path=reward.py", None),
    "a misspelt reward": (f"{PPO} {REWARD}.path=reward.py {REWARD}.name=compute", "reward.py does not load"),
    "a reward's signature": (f"{PPO} {REWARD}.path=reward.py {REWARD}.name=old", "unexpected keyword argument"),
    "a reward that may raise": (f"{PPO} {REWARD}.path=reward.py {REWARD}.name=picky", "?could not convert"),
    "an ignored key": (f"{PPO} {ACTOR}.clip_ratio=0.1", f"Set {ACTOR}.clip_ratio_low"),
    "LoRA": (f"{PPO} actor_rollout_ref.model.lora_rank=8", None),
    "an own module": (f"python3 -m mine.main {GRPO} mine.rate=2 algorithm.adv_estimator=own_name", None),
    "an own module's key": (f"python3 mine/main.py {GRPO} mine.rat=2", "mine.rat"),
    "an own module's loss": (f"python3 mine/main.py {GRPO} {GEO_MEAN}", "loss_mode=gspo or vanilla"),
    "a relative config dir": (f"{PPO} --config-dir mine/config --config-name mine", None),
    "a relative config path": (
        f"{PPO} --config-path mine/config --config-name mine",
        "Write --config-path $PWD/mine/config",
    ),
    "a config from a here-document": (
        "mkdir conf; cat > conf/new.yaml <<EOF\ndefaults: [ppo_trainer, _self_]\nEOF\n"
        f"{PPO} --config-path $PWD/conf --config-name new",
        None,
    ),
    "a key that the project's package reads": (f"{PPO} +data.my_depth=2", None),
    "SFT": (f"{SFT} data.train_files=chats.parquet", None),
    "SFT's validation": (f"{SFT} data.train_files=chats.parquet trainer.test_freq=5", "Set trainer.test_freq=-1."),
}
OWN_MODULE = """
import hydra
from verl.trainer.main_ppo import run_ppo
from verl.trainer.main_ppo_v0 import TaskRunner
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage, register_adv_est

register_adv_est("own_name")(compute_grpo_outcome_advantage)

@hydra.main(config_path="config", config_name="mine", version_base=None)
def train(config):
    run_ppo(config, TaskRunner)
"""
OWN_CONFIG = "hydra: {searchpath: ['file://verl/trainer/config']}\ndefaults: [ppo_trainer, _self_]\nmine: {rate: 1}"
REWARDS = """
def compute_score(solution_str, ground_truth, **_): return {"score": float(solution_str == ground_truth)}
def old(text, truth): return 1.0
def picky(solution_str, **_): return float(solution_str)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = {
        "model": ("llama",),
        "base": ("llama", lambda folder: (folder / "chat_template.jinja").unlink()),
        "rows.parquet": rows(),
        "unknown.parquet": rows(source="mine"),
        "chats.parquet": chats(),
        "other.jsonl": [{"question" if key == "prompt" else key: row[key] for key in row} for row in rows()],
        "pointer.parquet": "version 1",
        "reward.py": REWARDS,
        "mine/main.py": OWN_MODULE,
        "mine/config/mine.yaml": OWN_CONFIG,
        "agents/__init__.py": "",
        "agents/deep/flow.py": "depth = lambda config: config.data.my_depth",
    }
    return write(tmp_path_factory.mktemp("job"), files)


@pytest.fixture(scope="module")
def checked(folder):
    return check_all(folder, JOBS)


@pytest.mark.parametrize("name", JOBS)
def test_a_job_gets_the_right_answer(checked, name):
    expect_answer(checked, JOBS, name)


def test_an_error_exits_1_and_says_what_to_change_and_warnings_alone_exit_0(checked, folder):
    assert (checked.status, f"Set {ACTOR}.policy_loss.loss_mode=gspo or vanilla" in checked.out) == (1, True)
    sound = check(folder, f"{PPO} {ACTOR}.policy_loss.loss_mode=vanilla data.val_files=/no/rows.parquet")
    assert (sound.status, "WARNING" in sound.out) == (0, True)


def test_a_job_whose_module_is_not_here_is_no_pass_and_a_step_that_prepares_data_is_no_job(folder):
    run = check(folder, f"python3 prepare.py --out data\n{PPO}\npython3 -m elsewhere.main {GRPO}")
    assert (run.status, [gap[:24] for gap in run.report["not_judged"]]) == (125, ["Launch 3, elsewhere.main"])


SCRIPTS = {
    "wrapped.sh": (f"srun {PPO} data.shufle=false", {"recipe.composes"}),
    "first.sh": (f"{PPO} data.shufle=false\n{PPO}", {"recipe.composes"}),
    "misspelt.sh": (f"python3 -m verl.trainer.main_pop {GRPO}", {"recipe.composes"}),
    "sound.sh": (
        f"set -eu\nsource ~/no/conda.sh\n. ./env.inc\nulimit -n 999999999\n.venv/bin/{PPO} data.seed=$N",
        set(),
    ),
    "positional.sh": (f'set -eu\nn=$1; shift\n{PPO} trainer.nnodes=$n "$@"', set()),
    "unseen.sh": ("echo done", set()),
}


def test_run_judges_each_launch_and_passes_no_script_whose_trainer_it_did_not_see(cli, tmp_path):
    (tmp_path / "env.inc").write_text("N=1")
    for name, (text, _) in SCRIPTS.items():
        (tmp_path / name).write_text(text)
    run = cli("run", "--backend", "verl", *(f"--recipe={name}" for name in SCRIPTS))

    def rules(script, outcome):
        cases = [case for case in run.cases.values() if case["params"]["script"] == f"own-{script}"]
        return {case["rule"] for case in cases if case["outcome"] == outcome}

    assert {name: rules(name, "failed") for name in SCRIPTS} == {name: failed for name, (_, failed) in SCRIPTS.items()}
    assert (rules("unseen.sh", "passed"), "recipe.composes" in rules("sound.sh", "passed")) == (set(), True)


def test_the_keys_that_verls_faults_name_are_verls():
    faults = [
        fault for fault in faults_of("verl").values() if "0.9.1" in fault.releases and fault.job.get("trainer") != "sft"
    ]
    named = {
        key for fault in faults for key in [*fault.trigger, *re.findall(r"(?<![+\w.])(\w+\.[\w.]+)=", fault.workaround)]
    }
    config = OmegaConf.merge(*map(OmegaConf.to_container, (compose(), compose("model_engine=megatron"))))
    lacking = {
        key for key in named if OmegaConf.select(config, key, default=..., throw_on_resolution_failure=False) is ...
    }
    assert (len(named) > 30, lacking) == (True, set())
