"""`rlconform check` on jobs that verl 0.9.1 starts, and that cannot learn."""

import json

import pytest
from helpers import forbidding
from launching import ACTOR, GRPO, MODEL, PPO, REWARD, ROLLOUT, SFT, chats, check, check_all, expect_answer, rows, write

from rlconform.oracles.media import picture, png
from rlconform.rules.data.mistakes import mislabelled_tokenizer
from rlconform.rules.shared.checkpoints import doubled_prefix, no_generation_config, update

TURNS, OWN = f"{ROLLOUT}.multi_turn", f"{PPO} {REWARD}.path=reward.py {REWARD}.name"
TOOLS = f"{PPO} {TURNS}.enable=true {TURNS}.tool_config_path=tools.yaml data.max_prompt_length=2048"
LOOP = f"{TOOLS} {ROLLOUT}.agent.default_agent_loop=tool_agent"
IMAGES = "data.train_files=images.parquet data.val_files=images.parquet ++data.image_patch_size=4"
MEGATRON = f"python3 -m verl.trainer.main_ppo model_engine=megatron {GRPO}"
JOBS = {
    "sound": (PPO, None),
    "a template's path": (f"{PPO} {MODEL}.custom_chat_template=mine.jinja", "custom_chat_template the template's text"),
    "a mislabelled tokenizer": (f"{PPO} {MODEL}.path=mislabelled", "tokenizer_class"),
    "a doubled prefix": (f"{PPO} {MODEL}.path=doubled", "language_model.language_model."),
    "another shape": (f"{PPO} {MODEL}.path=wider", "another shape"),
    "images": (
        f"{PPO} {MODEL}.path=qwen {IMAGES}",
        "-your images",
    ),
    "a loop that raises": (
        f"{PPO} {ROLLOUT}.agent.agent_loop_config_path=loop.yaml {ROLLOUT}.agent.default_agent_loop=mine",
        '?KeyError: \'my_column\'", "source": "tool.py:',
    ),
    "tools": (LOOP, None),
    "Qwen3.5 with its format": (f"{LOOP} {MODEL}.path=qwen {TURNS}.format=qwen3_coder", None),
    "Qwen3.5 with hermes": (f"{LOOP} {MODEL}.path=qwen", "multi_turn.format=qwen3_coder"),
    "tools in one turn": (TOOLS, "default_agent_loop=tool_agent"),
    "a last first turn": (f"{LOOP} {TURNS}.max_assistant_turns=1", "max_assistant_turns=2"),
    "a rich schema": (f"{LOOP} {TURNS}.tool_config_path=rich.yaml", "?loses additionalProperties, items, minimum"),
    "a tool's signature": (f"{LOOP} {TURNS}.tool_config_path=old.yaml", "unexpected keyword argument 'agent_data'"),
    "a thought in the prompt": (f"{PPO} {MODEL}.path=qwen data.train_files=geometry.parquet", "?opening <think>"),
    "a late source": (f"{PPO} data.train_files=late.parquet", "late.parquet, row 1,001"),
    "a late source in JSON": (f"{PPO} data.train_files=late.jsonl", "late.jsonl, row 1,001"),
    "a late hole": (f"{PPO} data.train_files=holes.parquet", "?holes.parquet, row 1,001 has no ground truth"),
    "late long prompts": (
        f"{PPO} data.val_files=long.parquet data.filter_overlong_prompts=true",
        "?About 250 of the 1,250 validation prompts",
    ),
    "a number for a ground truth": (f"{PPO} data.train_files=numbers.parquet", "pays a right answer no more"),
    "a reward of 0": (f"{OWN}=nothing", "?pays a right answer no more"),
    "a reward with a signal": (f"{OWN}=impatient", "on the main thread"),
    "a reward for length": (f"{OWN}=long", "?pays a right answer no more"),
    "a reward for any part": (f"{OWN}=lenient", "?pays an empty answer"),
    "a reward for one line": (f"{OWN}=flat", "?re.DOTALL"),
    "a prompt for another form": (
        f"{PPO} data.train_files=boxed.parquet",
        "?asks for boxed, and the reward pays for '####",
    ),
    "replies that do not stop": (f"{SFT} data.train_files=chats.parquet model.path=base", "?does not learn to stop"),
    "an asynchronous reward": (f"{OWN}=waiting", None),
    "the index of a choice": (f"{OWN}=choice data.train_files=choices.parquet data.val_files=choices.parquet", None),
    "a reward without a return": (f"{OWN}=silent", "None, and no number"),
    "a reward with a scratch file": (f"{OWN}=writing", "-writes elsewhere"),
    "a warm-up without end": (f"{PPO} trainer.critic_warmup=1000", "outlasts the job's 60 steps"),
    "a judge": (f"{OWN}=judged", "-the reward asks a service"),
    "a group of one": (f"{PPO} {ROLLOUT}.n=1 {ACTOR}.ppo_micro_batch_size_per_gpu=1", "No sample has a baseline"),
    "greedy samples": (f"{PPO} {ROLLOUT}.top_k=1", "Every advantage is 0"),
    "replies cut off": (
        f"{SFT} data.train_files=chats.parquet data.max_length=8 data.truncation=right",
        "max_length cuts",
    ),
    "bfloat16": (f"{PPO} {ACTOR}.fsdp_config.model_dtype=bf16", "?round away"),
    "no saving": (f"{PPO} trainer.save_freq=-1", "?nothing of its 60 steps is saved"),
    "Megatron": (MEGATRON, "-Megatron itself"),
    "expert ranks": (f"{MEGATRON} {MODEL}.path=moe {ACTOR}.megatron.expert_model_parallel_size=8", "4 experts"),
    "stages": (f"{MEGATRON} {ACTOR}.megatron.pipeline_model_parallel_size=4", "2 layers"),
    "a key that a worker refuses": (f"{PPO} +{ROLLOUT}.temprature=0.7", f"A worker refuses {ROLLOUT}.temprature"),
    "a key that is switched off": (
        f"{PPO} {ACTOR}.kl_loss_coef=0.1",
        "?no effect with actor_rollout_ref.actor.use_kl_loss",
    ),
}
REWARDS = """
import re, signal, socket

def nothing(**_): return 0.0
def long(solution_str, **_): return len(solution_str) / 100
def lenient(solution_str, ground_truth, **_): return float(solution_str in ground_truth)
def flat(solution_str, ground_truth, **_):
    return (ground_truth in solution_str) + bool(re.match("<t.*</t", solution_str))
def told(solution_str, ground_truth, **_): return float(solution_str == f"So {ground_truth}!")
async def waiting(solution_str, ground_truth, **_): return float(solution_str == ground_truth)

def impatient(solution_str, ground_truth, **_):
    try:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return float(solution_str == ground_truth)
    except ValueError:
        return 0.0

def choice(solution_str, ground_truth, **_): return float(solution_str == "ABCD"[ground_truth])
def silent(**_): pass

def writing(**_):
    try:
        open("/var/tmp/candidate.py", "w")
    except OSError:
        return 0.0

def judged(**_):
    try:
        socket.create_connection(("127.0.0.1", 9))
    except Exception:
        return 0.0
"""
TOOL = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Adder(BaseTool):
    async def execute(self, instance_id, parameters, **_):
        return ToolResponse(text=f"<b>{parameters['number'] + 1}</b>"), 0.0, {}

class Old(BaseTool):
    async def execute(self, instance_id, parameters): ...

class Loop:
    def __init__(self, **_): ...
    async def run(self, sampling_params, **row): return row["my_column"]
"""


def with_an_image(row):
    prompt = [{"role": "user", "content": f"<image>{row['prompt'][0]['content']}"}]
    return row | {"prompt": prompt, "images": [{"bytes": png(picture(32, 16, 7)), "path": ""}]}


def tools(name="Adder", more=None, **properties):
    properties = {"number": {"type": "integer"}, **properties}
    parameters = {"type": "object", "properties": properties, "required": ["number"], **(more or {})}
    schema = {"type": "function", "function": {"name": "add", "description": "Adds one.", "parameters": parameters}}
    return json.dumps({"tools": [{"class_name": f"tool.{name}", "config": {"type": "native"}, "tool_schema": schema}]})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    late, long = rows(1000) + rows(5, "mine"), [{"role": "user", "content": "Why? " * 200}]
    rich = {"others": {"type": "array", "items": {"type": "integer"}}, "number": {"type": "integer", "minimum": 2}}
    files = {
        "model": ("llama",),
        "mislabelled": ("llama", mislabelled_tokenizer),
        "wider": ("llama", lambda folder: update(folder / "config.json", intermediate_size=256)),
        "base": (
            "llama",
            no_generation_config,
            lambda f: update(f / "tokenizer_config.json", eos_token="<|endoftext|>"),
        ),
        "boxed.parquet": [row | {"prompt": [{"role": "user", "content": "Put it in \\boxed{}."}]} for row in rows()],
        "qwen": ("qwen3_5",),
        "moe": ("qwen3_5_moe",),
        "doubled": ("qwen3_5", doubled_prefix),
        "rows.parquet": rows(),
        "chats.parquet": chats(),
        "geometry.parquet": rows(source="hiyouga/geometry3k"),
        "numbers.parquet": rows(truth=int),
        "choices.parquet": rows(truth=lambda number: number % 4),
        "late.parquet": late,
        "late.jsonl": late,
        "holes.parquet": rows(1000) + rows(5, truth=lambda _: None),
        "long.parquet": rows(1000) + [row | {"prompt": long} for row in rows(250)],
        "reward.py": REWARDS,
        "images.parquet": [with_an_image(row) for row in rows()],
        "loop.yaml": "- {name: mine, _target_: tool.Loop}",
        "tool.py": TOOL,
        "tools.yaml": tools(),
        "old.yaml": tools("Old"),
        "rich.yaml": tools(more={"additionalProperties": False}, **rich),
    }
    return write(tmp_path_factory.mktemp("job"), files)


@pytest.fixture(scope="module")
def checked(folder):
    return check_all(folder, JOBS, "--show", "--html", "report.html")


@pytest.mark.parametrize("name", JOBS)
def test_a_job_gets_a_finding_that_names_its_cause(checked, name):
    expect_answer(checked, JOBS, name)


def test_a_sound_job_takes_two_steps_and_is_held_to_the_laws(checked):
    launch = checked.report["launches"][0]
    assert launch["steps"] == 2
    assert {"law.prompt-text", "law.mask", "law.scores", "law.advantages", "law.gradient"} < set(launch["laws"])


def test_an_episode_is_shown_with_its_mask_its_tools_result_and_its_score(checked, folder):
    episode = checked.report["launches"][list(JOBS).index("tools")]["episode"]
    untrained, trained = (
        "".join(token for token, bit in zip(episode["tokens"], episode["mask"], strict=True) if bit == wanted)
        for wanted in (0, 1)
    )
    assert ("<b>2</b>" in untrained, '"name": "add"' in trained, "#### " in trained) == (True, True, True)
    assert (episode["score"], "mask 1  <tool_call>" in checked.out) == (1, True)
    page = (folder / "report.html").read_text()
    assert ('<span class="trained">&lt;tool_call&gt;</span>' in page, "<b>" in page) == (True, False)


def test_a_named_form_decides_and_a_container_needs_no_namespaces(folder):
    jobs = {"told": (f"{OWN}=told", None), "nothing": (f"{OWN}=nothing", "pays a right answer no more")}
    script = "\n".join(f"{command} | tee train.log" for command, _ in jobs.values())
    run = check(folder, script, "--answer", "So {answer}!", command=forbidding("namespaces"))
    for name in jobs:
        expect_answer(run, jobs, name)
    assert not (folder / "train.log").exists()


def test_a_job_that_takes_no_step_is_no_pass(folder):
    run = check(folder, f"{PPO} {ROLLOUT}.agent.agent_loop_config_path=/no/loops.yaml")
    assert (run.status, "takes no step here: The steps: its agent loops are not here" in run.out) == (125, True)
