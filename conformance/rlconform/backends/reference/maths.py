"""The reference's importance weights, and its step from rewards to advantages."""

from collections import defaultdict
from typing import Any
from unittest import mock

from rlconform.backends.intercept import run_until
from rlconform.backends.keys import under
from rlconform.backends.verl_like.maths import Maths
from rlconform.backends.verl_like.startup import Startup
from rlconform.protocol.maths import Advantages
from rlconform.protocol.request import Settings
from rlconform.resources import LLAMA
from rlconform.standins import REQUEST_VALUES


def _further_inputs(old_log_probs: Any) -> dict[str, Any]:
    """What a user's estimator or loss may ask for. The requests have none of it, and each token keeps its own."""
    zeros = old_log_probs.new_zeros(len(old_log_probs))
    return {"entropy": -old_log_probs, "step": 1, "reward_extra": defaultdict(lambda: zeros), "custom": {}}


class ReferenceMaths(Maths):
    def __init__(self, startup: Startup) -> None:
        super().__init__(startup.stack)
        self.startup = startup

    def weights_of(self, config: Any, old_log_probs: Any, rollout_log_probs: Any, mask: Any) -> Any:
        return self.stack.public("compute_rollout_is_weights")(old_log_probs, rollout_log_probs, mask, config)

    def estimate(self, route: str, name: str, available: dict[str, Any]) -> tuple[Any, ...]:
        return super().estimate(route, name, _further_inputs(available["old_log_probs"]) | available)

    def loss_of(self, name: str, available: dict[str, Any]) -> tuple[Any, Any]:
        old = available["old_log_prob"]
        return super().loss_of(name, _further_inputs(old) | {"old_log_probs": old} | available)

    def through_trainer(self, route: str, keys: Settings, batch: dict[str, Any], lengths: list[int]) -> Advantages:
        """A real step up to its first update, in which the request's values take the place of the models'."""
        from rlref import main_ppo
        from rlref.training import ppo

        rows, prompts = range(len(lengths)), len(set(batch["index"]))
        masks = [batch["response_mask"][row, : lengths[row]].tolist() for row in rows]
        learn = ppo.PPOLoop.learn

        def trials(loop: Any, dataset: Any, indices: Any, sampling: Any, seed: str) -> list[Any]:
            greedy = sampling is ppo.GREEDY
            scores = batch["reward_baselines"] if greedy else batch["token_level_rewards"].sum(-1)
            return [
                ppo.Trial([63], [48] * lengths[row], masks[row], {}, 0, [0.0] * lengths[row], scores={"score": score})
                for row, score in list(enumerate(scores.tolist()))[:: len(rows) // prompts if greedy else 1]
            ]

        def learn_from_the_request(loop: Any, step: int, scored: Any) -> Any:
            engines = loop.worker.actor, loop.worker.ref, loop.engines.get("critic")
            for engine, name in zip(engines, ("old_log_probs", "ref_log_prob", "values"), strict=True):
                if engine:
                    scores = {"log_probs": batch[name], "values": batch[name], "entropy": -batch[name]}
                    engine.infer = mock.Mock(return_value=scores)
            scored["reward_extra"] = _further_inputs(batch["old_log_probs"])["reward_extra"]
            return learn(loop, step, scored)

        sizes = ("data.train_batch_size", "actor_rollout_ref.actor.ppo_mini_batch_size", "critic.ppo_mini_batch_size")
        own = (
            self.startup.recorded_data()
            | dict.fromkeys(sizes, prompts)
            | {"actor_rollout_ref.rollout.n": len(rows) // prompts}
        )
        own |= dict.fromkeys(("actor_rollout_ref.model.path", "critic.model.path"), LLAMA)
        own |= under("trainer", {"val_before_train": False, "resume_mode": "disable", "default_local_dir": "step"})
        config = self.stack.config(route, own | keys)
        with REQUEST_VALUES.patch(ppo.PPOLoop, _try=trials, learn=learn_from_the_request):
            names = run_until(ppo.PPOLoop, "_update", lambda: main_ppo.run_ppo(config))["locals"]
        return {
            "advantages": names["batch"]["advantages"],
            "returns": names["batch"]["returns"],
            "kl": names["metrics"].get("actor/reward_kl_penalty"),
            "kl_coef": names["self"].state["kl_coef"],
        }
