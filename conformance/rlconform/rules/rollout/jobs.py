"""What passes between a row, the sampler and the tools in a whole job."""

from collections import Counter
from pathlib import Path
from typing import Any

from rlconform.laws.policies import old_policy
from rlconform.rules.shared.checkpoints import small_weights, update
from rlconform.rules.shared.jobs import STOP, TEXTS, Plan, each_sample, prompt_of, said, score_of, stored_row, text_of
from rlconform.rules.shared.offered import BOTH, default_trainer, with_feature
from rlconform.rules.tokens.conversations import image, sized_for
from rlconform.testing import Backend, Oracle, Workspace, cases, expect, require, rule
from rlconform.testing.tolerances import FLOAT32

STOP_IDS = [STOP, *range(0, 256, 3)]


def many_stop_ids(folder: Path) -> None:
    update(folder / "generation_config.json", eos_token_id=STOP_IDS)


@rule("rollout.stops", source="The checkpoint's `generation_config.json`")
@cases(with_feature("own sampler"), entrypoint=default_trainer)
def stops(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """A sample ends at the first of any of the checkpoint's stop ids, or else at its budget.

    A chat model has several. A sampler that knows only one writes on into the user's turn.
    """
    check_stops(backend, files, entrypoint)


def check_stops(backend: Backend, files: Workspace, entrypoint: str, engines: list[str] | None = None) -> None:
    plan = Plan(entrypoint, texts=None, model=files.checkpoint("llama", small_weights, many_stop_ids), engines=engines)
    responses = [row["response"] for row in plan.with_keys({"data.max_response_length": 16}).run(backend, files).rows()]
    ends = [next((place + 1 for place, token in enumerate(ids) if token in STOP_IDS), 16) for ids in responses]
    expect("length of each response", list(map(len, responses)), ends)
    require(min(ends) < 16, "no sample stops", expected="a stop id in one of three tokens", observed=responses[0])


@rule("rollout.log-probs", source="verl's `calculate_log_probs`")
@cases(entrypoint=BOTH)
def log_probs(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """The trainer's batch has the sampler's own tokens and log-probabilities, each in its row and place.

    Importance weights and the metrics of mismatch are computed from them.
    """
    rows = Plan(entrypoint).run(backend, files).rows()
    seen = [{"ids": row["response"], "log_probs": row["rollout_log_probs"]} for row in rows]
    expect("samples in the batch", seen, [said(text) for _, text in each_sample()])


def with_an_image(model_type: str, place: int) -> list[dict[str, Any]]:
    """Three rows, of which one has it."""
    rows: Any = [stored_row(prompt) | {"images": []} for prompt in range(3)]
    rows[place]["images"].append(sized_for(model_type, image(3))["image"])
    rows[place]["prompt"][0]["content"] = "<image>" + rows[place]["prompt"][0]["content"]
    return rows


@rule("rollout.mixed-media", source="A plain forward pass over each sample alone")
@cases(entrypoint=default_trainer, model_type=("qwen3_5", "qwen2_5_vl"), pictured=["second"], tier="full")
@cases(entrypoint=BOTH, model_type=["qwen3_5"], pictured=("first", "second", "none"), tier="full")
def mixed_media(
    backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str, pictured: str
) -> None:
    """Rows with and without images go from one file through one batch, and each is scored with its own images.

    Code that takes a batch's fields from its first row works until the data is shuffled.
    """
    place = {"first": 0, "second": 1}.get(pictured)
    rows = [stored_row(prompt) for prompt in range(3)] if place is None else with_an_image(model_type, place)
    plan = Plan(entrypoint, {"data.max_prompt_length": 48}, rows=rows, model=files.checkpoint(model_type))
    plan.run(backend, files).obeys(old_policy, oracle)


@rule("rollout.aborted", source="An inference server answers an aborted request with no token")
@cases(entrypoint=BOTH, tier="full")
def aborted(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """A sample with no token costs a job at most its own prompt. Others keep their scores, and the update is finite.

    Among millions of requests, some are aborted.
    """
    (step,) = Plan(entrypoint, texts=[TEXTS[0], ["", "jk"], TEXTS[2]]).run(backend, files).expect_all_steps()
    seen = {text_of(row["response"]): sum(row["scores"]) for row in step["rows"]}
    right = {text: score_of(prompt, text) for prompt, text in each_sample() if prompt != 1}
    expect("scores of the other prompts", {text: seen.get(text) for text in right}, right, FLOAT32)
    require(step["actor"], "no update is made", expected="one", observed="none")


@rule("rollout.asynchronous", source="verl's asynchronous trainers")
@cases(with_feature("asynchronous trainer"), mode=["colocate_async"], tier="full")
def asynchronous(backend: Backend, files: Workspace, mode: str) -> None:
    """A trainer that samples ahead trains on whole groups, each with its own tokens, log-probabilities and scores.

    Its samples pass through a buffer, and through a client that can resume them.
    """
    job = Plan("v1", {"trainer.v1.trainer_mode": mode}, steps=2).run(backend, files)
    for rows in map(job.rows, (1, 2)):
        left_over = sum(count % 2 for count in Counter(map(prompt_of, rows)).values())
        expect("number of samples, and of those outside of a whole group", [len(rows), left_over], [6, 0])
        right = [said(text_of(row["response"]))["log_probs"] for row in rows]
        expect("log-probabilities of the sampler", [row["rollout_log_probs"] for row in rows], right)
