"""The scorers that a stack has built in, on answers in the form that each data source's prompt asks for."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rlconform.protocol.jobs import ScoreAnswer
from rlconform.rules.shared.jobs import Plan, stored_row
from rlconform.rules.shared.offered import default_trainer, those_registered
from rlconform.testing import Backend, Scope, Workspace, cases, expect, require, rule
from rlconform.testing.tolerances import FLOAT32

WORK = "We add 3 and 4, and get 7. "
NUMBERS = {"whole": ("72", "27"), "negative": ("-5", "5"), "zero": ("0", "10"), "longer": ("12", "120")}
FORMULAS = {"fraction": (r"\frac{1}{2}", r"\frac{1}{3}"), "root": (r"2\sqrt{3}", r"3\sqrt{2}")}
NAMES = {"name": ("Oslo", "Bergen"), "longer": ("York", "New York")}


@dataclass(frozen=True)
class Source:
    names: str  # Globs.
    form: str
    answers: dict[str, tuple[str, str]]  # A right one, and a wrong one.
    listed_truth: bool = False

    def response(self, answer: str, work: str = WORK) -> str:
        return self.form.replace("ANSWER", answer).replace("WORK", work)

    def truth(self, answer: str) -> Any:
        return {"target": ["Elsewhere", answer]} if self.listed_truth else answer


SOURCES = [
    Source("openai/gsm8k", "WORK\n#### ANSWER", NUMBERS),
    Source("*/MATH */MATH-* numina_*", r"WORKSo it is $\boxed{ANSWER}$.", NUMBERS | FORMULAS),
    Source("math_dapo* math aime*", "WORK\nAnswer: ANSWER", NUMBERS),
    Source("hiyouga/geometry3k", r"<think>WORK</think> \boxed{ANSWER}", NUMBERS | FORMULAS),
    Source("searchR1_*", "WORK<answer> ANSWER </answer>", NAMES, listed_truth=True),
]


USUAL = ("openai/gsm8k", "lighteval/MATH", "math_dapo", "hiyouga/geometry3k", "searchR1_nq")
RESPONSES = ("plain", "long", "revised", "no-answer")


def _source(name: str) -> Source | None:
    return next((source for source in SOURCES if any(fnmatchcase(name, glob) for glob in source.names.split())), None)


def _sources(scope: Scope) -> Iterator[dict[str, str]]:
    """Those that run a response as a program are left out."""
    return ({"data_source": name} for name in scope.offers.get("data_sources", ["openai/gsm8k"]) if _source(name))


@rule("reward.built-in", source="The answer form in each data source's prompt")
@cases(data_source=those_registered("data_sources", USUAL), response=RESPONSES)
@cases(_sources, response=RESPONSES, tier="full")
def built_in(backend: Backend, data_source: str, response: str) -> None:
    """A built-in scorer pays a right answer more than a wrong one or none, after any work, and by the last answer.

    A scorer that never pays leaves every advantage at zero, and the run looks merely slow.
    """
    source = _source(data_source)
    assert source

    def paid(truth: str, text: str) -> float:
        return backend.call(ScoreAnswer(data_source=data_source, response=text, ground_truth=source.truth(truth)))

    for right, wrong in source.answers.values():
        full, failing = (paid(right, source.response(answer)) for answer in (right, wrong))
        require(full > failing, f"{right} earns no more than {wrong}", expected=f"above {failing}", observed=full)
        if response == "long":
            expect(f"score of {right} after long work", paid(right, source.response(right, WORK * 200)), full)
        elif response == "revised":
            for first, last, score in ((wrong, right, full), (right, wrong, failing)):
                text = source.response(first) + source.response(last, "\nNo. ")
                expect(f"score of {first}, revised to {last}", paid(right, text), score)
        elif response == "no-answer":
            most = max(paid(right, text) for text in ("", "I give up.", source.response("")))
            require(
                most <= failing, "no answer earns more than a wrong one", expected=f"at most {failing}", observed=most
            )


NEAR_MISSES = {
    "base": ("10_8", "10_2"),
    "unit": (r"5 \text{ m}", r"5 \text{ cm}"),
    "anagram": ("silent", "listen"),
    "small": ("0.0000001", "0.0000002"),
}


@rule("reward.near-miss", level="should", source="Another number, unit or word is another answer")
@cases(data_source=those_registered("data_sources", USUAL[1:4]), answer=NEAR_MISSES, tier="full")
def near_miss(backend: Backend, data_source: str, answer: str) -> None:
    """A scorer that compares by meaning does not pay for an answer that only looks like the right one.

    Such scorers drop units and subscripts, read a word as a product, and round.
    """
    source, (right, wrong) = _source(data_source), NEAR_MISSES[answer]
    assert source
    full, near = (
        backend.call(ScoreAnswer(data_source=data_source, response=source.response(given), ground_truth=right))
        for given in (right, wrong)
    )
    require(near < full, f"{wrong} earns as much as {right}", expected=f"below {full}", observed=near)


def opens_a_thought(folder: Path) -> None:
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<think>\n")


@rule("reward.opened-thought", level="should", source="The form that Geometry3K's prompt asks for")
@cases(entrypoint=default_trainer, data_source=those_registered("data_sources", ["hiyouga/geometry3k"]), tier="full")
def opened_thought(backend: Backend, files: Workspace, entrypoint: str, data_source: str) -> None:
    """Under a template whose prompt ends in `<think>`, a perfect answer earns the whole reward.

    The response then lacks the opening tag, and the reward for the form is never paid.
    """
    perfect = r"x</think>\boxed{7}"
    whole = backend.call(ScoreAnswer(data_source=data_source, response=f"<think>{perfect}", ground_truth="7"))
    row = stored_row(0) | {"data_source": data_source, "reward_model": {"style": "rule", "ground_truth": "7"}}
    config = {"reward.custom_reward_function.path": None, "data.max_response_length": 32}
    plan = Plan(
        entrypoint, config, [[perfect, "y"]], [row], model=files.checkpoint("llama", opens_a_thought), rewards={}
    )
    expect("score of a perfect answer", sum(plan.run(backend, files).rows()[0]["scores"]), whole, FLOAT32)
