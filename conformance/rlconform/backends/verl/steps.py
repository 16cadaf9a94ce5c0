"""verl's trainers, taken through a real step up to its first update, for the advantages that they hand on."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rlconform.backends.intercept import Stop
from rlconform.backends.verl.entrypoints import OWN_PROMPTS
from rlconform.backends.verl.runs import Runs, in_turn, places_of
from rlconform.backends.verl.samplers import Episode, Script
from rlconform.backends.verl_like.checkout import model_keys
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.maths import Advantages
from rlconform.protocol.request import Settings
from rlconform.resources import LLAMA
from rlconform.standins import REQUEST_VALUES

PROMPT, GREEDY, FIRST_ID = [63], 47, 48  # A response repeats one id, which tells its row.
SCRIPTED_FIELDS = ("rm_scores", "values", "old_log_probs", "ref_log_prob", "rollout_log_probs", "sum_pi_squared")


class Steps(Runs):
    def through_trainer(self, route: str, keys: Settings, batch: dict[str, Any], lengths: list[int]) -> Advantages:
        if self.stack.own_prompts:
            raise Unsupported(OWN_PROMPTS)
        with self.stack.require_control_passes(f"a step of its {route} trainer", lambda: self.plain_step(route)):
            return self._step(route, self.stack.required_keys(route, keys), batch, lengths)

    def takes_a_step(self, route: str) -> bool:
        return not self.stack.obstacle(f"a step of its {route} trainer", lambda: self.plain_step(route))

    def has_its_own_loop(self, route: str) -> bool:
        """Then the adapter gives a step only its responses, and not its prompts, masks and scores."""
        return self.stack.own_prompts or (self.takes_a_step(route) and "own loop" in self.stack.cache)

    def plain_step(self, route: str) -> None:
        import torch

        zeros = torch.zeros(2, 1)
        plain: dict[str, Any] = dict.fromkeys(
            ("token_level_rewards", "values", "old_log_probs", "sum_pi_squared"), zeros
        )
        plain |= {"response_mask": zeros.long() + 1, "reward_baselines": zeros[:, 0], "index": ["a", "a"]}
        self._step(route, {}, plain, [1, 1])

    def _step(self, route: str, keys: Settings, batch: dict[str, Any], lengths: list[int]) -> Advantages:
        """The stack's own workers answer, and the request's values then take the place of theirs."""
        unchanged = dict.fromkeys(("ref_log_prob", "rollout_log_probs"), batch["old_log_probs"])
        batch = {**unchanged, **batch, "rm_scores": batch["token_level_rewards"]}
        episodes = [
            Episode(PROMPT, [FIRST_ID + row] * length, mask[:length].tolist(), rewards.sum().item())
            for row, (length, mask, rewards) in enumerate(
                zip(lengths, batch["response_mask"], batch["rm_scores"], strict=True)
            )
        ]
        for episode in episodes:
            episode.reward_parts = dict.fromkeys(keys.get("algorithm.gdpo_reward_keys", ()), episode.score)
        groups: dict[Any, list[int]] = {}
        for row, group in enumerate(batch["index"]):
            groups.setdefault(group, []).append(row)
        greedy = [Episode(PROMPT, [GREEDY], [1], batch["reward_baselines"][rows[0]].item()) for rows in groups.values()]
        sample = in_turn([[episodes[row] for row in rows] for rows in groups.values()], greedy)
        own = self.engine_keys(route, "float32", False, 1) | model_keys(route, {"path": LLAMA})
        own |= self.one_step_keys(route, len(groups), len(lengths) // len(groups), max(lengths))
        config = self.stack.config(route, own | keys)
        result: Any = {}
        scored = set[int]()
        REQUEST_VALUES.use()

        def overwrite(fields: Any) -> None:
            row, width = int(fields["responses"][0]) - FIRST_ID, len(fields["responses"])
            if Script.current.asked_the_server:
                self.stack.cache["own loop"] = True
            own_loop = ("response_mask",) if "own loop" in self.stack.cache and row not in scored else ()
            if "rm_scores" in fields:
                scored.add(row)
            for name in (*SCRIPTED_FIELDS, *own_loop) if 0 <= row < len(lengths) else ():
                # The queue also holds a worker's raw output, which covers the prompt too.
                if name in fields and fields[name].shape == (width,):
                    fields[name].copy_(batch[name][row][:width])

        def read_and_stop(role: str, tensors: Any) -> None:
            if "rm_scores" in tensors and not tensors["rm_scores"].is_floating_point():
                raise NotAdapted("the trainer turns the sampler's output into integers, and the adapter's scores too")
            places = places_of(episodes, tensors)
            if not scored:
                raise NotAdapted("the trainer scores its samples itself, so that the adapter cannot give it rewards")
            for name in ("advantages", "returns"):
                rows = tensors[name].unbind()
                result[name] = [rows[places.index(row)] for row in range(len(places))]
            result.update(_kl_of_the_step())
            raise Stop

        with (
            suppress(Stop),
            self.cluster(route, config, sample, "float32", lambda *_: None) as cluster,
            self.after_each_merge(cluster, overwrite),
        ):
            cluster.before_update = read_and_stop
            self.startup.run_main(route, config)
        if not result:
            raise NotAdapted("the stack's step ends without a call of `update_actor`: override `through_trainer`")
        return result


def _callers_locals() -> Iterator[dict[str, Any]]:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        yield frame.f_locals


def _kl_of_the_step() -> dict[str, Any]:
    """From the trainer that is about to update. It logs nothing before the step's end."""
    for names in _callers_locals():
        trainer, metrics = names.get("self"), names.get("metrics")
        for key in ("actor/reward_kl_penalty", "critic/kl") if isinstance(metrics, dict) else ():
            controller = getattr(trainer, "kl_ctrl_in_reward", None) or getattr(trainer, "kl_ctrl", None)
            if controller and metrics and key in metrics:
                return {"kl": metrics[key], "kl_coef": float(controller.value)}
    return {"kl": None, "kl_coef": None}
