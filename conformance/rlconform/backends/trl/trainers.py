"""Starting one of TRL's trainers, and scripting its sampler."""

from collections.abc import Callable, Mapping
from typing import Any

from rlconform.adapting.adapter import Adapter, stack_call
from rlconform.backends.scripted import write_files
from rlconform.backends.watch import SAMPLING
from rlconform.protocol import Unsupported
from rlconform.protocol.request import Settings
from rlconform.protocol.tokens import StoredRows
from rlconform.resources import LLAMA
from rlconform.standins import SAMPLER

ON_THE_CPU = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
Respond = Callable[[list[int], Mapping[str, Any]], tuple[list[int], list[float]]]


class Trainers(Adapter):
    def trainer(
        self, kind: str, model: str = LLAMA, rows: Any = None, parts: Settings | None = None, **arguments: Any
    ) -> Any:
        """`arguments` are for its config, and `parts` for the trainer itself."""
        import datasets
        import trl

        common = {"disable_tqdm": True, "model_init_kwargs": {"dtype": "float32"}, "logging_steps": 1}
        if not isinstance(model, str):
            del common["model_init_kwargs"]
        rewards = {} if kind == "SFT" else {"reward_funcs": lambda score, **_: score}
        if isinstance(rows, list | None):
            rows = datasets.Dataset.from_list(rows or [{"prompt": "?", "score": 0.0}] * 8)
        with stack_call():
            config = getattr(trl, f"{kind}Config")(**ON_THE_CPU | common | arguments)
        trainer = getattr(trl, f"{kind}Trainer")(
            model=model, args=config, train_dataset=rows, **rewards | (parts or {})
        )
        trainer.model.train()
        return trainer

    def kept_trainer(self, kind: str, **arguments: Any) -> Any:
        from accelerate import Accelerator

        trainer = self.once(f"{kind} {arguments}", lambda: self.trainer(kind, **arguments))
        Accelerator(cpu=True)  # Each new config resets the state that all of them share.
        return trainer


def dataset_of(files: list[StoredRows]) -> Any:
    """TRL puts a row's images before its text, and has no placeholder for them."""
    from trl.scripts.utils import DatasetConfig, DatasetMixtureConfig, get_dataset

    def without_placeholders(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_placeholders(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(without_placeholders, value))
        return value.replace("<image>", "") if isinstance(value, str) else value

    if any("images_as" in file for file in files):
        raise Unsupported("TRL takes images only as the datasets library decodes them")
    paths = write_files(without_placeholders(files))
    parts = [
        DatasetConfig(path="json" if path.endswith(("json", "jsonl")) else "parquet", data_files=path) for path in paths
    ]
    return get_dataset(DatasetMixtureConfig(datasets=parts))["train"]


def script_sampler(trainer: Any, respond: Respond) -> None:
    def generate(prompts: list[list[int]], *_: Any, **__: Any) -> Any:
        settings = trainer.generation_config
        turns = [respond(list(map(int, ids)), {key: getattr(settings, key) for key in SAMPLING}) for ids in prompts]
        ids, log_probs = ([row[: settings.max_new_tokens] for row in rows] for rows in zip(*turns, strict=True))
        if not all(ids):
            raise Unsupported("TRL's samplers never abort a request")
        return ids if type(trainer).__name__ == "RLOOTrainer" else (ids, log_probs, None)

    SAMPLER.install(trainer, _generate_single_turn=generate)
