"""The reference under a launch script's command line."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlconform.backends.intercept import run_until
from rlconform.backends.journal import Journal
from rlconform.backends.reference.jobs import ReferenceJobs
from rlconform.backends.rehearsal import Rehearsing, Started, UserJob
from rlconform.backends.verl_like.commands import Program
from rlconform.protocol.request import Settings
from rlconform.resources import DATA

CONFIGS = {
    **dict.fromkeys(("rlref.main_ppo", "verl.trainer.main_ppo", "verl.trainer.main_ppo_sync"), "ppo_trainer"),
    **dict.fromkeys(
        ("rlref.main_sft", "verl.trainer.sft_trainer", "verl.trainer.sft_trainer_ray"), "sft_trainer_engine"
    ),
}


class ReferenceCommands(Rehearsing):
    def recipes(self) -> dict[str, str]:
        import rlref

        beside = Path(rlref.__file__).parents[1] / "recipes"
        folder = beside if beside.is_dir() else DATA / "recipes"
        return {str(script.relative_to(folder)): str(script) for script in sorted(folder.rglob("*.sh"))}

    def modules(self) -> dict[str, Path]:
        import rlref

        root = Path(rlref.__file__).parents[1]
        return {".".join(file.relative_to(root).with_suffix("").parts): file for file in root.glob("rlref/**/*.py")}

    def config_name(self, module: str) -> str | None:
        return CONFIGS.get(module)

    def entrypoint_of(self, program: Program, config: Any) -> str | None:
        return super().entrypoint_of(program, config) or "sft"

    def unread_keys(self, arguments: Sequence[str], config: Any) -> list[str]:
        from omegaconf import OmegaConf

        from rlref.config import PPOConfig, SFTConfig, verl_keys

        self.stack.public("omega_conf_to_dataclass")(config, PPOConfig if "critic" in config else SFTConfig)
        keys = (argument.lstrip("+").partition("=")[0] for argument in arguments)
        return [
            key for key in keys if OmegaConf.select(config, key, default=...) is ... and not verl_keys.alias_of(key)
        ]

    def rounds_batches(self) -> bool:
        return True

    def start_program(self, program: Program, entrypoint: str, config: Any) -> Started:
        from rlref import main_ppo, main_sft

        if entrypoint == "sft":
            _, model, *datasets = run_until(main_sft, "SFTLoop", lambda: main_sft.run_rank(config))["args"]
            return Started(model.tokenizer, model.processor, datasets)
        _, _, tokenizer, processor, *datasets = run_until(main_ppo, "train", lambda: main_ppo.run_rank(config))["args"]
        return Started(tokenizer, processor, datasets)

    def run_program(self, program: Program, entrypoint: str, config: Any, journal: Journal) -> None:
        ReferenceJobs(self.stack).journaled_run(entrypoint, config, journal, None)

    def host_keys(self, job: UserJob) -> Settings:
        return ReferenceJobs(self.stack).engine_keys(job.entrypoint, "float32", False, 1) | {"trainer.device": "cpu"}

    def read_rows(self, file: Path) -> Any:
        from rlref.data.files import read_rows

        return [row.values for row in read_rows(file)]

    def reward_function(self, config: Any) -> Callable[..., Any]:
        from rlref.config import PPOConfig
        from rlref.training import reward

        manager = reward.RewardManager(self.stack.public("omega_conf_to_dataclass")(config, PPOConfig), None)
        if manager.custom:
            return functools.partial(manager.custom, **manager.options)

        def score(**arguments: Any) -> Any:
            if function := reward._built_in(arguments["data_source"]):
                return function(**arguments | manager.options)
            raise NotImplementedError(f"there is no built-in reward for {arguments['data_source']!r}")

        return score
