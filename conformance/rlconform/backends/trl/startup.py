"""TRL's configs, and what its trainers load."""

import tempfile
from pathlib import Path
from typing import Any

from rlconform.adapting.adapter import stack_call
from rlconform.backends.intercept import forget_custom_code
from rlconform.backends.keys import require_first_trainer, translated
from rlconform.backends.trl.scripts import flags_of
from rlconform.backends.trl.settings import OPTIMIZER, SAMPLER
from rlconform.backends.trl.trainers import USUAL, Trainers
from rlconform.protocol import Unsupported
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR, ROLLOUT
from rlconform.protocol.startup import Wiring

NAMES = {
    ACTOR: {
        "ppo_epochs": "num_iterations",
        "clip_ratio_low": "epsilon",
        "clip_ratio_high": "epsilon_high",
        "clip_ratio_c": "delta",
        "entropy_coeff": "entropy_coef",
        "kl_loss_coef": "beta",
    },
    f"{ACTOR}.optim": OPTIMIZER,
    ROLLOUT: SAMPLER,
}


def _parsed(kind: str, command: list[str]) -> Any:
    import trl

    with stack_call():
        return trl.TrlParser([getattr(trl, f"{kind}Config")]).parse_args_and_config(command)[0]


class Startup(Trainers):
    def configure(self, route: str, sections: dict[str, Settings], keys: dict[str, list[str]]) -> Settings:
        import trl

        given = {
            name: sections[part][key]
            for part in sections
            for key, name in NAMES.get(part, {}).items()
            if key in sections[part]
        }
        given |= USUAL | {"per_device_train_batch_size": given.get("num_generations", 8)}
        if route == "dataclass":
            config = trl.GRPOConfig(**given)
        elif route == "yaml":
            import yaml

            (file := Path("config.yaml")).write_text(yaml.safe_dump(given))
            config = _parsed("GRPO", ["--config", str(file)])
        else:
            config = _parsed("GRPO", [*flags_of(given)])
        read = {
            part: {key: getattr(config, name) for key, name in NAMES.get(part, {}).items() if key in keys[part]}
            for part in keys
        }
        return read | {"lacking": [f"{part}.{key}" for part in keys for key in keys[part] if key not in read[part]]}

    def launch(self, entrypoint: str, model: str, command: list[str]) -> None:
        """TRL's flags are flat, and it has none of these names."""
        require_first_trainer(entrypoint)
        flags = [f"--{argument.rpartition('.')[2]}" for argument in command]
        _parsed("SFT" if entrypoint == "sft" else "GRPO", [*flags_of(USUAL), *flags])

    def wire(self, entrypoint: str, model: Settings, data: Settings | None = None, **others: Any) -> Wiring:
        from rlconform.oracles.loading import observe

        require_first_trainer(entrypoint)
        if others or any((data or {}).values()):
            raise Unsupported("TRL has no config of its own for the model or the data")
        forget_custom_code()
        keys = dict(model)
        path, arguments = keys.pop("path"), Settings()
        if entrypoint == "sft" and "custom_chat_template" in keys:
            arguments["chat_template_path"] = file = tempfile.mkstemp(".jinja", dir=Path.cwd())[1]
            Path(file).write_text(keys.pop("custom_chat_template"), encoding="utf-8")
        arguments |= translated(keys, {"trust_remote_code": "trust_remote_code"})
        rows = [{"input_ids": [48, 49]}] if entrypoint == "sft" else None
        trainer = self.trainer("SFT" if entrypoint == "sft" else "GRPO", path, rows, **arguments)
        held = trainer.processing_class
        if not held.chat_template:
            raise Unsupported("TRL has no fallback for a processor without a template, and stops at the first prompt")
        loaded: Any = observe(held.tokenizer, held) if hasattr(held, "tokenizer") else observe(held, None)
        return {"parts": {"trainer": loaded}}
