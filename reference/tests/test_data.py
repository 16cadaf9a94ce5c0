import io
import json
import subprocess
import sys

import pytest
from PIL import Image

from rlref.config import HFModelConfig
from rlref.data import RLHFDataset, gsm8k
from rlref.data.files import read_rows
from rlref.errors import UsageError

ROWS = [{"prompt": "é one"}, {"prompt": [{"role": "user", "content": "two"}]}]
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
    ("text", "score"),
    [("#### 1,200", 1), ("#### 3 or #### 1200.", 1), ("1200", 0), ("#### 12000", 0), ("#### -1200", 0)],
)
def test_gsm8k_takes_the_last_marked_number(text, score):
    assert gsm8k.compute_score(solution_str=text, ground_truth="1200") == score


def test_raw_gsm8k_is_converted(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(json.dumps({"question": "Two dozen?", "answer": "2 * 12\n#### 24"}))
    subprocess.run([sys.executable, "-m", "rlref.data.gsm8k", tmp_path, tmp_path / "out"], check=True)
    (row,) = read_rows(tmp_path / "out/test.parquet")
    assert (row.values["data_source"], row.values["reward_model"]["ground_truth"]) == ("openai/gsm8k", "24")
