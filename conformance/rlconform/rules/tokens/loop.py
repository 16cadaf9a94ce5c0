"""The tool loop, with a scripted sampler. The tools are `echo`, which returns its text, `fail`, and `look`."""

import json
from typing import Any

from rlconform.protocol.tokens import Episode, Message, Rollout
from rlconform.rules.shared.checkpoints import as_qwen2
from rlconform.rules.shared.offered import with_older
from rlconform.rules.shared.settings import TOOL_FORMAT
from rlconform.rules.tokens.conversations import TOOLS, image, sized_for
from rlconform.rules.tokens.streams import FULL_RENDER, expect_ids, find, log_probs_of, sampled
from rlconform.testing import Backend, Oracle, Workspace, cases, expect, require, rule
from rlconform.testing.compare import first_difference
from rlconform.testing.tolerances import SAME_PIXELS

MULTI_TURN = "actor_rollout_ref.rollout.multi_turn"
LOOP_DOCS = "verl's multi-turn rollout config"
OLDER_MODELS = with_older(["qwen2", "qwen2_5_vl"])
QUESTION = [{"role": "user", "content": "What is on?"}]


def call(name: str, text: str) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'text': text}})}</tool_call>"


def xml_call(name: str, text: str) -> str:
    return f"<tool_call>\n<function={name}>\n<parameter=text>\n{text}\n</parameter>\n</function>\n</tool_call>"


class Script:
    """A rollout in which the model says each of `turns`, letter by letter, and then stops."""

    def __init__(
        self,
        oracle: Oracle,
        files: Workspace,
        *turns: str,
        prompt: list[Message] = QUESTION,
        model_type: str = "qwen3_5",
    ) -> None:
        self.oracle, self.prompt, self.vision = oracle, prompt, model_type != "qwen2"
        self.path = files.checkpoint(model_type) if self.vision else files.checkpoint("llama", as_qwen2)
        pieces = [[*turn, "<|im_end|>"] if turn else [] for turn in turns]
        self.samples = [
            [i for ids in oracle.call("template.encode", path=self.path, texts=p) for i in ids] for p in pieces
        ]

    def request(self, config: dict[str, Any] | None = None, tools: bool = True) -> Rollout:
        samples = [sampled(number, ids) for number, ids in enumerate(self.samples)]
        config = {
            "data.max_prompt_length": 2048,
            "data.max_response_length": 1024,
            **({f"{MULTI_TURN}.max_parallel_calls": 3} if tools else {}),
            **(config or {}),
        }
        schemas = TOOLS if tools else []
        return Rollout(model=self.path, prompts=[self.prompt], tools=schemas, samples=samples, config=config)

    def run(self, backend: Backend, config: dict[str, Any] | None = None, tools: bool = True) -> Episode:
        return backend.call(self.request(config, tools))[0]

    def render(self, messages: list[Message], **options: Any) -> dict[str, Any]:
        return self.oracle.call(
            "template.whole", path=self.path, vision=self.vision, messages=messages, options=options, prompt=True
        )

    def context(self, *results: Any) -> list[int]:
        """What the template puts between a turn's stop token and the next turn."""
        reply = {"role": "assistant", "content": "x"}
        ids = self.render([*QUESTION, reply, *({"role": "tool", "content": result} for result in results)])["ids"]
        stops = [place for place, token in enumerate(ids) if token == self.samples[0][-1]]
        earlier_turns = self.render(QUESTION)["ids"].count(self.samples[0][-1])
        return ids[stops[earlier_turns] + 1 :]

    def expect(self, episode: Episode, *contexts: list[int]) -> None:
        """The response is the samples, as far as `contexts` go, with those between them."""
        ids, mask, log_probs = list[int](), list[int](), list[float]()
        for number, (sample, context) in enumerate(zip(self.samples, [*contexts, []], strict=False)):
            if number < len(episode["sampler_saw"]):
                expect(
                    f"prompt that the sampler got at turn {number}",
                    episode["sampler_saw"][number],
                    episode["prompt"] + ids,
                )
            ids += sample + context
            mask += [1] * len(sample) + [0] * len(context)
            log_probs += log_probs_of(number, sample) + [0.0] * len(context)
        expect_ids(self.oracle, self.path, "response", (ids, mask), (episode["response"], episode["mask"]))
        expect("mask", episode["mask"], mask)
        if episode["log_probs"] is not None:  # Some stacks take none from their sampler.
            expect("log-probabilities", episode["log_probs"], log_probs)


ROUNDS = {
    "no-call": [],
    "one-call": [["on"]],
    "parallel": [["one", "two", "three"]],
    "three-rounds": [["one"], ["two", ""], ["three"]],
}


@rule("tokens.loop-stream", source=FULL_RENDER, keys=TOOL_FORMAT)
@cases(rounds=ROUNDS)
@cases(rounds=ROUNDS, model_type=OLDER_MODELS)
@cases(rounds=["parallel"], format=["qwen3_coder"])
def loop_stream(backend: Backend, oracle: Oracle, files: Workspace, rounds: str, **others: Any) -> None:
    """A rollout's prompt shows the tools, and its response is the samples with the template's tool turns between them.

    Results follow in the order of their calls. The sampler is given the very stream that is later trained on.
    """
    form = {"format": others.pop("format")} if "format" in others else {}
    turns = ["".join((xml_call if form else call)("echo", text) for text in texts) for texts in ROUNDS[rounds]]
    script = Script(oracle, files, *turns, "the end", **others)
    episode = script.run(backend, {f"{MULTI_TURN}.{key}": value for key, value in form.items()})
    expect_ids(
        oracle, script.path, "prompt", (script.render(QUESTION, tools=TOOLS)["ids"], []), (episode["prompt"], [])
    )
    script.expect(episode, *(script.context(*texts) for texts in ROUNDS[rounds]))


@rule("tokens.single-turn", source=FULL_RENDER)
@cases(sample=("ordinary", "empty"))
@cases(sample=("ordinary", "empty"), model_type=OLDER_MODELS)
def single_turn(backend: Backend, oracle: Oracle, files: Workspace, sample: str, **model: Any) -> None:
    """Without tools, the response is the sample, and the prompt is the template's, with the config's arguments.

    A sampler that is aborted returns nothing, and the prompt must not then become the response.
    """
    script = Script(oracle, files, "the end" if sample == "ordinary" else "", **model)
    episode = script.run(backend, {"data.apply_chat_template_kwargs.enable_thinking": False}, tools=False)
    right = script.render(QUESTION, enable_thinking=False)["ids"]
    expect_ids(oracle, script.path, "prompt", (right, []), (episode["prompt"], []))
    script.expect(episode)


TROUBLES = {
    "tool-raises": call("fail", "x"),
    "unknown-tool": call("missing", "x"),
    "wrong-arguments": '<tool_call>{"name": "echo", "arguments": {"other": 1}}</tool_call>',
    "malformed": '<tool_call>{"name": "echo", </tool_call>',
    "empty-sample": "",
}


@rule("tokens.loop-trouble", source="A policy in training makes every mistake, and a run must outlive them")
@cases(trouble=TROUBLES)
@cases(trouble=TROUBLES, model_type=OLDER_MODELS)
def loop_trouble(backend: Backend, oracle: Oracle, files: Workspace, trouble: str, **model: Any) -> None:
    """A bad call ends the episode, or gets a tool turn with mask 0. Either way the episode is well formed.

    What the tool turn says is the stack's choice.
    """
    script = Script(oracle, files, TROUBLES[trouble], "the end", **model)
    episode = script.run(backend)
    expect_ids(
        oracle, script.path, "prompt", (script.render(QUESTION, tools=TOOLS)["ids"], []), (episode["prompt"], [])
    )
    if len(episode["sampler_saw"]) == 1:
        script.expect(episode)
        return
    answer = episode["response"][len(script.samples[0]) : -len(script.samples[1])]
    frame = script.context("x")
    tail = min(first_difference(frame[::-1], script.context("y")[::-1]), 8)
    expect("tokens around the tool's answer", answer[:4] + answer[-tail:], frame[:4] + frame[-tail:])
    script.expect(episode, answer)


@rule("tokens.loop-budget", source=LOOP_DOCS)
@cases(ends_in=("single-turn", "first-sample", "tool-result", "second-sample"))
@cases(ends_in=("single-turn", "first-sample", "tool-result", "second-sample"), model_type=OLDER_MODELS)
def loop_budget(backend: Backend, oracle: Oracle, files: Workspace, ends_in: str, **model: Any) -> None:
    """A response never exceeds `max_response_length`. What is kept is the start of the unbounded one.

    A tool result that does not fit may be cut or left out. Sampled tokens that fit are all kept.
    """
    script = Script(oracle, files, call("echo", "on and on"), "the very end", **model)
    first, context = script.samples[0], script.context("on and on")
    budget = len(first) + {"tool-result": 5, "second-sample": len(context) + 5}.get(ends_in, -5)
    episode = script.run(backend, {"data.max_response_length": budget}, tools=ends_in != "single-turn")
    length = len(first) if ends_in == "tool-result" and len(episode["response"]) == len(first) else budget
    expect("response", episode["response"], (first + context + script.samples[1])[:length])
    expect("mask", episode["mask"], ([1] * len(first) + [0] * len(context) + [1] * budget)[:length])
    if episode["log_probs"] is not None:
        expect("number of log-probabilities", len(episode["log_probs"]), length)


LIMITS = {
    "max_assistant_turns": (2, [["a", "b"]]),
    "max_user_turns": (2, [["a", "b"], ["c"]]),
    "max_parallel_calls": (1, [["a"], ["c"], ["d"]]),
}


@rule("tokens.loop-limits", source=LOOP_DOCS)
@cases(limit=LIMITS)
@cases(limit=LIMITS, model_type=OLDER_MODELS)
def loop_limits(backend: Backend, oracle: Oracle, files: Workspace, limit: str, **model: Any) -> None:
    """The limits on turns and on parallel calls are exact.

    One turn more is a different task, and costs a rollout's tail latency.
    """
    value, answered = LIMITS[limit]
    script = Script(
        oracle, files, call("echo", "a") + call("echo", "b"), call("echo", "c"), call("echo", "d"), "the end", **model
    )
    script.expect(
        script.run(backend, {f"{MULTI_TURN}.{limit}": value}), *(script.context(*texts) for texts in answered)
    )


@rule("tokens.loop-truncation", source=LOOP_DOCS)
@cases(side=("left", "middle", "right"))
@cases(side=("left", "middle", "right"), model_type=OLDER_MODELS)
def loop_truncation(backend: Backend, oracle: Oracle, files: Workspace, side: str, **model: Any) -> None:
    """A long tool result loses the side that `tool_response_truncate_side` names, down to `max_tool_response_length`.

    An error message is at the end of an output, and a title at its start.
    """
    script = Script(oracle, files, call("echo", "1" * 10 + "2" * 10 + "3" * 10), "the end", **model)
    episode = script.run(
        backend, {f"{MULTI_TURN}.max_tool_response_length": 10, f"{MULTI_TURN}.tool_response_truncate_side": side}
    )
    unsampled = [token for token, bit in zip(episode["response"], episode["mask"], strict=True) if not bit]
    kept = "".join(filter(str.isdigit, oracle.call("template.spell", path=script.path, ids=unsampled)))
    expect(
        "part of the result that is kept",
        kept,
        {"left": "3" * 10, "middle": "1" * 5 + "3" * 5, "right": "1" * 10}[side],
    )


@rule("tokens.loop-media", source="A direct call of the checkpoint's processor")
@cases(result=("kept", "over-budget"))
@cases(result=("kept", "over-budget"), model_type=with_older(["qwen2_5_vl"]))
def loop_media(backend: Backend, oracle: Oracle, files: Workspace, result: str, **model: Any) -> None:
    """A rollout's features are those of the images whose placeholders its stream holds, in their order.

    That includes an image from a tool, and excludes one whose turn did not fit in the budget.
    """
    first = sized_for(model.get("model_type", ""), image(1))
    prompt = [{"role": "user", "content": [first, {"type": "text", "text": "What is on?"}]}]
    script = Script(oracle, files, call("look", "x"), "the end", prompt=prompt, **model)
    shown = [image(7, 32, 16)]
    episode = script.run(
        backend, ({} if result == "kept" else {"data.max_response_length": len(script.samples[0]) + 8})
    )
    if result == "kept":
        script.expect(episode, script.context(shown))
    whole = script.render([*prompt, {"role": "user", "content": shown}] if result == "kept" else prompt)
    expect("features", episode["features"], whole["features"], SAME_PIXELS)
    (pad,) = oracle.call("template.encode", path=script.path, texts=["<|image_pad|>"])[0]
    stream = episode["prompt"] + episode["response"]
    expect("number of image placeholders", stream.count(pad), whole["ids"].count(pad))
    require(find(script.samples[0], stream) >= 0, "the sample was changed", expected=script.samples[0], observed=None)
