"""The reference's choice of a device, on simulated hosts."""

import os
import sys
from contextlib import nullcontext
from unittest import mock

from rlconform.backends.intercept import run_until
from rlconform.backends.verl_like.checkout import Part, model_keys
from rlconform.protocol.startup import ALL_VISIBLE, Placement
from rlconform.standins.simulated_hosts import HOST, ray_assigning, simulated_host


class Devices(Part):
    def place(self, entrypoint: str, model: str, host: str, visible: str = ALL_VISIBLE) -> Placement:
        from rlref import cluster, main_ppo, main_sft

        config = self.stack.config(
            entrypoint, model_keys(entrypoint, {"path": model}) | {"trainer.device": None, "trainer.n_gpus_per_node": 2}
        )
        ray = mock.Mock(nodes=lambda: [{"Alive": True, "Resources": {"CPU": 8, "GPU": 8, "NPU": 8}}])
        modules = dict.fromkeys(("ray", "ray.util", "ray.util.scheduling_strategies"), ray)
        start = main_sft.run_sft if entrypoint == "sft" else main_ppo.run_ppo
        with (
            simulated_host(host, visible),
            HOST.patch_items(sys.modules, modules),
            HOST.patch(cluster, local_ray=lambda *_, **__: nullcontext(ray)),
        ):
            os.environ.pop("RAY_ADDRESS", None)
            call = run_until(ray.util, "placement_group", lambda: start(config))
        return {"device": config.trainer.device, "resources": sorted(call["args"][0][0])}

    def device_index(self, host: str, visible: str, assigned: str, narrowed: bool) -> int:
        import torch.distributed as dist

        from rlref import cluster

        ray, rank = mock.Mock(get_runtime_context=lambda: ray_assigning(assigned)), mock.Mock()
        with simulated_host(host, visible) as chosen, HOST.patch_items(sys.modules, {"ray": ray}):
            run_until(dist, "init_process_group", lambda: cluster._Rank.run(rank, host, 0, 2, ("", 0), "", None))
        return chosen[-1] if chosen else 0
