"""A user's own tools and agent loops, in a whole job."""

from dataclasses import replace

from rlconform.laws.scores import scores
from rlconform.protocol.settings import ROLLOUT
from rlconform.rules.rollout.formats import FORMATS
from rlconform.rules.shared.jobs import Plan, each_sample, stored_row, text_of
from rlconform.rules.shared.offered import BOTH, default_trainer, with_feature
from rlconform.rules.tokens.conversations import TOOLS
from rlconform.rules.tokens.loop import call
from rlconform.testing import Backend, Oracle, Workspace, cases, expect, require, rule


def with_tools(entrypoint: str) -> Plan:
    """Each prompt has an episode with a call, and one without."""
    rows = [stored_row(prompt) for prompt in range(2)]
    for prompt, row in enumerate(rows):
        options = {"echo": {"create_kwargs": {"prefix": "%" * (prompt + 1)}}}
        row["extra_info"] |= {"need_tools_kwargs": True, "tools_kwargs": options}
    texts = [[[call("echo", f"{prompt}"), "done"], "at once" + "!" * prompt] for prompt in range(2)]
    config = {"data.max_prompt_length": 384, "data.max_response_length": 128, f"{ROLLOUT}.val_kwargs.n": 2}
    return Plan(entrypoint, config, texts, rows, tools=TOOLS[:1], validates=True)


@rule("rollout.tool-arguments", source="verl's `tools_kwargs`")
@cases(entrypoint=default_trainer)
@cases(entrypoint=BOTH, tier="full")
def tool_arguments(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """A tool is created with its own row's arguments, in training and in validation. Its output is not trained on.

    They hold the row's sandbox, its database or its answer. A tool without them still answers something.
    """
    job = with_tools(entrypoint).run(backend, files)
    unsampled = (
        [token for token, bit in zip(row["response"], row["mask"], strict=True) if not bit] for row in job.rows()
    )
    expect("prefixes in each row's untrained tokens", [text_of(ids).count("%") for ids in unsampled], [1, 0, 2, 0])
    prefixes = sorted([call["truth"], call["text"].count("%")] for call in job.reward_calls() if "done" in call["text"])
    expect("prompt and prefix of each episode with a call", prefixes, [["0", 1]] * 2 + [["1", 2]] * 2)


@rule("rollout.tool-rewards", source="verl's `BaseTool.execute`")
@cases(entrypoint=default_trainer)
@cases(entrypoint=BOTH, tier="full")
def tool_rewards(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """The reward function learns of its own episode's turns and tool rewards, and its score lands on the last token.

    Samples of one prompt start from one row, and whatever is written into that row reaches them all.
    """
    job = with_tools(entrypoint).run(backend, files)
    seen = sorted(
        [call["truth"], *(call["extra_info"].get(key) or 0 for key in ("num_turns", "tool_rewards"))]
        for call in job.reward_calls()
    )
    right = [["0", 2, 0], ["0", 4, [2.0]], ["1", 2, 0], ["1", 4, [3.0]]]
    expect("prompt, turns and tool rewards of each call", seen, [each for each in right for _ in range(2)])
    expect("number of rows with a score", sum(any(row["scores"]) for row in job.rows()), 4)


FUNCTION_TOOLS = '''
@function_tool
def join(words: list[str], times: int = 1, glue: str | None = None) -> str:
    """Join words.

    Args:
        words: The words.
        times: How often.
        glue: What stands between them.
    """
    return (glue or "").join(words) * times


@function_tool("report")
async def as_a_mapping(city: str) -> dict:
    """Report on a city.

    Args:
        city: Its name.
    """
    return {"in": city}
'''
FUNCTION_CALLS = {
    '{"name": "join", "arguments": {"words": ["x", "y"], "times": 2, "glue": "+"}}': "x+yx+y",
    '{"name": "join", "arguments": {"words": ["q", "r"]}}': "qr",
    '{"name": "report", "arguments": {"city": "Oslo"}}': '{"in": "Oslo"}',
}


@rule("rollout.function-tools", source="verl's `function_tool`")
@cases(entrypoint=default_trainer, tier="full")
def function_tools(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str) -> None:
    """A plain function is a tool: the prompt has its schema, a call has its defaults, and its value is the result.

    It may be asynchronous, have another name, take optional arguments and return a mapping.
    """
    texts = [[[f"<tool_call>{body}</tool_call>", "done"], "no"] for body in FUNCTION_CALLS]
    config = {"data.max_prompt_length": 1024, "data.max_response_length": 192}
    rows = Plan(entrypoint, config, texts, function_tools=FUNCTION_TOOLS).run(backend, files).rows()

    def spelled(ids: list[int]) -> str:
        return "".join(oracle.call("template.spell", path=files.checkpoint("llama"), ids=ids))

    absent = [word for word in ('"report"', '"glue"', '"integer"') if word not in spelled(rows[0]["prompt"])]
    expect("parts of the schemas that the prompt lacks", absent, [])
    for row, result in zip(rows[::2], FUNCTION_CALLS.values(), strict=True):
        seen = spelled([token for token, bit in zip(row["response"], row["mask"], strict=True) if not bit])
        require(result in seen, "wrong result of the tool", expected=result, observed=seen)


@rule("rollout.agent-loop", source="verl's `AgentLoopBase` and `AgentLoopOutput`")
@cases(with_feature("agent loops"), entrypoint=BOTH, loop=("smallest", "scoring"), tier="full")
def agent_loop(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, loop: str) -> None:
    """A user's agent loop is trained on, whether it gives only the fields that have no default or a score of its own.

    The stack's own loops fill in more than the interface asks for, and its trainer comes to rely on that.
    """
    rewards = {text: len(text) + 1.0 for _, text in each_sample()} if loop == "scoring" else None
    job = Plan(entrypoint, agent_loop=loop, validates=True, rewards=rewards).run(backend, files)
    expect("responses", [text_of(row["response"]) for row in job.rows()], [text for _, text in each_sample()])
    job.obeys(scores, oracle)


@rule("rollout.own-call", level="should", source="The chat template's own render of a call")
@cases(entrypoint=default_trainer, model_type=["qwen3_5"], tier="full")
def own_call(backend: Backend, files: Workspace, entrypoint: str, model_type: str) -> None:
    """With the default tool format, a call as the model's template writes it is run, or the job is refused.

    Otherwise no tool is ever called, and the run only looks slow to learn.
    """
    plan, written = with_tools(entrypoint), FORMATS["qwen3_coder"].call("echo", {"text": "on"})
    texts = [[[written, "a"], [written, "bc"]] for _ in plan.rows]
    plan = replace(plan, texts=texts, model=files.checkpoint(model_type), validates=False)
    job = plan.run_unless_refused(backend, files, "format")
    ran = job is None or all(0 in row["mask"] for row in job.rows())
    require(ran, "the template's own call is not run", expected="its result, or a refusal", observed="neither")
