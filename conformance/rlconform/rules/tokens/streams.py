"""Building one conversation's stream on both sides, and showing where two streams part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

from rlconform.errors import Deviation
from rlconform.protocol import Unsupported
from rlconform.protocol.tokens import BuildTokens, Message, Sampled, Stream
from rlconform.rules.tokens.conversations import TOOLS, with_names
from rlconform.rules.tokens.templates import Subject
from rlconform.testing import Backend, Oracle
from rlconform.testing.compare import first_difference

FULL_RENDER = "The chat template's own render of the whole conversation"


def log_probs_of(turn: int, ids: Sequence[int]) -> list[float]:
    """Each is exact in float32, and no two are equal."""
    return [-(turn + 1) - place / 1024 for place in range(len(ids))]


def sampled(turn: int, ids: list[int]) -> Sampled:
    return {"ids": ids, "log_probs": log_probs_of(turn, ids)}


@dataclass
class Expected:
    """The oracle's answer for one conversation."""

    oracle: Oracle
    subject: Subject
    messages: list[Message]
    options: dict[str, Any]
    prompt: list[int]
    turns: list[dict[str, Any]]
    features: dict[str, Any]
    stop_token_ids: list[int]
    rewrites_the_prompt: bool

    @classmethod
    def of(
        cls, oracle: Oracle, subject: Subject, messages: list[Message], ending: str = "stop", **options: Any
    ) -> "Expected":
        if any(message.get("tool_calls") for message in messages):
            options = {"tools": TOOLS, **options}
        where = {"path": subject.path, "vision": subject.vision}
        ask = partial(oracle.call, "template.stream", **where, messages=with_names(messages), ending=ending)
        answer = ask(options=options)
        if "unrenderable" in answer and "unrenderable" not in ask(options={"tools": TOOLS, **options}):
            options = {"tools": TOOLS, **options}  # Some templates are for tool use alone.
            answer = ask(options=options)
        if "unrenderable" in answer:
            raise Unsupported(f"the template cannot render this conversation: {answer['unrenderable']}")
        # The stack gets the form that the template takes, but not the names that the oracle was told.
        pairs = zip(answer.pop("messages"), messages, strict=True)
        given = [{key: value for key, value in form.items() if key in original} for form, original in pairs]
        return cls(oracle, subject, given, options, **answer)

    @property
    def ids(self) -> list[int]:
        return self.prompt + [token for turn in self.turns for token in turn["sampled"] + turn["context"]]

    @property
    def mask(self) -> list[int]:
        return [bit for turn in self.turns for bit in [1] * len(turn["sampled"]) + [0] * len(turn["context"])]

    @property
    def request(self) -> BuildTokens:
        return BuildTokens(
            model=self.subject.path,
            model_type=self.subject.model_type,
            vision=self.subject.vision,
            messages=self.messages,
            tools=self.options.get("tools"),
            template_arguments={key: value for key, value in self.options.items() if key != "tools"},
            samples=[sampled(number, turn["sampled"]) for number, turn in enumerate(self.turns)],
            stop_token_ids=self.stop_token_ids,
        )

    def build(self, backend: Backend) -> Stream:
        """No stream can follow a template that rewrites the first prompt, and a stack may say so."""
        if not self.rewrites_the_prompt:
            return backend.call(self.request)
        opening = list(takewhile(lambda message: message["role"] != "assistant", self.messages))
        control = replace(self.request, messages=opening, samples=[])
        reply = backend.attempt(self.request, control=control, cause="rewrit|append|prefix")
        if reply.refusal:
            raise Unsupported("the template rewrites the first prompt, and the stack refuses it")
        return reply.answer

    def expect_stream(self, built: Stream) -> None:
        sides = (self.ids, self.mask), (built["ids"], built["mask"])
        expect_ids(self.oracle, self.subject.path, "stream", *sides)


def expect_ids(oracle: Oracle, path: str, what: str, *sides: tuple[list[int], list[int]]) -> None:
    """Each side, the right one first, is ids and a mask over their end. A difference is shown as text."""
    (right, _), (seen, _) = sides
    if right == seen:
        return
    place = first_difference(right, seen)
    start, exhibit = max(place - 60, 0), {}
    for side, (ids, mask) in zip(("expected", "observed"), sides, strict=True):
        shown = slice(start, place + 60)
        exhibit[side] = {
            "tokens": oracle.call("template.spell", path=path, ids=ids[shown]),
            "mask": ([0] * (len(ids) - len(mask)) + mask)[shown],
        }
    near = slice(max(place - start - 8, 0), place - start + 12)
    expected, observed = (side["tokens"][near] for side in exhibit.values())
    joiner = "|" if "".join(expected) == "".join(observed) else ""
    exhibit["first_difference"] = place - start  # type: ignore[assignment]
    raise Deviation(
        f"wrong {what}, first at token {place}", joiner.join(expected), joiner.join(observed), {"exhibit": exhibit}
    )


def find(part: list[int], whole: list[int], start: int = 0) -> int:
    """Where `part` first lies in `whole`, or -1."""
    return next(
        (place for place in range(start, len(whole) - len(part) + 1) if whole[place : place + len(part)] == part), -1
    )
