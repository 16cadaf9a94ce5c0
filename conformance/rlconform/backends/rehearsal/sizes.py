"""The arithmetic of verl's batches and parallelism, which it checks only once it has its devices."""

import math

from rlconform.backends.rehearsal.job import UserJob
from rlconform.devices.machine import VISIBLE
from rlconform.protocol.settings import ACTOR, ROLLOUT

AT_THE_START, AT_THE_UPDATE = "The job fails as it builds its workers.", "The job fails after its first rollout."
ROLLOUT_SIZES = [f"{ROLLOUT}.{kind}_parallel_size" for kind in ("tensor_model", "data", "pipeline_model")]
UNEVEN_STAGES = ("num_layers_in_", "account_for_", "pipeline_model_parallel_layout", "'num_layers'")


def _divisor_near(size: int, whole: int) -> int:
    return min((each for each in range(1, whole + 1) if whole % each == 0), key=lambda each: abs(each - size))


class Sizes:
    def __init__(self, job: UserJob) -> None:
        self.job, self.engine = job, "engine" if job.is_sft else f"{ACTOR}.megatron"
        self.devices = job.request.processes or job.size("trainer.nnodes") * job.size("trainer.n_gpus_per_node")
        # The keys whose product is the number of devices that share a sample. The last splits its tokens.
        sections = ["engine"] if job.is_sft else [ACTOR, f"{ACTOR}.fsdp_config"]
        self.sharing = [max((f"{section}.ulysses_sequence_parallel_size" for section in sections), key=job.size)]
        if job.strategy == "megatron":
            self.sharing = [self._megatron(kind) for kind in ("tensor_model", "pipeline_model", "context")]
        self.replicas = max(self.devices // math.prod(map(job.size, self.sharing)), 1)
        self.mini_batch = job.size(f"{ACTOR}.ppo_mini_batch_size") * job.size(f"{ROLLOUT}.n")  # In samples.
        self.longest = job.size("data.max_prompt_length") + job.size("data.max_response_length")
        self.token_budget = job.size(f"{ACTOR}.ppo_max_token_len_per_gpu") * job.size(self.sharing[-1])

    def _megatron(self, kind: str) -> str:
        return f"{self.engine}.{kind}_parallel_size"

    def check(self) -> None:
        job, share = self.job, self.mini_batch // self.replicas
        several = share > job.size(f"{ACTOR}.ppo_micro_batch_size_per_gpu")
        if job[f"{ACTOR}.use_dynamic_bsz"]:
            several = share * self.longest > self.token_budget
        job.answer["facts"] |= {"devices": self.devices, "fsdp": job.fsdp, "micro_batches": several}
        known = job.fsdp or job.strategy == "megatron"
        if job.is_sft and known:
            self._check_sft()
        elif job["trainer.n_gpus_per_node"] and not job.is_sft:  # The reference takes what is there.
            before = len(job.answer["mistakes"])
            self._check_devices(known)
            if known and job["data.train_batch_size"] and len(job.answer["mistakes"]) == before:
                self._check_batches()

    def _must_divide(
        self, keys: list[str], whole: int, what: str, effect: str = AT_THE_START, sure: bool = True
    ) -> bool:
        sizes = {key: self.job.size(key) for key in keys}
        product, largest = math.prod(sizes.values()), max(sizes, key=lambda key: sizes[key])
        if whole % product:
            named = " × ".join(f"{key}={size}" for key, size in sizes.items() if size > 1)
            others = product // sizes[largest]
            fix = f"Set {largest}={_divisor_near(sizes[largest], whole // others)}." if whole % others == 0 else ""
            self.job.report(sure, f"{named} does not divide {what}", effect, fix)
        return whole % product == 0

    def _check_devices(self, known: bool) -> None:
        job, variables = self.job, self.job.request.environment
        wanted, devices = job.size("trainer.n_gpus_per_node"), f"the job's {self.devices} devices"
        counts = {name: len(set(variables[name].split(","))) for name in VISIBLE.values() if variables.get(name)}
        if counts and max(counts.values()) < wanted:
            name = max(counts, key=lambda name: counts[name])
            title = f"The job asks for {wanted} devices on a node, and {name} shows {counts[name]}"
            effect = "It fails or waits for ever, unless it joins a cluster that was started with more."
            job.report("RAY_ADDRESS" not in variables, title, effect, f"Set trainer.n_gpus_per_node={counts[name]}.")
        if self._must_divide(self.sharing, self.devices, devices) and known:
            self._check_model(devices)
        apart = job["actor_rollout_ref.hybrid_engine"] is False or job[f"{ROLLOUT}.disaggregation.enabled"]
        if (apart or self._must_divide(ROLLOUT_SIZES, self.devices, devices)) and job[f"{ROLLOUT}.name"] == "vllm":
            self._check_heads(ROLLOUT_SIZES[0])

    def _check_heads(self, key: str) -> None:
        if (model := self.job.answer["model"]) and (heads := model["attention_heads"]):
            self._must_divide([key], heads, f"the model's {heads} attention heads")

    def _check_model(self, devices: str | None) -> None:
        job, facts = self.job, self.job.answer["facts"]
        self._check_heads(self.sharing[0])
        if job.strategy != "megatron":
            return
        stages, expert_ranks = self._megatron("pipeline_model"), self._megatron("expert_model")
        if layers := facts.get("layers"):
            overrides = str([job[f"{self.engine}.override_transformer_config"], job["actor_rollout_ref.model"]])
            if not any(word in overrides for word in UNEVEN_STAGES):
                self._must_divide(
                    [stages, self._megatron("virtual_pipeline_model")], layers, f"the model's {layers} layers"
                )
            if facts.get("experts"):
                self._must_divide([expert_ranks], facts["experts"], f"the model's {facts['experts']} experts")
            elif job.size(expert_ranks) > 1:
                title = f"{expert_ranks}={job[expert_ranks]}, and the model has no experts"
                job.report(False, title, AT_THE_START, f"Set {expert_ranks}=1.")
        if devices and job.size(expert_ranks) > 1:
            own = self._megatron("expert_tensor")
            if self._must_divide([expert_ranks, own, stages], self.devices, devices) and not job[own]:
                effect = f"Megatron splits an expert as it does the other layers, unless {own} is set. {AT_THE_START}"
                self._must_divide([expert_ranks, self.sharing[0], stages], self.devices, devices, effect, sure=False)

    def _check_batches(self) -> None:
        job, replicas = self.job, self.replicas
        mini, micro = f"{ACTOR}.ppo_mini_batch_size", f"{ACTOR}.ppo_micro_batch_size_per_gpu"
        prompts, n = job.size("data.train_batch_size"), job.size(f"{ROLLOUT}.n")
        refuses, sure = not job.scripts.rounds_batches(), not job.program.own  # Its trainer may make other batches.
        crashes = refuses and job.entrypoint == "v0"
        effect = AT_THE_UPDATE if crashes else "One update of each step has fewer samples than the others."
        whole = self._must_divide([mini], prompts, f"data.train_batch_size={prompts}", effect, sure and crashes)
        if self.mini_batch % replicas:
            title = f"A mini-batch of {self.mini_batch} samples cannot be shared equally by {replicas} replicas"
            effect = AT_THE_UPDATE if refuses else "The mini-batch is rounded down, without a word."
            job.report(
                sure and refuses, title, effect, f"Set {mini} to a multiple of {replicas // math.gcd(replicas, n)}."
            )
            return
        if not job[f"{ACTOR}.use_dynamic_bsz"]:
            share = self.mini_batch // replicas
            self._must_divide([micro], share, f"a replica's {share} samples of a mini-batch", AT_THE_UPDATE, sure)
        else:
            self._check_budget(f"{ACTOR}.ppo_max_token_len_per_gpu", self.longest, "sample")
        if refuses and whole and not job[f"{ROLLOUT}.log_prob_use_dynamic_bsz"]:
            key, share = f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu", prompts * n // replicas
            self._must_divide([key], share, f"a replica's {share} samples of a batch", AT_THE_UPDATE, sure)

    def _check_budget(self, key: str, longest: int, noun: str) -> None:
        ranks = self.job.size(self.sharing[-1])
        if (budget := self.job.size(key) * ranks) < longest:
            title = f"A {noun} may have {longest} tokens, and a micro-batch takes {budget}"
            effect = f"The job fails at the first {noun} that does not fit."
            self.job.report(False, title, effect, f"Set {key}={math.ceil(longest / ranks)}.")

    def _check_sft(self) -> None:
        processes = self.job.request.processes and f"the job's {self.devices} processes"
        if not processes or self._must_divide(self.sharing, self.devices, processes):
            self._check_model(processes or None)
        if self.job["data.use_dynamic_bsz"]:
            self._check_budget("data.max_token_len_per_gpu", self.job.size("data.max_length"), "row")
