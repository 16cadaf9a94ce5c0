"""What the adapters of `run_job` share: the script that the sampler follows, and the record of the run."""

import json
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from rlconform.adapting.adapter import StackRaised
from rlconform.backends.watch import SAMPLING, Watch
from rlconform.protocol import NotAdapted
from rlconform.protocol.jobs import MARK, Job, Logged, Sampling
from rlconform.protocol.record import SamplerAnswer
from rlconform.protocol.settings import job_settings
from rlconform.protocol.tokens import Sampled
from rlconform.recording.rows import BatchRow, numbers_in

PEFT_PREFIX = "base_model.model."  # An engine takes an adapter's names with and without it.
LORA_SETTINGS = ("r", "lora_alpha", "target_modules", "exclude_modules", "peft_type")


class HeldWeights:
    """The memory of an inference engine, which loads tensors by their names. A test holds it to vLLM's behaviour."""

    def __init__(self, model: str) -> None:
        self.model, self.freed = Path(model), set[str]()  # Of "weights" and "kv_cache".
        self.cached: str | None = None  # The weights that filled the prefix cache.
        self.tensors, self.adapter, self.lora = dict[str, Any](), dict[str, Any](), dict[str, Any]()
        self._saved: str | None = None

    def load_checkpoint(self) -> None:
        from safetensors.torch import load_file

        self.load(load_file(self.model / "model.safetensors").items())

    def sleep(self, memory: set[str], forgets_weights: bool) -> None:
        self.freed, self.cached = memory, None
        if forgets_weights:
            self.tensors, self._saved = {}, None

    def clear_cache(self) -> None:
        self.cached = None

    def _require_room(self) -> None:
        if "weights" in self.freed:
            raise StackRaised from RuntimeError("the inference engine is given weights while it sleeps")

    def load(self, tensors: Iterable[tuple[str, Any]]) -> None:
        self._require_room()
        self.tensors |= {name.replace(".base_layer.", "."): _copied(tensor) for name, tensor in tensors}
        self._saved = None

    def load_adapter(self, tensors: Iterable[tuple[str, Any]], settings: Any) -> None:
        self._require_room()
        given = settings if isinstance(settings, Mapping) else vars(settings)
        self.adapter = {PEFT_PREFIX + name.removeprefix(PEFT_PREFIX): _copied(tensor) for name, tensor in tensors}
        self.lora, self._saved = {key: given[key] for key in LORA_SETTINGS if key in given}, None

    def checkpoint(self) -> str | None:
        """Of the weights that a sample would now come from."""
        from safetensors.torch import save_file

        if self._saved is None:
            folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
            shutil.copytree(self.model, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
            save_file(self.tensors, folder / "model.safetensors", {"format": "pt"})
            if self.adapter:
                (folder / "lora_adapter").mkdir()
                save_file(self.adapter, folder / "lora_adapter/adapter_model.safetensors")
                (folder / "lora_adapter/adapter_config.json").write_text(json.dumps(self.lora, default=sorted))
            self._saved = str(folder)
        self.cached = None if self.freed else self.cached or self._saved
        return self.cached


def _copied(tensor: Any) -> Any:
    return tensor.detach().cpu().contiguous().clone()


class Journal(Watch):
    is_scripted = False

    def __init__(
        self, samples: list[list[list[Sampled]]] | None, held: HeldWeights | None, any_prompt: bool = False
    ) -> None:
        """With `any_prompt`, one that names no script gets the episodes of all."""
        super().__init__()
        self.any_prompt, self.is_scripted = any_prompt, self.is_scripted or bool(samples)
        self.samples, self.held, self.started = samples or [], held, Counter[int]()
        self.answers, self.sent_types = list[SamplerAnswer](), set[str]()  # Those of a real sampler's weights.
        self.logged, self.samplings, self.rows = list[Logged](), list[Sampling](), list[Any]()

    def respond(self, ids: list[int], settings: Mapping[str, Any]) -> tuple[list[int], list[float]]:
        """The next turn of the episode that `ids` are in."""
        text = _spelled(ids)
        if not (marks := re.findall(MARK, text)) and not self.any_prompt:
            raise NotAdapted("the stack's sampler is given a prompt without the row's text. See --own sampling")
        prompt = int(marks[-1]) if marks else len(self.answers) % len(self.samples)
        updates = sum(len(entry["actor"]) for entry in self.logged) + len(self.current["actor"])
        weights = self.held.checkpoint() if self.held else None
        asked = {key: settings.get(key) for key in SAMPLING}
        self.samplings.append({"prompt": prompt, "settings": asked, "updates": updates, "weights": weights})
        turn = self._next_turn(prompt, text.rpartition(f"@{prompt}@")[2])
        self.answers.append({"context": list(ids), **turn})
        return list(turn["ids"]), list(turn["log_probs"])

    def answered(self, context: list[int], ids: list[int], log_probs: list[float]) -> None:
        """By a real sampler."""
        self.answers.append({"context": context, "ids": ids, "log_probs": log_probs})

    def _next_turn(self, prompt: int, said: str) -> Sampled:
        episodes = self.samples[prompt]
        for turns in episodes:
            if done := sum(_spelled(turn["ids"]) in said for turn in turns[:-1]):
                return turns[done]
        self.started[prompt] += 1
        return episodes[(self.started[prompt] - 1) % len(episodes)][0]

    def job(self, value_of: Callable[[str], Any]) -> Job:
        """`value_of` gives the job's value for a key of verl's config, or None."""
        job: Job = {"logged": self.logged, "samplings": self.samplings, "settings": job_settings(value_of)}
        if self.dtype == "bfloat16":
            job["settings"]["dtype"] = "bfloat16"
        if "torch.bfloat16" in self.sent_types:
            job["settings"]["sync_dtype"] = "bfloat16"
        return job | {"samples": self.answers} if self.is_scripted or self.answers else job

    def trains_on(self, rows: Iterable[BatchRow]) -> None:
        self.rows += [row.row() for row in rows]

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        values = numbers_in(metrics)
        actor, critic = self.current["actor"], self.current["critic"]
        self.logged.append({"step": step, "metrics": values, "rows": self.rows, "actor": actor, "critic": critic})
        if "actor" in self.projections:
            self.logged[-1]["projections"] = self.projections["actor"]
        self.rows = []
        super().log(step, metrics)


def _spelled(ids: list[int]) -> str:
    """The fixtures' first 256 tokens are bytes."""
    return bytes(min(token, 255) for token in ids).decode("latin-1")
