"""One update by OpenRLHF's own actors."""

import os
from types import SimpleNamespace
from typing import Any

from rlconform.adapting.ranks import is_a_rank, on_ranks
from rlconform.backends.keys import chosen, has_vision, require_first_trainer, translated
from rlconform.backends.openrlhf.maths import KL
from rlconform.backends.openrlhf.stack import Configs, experience_of, loss_flags
from rlconform.backends.tensors import over_response
from rlconform.backends.watch import Watch
from rlconform.oracles.media import with_pictures
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import MODEL
from rlconform.protocol.training import Updated
from rlconform.standins import REQUEST_VALUES, STITCHED
from rlconform.standins.actors import in_process, ray_in_process

FIELDS = {
    "old_log_probs": "action_log_probs",
    "ref_log_probs": "base_action_log_probs",
    "advantages": "advantages",
    "old_values": "values",
    "returns": "returns",
}
SECTIONS = {"actor": MODEL, "critic": "critic.model"}


def _role_flags(role: str, model: str, settings: Settings) -> Settings:
    flags = {f"{role}.max_norm": 1e9, f"{role}.model_name_or_path": model}
    if role == "critic":
        if settings["loss_agg_mode"] != "token-mean":
            raise Unsupported("OpenRLHF's critic has one way to aggregate")
        return flags | {"critic.value_clip": settings["cliprange_value"]}
    flags |= loss_flags(settings["policy_loss.loss_mode"], settings["loss_agg_mode"], settings, True)
    return flags | {
        "algo.advantage.estimator": "rloo",
        "rollout.temperature": settings["temperature"],
        "actor.entropy_coef": settings["entropy_coeff"],
        "algo.kl.use_loss": settings["use_kl_loss"],
        "algo.kl.init_coef": settings.get("kl_loss_coef", 0.0),
        "algo.kl.estimator": chosen(settings.get("kl_loss_type", "k3"), KL),
    }


def _experience(sample: dict[str, Any], model: str) -> Any:
    import torch
    from transformers import AutoProcessor

    images = with_pictures(sample["images"])
    pixels = dict(AutoProcessor.from_pretrained(model).image_processor(images, return_tensors="pt")) if images else None
    experience = experience_of(sample["prompt"], sample["response"], sample["mask"], mm_train_inputs=pixels)

    def tensor(key: str) -> Any:
        return torch.tensor([[0.0] * (len(sample["prompt"]) - 1) + over_response(sample, key)])

    for key in FIELDS.keys() & sample.keys():
        setattr(experience, FIELDS[key], tensor(key))
    if "weights" in sample:  # OpenRLHF derives them from the sampler's log-probabilities.
        experience.rollout_log_probs = tensor("old_log_probs") - tensor("weights").log().where(
            experience.action_mask > 0, 0
        )
    return experience


class Updates(Configs):
    def update(self, **request: Any) -> Updated:
        import torch
        from openrlhf.utils import utils

        from rlconform.standins.hardware import NO_AUTOCAST, training_hardware

        role, samples, split, ranks = (request[key] for key in ("role", "samples", "split", "ranks"))
        require_first_trainer(request["entrypoint"])
        if role == "sft":
            raise NotAdapted("the openrlhf adapter updates the actor and the critic")
        if role == "critic" and has_vision(request["model"]):
            raise Unsupported("OpenRLHF has no critic for a vision model")
        if ranks > 1 and not is_a_rank():
            return on_ranks(self, "update", request)
        names = {"lora_rank": "ds.lora.rank", "enable_gradient_checkpointing": "actor.gradient_checkpointing_enable"}
        flags = _role_flags(role, request["model"], request["settings"]) | {
            "actor.gradient_checkpointing_enable": True,
            **translated(request.get("config") or {}, {f"{SECTIONS[role]}.{key}": names[key] for key in names}),
            "rollout.batch_size": len(samples) // 2,
            "train.batch_size": len(samples),
            "train.micro_batch_size": split.get("size"),
            "rollout.micro_batch_size": split.get("size"),
            "train.dynamic_batch_enable": "tokens" in split,
            "train.max_tokens_per_gpu": split.get("tokens"),
            "ds.packing_samples": request["packed"],
            "data.max_images_per_prompt": max(len(sample["images"]) for sample in samples),
            "vllm.sync_backend": "gloo",
        }
        dtype = getattr(torch, request["dtype"])
        with (
            ray_in_process(),
            training_hardware(request["dtype"]),
            NO_AUTOCAST.patch(utils, convert_to_torch_dtype=lambda *_, **__: dtype),
            Watch() as watch,
        ):
            scores = self._update(role, request["model"], flags, samples, watch)
        return watch.update_result(role, scores if ranks == 1 else None)

    def _update(self, role: str, model: str, flags: Settings, samples: list[dict[str, Any]], watch: Watch) -> Any:
        from openrlhf.trainer.ppo_utils.experience_maker import RemoteExperienceMaker
        from openrlhf.trainer.ray.ppo_actor import PolicyModelActor
        from openrlhf.trainer.ray.ppo_critic import CriticModelActor

        strategy, ranks, rank = self.strategy(flags), int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        actor = in_process(PolicyModelActor if role == "actor" else CriticModelActor)(ranks, rank, "127.0.0.1", "0")
        actor.init_model_from_pretrained(strategy, model, 1)
        REQUEST_VALUES.use()
        STITCHED.use()
        own, scores = [_experience(sample, model) for sample in samples[rank * len(samples) // ranks :]], list[Any]()
        maker = RemoteExperienceMaker(None, None, None, None, None, strategy, SimpleNamespace(pad_token_id=0))
        for part in maker.split_rollout_samples(own[: len(samples) // ranks]):
            media = {"mm_train_inputs_list": part.mm_train_inputs} if role == "actor" else {}
            rows = actor.forward(part.sequences, part.action_mask, part.attention_mask, **media)
            scores += zip(
                part.index,
                (row[live > 0].float() for row, live in zip(rows, part.action_mask, strict=True)),
                strict=True,
            )
            actor.append(part)
        scores = [row for _, row in sorted(scores)]
        status = actor.fit(strategy.args.algo.kl.init_coef) if role == "actor" else actor.fit()
        watch.log(1, {"actor/grad_norm": status["actor_grad_norm"]} if role == "actor" else {})
        return {"log_probs": scores, "entropy": None} if role == "actor" else {"values": scores}
