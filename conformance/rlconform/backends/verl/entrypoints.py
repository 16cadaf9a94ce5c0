"""verl's entrypoints, run in this process from their own `main`, up to where they would ask Ray for devices."""

import types
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any
from unittest import mock

from rlconform.backends.host.actors import in_process, ray_in_process
from rlconform.backends.intercept import run_until, takes
from rlconform.backends.verl.queue import in_memory_queue
from rlconform.backends.verl.stack import Stack
from rlconform.backends.verl_like import DATASETS, model_keys
from rlconform.protocol import Unsupported
from rlconform.protocol.request import Settings
from rlconform.resources import FIXTURES

LLAMA = str(FIXTURES / "checkpoints" / "llama")
MODEL_LOADERS = ("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForVision2Seq")
# What verl's reward managers read of a row.
ABOUT_A_ROW = {"data_source": "openai/gsm8k", "reward_model": {"style": "rule", "ground_truth": "0"}}


class Entrypoints(Stack):
    def constructor_needs(self, section: str) -> Settings:
        needs: dict[str, dict[str, Any]] = {
            "actor_rollout_ref.actor": {"rollout_n": 1, "ppo_micro_batch_size_per_gpu": 1},
            "actor_rollout_ref.rollout": {"name": "vllm"},
            "critic": {"ppo_micro_batch_size_per_gpu": 1},
        }
        wanted = needs.get(section, {})
        return {key: value for key, value in wanted.items() if self.keys("v0").has(f"{section}.{key}")}

    def nested_sections(self, node: Any, path: str) -> Settings:
        if "model" not in node or not self.has_legacy_workers:
            return super().nested_sections(node, path)
        if "_target_" not in node.model:
            return {}
        return {"model": self.public("omega_conf_to_dataclass")(self.plain_config("v0").critic.model)}

    def public(self, name: str) -> Any:
        if name == "create_sft_dataset":  # The older SFT trainer has one too.
            sft = self.main_module("sft")
            return getattr(sft, self.member(sft, name))
        return super().public(name)

    def load_processor(self, path: str, **options: Any) -> Any:
        return self.public("hf_processor")(path, **options)

    def model_config(self, path: str) -> Any:
        from transformers import AutoTokenizer

        if self.has("HFModelConfig"):
            return self.once(f"model {path}", lambda: self.public("HFModelConfig")(path=path))
        processor = self.load_processor(path) if self.has("hf_processor") else None
        load = self.public("hf_tokenizer") if self.has("hf_tokenizer") else AutoTokenizer.from_pretrained
        return types.SimpleNamespace(tokenizer=load(path), processor=processor)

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
            if isinstance(self.keys(entrypoint).defaults["data"].get(key), int):
                values[f"data.{key}"] = prompts_per_step
        return self.present(entrypoint, values)

    def question_files(self, texts: Sequence[str]) -> list[str]:
        from rlconform.backends.scripted import write_files

        rows = [
            {"prompt": [{"role": "user", "content": text}], "extra_info": {"index": index}, **ABOUT_A_ROW}
            for index, text in enumerate(texts)
        ]
        return self.once(f"questions {texts}", lambda: write_files([{"format": "parquet", "rows": rows}]))

    def recorded_data(self, entrypoint: str = "v0") -> Settings:
        """The stack's own dataset is slower, and serves where no other can take its place."""
        recorded = super().recorded_data(entrypoint)
        if entrypoint == "sft" or self.once("records", lambda: self._takes_dataset(recorded)):
            DATASETS.clear()
            return recorded
        return self.data_keys(self.question_files(["?"]), 1, entrypoint)

    def _takes_dataset(self, keys: Settings) -> bool:
        def plain_start() -> None:
            self.trainer("v0", self.config("v0", model_keys("v0", {"path": LLAMA}) | keys))

        return not self.obstacle("its start with another dataset", plain_start)

    def start(self, entrypoint: str, config: Any) -> dict[str, Any]:
        def plain_start() -> None:
            self.start(entrypoint, self.plain_config(entrypoint))

        with self.blamed_only_if(f"the start of its {entrypoint} entrypoint", plain_start):
            if entrypoint in ("v0", "v1"):
                return self._trainer_parts(self.trainer(entrypoint, config))
            if entrypoint == "reward":
                return self._reward_parts(config)
            if entrypoint == "worker" and self.has_legacy_workers:
                return self._legacy_worker_parts(config)
            return self._engine_parts(entrypoint, config)

    def renders_with_processor(self, part: str) -> bool:
        """A legacy worker only saves its processor, and verl 0.3 only takes pixels from it."""
        if part == "engine" and self.has_legacy_workers:
            return False
        return self.code.mentions(r"processor\.apply_chat_template|apply_chat_template\(\s*(self\.)?processor")

    def plain_config(self, entrypoint: str) -> Any:
        return self.config(entrypoint, model_keys(entrypoint, {"path": LLAMA}) | self.recorded_data(entrypoint))

    def _trainer_parts(self, trainer: Any) -> dict[str, Any]:
        def holdings(owner: Any) -> dict[str, Any]:
            tokenizer = getattr(owner, self.member(owner, "tokenizer"))
            return {"tokenizer": tokenizer, "processor": getattr(owner, "processor", None)}

        if not DATASETS:
            datasets = [getattr(trainer, self.member(trainer, name)) for name in ("train_dataset", "val_dataset")]
            DATASETS.extend(map(holdings, datasets))
        return {"trainer": types.SimpleNamespace(**holdings(trainer))}

    def _reward_parts(self, config: Any) -> dict[str, Any]:
        worker = in_process(self.public("RewardLoopWorker"))(config)
        tokenizer = getattr(worker, self.member(worker, "input_tokenizer"))
        return {"reward": types.SimpleNamespace(tokenizer=tokenizer, processor=None)}

    def _legacy_worker_parts(self, config: Any) -> dict[str, Any]:
        import transformers

        if "model_config" in config.actor_rollout_ref.model.get("override_config", {}):
            raise Unsupported("the stack has no `model_config` level in `override_config`, except for Megatron")
        worker = self.legacy_worker()(config.actor_rollout_ref, role="actor")
        loaders = [getattr(transformers, name) for name in MODEL_LOADERS if hasattr(transformers, name)]
        call = run_until(loaders, "from_pretrained", worker.init_model)
        held = {name: getattr(worker, name, None) for name in ("tokenizer", "processor", "generation_config")}
        path = call["kwargs"].get("pretrained_model_name_or_path") or call["args"][0]
        return {"engine": types.SimpleNamespace(**held, hf_config=call["kwargs"].get("config"), local_path=path)}

    def _engine_parts(self, entrypoint: str, config: Any) -> dict[str, Any]:
        model_config = self._model_config_of_the_engine(entrypoint, config)
        if entrypoint == "sft" and model_config.processor and not takes(self.public("create_sft_dataset"), "processor"):
            raise Unsupported("the stack has no processor in its SFT dataset")
        return {"engine": model_config}

    def _model_config_of_the_engine(self, entrypoint: str, config: Any) -> Any:
        with ExitStack() as stack:
            if entrypoint == "sft":
                sft = self.public("verl.trainer.sft_trainer")
                stack.enter_context(mock.patch("torch.distributed.get_rank", return_value=0))
                trainer = self.member(sft, "SFTTrainer")
                if not self.has("TrainingWorker"):
                    call = run_until(self.public("EngineRegistry"), "new", lambda: getattr(sft, trainer)(config))
                    return call["kwargs"]["model_config"]
                call = run_until(self.public("TrainingWorker"), "__init__", lambda: getattr(sft, trainer)(config))
            else:
                workers = self.public("verl.workers.engine_workers")
                actor = getattr(workers, self.member(workers, "ActorRolloutRefWorker"))
                init_model = actor(config.actor_rollout_ref, role="actor").init_model
                call = run_until(self.public("TrainingWorker"), "__init__", init_model)
        return (call["kwargs"].get("config") or call["args"][1]).model_config

    def lacks(self) -> list[str]:
        lacking = [] if self.has("hf_processor") else ["qwen2_5_vl", "qwen3_5", "qwen3_5_moe"]
        if not self.keys("v1").has("trainer.use_v1") and not self.has("verl.trainer.main_ppo_sync"):
            lacking.append("v1")
        return lacking

    def main_module(self, entrypoint: str) -> Any:
        if entrypoint == "sft":
            return self.public("verl.trainer.sft_trainer")
        if entrypoint == "v1" and not self.keys("v1").has("trainer.use_v1"):
            if "v1" in self.lacks():
                raise Unsupported("the stack has no v1 trainer")
            return self.public("verl.trainer.main_ppo_sync")
        return self.public("verl.trainer.main_ppo")

    def config(self, entrypoint: str, values: Any) -> Any:
        if entrypoint == "v1":
            self.main_module(entrypoint)
        return super().config(entrypoint, values)

    def run_main(self, entrypoint: str, config: Any) -> None:
        from rlconform.backends.host.hardware import filtering_in_this_process

        main = self.main_module(entrypoint)
        with ray_in_process(), filtering_in_this_process(), _polling_briefly(main):
            getattr(main, self.member(main, "main"))(config)

    def trainer(self, entrypoint: str, config: Any) -> Any:
        """The trainer that `main` builds, as it stands when it asks for its resource pool."""
        pools = self.public("ResourcePoolManager")
        create = self.member(pools, "create_resource_pool")
        with in_memory_queue() if entrypoint == "v1" else nullcontext():
            return run_until(pools, create, lambda: self.run_main(entrypoint, config))["locals"]["self"]


@contextmanager
def _polling_briefly(main: Any) -> Iterator[None]:
    """verl 0.8's replay buffer polls the queue from a thread, once a second, and ends the process if that is gone."""
    buffer_class = getattr(main, "ReplayBuffer", None)
    with ExitStack() as stack:
        if buffer_class:

            def create() -> Any:
                return stack.enter_context(closing(buffer_class(poll_interval=0.02)))

            stack.enter_context(mock.patch.object(main, "ReplayBuffer", create))
        yield
