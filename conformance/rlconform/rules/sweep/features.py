"""What a generated job can have besides settings: rows, rewards, models and plug-ins as users have them."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR, MODEL, ROLLOUT
from rlconform.rules.rollout.plugins import FUNCTION_CALLS, FUNCTION_TOOLS
from rlconform.rules.shared import checkpoints
from rlconform.rules.shared.jobs import TEXTS
from rlconform.rules.tokens.conversations import TOOLS, conversation, image, sized_for, tool_schema
from rlconform.rules.tokens.loop import call

EPISODES = [*TEXTS, ["st", "uvwxy"]]  # Of four prompts, which two ranks divide.
RL, ALL = ("v1", "v0"), ("v1", "v0", "sft")
ON_RANKS = ("v0", "sft")  # Each rank runs the whole trainer, and those of v1 would order their rows differently.
StoredRow = dict[str, Any]


@dataclass(frozen=True)
class Feature:
    plan: dict[str, Any] = field(default_factory=dict)  # Fields of the job's `Plan`.
    config: Settings = field(default_factory=dict)
    row: Callable[[StoredRow, int], object] = lambda *_: None  # Edits the row with that number.
    trainers: tuple[str, ...] = RL
    is_promised: bool = True  # By verl's documentation. Otherwise it is only what people have.
    edit: Callable[[Path], None] | None = None  # Of the plainest checkpoint.


def _cells(column: str, *values: Any, trainers: tuple[str, ...] = RL, is_promised: bool = True) -> Feature:
    """The rows have the values in turn, in a column or in a field of one. `...` leaves it out."""

    def edit(row: StoredRow, number: int) -> None:
        section, _, name = column.rpartition(".")
        holder, value = row.get(section) if section else row, copy.deepcopy(values[number % len(values)])
        if holder is not None and value is ...:
            holder.pop(name, None)
        elif holder is not None:
            holder[name] = value

    return Feature(row=edit, trainers=trainers, is_promised=is_promised)


def _truth(form: Callable[[int], Any]) -> Feature:
    return Feature(row=lambda row, number: row["reward_model"].update(ground_truth=form(number)))


def _opening(*messages: tuple[str, str]) -> Feature:
    def edit(row: StoredRow, number: int) -> None:
        row["prompt"][:0] = [{"role": role, "content": text} for role, text in messages if number != 1]

    return Feature(row=edit, trainers=ALL)


def _after_a_call(row: StoredRow, number: int) -> None:
    row["prompt"][:0], row["tools"] = [*conversation(["tool"]), {"role": "assistant", "content": "Done."}], TOOLS[:1]


def _evened(row: StoredRow, number: int) -> None:
    row["prompt"][-1]["content"] = re.sub(r"\?+$", "", row["prompt"][-1]["content"])


def _with_its_loop(row: StoredRow, number: int) -> None:
    row["agent_name"] = "tool_agent" if number > 1 else "single_turn_agent"


def _as_parts(row: StoredRow, number: int) -> None:
    for message in row["prompt"] if "images" not in row else ():
        message["content"] = [{"type": "text", "text": message["content"]}]


def _pictures(model_type: str, counts: tuple[int, ...]) -> Feature:
    def edit(row: StoredRow, number: int) -> None:
        row["images"] = [sized_for(model_type, image(number + each))["image"] for each in range(counts[number])]
        row["prompt"][-1]["content"] = "<image>" * counts[number] + row["prompt"][-1]["content"]

    return Feature({"model": model_type}, row=edit, trainers=ALL)


def _filmed(model_type: str) -> Feature:
    def edit(row: StoredRow, number: int) -> None:
        frames = [sized_for(model_type, image(number + frame, 16, 16))["image"] for frame in range(4)]
        row["videos"] = [{"video": frames}]
        row["prompt"][-1]["content"] = "<video>" + row["prompt"][-1]["content"]

    return Feature({"model": model_type}, {"data.max_prompt_length": 1024}, edit, is_promised=False)


def _saved_with(edit: Callable[[Path], None], config: Settings | None = None) -> Feature:
    return Feature(config=config or {}, trainers=ALL, is_promised=False, edit=edit)


def _returning(expression: str, is_promised: bool = True, **plan: Any) -> Feature:
    return Feature({"reward": f"return {expression}", **plan}, is_promised=is_promised)


def _with_an_extra(expression: str, is_promised: bool = True) -> Feature:
    return _returning(f'{{"score": score, "extra": {expression}}}', is_promised)


def _calling(*turns: str, **plan: Any) -> Feature:
    """Each prompt has an episode with these turns, and one without a call."""
    return Feature({"texts": [[[*turns, "done"], "no" + "!" * number] for number in range(len(EPISODES))], **plan})


def _echo_with(**properties: Any) -> Feature:
    schema = tool_schema("echo", text="string")
    schema["function"]["parameters"]["properties"] |= properties
    return _calling(call("echo", "on"), tools=[schema])


# The first step's samples are kept, and the second trains on them again.
KEPT = {"enable": True, "steps": [1, 2], "action": "repeat"}
CACHED: Settings = {f"skip.{section}.{key}": KEPT[key] for section in ("rollout", "rollout_tq") for key in KEPT}
SEPARATE = {"trainer.v1.trainer_mode": "separate_async", "trainer.v1.separate_async.parameter_sync_step": 1}
SEPARATE |= {f"{ROLLOUT}.nnodes": 1, f"{ROLLOUT}.n_gpus_per_node": 1}
JUDGE = {"enable": True, "model_path": f"${{{MODEL}.path}}", "rollout.name": "vllm", "n_gpus_per_node": 1, "nnodes": 1}
JUDGED = {f"reward.reward_model.{key}": value for key, value in JUDGE.items()}
ROUTED = {f"{ROLLOUT}.enable_rollout_routing_replay": True, f"{ROLLOUT}.moe_load_balance_metrics_interval": 1}
PROFILED: Settings = {"global_profiler.tool": "torch", "global_profiler.steps": [1], f"{ACTOR}.profiler.enable": True}
PROFILED |= {f"{ACTOR}.profiler.all_ranks": True, f"{ACTOR}.profiler.tool_config.torch.contents": ["cpu"]}
TRUSTED: Settings = {f"{MODEL}.trust_remote_code": True}
EVEN = {"texts": [["ab", "cd"]] * len(EPISODES), "reward": "return sum(solution_str.encode()) % 8 / 4", "rewards": {}}
THOUGHTS = [[f"<think>\n{first}\n</think>\n\n{second}", first] for first, second in EPISODES]
ODD = "len(solution_str) % 2"
FEATURES: dict[str, Feature] = {
    "on=vllm": Feature({"engines": ["vllm"], "texts": None}),
    "on=megatron": Feature({"engines": ["megatron"]}, trainers=ALL),
    "on=two-ranks": Feature({"engines": ["flash_attn"], "ranks": 2}, trainers=ON_RANKS),
    "on=megatron-two-ranks": Feature({"engines": ["megatron"], "ranks": 2}, trainers=ON_RANKS),
    "validated": Feature({"validates": True}, trainers=ALL),
    "resumed": Feature(config={"trainer.save_freq": 1}, trainers=ALL),
    "exported=saver": Feature({"exporter": "saver"}),
    "exported=merger": Feature({"exporter": "merger"}),
    "dumped": Feature(config={f"trainer.{kind}_data_dir": f"$FOLDER/{kind}" for kind in ("rollout", "validation")}),
    **{
        f"logged={to}": Feature(config={"trainer.logger": [to]}, trainers=ALL)
        for to in ("console", "file", "tensorboard")
    },
    "sampler=colocated": Feature({"sync": "colocated"}),
    "sampler=apart": Feature({"sync": "apart"}),
    "sampler=own": Feature({"texts": None}),
    "profiled": Feature(config=PROFILED),
    "sampler=cached": Feature(config=CACHED, is_promised=False),
    "sampler=asynchronous": Feature({"sync": "apart"}, SEPARATE, trainers=("v1",), is_promised=False),
    "judged=shared": Feature(config=JUDGED),
    "judged=apart": Feature(config=JUDGED | {"reward.reward_model.enable_resource_pool": True}),
    "model=routed": Feature({"model": "qwen3_moe"}, ROUTED, is_promised=False),
    "lora": Feature(config={f"{MODEL}.lora_rank": 4}),
    "anchored": Feature(config={f"{ACTOR}.use_kl_loss": True}),
    "ungrouped": Feature(config={f"{ROLLOUT}.n": 1, "algorithm.adv_estimator": "reinforce_plus_plus"}),
    "reward=constant": _returning("1.0", rewards={text: 1.0 for texts in EPISODES for text in texts}),
    "files=jsonl": Feature(),
    "files=json": Feature(),
    "files=two": Feature(trainers=ALL),
    "rows=no-extra-info": _cells("extra_info", ...),
    "rows=null-extra-info": _cells("extra_info", {"index": 0}, None),
    "rows=no-index": _cells("extra_info.index", ...),
    "rows=equal-index": _cells("extra_info.index", 0),
    "rows=text-index": _cells("extra_info.index", "a", "b", "c", "d"),
    "rows=null-field": _cells("extra_info.note", "x", None),
    "rows=null-tool-arguments": _cells("extra_info.tools_kwargs", None),
    "rows=nested": _cells("extra_info.tests", {"in": [[1, 2], []], "by": {"a": 0.5}}, {"in": [], "by": {"b": "c"}}),
    "rows=numeric-truth": _truth(int),
    "rows=list-truth": _truth(lambda number: [str(number)] * (number + 1)),
    "rows=null-column": _cells("comment", "x", None, trainers=ALL),
    "rows=numeric-column": _cells("difficulty", 0.5, 2.0, trainers=ALL),
    "rows=list-column": _cells("tags", ["a", "b"], [], ["c"], trainers=ALL),
    "rows=even-list-column": _cells("span", [1, 2], [3, 4], trainers=ALL),
    "rows=uid-column": _cells("uid", "a", "b", "c", "d", is_promised=False),
    "rows=no-images": Feature(row=lambda row, _: row.setdefault("images", []), trainers=ALL),
    "rows=null-images": Feature(row=lambda row, _: row.setdefault("images", None), trainers=ALL, is_promised=False),
    "rows=one-source": _cells("data_source", "org/name"),
    "prompt=system": _opening(("system", "Be brief.")),
    "prompt=turns": _opening(("user", "Ready?"), ("assistant", "Yes.")),
    "prompt=not-ascii": _opening(("system", "Größe ≥ 三 \U0001f642")),
    "prompt=parts": Feature(row=_as_parts, trainers=ALL),
    "prompt=tool-call": Feature(row=_after_a_call, trainers=("sft",), is_promised=False),
    "lengths=equal": Feature(EVEN, row=_evened, trainers=ALL),
    "replies=cut": Feature(config={"data.max_response_length": 4}),
    "replies=thoughts": Feature({"texts": THOUGHTS}, trainers=ALL, is_promised=False),
    **{
        f"model={model_type}-{name}": _pictures(model_type, counts)
        for model_type in ("qwen3_5", "qwen2_5_vl")
        for name, counts in {"images": (1, 1, 1, 1), "some-images": (0, 2, 0, 1)}.items()
    },
    **{f"model={model_type}-videos": _filmed(model_type) for model_type in ("qwen3_5", "qwen2_5_vl")},
    **{f"model={model_type}": Feature({"model": model_type}, trainers=ALL) for model_type in checkpoints.VISION_MODELS},
    "model=own-tokenizer": _saved_with(checkpoints.custom_code, TRUSTED),
    "model=own-code": _saved_with(checkpoints.new_architecture, TRUSTED),
    "model=tied": _saved_with(checkpoints.tied),
    "model=no-pad-token": _saved_with(checkpoints.no_pad_token),
    "model=no-generation-config": _saved_with(checkpoints.no_generation_config),
    "model=template-in-tokenizer": _saved_with(checkpoints.template_in_tokenizer),
    "reward=float": _returning("score"),
    "reward=async": Feature({"asynchronous": True}),
    "reward=int": _returning("int(8 * score)", rewards={}),
    "reward=bool": _returning(f"{ODD} == 1", rewards={}),
    "reward=numpy": _returning("numpy.float32(score)"),
    "reward=tensor": _returning("__import__('torch').tensor(score)", is_promised=False),
    "reward=score-alone": _returning('{"score": score}'),
    "reward=bool-extra": _with_an_extra(f"{ODD} == 1"),
    "reward=numpy-extra": _with_an_extra(f"numpy.int64({ODD}), 'flag': numpy.bool_({ODD})"),
    "reward=null-extra": _with_an_extra(f"1.0 if {ODD} else None", is_promised=False),
    "reward=nan-extra": _with_an_extra(f"1.0 if {ODD} else float('nan')", is_promised=False),
    "reward=list-extra": _with_an_extra("[1] * len(solution_str)", is_promised=False),
    "reward=mapping-extra": _with_an_extra("{'letters': len(solution_str)}", is_promised=False),
    "reward=some-extras": _returning(f'{{"score": score, **({{"extra": 1}} if {ODD} else {{}})}}', is_promised=False),
    "tools=plain": _echo_with(),
    "tools=enum": _echo_with(level={"type": "integer", "enum": [1, 2]}),
    "tools=nullable": _echo_with(limit={"type": ["integer", "null"]}),
    "tools=any-of": _echo_with(limit={"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None}),
    "tools=nested": _echo_with(
        at={"type": "array", "items": {"type": "object", "properties": {"x": {"type": "number"}}}}
    ),
    "tools=two-rounds": _calling(call("echo", "a"), call("echo", "b"), tools=TOOLS[:1]),
    "tools=two-at-once": _calling(call("echo", "a") + call("echo", "b"), tools=TOOLS[:1]),
    "tools=failing": _calling(call("fail", "a"), tools=TOOLS[:2]),
    "tools=unknown": _calling(call("absent", "a"), tools=TOOLS[:1]),
    "tools=functions": _calling(f"<tool_call>{next(iter(FUNCTION_CALLS))}</tool_call>", function_tools=FUNCTION_TOOLS),
    "loop=by-row": Feature({"tools": TOOLS[:1]}, {f"{ROLLOUT}.agent.num_workers": 2}, _with_its_loop),
    "loop=smallest": Feature({"agent_loop": "smallest"}),
}


def feature_of(choice: str) -> Feature | None:
    """The stack names its architectures and its plug-ins."""
    name, _, value = choice.partition("=")
    of_the_stack = (
        Feature({"model": value}, trainers=ALL, is_promised=False) if name == "model" else Feature(trainers=ALL)
    )
    return FEATURES.get(choice, of_the_stack if value and name in ("model", "plug-in") else None)
