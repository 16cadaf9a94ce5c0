"""Watches any stack's training through torch's own hooks, so that no adapter has to know where it keeps its weights."""

import errno
import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

from rlconform.adapting.adapter import StackRaised
from rlconform.backends.intercept import Stop
from rlconform.protocol.training import Trained, Updated
from rlconform.recording.rows import numbers_in
from rlconform.standins import StandIn, tap

FULL_DISK = StandIn("full disk", "torch.save raises as it does without room")
SAMPLING = ("temperature", "top_p", "top_k")
TERMS = ("actor/pg_loss", "actor/kl_loss", "actor/entropy_loss", "critic/vf_loss")


class Watch(ExitStack):
    """The adapter passes on what the stack logs, and each prompt that it samples for."""

    def __init__(self, killed_after: int | None = None, disk_full_after: int | None = None) -> None:
        super().__init__()
        self.killed_after, self.disk_full_after = killed_after, disk_full_after
        self.steps: list[Any] = []
        self.validated: list[int] = []
        self.metrics: dict[str, Any] = {}
        self.gradients: dict[str, list[float]] = {}
        self.projections: dict[str, list[float]] = {}  # Of each role's first gradient in this step.
        self.dtype = "float32"  # In which a job computes.
        self.largest_pass, self.update_count, self.weight = 0, 0, None
        self.current: dict[str, Any] = {"actor": [], "critic": []}
        self.prompts: set[str] = set()
        self.sampling: Counter[tuple[Any, ...]] = Counter()  # The samples, by their values of `SAMPLING`.

    def __enter__(self) -> "Watch":
        import torch
        from torch.optim import optimizer

        self.optimizer_hooks = self.enter_context(ExitStack())  # An adapter that notes updates itself closes them.
        self.optimizer_hooks.enter_context(optimizer.register_optimizer_step_pre_hook(self._before_update))
        self.optimizer_hooks.enter_context(optimizer.register_optimizer_step_post_hook(self._after_update))
        self.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(self._before_forward))
        save = torch.save

        def save_unless_full(*args: Any, **kwargs: Any) -> None:
            if self.disk_full_after and self.update_count >= self.disk_full_after:
                FULL_DISK.use()
                raise DiskFull(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} (simulated)")
            save(*args, **kwargs)

        self.enter_context(tap(torch, save=save_unless_full))
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        super().__exit__(kind, error, traceback)
        if isinstance(error, DiskFull):
            raise StackRaised from error
        return isinstance(error, Stop)

    def _before_forward(self, module: Any, inputs: Any) -> None:
        if type(module).__name__.endswith("Embedding") and getattr(module, "num_embeddings", 0) > 256 and inputs:
            self.largest_pass = max(self.largest_pass, inputs[0].numel())

    def stop_if_killed(self) -> None:
        if self.killed_after is not None and len(self.steps) >= self.killed_after:
            raise Stop

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        import torch

        from rlconform.oracles.probes import on_host, summarise_gradient

        self.stop_if_killed()
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.role = "critic" if _has_value_head(self.parameters) else "actor"
        self.gradients[self.role] = summarise_gradient(self.parameters)
        self.before = torch.cat([on_host(parameter) for parameter in self.parameters])
        first = self.parameters[0]
        self.weight = (first.to_local() if hasattr(first, "to_local") else first).new_zeros(1)

    def _after_update(self, *_: Any) -> None:
        import torch

        from rlconform.oracles.probes import on_host

        move = (torch.cat([on_host(parameter) for parameter in self.parameters]) - self.before).norm().item()
        self.note_update(self.role, self.gradients[self.role], move)

    def note_update(self, role: str, gradient: list[float], move: float) -> None:
        self.gradients[role] = gradient
        self.current[role].append({"gradient": gradient[0], "move": move})
        self.projections.setdefault(role, gradient[1:])
        self.current.setdefault("prompts", sorted(self.prompts))
        self.update_count += 1
        print("[an update was made]")

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        self.metrics |= metrics
        if any(key.startswith(("val-", "val/")) for key in metrics):
            self.validated.append(step)
        if self.current["actor"] or self.current["critic"]:
            score = metrics.get("critic/score/mean")
            self.steps.append({"step": step, "score": score and float(score), **self.current})
        self.current, self.prompts, self.projections = {"actor": [], "critic": []}, set(), {}

    def run_result(self, folder: str) -> Trained:
        saved = sorted(
            int(match[1]) for path in Path(folder).glob("*") if (match := re.fullmatch(r"global_step_(\d+)", path.name))
        )
        means = (float(value) for key, value in self.metrics.items() if re.match(r"val-core/[^@]*/mean@\d+$", key))
        return {
            "steps": self.steps,
            "validated": self.validated,
            "validation_score": next(means, None),
            "checkpoints": saved,
            "metrics": numbers_in(self.metrics),
            "sampling": [dict(zip(SAMPLING, values, strict=True), n=n) for values, n in self.sampling.items()],
        }

    def update_result(self, role: str, scores: Any) -> Updated:
        prefix = "train" if role == "sft" else role
        return {
            "scores": scores,
            "loss": self._reported(f"{prefix}/loss"),
            "reported_norm": self._reported(f"{prefix}/grad_norm"),
            "metrics": {key: float(self.metrics[key]) for key in TERMS if key in self.metrics},
            "gradient": self.gradients.get(role) or self.gradients["actor"],  # A head without a bias goes unnoticed.
            "largest_pass": self.largest_pass,
            "beside_the_weights": self.weight,
        }

    def _reported(self, key: str) -> float | None:
        return float(self.metrics[key]) if key in self.metrics else None


def _has_value_head(parameters: list[Any]) -> bool:
    """The weight and the bias of a layer with one output. FSDP1 joins several tensors into one parameter."""
    shapes = [shape for parameter in parameters for shape in getattr(parameter, "_shapes", [parameter.shape])]
    return any(len(weight) == 2 and weight[0] == 1 and tuple(bias) == (1,) for weight, bias in pairwise(shapes))


class DiskFull(OSError):
    pass
