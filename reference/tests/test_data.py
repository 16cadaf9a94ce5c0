import io
import json
import subprocess
import sys
from unittest import mock

import pyarrow.parquet
import pytest
from PIL import Image

from rlref.config import HFModelConfig
from rlref.data import MultiTurnSFTDataset, RLHFDataset
from rlref.data.files import read_rows
from rlref.errors import UsageError
from rlref.tokens.vocabulary import Vocabulary
from rlref.toy import tasks

ROWS = [{"prompt": "é one"}, {"prompt": [{"role": "user", "content": "two"}]}]
ASKED = [{"role": "user", "content": "Hi"}]
FILLER = {"name": None, "tool_calls": None}
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def load(checkpoint, tmp_path):
    def dataset(rows, model="qwen3_5", **config):
        (file := tmp_path / "rows.jsonl").write_text(
            rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows))
        )
        loaded = HFModelConfig(path=checkpoint(model))
        return RLHFDataset(str(file), loaded.tokenizer, config, loaded.processor)

    return dataset


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n\r\n").encode(),
        json.dumps(ROWS, indent=2).encode(),
    ],
    ids=["byte-order mark", "utf-16", "crlf and blank lines", "one array"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, data):
    (file := tmp_path / "rows.jsonl").write_bytes(data)
    assert [row.values for row in read_rows(file)] == ROWS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a"', "not JSON"),
        (json.dumps({"prompt": str(ASKED)}), "not valid JSON.*json.dumps"),
        (json.dumps({"prompt": json.dumps(json.dumps(ASKED))}), "must be text, or a list of messages"),
        ('{"prompt": {"0": "a", "1": "b"}}', 'orient="records"'),
        ('{"prompt": "a", "agent_name": "mine"}', "no agent loop 'mine'"),
        ('{"question": "a"}', "it has no 'prompt'"),
        ('{"prompt": [{"role": "robot", "content": "a"}]}', "must be text, or a list of messages"),
        ('{"prompt": "<image>", "images": ["missing.png"]}', "cannot read the image missing.png"),
        ('{"prompt": "a", "images": ["missing.png"]}', "Write <image>"),
        (json.dumps({"prompt": "1" * 600}), "data.max_prompt_length is 512"),
        ('{"prompt": [{"role": "system", "content": "a"}]}', "needs a question"),
    ],
)
def test_a_bad_row_is_named_by_its_file_and_line(load, line, message):
    with pytest.raises(UsageError, match=rf"rows\.jsonl, line 4: .*{message}"):
        load(f"{LINES}\n{line}\n")


def test_an_image_may_be_a_path_beside_the_file_or_bytes(load, tmp_path):
    Image.new("P", (16, 8)).save(tmp_path / "a.png")
    dataset = load([{"prompt": "<image>?", "images": ["a.png"]}])
    from_path = dataset.builder.build_initial_tokens(dataset[0]["raw_prompt"])
    dataset.rows[0].values["images"] = [{"bytes": io.FileIO(tmp_path / "a.png").read(), "path": "elsewhere.png"}]
    assert dataset.builder.build_initial_tokens(dataset[0]["raw_prompt"]) == from_path
    assert from_path.count(dataset.builder.processor.image_token_id) == 2


def test_a_text_model_refuses_images(load):
    with pytest.raises(UsageError, match="no processor"):
        load([{"prompt": "<image>", "images": ["a.png"]}], "llama")


@pytest.mark.parametrize(
    "prompt",
    [json.dumps(ASKED), json.dumps(ASKED, indent=1), json.dumps(ASKED[0]), [json.dumps(ASKED[0])], [ASKED[0] | FILLER]],
)
def test_messages_stored_as_json_text_or_with_null_fields_are_the_messages(load, prompt):
    assert load([{"prompt": prompt, "images": None, "videos": float("nan")}], "llama")[0]["raw_prompt"] == ASKED


def test_a_question_that_is_other_json_stays_a_question(load):
    assert load([{"prompt": '[{"a": 1}]'}], "llama")[0]["raw_prompt"] == [{"role": "user", "content": '[{"a": 1}]'}]


def test_a_row_past_the_limit_is_refused_before_it_is_tokenized(load):
    with (
        mock.patch.object(Vocabulary, "encode", side_effect=AssertionError),
        pytest.raises(UsageError, match=r"line 1: it has 200,000,000 characters of text, and the limit is 4,000,000"),
    ):
        load([{"prompt": "a" * 200_000_000}])


def calling(arguments, **fields):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"messages": [*ASKED, {"role": "assistant", "content": None, "tool_calls": [call], **fields}]}


@pytest.fixture
def sft_texts(checkpoint, fixtures, tmp_path):
    def texts(rows, template="qwen2_5", parquet=False):
        (file := tmp_path / "rows").write_text("\n".join(map(json.dumps, rows)))
        if parquet:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
        text = template if "{" in template else (fixtures / f"templates/{template}.jinja").read_text()
        tokenizer = HFModelConfig(path=checkpoint("qwen3_5"), custom_chat_template=text).tokenizer
        dataset = MultiTurnSFTDataset(str(file), tokenizer, {})
        return [tokenizer.decode(dataset[index]["input_ids"]) for index in range(len(rows))]

    return texts


@pytest.mark.parametrize("parquet", [False, True])
def test_a_null_that_the_file_holds_stays_and_a_neighbours_field_does_not_come(sft_texts, parquet):
    first, second = sft_texts(
        [calling({"city": "Oslo", "unit": None}), calling({"days": 2, "unit": None})], parquet=parquet
    )
    assert '{"city": "Oslo", "unit": null}' in first
    assert ("days" in first, "city" in second) == (False, False)


CALLS = (
    "{% for m in messages %}<|im_start|>{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>{% endfor %}"
)


@pytest.mark.parametrize(
    "template",
    [
        "qwen2_5",
        "qwen3_5",
        CALLS.replace("CALL", "{{ c.function.name + c.function.arguments }}"),
        CALLS.replace("CALL", "{{ c.function.name }}{{ c.function.arguments }}"),
    ],
)
def test_arguments_as_json_text_give_the_tokens_of_the_object(sft_texts, template):
    as_object, as_text = sft_texts([calling({"city": "Oslo"}), calling('{"city": "Oslo"}')], template)
    assert as_object == as_text
    assert '{"city": "Oslo"}' in as_text or "<parameter=city>" in as_text


@pytest.mark.parametrize(
    ("arguments", "template", "message"),
    [('{"city": ', "qwen2_5", "'arguments' is text that is not valid JSON"), ({}, CALLS, "leaves out a tool call")],
)
def test_a_call_that_would_not_be_learnt_is_refused(sft_texts, arguments, template, message):
    with pytest.raises(UsageError, match=f"line 1: .*{message}"):
        sft_texts([calling(arguments)], template)


def test_a_template_that_hides_tool_results_is_refused_before_training(checkpoint, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Hi"}))
    template = CALLS.replace("in messages", "in messages if m.role != 'tool'")
    tokenizer = HFModelConfig(path=checkpoint("qwen3_5"), custom_chat_template=template).tokenizer
    with pytest.raises(UsageError, match="line 1: The chat template leaves out a tool message"):
        RLHFDataset(str(file), tokenizer, {"function_tool_path": tasks.__file__})


def test_raw_gsm8k_is_converted(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(json.dumps({"question": "Two dozen?", "answer": "2 * 12\n#### 24"}))
    subprocess.run([sys.executable, "-m", "rlref.data.gsm8k", tmp_path, tmp_path / "out"], check=True)
    (row,) = read_rows(tmp_path / "out/test.parquet")
    assert (row.values["data_source"], row.values["reward_model"]["ground_truth"]) == ("openai/gsm8k", "24")
