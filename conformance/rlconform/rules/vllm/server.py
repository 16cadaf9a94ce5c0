"""The stack's server around vLLM, asked directly. It starts once for all of these cases."""

from typing import Any

from rlconform.protocol.engines import Action, Serve, Served
from rlconform.protocol.settings import ROLLOUT
from rlconform.rules.shared.checkpoints import small_weights
from rlconform.rules.shared.engines import dtype_on_an_engine, engine_rule
from rlconform.rules.shared.jobs import PATIENCE, TEMPERATURE
from rlconform.rules.shared.policies import LORA
from rlconform.rules.vllm.jobs import SERVER, VLLM_DOCS
from rlconform.testing import Backend, Oracle, Workspace, cases, expect, require
from rlconform.testing.tolerances import LOG_PROBS

PROMPT, CONTEXT, RESPONSE_LENGTH = list(range(40, 80)), 1024, 8
CONFIG = {"data.max_prompt_length": 48, "data.max_response_length": RESPONSE_LENGTH}
CONFIG[f"{ROLLOUT}.max_model_len"] = CONTEXT
LONG: Any = {"max_tokens": CONTEXT - len(PROMPT)}


def request(how: Any = "ask", prompt: list[int] = PROMPT, **settings: Any) -> Action:
    usual = {"temperature": TEMPERATURE, "logprobs": True, "ignore_eos": True}
    return {"do": how, "prompt": prompt, "settings": usual | settings}


def do(*names: Any) -> list[Action]:
    return [{"do": name} for name in names]


# The actions, and the length of each answer. One that is aborted has none.
SCENES: dict[str, tuple[list[Action], list[int | None]]] = {
    "response-length": ([request()], [RESPONSE_LENGTH]),
    "own-budget": ([request(max_tokens=3), request(max_new_tokens=5)], [3, 5]),
    "end-of-context": ([request(prompt=[48] * (CONTEXT - 2), max_tokens=8)], [2]),
    "stop-ids": ([request(stop_token_ids=list(range(304)))], [1]),
    "abort-all": ([request("begin", **LONG), request("begin", **LONG), *do("abort", "resume")], [None, None]),
    "sent-while-paused": ([*do("abort"), request("send"), *do("resume"), request()], [RESPONSE_LENGTH] * 2),
    "sleep-and-wake": ([request(), *do("sleep", "wake"), request()], [RESPONSE_LENGTH] * 2),
}
ALONE: dict[str, tuple[list[Action], list[int | None]]] = {
    "abort-one": ([request("begin", max_tokens=64), request("begin", **LONG), *do("abort-last")], [64, None]),
    "before-an-adapter": ([request()], [RESPONSE_LENGTH]),
}
TEACHING = {"sampled": 0, "likeliest": 3}


def model_for(backend: Backend, files: Workspace) -> str:
    return files.checkpoint("llama", *[small_weights] * (dtype_on_an_engine(backend) != "float32"))


def answers(backend: Backend, files: Workspace, scene: str) -> list[Served]:
    scenes = {name: actions for name, (actions, _) in (ALONE if scene in ALONE else SCENES).items()}
    if scene not in ALONE:
        scenes |= {name: [request(max_tokens=1, temperature=1.0, prompt_logprobs=n)] for name, n in TEACHING.items()}
        scenes["twice"] = [request(prompt=PROMPT[::-1])] * 2
    actions = [action for actions in scenes.values() for action in actions]
    asked = Serve(
        engines=["vllm"],
        model=model_for(backend, files),
        config=CONFIG | (LORA if scene in ALONE else {}),
        actions=actions,
    )
    owners = [name for name, actions in scenes.items() for action in actions if "prompt" in action]
    return [each for name, each in zip(owners, backend.call(asked, patience=PATIENCE), strict=True) if name == scene]


def expect_a_plain_pass(backend: Backend, oracle: Oracle, files: Workspace, prompt: list[int], answer: Served) -> None:
    samples, folder = [{"prompt": prompt, "response": answer["ids"]}], model_for(backend, files)
    (right,) = oracle.call("exports.log_probs", folder=folder, samples=samples, temperature=TEMPERATURE, suppress=False)
    expect("log-probabilities", answer["log_probs"], right, LOG_PROBS[dtype_on_an_engine(backend)])


@engine_rule("vllm.server", "vllm", source=VLLM_DOCS)
@cases(SERVER, scene=SCENES)
@cases(SERVER, scene=ALONE, tier="full", held_to="should")
def server(backend: Backend, oracle: Oracle, files: Workspace, scene: str) -> None:
    """A request ends at its stop id, its budget, the context's end or its abort, and its answer says if it was aborted.

    Whatever it has sampled until then has the policy's log-probabilities, so that a partial rollout can go on from it.
    No trainer aborts a single request, or samples before it has sent its adapter, so that those are a `should`.
    """
    actions, lengths = (SCENES | ALONE)[scene]
    seen = answers(backend, files, scene)
    expect("lengths of the answers", [None if each["aborted"] else len(each["ids"]) for each in seen], lengths)
    for action, answer in zip((action for action in actions if "prompt" in action), seen, strict=True):
        if answer["ids"]:
            expect_a_plain_pass(backend, oracle, files, action["prompt"], answer)


@engine_rule("vllm.prefix-cache", "vllm", source=VLLM_DOCS)
@cases(SERVER)
def prefix_cache(backend: Backend, oracle: Oracle, files: Workspace) -> None:
    """By default, a prompt that comes again is taken from the cache, and has the same log-probabilities.

    A group's samples share their prompt. The cases of `vllm.sync` see a stale cache only if there is one.
    """
    first, second = answers(backend, files, "twice")
    require(second["cached"] > first["cached"], "nothing comes from the cache", expected="a block", observed="none")
    expect_a_plain_pass(backend, oracle, files, PROMPT[::-1], second)


@engine_rule("vllm.teacher", "vllm", source=VLLM_DOCS)
@cases(SERVER, tokens=lambda scope: TEACHING if scope.options.device == "cpu" else ["sampled"])  # Rounding reorders.
def teacher(backend: Backend, oracle: Oracle, files: Workspace, tokens: str) -> None:
    """For each place of a prompt, the server gives the next token's log-probability, or the likeliest tokens in order.

    Distillation trains on these. One place off, the student learns to repeat its last token.
    """
    (answer,) = answers(backend, files, tokens)
    right = oracle.call("exports.likeliest", folder=model_for(backend, files), ids=PROMPT, count=TEACHING[tokens])
    given: Any = answer["likeliest"] or {}
    expect(
        "tokens and their log-probabilities",
        {key: given[key][:-1] for key in given},
        right,
        LOG_PROBS[dtype_on_an_engine(backend)],
    )
