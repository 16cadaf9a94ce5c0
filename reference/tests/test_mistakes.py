"""A job that cannot learn is refused before its first step, or read as it was meant."""

import json
import signal
import subprocess
import sys
import time

import pyarrow.parquet
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from rlref.config import HFModelConfig
from rlref.data import MultiTurnSFTDataset, RLHFDataset
from rlref.data.files import read_rows
from rlref.data.scorers import is_right
from rlref.errors import UsageError, plain_errors
from rlref.tokens import create_continuous_token_builder
from rlref.tokens.episode import check_format
from rlref.tokens.tools import FunctionTool

MODEL, ACTOR, TURNS = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "rollout.multi_turn"))
SHORT = ["data.train_max_samples=32", "data.val_files=null", "trainer.total_training_steps=2"]
QUESTION = {"role": "user", "content": "How many are left?"}


def dataset(tmp_path, loaded, row, kind=RLHFDataset, **config):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    return kind(str(file), loaded.tokenizer, config, loaded.processor)


@pytest.mark.parametrize("kind", [RLHFDataset, MultiTurnSFTDataset])
@pytest.mark.parametrize(
    ("template", "role"), [("mine.jinja", "system"), ("{{ messages[0].content }}<|im_end|>", "user")]
)
def test_a_template_that_leaves_a_message_out_is_refused(tmp_path, checkpoint, kind, template, role):
    prompt = [{"role": "system", "content": "Count."}, QUESTION]
    row = {"prompt": prompt, "messages": [*prompt, {"role": "assistant", "content": "Two."}]}
    with pytest.raises(UsageError, match=f"line 1: the chat template leaves out its {role} message"):
        dataset(tmp_path, HFModelConfig(path=checkpoint("llama"), custom_chat_template=template), row, kind)


def test_a_template_may_escape_a_text_and_a_tokenizer_normalise_it(tmp_path, checkpoint):
    loaded = HFModelConfig(path=checkpoint("qwen3_5"), custom_chat_template="{{ messages | tojson }}")
    assert len(dataset(tmp_path, loaded, {"prompt": 'A "cafe\u0301"\n<|im_end|>'})) == 1


def test_a_tokenizer_that_loses_text_is_refused(tmp_path, toy):
    with pytest.raises(UsageError, match=r"decode to '12', and not to '1 2'.*tokenizer_class"):
        dataset(tmp_path, HFModelConfig(path=str(toy().folder / "model")), {"prompt": "1 2"})


def test_an_sft_row_whose_reply_is_cut_off_is_refused(tmp_path, checkpoint):
    row, loaded = {"messages": [QUESTION, {"role": "assistant", "content": "Two."}]}, HFModelConfig(checkpoint("llama"))
    with pytest.raises(UsageError, match=r"no token of a reply is within data\.max_length=8"):
        dataset(tmp_path, loaded, row, MultiTurnSFTDataset, max_length=8, truncation="right")


def test_a_checkpoint_with_a_doubled_prefix_is_refused(toy):
    run = toy("digits", "qwen3_5")
    weights = load_file(file := run.folder / "model/model.safetensors")
    save_file({key.replace("language_model.", "language_model." * 2): weights[key] for key in weights}, file)
    with pytest.raises(UsageError, match=r"weights would be random.*language_model\.language_model"):
        run.run("run", *SHORT)


def test_a_format_must_parse_the_templates_own_call(checkpoint):
    builder = create_continuous_token_builder(HFModelConfig(checkpoint("qwen3_5")).tokenizer, hf_model_type="qwen3_5")
    tools = {"look": FunctionTool(print, {"type": "function", "function": {"name": "look"}})}
    check_format(builder, tools, "qwen3_coder")
    with pytest.raises(UsageError, match=r"format: hermes does not parse.*Set it to qwen3_coder"):
        check_format(builder, tools, "hermes")


@pytest.mark.parametrize(("rate", "dtype"), [(1e-6, torch.float32), (1e-2, torch.bfloat16)])
def test_weights_are_kept_in_bfloat16_only_if_updates_survive_that(toy, rate, dtype):
    run = toy()
    run.run("run", *SHORT, f"{ACTOR}.optim.lr={rate}", f"{ACTOR}.fsdp_config.model_dtype=bf16")
    after, before = (
        each["lm_head.weight"] for each in (run.weights("run", 2), load_file(run.folder / "model/model.safetensors"))
    )
    assert (after.dtype, (after != before.to(dtype)).float().mean() > 0.7) == (dtype, True)


def test_an_adapters_dropout_leaves_the_first_update_on_policy(toy):
    run = toy()
    run.run("first", *SHORT, f"{MODEL}.lora_rank=4", f"{ACTOR}.optim.lr=0.05")
    file = run.folder / "first/global_step_2/actor/lora_adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_dropout": 0.1}))
    metrics = run.run("run", *SHORT, f"{MODEL}.lora_adapter_path={file.parent}", "algorithm.use_kl_in_reward=true")
    assert [abs(step["actor/ppo_kl"]) < 1e-6 for _, step in metrics] == [True, True]


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [({}, 64), ({"max_pixels": 256}, 4), ({"resized_height": 16, "resized_width": 32}, 8), ({"detail": "low"}, None)],
)
def test_an_images_field_is_honoured_or_refused(tmp_path, checkpoint, fields, tokens):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    loaded, image = HFModelConfig(checkpoint("qwen3_5")), {"image": "a.png", **fields}
    in_a_part = {"prompt": [{"role": "user", "content": [{"type": "image", **image}]}]}
    for row in ({"prompt": "<image>?", "images": [image]}, in_a_part):
        if tokens is None:
            with pytest.raises(UsageError, match="a field 'detail'"):
                dataset(tmp_path, loaded, row)
        else:
            rows = dataset(tmp_path, loaded, row)
            assert (
                rows.builder.build_initial_tokens(rows[0]["raw_prompt"]).count(loaded.hf_config.image_token_id)
                == tokens
            )


@pytest.mark.parametrize(
    ("required", "arguments", "said"),
    [(None, {"a": 1, "b": None}, True), (["b"], {"a": 1, "b": None}, False), (["a"], {"a": 1}, False)],
)
def test_a_null_argument_stays_in_parquet_and_a_doubt_is_said(tmp_path, logs, required, arguments, said):
    tools = (
        {"tools": json.dumps([{"function": {"name": "f", "parameters": {"required": required}}}])} if required else {}
    )
    rows = [{"call": {"name": "f", "arguments": {"a": 1, "b": b}}, **tools} for b in (None, 2)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows")
    assert read_rows(tmp_path / "rows")[0].values["call"]["arguments"] == arguments
    assert ("cannot tell null from absent" in logs.text) == said


def test_a_parquet_file_with_over_2_gib_of_images_is_read(tmp_path):
    part = pyarrow.Table.from_pylist([{"images": [{"bytes": bytes(2**24)}]}] * 13)
    with pyarrow.parquet.ParquetWriter(tmp_path / "rows", part.schema) as writer:
        writer.write_table(pyarrow.concat_tables([part] * 10))
    assert len(read_rows(tmp_path / "rows")) == 130


@pytest.mark.parametrize(
    ("answer", "truth", "right"),
    [
        ("10_2", "10_8", False),
        ("5 cm", "5 m", False),
        (r"5\text{ km}", r"5\,\mathrm{m}", False),
        ("listen", "silent", False),
        (r"\text{seat}", r"\text{east}", False),
        ("0.0000002", "0.0000001", False),
        ("10_{8}", "10_8", True),
        (r"5 \text{ cm}", "5", True),
        (r"\text{East}", "east", True),
        ("2yx", "2xy", True),
        ("2y+3x", "3x+2y", True),
        ("10^{-7}", "0.0000001", True),
        ("0.333333", r"\frac13", True),
        ("0", "0.0", True),
    ],
)
def test_an_answer_that_only_looks_right_earns_nothing(answer, truth, right):
    assert is_right(answer, truth) == right


def test_a_key_of_the_text_model_points_to_text_config(checkpoint):
    with pytest.raises(UsageError, match=r"Set override_config\.text_config\.rope_scaling"):
        HFModelConfig(checkpoint("qwen3_5"), override_config={"rope_scaling": {"rope_type": "yarn", "factor": 4.0}})


def test_a_cap_on_memory_gets_a_message():
    with pytest.raises(SystemExit, match=r"^error: out of memory"), plain_errors():
        torch.empty(2**60, dtype=torch.uint8)


def with_a_tool(run, body, kind="def"):
    (file := run.folder / "tools.py").write_text(
        "import asyncio, pathlib, signal, time\nfrom rlref.tokens import function_tool\nloops = set()\n"
        f"@function_tool(schema={{'function': {{'name': 'roll'}}}})\n{kind} roll():\n    {body}\n"
    )
    return [*SHORT, f"{TURNS}.function_tool_path={file}"]


def test_a_tools_failures_are_counted_and_shown(toy, logs):
    run = toy("tool")
    for _, step in run.run("run", *with_a_tool(run, "raise ConnectionError('no sandbox')")):
        assert step["tools/failed"] == step["tools/calls"] > 0
    assert logs.text.count("ConnectionError: no sandbox") == 1


def test_all_calls_of_a_tool_share_one_event_loop(toy):
    run = toy("tool")
    words = with_a_tool(run, "loops.add(asyncio.get_running_loop()); assert len(loops) == 1", "async def")
    assert [(step["tools/calls"] > 1, step["tools/failed"]) for _, step in run.run("run", *words)] == [(True, 0)] * 2


@pytest.mark.parametrize(
    ("kind", "wait"), [("def", "time.sleep(600)"), ("async def", "await asyncio.to_thread(time.sleep, 600)")]
)
def test_ctrl_c_ends_a_run_whose_tool_hangs(toy, kind, wait):
    run = toy("tool")
    as_on_a_gpu = "signal.siginterrupt(signal.SIGINT, False)"
    body = f"{as_on_a_gpu}; pathlib.Path('{run.folder}/hangs').touch(); {wait}"
    words = run.words("run", *with_a_tool(run, body, kind))
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen([sys.executable, "-m", "rlref.main_ppo", *words], preexec_fn=restore) as process:
        while process.poll() is None and not (run.folder / "hangs").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        try:
            assert process.wait(20) == 130
        finally:
            process.kill()
