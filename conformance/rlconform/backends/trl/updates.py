"""One update through TRL's real `train`."""

import math
from itertools import count
from typing import Any

from rlconform.adapting.ranks import is_a_rank, on_ranks
from rlconform.backends.keys import translated
from rlconform.backends.tensors import live_values, over_response
from rlconform.backends.trl.settings import LORA, lora_config, loss_arguments, section
from rlconform.backends.trl.trainers import Trainers
from rlconform.backends.watch import Watch
from rlconform.oracles.media import with_pictures
from rlconform.protocol import Unsupported
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import MODEL
from rlconform.protocol.training import Updated
from rlconform.standins import REQUEST_VALUES, StandIn
from rlconform.standins.host import take_rank

USE_VLLM = StandIn("use_vllm", "set after the start of an update, since TRL applies importance weights only then")
Samples = list[dict[str, Any]]
FIELDS = {
    "old_per_token_logps": "old_log_probs",
    "ref_per_token_logps": "ref_log_probs",
    "sampling_per_token_logps": "sampled",
}


class Updates(Trainers):
    def update(self, **request: Any) -> Updated:
        role, samples, split, ranks = (request[key] for key in ("role", "samples", "split", "ranks"))
        if role == "critic" or "tokens" in split or (request["packed"] and role == "actor"):
            raise Unsupported("TRL has no critic and no token budget, and its RL trainers do not pack")
        if ranks > 1 and not is_a_rank():
            return on_ranks(self, "update", request)
        if ranks > 1:
            self.once("rank", lambda: take_rank(self.device))
        keys, prefix = dict(request.get("config") or {}), "model" if role == "sft" else MODEL
        parts = {"peft_config": lora_config(section(keys, prefix, LORA))}
        arguments = translated(keys, {f"{prefix}.enable_gradient_checkpointing": "gradient_checkpointing"}) | {
            "per_device_train_batch_size": split["size"],
            "gradient_accumulation_steps": len(samples) // split["size"] // ranks,
            "max_steps": 1,
            "max_grad_norm": 1e9,
            "bf16": request["dtype"] == "bfloat16",
        }
        scores: dict[str, Any] | None = None
        if role == "sft":
            rows = [
                {"input_ids": s["prompt"] + s["response"], "completion_mask": [0] * len(s["prompt"]) + s["mask"]}
                for s in samples
            ]
            arguments |= {"completion_only_loss": True, "padding_free": request["packed"], "max_length": None}
            trainer = self.trainer("SFT", request["model"], rows, parts, router_aux_loss_coef=0.0, **arguments)
        else:
            arguments["steps_per_generation"] = split["sampled"] // split["size"] if "sampled" in split else None
            trainer = self.trainer(
                "GRPO", request["model"], None, parts, **arguments, **_of_policy(request["settings"])
            )
            scores = _give_samples(trainer, samples)
        with Watch() as watch:
            trainer.train()
            logged = trainer.state.log_history[0]
            watch.log(1, {f"{part}/{key}": logged[key] for part in ("train", "actor") for key in ("loss", "grad_norm")})
        return watch.update_result(role, scores if ranks == 1 else None)


def _of_policy(settings: Settings) -> Settings:
    return loss_arguments(settings["policy_loss.loss_mode"], settings["loss_agg_mode"], settings) | {
        "num_generations": 2,
        "max_completion_length": settings.get("loss_scale_factor", 8),
        "temperature": settings["temperature"],
        "beta": settings.get("kl_loss_coef", 0.0),
        "entropy_coef": settings["entropy_coeff"],
    }


def _pixels(trainer: Any, samples: Samples, ids: Any) -> dict[str, Any]:
    if not (images := with_pictures([image for sample in samples for image in sample["images"]])):
        return {}
    return {
        **trainer.processing_class.image_processor(images, return_tensors="pt"),
        "mm_token_type_ids": (ids == trainer.model.config.image_token_id).long(),
        "num_images": [len(sample["images"]) for sample in samples],
    }


def _give_samples(trainer: Any, samples: Samples) -> dict[str, Any]:
    """Its batches get the request's fields in place of those that it computes. Its scores go into what is returned."""
    import torch

    prepare, accelerator = trainer._generate_and_score_completions, trainer.accelerator
    scores: dict[str, Any] = {"log_probs": [], "entropy": []}
    turns = count(accelerator.process_index, accelerator.num_processes)
    for sample in samples:
        pairs = zip(sample["old_log_probs"], sample["weights"], strict=True)
        sample["sampled"] = [old - math.log(weight) for old, weight in pairs]

    def on_request(inputs: list[Any]) -> Any:
        own = samples[next(turns) * len(inputs) :][: len(inputs)]
        names = {"prompt_ids": "prompt", "completion_ids": "response", "env_mask": "mask"}
        rollout = {"logprobs": None, **{name: [sample[key] for sample in own] for name, key in names.items()}}
        with REQUEST_VALUES.patch(trainer, rollout_func=lambda *_: rollout, use_vllm=False, beta=0.0):
            batch = prepare(inputs)
        ids, mask = (torch.cat([batch[f"prompt_{key}"], batch[f"completion_{key}"]], 1) for key in ("ids", "mask"))
        width, pixels = batch["completion_ids"].shape[1], _pixels(trainer, own, ids)
        with torch.no_grad():
            scored = trainer._get_per_token_logps_and_entropies(
                trainer.model, ids, mask, width, compute_entropy=True, **pixels
            )
        for key, rows in zip(scores, scored, strict=False):
            scores[key] += live_values(own, rows)
        fields = {name: torch.tensor([over_response(s, key, width) for s in own]) for name, key in FIELDS.items()}
        return batch | pixels | fields | {"advantages": torch.tensor([sample["advantages"][0] for sample in own])}

    trainer._generate_and_score_completions = on_request
    USE_VLLM.install(trainer, use_vllm=True)
    return scores
