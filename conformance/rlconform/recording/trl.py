"""Recording TRL's GRPO and RLOO trainers. The first process has its share of each batch."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlconform.protocol.record import JobSettings
from rlconform.recording.recorder import RECORDER
from rlconform.recording.rows import BatchRow

COLUMNS = {"ref_log_prob": "ref_per_token_logps", "rollout_log_probs": "sampling_per_token_logps"}
COLUMNS["old_log_probs"] = "old_per_token_logps"


class Taps:
    """Each sees the result of the trainer's method of its name, after the arguments."""

    rewards: Any = None

    def __init__(self) -> None:
        self.scored: dict[tuple[int, ...], list[float]] = {}

    def _calculate_rewards(self, trainer: Any, result: Any, *_: Any) -> None:
        total = (result * trainer.reward_weights.to(result.device)).nansum(1)
        self.rewards = total.masked_fill(result.isnan().all(1), math.nan)

    def _generate_and_score_completions(self, trainer: Any, batch: Any, *_: Any) -> None:
        if not RECORDER.wants_a_step():
            return
        done, size = trainer.state.global_step, trainer.num_generations
        if not RECORDER.steps:
            settings = _settings(trainer, batch)
            RECORDER.begin("trl", trainer.accelerator.device.type, trainer.model.name_or_path, settings)
        unscored = {
            place // size for place in self.rewards.isnan().nonzero()[:, 0].tolist()
        }  # It has a baseline of its own.
        places = [place for place in range(len(batch["completion_ids"])) if place // size not in unscored]
        rows = [_row(batch, place, self.rewards[place]) for place in places]
        first = None if _has_trained_adapter(trainer) else RECORDER.record["model"]
        weights = first if not done else RECORDER.steps and Path(trainer.args.output_dir, f"checkpoint-{done}")
        partial = bool(unscored) or trainer.accelerator.num_processes > 1
        RECORDER.add_step(done + 1, rows, [place // size for place in places], weights or None, partial)
        self.scored.clear()

    def _get_per_token_logps_and_entropies(self, trainer: Any, result: Any, *args: Any) -> None:
        """A batch that has one update gets no old log-probabilities but those of that update."""
        step = RECORDER.steps[-1] if RECORDER.steps else {"number": 0, "rows": []}
        if step["number"] != trainer.state.global_step + 1 or not (step["rows"] and result[0].requires_grad):
            return
        for ids, mask, values in zip(args[1], args[2], result[0].detach().float().tolist(), strict=True):
            self.scored[tuple(ids[mask.bool()].tolist())] = values
        keys = [tuple(row["prompt"] + row["response"] * any(row["mask"])) for row in step["rows"]]
        if "old_log_probs" not in step["rows"][0] and self.scored.keys() >= set(keys):
            for row, key in zip(step["rows"], keys, strict=True):
                row["old_log_probs"] = self.scored[key][: len(row["response"])]
            RECORDER.write()


def tap_the_trainer(module: Any) -> None:
    trainer_class, taps = getattr(module, "GRPOTrainer", None) or module.RLOOTrainer, Taps()

    def tapped(method: Any, tap: Callable[..., None]) -> Any:
        @functools.wraps(method)
        def call(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(trainer, *args, **kwargs)
            with RECORDER.guarded():
                if trainer.model.training and trainer.accelerator.is_main_process and not RECORDER.has_stopped:
                    tap(trainer, result, *args)
            return result

        return call

    for name in (name for name, value in vars(Taps).items() if callable(value) and not name.startswith("__")):
        setattr(trainer_class, name, tapped(getattr(trainer_class, name), getattr(taps, name)))


def _has_trained_adapter(trainer: Any) -> bool:
    """By this process's shard: the others would not join a collective."""
    halves = (weight for name, weight in trainer.model.named_parameters() if "lora_B" in name)
    return any(getattr(weight, "to_local", weight.detach)().any() for weight in halves)


def _row(batch: Any, place: int, reward: Any) -> BatchRow:
    """A completion that is masked whole keeps one token, for its reward."""
    import torch

    mask = batch["completion_mask"][place]
    length = max(int(mask.sum()), 1)
    columns = {name: batch[key][place] for name, key in COLUMNS.items() if batch.get(key) is not None}
    columns["response_mask"] = mask * batch["tool_mask"][place] if "tool_mask" in batch else mask
    is_the_reward = "estimator" in RECORDER.record["settings"]  # Otherwise a KL or a clip may come between.
    columns["rm_scores" if is_the_reward else "token_level_scores"] = (
        torch.arange(len(mask), device=mask.device) == length - 1
    ) * reward
    columns["advantages"] = batch["advantages"][place].expand(len(mask))
    prompt = batch["prompt_ids"][place][batch["prompt_mask"][place] > 0]
    return BatchRow(prompt, batch["completion_ids"][place][:length], columns)


def _settings(trainer: Any, batch: Any) -> JobSettings:
    args, stored = vars(trainer.args), str(trainer.model.dtype).removeprefix("torch.")
    dtype = "bfloat16" if args["bf16"] else "float16" if args["fp16"] or args["tf32"] else stored
    settings: Any = {"real_run": True, "real_sampler": True, "dtype": dtype, "sampler_dtype": "bfloat16"}
    settings |= {"temperature": args["temperature"], "top_p": args["top_p"], "top_k": args["top_k"] or 0}
    settings |= {"group_size": trainer.num_generations, "lora": hasattr(trainer.model, "peft_config")}
    inexact = any(map(args.get, ("min_p", "generation_kwargs", "vllm_structured_outputs_regex")))
    inexact |= args["repetition_penalty"] != 1
    follows = batch.get("sampling_mask") is not None
    settings |= {"inexact_sampler": inexact, "inexact_trainer": inexact and follows}
    settings["truncates_in_training"] = follows and (args["top_p"] < 1 or settings["top_k"] > 0)
    settings["raw_log_probs"] = not args.get("vllm_importance_sampling_correction")  # Nothing reads them then.
    settings["other_reference"] = bool(args.get("sync_ref_model")) or _has_trained_adapter(trainer)
    scale = args.get("scale_rewards")
    if scale in ("group", "none") and args.get("multi_objective_aggregation") != "normalize_then_sum":
        settings |= {"estimator": "grpo", "estimator_options": {"norm_adv_by_std_in_grpo": scale == "group"}}
    elif scale is None and not any(map(args.get, ("beta", "normalize_advantages", "reward_clip_range"))):
        settings["estimator"] = "rloo"
    return settings
