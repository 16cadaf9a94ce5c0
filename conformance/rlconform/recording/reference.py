"""Recording the reference. Every rank has the whole batch."""

import dataclasses
import functools
from typing import Any

from rlconform.protocol.settings import MODEL, run_settings
from rlconform.recording.recorder import RECORDER
from rlconform.recording.rows import BatchRow
from rlconform.recording.verl import weights_before


def trained_rows(loop: Any, batch: Any) -> list[BatchRow]:
    columns = {key: value for key, value in batch.items() if hasattr(value, "shape")}
    if "old_log_probs" not in columns:  # A step with one update takes them from that.
        columns["old_log_probs"] = loop.worker.actor.infer(batch)["log_probs"]
    return [
        BatchRow(trial.prompt, trial.response, {key: columns[key][row] for key in columns})
        for row, trial in enumerate(batch.samples)
    ]


def tap_the_loop(module: Any) -> None:
    update, train_step, seen = module.PPOLoop._update, module.PPOLoop.train_step, list[int]()

    def record_and_update(loop: Any, role: str, settings: Any, loss: Any, batch: Any) -> Any:
        with RECORDER.guarded():
            if role == "actor" and len(seen) < RECORDER.options["steps"]:  # On all ranks alike, for the forward pass.
                seen.append(batch["step"])
                rows = trained_rows(loop, batch)
                if loop.ranks.leads and RECORDER.wants_a_step():
                    _record(loop, batch, rows)
        return update(loop, role, settings, loss, batch)

    def step_and_record(loop: Any, step: int, indices: list[int]) -> Any:
        metrics = train_step(loop, step, indices)
        with RECORDER.guarded():
            RECORDER.add_metrics(step, metrics)
        return metrics

    module.PPOLoop._update, module.PPOLoop.train_step = record_and_update, step_and_record


def _record(loop: Any, batch: Any, rows: list[BatchRow]) -> None:
    def value_of(key: str) -> Any:
        root, path = (loop.worker.model_config, key[len(MODEL) + 1 :]) if key.startswith(MODEL) else (loop.config, key)
        value = functools.reduce(lambda section, name: getattr(section, name, None), path.split("."), root)
        return None if dataclasses.is_dataclass(value) else value

    if not RECORDER.steps:
        dtype: Any = str(loop.worker.actor.dtype).removeprefix("torch.")
        settings = run_settings(value_of) | {"dtype": dtype, "sampler_dtype": dtype, "raw_log_probs": False}
        settings |= {"suppresses_placeholders": True, "global_mean": True}
        RECORDER.begin("rlref", loop.ranks.device.type, loop.worker.model_config.path, settings)
    RECORDER.add_step(batch["step"], rows, batch["index"], weights_before(batch["step"], value_of))
