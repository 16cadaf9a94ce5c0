"""What the config alone shows: names that the stack lacks, keys that are switched off, and jobs that cannot learn."""

import re
from pathlib import Path
from typing import Any

from rlconform.backends.rehearsal.job import REWARD_PATH, UserJob
from rlconform.backends.verl_like.commands import mentioned_beside
from rlconform.protocol.settings import ACTOR, MODEL, ROLLOUT

# Keys that name something, and the offers that list the names.
NAMED = {
    "algorithm.adv_estimator": "estimators",
    f"{ACTOR}.policy_loss.loss_mode": "losses",
    f"{ACTOR}.loss_agg_mode": "modes",
    f"{ACTOR}.kl_loss_type": "kl_names",
    "algorithm.kl_penalty": "kl_names",
    "reward.reward_manager.name": "reward_managers",
    f"{ROLLOUT}.multi_turn.format": "tool_formats",
    f"{ROLLOUT}.name": "inference_engines",
}
KL_NAMES = ["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"]
CORRECTION = "algorithm.rollout_correction"
# Keys that count only while another is on, or has one of some values.
SWITCHES: dict[str, tuple[str, Any]] = {
    rf"{ACTOR}\.kl_loss_(coef|type)": (f"{ACTOR}.use_kl_loss", True),
    r"algorithm\.(kl_penalty|kl_ctrl\..*)": ("algorithm.use_kl_in_reward", True),
    r"algorithm\.lam": ("algorithm.adv_estimator", ["gae"]),
    r"algorithm\.filter_groups\.(metric|max_num_gen_batches)": ("algorithm.filter_groups.enable", True),
    rf"{CORRECTION}\.rollout_is_\w+": (f"{CORRECTION}.rollout_is", True),
    rf"{CORRECTION}\.rollout_rs_\w+": (f"{CORRECTION}.rollout_rs", True),
    rf"{ACTOR}\.ppo_max_token_len_per_gpu": (f"{ACTOR}.use_dynamic_bsz", True),
    rf"{ACTOR}\.tau_(pos|neg)": (f"{ACTOR}.policy_loss.loss_mode", ["sapo"]),
    rf"{ACTOR}\.loss_scale_factor": (f"{ACTOR}.loss_agg_mode", ["seq-mean-token-sum-norm"]),
    rf"{ACTOR}\.optim\.(min_lr_ratio|num_cycles)": (f"{ACTOR}.optim.lr_scheduler_type", ["cosine", None]),
    rf"{MODEL}\.(lora_alpha|target_modules|exclude_modules)": (f"{MODEL}.lora_rank", True),
    r"reward\.reward_kwargs\.overlong_buffer_cfg\.enable": ("reward.reward_manager.name", ["dapo"]),
    r"reward\.custom_reward_function\.name": (REWARD_PATH, True),
}
WARM_UPS = {
    "trainer.critic_warmup": "The actor is never updated.",
    f"{ACTOR}.optim.lr_warmup_steps": "The learning rate never gets to its value.",
}
BY_GROUP = re.compile(r"(grpo|rloo|opo|gpg|gdpo)(_vectorized|_passk)?|reinforce_plus_plus_baseline")
TEXT_FOR_FALSE = re.compile(r"""no|off|n|(["'])(false|no|off)\1""", re.IGNORECASE)
BOOLEAN = re.compile(r"(^|\.)(use_|enable|trust_|ignore_eos|shuffle|filter_)\w*$|_offload$")
LEAST_BFLOAT16_RATE = 3e-5  # Half the gap between two such numbers near 0.01. Adam moves a weight by about the rate.


def _switch_against(job: UserJob, key: str) -> str | None:
    """The key that has switched it off."""
    for pattern, (switch, wanted) in SWITCHES.items():
        if re.fullmatch(pattern, key) and not (job[switch] if wanted is True else job[switch] in wanted):
            return switch
    return None


def look_up_names(job: UserJob) -> None:
    """After the start, which has imported what the job registers. A file of the user's may register more later."""
    offers: Any = {**job.scripts.adapter.offers(), "kl_names": KL_NAMES}
    files = [Path(path) for path in job.paths(REWARD_PATH) if Path(path).is_file()]
    files += [job.program.file] if job.program.own and job.program.file else []
    plugged_in = job[f"{MODEL}.external_lib"] or REWARD_PATH in job.answer["absent"]
    for key, kind in NAMED.items():
        idle = _switch_against(job, key) or (kind == "tool_formats" and not job[f"{ROLLOUT}.multi_turn.enable"])
        if not isinstance(name := job[key], str) or name.removesuffix("+") in offers.get(kind, [name]):
            continue
        if idle or plugged_in or (kind == "reward_managers" and job["reward.reward_manager.source"] == "importlib"):
            continue
        if not job.scripts.knows_word(name, kind) and not any(mentioned_beside(file, name) for file in files):
            job.answer["unknown_names"][key] = offers[kind]


def check_keys(job: UserJob) -> None:
    defaults = job.scripts.stack.unset(job.entrypoint)
    changed = [key for key in job.given if "." in key and job[key] and job[key] != job.scripts.value_of(defaults, key)]
    if not job.program.own and (off := {key: switch for key in changed if (switch := _switch_against(job, key))}):
        causes = " and ".join(dict.fromkeys(f"{switch}={job[switch]}" for switch in off.values()))
        title = f"{', '.join(off)} {'has' if len(off) == 1 else 'have'} no effect with {causes}"
        job.report(False, title, "The job runs without it.", "Turn the switch, or remove the key.")
    for key, text in job.given.items():
        if BOOLEAN.search(key) and TEXT_FOR_FALSE.fullmatch(text):
            job.report(
                True, f"{key}={text} turns it on", "The value is text, and any text is true.", f"Set {key}=false."
            )
    if "data.trust_remote_code" in changed and job[f"{MODEL}.trust_remote_code"] is False:
        effect, fix = "The workers load the model without its own code.", f"Set {MODEL}.trust_remote_code=true."
        job.report(False, "data.trust_remote_code does not reach the model", effect, fix)
    _check_updates(job)
    if not job.is_sft:
        _check_groups(job)
        _check_length(job)


def _check_updates(job: UserJob) -> None:
    key = "optim.lr" if job.is_sft else f"{ACTOR}.optim.lr"
    engine, section = ("engine", "model") if job.is_sft else (f"{ACTOR}.fsdp_config", MODEL)
    if (rate := job[key]) == 0:
        job.report(True, f"{key} is 0", "No weight ever moves.", "Set a rate, such as 1e-6.")
    elif isinstance(rate, float) and rate < LEAST_BFLOAT16_RATE and job.fsdp and not job[f"{section}.lora_rank"]:
        plain = job[key.replace(".lr", ".optimizer_impl")] in (None, "torch.optim")  # Others may round at random.
        if plain and job[f"{engine}.model_dtype"] in ("bf16", "bfloat16"):
            title = f"With the weights kept in bfloat16, most updates at a rate of {rate:g} round away"
            effect = f"A weight of more than about {rate * 2**9:.1g} never moves."
            job.report(False, title, effect, f"Set {engine}.model_dtype=fp32. The passes stay in bfloat16.")


def _check_groups(job: UserJob) -> None:
    estimator, only_distils = str(job["algorithm.adv_estimator"]), job["distillation.enabled"]
    if not BY_GROUP.fullmatch(estimator) or (
        only_distils and not job["distillation.distillation_loss.use_task_rewards"]
    ):
        return
    if job[f"{ROLLOUT}.n"] == 1:
        effect = "No sample has a baseline: each is reinforced by its raw reward, or not at all."
        title = f"With {ROLLOUT}.n=1, each group of {estimator} has one sample"
        job.report(not job.program.own and not only_distils, title, effect, f"Set {ROLLOUT}.n=8.")
    for key, greedy, usual in ((f"{ROLLOUT}.temperature", 0, 1.0), (f"{ROLLOUT}.top_k", 1, -1)):
        if job[key] == greedy:
            title, effect = f"With {key}={greedy}, a group's samples are all the same", "Every advantage is 0."
            job.report(not job.program.own, title, effect, f"Set {key}={usual}.")


def _check_length(job: UserJob) -> None:
    """A short job may be a trial, and need not save."""
    rows, steps = job.answer["facts"].get("training_rows"), job["trainer.total_training_steps"]
    steps = steps or (rows and rows // job.size("data.train_batch_size") * job.size("trainer.total_epochs"))
    if job["trainer.val_only"]:
        job.report(False, "With trainer.val_only=true, the job only validates", "Nothing is trained.")
        return
    if job["trainer.total_epochs"] == 0:
        job.report(not job.program.own, "trainer.total_epochs is 0", "No step is taken.", "Set it to 1 or more.")
    for key, effect in WARM_UPS.items():
        if steps and isinstance(steps, int) and job.size(key) > steps:
            title = f"{key}={job[key]} outlasts the job's {steps:,} steps"
            job.report(key.startswith("trainer.") and not job.program.own, title, effect, "Lower it.")
    if job["trainer.save_freq"] in (-1, 0) and not (isinstance(steps, int) and steps <= 10):
        length = f" of its {steps:,} steps" if isinstance(steps, int) else ""
        title = f"With trainer.save_freq={job['trainer.save_freq']}, nothing{length} is saved"
        job.report(False, title, "Not even the last weights are kept.", "Set trainer.save_freq=20.")
