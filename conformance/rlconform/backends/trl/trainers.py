"""Starting one of TRL's trainers, and scripting its sampler."""

from collections.abc import Callable, Mapping
from typing import Any

from rlconform.adapting.adapter import Adapter, stack_call
from rlconform.backends.trl.kinds import Kind
from rlconform.backends.watch import SAMPLING
from rlconform.protocol import Unsupported
from rlconform.protocol.request import Settings
from rlconform.resources import LLAMA
from rlconform.standins import SAMPLER

USUAL: Settings = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
USUAL |= {"disable_tqdm": True, "logging_steps": 1}
Respond = Callable[[list[int], Mapping[str, Any]], tuple[list[int], list[float]]]


class Trainers(Adapter):
    def trainer(
        self, kind: str, model: str = LLAMA, rows: Any = None, parts: Settings | None = None, **arguments: Any
    ) -> Any:
        """`arguments` are for its config, and `parts` for the trainer itself."""
        import datasets

        of_the_kind, parts, common = Kind.named(kind), dict(parts or {}), dict(USUAL)
        config_class = parts.pop("config_class", of_the_kind.config)
        if isinstance(model, str) and "model_init_kwargs" in config_class.__dataclass_fields__:
            common["model_init_kwargs"] = {"dtype": "float32"}
        if "reward_funcs" in of_the_kind.parameters:
            parts.setdefault("reward_funcs", lambda score, **_: score)
        if isinstance(rows, list | None):
            rows = datasets.Dataset.from_list(rows or [{"prompt": "?", "score": 0.0}] * 8)
        with stack_call():
            config = config_class(**common | arguments | parts.pop("args", {}))
        trainer = of_the_kind.trainer(model=model, args=config, train_dataset=rows, **parts)
        trainer.model.train()
        return trainer

    def kept_trainer(self, kind: str, **arguments: Any) -> Any:
        from accelerate import Accelerator

        trainer = self.once(f"{kind} {arguments}", lambda: self.trainer(kind, **arguments))
        Accelerator(cpu=True)  # Each new config resets the state that all of them share.
        return trainer


def script_sampler(trainer: Any, respond: Respond) -> None:
    def generate(prompts: list[list[int]], *_: Any, **__: Any) -> Any:
        settings = trainer.generation_config
        turns = [respond(list(map(int, ids)), {key: getattr(settings, key) for key in SAMPLING}) for ids in prompts]
        ids, log_probs = ([row[: settings.max_new_tokens] for row in rows] for rows in zip(*turns, strict=True))
        if not all(ids):
            raise Unsupported("TRL's samplers never abort a request")
        return ids if type(trainer).__name__ == "RLOOTrainer" else (ids, log_probs, None)

    SAMPLER.install(trainer, _generate_single_turn=generate)
