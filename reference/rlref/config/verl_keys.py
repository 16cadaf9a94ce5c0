"""The keys of verl 0.9.1 that the schema lacks, so that a command line written for verl runs, or is refused by name."""

import logging
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf, open_dict

from rlref.config.section import leaves
from rlref.errors import ConfigError, suggest

logger = logging.getLogger(__name__)


def dotted_keys(sections: str, names: str) -> list[str]:
    return [f"{section}.{name}" for section in sections.split() for name in names.split()] or names.split()


_TABLE = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text().replace("~", "actor_rollout_ref"))
ALIASES: dict[str, str] = _TABLE["aliases"]
ALLOWED_VALUES = {
    key: group.get("values", [None, False])
    for group in _TABLE["restricted"]
    for key in dotted_keys(group["in"], group["keys"])
}
NO_EFFECT = [key for group in _TABLE["no_effect"] for key in dotted_keys(group.get("in", ""), group["keys"])]
IDLE_SECTIONS = {section: set(names.split()) for section, names in _TABLE["idle_sections"].items()}


def alias_of(key: str) -> str | None:
    return next((ALIASES[old] + key[len(old) :] for old in ALIASES if f"{key}.".startswith(f"{old}.")), None)


def _has_no_effect(key: str, sections: set[str]) -> bool:
    """An idle section must itself stand in one that verl or the schema has."""
    names = key.split(".")
    for place, name in enumerate(names):
        parent = ".".join(names[:place])
        is_idle = name in IDLE_SECTIONS and set(names[place + 1 :]) <= IDLE_SECTIONS[name]
        if is_idle and (parent in sections or _has_no_effect(parent, sections)):
            return True
    return any(fnmatchcase(key, pattern) for pattern in NO_EFFECT)


def unknown_keys(values: Mapping[str, Any], known: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves that the schema lacks. A mapping without `_target_`, such as `override_config`, takes any key."""
    for name, value in values.items():
        inner = known.get(name, {"_target_": None})
        if value and isinstance(value, Mapping) and isinstance(inner, Mapping) and "_target_" in inner:
            yield from unknown_keys(value, inner, f"{prefix}{name}.")
        elif name not in known:
            yield f"{prefix}{name}", value


def settle_verl_keys(config: DictConfig, known: Mapping[str, Any]) -> None:
    """Take verl's other keys out of `config`, or refuse them."""
    ignored, values = [], OmegaConf.to_container(config)
    assert isinstance(values, dict)
    keys = [*dict(leaves(known)), *NO_EFFECT, *ALLOWED_VALUES, *ALIASES]
    sections = {key.rpartition(".")[0] for key in keys} | {""}
    for key, value in unknown_keys({str(name): item for name, item in values.items()}, known):
        section = key.rpartition(".")[0]
        allowed = next((values for pattern, values in ALLOWED_VALUES.items() if fnmatchcase(key, pattern)), None)
        if alias := alias_of(key):
            if value is not None:
                OmegaConf.update(config, alias, value, force_add=True)
        elif allowed is not None and value not in allowed:
            raise ConfigError(key, f"the reference lacks this, and {value!r} would change the result. Remove the key.")
        elif allowed is not None or _has_no_effect(key, sections):
            ignored.append(key)
        elif section and OmegaConf.select(config, f"{section}._target_", default="rlref.").partition(".")[0] != "rlref":
            continue  # A user's subclass may have keys of its own.
        else:
            beside = IDLE_SECTIONS.get(next((name for name in key.split(".") if name in IDLE_SECTIONS), ""), ())
            near = [name.replace("*", section.rpartition(".")[0]) for name in keys]
            near += [f"{section}.{name}" for name in beside]
            raise ConfigError(key, f"the reference has no such key. {suggest(key, near, list_all=False)}")
        _remove(config, key.split("."), known)
    if ignored:
        logger.warning("These keys have no effect in the reference: %s", ", ".join(ignored))


def _remove(node: Any, path: list[str], known: Mapping[str, Any]) -> None:
    """The outermost part of `path` that the schema lacks."""
    if path[0] in known:
        _remove(node[path[0]], path[1:], known[path[0]])
    else:
        with open_dict(node):
            node.pop(path[0], None)
