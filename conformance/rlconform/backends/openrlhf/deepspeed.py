"""DeepSpeed as OpenRLHF uses it for an update."""

from typing import Any

import torch
import torch.distributed as dist

from rlconform.standins.imports import Absent

PASSES_BLAME = True


class Engine(torch.nn.Module):
    """`backward` divides by the number of micro-batches, and only the last `step` of those moves the weights."""

    def __init__(self, module: Any, optimizer: Any, config: dict[str, Any]) -> None:
        super().__init__()
        self.module, self.optimizer, self.largest_norm = module, optimizer, config["gradient_clipping"]
        at_once = config["train_micro_batch_size_per_gpu"] * dist.get_world_size()
        self.window = config.get("gradient_accumulation_steps") or config["train_batch_size"] // at_once
        self.micro_steps = 0
        self.norm: Any = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def backward(self, loss: Any) -> None:
        (loss / self.window).backward()

    def step(self) -> None:
        self.micro_steps += 1
        if self.micro_steps % self.window:
            return
        for parameter in self.parameters():
            if dist.get_world_size() > 1 and parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
        self.norm = torch.nn.utils.clip_grad_norm_(self.parameters(), self.largest_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def get_global_grad_norm(self) -> Any:
        return self.norm


def initialize(model: Any, model_parameters: Any, lr_scheduler: Any, config: Any, **_: Any) -> tuple[Any, ...]:
    optimizer = torch.optim.AdamW(model_parameters, **config["optimizer"]["params"])
    return Engine(model, optimizer, config), optimizer, None, lr_scheduler(optimizer)


class _Utilities:
    @staticmethod
    def set_z3_leaf_modules(*_: Any) -> None:
        """Only ZeRO-3 reads them."""


_PARTS = {"initialize": initialize, "init_distributed": lambda **_: dist.init_process_group(), "utils": _Utilities}
MODULE = Absent("deepspeed", (), {"__module__": "deepspeed", **_PARTS})
