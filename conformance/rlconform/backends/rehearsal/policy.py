"""A scripted policy in the sampler's place. For each row it does well and badly in turn."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlconform.backends.journal import Journal
from rlconform.backends.rehearsal.rewards import REFUSED, SLOT
from rlconform.backends.rehearsal.rows import Row
from rlconform.backends.rehearsal.template import Template
from rlconform.protocol import NotAdapted
from rlconform.standins import tap

MOST_TURNS, MOST_LOGITS = 500, 250_000_000  # The latter of one prompt.
VALUES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


@dataclass
class Call:
    name: str
    ids: list[int]
    refusals: int  # Of the sandbox, until then.
    result: str | None = None  # All that the stack put after it, if it ran.


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _argument(schema: Mapping[str, Any], text: str) -> Any:
    kind = schema.get("type")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "array" and isinstance(schema.get("items"), Mapping):
        return [_argument(schema["items"], text)]
    return next(iter(schema.get("enum") or ()), schema.get("minimum", VALUES.get(str(kind), text)))


class Policy(Journal):
    is_scripted = True

    def __init__(
        self, template: Template, rows: dict[Row, str], responses: Callable[[Row], Any], stops: list[int]
    ) -> None:
        """`rows` has the question of each. `responses` gives a form, with a right and a wrong answer."""
        super().__init__(None, None)
        self.template, self.questions, self.responses, self.stops = template, rows, responses, stops
        self.tools: dict[str, Any] = {}  # As the stack has handed them to the template.
        self.calls, self.unwritten, self.turns = list[Call](), set[str](), Counter[Any]()
        self._log_prob = -math.ceil(math.log(len(template.tokenizer)))  # About the tiny model's.

    def __enter__(self) -> "Policy":
        import transformers

        super().__enter__()
        for owner in (transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin):
            self.enter_context(tap(owner, apply_chat_template=self._noting_tools(owner.apply_chat_template)))
        return self

    def _noting_tools(self, render: Callable[..., Any]) -> Callable[..., Any]:
        def note_and_render(*args: Any, **kwargs: Any) -> Any:
            schemas = [each for each in kwargs.get("tools") or () if isinstance(each, Mapping) and "function" in each]
            for schema in schemas:
                self.tools.setdefault(schema["function"]["name"], schema)
            return render(*args, **kwargs)

        return note_and_render

    def row_of(self, ids: list[int]) -> Row | None:
        text = _squeezed(self.template.tokenizer.decode(ids))
        found = [row for row, question in self.questions.items() if question and _squeezed(question) in text]
        return max(found, key=lambda row: len(self.questions[row]), default=None)

    def respond(self, ids: list[int], settings: Mapping[str, Any]) -> tuple[list[int], list[float]]:
        if len(self.answers) > MOST_TURNS:
            raise NotAdapted(f"the job makes no end after {MOST_TURNS} turns")
        if len(ids) * len(self.template.tokenizer) > MOST_LOGITS:
            raise NotAdapted(f"the logits of a prompt of {len(ids):,} tokens take too much memory")
        row = self.row_of(ids) or next(iter(self.questions))
        form, (right, wrong) = self.responses(row)
        does_well, turn = self._follows_a_call(ids), None
        if not does_well:
            self.turns[key := (row, settings.get("temperature"))] += 1
            does_well = (self.turns[key] + list(self.questions).index(row)) % 2 == 1
            turn = self._call(right) if does_well else None
        # The wrong one is longer, as real samples differ. verl misreads a vision model's batch of equal lengths.
        text = self.template.as_sampled(form.replace(SLOT, right if does_well else f"{wrong} or so"))
        turn = turn or [*self.template.encode(text), self.stops[0]]
        turn = turn[: self.template.job.size("data.max_response_length")]
        log_probs = [self._log_prob + token % 16 / 64 for token in turn]
        self.answers.append({"context": list(ids), "ids": turn, "log_probs": log_probs})
        return list(turn), list(log_probs)

    def _call(self, text: str) -> list[int] | None:
        """Of the tool that has had the fewest."""
        made = Counter(call.name for call in self.calls)
        if not (names := [name for name in self.tools if name not in self.unwritten]):
            return None
        schema = self.tools[name := min(names, key=made.__getitem__)]
        parameters = schema["function"].get("parameters") or {}
        wanted = {
            key: each
            for key, each in parameters.get("properties", {}).items()
            if key in parameters.get("required", [key])
        }
        ids = self.template.call(schema, {key: _argument(each, text[:40]) for key, each in wanted.items()}, self.stops)
        if ids:
            self.calls.append(Call(name, ids, len(REFUSED)))
        else:
            self.unwritten.add(name)
        return ids

    def _follows_a_call(self, ids: list[int]) -> bool:
        decode = self.template.tokenizer.decode
        context, follows = decode(ids), False
        for call in self.calls:
            _, found, rest = context.rpartition(decode(call.ids[:-1]).strip()[-80:])
            if found:
                call.result, follows = call.result or rest, True
        return follows
