"""The reference's engine, whole runs, recipes and choice of device."""

import os
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from rlconform.backends.intercept import run_until
from rlconform.backends.reference.entrypoints import Entrypoints
from rlconform.backends.verl_like import as_override, model_keys, schema_of
from rlconform.backends.verl_like.training import FIELDS, Training, live_values, over_response
from rlconform.backends.watch import Watch
from rlconform.protocol.request import Settings
from rlconform.protocol.startup import ALL_VISIBLE, Placement
from rlconform.resources import DATA
from rlconform.worker.hosts import ray_assigning, simulated_host
from rlconform.worker.machine import COLLECTIVES


class ReferenceTraining(Entrypoints, Training):
    def recipes(self) -> dict[str, str]:
        import rlref

        beside = Path(rlref.__file__).parents[1] / "recipes"
        folder = beside if beside.is_dir() else DATA / "recipes"
        return {str(script.relative_to(folder)): str(script) for script in sorted(folder.rglob("*.sh"))}

    def engine_keys(self, entrypoint: str, dtype: str, packed: bool, ranks: int) -> Settings:
        sections = ["engine"] if entrypoint == "sft" else ["actor_rollout_ref.actor.fsdp_config", "critic.fsdp"]
        return {f"{section}.dtype": dtype for section in sections}

    def launch_config(self, entrypoint: str, values: Settings) -> Any:
        """From a command line, where verl's other spellings are understood."""
        return self.compose(
            schema_of(entrypoint), self.command_line(entrypoint, [as_override(*item) for item in values.items()])
        )

    def _run(self, entrypoint: str, config: Any, watch: Watch) -> None:
        from rlref import main_ppo, main_sft
        from rlref.training.tracking import Tracking

        with mock.patch.object(Tracking, "log", lambda _, step, metrics: watch.log(step, metrics)):
            (main_sft.run_sft if entrypoint == "sft" else main_ppo.run_ppo)(config)

    def one_update(
        self, role: str, entrypoint: str, config: Any, samples: list[dict[str, Any]], packed: bool, watch: Watch
    ) -> Any:
        import torch
        import torch.distributed as dist

        from rlconform.oracles.media import with_pictures
        from rlref.training import checkpoint, model, ppo

        if "RLCONFORM_RANK" in os.environ and not dist.is_initialized():
            dist.init_process_group(
                "gloo" if self.device == "cpu" else f"cpu:gloo,{self.device}:{COLLECTIVES[self.device]}",
                store=dist.FileStore(os.environ["RLCONFORM_STORE"], 2),
                rank=int(os.environ["RLCONFORM_RANK"]),
                world_size=2,
            )
        scores, update = {}, ppo.PPOLoop._update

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
                ).to(self.device)
            return update(loop, updated, settings, loss, batch)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(ppo.PPOLoop, _try=trials, _update=update_on_request))
            stack.enter_context(mock.patch.object(checkpoint.Checkpoints, "save"))
            stack.enter_context(
                nullcontext() if packed else mock.patch.object(model, "can_share_prompts", return_value=False)
            )
            self._run(entrypoint, config, watch)
        return scores

    def whole_run(self, entrypoint: str, config: Any, respond: Any, watch: Watch) -> None:
        from rlref.training import worker

        def sample(model: Any, requests: Any, sampling: Any, stop_ids: Any) -> Any:
            return [respond(request.ids, vars(sampling)) for request in requests]

        with mock.patch.object(worker, "sample", sample):
            self._run(entrypoint, config, watch)

    def place(self, entrypoint: str, model: str, host: str, visible: str = ALL_VISIBLE) -> Placement:
        from rlref import cluster, main_ppo, main_sft

        config = self.config(
            entrypoint, model_keys(entrypoint, {"path": model}) | {"trainer.device": None, "trainer.n_gpus_per_node": 2}
        )
        ray = mock.Mock(nodes=lambda: [{"Alive": True, "Resources": {"CPU": 8, "GPU": 8, "NPU": 8}}])
        modules = dict.fromkeys(("ray", "ray.util", "ray.util.scheduling_strategies"), ray)
        start = main_sft.run_sft if entrypoint == "sft" else main_ppo.run_ppo
        with (
            simulated_host(host, visible),
            mock.patch.dict(sys.modules, modules),
            mock.patch.object(cluster, "local_ray", return_value=nullcontext(ray)),
        ):
            os.environ.pop("RAY_ADDRESS", None)
            call = run_until(ray.util, "placement_group", lambda: start(config))
        return {"device": config.trainer.device, "resources": sorted(call["args"][0][0])}

    def device_index(self, host: str, visible: str, assigned: str, narrowed: bool) -> int:
        import torch.distributed as dist

        from rlref import cluster

        ray, rank = mock.Mock(get_runtime_context=lambda: ray_assigning(assigned)), mock.Mock()
        with simulated_host(host, visible) as chosen, mock.patch.dict(sys.modules, ray=ray):
            run_until(dist, "init_process_group", lambda: cluster._Rank.run(rank, host, 0, 2, ("", 0), "", None))
        return chosen[-1] if chosen else 0
