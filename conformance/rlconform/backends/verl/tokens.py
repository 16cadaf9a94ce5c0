"""verl's builder, agent loops and datasets."""

import asyncio
import inspect
import json
import types
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

from rlconform.backends.adapter import Unsupported
from rlconform.backends.intercept import find
from rlconform.backends.verl.entrypoints import Entrypoints, in_process
from rlconform.backends.verl_like import model_keys

# verl 0.9.0 is told a family, not a model_type.
FAMILIES = {
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35",
    "qwen3": "qwen3",
    "glm4_moe": "glm47",
    "gpt_oss": "gptoss",
    "gemma4": "gemma4",
}


def token_output(**fields: Any) -> Any:
    return find("sampler output", "verl.workers.rollout.replica:TokenOutput")(**fields)


class ScriptedSampler:
    """In place of the client of the inference servers."""

    def __init__(self, samples: list[dict[str, Any]]) -> None:
        self.samples, self.seen = samples, list[list[int]]()

    async def generate(self, request_id: str, *, prompt_ids: list[int], **_: Any) -> Any:
        self.seen.append(list(prompt_ids))
        sample = self.samples[len(self.seen) - 1]
        return token_output(token_ids=sample["ids"], log_probs=sample["log_probs"])


class Tokens(Entrypoints):
    def data_keys(self, model: str) -> dict[str, Any]:
        """verl asks its users to repeat the processor's patch size here."""
        processor = self.model_config(model).processor
        size = getattr(getattr(processor, "image_processor", None), "patch_size", None)
        return {"data.image_patch_size": size} if size else {}

    def build_tokens(
        self,
        model: str,
        model_type: str,
        vision: bool,
        template_arguments: dict[str, Any],
        stop_token_ids: list[int],
        rewritten: list[dict[str, Any]] | None = None,
        **conversation: Any,
    ) -> dict[str, Any]:
        from rlconform.backends.scripted import walk

        create, loaded = self.public("create_continuous_token_builder"), self.model_config(model)
        choice = {"hf_model_type": model_type, "processor": loaded.processor if vision else None}
        if "hf_model_type" not in inspect.signature(create).parameters:
            if any(isinstance(message["content"], list) for message in conversation["messages"]):
                raise Unsupported("the stack's Continuous Token builders take only text")
            choice = {"model_family": FAMILIES.get(model_type, "default")}
        builder = create(loaded.tokenizer, chat_template_kwargs=template_arguments, **choice)
        return walk(builder, **conversation, rewritten=rewritten, later_features=False)

    def rollout(
        self,
        model: str,
        tools: list[dict[str, Any]],
        samples: list[dict[str, Any]],
        config: dict[str, Any],
        prompts: list[Any] | None = None,
        files: list[dict[str, Any]] | None = None,
    ) -> list[dict[str, Any]]:
        from rlconform.backends.scripted import write_files
        from rlconform.oracles.media import with_pictures

        rollout = {"rollout.calculate_log_probs": True, **(_tool_keys(tools) if tools else {})}
        values = {f"actor_rollout_ref.{key}": value for key, value in rollout.items()} | self.data_keys(model)
        values |= {"data.filter_overlong_prompts_workers": None} | model_keys("v0", {"path": model})
        composed, loaded = self.config("v0", values | config), self.model_config(model)
        items: Any = [{"raw_prompt": with_pictures(prompt)} for prompt in prompts or ()]
        if files:
            create = find(
                "RL dataset", "verl.trainer.ppo.utils:create_rl_dataset", "verl.trainer.main_ppo:create_rl_dataset"
            )
            limit = composed.data.train_max_samples
            items = create(write_files(files), composed.data, loaded.tokenizer, loaded.processor, max_samples=limit)
        return asyncio.run(
            self._episodes(composed, [items[index] for index in range(len(items))], ScriptedSampler(samples))
        )

    async def _episodes(
        self, config: Any, items: list[dict[str, Any]], sampler: ScriptedSampler
    ) -> list[dict[str, Any]]:
        import torch

        from rlconform.oracles.media import summarise

        loops = find("agent loop", "verl.experimental.agent_loop.agent_loop")
        collate = find("collate_fn", "verl.utils.dataset.rl_dataset:collate_fn")
        worker_class, episodes = in_process(loops.AgentLoopWorker), []
        if "llm_client" in inspect.signature(worker_class).parameters:
            worker = worker_class(config, sampler)
        else:
            with mock.patch.object(loops, "AsyncLLMServerManager", return_value=sampler):
                worker = worker_class(config, [], types.SimpleNamespace())
        for item in items:
            sampler.seen = []
            batch = find("DataProto", "verl:DataProto").from_single_dict(
                collate([{"dummy_tensor": torch.zeros(1), **item}])
            )
            output = await worker.generate_sequences(batch)
            tensors, width = output.batch[0], output.batch["prompts"].shape[1]
            in_prompt = tensors["attention_mask"][:width].bool()
            in_response = tensors["attention_mask"][width:].bool()
            log_probs = tensors.get("rollout_log_probs", torch.zeros(len(in_response)))
            episodes.append(
                {
                    "prompt": tensors["prompts"][in_prompt].tolist(),
                    "response": tensors["responses"][in_response].tolist(),
                    "mask": tensors["response_mask"][in_response | tensors["response_mask"].bool()].tolist(),
                    "log_probs": log_probs[in_response].tolist(),
                    "features": summarise(output.non_tensor_batch.get("multi_modal_inputs", [{}])[0] or {}),
                    "sampler_saw": sampler.seen,
                }
            )
        return episodes


def _tool_keys(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    tool = {"class_name": "rlconform.backends.verl.tools.ScriptedTool", "config": {"type": "native"}}
    text = json.dumps({"tools": [{**tool, "tool_schema": schema} for schema in schemas]})
    (file := Path(f"tools-{zlib.crc32(text.encode())}.yaml").absolute()).write_text(text)
    return {
        "rollout.multi_turn.enable": True,
        "rollout.multi_turn.tool_config_path": str(file),
        "rollout.agent.default_agent_loop": "tool_agent",
    }
