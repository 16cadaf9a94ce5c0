"""verl's choice of a device, on simulated hosts."""

import os
import sys
from contextlib import ExitStack
from unittest import mock

from rlconform.backends.intercept import run_until
from rlconform.backends.verl.entrypoints import Entrypoints
from rlconform.backends.verl_like import model_keys
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.startup import ALL_VISIBLE, Placement
from rlconform.worker.hosts import PRESENT, ray_assigning, simulated_host
from rlconform.worker.machine import usable


class Devices(Entrypoints):
    def _host(self, stack: ExitStack, host: str, visible: str) -> list[int]:
        """The stack keeps what it found when it was imported, in flags or in a platform object."""
        seen = host if usable(host, visible, PRESENT) else "cpu"
        found = {"is_cuda_available": seen == "cuda", "is_npu_available": seen == "npu", "_current_platform": None}
        if self.has("_ensure_torch_npu"):
            npu = sys.modules[self.public("_ensure_torch_npu").__module__]
            stack.enter_context(mock.patch.object(npu, "_ensure_torch_npu", return_value=host == "npu"))
        for module in (sys.modules[name] for name in self.code.texts if name in sys.modules):
            for name in found.keys() & vars(module).keys():
                if not callable(vars(module)[name]):
                    stack.enter_context(mock.patch.object(module, name, found[name]))
        return stack.enter_context(simulated_host(host, visible))

    def place(self, entrypoint: str, model: str, host: str, visible: str = ALL_VISIBLE) -> Placement:
        if not self.has("auto_set_device"):
            raise Unsupported("the stack has no detection of its device")
        config = self.config(entrypoint, model_keys(entrypoint, {"path": model}) | self.recorded_data(entrypoint))
        main, groups = self.main_module(entrypoint), self.public("verl.single_controller.ray.base")
        # No module must be first imported on a simulated host.
        self.once(f"started {entrypoint}", lambda: self.start(entrypoint, self.plain_config(entrypoint)))
        with ExitStack() as stack:
            self._host(stack, host, visible)
            if entrypoint == "sft":  # It runs under torchrun.
                call = run_until(main, self.member(main, "run_sft"), lambda: main.main(config))
                return {"device": call["args"][0].trainer.device, "resources": None}
            device = self.trainer(entrypoint, config).config.trainer.device
            pool = self.public("RayResourcePool")(process_on_nodes=[2], use_gpu=True)
            call = run_until(groups, "placement_group", lambda: pool.get_placement_groups(device_name=device))
        return {"device": device, "resources": sorted(call["kwargs"]["bundles"][0])}

    def device_index(self, host: str, visible: str, assigned: str, narrowed: bool) -> int:
        worker = self.public("verl.single_controller.base.worker")
        if "get_accelerator_ids" not in self.code.texts[worker.__name__]:
            raise NotAdapted("the stack has no worker that asks Ray for its device")
        with ExitStack() as stack:
            chosen = self._host(stack, host, visible)
            stack.enter_context(mock.patch("ray.get_runtime_context", return_value=ray_assigning(assigned)))
            if not narrowed:
                variable = {"cuda": "CUDA", "npu": "ASCEND_RT"}[host]
                os.environ[f"RAY_EXPERIMENTAL_NOSET_{variable}_VISIBLE_DEVICES"] = "1"
            worker.Worker()
        return chosen[-1] if chosen else 0
