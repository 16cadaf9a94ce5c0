"""The files of a job of real size, without weights: a 7B config, 150,000 tokens and a million rows."""

import itertools
import json
import shutil
import string
from pathlib import Path

import pyarrow.parquet

TOKENS, ROWS = 150_000, 1_000_000
QUESTION = (
    "A baker makes {} rolls before dawn, sells a third of them in the morning and half of the rest after noon, and "
    "gives four to a neighbour. How many are left at night? Think step by step, and give the result after ####."
)


def _write_model(folder):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/checkpoints/llama", folder)
    (folder / "model.safetensors").unlink()
    tokenizer, config = (json.loads((folder / name).read_bytes()) for name in ("tokenizer.json", "config.json"))
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    words = itertools.chain(
        (f"Ġ{word}"[:end] for word in QUESTION.split() for end in range(2, len(word) + 2) if word.isalpha()),
        ("".join(each) for size in (2, 3, 4) for each in itertools.product(string.ascii_lowercase, repeat=size)),
    )
    while len(vocabulary) < TOKENS:
        if (word := next(words)) not in vocabulary:
            vocabulary[word] = len(vocabulary)
            merges.append([word[:-1], word[-1]])
    config |= {"vocab_size": TOKENS, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))


def write_large_job(folder):
    """Returns the overrides that name them."""
    _write_model(folder / "model")
    for name, count in (("train", ROWS), ("test", 1000)):
        columns = {
            "prompt": [[{"role": "user", "content": QUESTION.format(row)}] for row in range(count)],
            "data_source": ["openai/gsm8k"] * count,
            "reward_model": [{"ground_truth": str(row)} for row in range(count)],
        }
        pyarrow.parquet.write_table(pyarrow.table(columns), folder / f"{name}.parquet")
    files = f"data.train_files={folder}/train.parquet data.val_files={folder}/test.parquet"
    return f"actor_rollout_ref.model.path={folder}/model {files}"
