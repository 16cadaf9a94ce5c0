"""What TRL's trainers take in place of a path, a dataset or one reward function, each in its plainest form."""

import shutil
import tempfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlconform.backends.keys import chosen, has_vision
from rlconform.backends.trl.kinds import Kind
from rlconform.backends.trl.settings import lora_config
from rlconform.backends.trl.tokens import parsing_calls
from rlconform.protocol.request import Settings
from rlconform.resources import LLAMA

LORA = {"lora_rank": 8}
VALIDATING = {"eval_strategy": "steps", "eval_steps": 1}


def processor_of(model: str, parts: Settings) -> Any:
    """A trainer that samples asks for padding on the left."""
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(model, padding_side="left" if "reward_funcs" in parts else "right")


def _model(path: str, as_a_judge: bool = False) -> Any:
    import transformers

    if as_a_judge:
        return transformers.AutoModelForSequenceClassification.from_pretrained(path, dtype="float32", num_labels=1)
    kind = transformers.AutoModelForImageTextToText if has_vision(path) else transformers.AutoModelForCausalLM
    return kind.from_pretrained(path, dtype="float32")


def another_model(path: str, as_a_judge: bool = False) -> str:
    """A checkpoint like it with other weights, for a teacher, a reference or a reward model."""
    folder = tempfile.mkdtemp(dir=Path.cwd())
    model = _model(shutil.copytree(path, folder, dirs_exist_ok=True), as_a_judge)
    for weight in model.parameters():
        weight.data = weight.data * 0.8
    model.save_pretrained(folder)
    return folder


def any_reward(completions: Any, **_: Any) -> list[float]:
    """Of whatever a tiny model samples."""
    return [zlib.crc32(str(each).encode()) % 8 / 4 for each in completions]


def _scoring_some(completions: Any, **_: Any) -> list[float | None]:
    return [0.0 if number % 2 else None for number in range(len(completions))]


class _Callable:
    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, **columns: Any) -> Any:
        return self.function(**columns)


class _Environment:
    def reset(self, **_: Any) -> None:
        pass

    def echo(self, text: str) -> str:
        """Says it again.

        Args:
            text: What to say.
        """
        return text


def _rollout(prompts: list[Any], trainer: Any) -> Settings:
    """As from a sampler whose log-probabilities are not the trainer's."""
    ids = [[48 + number, 49, trainer._tokenizer.eos_token_id][number % 2 :] for number in range(len(prompts))]
    prompt_ids = [list(str(prompt).encode()[-8:]) for prompt in prompts]
    return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": [[-1.0] * len(each) for each in ids]}


class Given(NamedTuple):
    """What a plug-in is made from."""

    parts: Settings  # The trainer's usual arguments.
    path: str  # Of the model.
    is_a_judge: bool  # Whether that learns to score.

    def loaded(self) -> Any:
        return _model(self.path, self.is_a_judge)

    def peft_config(self, kind: str = "", **options: Any) -> Any:
        import peft

        config = getattr(peft, kind)(**options) if kind else lora_config(LORA)
        config.task_type = "SEQ_CLS" if self.is_a_judge else "CAUSAL_LM"
        return config

    def with_lora(self) -> Any:
        import peft

        return peft.get_peft_model(self.loaded(), self.peft_config())


def _streamed(dataset: Any) -> Any:
    return dataset.to_iterable_dataset() if hasattr(dataset, "to_iterable_dataset") else dataset


def _of_trl(module: str, name: str) -> Any:
    return getattr(__import__(f"trl.{module}", fromlist=[name]), name)


def _training_arguments(_: Given) -> Settings:
    from transformers import TrainingArguments

    return {"config_class": TrainingArguments}


class PlugIn(NamedTuple):
    parameter: str  # Of the trainer, or after a colon a word in its annotation.
    parts: Callable[[Given], Settings]  # Under `args`, further ones of its config.
    keeps_the_laws: bool = False  # Whether an RL job with it gives the results of one without.


PLUG_INS = {
    "loaded-model": PlugIn("model", lambda job: {"model": job.loaded()}, True),
    "model-options": PlugIn(
        "model:str", lambda _: {"args": {"model_init_kwargs": {"attn_implementation": "eager"}}}, True
    ),
    "peft-model": PlugIn("peft_config", lambda job: {"model": job.with_lora()}),
    "lora": PlugIn("peft_config", lambda job: {"peft_config": job.peft_config()}),
    "prompt-tuning": PlugIn(
        "formatting_func", lambda job: {"peft_config": job.peft_config("PromptTuningConfig", num_virtual_tokens=2)}
    ),
    "reference": PlugIn("ref_model", lambda job: {"ref_model": _model(another_model(job.path))}),
    "loaded-teacher": PlugIn("teacher_model", lambda job: {"teacher_model": _model(job.parts["teacher_model"])}),
    "tokenizer": PlugIn("processing_class", lambda job: {"processing_class": processor_of(job.path, job.parts)}, True),
    "training-arguments": PlugIn("args:TrainingArguments", _training_arguments),
    "named-validation": PlugIn(
        "eval_dataset:dict",
        lambda job: {"eval_dataset": dict.fromkeys("ab", job.parts["train_dataset"]), "args": VALIDATING},
        True,
    ),
    "streamed-validation": PlugIn(
        "eval_dataset:Iterable",
        lambda job: {"eval_dataset": _streamed(job.parts["train_dataset"].take(4)), "args": VALIDATING},
    ),
    "metrics": PlugIn(
        "compute_metrics",
        lambda job: (
            {"compute_metrics": lambda _: {"one": 1}, "eval_dataset": job.parts["train_dataset"]} | {"args": VALIDATING}
        ),
    ),
    "formatting": PlugIn("formatting_func", lambda _: {"formatting_func": lambda row: row["data_source"]}),
    "second-reward": PlugIn(
        "reward_funcs", lambda job: {"reward_funcs": [job.parts["reward_funcs"], _scoring_some]}, True
    ),
    "reward-object": PlugIn("reward_funcs", lambda job: {"reward_funcs": _Callable(job.parts["reward_funcs"])}, True),
    "reward-model": PlugIn("reward_funcs", lambda _: {"reward_funcs": another_model(LLAMA, as_a_judge=True)}),
    "built-in-reward": PlugIn(
        "reward_funcs",
        lambda _: {"reward_funcs": [any_reward, _of_trl("rewards", "get_soft_overlong_punishment")(10, 4)]},
    ),
    "rollout": PlugIn("rollout_func", lambda _: {"rollout_func": _rollout}),
    "environment": PlugIn(
        "environment_factory",
        lambda job: {
            "environment_factory": _Environment,
            "processing_class": parsing_calls(processor_of(job.path, job.parts)),
        },
    ),
    "averaging": PlugIn("callbacks", lambda _: {"callbacks": [_of_trl("trainer", "BEMACallback")(update_freq=1)]}),
}


def plug_ins_of(kind: Kind, with_laws: bool) -> list[str]:
    def fits(parameter: str, _: str, word: str) -> bool:
        return parameter in kind.parameters and word in kind.parameters[parameter]

    lawful = (name for name, each in PLUG_INS.items() if each.keeps_the_laws or not with_laws)
    return [name for name in lawful if fits(*PLUG_INS[name].parameter.partition(":"))]


def plugged_in(names: Sequence[str], parts: Settings, model: str, is_a_judge: bool = False) -> Settings:
    for name in names:
        parts = parts | chosen(name, PLUG_INS).parts(Given(parts, model, is_a_judge))
    return parts
