"""The text between one sampled turn and the next, for any chat template.

A template renders whole conversations, and may rewrite earlier turns as it does. So the sampled turn is replaced by one
that ends in a sentinel, the conversation is rendered, and the text after the sentinel is cut where the sample ended.
"""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any
from uuid import uuid4

from jinja2 import TemplateError

from rlref.errors import UsageError, first_line
from rlref.tokens.messages import Message, media_parts
from rlref.tokens.vocabulary import Vocabulary

SENTINEL = f"s{uuid4().hex}s"  # Random, so that no tool's output can hold it.

Tools = Sequence[dict[str, Any]] | None
StandIn = Callable[[list[Message]], list[Message]]  # Shortens a history.
Render = Callable[[list[Message], bool, Tools], str]  # Messages, whether to add the generation prompt, tools.


class TemplateMismatch(UsageError):
    """With this template, appending to the stream cannot give what rendering the whole conversation gives."""

    @classmethod
    def between(cls, problem: str, stream: str, whole: str) -> "TemplateMismatch":
        start = max(len(os.path.commonprefix([stream, whole])) - 40, 0)
        stream, whole = (text[start : start + 160].replace(SENTINEL, "…") for text in (stream, whole))
        return cls(
            f"{problem}\n  the stream has:    {stream!r}\n  a full render has: {whole!r}\n"
            "Use a template that only appends, through the model config's custom_chat_template."
        )


class Seam:
    def __init__(self, render: Render, vocabulary: Vocabulary, stop_token_ids: Sequence[int]) -> None:
        self.render, self.vocabulary = render, vocabulary
        self.declared_stops = {vocabulary.control[token_id] for token_id in stop_token_ids}
        self._stand_ins: dict[object, StandIn | None] = {}
        self._closing_lengths: dict[bool, int] = {}

    def text(
        self, history: list[Message], context: list[Message], last_ids: list[int], tools: Tools, prompt: bool = True
    ) -> tuple[str, str]:
        """What follows the turn that ends `history` and whose last sampled ids are `last_ids`, up to the next turn.

        Returns the text just before it as well, for the tokenizer to continue from.
        """
        kind = (
            *dict.fromkeys(message["role"] for message in context),
            bool(history[-1].get("tool_calls")),
            bool(tools),
        )
        if kind not in self._stand_ins:
            self._stand_ins[kind] = self._check(history, context, tools)
        # Templates number images over the whole conversation, and processing one costs more than any render.
        if (stand_in := self._stand_ins[kind]) and not any(media_parts(context)):
            history, tools = stand_in(history), None
        _, tail, ends_in_call = self._split(history, context, tools, prompt)
        if ends_in_call not in self._closing_lengths:
            ending = self._split(history, [], tools, prompt=False)[1]
            self._closing_lengths[ends_in_call] = len(self.vocabulary.control_pattern.findall(ending))
        cut = self._cut(tail, last_ids, ends_in_call)
        return (self.vocabulary.control_pattern.findall(tail[:cut]) or ["x"])[-1], tail[cut:]

    def _split(
        self, history: list[Message], context: list[Message], tools: Tools, prompt: bool
    ) -> tuple[str, str, bool]:
        """The render before and after the end of `history`'s last turn, and whether that turn ends in a call."""
        problem = "it does not show the assistant's turn"
        for reply, ends_in_call in _with_sentinel(history[-1]):
            try:
                head, found, tail = self.render([*history[:-1], reply, *context], prompt, tools).rpartition(SENTINEL)
            except (TemplateError, TypeError) as error:
                problem = first_line(error)
                continue
            if found:
                return head, tail, ends_in_call
        roles = [message["role"] for message in context]
        raise TemplateMismatch(f"The chat template cannot render {roles} after an assistant turn: {problem}")

    def _check(self, history: list[Message], context: list[Message], tools: Tools) -> StandIn | None:
        """Refuse if the context changes the first prompt. Return the shortest stand-in that renders it right."""
        head, *_ = self._split(history, context, tools, prompt=True)
        opening = history[: _reply_indices(history)[0]]
        if opening:
            shown = os.path.commonprefix([self.render(opening, prompt, tools) for prompt in (True, False)])
            if not head.startswith(shown):
                problem = (
                    f"The chat template rewrites the first prompt once a {context[0]['role']} message is appended."
                )
                raise TemplateMismatch.between(problem, shown, head)
        # Two rounds further on, too: a template may count turns or calls.
        later = [*history, *context, history[-1], *context, history[-1]]
        # Only if `later` has a round of tool results can it show that leaving those out is safe.
        for stand_in in [*[_ends] * (context[0]["role"] == "tool"), _ends_and_first_results]:
            with suppress(TemplateMismatch):
                if all(
                    self._split(stand_in(turns), context, None, True)[1] == self._split(turns, context, tools, True)[1]
                    for turns in (history, later)
                ):
                    return stand_in
        return None

    @cached_property
    def _plain_ending(self) -> tuple[set[str], str | None]:
        """The stop tokens, and the token that closes a plain turn once it is history. GLM has no such token."""
        question, reply = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
        alone = self._split([question, reply], [], None, prompt=False)[1]
        followed = self._split([question, reply], [question], None, prompt=True)[1]
        marks = self.vocabulary.control_pattern.findall
        if shared := marks(os.path.commonprefix([alone, followed])):
            closer = next((mark for mark in shared if mark in self.declared_stops), shared[-1])
            return self.declared_stops | {closer}, closer
        # gpt-oss ends the last turn with <|return|>, and earlier ones with <|end|>.
        as_last, as_history = marks(alone)[:1], marks(followed)[:1]
        return self.declared_stops | set(as_last), as_history[0] if as_last and as_history else None

    @property
    def stops(self) -> set[str]:
        return self._plain_ending[0]

    def _cut(self, tail: str, last_ids: list[int], ends_in_call: bool) -> int:
        """How much of `tail` the sample stands for already."""
        stops, closer = self._plain_ending
        # The turn's own closing tokens and the one after them, which in GLM opens the next message and is a stop token.
        marks = list(
            itertools.islice(self.vocabulary.control_pattern.finditer(tail), self._closing_lengths[ends_in_call] + 1)
        )
        end = next((mark for mark in marks if mark[0] in stops or mark[0] == closer), None)
        sampled = self.vocabulary.decode(last_ids)
        last = sampled.rstrip()
        for mark in reversed(marks[: marks.index(end) + 1] if end else marks):
            if last.endswith(mark[0].rstrip()) or (mark[0] == closer and last.endswith(tuple(stops))):
                return mark.end() + len(os.path.commonprefix([sampled[len(last) :], tail[mark.end() :]]))
        # The turn was cut off, and the template closes it. A call that was parsed lacks only the stop token.
        if not ends_in_call or not marks:
            return 0
        return end.start() if end else marks[-1].start()


def _reply_indices(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def _ends(history: list[Message]) -> list[Message]:
    """The first prompt and the last turn."""
    return [*itertools.takewhile(lambda message: message["role"] != "assistant", history), history[-1]]


def _ends_and_first_results(history: list[Message]) -> list[Message]:
    """With the first round of tool results between them, which DeepSeek renders unlike later ones."""
    replies = (index for index, message in enumerate(history) if message["role"] == "assistant")
    first = start = next(replies)
    for end in replies:
        if history[start + 1]["role"] == "tool":
            return [*history[:first], *history[start:end], history[-1]]
        start = end
    return _ends(history)


def _with_sentinel(reply: Message) -> Iterator[tuple[Message, bool]]:
    """Forms of `reply` that end in the sentinel.

    Templates hide calls, hide content beside calls, or take only parts.
    """
    if calls := reply.get("tool_calls"):
        # Names and ids stay: results are labelled and ordered by them.
        content = [] if isinstance(reply.get("content"), list) else reply.get("content") and ""
        yield {**reply, "content": content, "tool_calls": [_call_with_sentinel(call) for call in calls]}, True
    forms: list[Any] = [SENTINEL, [{"type": "text", "text": SENTINEL}]]
    for content in reversed(forms) if isinstance(reply.get("content"), list) else forms:
        yield {**reply, "content": content}, False


def _call_with_sentinel(call: dict[str, Any]) -> dict[str, Any]:
    if "function" in call:
        return {**call, "function": _call_with_sentinel(call["function"])}
    as_text = isinstance(call.get("arguments"), str)
    return {**call, "arguments": f'{{"x": "{SENTINEL}"}}' if as_text else {"x": SENTINEL}}
