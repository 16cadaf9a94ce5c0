"""One update by SkyRL's trainer, through its dispatcher and its FSDP workers."""

import math
import os
from typing import Any

from rlconform.adapting.ranks import is_a_rank, on_ranks
from rlconform.backends.keys import chosen, has_vision, require_first_trainer, translated, under
from rlconform.backends.skyrl.stack import KL, Configs, aligned_right, batch_of, loss_keys, of_algorithm
from rlconform.backends.tensors import live_values, over_response
from rlconform.backends.watch import Watch
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import MODEL
from rlconform.protocol.training import Updated
from rlconform.standins import REQUEST_VALUES, do_nothing
from rlconform.standins.actors import RAY, Actor, ray_in_process

Samples = list[dict[str, Any]]
FIELDS = {
    "old_log_probs": "action_log_probs",
    "ref_log_probs": "base_action_log_probs",
    "advantages": "advantages",
    "old_values": "values",
    "returns": "returns",
}
WORKERS, SECTIONS = {"actor": "policy", "critic": "critic"}, {"actor": MODEL, "critic": "critic.model"}


def _role_keys(role: str, settings: Settings) -> Settings:
    if role == "critic":
        if settings["loss_agg_mode"] != "seq-mean-token-mean":
            raise Unsupported("SkyRL's critic has one way to aggregate")
        return of_algorithm(value_clip=settings["cliprange_value"], value_head_prefix="score")
    name, mode = settings["policy_loss.loss_mode"], settings["loss_agg_mode"]
    return loss_keys(name, mode, settings, True, settings.get("loss_scale_factor", 8)) | of_algorithm(
        temperature=settings["temperature"],
        use_entropy_loss=bool(settings["entropy_coeff"]),
        entropy_loss_coef=settings["entropy_coeff"],
        use_kl_loss=settings["use_kl_loss"],
        kl_loss_coef=settings.get("kl_loss_coef"),
        kl_estimator_type=chosen(settings.get("kl_loss_type", "k3"), KL),
    )


def _group(config: Any, worker: str, model: str) -> Any:
    """Each rank is a process that has the whole trainer, and only its own worker."""
    from skyrl.backends.skyrl_train.distributed.dispatch import ActorInfo
    from skyrl.backends.skyrl_train.workers.fsdp import fsdp_worker
    from skyrl.backends.skyrl_train.workers.worker import PPORayActorGroup

    place: Settings = {"world_size": int(os.environ["WORLD_SIZE"]), "rank": int(os.environ["RANK"]), "local_rank": 0}
    place |= {"master_addr": "127.0.0.1", "master_port": "0", "sequence_parallel_size": 1}
    kind = getattr(fsdp_worker, f"{worker.capitalize()}Worker")
    actor = Actor(kind, kwargs={"cfg": config.trainer, **place})
    actor.init_worker_process_group.remote().result()
    with RAY.patch(PPORayActorGroup, _initiate_actors=do_nothing):
        group = PPORayActorGroup(config.trainer, 1, place["world_size"], kind)
    group.actor_infos = [ActorInfo(actor, actor.get_mesh_rank.remote().result())]
    actor.init_model.remote(model, num_training_steps=1).result()
    return group


class Updates(Configs):
    def update(self, **request: Any) -> Updated:
        from rlconform.standins.hardware import training_hardware

        role, samples, split, ranks = (request[key] for key in ("role", "samples", "split", "ranks"))
        require_first_trainer(request["entrypoint"])
        if role == "sft":
            raise NotAdapted("the skyrl adapter updates the actor and the critic")
        if (request["packed"] or role == "critic") and has_vision(request["model"]):
            raise Unsupported("SkyRL does not pack a vision model's samples, and has no critic for one")
        if any(sample["images"] for sample in samples):
            raise NotAdapted("SkyRL has vLLM make the features of its images")
        if ranks > 1 and not is_a_rank():
            return on_ranks(self, "update", request)
        worker, dtype = WORKERS[role], {"float32": "fp32", "bfloat16": "bf16"}[request["dtype"]]
        names = {"lora_rank": f"{worker}.model.lora.rank", "enable_gradient_checkpointing": "gradient_checkpointing"}
        keys = translated(request.get("config") or {}, {f"{SECTIONS[role]}.{key}": names[key] for key in names}) | {
            f"{worker}.model.path": request["model"],
            f"{worker}.optimizer_config.max_grad_norm": 1e9,
            f"{worker}.fsdp_config.mixed_precision.param_dtype": dtype,
            "bf16": dtype == "bf16",
            "micro_train_batch_size_per_gpu": split.get("size", 1),
            "micro_forward_batch_size_per_gpu": split.get("size", 1),
            "max_tokens_per_microbatch": split.get("tokens", -1),
            "remove_microbatch_padding": request["packed"],
            "flash_attn": request["packed"],
        }
        trainer = self.trainer(under("trainer", keys) | _role_keys(role, request["settings"]), len(samples))
        with training_hardware(request["dtype"]), Watch() as watch:
            scores = _update(trainer, role, request["model"], samples, watch)
        return watch.update_result(role, scores)


def _update(trainer: Any, role: str, model: str, samples: Samples, watch: Watch) -> Any:
    import ray
    from skyrl.backends.skyrl_train.distributed.dispatch import WorkerOutput
    from skyrl.backends.skyrl_train.workers.worker_dispatch import WorkerDispatch

    worker, lengths = WORKERS[role], [len(sample["response"]) for sample in samples]
    prompts, responses, masks = ([sample[key] for sample in samples] for key in ("prompt", "response", "mask"))
    others = {}
    if role == "actor":  # SkyRL derives its weights from the sampler's log-probabilities.
        for sample in samples:
            pairs = zip(sample["old_log_probs"], sample["weights"], strict=True)
            sample["sampled"] = [old - math.log(weight) for old, weight in pairs]
        others["rollout_logprobs"] = [over_response(sample, "sampled") for sample in samples]
    batch = batch_of(trainer, prompts, responses, masks, [[0.0] * length for length in lengths], **others)
    with (
        ray_in_process(),
        RAY.patch(ray, is_initialized=lambda: False),  # Its registries would be actors.
        RAY.patch(WorkerOutput, cat=lambda _, shards: shards[0]),
    ):
        group, scores = _group(trainer.cfg, worker, model), None
        trainer.dispatch = WorkerDispatch(trainer.cfg, group, group if role == "critic" else None)
        if os.environ["WORLD_SIZE"] == "1":
            rows = trainer._execute_forward_pass(worker, batch, "logprobs" if role == "actor" else "values", None)
            live = live_values(samples, [row[-length:].float() for row, length in zip(rows, lengths, strict=True)])
            scores = {"log_probs": live, "entropy": None} if role == "actor" else {"values": live}
        REQUEST_VALUES.use()
        for key, name in FIELDS.items():
            rows = [over_response(s, key, max(lengths)) if key in s else [0.0] * max(lengths) for s in samples]
            batch[name] = aligned_right(rows, lengths)
        status = trainer._execute_training_step(worker, batch)
    watch.log(1, {f"{role}/grad_norm": status["grad_norm"]})
    return scores
