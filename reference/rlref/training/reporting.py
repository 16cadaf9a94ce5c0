"""What a step and a validation report, under verl's names."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rlref.training.batch import Batch


def batch_metrics(batch: Batch, max_response_length: int) -> dict[str, float]:
    mask, samples = batch["response_mask"], batch.samples
    series = {
        "critic/score": batch["token_level_scores"].sum(-1).tolist(),
        "critic/rewards": batch["token_level_rewards"].sum(-1).tolist(),
        **{f"critic/{key}": batch[key][mask].tolist() for key in ("advantages", "returns", "values") if key in batch},
        "prompt_length": [len(sample.prompt) for sample in samples],
        "response_length": [len(sample.response) for sample in samples],
        # As in verl, the prompt and each round of tool results count as turns too.
        "num_turns": [2 * getattr(sample, "turns", 1) for sample in samples],
    }
    summaries: dict[str, Any] = {"mean": fmean, "max": max, "min": min}
    return {
        **{
            f"{name}/{key}": summary(values or [0])
            for name, values in series.items()
            for key, summary in summaries.items()
        },
        "response_length/clip_ratio": fmean(length == max_response_length for length in series["response_length"]),
        "perf/total_num_tokens": sum(map(len, samples)),
    }


def validation_metrics(trials: Sequence[Any], n: int) -> dict[str, float]:
    """For each data source, the mean of all that its reward returned. The core one is `acc`, or else the reward."""
    series = defaultdict(list)
    for trial in trials:
        values = {
            "reward": trial.scores["score"],
            **{key: value for key, value in trial.scores.items() if key != "score"},
        }
        for name, value in values.items():
            section = "val-core" if name == ("acc" if "acc" in values else "reward") else "val-aux"
            series[f"{section}/{trial.source or 'unknown'}/{name}/mean@{n}"].append(value)
    return {key: fmean(values) for key, values in series.items()}


def dump_trials(folder: str, step: int, trials: Sequence[Any], tokenizer: Any) -> None:
    file = Path(folder).expanduser() / f"{step}.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", encoding="utf-8") as stream:
        for trial in trials:
            prompt, response = (
                tokenizer.decode(ids, skip_special_tokens=True) for ids in (trial.prompt, trial.response)
            )
            line = {"input": prompt, "output": response, "gts": trial.truth, "step": step, **trial.scores}
            print(json.dumps(line, ensure_ascii=False, default=str), file=stream)
