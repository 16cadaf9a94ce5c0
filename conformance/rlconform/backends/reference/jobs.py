"""The reference's whole jobs, its scorers and its batch type."""

from contextlib import nullcontext
from typing import Any
from unittest import mock

from rlconform.backends.journal import HeldWeights, Journal
from rlconform.backends.reference.training import ReferenceTraining
from rlconform.backends.scripted import tool_config
from rlconform.backends.verl_like.jobs import Jobs
from rlconform.protocol.jobs import Rearranged
from rlconform.protocol.offers import Offers
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR, ROLLOUT
from rlconform.protocol.tokens import ToolSchema
from rlconform.recording.reference import trained_rows
from rlconform.standins import SAMPLER, tap


class ReferenceJobs(ReferenceTraining, Jobs):
    def job_offers(self) -> Offers:
        from rlref.data.scorers import BUILT_IN
        from rlref.tokens.calls import TOOL_PARSERS

        return {
            "reward_managers": ["naive", "dapo"],
            "data_sources": [name.replace("*", "") for name in BUILT_IN],
            "tool_formats": list(TOOL_PARSERS),
            "sync_routes": ["colocated"],
            "inference_engines": [],
            "engines": ["vllm"],
            "exporters": ["saver"],
            "batch_operations": ["Batch.select"],
            "features": ["own sampler"],
        }

    def job_keys(self, entrypoint: str, model: str, sync: str | None, exporter: str | None) -> Settings:
        if "vllm" not in self.adapter.engines:
            return {}
        if self.stack.device == "cpu":
            return {f"{ROLLOUT}.vllm_on_cpu": True}
        return {f"{ROLLOUT}.name": "vllm", f"{ACTOR}.fsdp_config.dtype": "bfloat16"}

    def tool_keys(self, entrypoint: str, tools: list[ToolSchema]) -> Settings:
        file = tool_config("rlconform.backends.reference.tools.ScriptedTool", tools)
        return {"actor_rollout_ref.rollout.multi_turn.tool_config_path": file}

    def journaled_run(self, entrypoint: str, config: Any, journal: Journal, sync: str | None) -> None:
        from rlref.training import ppo, vllm_sampler, worker

        update, ask_vllm = ppo.PPOLoop._update, vllm_sampler.VllmSampler.__call__

        def ask_and_note(sampler: Any, requests: Any, *others: Any) -> Any:
            journal.dtype = str(sampler.actor.dtype).removeprefix("torch.")
            for request, answer in zip(requests, answers := ask_vllm(sampler, requests, *others), strict=True):
                journal.answered(list(request.ids), list(answer[0]), list(answer[1]))
            return answers

        def sample(model: Any, requests: Any, sampling: Any, stop_ids: Any) -> Any:
            if journal.held:
                _hold(journal.held, model)
            return [journal.respond(request.ids, vars(sampling)) for request in requests]

        def record_and_update(loop: Any, role: str, settings: Any, loss: Any, batch: Any) -> Any:
            if role == "actor":
                journal.trains_on(trained_rows(loop, batch))
            return update(loop, role, settings, loss, batch)

        with (
            SAMPLER.patch(worker, sample=sample) if journal.is_scripted else nullcontext(),
            tap(ppo.PPOLoop, _update=record_and_update),
            tap(vllm_sampler.VllmSampler, __call__=ask_and_note),
        ):
            self._run(entrypoint, config, journal)

    def score_answer(self, data_source: str, response: str, ground_truth: Any) -> float:
        from rlref.config import PPOConfig
        from rlref.training.reward import RewardManager

        settings = self.stack.once(
            "settings", lambda: self.stack.public("omega_conf_to_dataclass")(self.stack.unset("v1"), PPOConfig)
        )
        manager = RewardManager(settings, mock.Mock(decode=lambda *_, **__: response))
        return manager({"data_source": data_source, "reward_model": {"ground_truth": ground_truth}}, [])["score"]

    def rearrange(self, container: str, name: str, argument: Any, rows: list[dict[str, Any]]) -> Rearranged:
        """It selects tensors alone. The objects stay in its samples, under the same numbers."""
        import torch

        from rlref.training.batch import Batch, Sample

        batch = Batch([Sample([], [], [1]) for _ in rows], torch.device("cpu"))
        batch |= {key: torch.tensor([row[key] for row in rows]) for key in ("tokens", "positions")}
        batch["row"] = torch.arange(len(rows))

        def read(columns: Any) -> list[dict[str, Any]]:
            fields = zip(columns["row"].tolist(), columns["tokens"], columns["positions"], strict=True)
            return [rows[row] | {"tokens": tokens, "positions": positions} for row, tokens, positions in fields]

        return {"batches": [read(batch.select(argument))], "input_afterwards": read(batch)}


def _hold(held: HeldWeights, model: Any) -> None:
    """The sampler runs the model that it is given, with peft's layers in it if there are any."""
    tensors = model.state_dict()
    held.clear_cache()
    held.load((name, tensor) for name, tensor in tensors.items() if ".lora_" not in name)
    if adapter := {
        f"base_model.model.{name.replace('.default', '')}": tensors[name] for name in tensors if ".lora_" in name
    }:
        held.load_adapter(adapter.items(), model.peft_config["default"])
