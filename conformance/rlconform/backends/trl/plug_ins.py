"""What TRL's trainers take in place of a path, a dataset or one reward function, each in its plainest form."""

from collections.abc import Callable, Sequence
from typing import Any

from rlconform.backends.keys import chosen, has_vision
from rlconform.backends.trl.settings import lora_config
from rlconform.protocol.request import Settings

LORA = {"lora_rank": 8}


def _loaded(kind: str, model: str, **options: Any) -> Any:
    import transformers

    return getattr(transformers, kind).from_pretrained(model, **options)


def _model(path: str) -> Any:
    return _loaded("AutoModelForImageTextToText" if has_vision(path) else "AutoModelForCausalLM", path, dtype="float32")


def _prompt_tuning() -> Any:
    import peft

    return peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)


def _with_lora(model: str) -> Any:
    import peft

    return peft.get_peft_model(_model(model), lora_config(LORA))


def _scoring_some(completions: Any, **_: Any) -> list[float | None]:
    return [0.0 if number % 2 else None for number in range(len(completions))]


class _Callable:
    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, **columns: Any) -> Any:
        return self.function(**columns)


RL, SFT, BOTH = ("v0",), ("sft",), ("v0", "sft")
# Each gives arguments of the trainer, from the usual ones and the model's path.
PLUG_INS: dict[str, tuple[Callable[[Settings, str], Settings], tuple[str, ...]]] = {
    "loaded-model": (lambda _, model: {"model": _model(model)}, BOTH),
    "peft-model": (lambda _, model: {"model": _with_lora(model)}, SFT),
    "lora": (lambda *_: {"peft_config": lora_config(LORA)}, SFT),
    "prompt-tuning": (lambda *_: {"peft_config": _prompt_tuning()}, SFT),
    "tokenizer": (lambda _, model: {"processing_class": _loaded("AutoProcessor", model)}, BOTH),
    "named-validation": (lambda parts, _: {"eval_dataset": dict.fromkeys("ab", parts["train_dataset"])}, BOTH),
    "formatting": (lambda *_: {"formatting_func": lambda row: row["data_source"]}, SFT),
    "second-reward": (lambda parts, _: {"reward_funcs": [parts["reward_funcs"], _scoring_some]}, RL),
    "reward-object": (lambda parts, _: {"reward_funcs": _Callable(parts["reward_funcs"])}, RL),
}


def plugged_in(names: Sequence[str], parts: Settings, model: str) -> Settings:
    for name in names:
        parts = parts | chosen(name, PLUG_INS)[0](parts, model)
    return parts
