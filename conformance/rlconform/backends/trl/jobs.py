"""Whole runs of TRL's trainers."""

import inspect
import re
import runpy
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rlconform.adapting.adapter import stack_call
from rlconform.backends.intercept import results_of
from rlconform.backends.journal import HeldWeights, Journal
from rlconform.backends.keys import require_first_trainer
from rlconform.backends.trl.arguments import parts_for
from rlconform.backends.trl.engine import scripted_vllm
from rlconform.backends.trl.kinds import Kind
from rlconform.backends.trl.logs import logger_for
from rlconform.backends.trl.plug_ins import plugged_in, processor_of
from rlconform.backends.trl.rows import dataset_of
from rlconform.backends.trl.scripts import LAUNCHES, launch
from rlconform.backends.trl.settings import Run, rl_run, run_of
from rlconform.backends.trl.tokens import as_function, parsing_calls
from rlconform.backends.trl.trainers import USUAL, Respond, Trainers, script_sampler
from rlconform.backends.watch import SAMPLING, Watch
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.jobs import Job
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR
from rlconform.protocol.tokens import ToolSchema
from rlconform.protocol.training import Trained
from rlconform.recording.rows import BatchRow
from rlconform.standins.host import take_rank

REWARD_FILE = "reward.custom_reward_function.path"
COLUMNS = {"ref_log_prob": "ref_per_token_logps", "rollout_log_probs": "sampling_per_token_logps"}


class Jobs(Trainers):
    def _run(
        self,
        run: Run,
        model: str,
        folder: str,
        parts: Settings,
        watch: Watch,
        respond: Respond | None,
        held: HeldWeights | None = None,
    ) -> None:
        logger = logger_for(watch, run.updates, "tools" in parts)
        use_vllm = bool(held or run.arguments.get("vllm_importance_sampling_correction"))
        arguments = run.arguments | {"output_dir": folder} | ({"use_vllm": True} if use_vllm else {})
        parts = {"peft_config": run.lora} | parts | {"callbacks": [logger, *parts.get("callbacks", ())]}
        with watch, ExitStack() as patches:
            if respond and use_vllm:
                patches.enter_context(scripted_vllm(respond, held or HeldWeights(model)))
            trainer = self.trainer(run.kind, parts.pop("model", model), parts.pop("train_dataset"), parts, **arguments)
            if respond and not use_vllm:
                script_sampler(trainer, respond)
            if isinstance(watch, Journal):
                _record_rows(trainer, watch, run.arguments["num_iterations"])
            with stack_call():  # The loop is transformers'.
                trainer.train(resume_from_checkpoint=bool(_checkpoints(folder)))

    def train(
        self,
        entrypoint: str,
        model: str,
        folder: str,
        config: Settings,
        samples: dict[str, list[list[int]]],
        log_prob: float,
        validation: bool,
        killed_after: int | None = None,
        disk_full_after: int | None = None,
        **generated: Any,
    ) -> Trained:
        watch, counts, rows = Watch(killed_after, disk_full_after), dict.fromkeys(samples, 0), []
        if "files" in generated:
            self._generated_run(entrypoint, model, folder, dict(config), validation, watch, **generated)
            return watch.run_result(folder)
        require_first_trainer(entrypoint)

        def respond(ids: list[int], settings: Mapping[str, Any]) -> tuple[list[int], list[float]]:
            prompt = re.findall(r"\d+", bytes(token for token in ids if token < 128).decode())[-1]
            watch.sampling[tuple(settings[key] for key in SAMPLING)] += 1
            watch.prompts.add(prompt)
            response = samples[prompt][counts[prompt] % len(samples[prompt])]
            counts[prompt] += 1
            return response, [log_prob] * len(response)

        for prompt, responses in samples.items():
            reply = {"completion": [{"role": "assistant", "content": bytes(responses[0][:-1]).decode()}]}
            about = {"data_source": "any", "reward_model": {"ground_truth": prompt}, "extra_info": {"prompt": prompt}}
            rows.append({"prompt": [{"role": "user", "content": prompt}], **(reply if entrypoint == "sft" else about)})
        dataset, keys = dataset_of([{"format": "parquet", "rows": rows}]), dict(config)
        parts = {"train_dataset": dataset, "eval_dataset": dataset if validation else None}
        if entrypoint == "sft":
            self._run(run_of("SFT", keys), model, folder, parts, watch, None)
        else:
            parts["reward_funcs"] = _reward_function(keys.pop(REWARD_FILE))
            if (run := rl_run(keys)).updates > 1:
                raise NotAdapted("TRL's schedule moves at each update, and that of the run rules at each step")
            self._run(run, model, folder, parts, watch, respond)
        return watch.run_result(folder) | {"checkpoints": _checkpoints(folder)}

    def _generated_run(
        self,
        entrypoint: str,
        model: str,
        folder: str,
        keys: Settings,
        validation: bool,
        watch: Watch,
        files: Any,
        plug_ins: Sequence[str] = (),
        ranks: int = 1,
        engines: Any = None,
    ) -> None:
        """Of any trainer, which samples by itself if at all."""
        import accelerate
        import transformers

        if ranks > 1:
            take_rank(self.device)
            accelerate.PartialState(cpu=True)  # The ranks meet.
        transformers.set_seed(0)
        keys.setdefault("trainer.total_training_steps", keys["trainer.total_epochs"])
        parts = parts_for(Kind.named(entrypoint), model, files, keys)
        parts["eval_dataset"] = parts["train_dataset"] if validation else None
        run = run_of(entrypoint, keys, ranks)
        if ways := [name for name in plug_ins if name in LAUNCHES]:
            latest = transformers.trainer_utils.get_last_checkpoint(folder) if _checkpoints(folder) else None
            arguments = USUAL | run.arguments | {"output_dir": folder, "resume_from_checkpoint": latest}
            with watch:
                launch(ways[0], entrypoint, model, parts, arguments, logger_for(watch, run.updates))
        else:
            parts = plugged_in(plug_ins, parts, model, is_a_judge=entrypoint == "reward")
            self._run(run, model, folder, parts, watch, None)

    def run_job(
        self,
        entrypoint: str,
        model: str,
        folder: str,
        config: Settings,
        rows: list[dict[str, Any]],
        samples: Any = None,
        tools: Sequence[ToolSchema] = (),
        sync: str | None = None,
        exporter: str | None = None,
        files: Any = None,
        plug_ins: Sequence[str] = (),
    ) -> Job:
        require_first_trainer(entrypoint)
        keys = dict(config)
        file, run = keys.pop(REWARD_FILE, ""), rl_run(keys)
        dataset, held = dataset_of(files or [{"format": "parquet", "rows": rows}]), HeldWeights(model) if sync else None
        parts = {"train_dataset": dataset, "eval_dataset": dataset, "reward_funcs": _reward_function(file)}
        journal, parts = Journal(samples, held), plugged_in(plug_ins, parts, model)
        if tools and "tools" not in Kind.named(run.kind).parameters:
            raise Unsupported(f"TRL's {run.kind} has no tools")
        if tools:
            parts |= {
                "tools": list(map(as_function, tools)),
                "processing_class": parsing_calls(processor_of(model, parts)),
            }
        self._run(run, model, folder, parts, journal, journal.respond if samples else None, held)
        values = {f"{ACTOR}.optim.clip_grad": 1.0} | config
        if run.kind == "RLOO":
            values[f"{ACTOR}.loss_agg_mode"] = self.offers()["conventions"]["rloo_mode"]
        job = journal.job(values.get) | {"checkpoints": _checkpoints(folder)}
        if exporter:
            saved = Path(folder, f"checkpoint-{run.updates}")
            job["export"] = str(_beside_its_base(saved, Path(model)) if run.lora else saved)
        return job


def _checkpoints(folder: str) -> list[int]:
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in Path(folder).glob("checkpoint-*"))


def _beside_its_base(saved: Path, base: Path) -> Path:
    """With LoRA, TRL saves the adapter and the tokenizer, and refers to the base for the rest."""
    export = saved.with_name("export")
    shutil.copytree(base, export, ignore=shutil.ignore_patterns("token*", "chat_template*"), dirs_exist_ok=True)
    shutil.copytree(saved, export, ignore=shutil.ignore_patterns("adapter_*"), dirs_exist_ok=True)
    shutil.copytree(saved, export / "lora_adapter", dirs_exist_ok=True)
    return export


def _reward_function(file: str) -> Callable[..., Any]:
    """A user's function for one sample, as one for a batch's columns."""
    function = runpy.run_path(file)["compute_score"]

    def call_each(completions: Any, data_source: Any, reward_model: Any, extra_info: Any = None, **_: Any) -> list[Any]:
        extra_info = extra_info or [None] * len(completions)
        with stack_call():
            return [
                function(
                    data_source=source,
                    solution_str=said[-1]["content"],
                    ground_truth=about["ground_truth"],
                    extra_info=extra,
                )
                for said, source, about, extra in zip(completions, data_source, reward_model, extra_info, strict=True)
            ]

    def number(result: Any) -> Any:
        return result["score"] if isinstance(result, dict) else result

    def score(**columns: Any) -> list[Any]:
        return [number(result) for result in call_each(**columns)]

    async def awaited(**columns: Any) -> list[Any]:
        return [number(await result) for result in call_each(**columns)]

    awaited.__name__ = score.__name__
    return awaited if inspect.iscoroutinefunction(function) else score


def _record_rows(trainer: Any, journal: Journal, epochs: int) -> None:
    """As they reach the loss for the first time. The rewards ride along through the shuffle and the split."""
    import torch

    prepare, compute_loss = trainer._generate_and_score_completions, trainer.compute_loss

    def with_scores(inputs: Any) -> Any:
        with results_of(trainer, "_calculate_rewards") as rewards:
            return prepare(inputs) | {"scores": rewards[0].nansum(1)}

    def recorded(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with results_of(trainer, "_get_per_token_logps_and_entropies") as scored:
            loss = compute_loss(model, inputs, *args, **kwargs)
        first_time = trainer._step // trainer.args.steps_per_generation % epochs == 0
        for row, mask in enumerate(inputs["completion_mask"] if model.training and first_time else ()):
            columns = {name: inputs[key][row] for name, key in COLUMNS.items() if key in inputs}
            last = torch.arange(len(mask)) == mask.sum() - 1
            columns |= {
                "response_mask": inputs["tool_mask"][row] * mask if "tool_mask" in inputs else mask,
                "token_level_scores": last * inputs["scores"][row],
            }
            columns["advantages"] = inputs["advantages"][row].expand(len(mask))
            if "ref_log_prob" in columns or not trainer.beta:  # RLOO has its KL in the reward.
                columns["token_level_rewards"] = columns["token_level_scores"]
            columns["old_log_probs"] = inputs.get("old_per_token_logps", scored[0][0])[row]
            prompt = inputs["prompt_ids"][row][inputs["prompt_mask"][row] > 0]
            journal.trains_on([BatchRow(prompt, inputs["completion_ids"][row][mask > 0], columns)])
        return loss

    trainer._generate_and_score_completions, trainer.compute_loss = with_scores, recorded
