"""SkyRL's datasets, from a file to the sampler or to the SFT loss."""

import asyncio
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from rlconform.backends.keys import translated
from rlconform.backends.scripted import write_files
from rlconform.backends.skyrl.stack import Configs
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.request import Settings
from rlconform.protocol.tokens import Episode, Message, Sampled, StoredRows, Stream
from rlconform.standins import SAMPLER, do_nothing
from rlconform.standins.actors import RAY

NAMES = {
    "data.max_prompt_length": "trainer.max_prompt_length",
    "data.max_response_length": "generator.sampling_params.max_generate_length",
    "data.apply_chat_template_kwargs": "generator.chat_template_kwargs",
    "data.apply_chat_template_kwargs.enable_thinking": "generator.chat_template_kwargs.enable_thinking",
    "data.filter_overlong_prompts": None,
    "data.shuffle": None,  # The rows are read from the dataset, before the loader.
}
SFT_NAMES = {"data.max_length": "max_length", "data.messages_key": "messages_key"}


def _require_text(files: list[StoredRows]) -> None:
    if any("images" in row for file in files for row in file["rows"]):
        raise NotAdapted("SkyRL takes images inside a message, and has vLLM render them for a rollout")


class Data(Configs):
    def rollout(
        self,
        model: str,
        tools: Any,
        samples: list[Sampled],
        config: Settings,
        prompts: list[list[Message]] | None = None,
        files: list[StoredRows] | None = None,
    ) -> list[Episode]:
        from skyrl.train.entrypoints.main_base import BasePPOExp
        from skyrl.train.generators import skyrl_gym_generator

        from rlconform.standins.hardware import filtering_in_this_process

        if tools:
            raise Unsupported("SkyRL leaves tools to a user's own environment")
        if not samples[0]["ids"]:
            raise Unsupported("SkyRL's client answers with a token at least")
        if not config.get("data.filter_overlong_prompts", True):
            raise Unsupported("SkyRL always drops an overlong prompt")
        stored = files or [{"format": "jsonl", "rows": [{"prompt": prompt} for prompt in prompts or ()]}]
        _require_text(stored)
        keys: Settings = {"trainer.policy.model.path": model, "data.train_data": write_files(stored)}
        keys |= {"trainer.train_batch_size": 1, "trainer.eval_interval": -1, "environment.skyrl_gym.max_env_workers": 0}
        with filtering_in_this_process():
            experiment = BasePPOExp(self.config(keys | translated(config, NAMES)))
        settings, saw = experiment.cfg.generator, []
        budget = settings.sampling_params.max_generate_length
        ids, log_probs = samples[0]["ids"][:budget], samples[0]["log_probs"][:budget]

        async def generate(request: Any, **_: Any) -> Any:
            saw.append(list(request["prompt_token_ids"][0]))
            return {
                "responses": [""],
                "response_ids": [ids],
                "stop_reasons": ["stop"],
                "response_logprobs": [log_probs],
            }

        engine = mock.AsyncMock(generate=generate)
        generator = skyrl_gym_generator.SkyRLGymGenerator(
            settings, experiment.cfg.environment.skyrl_gym, engine, experiment.tokenizer
        )
        environment = mock.Mock(
            init=lambda prompt: (prompt, {}),
            step=lambda _: {"observations": [], "reward": 0.0, "done": True},
            get_metrics=dict,
        )

        def episode(prompt: Any, _: Any, extras: Any, __: Any) -> Episode:
            with SAMPLER.patch(skyrl_gym_generator, skyrl_gym=mock.Mock(make=lambda *_, **__: environment)):
                done = asyncio.run(generator.agent_loop(prompt, "any", extras, budget, settings.max_input_length))
            return {
                "prompt": done.prompt_ids,
                "response": done.response_ids,
                "mask": done.loss_mask,
                "log_probs": done.rollout_logprobs,
                "sampler_saw": saw[-1:],
            }

        return [episode(*experiment.train_dataset[row]) for row in range(len(experiment.train_dataset))]

    def sft_dataset(self, model: str, files: list[StoredRows], config: Settings) -> list[Stream]:
        from skyrl.train.config.sft_config import SFTConfig
        from skyrl.train.sft_trainer import SFTTrainer

        keys, folder = dict(config), tempfile.mkdtemp(dir=Path.cwd())
        _require_text(files)
        if keys.pop("data.apply_chat_template_kwargs", None) or keys.pop("data.truncation", "right") != "right":
            raise Unsupported("SkyRL's SFT takes no template arguments, and always cuts a row on the right")
        for file in write_files(files):
            shutil.move(file, folder)
        settings: Settings = {
            "model.path": model,
            "strategy": "fsdp",
            "train_datasets": [folder],
            "train_dataset_splits": ["train"],
        }
        settings |= {"train_on_what": "all_assistant_messages", "num_workers": 0, "disable_cache": True}
        settings |= {"enable_ray_gpu_monitor": False, "log_mfu": False}
        trainer = SFTTrainer(SFTConfig.from_cli_overrides(settings | translated(keys, SFT_NAMES)))
        with RAY.patch(trainer, _init_tracker=do_nothing, _init_workers=do_nothing):
            trainer.setup()
        dataset = trainer.load_dataset()
        items = (dataset[row] for row in range(len(dataset)))
        return [
            {"ids": ids, "mask": [0] * (len(ids) - len(mask)) + mask, "features": {}}
            for ids, mask in ((item["input_ids"], item["loss_mask"]) for item in items)
        ]
