"""What an inference server reports, through the stack's own client, and when it is interrupted for new weights."""

from dataclasses import replace
from typing import Any

from rlconform.protocol.tokens import Episode
from rlconform.rules.shared.offered import with_feature
from rlconform.rules.tokens.loop import Script, call
from rlconform.testing import Backend, Oracle, Workspace, cases, expect, rule

FINAL = "the very end"
CONVERSATIONS = {"one-turn": [FINAL], "tool-call": [call("echo", "on"), FINAL]}


def episode(backend: Backend, script: Script, budget: int = 1024, **changes: Any) -> Episode:
    request = script.request({"data.max_response_length": budget}, tools=len(script.samples) > 1)
    return backend.call(replace(request, **changes))[0]


# After how many sampled tokens, counted back from the last.
INTERRUPTIONS = {"once": [5], "twice": [8, 3], "twice-at-one-token": [5, 5], "as-the-turn-begins": [len(FINAL) + 1]}


@rule("rollout.interrupted", source="verl's partial rollout")
@cases(with_feature("resumes rollouts"), conversation=CONVERSATIONS, interrupted=INTERRUPTIONS)
def interrupted(backend: Backend, oracle: Oracle, files: Workspace, conversation: str, interrupted: str) -> None:
    """A rollout that is interrupted and resumed has the ids, mask, log-probabilities and routing of one that is not.

    It records the oldest and the newest weights that sampled it, by which the trainer tells how stale it is.
    """
    script = Script(oracle, files, *CONVERSATIONS[conversation], model_type="qwen2")
    points = [sum(map(len, script.samples)) - back for back in INTERRUPTIONS[interrupted]]
    routing = "expert routing" in backend.offers.get("features", ())
    straight, resumed = (episode(backend, script, interruptions=each, routing=routing) for each in ([], points))
    script.expect(straight, *([script.context("on")] if conversation == "tool-call" else []))
    for key in ("prompt", "response", "mask", "log_probs", "routing"):
        expect(key, dict(resumed)[key], dict(straight)[key])
    expect("oldest and newest weights", resumed["versions"], [0, len(points)])


@rule("rollout.resumed-budget", source="verl's partial rollout")
@cases(with_feature("resumes rollouts"))
def resumed_budget(backend: Backend, oracle: Oracle, files: Workspace) -> None:
    """A resumed rollout has what is left of its budget, and is not resumed once that is spent.

    With a whole budget at each resume, a sampler works on tokens that are then cut off, and can outgrow its context.
    """
    script = Script(oracle, files, FINAL, model_type="qwen2")
    resumed = episode(backend, script, budget=6, interruptions=[4, 8])
    expect("response", resumed["response"], script.samples[0][:6])
    expect(
        "tokens sampled before each request",
        [len(ids) - len(resumed["prompt"]) for ids in resumed["sampler_saw"]],
        [0, 4],
    )
    expect("number of tokens that were sampled", resumed["tokens_sampled"], 6)


@rule("rollout.routing", source="Ma et al., arXiv:2510.11370")
@cases(with_feature("expert routing"), conversation=CONVERSATIONS, budget=("ample", "spent"))
def routing(backend: Backend, oracle: Oracle, files: Workspace, conversation: str, budget: str) -> None:
    """The experts that a server reports for a token stay with that token, through padding, tool turns and truncation.

    Replayed one place off, they send every token through experts that were chosen for its neighbour.
    """
    script = Script(oracle, files, *CONVERSATIONS[conversation], model_type="qwen2")
    length = len(episode(backend, script, routing=True)["response"])
    seen = episode(backend, script, budget=length - 3 if budget == "spent" else 1024, routing=True)
    expect("length of the response", len(seen["response"]), length - 3 if budget == "spent" else length)
    expect("expert of each token but the last", (seen["routing"] or [])[:-1], (seen["prompt"] + seen["response"])[:-1])
