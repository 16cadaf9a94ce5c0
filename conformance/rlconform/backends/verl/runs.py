"""verl's `main` on a cluster of one process, with scripted samples."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rlconform.backends.intercept import Stop
from rlconform.backends.keys import under
from rlconform.backends.verl.cluster import Cluster, local_cluster
from rlconform.backends.verl.entrypoints import VerlPart
from rlconform.backends.verl.megatron import megatron_keys
from rlconform.backends.verl.samplers import Episode, Script
from rlconform.protocol import NotAdapted, WrongEnvironment
from rlconform.protocol.request import Settings
from rlconform.standins import SAMPLER, tap

PRECISIONS = {"float32": "fp32", "bfloat16": "bf16"}
REWRITTEN = (
    "the stack's rollout does not hand on the samples as they were given. "
    "If a config key turns that off, add it to `overrides` in a subclass of VerlAdapter"
)


class Runs(VerlPart):
    def engine_keys(self, entrypoint: str, dtype: str, packed: bool, ranks: int) -> Settings:
        if self.stack.device == "sim":
            raise WrongEnvironment("verl's engine needs FSDP, which the simulated device lacks")
        if packed and not self.stack.sees_kernels and not _sdpa_separates_packed_samples():
            raise WrongEnvironment("packed samples need flash attention before transformers 4.54")
        if ranks > 1 and not self.stack.can.fsdp2:
            raise NotAdapted("the stack has no FSDP2, which the adapter needs for two ranks")
        on_megatron = "megatron" in self.adapter.engines
        strategy = {"strategy": "fsdp2"} if ranks > 1 and not on_megatron else {}
        engine = {"mixed_precision": {"param_dtype": PRECISIONS[dtype], "reduce_dtype": "fp32"}, **strategy}
        layout = {"use_remove_padding": packed}
        if on_megatron:
            engine = megatron_keys(self.stack, entrypoint, dtype, packed)
        elif entrypoint == "sft":
            engine = under("engine", engine)
        else:
            engine = {
                **under("actor_rollout_ref.actor.fsdp_config", engine),
                **under("actor_rollout_ref.ref.fsdp_config", engine | {"model_dtype": "fp32"}),
                **under("critic.fsdp", engine),
            }
        if entrypoint == "sft":
            return self.stack.optional_keys(entrypoint, engine) | self.stack.required_keys(
                entrypoint, under("model", layout)
            )
        values = {
            **engine,
            **under("actor_rollout_ref.actor", strategy),
            **under("critic", strategy),
            **under("critic.model", layout),
            "actor_rollout_ref.rollout.tensor_model_parallel_size": 1,
            "actor_rollout_ref.rollout.agent.num_workers": 1,
            "reward.num_workers": 1,
            "trainer.n_gpus_per_node": ranks,
        }
        return self.stack.optional_keys(entrypoint, values) | self.stack.required_keys(
            entrypoint, under("actor_rollout_ref.model", layout)
        )

    def one_step_keys(self, entrypoint: str, prompts: int, samples: int, response_length: int) -> Settings:
        """The stack's own dataset gives prompts that only name the scripted ones."""
        files = self.startup.question_files([f"@{number}@" for number in range(prompts)])
        trainer = {"total_training_steps": 1, "val_before_train": False, "test_freq": -1, "save_freq": -1}
        values = {
            **under("trainer", trainer),
            "trainer.resume_mode": "disable",
            "data.shuffle": False,
            "data.max_prompt_length": 32,
            "data.max_response_length": response_length,
        }
        if self.stack.takes_scripted_loop:
            values["actor_rollout_ref.rollout.agent.default_agent_loop"] = "scripted"
        group = self.stack.required_keys(entrypoint, {"actor_rollout_ref.rollout.n": samples})
        return self.startup.data_keys(files, prompts, entrypoint) | self.stack.optional_keys(entrypoint, values) | group

    @contextmanager
    def cluster(
        self,
        entrypoint: str,
        config: Any,
        sample: Any,
        dtype: str,
        log: Callable[[int, Mapping[str, Any]], None],
        syncs: bool = False,
    ) -> Iterator[Cluster]:
        """`log` gets the metrics that the stack reports."""
        tracking = self.stack.public("Tracking")
        to_the_loggers = getattr(tracking, method := self.stack.member(tracking, "log"))

        def log_here_too(own: Any, data: Any, step: int, **others: Any) -> None:
            log(step, data)
            to_the_loggers(own, data=data, step=step, **others)

        script = Script(
            sample,
            token_output=self.stack.token_output(),
            batch_type=self.stack.public("DataProto"),
            prompts_per_step=config.data.train_batch_size,
            gives_masks=self.stack.has("AgentLoopOutput"),
            names_experts=entrypoint != "sft" and config.actor_rollout_ref.rollout.get("enable_rollout_routing_replay"),
        )
        with (
            SAMPLER.patch(Script, current=script, create=True),
            local_cluster(self.stack, entrypoint, dtype, syncs) as cluster,
            tap(tracking, **{method: log_here_too}),
        ):
            yield cluster

    @contextmanager
    def after_each_merge(self, cluster: Cluster, visit: Callable[[Any], None]) -> Iterator[None]:
        """`visit` gets each row, as a mapping of tensors that it may write into, whenever results have joined it."""
        batch_type = self.stack.public("DataProto")
        union = getattr(batch_type, name := self.stack.member(batch_type, "union"))

        check, dropped = batch_type.__post_init__, {}

        def keep_entropy(batch: Any) -> None:
            """The trainer takes it out of a worker's answer before it merges that."""
            check(batch)
            if batch.batch is not None and "entropys" in batch.batch:
                dropped["entropys"] = batch.batch["entropys"]

        def union_and_visit(batch: Any, other: Any) -> Any:
            merged = union(batch, other)
            columns = {**dropped, **merged.batch} if merged.batch is not None else {}
            dropped.clear()
            for row in range(len(merged)) if "responses" in columns else ():
                visit({key: column[row] for key, column in columns.items()})
            return merged

        if cluster.queue:
            cluster.queue.after_put = lambda row: visit(row) if "responses" in row else None
        with tap(batch_type, __post_init__=keep_entropy, **{name: union_and_visit}):
            yield


def in_turn(episodes: Sequence[Sequence[Episode]], greedy: Sequence[Episode] = ()) -> Any:
    """A sampler that gives each prompt of `one_step_keys` its episodes, and its greedy one after those."""
    waiting = [list(group) for group in episodes]

    def sample(prompt: list[int], settings: Mapping[str, Any]) -> Episode:
        numbers = re.findall(rb"@(\d+)@", bytes(token for token in prompt if token < 256))
        if numbers and waiting[int(numbers[-1])] and settings["temperature"]:
            return waiting[int(numbers[-1])].pop(0)
        if numbers and greedy:
            return greedy[int(numbers[-1])]
        raise NotAdapted(REWRITTEN)

    return sample


def places_of(episodes: Sequence[Episode], tensors: Any) -> list[int]:
    """Which episode each row holds. A trainer reorders its batch."""
    places = []
    for row in tensors["responses"].unbind():
        matching = (place for place, e in enumerate(episodes) if row[: len(e.response)].tolist() == e.response)
        places.append(next(matching, -1))
    if sorted(places) != list(range(len(episodes))):
        raise NotAdapted(REWRITTEN)
    return places


def stop_at(prefix: str, log: Callable[[int, Mapping[str, Any]], None]) -> Callable[[int, Mapping[str, Any]], None]:
    def log_and_stop(step: int, metrics: Mapping[str, Any]) -> None:
        log(step, metrics)
        if any(key.startswith(prefix) for key in metrics):
            raise Stop

    return log_and_stop


def _sdpa_separates_packed_samples() -> bool:
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2])) >= (4, 54)
