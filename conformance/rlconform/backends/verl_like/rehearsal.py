"""A user's job through the stack's own start, with a sample of its rows through its template and its reward."""

import asyncio
import inspect
import numbers
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlconform.adapting.blame import host_failure, message_of, origin, stack_raised
from rlconform.backends.verl_like.checkout import model_keys
from rlconform.backends.verl_like.commands import Commands, Program, mentioned_beside
from rlconform.backends.verl_like.samples import Sample, can_be_sampled, sample_of
from rlconform.protocol import Unsupported
from rlconform.protocol.rehearsal import Rehearsed, Stage
from rlconform.protocol.settings import ACTOR, ROLLOUT
from rlconform.resources import LLAMA
from rlconform.standins import tap, tap_items
from rlconform.standins.isolation import DEVICE_VARIABLES, LAUNCHER_VARIABLES

REWARD_PATH, DATASET_PATH = "reward.custom_reward_function.path", "data.custom_cls.path"
SPLITS = ("data.train_files", "data.val_files")
BESIDE_THE_MODEL = ("tokenizer_path", "hf_config_path", "lora_adapter_path")
OTHER_PATHS = (
    REWARD_PATH,
    DATASET_PATH,
    f"{ROLLOUT}.multi_turn.tool_config_path",
    f"{ROLLOUT}.multi_turn.function_tool_path",
    f"{ROLLOUT}.agent.agent_loop_config_path",
    "trainer.resume_from_path",
)
# Keys that name something, and the offers that list the names.
NAMED = {
    "algorithm.adv_estimator": "estimators",
    f"{ACTOR}.policy_loss.loss_mode": "losses",
    f"{ACTOR}.loss_agg_mode": "modes",
    f"{ACTOR}.kl_loss_type": "kl_names",
    "algorithm.kl_penalty": "kl_names",
    "reward.reward_manager.name": "reward_managers",
    f"{ROLLOUT}.multi_turn.format": "tool_formats",
    f"{ROLLOUT}.name": "inference_engines",
}
# Those that are read only while another key is on.
SWITCHED_BY = {
    f"{ACTOR}.kl_loss_type": f"{ACTOR}.use_kl_loss",
    "algorithm.kl_penalty": "algorithm.use_kl_in_reward",
    f"{ROLLOUT}.multi_turn.format": f"{ROLLOUT}.multi_turn.enable",
}
KL_NAMES = ["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"]
MOST_FILES, MOST_SOURCES = 16, 8
OF_THIS_MACHINE = (ImportError, OSError)  # A package, a service or a file may be on the job's own hosts.


@dataclass
class Started:
    tokenizer: Any
    processor: Any
    datasets: list[Any]  # For training, and for validation.


class Rehearsing(Commands):
    def start_program(self, program: Program, entrypoint: str, config: Any) -> Started:
        """Run it until it would ask for devices."""
        raise NotImplementedError

    def reward_function(self, config: Any) -> Callable[..., Any]:
        """The user's, or the stack's own, which chooses by the data source."""
        raise NotImplementedError

    def knows_word(self, word: str, kind: str) -> bool:
        """Whether the stack's code for that kind of name has it in quotes, and so may handle it unregistered."""
        return False

    def rounds_batches(self) -> bool:
        return False

    def rehearse(
        self, module: str, arguments: list[str], file: str | None, folder: str, environment: dict[str, str]
    ) -> Rehearsed:
        scratch = Path(tempfile.mkdtemp(dir=Path.cwd()))
        program = self.program(module, file)
        with _as_the_job(Path(folder), environment, program):
            return Rehearsal(self, program, self.config_of(program, arguments)[0], scratch).run()


@contextmanager
def _as_the_job(folder: Path, environment: Mapping[str, str], program: Program) -> Iterator[None]:
    """With the variables that it exports, apart from those that choose devices, libraries or a cluster."""
    kept_out = "|".join([DEVICE_VARIABLES.pattern, LAUNCHER_VARIABLES.pattern, r"PATH|LD_\w+|TMPDIR|HF_\w+_CACHE"])
    variables = {name: value for name, value in environment.items() if not re.fullmatch(kept_out, name)}
    roots = [folder, *(folder / entry for entry in environment.get("PYTHONPATH", "").split(":") if entry)]
    if program.own and program.file:
        roots.append(program.file.parent)
    before = Path.cwd()
    with tap_items(os.environ, variables), tap(sys, path=[*sys.path, *map(str, roots)]):
        os.chdir(folder if folder.is_dir() else before)
        try:
            yield
        finally:
            os.chdir(before)


class Rehearsal:
    def __init__(self, scripts: Rehearsing, program: Program, config: Any, scratch: Path) -> None:
        self.scripts, self.program, self.config, self.scratch = scripts, program, config, scratch
        self.entrypoint = scripts.entrypoint_of(program, config) or ""
        (self.model_key,) = model_keys(self.entrypoint, {"path": None})
        self.answer = Rehearsed(
            absent={},
            unknown_names={},
            setbacks=[],
            skipped=[],
            model=None,
            training_rows=None,
            prompt_lengths=[],
            rounds_batches=scripts.rounds_batches(),
        )

    def value(self, key: str) -> Any:
        return self.scripts.value_of(self.config, key)

    def set(self, values: Mapping[str, Any]) -> None:
        """Those that the config has."""
        from omegaconf import OmegaConf

        for key, value in values.items():
            for spelling in (key, self.scripts.stack.spelling(key)):
                if OmegaConf.select(self.config, spelling, default=..., throw_on_resolution_failure=False) is not ...:
                    OmegaConf.update(self.config, spelling, value, merge=False)

    @contextmanager
    def trying(self, stage: Stage, subject: str, sure: Callable[[Exception], bool]) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            if stage == "start":
                raise
            self.answer["skipped"].append(f"The {stage}: {error}")
        except (Exception, SystemExit) as error:
            if host_failure(error):
                raise
            cause: Any = error
            while cause.__cause__:
                cause = cause.__cause__
            # Code that was written for another release of the stack fails so on any machine.
            outdated = (
                isinstance(cause, ImportError) and (cause.name or "").partition(".")[0] == self.scripts.adapter.package
            )
            of_this_machine = isinstance(cause, OF_THIS_MACHINE) or isinstance(cause.__context__, OF_THIS_MACHINE)
            elsewhere_too = not of_this_machine and (isinstance(error, SystemExit) or sure(error))
            self.answer["setbacks"].append(
                {
                    "stage": stage,
                    "subject": subject,
                    "error": f"{type(cause).__name__}: {message_of(cause)}",
                    "place": origin(cause, self.scripts.adapter)["place"],
                    "sure": outdated or elsewhere_too,
                }
            )

    def run(self) -> Rehearsed:
        self._find_paths()
        samples = self._sample_files()
        has_model, own_dataset = self.model_key not in self.answer["absent"], self.value(DATASET_PATH)
        real_rows = has_model and DATASET_PATH not in self.answer["absent"] and bool(samples[0])
        rows = [] if own_dataset else [(where, row) for split in samples for where, row in _numbered(split)]
        self._stand_in(has_model, samples if real_rows else None)
        if has_model:
            self._read_architecture()
        started = None
        with self.trying("start", self.program.module, lambda error: stack_raised(error, self.scripts.adapter)):
            started = self.scripts.start_program(self.program, self.entrypoint, self.config)
        if started and real_rows:
            items = self._read_rows(started, samples)
            rows = items if own_dataset else rows
        if self.entrypoint != "sft":
            self._look_up_names()
            self._score(rows)
        return self.answer

    def _paths(self, key: str) -> list[str]:
        value = self.value(key)
        return [str(path) for path in (value if isinstance(value, list) else [value]) if path is not None]

    def _find_paths(self) -> None:
        from huggingface_hub import try_to_load_from_cache

        def is_here(path: str) -> bool:
            cached = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*\w", path) and try_to_load_from_cache(path, "config.json")
            return bool(path) and (
                Path(path).expanduser().exists() or path.startswith("pkg://") or isinstance(cached, str)
            )

        keys = [self.model_key, *model_keys(self.entrypoint, dict.fromkeys(BESIDE_THE_MODEL)), *SPLITS, *OTHER_PATHS]
        if self.value("algorithm.adv_estimator") == "gae" or self.value("critic.enable"):
            keys.append("critic.model.path")
        for key in keys:
            if absent := [path for path in self._paths(key) if not is_here(path.removeprefix("file://"))]:
                self.answer["absent"][key] = absent

    def _sample_files(self) -> list[list[Sample]]:
        samples: list[list[Sample]] = [[] for _ in SPLITS]
        for key, split in zip(SPLITS, samples, strict=True):
            paths = self._paths(key)
            files = [Path(path).expanduser() for path in paths if path not in self.answer["absent"].get(key, ())]
            for place, file in enumerate(files):
                if place >= MOST_FILES or not can_be_sampled(file):
                    self.answer["skipped"].append(f"The rows of {file}.")
                    continue
                with self.trying("file", str(file), lambda _: not self.value(DATASET_PATH)):
                    split.append(sample_of(file))
        if samples[0] and len(samples[0]) == len(self._paths(SPLITS[0])) and not self.value(DATASET_PATH):
            self.answer["training_rows"] = sum(sample.total for sample in samples[0])
        return [[sample for sample in split if sample.rows] for split in samples]

    def _stand_in(self, has_model: bool, samples: list[list[Sample]] | None) -> None:
        """The sample takes the place of the files, whole and in its order, and plain rows that of a sample."""
        absent = self.answer["absent"]
        self.set({key: None for key in absent if key not in SPLITS and key != REWARD_PATH})
        if not has_model:
            self.set(model_keys(self.entrypoint, {"path": LLAMA, "tokenizer_path": None, "hf_config_path": None}))
        if self.entrypoint != "sft" and (not has_model or "critic.model.path" in absent):
            self.set({"critic.model.path": self.value(self.model_key)})
        if samples is None:
            question, reply = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
            row: dict[str, Any] = {
                "data_source": "any",
                "reward_model": {"ground_truth": "0"},
                "extra_info": {"index": 0},
            }
            row |= {self.value("data.prompt_key") or "prompt": [question]}
            row |= {self.value("data.messages_key") or "messages": [question, reply]}
            samples = [[Sample(Path("rows.parquet"), 1, [row])], []]
            self.set({DATASET_PATH: None})
        sizes = (self.value(f"data.{key}_batch_size") for key in ("train", "gen", "val"))
        batch = max((size for size in sizes if isinstance(size, int)), default=1)
        for key, split in zip(SPLITS, (samples[0], samples[1] or samples[0]), strict=True):
            if self._paths(key):
                last = len(split) - 1
                self.set(
                    {key: [each.write(self.scratch, f"{key}-{n}", batch * (n == last)) for n, each in enumerate(split)]}
                )
        self.set({"data.train_max_samples": -1, "data.val_max_samples": -1, "data.filter_overlong_prompts": False})
        self.set(model_keys(self.entrypoint, {"use_shm": False}) | {"data.use_shm": False})
        if self.entrypoint != "sft":  # The lengths are reported, whatever the stack would do about them.
            self.set({"data.truncation": "left"})

    def _read_architecture(self) -> None:
        from transformers import PretrainedConfig

        with self.trying("file", self.value(self.model_key), lambda _: True):
            config, _ = PretrainedConfig.get_config_dict(Path(self.value(self.model_key)).expanduser().as_posix())
            heads = (config.get("text_config") or config).get("num_attention_heads")
            self.answer["model"] = {"model_type": config.get("model_type", ""), "attention_heads": heads}

    def _read_rows(self, started: Started, samples: list[list[Sample]]) -> list[tuple[str, Any]]:
        items = []
        for dataset, split in zip(started.datasets, samples, strict=False):
            for index, (where, _) in zip(range(len(dataset or ())), _numbered(split), strict=False):
                with self.trying("row", where, lambda _: True):
                    items.append((where, dataset[index]))
        renderer = started.processor if getattr(started.processor, "chat_template", None) else started.tokenizer
        options = self.value("data.apply_chat_template_kwargs") or {}
        for where, item in items:
            if "raw_prompt" in item:
                with self.trying("template", where, lambda _: True):
                    messages = list(item["raw_prompt"])
                    text = renderer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
                    self.answer["prompt_lengths"].append(len(started.tokenizer.encode(text, add_special_tokens=False)))
        return items

    def _look_up_names(self) -> None:
        """After the start, which has imported what the job registers. A file of the user's may register more later."""
        offers: Any = {**self.scripts.adapter.offers(), "kl_names": KL_NAMES}
        files = [Path(path) for path in self._paths(REWARD_PATH) if Path(path).is_file()]
        files += [self.program.file] if self.program.own and self.program.file else []
        plugged_in = self.value("actor_rollout_ref.model.external_lib") or REWARD_PATH in self.answer["absent"]
        for key, kind in NAMED.items():
            name = self.value(key) if self.value(SWITCHED_BY.get(key, key)) else None
            if not isinstance(name, str) or name.removesuffix("+") in offers.get(kind, [name]) or plugged_in:
                continue
            if kind == "reward_managers" and self.value("reward.reward_manager.source") == "importlib":
                continue
            if not self.scripts.knows_word(name, kind) and not any(mentioned_beside(file, name) for file in files):
                self.answer["unknown_names"][key] = offers[kind]

    def _score(self, rows: list[tuple[str, Any]]) -> None:
        """One row of each data source, with its own answer for a response."""
        custom, function = self.value(REWARD_PATH), None
        elsewhere = self.program.own or self.value("reward.reward_model.enable") or self.value("reward_model.enable")
        elsewhere = elsewhere or self.value("reward.reward_manager.name") not in (None, "naive", "dapo")
        elsewhere = elsewhere or self._paths(f"{ROLLOUT}.agent.agent_loop_config_path")
        if REWARD_PATH in self.answer["absent"] or (elsewhere and not custom):
            return
        with self.trying("reward function", custom or "", lambda _: True):
            function = self.scripts.reward_function(self.config)
        if function is None or elsewhere:  # Another caller may give it other arguments.
            return
        by_source = {str(row.get("data_source")): (where, row) for where, row in reversed(rows)}
        for where, row in list(by_source.values())[:MOST_SOURCES]:
            with self.trying("reward", where, _is_of_any_response):
                truth = row["reward_model"]["ground_truth"]
                given = {"data_source": row["data_source"], "ground_truth": truth}
                given["extra_info"] = {"num_turns": 2, "rollout_reward_scores": {}, **(row.get("extra_info") or {})}
                result = function(**given, solution_str=f"It is \\boxed{{{truth}}}.\n#### {truth}")
                result = asyncio.run(result) if inspect.iscoroutine(result) else result
                score = result["score"] if isinstance(result, Mapping) else result
                if not isinstance(score, numbers.Real) and not hasattr(score, "__float__"):
                    raise TypeError(f"the reward is {score!r:.100}, and no number")


def _numbered(samples: list[Sample]) -> list[tuple[str, Any]]:
    return [(f"{sample.file}, row {n}", row) for sample in samples for n, row in enumerate(sample.rows, start=1)]


def _is_of_any_response(error: Exception) -> bool:
    """An unknown data source, a missing column or a wrong signature, as against what a made-up response may cause."""
    wrong_call = isinstance(error, TypeError) and re.search(r"keyword argument|required .*argument", str(error))
    missing = isinstance(error, KeyError) and error.args[0] in ("reward_model", "ground_truth", "data_source", "score")
    return bool(wrong_call or missing or isinstance(error, NotImplementedError))
