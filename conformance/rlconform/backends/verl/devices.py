"""verl's choice of a device, on simulated hosts."""

import os
import sys
from contextlib import ExitStack

from rlconform.backends.intercept import run_until
from rlconform.backends.verl.entrypoints import VerlPart
from rlconform.backends.verl_like.checkout import model_keys
from rlconform.devices.machine import usable
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.startup import ALL_VISIBLE, Placement
from rlconform.standins.simulated_hosts import HOST, PRESENT, ray_assigning, simulated_host


class Devices(VerlPart):
    def _host(self, stack: ExitStack, host: str, visible: str) -> list[int]:
        """The stack keeps what it found when it was imported, in flags or in a platform object."""
        seen = host if usable(host, visible, PRESENT) else "cpu"
        found = {"is_cuda_available": seen == "cuda", "is_npu_available": seen == "npu", "_current_platform": None}
        if self.stack.has("_ensure_torch_npu"):
            npu = sys.modules[self.stack.public("_ensure_torch_npu").__module__]
            stack.enter_context(HOST.patch(npu, _ensure_torch_npu=lambda: host == "npu"))
        for module in (sys.modules[name] for name in self.stack.code.texts if name in sys.modules):
            for name in found.keys() & vars(module).keys():
                if not callable(vars(module)[name]):
                    stack.enter_context(HOST.patch(module, **{name: found[name]}))
        return stack.enter_context(simulated_host(host, visible))

    def place(self, entrypoint: str, model: str, host: str, visible: str = ALL_VISIBLE) -> Placement:
        if not self.stack.can.detects_its_device:
            raise Unsupported("the stack has no detection of its device")
        config = self.stack.config(
            entrypoint, model_keys(entrypoint, {"path": model}) | self.startup.recorded_data(entrypoint)
        )
        main, groups = self.stack.main_module(entrypoint), self.stack.public("verl.single_controller.ray.base")
        # No module must be first imported on a simulated host.
        self.stack.once(
            f"started {entrypoint}", lambda: self.startup.start(entrypoint, self.startup.plain_config(entrypoint))
        )
        with ExitStack() as stack:
            self._host(stack, host, visible)
            if entrypoint == "sft":  # It runs under torchrun.
                call = run_until(main, self.stack.member(main, "run_sft"), lambda: main.main(config))
                return {"device": call["args"][0].trainer.device, "resources": None}
            device = self.startup.trainer(entrypoint, config).config.trainer.device
            pool = self.stack.public("RayResourcePool")(process_on_nodes=[2], use_gpu=True)
            call = run_until(groups, "placement_group", lambda: pool.get_placement_groups(device_name=device))
        return {"device": device, "resources": sorted(call["kwargs"]["bundles"][0])}

    def device_index(self, host: str, visible: str, assigned: str, narrowed: bool) -> int:
        worker = self.stack.public("verl.single_controller.base.worker")
        if not self.stack.code.uses("get_accelerator_ids", worker.__name__):
            raise NotAdapted("the stack has no worker that asks Ray for its device")
        with ExitStack() as stack:
            chosen = self._host(stack, host, visible)
            stack.enter_context(HOST.patch("ray", get_runtime_context=lambda: ray_assigning(assigned)))
            if not narrowed:
                variable = {"cuda": "CUDA", "npu": "ASCEND_RT"}[host]
                os.environ[f"RAY_EXPERIMENTAL_NOSET_{variable}_VISIBLE_DEVICES"] = "1"
            worker.Worker()
        return chosen[-1] if chosen else 0
