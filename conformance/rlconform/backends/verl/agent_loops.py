"""Agent loops as a user writes them, from verl's documented interface alone."""

from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput


class Smallest(AgentLoopBase):
    """It gives only the fields that have no default."""

    async def sample(self, sampling_params: dict[str, Any], raw_prompt: Any) -> tuple[dict[str, Any], Any]:
        text = self.tokenizer.apply_chat_template(list(raw_prompt), add_generation_prompt=True, tokenize=False)
        prompt = self.tokenizer.encode(text)
        output = await self.server_manager.generate(uuid4().hex, prompt_ids=prompt, sampling_params=sampling_params)
        ids = list(output.token_ids)
        return {"prompt_ids": prompt, "response_ids": ids, "response_mask": [1] * len(ids), "metrics": {}}, output

    async def run(self, sampling_params: dict[str, Any], raw_prompt: Any, **_: Any) -> Any:
        fields, _output = await self.sample(sampling_params, raw_prompt)
        return AgentLoopOutput(**fields)


class Scoring(Smallest):
    """It gives every field for text, and the length of its response as its own score."""

    async def run(self, sampling_params: dict[str, Any], raw_prompt: Any, **_: Any) -> Any:
        fields, output = await self.sample(sampling_params, raw_prompt)
        fields |= {"response_logprobs": output.log_probs, "num_turns": 2, "reward_score": len(output.token_ids)}
        return AgentLoopOutput(**fields, extra_fields={**getattr(output, "extra_fields", {}), "mine": "x"})
