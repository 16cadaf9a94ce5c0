"""The reference's step from rewards to advantages, which v0 and v1 share."""

from typing import Any

from rlconform.backends.maths import Maths
from rlconform.backends.reference.entrypoints import Entrypoints


class ReferenceMaths(Entrypoints, Maths):
    def weights_of(self, config: Any, old_log_probs: Any, rollout_log_probs: Any, mask: Any) -> Any:
        return self.public("compute_rollout_is_weights")(old_log_probs, rollout_log_probs, mask, config)

    def through_trainer(
        self, route: str, keys: dict[str, Any], batch: dict[str, Any], lengths: list[int]
    ) -> dict[str, Any]:
        from rlref.training.ppo import add_advantages

        algorithm = self.public("omega_conf_to_dataclass")(self.config(route, keys).algorithm)
        batch["token_level_scores"] = batch.pop("token_level_rewards")
        state = {"kl_coef": algorithm.kl_ctrl.kl_coef}
        metrics = add_advantages(batch, algorithm, state)
        return {
            "advantages": batch["advantages"],
            "returns": batch["returns"],
            "kl": metrics.get("actor/reward_kl_penalty"),
            **state,
        }
