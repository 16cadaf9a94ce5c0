"""A stack's config and its public names, through which each part of its adapter reaches it."""

import json
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlconform.adapting.adapter import Adapter
from rlconform.backends.keys import under
from rlconform.protocol.request import Settings
from rlconform.standins.probes import kept_in


def schema_of(entrypoint: str) -> str:
    return "sft_trainer_engine" if entrypoint == "sft" else "ppo_trainer"


def model_keys(entrypoint: str, values: Mapping[str, Any]) -> Settings:
    return under("model" if entrypoint == "sft" else "actor_rollout_ref.model", values)


def as_override(key: str, value: Any) -> str:
    return f"{key}={json.dumps(value)}"


class Checkout:
    """A subclass supplies the methods that raise `NotImplementedError`."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter: Any = adapter
        self.device, self.package = adapter.device, adapter.package
        self.cache: dict[str, Any] = {}

    def once(self, key: str, make: Callable[[], Any]) -> Any:
        return kept_in(self.cache, key, make)

    def compose(self, name: str, command: Sequence[str] = (), folder: str | None = None) -> Any:
        """The stack's config `name`, or the user's file of that name in `folder`, under a command line."""
        raise NotImplementedError

    def startup_keys(self, entrypoint: str) -> Settings:
        """The keys without which the entrypoint does not start here."""
        raise NotImplementedError

    def public(self, name: str) -> Any:
        """The stack's class or function of that name."""
        raise NotImplementedError

    def load_processor(self, path: str, **options: Any) -> Any:
        """As the author of a model config's subclass would load it."""
        raise NotImplementedError

    def optional_keys(self, entrypoint: str, values: Mapping[str, Any]) -> Settings:
        """Of keys that the adapter would like to set, those that the stack has, as it spells them."""
        return dict(values)

    def required_keys(self, entrypoint: str, values: Mapping[str, Any]) -> Settings:
        """The same for keys that a case depends on. One that the stack lacks makes the case `unsupported`."""
        return dict(values)

    def declares(self, entrypoint: str, key: str) -> bool:
        from omegaconf import OmegaConf

        return OmegaConf.select(self.unset(entrypoint), key, default=...) is not ...

    def spelling(self, key: str) -> str:
        return key

    def composed(self, entrypoint: str, command: Sequence[str] = ()) -> Any:
        """The entrypoint's own config under a command line."""
        return self.adapter.compose(schema_of(entrypoint), command)

    def unset(self, entrypoint: str) -> Any:
        """A copy of the entrypoint's config with no key set."""
        return pickle.loads(self.once(schema_of(entrypoint), lambda: pickle.dumps(self.composed(entrypoint))))

    def config(self, entrypoint: str, values: Mapping[str, Any]) -> Any:
        """What `compose` gives for `++key=value`, many times as fast."""
        from omegaconf import OmegaConf

        config = self.unset(entrypoint)
        for key, value in [*self.startup_keys(entrypoint).items(), *self.required_keys(entrypoint, values).items()]:
            OmegaConf.update(config, key, value, force_add=True)
        return config

    def launch_config(self, entrypoint: str, values: Settings) -> Any:
        """The same, as a user's launch would give it."""
        return self.config(entrypoint, values)

    def command_line(self, entrypoint: str, command: Sequence[str]) -> list[str]:
        return [*(f"++{as_override(*item)}" for item in self.startup_keys(entrypoint).items()), *command]

    def model_config(self, path: str) -> Any:
        build = self.public("omega_conf_to_dataclass")
        return self.once(f"model {path}", lambda: build(self.config("sft", {"model.path": path}).model))


class Part:
    """Answers the operations of one kind. It calls the hooks that a user may override on `adapter`."""

    def __init__(self, stack: Any) -> None:
        self.stack, self.adapter = stack, stack.adapter
