"""A generated job is an entrypoint and a set of choices. Its id spells them, and so means the same everywhere.

A choice is a config key with a value, as in `data.shuffle=true`, or one of the suite's features, as in `rows=nested`.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from rlconform.protocol.request import Settings
from rlconform.rules.sweep.features import FEATURES, feature_of
from rlconform.testing.catalog import RULES, Case

GENERATED, PLAIN = "sweep.job", "plain"
ENTRYPOINTS = ("v1", "v0", "sft")
CHOICE = re.compile(r"[\w.-]+(=[\w.+-]+)?")


def setting(key: str, value: Any) -> str:
    """A list has `+` between its items, and after a single one."""
    words = [
        each if isinstance(each, str) else json.dumps(each) for each in (value if isinstance(value, list) else [value])
    ]
    return f"{key}={'+'.join(words)}{'+' * (isinstance(value, list) and len(value) < 2)}"


def _value_of(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return [_value_of(item) for item in text.split("+") if item] if "+" in text else text


def name_of(choice: str) -> str:
    """A job has one choice of each name."""
    return choice.partition("=")[0]


def is_a_setting(choice: str) -> bool:
    return "." in name_of(choice)


class Job(NamedTuple):
    entrypoint: str
    choices: frozenset[str] = frozenset()

    @classmethod
    def named(cls, case_id: str) -> "Job":
        entrypoint, _, spelled = case_id.removeprefix(f"{GENERATED}/").partition("/")
        job = cls(entrypoint, frozenset(spelled.split(",")) - {PLAIN})
        if not re.fullmatch(r"[\w-]+", entrypoint) or not all(map(CHOICE.fullmatch, job.choices)):
            raise ValueError(f"write {GENERATED}/, a trainer such as v1, a slash, and KEY=VALUE,KEY=VALUE")
        if unknown := [each for each in job.choices if not (feature_of(each) or (is_a_setting(each) and "=" in each))]:
            raise ValueError(f"{unknown[0]} is no SECTION.KEY=VALUE, and none of {', '.join(FEATURES)}")
        if not job.with_([]):
            raise ValueError("it has two choices of one name")
        if job.case.id != case_id:
            raise ValueError(f"that job's is {job.case.id}")
        return job

    @property
    def case(self) -> Case:
        params = {"entrypoint": self.entrypoint, "choices": ",".join(sorted(self.choices)) or PLAIN}
        return Case(RULES[GENERATED], params, "sweep", "must")

    @property
    def kind(self) -> str:
        """A trainer that the suite has no word for is run as SFT is."""
        return self.entrypoint if self.entrypoint in ENTRYPOINTS else "sft"

    @property
    def settings(self) -> Settings:
        pairs = (choice.partition("=") for choice in sorted(self.choices) if is_a_setting(choice))
        return {key: _value_of(text) for key, _, text in pairs}

    @property
    def features(self) -> list[str]:
        return sorted(choice for choice in self.choices if not is_a_setting(choice))

    @property
    def root(self) -> "Job":
        """The plainest job on its trainer and its engine."""
        return self.only(choice for choice in self.choices if name_of(choice) == "on")

    @property
    def made_up_model(self) -> "Job | None":
        """The plainest job on its model, if that is none of the fixtures."""
        models = [each for each in self.choices if name_of(each) == "model" and each not in FEATURES]
        return self.root.with_(models) if models else None

    def only(self, choices: Iterable[str]) -> "Job":
        return Job(self.entrypoint, frozenset(choices))

    def with_(self, choices: Iterable[str]) -> "Job | None":
        """None if it has another choice of one of their names."""
        joined = self.choices.union(choices)
        return self.only(joined) if len(set(map(name_of, joined))) == len(joined) else None
