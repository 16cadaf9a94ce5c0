"""Whole jobs on stored rows, for any stack with verl's config."""

import copy
import os
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlconform.backends.journal import HeldWeights, Journal
from rlconform.backends.keys import leaves, under
from rlconform.backends.schema import Key, keys_of_dataclass, schema_of
from rlconform.backends.schema.names import Names
from rlconform.backends.scripted import one_or_several, write_files
from rlconform.backends.verl_like.plug_ins import plug_in_keys, plug_ins_of
from rlconform.backends.verl_like.training import Training
from rlconform.protocol import Unsupported
from rlconform.protocol.jobs import Job, RunJob
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ACTOR, ROLLOUT
from rlconform.protocol.sweep import Schema
from rlconform.protocol.tokens import ToolSchema
from rlconform.resources import LLAMA


class Jobs(Training):
    takes_any_prompt = False

    def job_keys(self, entrypoint: str, model: str, sync: str | None, exporter: str | None) -> Settings:
        """Those that choose the sync route and the exporter, and any that this model needs."""
        return {}

    def size_keys(self, request: RunJob) -> Settings:
        """Micro-batch sizes with which a mini-batch goes through each model at once, which is fastest."""
        size = request.config[f"{ACTOR}.ppo_mini_batch_size"] * request.config[f"{ROLLOUT}.n"]
        size = max(size // request.ranks, 1)
        passes = ("actor.ppo", "rollout.log_prob", "ref.log_prob")
        return {f"actor_rollout_ref.{name}_micro_batch_size_per_gpu": size for name in passes}

    def tool_keys(self, entrypoint: str, tools: list[ToolSchema]) -> Settings:
        """Those that give the rollout the scripted tools."""
        raise NotImplementedError

    def function_tool_keys(self, entrypoint: str, source: str) -> Settings:
        module = self.stack.public("function_tool").__module__
        file = Path(f"tools_{zlib.crc32(source.encode())}.py").absolute()
        file.write_text(f"from {module} import function_tool\n{source}", encoding="utf-8")
        return {"actor_rollout_ref.rollout.multi_turn.function_tool_path": str(file)}

    def agent_loop_keys(self, entrypoint: str, name: str) -> Settings:
        raise Unsupported("the stack has no agent loops of a user's own")

    def journaled_run(self, entrypoint: str, config: Any, journal: Journal, sync: str | None) -> None:
        raise NotImplementedError

    def export(self, exporter: str, checkpoint: Path, trusted: bool) -> Path:
        """`trusted` says whether the run was allowed to execute the code in its checkpoint."""
        return checkpoint / "actor/huggingface"

    def list_settings(self, entrypoint: str, config: Settings, engines: Any = None) -> Schema:
        """Those of the config files, and those that only a section's dataclass has."""
        from hydra.utils import get_object
        from omegaconf import OmegaConf

        own = self.run_keys(entrypoint, LLAMA, "job") | self.engine_keys(entrypoint, "float32", False, 1)
        plain = self.stack.launch_config(entrypoint, own | config)
        defaults: Any = OmegaConf.to_container(self.stack.unset(entrypoint))
        keys = dict[str, Key]()
        for name, target in ((name, value) for name, value in leaves(defaults) if name.endswith("._target_")):
            with suppress(ImportError, TypeError):
                keys |= {key.name: key for key in keys_of_dataclass(get_object(target), name.rpartition(".")[0])}
        keys = {name: key for name, key in keys.items() if isinstance(key.default, bool | int | float | str)} | {
            name: replace(keys.get(name, Key(name, None, None)), default=default) for name, default in leaves(defaults)
        }
        for key in keys.values():
            value = OmegaConf.select(plain, key.name, default=key.value, throw_on_resolution_failure=False)
            key.value = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
            key.default = key.value if str(key.default).startswith(("${", "???")) else key.default
        names = self.stack.once("names", lambda: Names(self.adapter.folders))
        return schema_of(keys.values(), names, [*plug_ins_of(self.stack, entrypoint)])

    def run_job(self, entrypoint: str, **fields: Any) -> Job:
        import transformers
        from omegaconf import OmegaConf

        request = RunJob(entrypoint=entrypoint, **fields)
        model, rows = request.model, request.rows
        stored: Any = request.files or [{"format": "parquet", "rows": rows}]
        file = one_or_several(self.stack.once(f"rows {stored}", lambda: write_files(stored)))
        keys = self.run_keys(entrypoint, model, request.folder) | self.engine_keys(
            entrypoint, "float32", False, request.ranks
        )
        keys |= under("data", {"train_files": file, "val_files": file})
        keys |= self.job_keys(entrypoint, model, request.sync, request.exporter)
        keys |= self.stack.optional_keys(entrypoint, self.size_keys(request))
        if request.tools:
            keys |= self.tool_keys(entrypoint, request.tools)
        if request.function_tools:
            keys |= self.function_tool_keys(entrypoint, request.function_tools)
        if request.agent_loop:
            keys |= self.agent_loop_keys(entrypoint, request.agent_loop)
        plugged = plug_in_keys(self.stack, entrypoint, request.plug_ins or ())
        transformers.set_seed(0)  # For the first weights of a LoRA adapter.
        journal = Journal(request.samples, HeldWeights(model) if request.sync else None, self.takes_any_prompt)
        composed = self.stack.launch_config(entrypoint, keys | request.config | plugged)
        as_launched = copy.deepcopy(composed)  # A trainer may write to it.
        with journal, self.watching(journal):
            self.journaled_run(entrypoint, composed, journal, request.sync)
        job = journal.job(lambda key: OmegaConf.select(as_launched, self.stack.spelling(key)))
        if request.exporter and os.environ.get("RLCONFORM_RANK", "0") == "0":
            trusted = request.config.get("actor_rollout_ref.model.trust_remote_code", False)
            job["export"] = str(self.export(request.exporter, Path(request.folder, "global_step_1"), trusted))
        return job
