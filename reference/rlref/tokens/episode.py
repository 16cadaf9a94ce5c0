"""The tool-calling loop, for one conversation. The sampler stays outside, so that it can batch many of them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from rlref.background import in_a_thread, result_of
from rlref.config.schema import MultiTurnConfig
from rlref.errors import ConfigError
from rlref.tokens.builder import ContinuousTokenBuilder, Features
from rlref.tokens.calls import TOOL_PARSERS, Call, find_calls
from rlref.tokens.messages import Message
from rlref.tokens.tools import KEYS, Toolbox, run_call


def _round(turn: int, calls: list[Call], results: list[Any]) -> tuple[Message, list[Message]]:
    """The message that makes the calls, and those that answer them."""
    made, answers = [], []
    for index, (call, result) in enumerate(zip(calls, results, strict=True)):
        call_id = f"call{turn:03}{index:02}"  # Mistral demands nine characters.
        made.append({"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
        answers.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return {"role": "assistant", "content": "", "tool_calls": made}, answers


def rehearse(builder: ContinuousTokenBuilder, messages: list[Message], tools: Toolbox) -> None:
    """Append one made-up round, so that a template which no stream can follow is refused before training."""
    reply, answers = _round(1, [Call(next(iter(tools)), {})], ["result"])
    history, schemas = [*messages, reply], [tool.schema for tool in tools.values()]
    builder.merge_context_tokens(history, history + answers, builder.stop_token_ids[:1], tools=schemas)


def check_format(builder: ContinuousTokenBuilder, tools: Toolbox, chosen: str) -> None:
    """A model writes a call as its template does. One whose template writes none is left to its prompt."""
    question, call = [{"role": "user", "content": "?"}], Call(next(iter(tools)), {"argument": "text"})
    schemas = [tool.schema for tool in tools.values()]
    with suppress(TemplateError, TypeError):
        prompt = builder.render(question, True, schemas)
        whole = builder.render([*question, _round(1, [call], [""])[0]], False, schemas)
        written = builder.split_reply(prompt, whole)[1]
        fitting = [name for name in TOOL_PARSERS if list(find_calls(written, name, tools)) == [call]]
        if call.name in written and chosen not in fitting:
            fix = f"Set it to {fitting[0]}" if fitting else "No format does: use a custom_chat_template"
            raise ConfigError(f"{KEYS}.format", f"{chosen} does not parse the template's own call, {written!r}. {fix}.")


@dataclass
class Episode:
    """Until it is `done`: sample at most `room` tokens after `ids`, and pass them to `add_sample`."""

    builder: ContinuousTokenBuilder
    messages: list[Message]
    ids: list[int]  # The first prompt, and in time the response.
    features: Features
    response_length: int  # The budget, for sampled tokens and tool results together.
    tools: Toolbox = field(default_factory=dict)
    limits: MultiTurnConfig = field(default_factory=MultiTurnConfig)

    mask: list[int] = field(default_factory=list)  # Over the response: 1 where sampled.
    log_probs: list[float] = field(default_factory=list)
    turns: int = 0
    done: bool = False
    tool_rewards: list[float] = field(default_factory=list)
    calls: int = 0
    failures: list[str] = field(default_factory=list)  # For each call that was `invalid`, or `failed` in its tool.

    @property
    def room(self) -> int:
        return self.response_length - len(self.mask)

    @property
    def prompt_ids(self) -> list[int]:
        return self.ids[: len(self.ids) - len(self.mask)]

    @property
    def response_ids(self) -> list[int]:
        return self.ids[len(self.ids) - len(self.mask) :]

    def add_sample(self, ids: Sequence[int], log_probs: Sequence[float]) -> None:
        ids, log_probs = list(ids[: self.room]), list(log_probs[: self.room])
        self._extend(self.builder.merge_assistant_tokens(self.ids, ids), log_probs)
        self.turns += 1
        limits, text = self.limits, self.builder.tokenizer.decode(ids) if self.tools else ""
        calls = list(find_calls(text, limits.format, self.tools))[: limits.max_parallel_calls]
        last = self.turns == limits.max_assistant_turns or self.turns - 1 == limits.max_user_turns
        self.done = last or not calls or not self.room or not self._answer(calls)

    def _answer(self, calls: list[Call]) -> bool:
        """Append the results, unless they would leave no room for a reply. Half an image cannot be trained on."""
        running = [in_a_thread(run_call, call, self.tools, self.failures) for call in calls]
        results, self.calls = [result_of(future) for future in running], self.calls + len(calls)
        reply, answers = _round(self.turns, calls, [self._content(*result) for result in results])
        history = [*self.messages, reply]
        features, schemas = dict(self.features), [tool.schema for tool in self.tools.values()]
        merged = self.builder.merge_context_tokens(
            history, history + answers, self.ids, tools=schemas, mm_inputs_out=features
        )
        if merged.appended_token_count >= self.room:
            return False
        self._extend(merged, None)
        self.messages, self.features = history + answers, features
        return True

    def _content(self, text: str, images: list[Any]) -> Any:
        limit, side = self.limits.max_tool_response_length, self.limits.tool_response_truncate_side
        if len(text) > limit:
            head = {"left": 0, "middle": limit // 2, "right": limit}[side]
            text = f"{text[:head]}[…]{text[len(text) - (limit - head) :]}"
        if not images:
            return text
        if not self.builder.supports_multimodal():
            raise ValueError("A tool returned an image, but the model has no processor. Use a vision model.")
        return [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]

    def _extend(self, merged: Any, log_probs: list[float] | None) -> None:
        self.mask, aligned = self.builder.align_response_metadata(
            merged, self.mask, self.log_probs, assistant_logprobs=log_probs
        )
        self.ids, self.log_probs = merged.token_ids, aligned or []
