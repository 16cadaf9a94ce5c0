"""A checkout's launch scripts, and a user's job through verl's own start."""

import re
import runpy
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlconform.backends.intercept import takes
from rlconform.backends.journal import Journal
from rlconform.backends.rehearsal import Rehearsing, Started
from rlconform.backends.rehearsal.job import REWARD_PATH, UserJob
from rlconform.backends.verl.capabilities import LEGACY_WORKERS
from rlconform.backends.verl.cluster import forget_the_users_files
from rlconform.backends.verl.engines import installed
from rlconform.backends.verl.entrypoints import VerlPart
from rlconform.backends.verl.jobs import VerlJobs
from rlconform.backends.verl.project import imported
from rlconform.backends.verl.steps import Steps
from rlconform.backends.verl_like.checkout import model_keys
from rlconform.backends.verl_like.commands import Program
from rlconform.backends.verl_like.configs import PASSED_ON, names_read
from rlconform.protocol import WrongEnvironment
from rlconform.protocol.request import Settings
from rlconform.standins import NO_CHECKPOINT, do_nothing
from rlconform.standins.actors import RAY
from rlconform.standins.probes import note_reading


class Recipes(VerlPart, Rehearsing):
    def recipes(self) -> dict[str, str]:
        root = self.stack.folder.parent
        scripts = sorted(root.glob("examples/**/*.sh")) if self.adapter.source else []
        return {
            str(path.relative_to(root)): str(path)
            for path in scripts
            if path.is_file() and "verl.trainer." in path.read_text(errors="replace")
        }

    def modules(self) -> dict[str, Path]:
        return self.stack.code.files

    def knows_word(self, word: str, kind: str) -> bool:
        note_reading(f".*{re.escape(word)}.*")
        within = "verl." if kind in ("reward_managers", "tool_formats", "inference_engines") else "verl.trainer.ppo."
        texts = (text for module, text in self.stack.code.texts.items() if module.startswith(within))
        return any(f'"{word}"' in text or f"'{word}'" in text for text in texts)

    def rounds_batches(self) -> bool:
        return self.stack.can.engine.rounds_batches

    def unread_keys(self, arguments: Sequence[str], config: Any) -> list[str]:
        """Those whose name verl's code never reads. What a mapping of free keys holds is passed on."""
        words = self.stack.once("words", lambda: set(re.findall(r"\w+", " ".join(self.stack.code.texts.values()))))
        read = self.stack.once("names read by verl", lambda: names_read([self.stack.folder]))
        keys = [argument.lstrip("+~").partition("=")[0] for argument in arguments if "=" in argument]
        return [
            key
            for key in keys
            if "." in key
            and key.rpartition(".")[2] not in (words if any(map(PASSED_ON.fullmatch, key.split("."))) else read)
            and not re.search(r"kwargs|override_|env_vars|hydra|@|turbo_config|\.lora\.", key)
        ]

    def is_the_usual_trainer(self, program: Program) -> bool:
        return program.module in self.stack.can.entrypoints.values() or program.module == "verl.trainer.main_ppo"

    def read_rows(self, file: Path) -> Any:
        import datasets

        if file.suffix not in (".json", ".jsonl"):
            raise ValueError("verl reads only files that end in .parquet, .json or .jsonl")
        return datasets.load_dataset("json", data_files=str(file))["train"]

    def host_keys(self, job: UserJob) -> Settings:
        """Unless samples are packed, the legacy workers pad each to the longest that the job allows."""
        (key,) = model_keys(job.entrypoint, {"use_remove_padding": None})
        pads, jobs = self.stack.can.engine is LEGACY_WORKERS, VerlJobs(Steps(self.startup))
        needs_kernels = (model := job.answer["model"]) and re.match(r"qwen2(_5)?_vl|glm4v|kimi_vl", model["model_type"])
        if pads and needs_kernels:
            raise WrongEnvironment("this model's packed samples need flash attention")
        packed = (bool(job[key]) or pads) and not needs_kernels
        return jobs.engine_keys(job.entrypoint, "float32", packed, 1) | self.stack.optional_keys(
            job.entrypoint, {"trainer.device": jobs.device_name}
        )

    def _main_of(self, program: Program) -> Any:
        try:
            module: Any = imported(program.module)
        except ModuleNotFoundError as error:
            if not program.file or not f"{program.module}.".startswith(f"{error.name}."):
                raise
            module = self.stack.once(  # It is started by its path.
                f"program {program.file}", lambda: types.SimpleNamespace(**runpy.run_path(str(program.file)))
            )
        return types.SimpleNamespace(**vars(module) | {"main": getattr(module, program.function)})

    def run_program(self, program: Program, entrypoint: str, config: Any, journal: Journal) -> None:
        jobs = VerlJobs(Steps(self.startup))
        forget_the_users_files()
        with RAY.patch("ray", init=do_nothing), installed("vllm"):
            if entrypoint == "sft":
                with NO_CHECKPOINT.patch(self.stack.public("CheckpointHandler"), save_checkpoint=do_nothing):
                    jobs.run_sft(config, journal, "float32")
            else:
                jobs.journaled_run(entrypoint, config, journal, None, self._main_of(program))

    def start_program(self, program: Program, entrypoint: str, config: Any) -> Started:
        if entrypoint == "sft":
            model = self.startup.start(entrypoint, config)["engine"]
            create = self.stack.public("create_sft_dataset")
            processor = {"processor": model.processor} if takes(create, "processor") else {}
            splits = filter(None, (config.data.train_files, config.data.val_files))
            datasets = [create(files, config.data, model.tokenizer, **processor) for files in splits]
            return Started(model.tokenizer, model.processor, datasets)
        main = self._main_of(program)
        with (
            self.stack.require_control_passes(
                "its start", lambda: self.startup.trainer("v0", self.startup.plain_config("v0"))
            ),
            RAY.patch("ray", init=do_nothing),
            installed("vllm"),  # Validation asks it for the ranks that LoRA may have.
        ):
            trainer = self.startup.trainer(entrypoint, config, main)
        datasets = [getattr(trainer, name, None) for name in ("train_dataset", "val_dataset")]
        return Started(
            getattr(trainer, self.stack.member(trainer, "tokenizer")), getattr(trainer, "processor", None), datasets
        )

    def reward_function(self, config: Any) -> Callable[..., Any]:
        forget_the_users_files()
        if self.value_of(config, REWARD_PATH):
            return self.stack.public("get_custom_reward_fn")(config)
        return self.stack.public(
            "default_compute_score" if self.stack.has("default_compute_score") else "_default_compute_score"
        )
