"""GSM8K (Cobbe et al., arXiv:2110.14168): its reward, and `python -m rlref.data.gsm8k RAW OUT` to convert its files."""

import argparse
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rlref.data.files import Row, read_rows
from rlref.errors import UsageError, plain_errors

DATA_SOURCE = "openai/gsm8k"
INSTRUCTION = 'Reason step by step, then write "####" and the final number.'
NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?"
GOES_ON = r"[.,eE]?\d|[eE]-\d|[¼-¾⅐-⅞²³k]\b|[ \t]*(?:[-+*/^×:=x][ \t]*[($]?)?\d|[ \t]*(?:[mb]illion|thousand)"


def final_answer(text: str) -> str | None:
    """The number after the last `####` that has one. None if that is only the start of `1/2`, `1e3` or the like."""
    found = re.findall(rf"####\s*\$?({NUMBER})({GOES_ON})?", text)
    return found[-1][0].replace(",", "") if found and not found[-1][1] else None


def compute_score(solution_str: str, ground_truth: Any, **_: Any) -> float:
    answer, truth = final_answer(solution_str), final_answer(f"#### {ground_truth}")
    return float(answer is not None and truth is not None and Decimal(answer) == Decimal(truth))


def convert(row: Row, split: str, index: int) -> dict[str, Any]:
    """In verl's schema, with `messages` for SFT as well."""
    question, solution = row.values.get("question"), row.values.get("answer")
    if not isinstance(question, str) or not isinstance(solution, str) or not (answer := final_answer(solution)):
        raise row.error('expected a "question", and an "answer" that ends in "#### NUMBER".')
    prompt = [{"role": "user", "content": f"{question} {INSTRUCTION}"}]
    return {
        "data_source": DATA_SOURCE,
        "prompt": prompt,
        "messages": [*prompt, {"role": "assistant", "content": solution}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": answer},
        "extra_info": {"split": split, "index": index, "question": question, "answer": solution},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Write train.parquet and test.parquet from raw GSM8K.")
    parser.add_argument("raw", type=Path, help="a folder with train and test files, as JSON Lines or Parquet")
    parser.add_argument("out", type=Path, nargs="?", default=Path("~/data/gsm8k"), help="default: %(default)s")
    arguments = parser.parse_args()
    raw, out = arguments.raw.expanduser(), arguments.out.expanduser()
    with plain_errors():
        tables = {}
        for split in ("train", "test"):
            names = (f"{split}.jsonl", f"{split}.json", f"{split}-*.parquet", f"{split}.parquet")
            files = next(filter(None, (sorted(raw.glob(name)) for name in names)), None)
            if not files or (out / f"{split}.parquet").resolve() in [file.resolve() for file in files]:
                raise UsageError(
                    f"{raw} must hold {split}.jsonl or {split}.parquet, which the output must not replace."
                )
            tables[split] = [convert(row, split, index) for index, row in enumerate(read_rows(files))]
        out.mkdir(parents=True, exist_ok=True)
        for split, rows in tables.items():
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out / f"{split}.parquet")
            print(f"{out / split}.parquet: {len(rows)} rows")


if __name__ == "__main__":
    main()
