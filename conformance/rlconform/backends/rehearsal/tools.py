"""Whether a job's tools reach its prompts as they were declared, and run when they are called."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from rlconform.backends.rehearsal.job import UserJob
from rlconform.backends.rehearsal.policy import Call, Policy
from rlconform.backends.rehearsal.rewards import REFUSED
from rlconform.backends.rehearsal.rows import Row
from rlconform.protocol.settings import ROLLOUT

TURNS = f"{ROLLOUT}.multi_turn"
TOOL_FILES = (f"{TURNS}.tool_config_path", f"{TURNS}.function_tool_path")
LOOP, LOOP_FILE = f"{ROLLOUT}.agent.default_agent_loop", f"{ROLLOUT}.agent.agent_loop_config_path"
FAILED = re.compile(r"(Error (when )?executing tool|Error: \w+(Error|Exception):|Unknown function)[^\n]*")
OF_ANY_CALL = re.compile(r"\b(create|execute)\(\) (got|missing|takes)|'await' expression")  # The stack's own.


def declared_tools(job: UserJob) -> list[Any]:
    """The schemas in its file. Whether the stack takes that file shows when it starts."""
    from omegaconf import OmegaConf

    with suppress(Exception):
        tools: Any = OmegaConf.to_container(OmegaConf.load(job[TOOL_FILES[0]]).tools)
        return [tool["tool_schema"] for tool in tools if tool["tool_schema"]["function"]["name"]]
    return []


def _lost(declared: Any, shown: Any) -> Iterator[str]:
    for key, value in declared.items() if isinstance(declared, Mapping) and isinstance(shown, Mapping) else ():
        yield from _lost(value, shown[key]) if key in shown else [key] * (value is not None)


def check_tools(job: UserJob, policy: Policy, rows: list[Row], model: str) -> None:
    """After the steps, on the job's own rows and template."""
    file = next((key for key in TOOL_FILES if job.has(key)), None)
    usual, loops = (
        not job.program.own and not job[LOOP_FILE],
        {row.values.get("agent_name") or job[LOOP] for row in rows},
    )
    ran = [call for call in policy.calls if call.result is not None]
    if file and not ran and loops == {"single_turn_agent"}:
        where = f"Set {LOOP}=tool_agent." if not any(row.values.get("agent_name") for row in rows) else ""
        effect = f"The agent loop is single_turn_agent, which ends after one turn, though {file} is set."
        job.report(usual, "No tool is ever run", effect, where or "Set the rows' agent_name to tool_agent.")
    elif file and not policy.tools and usual:
        job.report(True, "No prompt tells of a tool", f"{file} has no effect.", f"Set {TURNS}.enable=true.")
    elif policy.unwritten and not policy.calls:
        effect = "A model that follows it makes none. If your prompts teach a form of their own, that was not tried."
        job.report(False, "The chat template writes no tool call", effect, f"Set {policy.template.custom_key}.")
    elif policy.calls and not ran:
        job.report(usual, "No tool call is ever run", *_why_none_runs(job, policy, model))
    for schema in declared_tools(job):
        name = schema["function"]["name"]
        if lost := sorted(set(_lost(schema, policy.tools.get(name)))):
            title = f"The prompt loses {', '.join(lost)} from the schema of {name}"
            fix = "Say the same in the parameter's description."
            job.report(False, title, "The model is not told what a valid call is.", fix)
    for call in {call.name: call for call in ran}.values():
        _check_result(job, call)
    if untried := sorted(policy.tools.keys() - {call.name for call in policy.calls} - policy.unwritten):
        job.skip(f"The tools {', '.join(untried)}.")


def _check_result(job: UserJob, call: Call) -> None:
    if not (failure := FAILED.search(call.result or "")):
        return
    if len(REFUSED) > call.refusals and not OF_ANY_CALL.search(failure[0]):
        job.skip(f"The result of the tool {call.name}, which asks a service or writes outside its folder.")
        return
    sure = bool(OF_ANY_CALL.search(failure[0]))
    effect = "The model gets the error for a result" + ("." if sure else ". The call's arguments were made up.")
    job.report(sure, f"The tool {call.name} fails", effect, error=failure[0][:300])


def _why_none_runs(job: UserJob, policy: Policy, model: str) -> tuple[str, str]:
    call, form = policy.calls[0], job[f"{TURNS}.format"]
    text, adapter = policy.template.tokenizer.decode(call.ids), job.scripts.adapter

    def parses(name: str) -> bool:
        with suppress(Exception):
            found = adapter.parse_calls(model=model, format=name, text=text, tools=list(policy.tools.values()))
            return [each["name"] for each in found] == [call.name]
        return False

    if form and not parses(form):
        others = [name for name in adapter.offers().get("tool_formats", ()) if parses(name)]
        fix = f"Set {TURNS}.format={others[0]}." if others else "Use a chat template whose calls a parser reads."
        return f"The template writes a call as {text.strip()!r:.200}, and the {form} parser finds none in that.", fix
    if job[key := f"{TURNS}.max_assistant_turns"] == 1:
        return "The episode ends with its first turn.", f"Set {key}=2 or more."
    return (
        f"An episode ends after a call of {len(call.ids)} tokens.",
        "Raise data.max_response_length, or the most turns.",
    )
