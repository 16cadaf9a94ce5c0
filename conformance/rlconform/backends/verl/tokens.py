"""verl's builder, agent loops and datasets."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

from rlconform.backends.intercept import arguments_for, takes
from rlconform.backends.keys import under
from rlconform.backends.scripted import tool_config, walk, write_files
from rlconform.backends.verl.checkout import VerlCheckout
from rlconform.backends.verl.entrypoints import ABOUT_A_ROW, VerlPart
from rlconform.backends.verl.servers import ScriptedServer
from rlconform.backends.verl_like.checkout import model_keys
from rlconform.oracles.media import summarise, with_pictures
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.request import Settings
from rlconform.protocol.tokens import Call, Episode, Message, Sampled, StoredRows, Stream, ToolSchema
from rlconform.resources import LLAMA
from rlconform.standins import SAMPLER
from rlconform.standins.actors import Actor, in_process, ray_in_process, submit

# verl 0.9.0 is told a family, not a model_type.
FAMILIES = {
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35",
    "qwen3": "qwen3",
    "glm4_moe": "glm47",
    "gpt_oss": "gptoss",
    "gemma4": "gemma4",
}
VERSIONS = ("min_global_steps", "max_global_steps")
RESUMING_CLIENT = "FullyAsyncLLMServerClient"


def media_keys(stack: VerlCheckout, model: str) -> Settings:
    """verl asks its users to repeat the processor's patch size here."""
    processor = stack.model_config(model).processor
    size = getattr(getattr(processor, "image_processor", None), "patch_size", None)
    if size not in (None, 14):
        return stack.required_keys("v0", {"data.image_patch_size": size})
    return {}


def tool_keys(stack: VerlCheckout, entrypoint: str, tools: list[ToolSchema]) -> Settings:
    file = tool_config("rlconform.backends.verl.tools.ScriptedTool", tools)
    keys = under("actor_rollout_ref.rollout.multi_turn", {"enable": True, "tool_config_path": file})
    return keys | stack.optional_keys(entrypoint, {"actor_rollout_ref.rollout.agent.default_agent_loop": "tool_agent"})


class Tokens(VerlPart):
    def parse_calls(self, model: str, format: str, text: str, tools: list[ToolSchema]) -> list[Call]:
        tokenizer = self.stack.model_config(model).tokenizer
        extract = self.stack.public("ToolParser").get_tool_parser(format, tokenizer).extract_tool_calls
        try:
            schemas = [self.stack.public("OpenAIFunctionToolSchema").model_validate(schema) for schema in tools]
        except ValueError:
            raise Unsupported("the stack refuses a tool with such a schema") from None
        ids = tokenizer.encode(text, add_special_tokens=False)
        _, calls = submit(extract, ids, *([schemas] if takes(extract, "tools") else [])).result()
        found: list[Call] = []
        for call in calls:
            with suppress(ValueError):  # The loop answers such a call with an error.
                found.append({"name": call.name, "arguments": json.loads(call.arguments)})
        return found

    def build_tokens(
        self,
        model: str,
        model_type: str,
        vision: bool,
        template_arguments: Settings,
        stop_token_ids: list[int],
        rewritten: list[Message] | None = None,
        **conversation: Any,
    ) -> Stream:
        create, loaded = self.stack.public("create_continuous_token_builder"), self.stack.model_config(model)
        choice = {"hf_model_type": model_type, "processor": loaded.processor if vision else None}
        if not takes(create, "hf_model_type"):
            if any(isinstance(message["content"], list) for message in conversation["messages"]):
                raise Unsupported("the stack's Continuous Token builders take only text")
            choice = {"model_family": FAMILIES.get(model_type, "default")}
        builder = create(loaded.tokenizer, chat_template_kwargs=template_arguments, **choice)
        return walk(builder, **conversation, rewritten=rewritten, later_features=False)

    def rollout(
        self,
        model: str,
        tools: list[ToolSchema],
        samples: list[Sampled],
        config: Settings,
        prompts: list[Any] | None = None,
        files: list[StoredRows] | None = None,
        interruptions: list[int] | None = None,
        routing: bool = False,
    ) -> list[Episode]:
        def plain_rollout() -> None:
            question = [{"role": "user", "content": "?"}]
            stored = [{"format": "parquet", "rows": [{"prompt": question, "data_source": "any"}]}]
            given = {"files": stored} if files else {"prompts": [question]}
            self.rollout(LLAMA, [], [{"ids": [48], "log_probs": [-1.0]}], {}, **given)

        with self.stack.require_control_passes(f"a rollout of {'stored rows' if files else 'a prompt'}", plain_rollout):
            server = ScriptedServer(samples, interruptions, routing)
            return self._rollout(model, tools, server, config, prompts, files)

    def _rollout(
        self, model: str, tools: Any, server: ScriptedServer, config: Any, prompts: Any, files: Any
    ) -> list[Any]:
        in_a_loop = self.stack.can.agent_loop
        if not in_a_loop and not files:
            self.stack.public("AgentLoopWorker")
        reward = {"path": str(Path(__file__).with_name("reward.py")), "name": "no_reward"}
        own = under("reward.custom_reward_function", reward) | {"actor_rollout_ref.rollout.calculate_log_probs": True}
        values = self.stack.optional_keys("v0", own) | media_keys(self.stack, model) | model_keys("v0", {"path": model})
        if tools:
            values |= tool_keys(self.stack, "v0", tools)
        if files:
            if any(file["format"] == "jsonl" for file in files) and not self.stack.can.json_lines:
                raise Unsupported("the stack has no reader of JSON Lines")
            composed = self.stack.config("v0", values | self.startup.data_keys(write_files(files), 1) | config)
            trainer = self.startup.trainer("v0", composed)
            dataset = getattr(trainer, self.stack.member(trainer, "train_dataset"))
            items = [dataset[index] for index in range(len(dataset))]
            if not in_a_loop:
                return self._prompts_of(items, tools)
        else:
            has_parts = any(isinstance(message["content"], list) for prompt in prompts for message in prompt)
            if has_parts and "multi_modal_data" not in self.stack.public("AgentLoopOutput").model_fields:
                raise Unsupported("the stack has no images in its agent loops")
            composed = self.stack.config("v0", values | config)
            items = [{"raw_prompt": with_pictures(prompt)} for prompt in prompts]
        named = {"agent_name": "tool_agent"} if tools else {}
        server.token_output = self.stack.public("TokenOutput") if self.stack.has("TokenOutput") else None
        with ray_in_process(), SAMPLER.patch(asyncio, sleep=mock.AsyncMock()):  # A client waits to resume.
            return submit(self._episodes, composed, [ABOUT_A_ROW | named | item for item in items], server).result()

    def _prompts_of(self, items: list[dict[str, Any]], tools: Any) -> list[dict[str, Any]]:
        """Without an agent loop, the sampler gets the dataset's own ids."""
        if tools:
            raise NotAdapted("the stack leaves a prompt's tools to its inference engine")
        return [{"prompt": item["input_ids"][item["attention_mask"].bool()].tolist()} for item in items]

    def _agent_loop_worker(self, config: Any, server: ScriptedServer) -> Any:
        """With verl's own client and load balancer above the server."""
        from omegaconf import OmegaConf

        worker_class = in_process(self.stack.public("AgentLoopWorker"))
        for loop in self.stack.public("AgentLoopBase").__subclasses__():
            if hasattr(loop, "_class_initialized"):  # Up to verl 0.6, a loop keeps the first config that it sees.
                loop._class_initialized = False
        available = {"config": config, "servers": [("scripted", server)], "server_handles": [server]}
        if self.stack.has("GlobalRequestLoadBalancer"):
            balancer = in_process(self.stack.public("GlobalRequestLoadBalancer"))
            servers = {"servers": {"scripted": server}, "server_actor_ids": ["scripted"]}
            available["load_balancer_handle"] = Actor(balancer, (), arguments_for(balancer, servers, "rollout"))
        if server.interruptions is not None:  # Some clients ask the config of the asynchronous trainer.
            OmegaConf.update(config, "async_training.partial_rollout", True, force_add=True)
        if self.stack.has("LLMServerClient"):
            client = self.stack.public("LLMServerClient" if server.interruptions is None else RESUMING_CLIENT)
            named = available | {"servers": {"scripted": server}}
            available["llm_client"] = client(**arguments_for(client, named, "rollout"))
        return worker_class(**arguments_for(worker_class, available, "rollout"))

    async def _episodes(self, config: Any, items: list[dict[str, Any]], server: ScriptedServer) -> list[dict[str, Any]]:
        import torch

        worker, episodes = self._agent_loop_worker(config, server), []
        for item in items:
            server.restart()
            columns = self.stack.public("collate_fn")([{"dummy_tensor": torch.zeros(1), **item}])
            output = await worker.generate_sequences(self.stack.public("DataProto").from_single_dict(columns))
            tensors, width = output.batch[0], output.batch["prompts"].shape[1]
            in_prompt = tensors["attention_mask"][:width].bool()
            in_response = tensors["attention_mask"][width:].bool()
            log_probs = tensors.get("rollout_log_probs", torch.zeros(len(in_response)))
            routing = tensors.get("routed_experts", None)
            own_forms = [
                key for key in [*tensors.keys(), *output.non_tensor_batch] if key.startswith("routed_experts_")
            ]
            if server.routing and routing is None and own_forms:
                raise NotAdapted(
                    f"the stack keeps its experts in a form of its own, `{own_forms[0]}`: override `rollout`"
                )
            episodes.append(
                {
                    "prompt": tensors["prompts"][in_prompt].tolist(),
                    "response": tensors["responses"][in_response].tolist(),
                    "mask": tensors["response_mask"][in_response | tensors["response_mask"].bool()].tolist(),
                    "log_probs": log_probs[in_response].tolist() if server.token_output else None,
                    "features": summarise(output.non_tensor_batch.get("multi_modal_inputs", [{}])[0] or {}),
                    "sampler_saw": server.seen,
                    "tokens_sampled": server.total,
                    "routing": None if routing is None else routing[tensors["attention_mask"].bool(), 0, 0].tolist(),
                    "versions": [output.non_tensor_batch.get(key, [None])[0] for key in VERSIONS],
                }
            )
        return episodes
