"""verl's entrypoints, run in this process up to where they would ask Ray for devices."""

import importlib
import os
import types
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from rlconform.backends.adapter import Unsupported
from rlconform.backends.intercept import find, run_until
from rlconform.backends.verl.platform import use_device
from rlconform.backends.verl_like import VerlLike, model_keys, under
from rlconform.resources import FIXTURES

PLACES = (
    "verl.utils.config",
    "verl.workers.config",
    "verl.utils.tokenizer.continuous_token_wiring",
    "verl.utils.continuous_token_wiring",
    "verl.trainer.ppo.core_algos",
    "verl.utils.torch_functional",
)
ONE_RANK = {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def in_process(actor_class: Any) -> Any:
    """The class under `@ray.remote`."""
    return getattr(actor_class, "__ray_actor_class__", actor_class)


def _never_start_ray(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("the stack called ray.init, which this operation does not allow")


class Entrypoints(VerlLike):
    def describe(self) -> dict[str, Any]:
        importlib.import_module("verl")
        # Starting Ray queries cloud metadata addresses.
        vars(find("Ray", "ray"))["init"] = _never_start_ray
        os.environ.update(
            {
                **ONE_RANK,
                **{key: os.environ[f"RLCONFORM_{key}"] for key in ONE_RANK if f"RLCONFORM_{key}" in os.environ},
            }
        )
        if self.device in ("cpu", "sim"):
            with suppress(Unsupported):
                use_device(self.device)
        return super().describe()

    def public(self, name: str) -> Any:
        if name == "create_sft_dataset":
            return find("SFT trainer", "verl.trainer.sft_trainer:create_sft_dataset")
        what = "Continuous Token builder" if "continuous_token" in name else name
        return find(what, *(f"{place}:{name}" for place in PLACES))

    def compose(self, name: str, command: Sequence[str] = (), folder: str | None = None) -> Any:
        import hydra
        import verl

        own = Path(verl.__file__).parent / "trainer" / "config"
        search = [f"hydra.searchpath=['file://{own}']"] if folder else []
        with hydra.initialize_config_dir(folder or str(own), version_base=None):
            return hydra.compose(name, [*search, *command])

    def required(self, entrypoint: str) -> dict[str, Any]:
        attention = {"override_config.attn_implementation": "sdpa"}
        if entrypoint == "sft":
            return model_keys(entrypoint, attention)
        sizes = {
            "rollout.name": "vllm",
            "actor.ppo_micro_batch_size_per_gpu": 1,
            "rollout.log_prob_micro_batch_size_per_gpu": 1,
            "ref.log_prob_micro_batch_size_per_gpu": 1,
        }
        return {
            **model_keys(entrypoint, attention),
            **under("actor_rollout_ref", sizes),
            **under("critic", {"ppo_micro_batch_size_per_gpu": 1, **under("model", attention)}),
            "critic.model.path": "${actor_rollout_ref.model.path}",
            "algorithm.adv_estimator": "grpo",
            "data.dataloader_num_workers": 0,
            "trainer.use_v1": entrypoint != "v0",
        }

    def constructor_needs(self, section: str) -> dict[str, Any]:
        needs: dict[str, dict[str, Any]] = {
            "actor_rollout_ref.actor": {"rollout_n": 1, "ppo_micro_batch_size_per_gpu": 1},
            "actor_rollout_ref.rollout": {"name": "vllm"},
            "critic": {"ppo_micro_batch_size_per_gpu": 1},
        }
        return needs.get(section, {})

    def load_processor(self, path: str, **options: Any) -> Any:
        return find("hf_processor", "verl.utils:hf_processor")(path, **options)

    def start(self, entrypoint: str, config: Any) -> dict[str, Any]:
        if entrypoint in ("v0", "v1"):
            return {"trainer": self.trainer(entrypoint, config)}
        if entrypoint == "reward":
            worker = find("reward worker", "verl.experimental.reward_loop.reward_loop:RewardLoopWorker")
            return {
                "reward": types.SimpleNamespace(tokenizer=in_process(worker)(config).input_tokenizer, processor=None)
            }
        workers = find("model engine", "verl.workers.engine_workers")
        with ExitStack() as stack:
            if entrypoint == "sft":
                sft = find("SFT trainer", "verl.trainer.sft_trainer")
                stack.enter_context(mock.patch("torch.distributed.get_rank", return_value=0))
                stack.enter_context(mock.patch.object(sft, "log_gpu_memory_usage", create=True))
                call = run_until(workers.TrainingWorker, "__init__", lambda: sft.SFTTrainer(config=config))
            else:
                actor = workers.ActorRolloutRefWorker(config.actor_rollout_ref, role="actor")
                call = run_until(workers.TrainingWorker, "__init__", actor.init_model)
        return {"engine": (call["kwargs"].get("config") or call["args"][1]).model_config}

    def main_module(self, entrypoint: str) -> Any:
        main = find("PPO entrypoint", "verl.trainer.main_ppo")
        if entrypoint == "v1" and "use_v1" not in self.unset("v1").trainer:
            return find("v1 trainer", "verl.trainer.main_ppo_sync")
        return main

    def run_main(self, entrypoint: str, config: Any) -> None:
        main = self.main_module(entrypoint)

        def run_ppo(config: Any, task_runner_class: Any = None) -> None:
            in_process(task_runner_class or main.TaskRunner)().run(config)

        with mock.patch.object(main, "run_ppo", run_ppo), _without_services(main, entrypoint):
            main.main(config)

    def trainer(self, entrypoint: str, config: Any) -> Any:
        """The trainer that `main` builds, as it stands when it asks for its resource pool."""
        pools = find("resource pool", "verl.single_controller.ray.base:ResourcePoolManager")
        return run_until(pools, "create_resource_pool", lambda: self.run_main(entrypoint, config))["locals"]["self"]

    def idle(self, entrypoint: str) -> Any:
        """Such a trainer for a plain model, built once."""
        keys = model_keys(entrypoint, {"path": str(FIXTURES / "checkpoints" / "llama")}) | self.recorded_data()
        return self.once(entrypoint, lambda: self.trainer(entrypoint, self.config(entrypoint, keys)))


@contextmanager
def _without_services(main: Any, entrypoint: str) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(mock.patch("pprint.PrettyPrinter.pprint"))  # It would print the whole config.
        if entrypoint == "v1":
            for name in ("init", "close"):
                stack.enter_context(mock.patch(f"transfer_queue.{name}"))
            if hasattr(main, "ReplayBuffer"):  # This one polls the queue from a thread.
                stack.enter_context(mock.patch.object(main, "ReplayBuffer"))
        yield
