"""The token stream of a conversation. One algorithm serves every family: see `seam`."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

from jinja2 import TemplateError

from rlref.errors import UsageError
from rlref.tokens.messages import Message, calls_in, map_text, with_arguments, with_tool_names
from rlref.tokens.seam import Seam, TemplateMismatch, Tools
from rlref.tokens.vocabulary import ESCAPE, Vocabulary

ROLES = frozenset({"system", "user", "assistant", "tool"})

Features = dict[str, Any]  # What a processor gives beside the ids, such as `pixel_values`.


@dataclass(frozen=True)
class MergeResult:
    token_ids: list[int]  # The whole stream.
    appended_token_count: int
    kind: Literal["assistant", "context"] = "context"
    # verl's builders repair a boundary through these two. Ours appends what is missing, and removes nothing.
    inserted_token_ids: list[int] = field(default_factory=list)
    removed_prefix_token_count: int = 0


class ContinuousTokenBuilder:
    """Holds no conversation, so that one builder serves many at once.

    The stop tokens are the tokenizer's end of sequence, the template's closing token, and those in `stop_token_ids` and
    `stop_tokens`. With `escape_tool_output`, a control token in a tool's output is encoded as plain text.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        chat_template_kwargs: dict[str, Any] | None = None,
        allowed_append_roles: Iterable[str] | None = None,
        stop_token_ids: Iterable[int] | int | None = None,
        stop_tokens: Iterable[str] = (),
        escape_tool_output: bool = True,
    ) -> None:
        self.tokenizer = tokenizer
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        self.allowed_append_roles = ROLES if allowed_append_roles is None else frozenset(allowed_append_roles)
        self.escape_tool_output = escape_tool_output
        self._given_stop_ids = [stop_token_ids] if isinstance(stop_token_ids, int) else list(stop_token_ids or ())
        self._given_stop_tokens = list(stop_tokens)

    @classmethod
    def supports_multimodal(cls) -> bool:
        return False

    def build_initial_tokens(
        self,
        messages: Sequence[Message],
        *,
        tools: Tools = None,
        images: Sequence[Any] | None = None,
        videos: Sequence[Any] | None = None,
        audios: Sequence[Any] | None = None,
        mm_inputs_out: Features | None = None,
    ) -> list[int]:
        """The first prompt, tokenized as the template gives it. Media that are not given are read from the messages."""
        given = {"image": images, "video": videos, "audio": audios}
        return self._encode(self.render(list(messages), True, tools), messages, mm_inputs_out, given)

    def merge_assistant_tokens(
        self, runtime_token_ids: Sequence[int], assistant_token_ids: Sequence[int]
    ) -> MergeResult:
        return MergeResult([*runtime_token_ids, *assistant_token_ids], len(assistant_token_ids), "assistant")

    def merge_context_tokens(
        self,
        previous_messages: Sequence[Message],
        updated_messages: Sequence[Message],
        runtime_token_ids: Sequence[int],
        *,
        tools: Tools = None,
        mm_inputs_out: Features | None = None,
    ) -> MergeResult:
        """Append the messages that follow the sampled turn, and the next generation prompt.

        The features of their media are appended to `mm_inputs_out`.
        """
        history, context = list(previous_messages), list(updated_messages[len(previous_messages) :])
        self._check_append(history, list(updated_messages[: len(history)]), context)
        ids = []
        if context:
            prepared = self._prepared(history, context)
            anchor, text = self._seam.text(history, prepared, list(runtime_token_ids[-3:]), tools)
            ids = self._continue(anchor, text, context, mm_inputs_out)
        return MergeResult([*runtime_token_ids, *ids], len(ids))

    def align_response_metadata(
        self,
        merge_result: MergeResult,
        response_mask: Sequence[int],
        response_logprobs: Sequence[float] | None = None,
        *,
        assistant_logprobs: Sequence[float] | None = None,
    ) -> tuple[list[int], list[float] | None]:
        """Extend the mask and the log-probabilities as `merge_result` extended the stream."""
        sampled, count = merge_result.kind == "assistant", merge_result.appended_token_count
        kept = len(response_mask) - merge_result.removed_prefix_token_count
        inserted = len(merge_result.inserted_token_ids)
        mask = [*response_mask[:kept], *[0] * inserted, *[int(sampled)] * count]
        if response_logprobs is None:
            if assistant_logprobs is not None:
                raise UsageError("assistant_logprobs needs response_logprobs to extend. Pass [] at the first turn.")
            return mask, None
        added = list(assistant_logprobs or ()) if sampled else [0.0] * count
        if len(added) != count:
            raise UsageError(f"assistant_logprobs has {len(added)} values for {count} sampled tokens.")
        return mask, [*response_logprobs[:kept], *[0.0] * inserted, *added]

    def build_conversation(
        self, messages: Sequence[Message], *, tools: Tools = None, mm_inputs_out: Features | None = None
    ) -> tuple[list[int], list[int]]:
        """The ids and the mask that a rollout would have, had it sampled each assistant message. For SFT."""
        ids: list[int] = []
        mask: list[int] = []
        start, anchor, ending = 0, "", ""
        for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            history, context = list(messages[:start]), list(messages[start : index + 1])
            if history:
                context = self._prepared(history, context)
                anchor, prompt = self._seam.text(history, context[:-1], ids[-3:], tools)
                _, whole = self._seam.text(history, context, ids[-3:], tools, prompt=False)
            else:
                prompt = self.render(context[:-1], True, tools)
                whole = self.render(context, False, tools)
            prompt, reply, ending = self.split_reply(prompt, whole)
            if any(call.get("name", "") not in reply for call in calls_in(context[-1:])):
                raise TemplateMismatch(f"The chat template leaves out a tool call of message {index}. Use another.")
            context_ids = self._continue(anchor, prompt, context[:-1], mm_inputs_out)
            reply_ids = self._continue("x", reply, context[-1:], mm_inputs_out)
            # In GLM, a turn is ended by sampling the token that opens the next message.
            unended = bool(ids) and ids[-1] not in self.stop_token_ids
            opens = unended and bool(context_ids) and context_ids[0] in self.stop_token_ids
            ids += context_ids + reply_ids
            mask += [1] * opens + [0] * (len(context_ids) - opens) + [1] * len(reply_ids)
            start = index + 1
        ending_ids = self._continue("x", ending, [], None)
        return ids + ending_ids, mask + [0] * len(ending_ids)

    def split_reply(self, prompt: str, whole: str) -> tuple[str, str, str]:
        """`whole` in three: what it shares with `prompt`, the reply through its stop token, and what follows."""
        start = len(os.path.commonprefix([prompt, whole]))
        marks = [mark for mark in self.vocabulary.control_pattern.finditer(whole) if mark.end() > start]
        start = min([start, *(mark.start() for mark in marks[:1])])
        stops = [mark.end() for mark in marks if mark[0] in self._seam.stops]
        # A reply may quote a stop token, and Phi-3 prints a second one after its own.
        end = stops[-1] if stops else len(whole)
        while len(stops) > 1 and self.vocabulary.control_pattern.fullmatch(whole[stops[-2] : end].strip()):
            end = stops[-2]
            stops.pop()
        return whole[:start], whole[start:end], whole[end:]

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """What a sampler should stop on."""
        try:
            stops = self._seam.stops
        except TemplateMismatch:  # A template that shows only the question still serves a single turn.
            stops = self._seam.declared_stops
        return sorted(token_id for token_id, text in self.vocabulary.control.items() if text in stops)

    @cached_property
    def _declared_stop_ids(self) -> list[int]:
        named = (self.tokenizer.get_added_vocab().get(token) for token in self._given_stop_tokens)
        return [i for i in (self.tokenizer.eos_token_id, *self._given_stop_ids, *named) if i is not None]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        template = self.chat_template_kwargs.get("chat_template") or self._renderer.chat_template
        return Vocabulary(self.tokenizer, str(template), self._declared_stop_ids)

    @cached_property
    def _seam(self) -> Seam:
        return Seam(self.render, self.vocabulary, self._declared_stop_ids)

    @property
    def _renderer(self) -> Any:
        return self.tokenizer

    def render(self, messages: list[Message], prompt: bool, tools: Tools) -> str:
        options = {**self.chat_template_kwargs, **({"tools": list(tools)} if tools else {})}
        render = partial(self._renderer.apply_chat_template, tokenize=False, add_generation_prompt=prompt, **options)
        as_objects = with_arguments(messages, _as_object)
        # Most templates take a call's arguments as an object. The others fail on one, or print it as Python does.
        if not (arguments := [call.get("arguments") for call in calls_in(as_objects)]):
            return render(messages)
        with suppress(TemplateError, TypeError):
            text = render(as_objects)
            if not any(isinstance(value, dict) and value and str(value) in text for value in arguments):
                return text
        return render(with_arguments(messages, _as_text))

    def _encode(
        self, text: str, messages: Sequence[Message], features: Features | None, given: dict[str, Any] | None = None
    ) -> list[int]:
        """Without a processor, media stay as the template's placeholders."""
        return self.vocabulary.encode(text)

    def _continue(self, anchor: str, text: str, messages: Sequence[Message], features: Features | None) -> list[int]:
        """The ids that `text` has after `anchor`."""
        # Any control token serves as an anchor that merges with nothing.
        if anchor and self.vocabulary.after(anchor, self.vocabulary.encode_boundary(anchor + text[:16])) is None:
            anchor = next(iter(self.vocabulary.control.values()))
        ids = self.vocabulary.after(anchor, self._encode(anchor + text, messages, features)) or []
        return self.vocabulary.unescape(ids) if ESCAPE in text else ids

    def _prepared(self, history: list[Message], context: list[Message]) -> list[Message]:
        return [self._escaped(message) for message in with_tool_names(history[-1], context)]

    def _escaped(self, message: Message) -> Message:
        if message["role"] != "tool" or not self.escape_tool_output:
            return message
        untrusted = (key for key in ("content", "name") if key in message)
        return {**message, **{key: map_text(message[key], self.vocabulary.escape) for key in untrusted}}

    def _check_append(self, history: list[Message], kept: list[Message], context: list[Message]) -> None:
        if not _equal(kept, history):
            pairs = enumerate(zip(history, kept, strict=False))
            place = next((index for index, pair in pairs if not _equal(*pair)), len(kept))
            problem = f"Messages must be append-only, but message {place} was changed or removed."
            raise UsageError(f"{problem} Start a new stream.")
        for message in context:
            if (role := message.get("role")) not in self.allowed_append_roles:
                raise UsageError(f"Cannot append role {role!r}. Use one of {sorted(self.allowed_append_roles)}.")
        if context and (not history or history[-1]["role"] != "assistant" or context[-1]["role"] == "assistant"):
            raise UsageError(
                "Context goes between two assistant turns: previous_messages must end with the sampled one, and "
                "updated_messages must not end with another. Append all messages up to the next turn in one call."
            )


def _as_object(arguments: Any) -> Any:
    with suppress(ValueError):
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    return arguments


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _equal(left: Any, right: Any) -> bool:
    """Also for copies of messages that hold arrays, which `==` cannot compare."""
    try:
        return bool(left == right)
    except (ValueError, RuntimeError):
        if hasattr(left, "shape"):
            return left.shape == right.shape and bool((left == right).all())
        if isinstance(left, dict):
            return left.keys() == right.keys() and all(_equal(left[key], right[key]) for key in left)
        return len(left) == len(right) and all(map(_equal, left, right))
