"""Validation's metrics, and the files in which a run shows its samples."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import permutations, product
from statistics import fmean, pstdev, stdev

from rlconform.protocol import Unsupported
from rlconform.protocol.jobs import MARK
from rlconform.protocol.settings import ROLLOUT
from rlconform.rules.shared.jobs import SOURCES, Plan, each_sample, score_of
from rlconform.rules.shared.offered import BOTH, default_trainer
from rlconform.testing import Backend, Workspace, agrees, cases, expect, require, rule
from rlconform.testing.tolerances import FLOAT32, SAMPLED_MEAN

# A text of odd length is right. The first prompt's majority is wrong, though most of its texts are right.
TEXTS = [["aa", "b", "aa", "ccc"], ["d", "d", "d", "ee"], ["ff", "gg", "h", "ff"]]
SAMPLING = {"n": 4, "do_sample": True, "temperature": 0.5}
BATCHES = {
    "whole": {},
    "in-pairs": {"data.val_batch_size": 2},
    "padded-for-five-workers": {f"{ROLLOUT}.agent.num_workers": 5, f"{ROLLOUT}.n": 5},
}


def texts_in(batches: str) -> list[list[str]]:
    """The sampler cannot tell a row that pads from its prompt's others, and so all of those get one text."""
    return [[texts[1]] * len(texts) for texts in TEXTS] if batches.startswith("padded") else TEXTS


def accuracy(text: str) -> float:
    return len(text) % 2


def _majority(texts: Sequence[str]) -> float:
    return accuracy(Counter(texts).most_common(1)[0][0])


CHOICES: dict[str, Callable[[Sequence[str]], float]] = {
    "best": lambda texts: max(map(accuracy, texts)),
    "worst": lambda texts: min(map(accuracy, texts)),
    "maj": _majority,
}


def by_source(of_prompt: Callable[[int], float]) -> dict[str, float]:
    return {name: fmean(of_prompt(prompt) for prompt in range(3) if SOURCES[prompt] == name) for name in SOURCES}


def reported(backend: Backend, files: Workspace, entrypoint: str, batches: str, name: str) -> dict[str, float]:
    """By data source."""
    config = {f"{ROLLOUT}.val_kwargs.{key}": value for key, value in SAMPLING.items()} | BATCHES[batches]
    config |= {"trainer.val_only": True, "trainer.val_before_train": True}
    metrics = Plan(entrypoint, config, texts_in(batches)).run(backend, files).metrics(0)
    if metrics and not any("@" in key for key in metrics):
        raise Unsupported("the stack has no metrics over several samples of a prompt")
    return {key.split("/")[1]: value for key, value in metrics.items() if key.endswith(f"/{name}")}


@rule("metrics.validation-means", source="verl's documentation of its metrics")
@cases(entrypoint=default_trainer, batches=["whole"])
@cases(entrypoint=BOTH, batches=BATCHES, tier="full")
def means(backend: Backend, files: Workspace, entrypoint: str, batches: str) -> None:
    """`mean@n` and `std@n` are taken over each prompt's n samples, and then averaged over a data source's prompts.

    That holds however the validation set is batched. A row that pads a batch must not be counted.
    """
    texts = texts_in(batches)
    rewards = by_source(lambda prompt: fmean(score_of(prompt, text) for text in texts[prompt]))
    expect("reward/mean@4", reported(backend, files, entrypoint, batches, "reward/mean@4"), rewards, FLOAT32)
    right = by_source(lambda prompt: fmean(map(accuracy, texts[prompt])))
    expect("acc/mean@4", reported(backend, files, entrypoint, batches, "acc/mean@4"), right, FLOAT32)
    seen = reported(backend, files, entrypoint, batches, "acc/std@4")
    # Either estimate of the deviation is sound.
    deviations = [by_source(lambda prompt: of(map(accuracy, texts[prompt]))) for of in (pstdev, stdev)]  # noqa: B023
    expect(
        "acc/std@4", seen, next((each for each in deviations if agrees(seen, each, FLOAT32)), deviations[0]), FLOAT32
    )


@rule("metrics.validation-choices", source="Chen et al., arXiv:2107.03374; Wang et al., arXiv:2203.11171")
@cases(entrypoint=default_trainer, choice=CHOICES)
@cases(entrypoint=BOTH, choice=CHOICES, tier="full")
def choices(backend: Backend, files: Workspace, entrypoint: str, choice: str) -> None:
    """`best@k`, `worst@k` and `maj@k` are the expected accuracy of the best, the worst and the commonest of k samples.

    These are the figures that papers quote. The k may be drawn from a prompt's n with replacement, or without.
    """

    def expected(draws: Callable[[list[str]], Iterable[Sequence[str]]]) -> dict[str, float]:
        return by_source(lambda prompt: fmean(map(CHOICES[choice], draws(TEXTS[prompt]))))

    for k in (2, 4):
        seen = reported(backend, files, entrypoint, "whole", f"acc/{choice}@{k}/mean")
        if not agrees(seen, expected(partial(permutations, r=k)), FLOAT32):
            expect(f"acc/{choice}@{k}", seen, expected(partial(product, repeat=k)), SAMPLED_MEAN)


END = "<|im_end|>"  # A dump may keep special tokens.
DUMPED = {"plain": Plan("").reward, "numpy": 'return {"score": score, "acc": numpy.bool_(True), "n": numpy.int64(1)}'}


@rule("metrics.dumps", source="verl's `rollout_data_dir` and `validation_data_dir`")
@cases(entrypoint=BOTH, of=("rollout", "validation"), reward=DUMPED, tier="full")
def dumps(backend: Backend, files: Workspace, entrypoint: str, of: str, reward: str) -> None:
    """Each line of a dump has one sample's own prompt, response, truth and score, and each sample has a line.

    It is where people look when a curve surprises them.
    """
    config = {f"trainer.{name}_data_dir": f"$FOLDER/{name}" for name in ("rollout", "validation")}
    plan = Plan(entrypoint, config | {f"{ROLLOUT}.val_kwargs.n": 2}, reward=DUMPED[reward], validates=True)
    lines = sorted(plan.run(backend, files).lines(f"{of}/1.jsonl"), key=lambda line: line["output"])
    require(lines, "no sample is dumped", expected=f"{of}/1.jsonl", observed="no such file, or an empty one")
    seen = [[re.findall(MARK, line["input"]), line["output"].removesuffix(END), line["score"]] for line in lines]
    right = [[[str(prompt)], text, score_of(prompt, text)] for prompt, text in each_sample()]
    expect("prompt, response and score of each line", seen, right, FLOAT32)
    if "gts" in lines[0]:
        expect("truth of each line", [line["gts"] for line in lines], [str(prompt) for prompt, _ in each_sample()])
