"""The user's job at the smallest size, and the record of its two steps."""

import re
from pathlib import Path

from rlconform.backends.keys import leaves, under
from rlconform.backends.rehearsal.job import UserJob
from rlconform.backends.rehearsal.policy import Policy
from rlconform.backends.rehearsal.rewards import Reward
from rlconform.backends.rehearsal.tools import LOOP_FILE
from rlconform.backends.verl_like.checkout import model_keys
from rlconform.protocol.jobs import updates_of
from rlconform.protocol.record import Record, RecordedStep, Row
from rlconform.protocol.settings import ACTOR, ROLLOUT

STEPS = 2
ONE = re.compile(r"\w*parallel_size|nnodes|n_gpus_per_node|num_workers|ppo_epochs|\w*micro_batch_size(_per_gpu)?")
BATCH = re.compile(r"(ppo_mini|train|gen|val)_batch_size")
# What needs a device, a service or a kernel, or would put several samples' logits in memory at once.
OFF = re.compile(r"\w*use_dynamic_bsz|use_liger|\w*offload(_policy)?|enable_rollout_routing_replay|use_shm")
NOT_SERVED = {
    "reward.reward_model.enable": "The reward model's scores.",
    "reward_model.enable": "The reward model's scores.",
    "distillation.enabled": "The teacher, and the distillation loss.",
    "actor_rollout_ref.model.mtp.enable": "Multi-token prediction.",
}
METHOD = re.compile(r"(loss_mode|loss_agg_mode|loss_type|rollout_is)$")
ENGINE_SECTIONS = (ACTOR, "actor_rollout_ref.ref", "critic")


def _onto_fsdp(job: UserJob) -> None:
    """The sections of another engine give way to FSDP's, with the values that both have."""
    from omegaconf import OmegaConf

    usual = job.scripts.stack.unset(job.entrypoint)
    for section in ("engine", "optim") if job.is_sft else ENGINE_SECTIONS:
        own = dict(leaves(OmegaConf.to_container(OmegaConf.select(job.config, section))))
        OmegaConf.update(job.config, section, OmegaConf.select(usual, section), merge=False)
        for key, value in own.items():  # Of its texts, only the names of a method are not the engine's own.
            if (not isinstance(value, str) or METHOD.search(key)) and not re.search("optimizer|contents|profiler", key):
                job.set({f"{section}.{key}": value})
    job.set(model_keys(job.entrypoint, {"lora.rank": 0}))
    job.replace(f"{job.strategy.capitalize()} itself: FSDP takes the steps in its place.")


def shrink(job: UserJob, model: Path, batch: int, one_batch: bool) -> None:
    """With `one_batch`, an epoch has no more, as in the job."""
    from omegaconf import OmegaConf

    if not job.fsdp:
        _onto_fsdp(job)
    for key, value in leaves(OmegaConf.to_container(job.config)):
        name, is_count = key.rpartition(".")[2], type(value) is int and value > 0
        if is_count and (ONE.fullmatch(name) or BATCH.fullmatch(name)):
            job.set({key: batch if BATCH.fullmatch(name) else 1})
        elif value is True and OFF.fullmatch(name):
            job.set({key: False})
        elif value and (name.endswith("_data_dir") or name == "default_local_dir"):
            job.set({key: str(job.scratch / name)})
        elif name in ("model_dtype", "fsdp_size"):
            job.set({key: "fp32" if name == "model_dtype" else -1})
    for key, what in NOT_SERVED.items():
        if job[key]:
            job.set({key: False})
            job.replace(what)
    sections = ("data.", f"{ACTOR}.ppo_", "critic.ppo_", f"{ROLLOUT}.log_prob_", "actor_rollout_ref.ref.log_prob_")
    job.set({f"{each}micro_batch_size_per_gpu": 1 for each in sections if not job[f"{each}micro_batch_size"]})
    others = dict.fromkeys(("tokenizer_path", "hf_config_path", "lora_adapter_path"))
    job.set(model_keys(job.entrypoint, {"path": str(model), "fused_kernel_options.impl_backend": "torch", **others}))
    job.set({key: str(model) for key in ("critic.model.path", "actor_rollout_ref.ref.model.path") if job[key]})
    validates = job["trainer.val_before_train"] or job.size("trainer.test_freq") == job["trainer.test_freq"]
    trainer = {"logger": [], "save_freq": -1, "test_freq": -1, "resume_mode": "disable", "critic_warmup": 0}
    trainer |= {"val_before_train": bool(validates), "log_val_generations": 0, "default_hdfs_dir": None}
    trainer |= {"total_epochs": min(job.size("trainer.total_epochs"), STEPS) if one_batch else STEPS + 1}
    job.set(under("trainer", trainer | {"total_training_steps": None if one_batch else STEPS, "val_only": False}))
    job.set(under(ROLLOUT, {"n": min(job.size(f"{ROLLOUT}.n"), 2), "val_kwargs.n": 1, "trace.backend": None}))
    # The script's log-probabilities are not the model's, and every token would be rejected.
    job.set(
        {"algorithm.rollout_correction.rollout_rs": None, f"{ACTOR}.policy_loss.rollout_correction.rollout_rs": None}
    )
    job.set({"data.shuffle": False, "global_profiler.steps": None, "global_profiler.tool": None})
    for key, value in job.scripts.host_keys(job).items():
        OmegaConf.update(job.config, key, value, force_add=True)


def record_of(job: UserJob, policy: Policy, reward: Reward | None, model: Path) -> Record:
    from omegaconf import OmegaConf

    logged = policy.job(lambda key: OmegaConf.select(job.config, job.scripts.stack.spelling(key)))
    steps = list[RecordedStep]()
    for entry in (entry for entry in logged["logged"] if entry["rows"]):
        rows = [_with_its_origin(job, policy, reward, row) for row in entry["rows"]]
        steps.append({"number": entry["step"], "rows": rows, "updates": updates_of(entry), "metrics": entry["metrics"]})
    record = Record(settings=logged["settings"], samples=logged["samples"], steps=steps, model=str(model))
    has_media = any(row.values.get(key) for row in policy.questions for key in ("images", "videos", "audios"))
    if has_media or any(file.suffix == ".py" for file in model.iterdir()):
        del record["settings"]["temperature"]  # Without it no law takes a plain pass.
        job.skip("The log-probabilities and the gradient: a plain pass has neither your images nor your model's code.")
    elif steps:
        steps[0]["weights"] = str(model)
    return record


def _with_its_origin(job: UserJob, policy: Policy, reward: Reward | None, row: Row) -> Row:
    """A prompt that shows no row's question is held to the first, and fails."""
    rows = list(policy.questions)
    if not (origin := policy.row_of(row["prompt"])):
        return row | {"text": policy.questions[rows[0]]} if any(row["mask"]) and not job.program.own else row
    row = row | {"group": rows.index(origin), "text": policy.questions[origin]}
    key = policy.template.tokenizer.decode(row["response"], skip_special_tokens=True), str(origin.truth)
    adds_more = job["reward.reward_kwargs.overlong_buffer_cfg.enable"] or job[LOOP_FILE] or policy.calls
    if reward and not reward.errors and not adds_more and len(reward.paid.get(key, ())) == 1:
        (row["reward"],) = reward.paid[key]
    return row
