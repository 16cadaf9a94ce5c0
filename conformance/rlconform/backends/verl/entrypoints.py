"""verl's entrypoints, run in this process from their own `main`, up to where they would ask Ray for devices."""

import functools
import re
import types
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

from rlconform.adapting.blame import host_failure, located
from rlconform.backends.intercept import run_until, takes
from rlconform.backends.scripted import write_files
from rlconform.backends.verl.capabilities import LEGACY_WORKERS
from rlconform.backends.verl.checkout import VerlCheckout
from rlconform.backends.verl_like.checkout import Part, model_keys
from rlconform.backends.verl_like.configs import Configs
from rlconform.backends.verl_like.startup import Startup
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.request import Settings
from rlconform.resources import LLAMA
from rlconform.standins import tap
from rlconform.standins.actors import in_process, ray_in_process
from rlconform.standins.queue import QUEUE, in_memory_queue

OWN_PROMPTS = "the project reads no dataset, and makes its own prompts and rewards"
MODEL_LOADERS = ("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForVision2Seq")
# What verl's reward managers read of a row.
ABOUT_A_ROW = {"data_source": "openai/gsm8k", "reward_model": {"style": "rule", "ground_truth": "0"}}


class Entrypoints(Startup):
    stack: VerlCheckout

    def data_keys(self, files: Sequence[str], prompts_per_step: int, entrypoint: str = "v0") -> Settings:
        """For a few real rows on one device."""
        sizes = ("data.train_batch_size", "actor_rollout_ref.actor.ppo_mini_batch_size", "critic.ppo_mini_batch_size")
        values = {
            "data.train_files": list(files),
            "data.val_files": list(files),
            "trainer.n_gpus_per_node": 1,
            "actor_rollout_ref.rollout.tensor_model_parallel_size": 1,
            **dict.fromkeys(sizes, prompts_per_step),
        }
        for key in ("val_batch_size", "gen_batch_size"):  # Some generations drop a last batch that is not full.
            if isinstance(self.stack.keys(entrypoint).defaults["data"].get(key), int):
                values[f"data.{key}"] = prompts_per_step
        return self.stack.optional_keys(entrypoint, values)

    def question_files(self, texts: Sequence[str]) -> list[str]:
        rows = [
            {"prompt": [{"role": "user", "content": text}], "extra_info": {"index": index}, **ABOUT_A_ROW}
            for index, text in enumerate(texts)
        ]
        return self.stack.once(f"questions {texts}", lambda: write_files([{"format": "parquet", "rows": rows}]))

    def recorded_data(self, entrypoint: str = "v0") -> Settings:
        """The stack's own dataset is slower, and serves where no other can take its place."""
        if entrypoint == "sft" or self._takes_another_dataset():
            return super().recorded_data(entrypoint)
        return self._questions(entrypoint)

    def _questions(self, entrypoint: str = "v0") -> Settings:
        return self.data_keys(self.question_files(["?"]), 1, entrypoint)

    def _takes_another_dataset(self) -> bool:
        keys = model_keys("v0", {"path": LLAMA}) | super().recorded_data()
        route = "its start with another dataset"
        return not self.stack.obstacle(route, lambda: self.trainer("v0", self.stack.config("v0", keys)))

    def reads_rows(self) -> bool:
        """A project may take its prompts from environments instead. One that does not start gets a finding later."""
        keys, trainer = model_keys("v0", {"path": LLAMA}) | self._questions(), None
        try:
            for _ in range(2):
                trainer = self.trainer("v0", self.stack.config("v0", keys))
        except Exception as error:
            if host_failure(error):
                raise
            if trainer:  # Every case would blame it for that.
                cause = located(error, self.adapter)
                raise NotAdapted(f"the entrypoint does not start twice in one process: {cause}") from error
            return True
        return any(re.search("dataset|dataloader", name) for name, value in vars(trainer).items() if value is not None)

    def start(self, entrypoint: str, config: Any) -> dict[str, Any]:
        if self.stack.own_prompts and entrypoint == "v0":
            raise Unsupported(OWN_PROMPTS)

        def plain_start() -> None:
            self.start(entrypoint, self.plain_config(entrypoint))

        with self.stack.require_control_passes(f"the start of its {entrypoint} entrypoint", plain_start):
            if entrypoint in ("v0", "v1"):
                return self._trainer_parts(self.trainer(entrypoint, config))
            if entrypoint == "reward":
                return self._reward_parts(config)
            if entrypoint == "worker" and self.stack.can.engine is LEGACY_WORKERS:
                return self._legacy_worker_parts(config)
            return self._engine_parts(entrypoint, config)

    def renders_with_processor(self, part: str) -> bool:
        """A legacy worker only saves its processor, and verl 0.3 only takes pixels from it."""
        if part == "engine" and self.stack.can.engine is LEGACY_WORKERS:
            return False
        return self.stack.can.renders_with_processor

    def plain_config(self, entrypoint: str) -> Any:
        return self.stack.config(entrypoint, model_keys(entrypoint, {"path": LLAMA}) | self.recorded_data(entrypoint))

    def _trainer_parts(self, trainer: Any) -> dict[str, Any]:
        def holdings(owner: Any) -> dict[str, Any]:
            tokenizer = getattr(owner, self.stack.member(owner, "tokenizer"))
            return {"tokenizer": tokenizer, "processor": getattr(owner, "processor", None)}

        parts: dict[str, Any] = {"trainer": types.SimpleNamespace(**holdings(trainer))}
        if not self._takes_another_dataset():
            names = (self.stack.member(trainer, name) for name in ("train_dataset", "val_dataset"))
            parts["datasets"] = [holdings(getattr(trainer, name)) for name in names]
        return parts

    def _reward_parts(self, config: Any) -> dict[str, Any]:
        worker = in_process(self.stack.public("RewardLoopWorker"))(config)
        tokenizer = getattr(worker, self.stack.member(worker, "input_tokenizer"))
        return {"reward": types.SimpleNamespace(tokenizer=tokenizer, processor=None)}

    def _legacy_worker_parts(self, config: Any) -> dict[str, Any]:
        import transformers

        if "model_config" in config.actor_rollout_ref.model.get("override_config", {}):
            raise Unsupported("the stack has no `model_config` level in `override_config`, except for Megatron")
        worker = self.stack.legacy_worker()(config.actor_rollout_ref, role="actor")
        loaders = [getattr(transformers, name) for name in MODEL_LOADERS if hasattr(transformers, name)]
        call = run_until(loaders, "from_pretrained", worker.init_model)
        held = {name: getattr(worker, name, None) for name in ("tokenizer", "processor", "generation_config")}
        path = call["kwargs"].get("pretrained_model_name_or_path") or call["args"][0]
        return {"engine": types.SimpleNamespace(**held, hf_config=call["kwargs"].get("config"), local_path=path)}

    def _engine_parts(self, entrypoint: str, config: Any) -> dict[str, Any]:
        model_config = self._model_config_of_the_engine(entrypoint, config)
        if (
            entrypoint == "sft"
            and model_config.processor
            and not takes(self.stack.public("create_sft_dataset"), "processor")
        ):
            raise Unsupported("the stack has no processor in its SFT dataset")
        return {"engine": model_config}

    def _model_config_of_the_engine(self, entrypoint: str, config: Any) -> Any:
        from rlconform.standins.hardware import FILE_STORE

        with ExitStack() as stack:
            if entrypoint == "sft":
                sft = self.stack.public("verl.trainer.sft_trainer")
                stack.enter_context(FILE_STORE.patch("torch.distributed", get_rank=lambda *_: 0))
                trainer = self.stack.member(sft, "SFTTrainer")
                if not self.stack.has("TrainingWorker"):
                    call = run_until(self.stack.public("EngineRegistry"), "new", lambda: getattr(sft, trainer)(config))
                    return call["kwargs"]["model_config"]
                call = run_until(self.stack.public("TrainingWorker"), "__init__", lambda: getattr(sft, trainer)(config))
            else:
                workers = self.stack.public("verl.workers.engine_workers")
                actor = getattr(workers, self.stack.member(workers, "ActorRolloutRefWorker"))
                init_model = actor(config.actor_rollout_ref, role="actor").init_model
                call = run_until(self.stack.public("TrainingWorker"), "__init__", init_model)
        return (call["kwargs"].get("config") or call["args"][1]).model_config

    def run_main(self, entrypoint: str, config: Any, main: Any = None) -> None:
        """`main` is a user's module, in place of the entrypoint's."""
        from rlconform.standins.hardware import filtering_in_this_process

        main = main or self.stack.main_module(entrypoint)
        with ray_in_process(), filtering_in_this_process(), _polling_briefly(main), _resolvers_anew():
            getattr(main, self.stack.member(main, "main"))(config)

    def trainer(self, entrypoint: str, config: Any, main: Any = None) -> Any:
        """The trainer that `main` builds, as it stands when it asks for its resource pool."""
        pools = self.stack.public("ResourcePoolManager")
        create = self.stack.member(pools, "create_resource_pool")
        with in_memory_queue() if entrypoint == "v1" else nullcontext():
            return run_until(pools, create, lambda: self.run_main(entrypoint, config, main))["locals"]["self"]


class VerlPart(Part):
    """One that goes through the entrypoints."""

    stack: VerlCheckout

    def __init__(self, startup: Entrypoints) -> None:
        super().__init__(startup.stack)
        self.startup = startup


class VerlConfigs(VerlPart, Configs):
    def constructor_needs(self, section: str) -> Settings:
        needs: dict[str, dict[str, Any]] = {
            "actor_rollout_ref.actor": {"rollout_n": 1, "ppo_micro_batch_size_per_gpu": 1},
            "actor_rollout_ref.rollout": {"name": "vllm"},
            "critic": {"ppo_micro_batch_size_per_gpu": 1},
        }
        wanted = needs.get(section, {})
        return {key: value for key, value in wanted.items() if self.stack.keys("v0").has(f"{section}.{key}")}

    def nested_sections(self, node: Any, path: str) -> Settings:
        if "model" not in node or self.stack.can.engine is not LEGACY_WORKERS:
            return super().nested_sections(node, path)
        if "_target_" not in node.model:
            return {}
        return {"model": self.stack.public("omega_conf_to_dataclass")(self.startup.plain_config("v0").critic.model)}


def _resolvers_anew() -> Any:
    """A project may register its own as it starts, which it does many times in this process."""
    from omegaconf import OmegaConf

    return tap(OmegaConf, register_new_resolver=functools.partial(OmegaConf.register_new_resolver, replace=True))


@contextmanager
def _polling_briefly(main: Any) -> Iterator[None]:
    """verl 0.8's replay buffer polls the queue from a thread, once a second, and ends the process if that is gone."""
    buffer_class = getattr(main, "ReplayBuffer", None)
    with ExitStack() as stack:
        if buffer_class:

            def create() -> Any:
                return stack.enter_context(closing(buffer_class(poll_interval=0.02)))

            stack.enter_context(QUEUE.patch(main, ReplayBuffer=create))
        yield
