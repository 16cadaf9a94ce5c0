"""The job's own tokenizer and chat template, and how a policy that follows them writes."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from rlconform.backends.rehearsal.job import UserJob
from rlconform.backends.verl_like.checkout import model_keys
from rlconform.protocol.rehearsal import ShownEpisode

QUESTION = [{"role": "user", "content": "What is it?"}]
OPENING, CLOSING = "<think>", "</think>"


class Template:
    def __init__(self, job: UserJob, tokenizer: Any, processor: Any, tools: list[Any]) -> None:
        """`tools` are those that each prompt describes."""
        self.job, self.tokenizer, self.tools = job, tokenizer, tools
        self.renderer = processor if getattr(processor, "chat_template", None) else tokenizer
        self.options = job["data.apply_chat_template_kwargs"] or {}
        (self.custom_key,) = model_keys(job.entrypoint, {"custom_chat_template": None})
        if custom := job[self.custom_key]:  # Some trainers apply it only in their workers.
            self.options = {"chat_template": custom, **self.options}

    def render(self, messages: Any, prompt: bool = True, tools: Any = None) -> str:
        options = {"tools": tools or self.tools or None, **self.options}
        return self.renderer.apply_chat_template(
            list(messages), add_generation_prompt=prompt, tokenize=False, **options
        )

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def length(self, messages: Any) -> int | None:
        """Without its images. None for a row that the dataset has to mend first."""
        with suppress(Exception):
            return len(self.encode(self.render(messages, prompt=not self.job.is_sft)))
        return None

    @cached_property
    def ending(self) -> str:
        """Of a prompt."""
        with suppress(Exception):
            return self.render(QUESTION).rstrip()
        return ""

    def as_sampled(self, response: str) -> str:
        """Without what the prompt has already said of a thought."""
        if self.ending.endswith(OPENING):
            return response.removeprefix(OPENING).lstrip()
        return response.rpartition(CLOSING)[2].lstrip() if self.ending.endswith(CLOSING) else response

    def as_scored(self, response: str) -> str:
        """Without its special tokens. A tokenizer that changes other text has a finding of its own."""
        ids = self.encode(text := self.as_sampled(response))
        return self.tokenizer.decode(ids, skip_special_tokens=True) if self.tokenizer.decode(ids) == text else text

    def shown(self, where: str, ids: list[int], mask: list[int], score: float | None = None) -> ShownEpisode:
        """The mask may leave out the prompt."""
        tokens, start = list[str](), 0
        for end in range(1, len(ids) + 1):  # A letter of several tokens goes with the last.
            text = self.tokenizer.decode(ids[start:end])
            is_partial = text.endswith("\ufffd") and end - start < 4
            tokens.append("" if is_partial else text)
            start = start if is_partial else end
        return {"row": where, "tokens": tokens, "mask": [0] * (len(ids) - len(mask)) + mask, "score": score}

    def call(self, schema: Any, arguments: dict[str, Any], stops: list[int]) -> list[int] | None:
        """A turn that calls the tool, up to its stop token. None if the template cannot write one."""
        name = schema["function"]["name"]
        call = {"type": "function", "id": "call00000", "function": {"name": name, "arguments": arguments}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            prompt = self.encode(self.render(QUESTION, tools=[schema]))
            whole = self.encode(self.render([*QUESTION, turn], prompt=False, tools=[schema]))
        except Exception:
            return None
        shared = next((place for place, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
        ids = whole[shared:]
        end = next((place + 1 for place, token in enumerate(ids) if token in stops), None)
        return (ids[:end] if end else [*ids, stops[0]]) if name in self.tokenizer.decode(ids[:end]) else None
