"""The reference's builder, tool loop and datasets."""

import functools
from typing import Any

from rlconform.backends.scripted import run_tool, walk, write_files
from rlconform.backends.verl_like.checkout import Part
from rlconform.oracles.media import summarise, with_pictures
from rlconform.protocol.request import Settings
from rlconform.protocol.tokens import Call, Episode, Message, Sampled, StoredRows, Stream, ToolSchema
from rlconform.standins import SAMPLER, TOOLS


class Tokens(Part):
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
        loaded = self.stack.model_config(model)
        builder = self.stack.public("create_continuous_token_builder")(
            loaded.tokenizer,
            hf_model_type=model_type,
            processor=loaded.processor if vision else None,
            chat_template_kwargs=template_arguments,
            stop_token_ids=stop_token_ids,
        )
        return walk(builder, **conversation, rewritten=rewritten, later_features=True)

    def parse_calls(self, model: str, format: str, text: str, tools: list[ToolSchema]) -> list[Call]:
        from rlref.tokens.calls import find_calls
        from rlref.tokens.tools import FunctionTool

        toolbox = {schema["function"]["name"]: FunctionTool(print, schema) for schema in tools}
        found = find_calls(text, format, toolbox)
        return [{"name": call.name, "arguments": call.arguments} for call in found if not call.malformed]

    def rollout(
        self,
        model: str,
        tools: list[ToolSchema],
        samples: list[Sampled],
        config: Settings,
        prompts: list[Any] | None = None,
        files: list[StoredRows] | None = None,
    ) -> list[Episode]:
        from rlref.config import PPOConfig, omega_conf_to_dataclass
        from rlref.data import create_rl_dataset, rl_dataset
        from rlref.tokens.tools import FunctionTool
        from rlref.training import rollout

        composed, loaded, seen = self.stack.config("v1", config), self.stack.model_config(model), []
        settings = omega_conf_to_dataclass(composed, PPOConfig)
        names = [schema["function"]["name"] for schema in tools]
        toolbox = {
            name: FunctionTool(functools.partial(run_tool, name), schema)
            for name, schema in zip(names, tools, strict=True)
        }

        def generate(requests: Any, *_: Any) -> Any:
            SAMPLER.use()
            seen.append(requests[0].ids)
            return [tuple(samples[len(seen) - 1].values())]

        with (
            TOOLS.patch(rollout, load_tools=lambda *_, **__: toolbox),
            TOOLS.patch(rl_dataset, load_tools=lambda *_, **__: toolbox),
        ):
            items = [{"raw_prompt": with_pictures(prompt)} for prompt in prompts or ()]
            if files:
                data = composed.data
                items = create_rl_dataset(
                    write_files(files), data, loaded.tokenizer, loaded.processor, True, data.train_max_samples
                )
            run = rollout.Rollout(settings, loaded, generate)
        episodes: list[Episode] = []
        for index in range(len(items)):
            seen = []
            ((episode,),) = run({"": items[index]}, settings.actor_rollout_ref.rollout)
            episodes.append(
                {
                    "prompt": episode.prompt_ids,
                    "response": episode.response_ids,
                    "mask": episode.mask,
                    "log_probs": episode.log_probs,
                    "features": summarise(episode.features),
                    "sampler_saw": seen,
                }
            )
        return episodes
