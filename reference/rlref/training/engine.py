"""A model with its optimizer, on one device or sharded over several with FSDP2."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from rlref.algorithms.losses import Fields, Loss
from rlref.config import HFModelConfig
from rlref.config.schema import EngineConfig, MixedPrecision, OptimizerConfig
from rlref.device import Ranks, has_grouped_mm
from rlref.training.batch import Batch, Sample, Split
from rlref.training.model import Scorer

logger = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "fp32": torch.float32, "bfloat16": torch.bfloat16, "bf16": torch.bfloat16}

LossFunction = Callable[[Fields, Fields, dict[str, Any]], Loss]


def whole(tensor: Tensor) -> Tensor:
    """Gathered from all ranks, if it is sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Engine:
    """Without `optim` it only scores, as the reference policy does."""

    def __init__(
        self,
        model_config: HFModelConfig,
        ranks: Ranks,
        precision: EngineConfig,
        split: Split,
        optim: OptimizerConfig | None = None,
        *,
        temperature: float = 1.0,
        critic: bool = False,
        freeze_vision: bool = False,
    ) -> None:
        self.model_config, self.ranks, self.split, self.temperature = model_config, ranks, split, temperature
        mixed = precision.mixed_precision or MixedPrecision()
        self.dtype = DTYPES[mixed.param_dtype or precision.dtype or ("fp32" if ranks.device.type == "cpu" else "bf16")]
        self.scorer = Scorer(model_config, critic, trained=optim is not None)
        for parameter in self.scorer.vision_parameters() if freeze_vision else ():
            parameter.requires_grad_(False)
        kept_in = DTYPES[precision.model_dtype]
        if optim is not None and kept_in != torch.float32 and self._rounds_away(optim.lr, kept_in):
            logger.warning("At a rate of %g, %s loses most updates. The weights stay in float32.", optim.lr, kept_in)
            kept_in = torch.float32
        self._place(kept_in, DTYPES[mixed.reduce_dtype])
        if ranks.device.type == "npu" and not has_grouped_mm(ranks.device):
            self.scorer.model.set_experts_implementation("eager")
        self.excess = ranks.gradient_excess()
        self.steps = torch.zeros((), dtype=torch.long)  # Training steps so far, which set the learning rate.
        self.trained = {
            name: parameter for name, parameter in self.scorer.named_parameters() if parameter.requires_grad
        }
        if optim is not None:
            self.optim, fused = optim, ranks.device.type in ("cpu", "cuda") and ranks.size == 1
            options: dict[str, Any] = {"betas": tuple(optim.betas), "weight_decay": optim.weight_decay, "fused": fused}
            self.optimizer = torch.optim.AdamW(self.trained.values(), optim.lr, **options)

    def _rounds_away(self, lr: float, dtype: torch.dtype) -> bool:
        """Whether a tenth of the weights would not move. A step of AdamW is at most about its rate."""
        trained = (parameter for parameter in self.scorer.parameters() if parameter.requires_grad)
        some = torch.cat([weights.detach().flatten()[:: weights.numel() // 256 + 1].to(dtype) for weights in trained])
        return lr > 0 and (some + lr / 2 == some).float().mean().item() > 0.1

    def _place(self, dtype: torch.dtype, reduce_dtype: torch.dtype) -> None:
        """One layer at a time, so that no device ever holds more than its shard and a layer."""
        kinds = self.scorer.model._no_split_modules or ()
        layers = [module for module in self.scorer.model.get_decoder().modules() if type(module).__name__ in kinds]
        for module in [*layers, self.scorer]:
            for parameter in (parameter for parameter in module.parameters() if parameter.dtype != dtype):
                parameter.data = parameter.data.to(dtype)  # Not the buffers: rotary frequencies need float32.
            module.to(self.ranks.device)
            if self.ranks.size > 1:
                from torch.distributed.device_mesh import init_device_mesh
                from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

                mesh = init_device_mesh(self.ranks.device.type, (self.ranks.size,))
                policy = MixedPrecisionPolicy(self.dtype, reduce_dtype, cast_forward_inputs=False)
                fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.ranks.device.type, self.dtype)

    def _passes(
        self, batch: Batch, rows: Sequence[int], entropy: bool
    ) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """This rank's micro-batches of `rows`, each with the model's output in the shape of its response mask."""
        parts = self.split(batch.samples, (row for row in rows if batch.samples[row].rank == self.ranks.rank))
        # Sharded layers gather their weights in each pass, so that every rank must make as many passes as any other.
        for part in parts + [[]] * (max(self.ranks.gather(len(parts))) - len(parts)):
            samples = [batch.samples[row] for row in part] or [Sample([0], [0], [1])]
            with self.autocast():
                output = self.scorer(samples, self.temperature, entropy)
            if part:
                mask = batch.select(part)["response_mask"]
                output = {
                    key: values.new_zeros(mask.shape).masked_scatter(mask, values) for key, values in output.items()
                }
            yield part, output

    @torch.no_grad()
    def infer(self, batch: Batch, entropy: bool = False, rows: Sequence[int] | None = None) -> dict[str, Tensor]:
        """`log_probs` and `entropy`, or `values`, for the whole batch, or with zeros outside of `rows`."""
        self.scorer.eval()
        mask, results = batch["response_mask"], {}
        for part, output in self._passes(batch, rows or range(len(mask)), entropy):
            for key, values in output.items():
                if key not in results:
                    results[key] = values.new_zeros(mask.shape)
                if part:
                    results[key][part] = values
        return {key: self.ranks.sum(values) for key, values in results.items()}

    def update(
        self, batch: Batch, rows: Sequence[int], loss_function: LossFunction, entropy: bool = False
    ) -> dict[str, float]:
        """One optimizer step on the mini-batch `rows`. Its gradient does not depend on how that is split."""
        self.scorer.train()
        tokens = [sum(batch.samples[row].mask) for row in rows]
        sizes = {"dp_size": self.ranks.size, "batch_num_tokens": sum(tokens), "global_batch_size": len(rows)}
        totals: Counter[str] = Counter()
        for part, output in self._passes(batch, rows, entropy):
            if not part:
                (0 * torch.stack([values.sum() for values in output.values()]).sum()).backward()
                continue
            loss, metrics = loss_function(output, batch.select(part), sizes)
            (loss / self.excess).backward()
            count = sum(sum(batch.samples[row].mask) for row in part)
            if "entropy" in output:
                metrics["actor/entropy"] = output["entropy"].sum().item() / max(count, 1)
            share = count / max(sum(tokens), 1)
            for key, value in {**metrics, "loss": loss.item()}.items():
                totals[key] += value / self.ranks.size if key.endswith("loss") else value * share  # type: ignore[assignment]

        norm = whole(torch.nn.utils.clip_grad_norm_(self.trained.values(), self.optim.clip_grad)).item()
        if math.isfinite(norm):
            self.optimizer.step()
        else:
            logger.warning("The gradient is not finite. Skipping this update.")
        self.optimizer.zero_grad()
        ranks = self.ranks.gather(totals)
        return {key: sum(rank[key] for rank in ranks) for key in sorted(set().union(*ranks))} | {"grad_norm": norm}

    def start_step(self, total_steps: int) -> float:
        """Set and return the learning rate of the next training step."""
        optim, step = self.optim, int(self.steps)
        warm_up = optim.lr_warmup_steps if optim.lr_warmup_steps > 0 else int(optim.lr_warmup_steps_ratio * total_steps)
        factor = step / warm_up if step < warm_up else 1.0
        if optim.lr_scheduler_type == "cosine" and step >= warm_up:
            progress, floor = (step - warm_up) / max(total_steps - warm_up, 1), optim.min_lr_ratio or 0.0
            factor = floor + (1 - floor) * (1 + math.cos(2 * math.pi * optim.num_cycles * progress)) / 2
        self.optimizer.param_groups[0]["lr"] = optim.lr * factor
        self.steps += 1
        return optim.lr * factor

    def state(self, contents: Collection[str] = ("model", "optimizer", "extra")) -> dict[str, Tensor]:
        """Every tensor that training changes, or those of some `contents`. Loading a checkpoint writes into them."""
        tensors = {"steps": self.steps} if "extra" in contents else {}
        for name, parameter in self.trained.items():
            if not (moments := self.optimizer.state[parameter]):  # As AdamW would make them at its first step.
                step = torch.zeros((), device=self.ranks.device if self.optimizer.defaults["fused"] else "cpu")
                moments.update(step=step, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
            tensors[f"weight.{name}"] = parameter.detach()
            if "optimizer" in contents:
                tensors |= {f"{key}.{name}": value for key, value in moments.items()}
        return tensors
