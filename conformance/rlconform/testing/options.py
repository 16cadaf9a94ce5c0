"""What a run was asked to do."""

import shlex
import sys
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase

from rlconform.protocol.secrets import redacted
from rlconform.testing.own import is_hub_id

TIERS = ("quick", "full", "sweep")  # Each has the cases of those before it.


@dataclass(frozen=True)
class Options:
    """The flags of `rlconform run`, under their own names."""

    backend: str = "reference"
    python: str = sys.executable
    source: str | None = None
    entrypoint: str | None = None
    own: tuple[str, ...] = ()
    set: tuple[str, ...] = ()
    device: str = "cpu"
    tier: str = "quick"
    engine: tuple[str, ...] = ()
    model: str | None = None
    templates: str | None = None
    recipe: tuple[str, ...] = ()
    known: str | None = None
    strict: bool = False
    timeout: float = 120.0
    rule: tuple[str, ...] = ()
    case: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    against: str | None = None
    upstream: str | None = None
    oracle_python: str | None = None
    rules: tuple[str, ...] = ()
    jobs: int | None = None
    budget: float = 15.0
    fresh: bool = False
    coverage: bool = False
    verbose: bool = False
    external_lib: tuple[str, ...] = ()
    network: bool = False
    no_sandbox: bool = False
    answer: str | None = None  # Of `check`.
    is_base: bool = False  # No flag: the stack is the base of `--against`.

    @property
    def selects_all(self) -> bool:
        own = self.model or self.templates or self.recipe or self.external_lib
        return "*" in self.rule or not (self.rule or self.case or self.engine or own)

    @property
    def sweeps(self) -> bool:
        """Whether jobs are generated."""
        named = any(fnmatchcase(name, glob) for glob in self.rule for name in ("sweep", "sweep.job"))
        return self.tier == "sweep" and (self.selects_all or named or (bool(self.engine) and not self.rule))

    @property
    def needs_network(self) -> bool:
        """A real accelerator's collectives choose an interface of the host."""
        return self.network or self.device in ("cuda", "npu") or (self.model is not None and is_hub_id(self.model))

    def rerun_command(self, case_id: str) -> str:
        """The command that runs just this case in the same way."""
        words = ["rlconform", "run"]
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in ("rule", "case", "engine", "skip", "jobs", "budget", "fresh", "coverage", "verbose"):
                continue
            flag = f"--{field.name.replace('_', '-')}"
            if value is True:
                words.append(flag)
            elif value != field.default:
                for item in value if isinstance(value, tuple) else [value]:
                    words += [flag, str(item)]
        return redacted(shlex.join([*words, "--case", case_id]))
