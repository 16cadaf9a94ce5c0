"""From a generated job's choices to its requests, and to its record."""

import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlconform.errors import BackendError
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.engines import ENGINES
from rlconform.protocol.host import HOST_FAILURE
from rlconform.protocol.record import Record, RecordedStep
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR, MEGATRON_SECTIONS, MODEL, ROLLOUT
from rlconform.protocol.sweep import FOLDER
from rlconform.protocol.tokens import StoredRows
from rlconform.protocol.training import Train, Trained
from rlconform.resources import FIXTURES
from rlconform.rules.shared.checkpoints import small_weights
from rlconform.rules.shared.engines import require_installed
from rlconform.rules.shared.jobs import Plan, stored_row
from rlconform.rules.sweep.choices import ENTRYPOINTS, Job, name_of
from rlconform.rules.sweep.features import EPISODES, feature_of
from rlconform.testing import Backend, Oracle, Workspace

STEPS = 2
DECIDES_THE_SAVES = re.compile("save_(freq|contents|strategy|lora_only)|ckpt_to_keep|val_only|critic_warmup")
HALF_PRECISION = re.compile("(fp|bf|float)16(=True)?$")
ROOMY = {"data.max_prompt_length": 1024, "data.max_response_length": 192}
PACKED = {f"{MODEL}.use_remove_padding": True, f"{ACTOR}.megatron.use_remove_padding": True}


class Draft:
    def __init__(self, job: Job, files: Workspace, oracle: Oracle) -> None:
        self.job, self._files = job, files
        rows, config = [stored_row(number) for number in range(len(EPISODES))], Settings()
        fields: dict[str, Any] = {"texts": EPISODES}
        edits = list[Callable[[Path], None]]()
        for choice in sorted(job.features, key=lambda choice: name_of(choice) == "on"):
            if not (feature := feature_of(choice)) or job.kind not in feature.trainers:
                raise Unsupported(f"{choice} is not for the {job.entrypoint} trainer")
            fields, config = fields | feature.plan, config | feature.config
            edits += [feature.edit] if feature.edit else []
            for number, row in enumerate(rows):
                feature.row(row, number)
        if "agent_loop" in fields and any(row.get("images") or row.get("videos") for row in rows):
            raise Unsupported("the smallest agent loop takes no images")
        if any(map(DECIDES_THE_SAVES.search, job.settings)):
            fields.pop("exporter", None)
        if job.kind != "sft":
            is_short = fields["texts"] in (EPISODES, None) and "tools" not in fields
            config = ({"data.max_prompt_length": 128} if is_short else ROOMY) | config
            if fields.get("engines") == ["vllm"] and not is_short:
                config[f"{ROLLOUT}.max_model_len"] = sum(ROOMY.values())
            config |= PACKED if fields.get("engines") == ["megatron"] else {}
        if fields.get("engines") == ["megatron"] and "resumed" in job.choices:  # Its optimizer loads no float32 model.
            sections = ["engine"] if job.kind == "sft" else MEGATRON_SECTIONS
            config |= {f"{section}.dtype": "bfloat16" for section in sections}
        settings = {key: f"$FOLDER/{key}" if value == FOLDER else value for key, value in job.settings.items()}
        fields["model"] = _checkpoint(fields.get("model", "llama"), edits, files, oracle)
        self.plan = Plan(job.entrypoint, config | settings, rows=rows, steps=STEPS, any_rows=True, **fields)

    def require_its_stack(self, backend: Backend) -> None:
        if self.job.entrypoint not in (*ENTRYPOINTS, *backend.offers.get("trainers", ())):
            raise Unsupported(f"the stack has no {self.job.entrypoint} trainer")
        for name in (name for name in self.plan.engines or () if name in ENGINES):
            if name not in backend.offers.get("engines", ()):
                raise Unsupported(f"the stack has no {ENGINES[name].title}")
            require_installed(backend, name)

    def requests(self) -> list[Any]:
        """One for each start."""
        chosen = dict(choice.partition("=")[::2] for choice in self.job.features)
        whole = self._of_sft() if self.job.kind == "sft" else self.plan.request(self._files)
        plug_ins = [chosen["plug-in"]] if "plug-in" in chosen else None
        whole = replace(whole, files=self._stored(chosen.get("files")), plug_ins=plug_ins, apart=True)
        first = replace(whole, config=whole.config | {"trainer.total_training_steps": 1})
        return [first, whole] if "resumed" in chosen else [whole]

    def _stored(self, form: str | None) -> list[StoredRows]:
        rows = self.plan.rows
        if self.job.kind == "sft":
            as_parts = isinstance(rows[0]["prompt"][0]["content"], list)
            said = ([{"type": "text", "text": texts[0]}] if as_parts else texts[0] for texts in self.plan.texts or ())
            replies = ({"role": "assistant", "content": content} for content in said)
            rows = [row | {"messages": [*row["prompt"], reply]} for row, reply in zip(rows, replies, strict=True)]
        parts = [rows[:1], rows[1:]] if form == "two" else [rows]
        if form in ("json", "jsonl"):
            stored = StoredRows(format=form, rows=rows)
            return [stored | {"images_as": "image-key"} if any(row.get("images") for row in rows) else stored]
        return [{"format": "parquet", "rows": part} for part in parts]

    def _of_sft(self) -> Train:
        plan, folder = self.plan, self.plan.folder(self._files)
        config: Settings = {"data.train_batch_size": len(plan.rows), "trainer.total_epochs": STEPS}
        config |= {"trainer.save_freq": -1, "trainer.test_freq": 1 if plan.validates else -1}
        config |= plan.config_in(folder)
        place: Any = {"model": plan.model, "folder": folder, "engines": plan.engines, "ranks": plan.ranks}
        return Train(
            entrypoint=self.job.entrypoint, config=config, samples={}, log_prob=0, validation=plan.validates, **place
        )

    def record(self, backend: Backend, answers: list[Any]) -> Record:
        record = (
            _record_of_sft(answers)
            if self.job.kind == "sft"
            else self.plan.finished(backend, self._files, *answers).record
        )
        is_half = any(HALF_PRECISION.search(f"{key}={value}") for key, value in self.plan.config.items())
        if is_half:
            record["settings"]["dtype"] = "bfloat16"  # Of the two, the coarser.
        # Weights are handed on in bfloat16 too. Over many tokens, that rounding chooses another expert for one.
        may_have_experts = self.job.made_up_model or "_moe" in str(self.plan.model)
        is_greedy = record["settings"].get("temperature") == 0  # No formula says what a trainer then computes.
        has_videos = "videos" in self.plan.rows[0]  # The oracles take none.
        if is_greedy or has_videos or (may_have_experts and (is_half or "tools" in map(name_of, self.job.choices))):
            record.pop("model", None)
            record["settings"].pop("loss", None)
        may_lag = self.plan.config.get("trainer.v1.trainer_mode", "sync") != "sync"
        for step in record["steps"] if self.job.made_up_model or may_lag else ():
            step.pop("sampler_weights", None)  # A real engine has read a model's constant buffers itself.
        return record

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        """A job resumes from what is in its folder, and thousands of them would fill the disk."""
        shutil.rmtree(self.plan.folder(self._files), ignore_errors=True)


def _record_of_sft(answers: list[Trained]) -> Record:
    logged: list[Any] = [step for answer in answers for step in answer["steps"]]
    steps = [RecordedStep(number=step["step"], updates=step["actor"], metrics={}) for step in logged]
    for last in steps[-1:]:
        last["metrics"] = answers[-1].get("metrics", {})
    return {"settings": {}, "steps": steps}


def _checkpoint(model_type: str, edits: list[Callable[[Path], None]], files: Workspace, oracle: Oracle) -> str:
    if (FIXTURES / "checkpoints" / model_type).exists():
        return files.checkpoint(model_type, small_weights, *edits)
    fixture = {"qwen2_vl": "qwen2_5_vl", "qwen3_vl": "qwen3_5", "qwen3_vl_moe": "qwen3_5"}.get(model_type, "llama")
    folder = files.checkpoint(fixture, name=f"tiny-{model_type}")
    try:
        oracle.call("architectures.rebuild", folder=folder, model_type=model_type, scale=0.05)
    except BackendError as error:
        raise (
            error if HOST_FAILURE.search(str(error)) else NotAdapted(f"the suite cannot make a tiny {model_type}")
        ) from None
    return folder
