"""The arithmetic of batches and parallelism, which a stack checks only once it has its devices."""

import math
from collections.abc import Iterator

from rlconform.checking.job import ROLLOUT_SIZES, Job
from rlconform.checking.problems import problem
from rlconform.protocol.settings import ACTOR, ROLLOUT
from rlconform.reports.schema import Finding
from rlconform.scripts.launches import VISIBLE

AT_THE_START, AT_THE_UPDATE = "The job fails as it builds its workers.", "The job fails after its first rollout."


def of_the_sizes(job: Job) -> Iterator[Finding]:
    if job.trainer == "sft":
        yield from _of_sft(job)
    elif job["trainer.n_gpus_per_node"]:  # The reference takes what is there.
        mistakes = list(_of_the_devices(job))
        yield from mistakes
        if not mistakes and (job.fsdp or job.strategy == "megatron"):
            yield from _of_the_batches(job)


def _divisor_near(size: int, whole: int) -> int:
    return min((each for each in range(1, whole + 1) if whole % each == 0), key=lambda each: abs(each - size))


def _must_divide(sizes: dict[str, int], whole: int, what: str, effect: str, certain: bool = True) -> Iterator[Finding]:
    product, largest = math.prod(sizes.values()), max(sizes, key=lambda key: sizes[key])
    if whole % product:
        named = " × ".join(f"{key}={size}" for key, size in sizes.items() if size > 1)
        others = product // sizes[largest]
        fix = f"Set {largest}={_divisor_near(sizes[largest], whole // others)}." if whole % others == 0 else ""
        yield problem(certain, f"{named} does not divide {what}", effect, fix)


def _of_the_devices(job: Job) -> Iterator[Finding]:
    wanted, devices = job.size("trainer.n_gpus_per_node"), f"the job's {job.devices} devices"
    counts = {kind: len(set(visible.split(","))) for kind, visible in job.launch.visible.items() if visible}
    if counts and max(counts.values()) < wanted:
        kind = max(counts, key=lambda kind: counts[kind])
        title = f"The job asks for {wanted} devices on a node, and {VISIBLE[kind]} shows {counts[kind]}"
        effect = "It fails or waits for ever, unless it joins a cluster that was started with more."
        yield problem(
            "RAY_ADDRESS" not in job.launch.environment, title, effect, f"Set trainer.n_gpus_per_node={counts[kind]}."
        )
    mistakes = list(_must_divide(job.parallel_sizes, job.devices, devices, AT_THE_START))
    if job["actor_rollout_ref.hybrid_engine"] is not False and not job[f"{ROLLOUT}.disaggregation.enabled"]:
        mistakes += _must_divide({key: job.size(key) for key in ROLLOUT_SIZES}, job.devices, devices, AT_THE_START)
    yield from mistakes
    heads = job.rehearsed["model"]["attention_heads"] if job.rehearsed["model"] else None
    if heads and not mistakes:
        splitting = [next(iter(job.parallel_sizes))] if job.fsdp or job.strategy == "megatron" else []
        for key in splitting + ([ROLLOUT_SIZES[0]] if job[f"{ROLLOUT}.name"] == "vllm" else []):
            yield from _must_divide({key: job.size(key)}, heads, f"the model's {heads} attention heads", AT_THE_START)


def _of_the_batches(job: Job) -> Iterator[Finding]:
    mini, micro = f"{ACTOR}.ppo_mini_batch_size", f"{ACTOR}.ppo_micro_batch_size_per_gpu"
    prompts, n, refuses = (
        job.size("data.train_batch_size"),
        job.size(f"{ROLLOUT}.n"),
        not job.rehearsed["rounds_batches"],
    )
    sure = not job.own_module  # Its trainer may make other batches.
    crashes = refuses and job.entrypoint == "v0"
    effect = AT_THE_UPDATE if crashes else "One update of each step has fewer samples than the others."
    yield from _must_divide(
        {mini: job.size(mini)}, prompts, f"data.train_batch_size={prompts}", effect, sure and crashes
    )
    if job.mini_batch % job.replicas:
        title = f"A mini-batch of {job.mini_batch} samples cannot be shared equally by {job.replicas} replicas"
        multiple = job.replicas // math.gcd(job.replicas, n)
        effect = AT_THE_UPDATE if refuses else "The mini-batch is rounded down, without a word."
        yield problem(sure and refuses, title, effect, f"Set {mini} to a multiple of {multiple}.")
        return
    if not job[f"{ACTOR}.use_dynamic_bsz"]:
        share = job.mini_batch // job.replicas
        yield from _must_divide(
            {micro: job.size(micro)}, share, f"a replica's {share} samples of a mini-batch", AT_THE_UPDATE, sure
        )
    elif job.token_budget < job.longest_sample:
        title = f"A sample may have {job.longest_sample} tokens, and a micro-batch takes {job.token_budget}"
        key = f"{ACTOR}.ppo_max_token_len_per_gpu"
        fix = f"Set {key}={math.ceil(job.longest_sample * job.size(key) / job.token_budget)}."
        yield problem(False, title, "The job fails at the first sample that does not fit.", fix)
    if refuses and not job[f"{ROLLOUT}.log_prob_use_dynamic_bsz"] and prompts % job.size(mini) == 0:
        key, share = f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu", prompts * n // job.replicas
        yield from _must_divide(
            {key: job.size(key)}, share, f"a replica's {share} samples of a batch", AT_THE_UPDATE, sure
        )


def _of_sft(job: Job) -> Iterator[Finding]:
    if not job.fsdp:
        return
    key = "engine.ulysses_sequence_parallel_size"
    if processes := job.launch.processes:
        yield from _must_divide({key: job.size(key)}, processes, f"the job's {processes} processes", AT_THE_START)
    budget, longest = job.size("data.max_token_len_per_gpu") * job.size(key), job.size("data.max_length")
    if job["data.use_dynamic_bsz"] and budget < longest:
        title = f"A row may have {longest} tokens, and a micro-batch takes {budget}"
        fix = f"Set data.max_token_len_per_gpu={math.ceil(longest / job.size(key))}."
        yield problem(False, title, "The job fails at the first row that does not fit.", fix)
