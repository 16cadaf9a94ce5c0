"""The user's reward function, under each reward manager: what it is given, and where its answer goes."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from rlconform.laws.scores import scores
from rlconform.protocol.settings import ACTOR
from rlconform.rules.shared.jobs import TEXTS, FinishedJob, Plan, each_sample, prompt_of, score_of, stored_row, text_of
from rlconform.rules.shared.offered import BOTH, default_trainer, registered, those_registered, with_feature
from rlconform.rules.shared.settings import MANAGER
from rlconform.testing import Backend, Oracle, Unsupported, Workspace, cases, expect, require, rule
from rlconform.testing.tolerances import FLOAT32

REWARD_DOCS = "verl's guide to reward functions"
MANAGERS = registered("reward_managers", "naive")
DAPO = those_registered("reward_managers", ["dapo"])
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"


def under_manager(entrypoint: str, manager: str, **others: Any) -> Plan:
    return Plan(entrypoint, {} if manager == "naive" else {"reward.reward_manager.name": manager}, **others)


def expect_scored(job: FinishedJob, oracle: Oracle) -> None:
    seen = [(prompt_of(row), text_of(row["response"])) for row in job.rows()]
    expect("prompt of each response", seen, each_sample())
    job.obeys(scores, oracle)


ROUTES: dict[str, dict[str, Any]] = {
    "plain": {},
    "async": {"asynchronous": True},
    "kwargs": {"config": {"reward.custom_reward_function.reward_kwargs.weight": 0.5}},
    "source-key": {"config": {"data.reward_fn_key": "task"}},
    # This source has a built-in scorer, which would silently take the function's place.
    "older-key": {
        "reward_key": "custom_reward_function.path",
        "config": {"custom_reward_function.name": "compute_score"},
        "rows": [stored_row(prompt) | {"data_source": "openai/gsm8k"} for prompt in range(len(TEXTS))],
    },
}


@rule("reward.arguments", source=REWARD_DOCS, keys=MANAGER)
@cases(entrypoint=BOTH, manager=["naive"], route=["plain"])
@cases(entrypoint=BOTH, manager=MANAGERS, route=["plain"], tier="full")
@cases(entrypoint=BOTH, manager=["naive"], route=ROUTES, tier="full")
def arguments(backend: Backend, files: Workspace, entrypoint: str, manager: str, route: str) -> None:
    """The function is called once for each sample, with the policy's text and that row's source, truth and extras.

    With another row's truth, or with the prompt in the text, it still returns a number.
    """
    plan = replace(under_manager(entrypoint, manager), **ROUTES[route])
    # A stack may refuse a key that it has retired. It must not score by another function than the one named.
    job = plan.run_unless_refused(backend, files, "custom_reward") if route == "older-key" else plan.run(backend, files)
    if job is None:
        return
    seen, right = [], []
    for call in job.reward_calls():
        extras = {key: (call["extra_info"] or {}).get(key) for key in ("index", "note", "hints")}
        seen.append([call["text"], call["source"], call["truth"], extras, call["options"].get("weight")])
    for prompt, text in each_sample():
        row = plan.rows[prompt]
        source = row["task" if route == "source-key" else "data_source"]
        right.append([text, source, str(prompt), row["extra_info"], 0.5 if route == "kwargs" else None])
    expect("text, source, truth, extras and keyword of each call", seen, right)


RETURNS = {"mapping": Plan("").reward, "number": "return score", "numpy": "return numpy.float32(score)"}


@rule("reward.placement", source=REWARD_DOCS, keys=MANAGER)
@cases(entrypoint=BOTH, manager=["naive"], returns=["mapping"])
@cases(entrypoint=BOTH, manager=MANAGERS, returns=("mapping", "number"), tier="full")
@cases(entrypoint=BOTH, manager=["naive"], returns=["numpy"], tier="full")
def placement(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, manager: str, returns: str) -> None:
    """A sample's score lands on the last token of its own row, and nowhere else.

    The trainer reorders its batch by length. A score on the padding after a response is lost.
    """
    expect_scored(under_manager(entrypoint, manager, reward=RETURNS[returns]).run(backend, files), oracle)


# The prompts whose reward has the extra number.
HAVING = {"all-rows": [0, 1, 2], "not-the-first-row": [1, 2], "not-the-last-row": [0, 1]}


@rule("reward.extras", source=REWARD_DOCS, keys=MANAGER)
@cases(entrypoint=["v1"], manager=["naive"], rows=["all-rows"])
@cases(entrypoint=["v0"], manager=["naive"], rows=["not-the-first-row"])
@cases(entrypoint=BOTH, manager=["naive"], rows=HAVING, tier="full")
@cases(entrypoint=BOTH, manager=MANAGERS, rows=["all-rows"], tier="full")
def extras(backend: Backend, files: Workspace, entrypoint: str, manager: str, rows: str) -> None:
    """Another number that the function returns is reported in validation, as the mean over the rows that have it.

    A dataset that mixes tasks has rewards with different keys, and their order in a batch is chance.
    """
    lines = f"""if int(ground_truth) not in {HAVING[rows]}:
        return {{"score": score}}
    return {{"score": score, "letters": len(solution_str)}}"""
    metrics = under_manager(entrypoint, manager, reward=lines, validates=True).run(backend, files).metrics()
    if {key.count("/") for key in metrics if key.startswith("val")} == {1}:
        raise Unsupported("the stack does not validate by data source")
    lengths: dict[str, list[int]] = {}
    for prompt in HAVING[rows]:
        lengths.setdefault(stored_row(prompt)["data_source"], []).append(len(TEXTS[prompt][0]))
    seen = {key.split("/")[1]: value for key, value in metrics.items() if key.endswith("/letters/mean@1")}
    expect("mean of the extra number, by data source", seen, {key: fmean(lengths[key]) for key in lengths}, FLOAT32)


@rule("reward.isolation", source="Samples of one prompt are independent", keys=MANAGER)
@cases(entrypoint=BOTH, manager=MANAGERS, tier="full")
def isolation(backend: Backend, files: Workspace, entrypoint: str, manager: str) -> None:
    """What the function does to its `extra_info` reaches no other sample, and no later epoch.

    A function that pops test cases from a list would otherwise pay equal responses unequally.
    """
    lines = 'extra_info["hints"] = list(extra_info["hints"])[1:]\n    extra_info["note"] += "!"\n    return score'
    calls = under_manager(entrypoint, manager, reward=lines, steps=2).run(backend, files).reward_calls()
    seen = [[call["extra_info"].get(key) for key in ("note", "hints")] for call in calls]
    right = [[f"note{prompt}", ["x", "y"]] for prompt, _ in each_sample() for _ in range(2)]
    expect("extras of each call", seen, right)


@rule("reward.failure", source="A judge or a sandbox fails now and then", keys=MANAGER)
@cases(entrypoint=BOTH, manager=MANAGERS, tier="full")
def failure(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, manager: str) -> None:
    """When the function raises for one sample, the run stops with that error, or the others keep their own scores.

    A list of results that is one short shifts every later score to its neighbour.
    """
    lines = 'if solution_str == "bcd":\n        raise RuntimeError("the judge is away")\n    return score'
    rewards = {text: score_of(prompt, text) for prompt, text in each_sample() if text != "bcd"}
    plan = under_manager(entrypoint, manager, reward=lines, rewards=rewards)
    if job := plan.run_unless_refused(backend, files, "the judge is away"):
        kept = [text for row in job.expect_all_steps()[0]["rows"] if (text := text_of(row["response"])) in rewards]
        require(len(kept) >= 4, "other prompts are lost with it", expected="their four samples", observed=sorted(kept))
        job.obeys(scores, oracle)


PENALTIES: dict[str, dict[str, Any]] = {
    "on": {"enable": True, "len": 4, "penalty_factor": 0.5, "log": False},
    "logged": {"enable": True, "len": 4, "penalty_factor": 0.5, "log": True},
    "off": {"enable": False, "len": 4, "penalty_factor": 0.5, "log": False},
    "off-with-a-longer-buffer": {"enable": False, "len": 4096, "penalty_factor": 1.0, "log": False},
}


@rule("reward.overlong", source="Yu et al., arXiv:2503.14476, equation 13", keys=MANAGER)
@cases(entrypoint=default_trainer, manager=DAPO, penalty=["on"])
@cases(entrypoint=BOTH, manager=DAPO, penalty=PENALTIES, tier="full")
def overlong(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, manager: str, penalty: str) -> None:
    """A response loses `penalty_factor` times the share of the buffer that it uses, and nothing if that is off.

    Recipes leave the buffer's keys in their command line when they turn it off.
    """
    settings = PENALTIES[penalty]
    keys = {f"{OVERLONG}.{key}": value for key, value in settings.items()} | {"reward.reward_kwargs.max_resp_len": 8}
    factor = settings["penalty_factor"] if settings["enable"] else 0.0
    rewards = {text: score_of(prompt, text) - factor * max(len(text) + 1 - 4, 0) / 4 for prompt, text in each_sample()}
    expect_scored(under_manager(entrypoint, manager, rewards=rewards).with_keys(keys).run(backend, files), oracle)


@rule("reward.beside-a-model", source=REWARD_DOCS)
@cases(with_feature("reward model"), entrypoint=BOTH, devices=("shared", "own"), tier="full")
def beside_a_model(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, devices: str) -> None:
    """With a reward model, on the trainer's devices or on its own, the function scores each row as it does without.

    On shared devices it is called for the whole batch after the rollout, by other code. Here no model is asked.
    """
    model = {"enable": True, "model_path": files.checkpoint("llama"), "rollout.name": "vllm", "n_gpus_per_node": 1}
    model |= {"nnodes": 1, "enable_resource_pool": devices == "own"}
    config = {f"reward.reward_model.{key}": value for key, value in model.items()} | {"reward.num_workers": 4}
    job = Plan(entrypoint, config, validates=True).run(backend, files)
    expect_scored(job, oracle)
    seen = {key.split("/")[1]: value for key, value in job.metrics().items() if key.endswith("/letters/mean@1")}
    expect("mean of an extra number, by data source", seen, {"one": 1.0, "two": 4.0}, FLOAT32)


@rule("reward.group-filter", source="Yu et al., arXiv:2503.14476, section 3.2")
@cases(entrypoint=BOTH, metric=("acc", "score"), tier="full")
def group_filter(backend: Backend, files: Workspace, entrypoint: str, metric: str) -> None:
    """With `filter_groups`, a prompt whose samples all score alike gives way to a later one, or the key is refused.

    Such a group has no gradient, and a recipe's learning rate assumes a full batch of those that have.
    """
    texts = [["a", "b"], ["c", "de"], ["fg", "hi"], ["j", "kl"], ["m", "n"], ["o", "p"]]
    config = {"algorithm.filter_groups.enable": True, "algorithm.filter_groups.metric": metric}
    config |= {"data.train_batch_size": 2, f"{ACTOR}.ppo_mini_batch_size": 2, "trainer.total_training_steps": 1}
    plan = Plan(entrypoint, config, texts, [stored_row(prompt) for prompt in range(len(texts))])
    if job := plan.run_unless_refused(backend, files, "filter_groups"):
        expect("responses that are trained on", [text_of(row["response"]) for row in job.rows()], texts[1] + texts[3])
