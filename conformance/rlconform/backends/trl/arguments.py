"""The arguments of TRL's configs, as the keys of generated jobs."""

from dataclasses import replace

from rlconform.adapting.adapter import Adapter
from rlconform.backends.keys import require_first_trainer
from rlconform.backends.schema import keys_of_dataclass, schema_of
from rlconform.backends.schema.names import Names
from rlconform.backends.trl.plug_ins import PLUG_INS
from rlconform.backends.trl.settings import OWN, rl_run, sft_run
from rlconform.backends.trl.trainers import ON_THE_CPU
from rlconform.protocol.request import Settings
from rlconform.protocol.sweep import Schema

# The adapter tells a job's steps apart by these, or reads its settings off the request's.
OURS = {"logging_steps", "logging_strategy", "num_generations", "num_iterations", "steps_per_generation", "temperature"}
OURS |= {"generation_batch_size", "gradient_accumulation_steps", "per_device_train_batch_size", "use_vllm"}
OURS |= {"optim", "num_train_epochs", "remove_unused_columns"}


class Arguments(Adapter):
    def list_settings(self, entrypoint: str, config: Settings) -> Schema:
        """Of those that come from transformers, only the ones that TRL's own code has a word for."""
        import trl

        require_first_trainer(entrypoint)
        keys = {key: value for key, value in config.items() if not key.startswith("reward.")}
        given = ON_THE_CPU | (sft_run if entrypoint == "sft" else rl_run)(keys).arguments
        names, found = self.once("names", lambda: Names(self.folders)), {}
        for kind in ["SFT"] if entrypoint == "sft" else ["RLOO", "GRPO"]:
            for key in keys_of_dataclass(getattr(trl, f"{kind}Config"), OWN):
                if (name := key.name.partition(".")[2]) in names.attributes - OURS:
                    found[name] = replace(key, value=given.get(name, key.value))
        points = [name for name, (_, trainers) in PLUG_INS.items() if entrypoint in trainers]
        schema = schema_of(found.values(), names, points)
        schema["settings"] |= {} if entrypoint == "sft" else {"algorithm.adv_estimator": ["rloo"]}
        return schema
