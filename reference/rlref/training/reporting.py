"""What a step and a validation report, under verl's names."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from rlref.training.batch import Batch
from rlref.training.folder import set_aside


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
    for sample in samples:
        for name, value in getattr(sample, "extras", {}).items():
            series.setdefault(f"reward_extra/{name}", []).append(value)
    clipped = fmean(length == max_response_length for length in series["response_length"])
    totals = {"response_length/clip_ratio": clipped, "perf/total_num_tokens": sum(map(len, samples))}
    return _summaries(series) | _tool_metrics(samples, "tools") | totals


def _tool_metrics(trials: Sequence[Any], section: str) -> dict[str, float]:
    counts = Counter({"calls": 0, "failed": 0, "invalid": 0})
    for trial in trials:
        counts.update([*["calls"] * trial.calls, *trial.failures])
    return {f"{section}/{name}": count for name, count in counts.items() if counts["calls"]}


def _summaries(series: dict[str, Any]) -> dict[str, float]:
    summaries: dict[str, Any] = {"mean": np.mean, "max": max, "min": min}
    return {
        f"{name}/{key}": float(of(values or [0])) for name, values in series.items() for key, of in summaries.items()
    }


def validation_metrics(trials: Sequence[Any], n: int) -> dict[str, float]:
    """For each data source, of all that its reward returned. The core one is `acc`, or else the reward."""
    series = defaultdict(list)
    with_acc = {trial.source for trial in trials if "acc" in trial.scores}
    for start in range(0, len(trials), n):
        group, source = trials[start : start + n], trials[start].source
        rows = [{"reward": trial.reward, **trial.extras} for trial in group]
        for name in dict.fromkeys(name for row in rows for name in row):
            having = [place for place, row in enumerate(rows) if name in row]
            values, votes = [rows[i][name] for i in having], [group[i].scores.get("pred") for i in having]
            is_core = name == ("acc" if source in with_acc else "reward")
            for metric, value in _of_one_prompt(np.array(values), votes, n):
                section = "val-core" if is_core and re.match(rf"(mean|best|maj)@{n}\b", metric) else "val-aux"
                series[f"{section}/{source or 'unknown'}/{name}/{metric}"].append(value)
    metrics = {key: float(np.mean(values)) for key, values in series.items()}
    metrics |= _tool_metrics(trials, "val-aux/tools")
    return metrics | _summaries({"val-aux/num_turns": [2 * trial.turns for trial in trials]})


def _of_one_prompt(values: np.ndarray, votes: list[Any], n: int) -> Iterator[tuple[str, float]]:
    """As in verl, `best@k`, `worst@k` and `maj@k` are means over draws of k samples with replacement."""
    yield f"mean@{n}", values.mean()
    if n > 1:
        yield f"std@{n}", values.std()
    for k in sorted({min(2**power, n) for power in range(1, n.bit_length() + 1)} - {1}):
        draws = _draws(len(values), k)
        results = {"best": values[draws].max(1), "worst": values[draws].min(1)}
        if None not in votes:
            cast = np.array([votes.index(vote) for vote in votes])[draws]  # [draws, k]
            support = (cast[:, :, None] == cast[:, None, :]).sum(-1)
            results["maj"] = values[draws[np.arange(len(draws)), support.argmax(1)]]
        for name, result in results.items():
            yield from ((f"{name}@{k}/mean", result.mean()), (f"{name}@{k}/std", result.std()))


@cache
def _draws(count: int, k: int) -> np.ndarray:
    return np.random.RandomState(42).choice(count, (1000, k))


def dump_trials(folder: str, step: int, trials: Sequence[Any], tokenizer: Any) -> None:
    file = Path(folder).expanduser() / f"{step}.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    set_aside(file)
    with file.open("w", encoding="utf-8") as stream:
        for trial in trials:
            prompt, response = tokenizer.batch_decode([trial.prompt, trial.response], skip_special_tokens=True)
            line = {"input": prompt, "output": response, "gts": trial.truth, "step": step, "score": trial.reward}
            line |= trial.extras | ({"pred": trial.scores["pred"]} if "pred" in trial.scores else {})
            print(json.dumps(line, ensure_ascii=False, default=str), file=stream)
