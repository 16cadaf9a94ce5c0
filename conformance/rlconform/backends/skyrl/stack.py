"""SkyRL's config, and its trainer without workers."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

from rlconform.adapting.adapter import Adapter, stack_call
from rlconform.backends.keys import chosen, under
from rlconform.protocol import Unsupported
from rlconform.protocol.request import Settings

ESTIMATORS = {"reinforce_plus_plus": "reinforce++"}
LOSSES = {"vanilla": "dual_clip", "gpg": "reinforce"}
MODES = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum-norm": "seq_mean_token_sum_norm",
}
KL = {"kl": "k1", "mse": "k2", "low_var_kl": "k3", **{name: name for name in ("k1", "k2", "k3", "abs")}}
# Its defaults train on the sampler's own candidates for each token, which only vLLM gives.
ON_ONE_HOST = {
    "trainer.algorithm.enable_sample_support_replay": False,
    "trainer.algorithm.enable_score_centering": False,
    "trainer.placement.colocate_all": False,
    "trainer.placement.colocate_policy_ref": False,
    "trainer.enable_ray_gpu_monitor": False,
    "trainer.log_mfu": False,
    "generator.inference_engine.enable_return_sample_support_set": False,
    "generator.inference_engine.enable_ray_prometheus_stats": False,
    "generator.n_samples_per_prompt": 1,
}


def of_algorithm(**keys: Any) -> Settings:
    return under("trainer.algorithm", {key: value for key, value in keys.items() if value is not None})


def loss_keys(name: str, mode: str, options: Settings, weighted: bool, scale: int | None) -> Settings:
    if weighted and name in ("clip_cov", "kl_cov"):
        raise Unsupported(f"SkyRL's config refuses importance weights with {name}")
    low, high = (options.get(f"clip_ratio_{side}") or options.get("clip_ratio", 0.2) for side in ("low", "high"))
    nested = {
        **({"cispo.cispo_eps_clip_low": low, "cispo.cispo_eps_clip_high": high} if name == "cispo" else {}),
        "sapo.tau_pos": options.get("tau_pos"),
        "sapo.tau_neg": options.get("tau_neg"),
        "off_policy_correction.tis_ratio_type": "token" if weighted else None,
    }
    return of_algorithm(
        policy_loss_type=LOSSES.get(name, name),
        loss_reduction=chosen(mode, MODES),
        eps_clip_low=low,
        eps_clip_high=high,
        clip_ratio_c=options.get("clip_ratio_c"),
        max_seq_len=scale,
        **nested,
    )


class Configs(Adapter):
    def config(self, keys: Settings) -> Any:
        """The same object for the same keys."""
        from skyrl.train.config import SkyRLTrainConfig

        with stack_call():
            return self.once(repr(keys), lambda: SkyRLTrainConfig.from_cli_overrides(ON_ONE_HOST | keys))

    def trainer(self, keys: Settings, rows: int) -> Any:
        """For a step of so many `rows`, each with a prompt of its own."""
        from skyrl.train.trainer import RayPPOTrainer

        sizes = dict.fromkeys(("train_batch_size", "policy_mini_batch_size", "critic_mini_batch_size"), rows)
        config = self.config(under("trainer", sizes) | keys)
        trainer = RayPPOTrainer(config, mock.Mock(), SimpleNamespace(pad_token_id=0), None, None, None)
        trainer.dispatch = SimpleNamespace(get_lcm_dp_size=lambda: 1)
        return trainer


def batch_of(trainer: Any, prompts: Any, responses: Any, masks: Any, rewards: Any, **others: Any) -> Any:
    """As the trainer makes it of its generator's output."""
    output = {"prompt_token_ids": prompts, "response_ids": responses, "loss_masks": masks, "rewards": rewards}
    return trainer.convert_to_training_input(output | others, [str(row) for row in range(len(prompts))])


def aligned_right(rows: Any, lengths: list[int]) -> Any:
    """A request's rows, as a worker would return them."""
    import torch

    width = max(lengths)
    return torch.tensor([row[length:width] + row[:length] for row, length in zip(rows, lengths, strict=True)])
