"""The reference's single updates and whole runs."""

import os
from contextlib import nullcontext
from typing import Any

from rlconform.backends.tensors import live_values, over_response
from rlconform.backends.verl_like.training import FIELDS, Training
from rlconform.backends.watch import Watch
from rlconform.devices.machine import COLLECTIVES
from rlconform.oracles.media import with_pictures
from rlconform.protocol.request import Settings
from rlconform.protocol.training import Update
from rlconform.standins import NO_CHECKPOINT, REQUEST_VALUES, SAMPLER, StandIn, do_nothing, tap

PLAIN_LAYOUT = StandIn("no shared prompts", "the padded layout gives each sample its own prompt")


class ReferenceTraining(Training):
    def engine_keys(self, entrypoint: str, dtype: str, packed: bool, ranks: int) -> Settings:
        sections = ["engine"] if entrypoint == "sft" else ["actor_rollout_ref.actor.fsdp_config", "critic.fsdp"]
        return {f"{section}.dtype": dtype for section in sections}

    def _run(self, entrypoint: str, config: Any, watch: Watch) -> None:
        from rlref import main_ppo, main_sft
        from rlref.training.tracking import Tracking

        def log_here_too(own: Any, step: int, metrics: Any) -> None:
            watch.log(step, metrics)
            log(own, step, metrics)

        log = Tracking.log
        with tap(Tracking, log=log_here_too):
            (main_sft.run_sft if entrypoint == "sft" else main_ppo.run_ppo)(config)

    def one_update(self, request: Update, config: Any, watch: Watch) -> Any:
        import torch
        import torch.distributed as dist

        from rlref.training import checkpoint, model, ppo

        if "RLCONFORM_RANK" in os.environ and not dist.is_initialized():
            dist.init_process_group(
                "gloo"
                if self.stack.device == "cpu"
                else f"cpu:gloo,{self.stack.device}:{COLLECTIVES[self.stack.device]}",
                store=dist.FileStore(os.environ["RLCONFORM_STORE"], 2),
                rank=int(os.environ["RLCONFORM_RANK"]),
                world_size=2,
            )
        samples: Any = request.samples
        role, scores, update = request.role, {}, ppo.PPOLoop._update

        def trials(loop: Any, *_: Any) -> list[Any]:
            processor, made = loop.worker.model_config.processor, []
            for row, s in enumerate(samples):
                features = (
                    dict(processor.image_processor(with_pictures(s["images"]), return_tensors="pt"))
                    if s["images"]
                    else {}
                )
                rank = row * loop.ranks.size // len(samples)
                made.append(
                    ppo.Trial(
                        s["prompt"],
                        s["response"],
                        s["mask"],
                        features,
                        rank,
                        [0.0] * len(s["mask"]),
                        scores={"score": 0.0},
                    )
                )
            return made

        def update_on_request(loop: Any, updated: str, settings: Any, loss: Any, batch: Any) -> Any:
            if updated != role:
                return {}
            scores.update(
                {key: live_values(samples, rows) for key, rows in loop.engines[role].infer(batch, True).items()}
            )
            for key in FIELDS.keys() & samples[0].keys():
                batch[FIELDS[key]] = torch.tensor(
                    [over_response(s, key, batch["response_mask"].shape[1]) for s in samples]
                ).to(self.stack.device)
            return update(loop, updated, settings, loss, batch)

        with (
            REQUEST_VALUES.patch(ppo.PPOLoop, _try=trials, _update=update_on_request),
            NO_CHECKPOINT.patch(checkpoint.Checkpoints, save=do_nothing),
            nullcontext() if request.packed else PLAIN_LAYOUT.patch(model, can_share_prompts=lambda *_: False),
        ):
            self._run(request.entrypoint, config, watch)
        return scores

    def whole_run(self, entrypoint: str, config: Any, respond: Any, watch: Watch) -> None:
        from rlref.training import worker

        def sample(model: Any, requests: Any, sampling: Any, stop_ids: Any) -> Any:
            return [respond(request.ids, vars(sampling)) for request in requests]

        with SAMPLER.patch(worker, sample=sample):
            self._run(entrypoint, config, watch)
