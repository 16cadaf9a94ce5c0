"""The text between one sampled turn and the next, for any chat template.

A template renders whole conversations, and may rewrite earlier turns as it does. So the sampled turn is replaced by one
that ends in a sentinel, the conversation is rendered, and the text after the sentinel is cut where the sample ended.
"""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any
from uuid import uuid4

from jinja2 import TemplateError

from rlref.errors import UsageError, first_line
from rlref.tokens.messages import Message, calls_in, media_parts, with_arguments
from rlref.tokens.vocabulary import Vocabulary

SENTINEL = f"s{uuid4().hex}s"  # Random, so that no tool's output can hold it.
SHORT_HISTORY = 16  # Messages after the first prompt. Up to here, every message is rendered.
FINDINGS_KEPT = 100_000
OTHER_TEMPLATE = "Use a template that only appends, through the model config's custom_chat_template."
ANY_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}},
}

Tools = Sequence[dict[str, Any]] | None
StandIn = Callable[[list[Message]], list[Message]]  # Shortens a history, which is then rendered without the tools.
Render = Callable[[list[Message], bool, Tools], str]  # Messages, whether to add the generation prompt, tools.


class TemplateMismatch(UsageError):
    """With this template, appending to the stream cannot give what rendering the whole conversation gives."""

    @classmethod
    def between(cls, problem: str, stream: str, whole: str) -> "TemplateMismatch":
        start = max(len(os.path.commonprefix([stream, whole])) - 40, 0)
        stream, whole = (text[start : start + 160].replace(SENTINEL, "…") for text in (stream, whole))
        return cls(f"{problem}\n  the stream has:    {stream!r}\n  a full render has: {whole!r}\n{OTHER_TEMPLATE}")


class Seam:
    def __init__(self, render: Render, vocabulary: Vocabulary, stop_token_ids: Sequence[int]) -> None:
        self.render, self.vocabulary = render, vocabulary
        self.declared_stops = {vocabulary.control[token_id] for token_id in stop_token_ids}
        self._findings: dict[int, tuple[StandIn | None, int]] = {}
        self._tools: tuple[Tools, int] = None, 0  # The latest, and their hash.

    def text(
        self, history: list[Message], context: list[Message], last_ids: list[int], tools: Tools, prompt: bool = True
    ) -> tuple[str, str]:
        """What follows the turn that ends `history` and whose last sampled ids are `last_ids`, up to the next turn.

        Returns the text just before it as well, for the tokenizer to continue from.
        """
        stand_in, closing_length = self._findings_for(history, context, tools)
        # Templates number images over the whole conversation, and processing one costs more than any render.
        if stand_in and not any(media_parts(context)):
            history, tools = stand_in(history), None
        _, tail, ends_in_call = self._split(history, context, tools, prompt)
        cut = self._cut(tail, last_ids, ends_in_call, closing_length)
        return (self.vocabulary.control_pattern.findall(tail[:cut]) or ["x"])[-1], tail[cut:]

    def _findings_for(self, history: list[Message], context: list[Message], tools: Tools) -> tuple[StandIn | None, int]:
        """They are kept for one first prompt with its tools, so that a row never depends on another."""
        opening = _ends(history)[:-1]
        is_long = len(history) - len(opening) > SHORT_HISTORY
        called = [call.get("name") for call in calls_in(history[-1:])]
        if tools != self._tools[0]:  # Comparing them takes a tenth of the time that spelling them out does.
            self._tools = deepcopy(tools), hash(repr(tools))
        key = hash(repr((opening, self._tools[1], [message["role"] for message in context], called, is_long)))
        if key not in self._findings:
            if len(self._findings) >= FINDINGS_KEPT:
                self._findings.clear()
            self._findings[key] = self._examine(history, context, tools, is_long)
        return self._findings[key]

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

    def _examine(
        self, history: list[Message], context: list[Message], tools: Tools, is_long: bool
    ) -> tuple[StandIn | None, int]:
        """Refuse a template that changes the first prompt, or that hides the context.

        Returns the shortest stand-in that renders the history right, and the number of control tokens that end it.
        """
        head, tail, _ = self._split(history, context, tools, prompt=True)
        if opening := _ends(history)[:-1]:
            prompted, plain = (self.render(opening, prompt, tools) for prompt in (True, False))
            shown = os.path.commonprefix([prompted, plain])
            if prompted == plain:  # It always adds its generation prompt, which history need not keep.
                marked = self.render([*opening[:-1], with_text(opening[-1], SENTINEL)], True, tools)
                shown = shown.removesuffix(marked.rpartition(SENTINEL)[2])
            if not head.startswith(shown):
                role = context[0]["role"]
                problem = f"The chat template rewrites the first prompt once a {role} message is appended."
                raise TemplateMismatch.between(problem, shown, head)
        for place, message in enumerate(context):
            other = [*context[:place], with_text(message, "?" + SENTINEL[1:]), *context[place + 1 :]]
            if message["role"] != "assistant" and self._split(history, other, tools, prompt=True)[1] == tail:
                raise TemplateMismatch(f"The chat template leaves out a {message['role']} message. {OTHER_TEMPLATE}")
        closing_length = len(self.vocabulary.control_pattern.findall(self._split(history, [], tools, prompt=False)[1]))
        for stand_in in (_ends, _ends_and_first_results) if is_long else (list.copy,):
            with suppress(TemplateMismatch):
                if self._split(stand_in(history), context, None, prompt=True)[1] == tail:
                    return stand_in, closing_length
        return None, closing_length

    @cached_property
    def _plain_ending(self) -> tuple[set[str], str | None]:
        """The stop tokens, and the token that closes a plain turn once it is history. GLM has no such token."""
        question, reply = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}

        def endings(tools: Tools) -> list[str]:
            return [self._split([question, reply], more, tools, prompt=bool(more))[1] for more in ([], [question])]

        try:
            alone, followed = endings(None)
        except TemplateMismatch:  # Some templates are for tool use alone.
            alone, followed = endings([ANY_TOOL])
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

    def _cut(self, tail: str, last_ids: list[int], ends_in_call: bool, closing_length: int) -> int:
        """How much of `tail` the sample stands for already."""
        stops, closer = self._plain_ending
        # The turn's own closing tokens and the one after them, which in GLM opens the next message and is a stop token.
        marks = list(itertools.islice(self.vocabulary.control_pattern.finditer(tail), closing_length + 1))
        end = next((mark for mark in marks if mark[0] in stops or mark[0] == closer), None)
        sampled = self.vocabulary.decode_boundary(tuple(last_ids))
        last = sampled.rstrip()
        for mark in reversed(marks[: marks.index(end) + 1] if end else marks):
            if last.endswith(mark[0].rstrip()) or (mark[0] == closer and last.endswith(tuple(stops))):
                return mark.end() + len(os.path.commonprefix([sampled[len(last) :], tail[mark.end() :]]))
        # The turn was cut off, and the template closes it. A call that was parsed lacks only the stop token.
        if not ends_in_call or not marks:
            return 0
        return end.start() if end else marks[-1].start()


def with_text(message: Message, text: str) -> Message:
    in_parts = isinstance(message.get("content"), list)
    return {**message, "content": [{"type": "text", "text": text}] if in_parts else text}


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
    if reply.get("tool_calls"):
        # Names and ids stay: results are labelled and ordered by them.
        content = [] if isinstance(reply.get("content"), list) else reply.get("content") and ""
        yield with_arguments([{**reply, "content": content}], lambda _: {"x": SENTINEL})[0], True
    forms: list[Any] = [SENTINEL, [{"type": "text", "text": SENTINEL}]]
    for content in reversed(forms) if isinstance(reply.get("content"), list) else forms:
        yield {**reply, "content": content}, False
