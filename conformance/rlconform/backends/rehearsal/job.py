"""A user's job: its config as launched, the copy that is run here, and what has been found."""

import copy
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlconform.adapting.blame import host_failure, message_of, origin
from rlconform.backends.verl_like.checkout import model_keys
from rlconform.backends.verl_like.commands import Program
from rlconform.protocol import Unsupported
from rlconform.protocol.rehearsal import Rehearse, Rehearsed, Stage
from rlconform.protocol.settings import ACTOR

REWARD_PATH, DATASET_PATH = "reward.custom_reward_function.path", "data.custom_cls.path"
SPLITS = ("data.train_files", "data.val_files")
OF_THIS_MACHINE = (ImportError, OSError, Unsupported)  # A package, a service or a file may be on the job's own hosts.


class UserJob:
    def __init__(self, scripts: Any, request: Rehearse, program: Program, config: Any, scratch: Path) -> None:
        self.scripts, self.request, self.program, self.scratch = scripts, request, program, scratch
        self.launched, self.config = config, copy.deepcopy(config)
        self.entrypoint: str = scripts.entrypoint_of(program, config) or ""
        self.is_sft = self.entrypoint == "sft"
        (self.model_key,) = model_keys(self.entrypoint, {"path": None})
        self.given = {word.lstrip("+").partition("=")[0]: word.partition("=")[2] for word in request.arguments}
        self.has_other_changes = False  # Than of its sizes.
        self.answer = Rehearsed(absent={}, unknown_names={}, setbacks=[], skipped=[], model=None, mistakes=[], facts={})

    def __getitem__(self, key: str) -> Any:
        return self.scripts.value_of(self.launched, key)

    def size(self, key: str) -> int:
        """1 if the stack has no such key."""
        return value if isinstance(value := self[key], int) and value > 0 else 1

    def paths(self, key: str) -> list[str]:
        value = self[key]
        return [str(path) for path in (value if isinstance(value, list) else [value]) if path is not None]

    def has(self, key: str) -> bool:
        """Whether the files that it names are all here."""
        return bool(self.paths(key)) and key not in self.answer["absent"]

    @property
    def strategy(self) -> str:
        section = "engine" if self.is_sft else ACTOR
        return self[f"{section}.strategy"] or ("megatron" if "Mcore" in str(self[f"{section}._target_"]) else "fsdp")

    @property
    def fsdp(self) -> bool:
        return self.strategy in ("fsdp", "fsdp2")

    def set(self, values: Mapping[str, Any]) -> None:
        """Those that the config has, in the copy."""
        from omegaconf import OmegaConf

        for key, value in values.items():
            for spelling in (key, self.scripts.stack.spelling(key)):
                if OmegaConf.select(self.config, spelling, default=..., throw_on_resolution_failure=False) is not ...:
                    OmegaConf.update(self.config, spelling, value, merge=False)

    def report(self, certain: bool, title: str, effect: str, workaround: str = "", error: str = "") -> None:
        mistake = {"certain": bool(certain), "title": title, "effect": effect, "workaround": workaround, "error": error}
        self.answer["mistakes"].append(mistake)  # type: ignore[arg-type]

    def skip(self, what: str) -> None:
        if what not in self.answer["skipped"]:
            self.answer["skipped"].append(what)

    def replace(self, what: str) -> None:
        """The shrunk job goes without it."""
        self.has_other_changes = True
        self.skip(what)

    def _place_of(self, error: BaseException) -> str:
        """The last line of the user's own files that it passed, or else of the stack's."""
        frames = reversed(traceback.extract_tb(error.__traceback__))
        own = (each for each in frames if Path(each.filename).absolute().is_relative_to(self.request.folder))
        if frame := next((each for each in own if "site-packages" not in each.filename), None):
            return f"{Path(frame.filename).absolute().relative_to(self.request.folder)}:{frame.lineno}"
        return origin(error, self.scripts.adapter)["place"]

    def fail(self, stage: Stage, subject: str, error: BaseException, sure: bool) -> None:
        """It is `sure` only if this machine cannot be the cause."""
        cause, adapter = root_cause(error), self.scripts.adapter
        # Code that was written for another release of the stack fails so on any machine.
        outdated = isinstance(cause, ImportError) and (cause.name or "").partition(".")[0] == adapter.package
        self.answer["setbacks"].append(
            {
                "stage": stage,
                "subject": subject,
                "error": f"{type(cause).__name__}: {message_of(cause)}",
                "place": self._place_of(cause),
                "sure": outdated or (not is_of_this_machine(error) and (sure or isinstance(error, SystemExit))),
            }
        )

    @contextmanager
    def trying(self, stage: Stage, subject: str, sure: Callable[[BaseException], bool]) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            if stage == "start":
                raise
            self.skip(f"The {stage}: {error}")
        except (Exception, SystemExit) as error:
            if host_failure(error):
                raise
            self.fail(stage, subject, error, sure(error))


def root_cause(error: BaseException) -> BaseException:
    return root_cause(error.__cause__) if error.__cause__ else error


def is_of_this_machine(error: BaseException) -> bool:
    cause = root_cause(error)
    return isinstance(cause, OF_THIS_MACHINE) or isinstance(cause.__context__, OF_THIS_MACHINE)
