"""The reference's config, and its entrypoints up to where they would load weights."""

import types
from collections.abc import Sequence
from typing import Any

from rlconform.backends.intercept import find, run_until
from rlconform.backends.verl_like.checkout import Checkout, as_override, schema_of
from rlconform.backends.verl_like.startup import Startup
from rlconform.protocol.request import Settings


class ReferenceCheckout(Checkout):
    def public(self, name: str) -> Any:
        return find(
            name, f"rlref.config:{name}", f"rlref.tokens:{name}", f"rlref.data:{name}", f"rlref.algorithms:{name}"
        )

    def compose(self, name: str, command: Sequence[str] = (), folder: str | None = None) -> Any:
        return self.public("load_config")(name, command, folder)

    def startup_keys(self, entrypoint: str) -> Settings:
        here = {"trainer.device": self.device, "trainer.n_gpus_per_node": 1}
        return here if entrypoint == "sft" else here | {"trainer.use_v1": entrypoint != "v0"}

    def load_processor(self, path: str, **options: Any) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(path, **options)

    def launch_config(self, entrypoint: str, values: Settings) -> Any:
        """From a command line, where verl's other spellings are understood."""
        return self.compose(
            schema_of(entrypoint), self.command_line(entrypoint, [as_override(*item) for item in values.items()])
        )


class ReferenceStartup(Startup):
    def start(self, entrypoint: str, config: Any) -> dict[str, Any]:
        from rlref import main_ppo, main_sft
        from rlref.device import Ranks
        from rlref.training import engine, ppo, worker

        if entrypoint in ("v0", "v1"):
            _, _, tokenizer, processor, *_ = run_until(main_ppo, "train", lambda: main_ppo.run_ppo(config))["args"]
            return {"trainer": types.SimpleNamespace(tokenizer=tokenizer, processor=processor)}
        if entrypoint == "reward":
            _, tokenizer = run_until(ppo, "RewardManager", lambda: main_ppo.run_ppo(config))["args"]
            return {"reward": types.SimpleNamespace(tokenizer=tokenizer, processor=None)}
        actor = (
            worker.ActorRolloutRefWorker(config.actor_rollout_ref, Ranks.current("cpu"))
            if entrypoint == "worker"
            else None
        )
        call = run_until(engine.Engine, "__init__", actor.init_model if actor else lambda: main_sft.run_sft(config))
        return {"engine": call["args"][1]}
