"""verl's whole jobs, its model merger and its scorers."""

import json
import shutil
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rlconform.backends.journal import Journal
from rlconform.backends.keys import under
from rlconform.backends.verl.cluster import emptied
from rlconform.backends.verl.samplers import Episode
from rlconform.backends.verl.teachers import of_any_ids, scripted_teacher
from rlconform.backends.verl.tokens import media_keys, tool_keys
from rlconform.backends.verl.training import VerlTraining, require_a_log
from rlconform.backends.verl.vllm import vllm_keys, watching_vllm
from rlconform.backends.verl_like.jobs import Jobs
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.jobs import Job
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR, ROLLOUT
from rlconform.protocol.tokens import ToolSchema
from rlconform.recording.rows import of_verl
from rlconform.standins import StandIn, tap

NO_REWARD_MODEL = StandIn("no reward model", "its servers are not started, and a user's function scores")
MERGER = "verl.model_merger.__main__"


class VerlJobs(VerlTraining, Jobs):
    @property
    def takes_any_prompt(self) -> bool:  # type: ignore[override]
        return "sampling" in self.adapter.own

    def tool_keys(self, entrypoint: str, tools: list[ToolSchema]) -> Settings:
        return tool_keys(self.stack, entrypoint, tools)

    def job_keys(self, entrypoint: str, model: str, sync: str | None, exporter: str | None) -> Settings:
        keys = self.stack.optional_keys(entrypoint, {"actor_rollout_ref.rollout.calculate_log_probs": True})
        if Path(model, "preprocessor_config.json").exists():
            self._require_architecture("actor", model)
            keys |= media_keys(self.stack, model)
        if sync and not self.stack.can.weight_sync:
            raise NotAdapted("the stack has no `rollout_mode` in its workers, where the adapter follows its weights")
        if "vllm" in self.adapter.engines:
            keys |= vllm_keys(self.stack, entrypoint)
        if sync == "apart":
            from rlconform.backends.verl.sync import WIRE

            keys["actor_rollout_ref.rollout.checkpoint_engine.backend"] = WIRE
        if exporter == "saver":
            keys |= self.stack.optional_keys(
                entrypoint, {"actor_rollout_ref.actor.checkpoint.save_contents": ["model", "hf_model"]}
            )
        return keys

    def function_tool_keys(self, entrypoint: str, source: str) -> Settings:
        loop = {"actor_rollout_ref.rollout.agent.default_agent_loop": "tool_agent"}
        return super().function_tool_keys(entrypoint, source) | loop

    def agent_loop_keys(self, entrypoint: str, name: str) -> Settings:
        file = Path(f"loop-{name}.yaml").absolute()
        file.write_text(f"- {{name: {name}, _target_: rlconform.backends.verl.agent_loops.{name.title()}}}")
        keys = {"agent.agent_loop_config_path": str(file), "agent.default_agent_loop": name}
        return under("actor_rollout_ref.rollout", keys | {"calculate_log_probs": name != "smallest"})

    def run_job(self, entrypoint: str, **request: Any) -> Job:
        if "samples" not in request and "vllm" not in self.adapter.engines:
            raise Unsupported("the stack has no sampler of its own")
        if not self.stack.can.reward_mappings:
            raise Unsupported("the stack has no reward that returns a mapping, as a job's does")
        if request.get("tools") and not self.stack.can.agent_loop:
            raise NotAdapted("the stack leaves a prompt's tools to its inference engine")
        uses_verls_loops = any(map(request.get, ("tools", "function_tools", "agent_loop")))
        if uses_verls_loops and self.adapter.entrypoint and self.steps.has_its_own_loop(entrypoint):
            raise Unsupported("the project has a rollout of its own, in the place of verl's agent loops and tools")
        with self.stack.require_control_passes(
            f"a run of its {entrypoint} trainer", lambda: self.plain_run(entrypoint)
        ):
            return super().run_job(entrypoint, **request | {"config": self._counted_in_steps(request)})

    def _counted_in_steps(self, request: Mapping[str, Any]) -> Settings:
        """A project may count no epochs, or count them wrongly. That has a rule of its own, and costs no other job."""
        config = request["config"]
        if not self.adapter.entrypoint:
            return config
        epochs = config["trainer.total_epochs"]
        steps = epochs * (len(request["rows"]) // config["data.train_batch_size"])
        if self.stack.own_prompts:  # Its batch has another size than the request's, and its groups are its own.
            config = config | {f"{ROLLOUT}.n": 1, f"{ACTOR}.ppo_mini_batch_size": 4}
            config[f"{ACTOR}.entropy_coeff"] = 0.5  # The weights move even if no scripted sample earns anything.
        return {"trainer.total_training_steps": steps, **config, "trainer.total_epochs": epochs + 1}

    def journaled_run(self, entrypoint: str, config: Any, journal: Journal, sync: str | None, main: Any = None) -> None:
        """`main` is a user's module, in place of the entrypoint's."""
        from rlconform.backends.verl.sync import syncing

        def sample(prompt: list[int], settings: Mapping[str, Any]) -> Episode:
            response, log_probs = journal.respond(prompt, settings)
            return Episode(prompt, response, [1] * len(response), log_probs=log_probs)

        def record(role: str, tensors: Any) -> None:
            if role == "actor":
                journal.trains_on(of_verl(tensors))

        manager, real = "RewardModelManager", "vllm" in self.adapter.engines
        distils = config.get("distillation", {}).get("enabled") and self.stack.has("MultiTeacherModelManager")
        with (
            self.steps.cluster(entrypoint, config, sample, "float32", journal.log, syncs=bool(sync) or real) as cluster,
            syncing(self.stack, sync, journal.held) if sync and journal.held else nullcontext(),
            watching_vllm(self.stack, journal) if real else nullcontext(),
            scripted_teacher(self.stack, of_any_ids) if distils else nullcontext(),
            emptied(NO_REWARD_MODEL, self.stack.public(manager)) if self.stack.has(manager) else nullcontext(),
        ):
            cluster.before_update = record
            self.startup.run_main(entrypoint, config, main)
        require_a_log(journal)

    def export(self, exporter: str, checkpoint: Path, trusted: bool) -> Path:
        if exporter == "saver":
            if not self.stack.can.saves_hf_model:  # The first releases save nothing else.
                return checkpoint.parent / "actor" / checkpoint.name
            return _with_its_base(next(checkpoint.glob("actor/*/huggingface"), checkpoint / "actor/huggingface"))
        target = checkpoint.with_name("merged")
        command = ["merge", "--backend", "fsdp", "--local_dir", str(checkpoint / "actor"), "--target_dir", str(target)]
        if trusted:
            command.append("--trust-remote-code")
        with tap(sys, argv=["model_merger", *command]):
            self.stack.public(MERGER).main()
        return target

    def score_answer(self, data_source: str, response: str, ground_truth: Any) -> float:
        if self.stack.has("default_compute_score") or self.stack.has("_default_compute_score"):
            name = "default_compute_score" if self.stack.has("default_compute_score") else "_default_compute_score"
            result = self.stack.public(name)(data_source, response, ground_truth)
        else:
            result = self.stack.public("_select_rm_score_fn")(data_source)(response, ground_truth)
        return float(result["score"] if isinstance(result, dict) else result)


def _with_its_base(export: Path) -> Path:
    """With LoRA, Megatron's is the adapter alone, which names the checkpoint that it goes on."""
    if not (config := export / "adapter/adapter_config.json").exists():
        return export
    both = shutil.copytree(
        json.loads(config.read_bytes())["base_model_name_or_path"], export.with_name("with-its-base")
    )
    (both / "lora_adapter").symlink_to(config.parent)
    return both
