"""The batches that other stacks dump: NeMo-RL's `train_data_step*.jsonl`, and slime's and miles's `train_data`."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from rlconform.auditing import pickles
from rlconform.protocol.record import TOKENS, RecordedStep, Row

NEMO = {"advantages": "advantages", "rollout_log_probs": "generation_logprobs", "old_log_probs": "prev_logprobs"}
SLIME = {name: name for name in ("advantages", "rollout_log_probs", "ref_log_probs", "values")}
SLIME["old_log_probs"] = "log_probs"
STEPS = 2  # Of a folder. Only the first has weights that a user can name.


def _row(ids: list[int], mask: list[Any], reward: Any, columns: dict[str, list[float]]) -> Row:
    """`mask` and `columns` end where the ids do."""
    count = len(mask)
    row: Any = {"prompt": ids[:-count], "response": ids[-count:], "mask": [int(bool(bit)) for bit in mask]}
    row |= {field: values[-count:] for field, values in columns.items() if len(values) >= count}
    if isinstance(reward, int | float):
        row["rewards"] = [0.0] * count
        row["rewards"][max((t for t, bit in enumerate(mask) if bit), default=0)] = reward
    return row


def _of_nemo(lines: Iterable[str]) -> Iterator[Row]:
    """Each value is in a batch of one, over the whole padded conversation."""
    for line in (line for line in lines if line.strip()):
        try:
            given = {key: value[0] for key, value in json.loads(line).items() if isinstance(value, list) and value}
        except ValueError:
            if line.endswith("\n"):
                raise
            return  # The file is cut off.
        length, mask = given["input_lengths"], given["token_loss_mask"]
        if given["sample_loss_mask"] and 1 in mask[1:length]:
            columns = {field: given[key][:length] for field, key in NEMO.items() if key in given}
            reward = given.get("filtered_rewards", given["rewards"])
            yield _row(given["token_ids"][:length], mask[mask.index(1, 1) : length], reward, columns)


def _of_slime(file: Path) -> Iterator[Row]:
    """slime lists its samples. miles, and slime before it, have a file of columns for each rank."""

    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, pickles.Tensor) else value

    dump = pickles.load(file)
    if dump.get("cp_size", 1) > 1:
        raise ValueError("under context parallelism, it has only a slice of each row")
    if "rollout_data" in dump:
        count = len(dump["rollout_data"]["tokens"])
        columns = {key: all for key, all in dump["rollout_data"].items() if isinstance(all, list) and len(all) == count}
        dump["samples"] = [{key: column[n] for key, column in columns.items()} for n in range(count)]
    for sample in dump["samples"]:
        if "loss_masks" not in sample:
            raise ValueError("it has no trainer's batch. Name the folder `train_data`")
        if mask := plain(sample["loss_masks"]):
            values = {field: plain(sample[key]) for field, key in SLIME.items() if sample.get(key) is not None}
            yield _row(plain(sample["tokens"]), mask, sample.get("rewards"), values)


def number_of(file: Path) -> int:
    """Of the step. slime counts from 0. A file that was renamed counts as a later one."""
    with suppress(TypeError):
        return int(re.search(r"step(\d+)\.jsonl$", file.name)[1])  # type: ignore[index]
    return int(found[1]) + 1 if (found := re.fullmatch(r"(\d+)(_\d+)?\.pt", file.name)) else 0


def rows_in(file: Path, lines: Iterable[str]) -> Iterator[Row]:
    return _of_slime(file) if file.suffix == ".pt" else _of_nemo(lines)


def first_steps(files: Sequence[Path]) -> list[tuple[int, list[Path]]]:
    return [(number, list(own)) for number, own in groupby(sorted(files, key=number_of), number_of)][:STEPS]


def step_of(number: int, rows: Iterable[Row]) -> RecordedStep:
    """Rows that several ranks have are taken once. A group is the rows of one prompt."""
    kept, groups, tokens = dict[str, Row](), dict[tuple[int, ...], int](), 0
    for row in rows:
        group = groups.setdefault(tuple(row["prompt"]), len(groups))
        kept.setdefault(json.dumps(row), row | {"group": group})
        if (tokens := tokens + len(row["prompt"] + row["response"])) > TOKENS // STEPS:
            break
    return {"number": number, "rows": list(kept.values()), "partial": True}
