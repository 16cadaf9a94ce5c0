"""From a command line to a config, and from a user's mistake to one clear message."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlref.config.schema import PPO_LINKS, PPOConfig, SFTConfig
from rlref.config.section import defaults
from rlref.config.verl_keys import settle_verl_keys
from rlref.errors import UsageError, first_line, plain_errors
from rlref.secrets import without_secrets

# Under verl's names, so that a user's YAML file can start with `defaults: [ppo_trainer, _self_]`.
SCHEMAS = {"ppo_trainer": (PPOConfig, PPO_LINKS), "sft_trainer_engine": (SFTConfig, {})}


def load_config(
    name: str, overrides: Sequence[str] = (), config_dir: str | None = None, schema: str | None = None
) -> DictConfig:
    """Compose the built-in config `name`, or the YAML file of that name in `config_dir`, with Hydra's overrides.

    Keys that the file lacks have the defaults of the built-in config `schema`, whether or not the file names it.
    """
    nodes = {}
    for schema_name, (kind, links) in SCHEMAS.items():
        node = nodes[schema_name] = OmegaConf.create(defaults(kind))
        for key, leader in links.items():
            OmegaConf.update(node, key, f"${{{leader}}}")
        ConfigStore.instance().store(schema_name, node)
    # Hydra lets every key in. The schema then refuses unknown ones, and unlike Hydra it can name the nearest.
    forced = [re.sub(r"^\+{0,2}(?=\w[^=]*=)", "++", override) for override in overrides]
    # Of verl's config groups, `engine=fsdp` and `optim=fsdp` name sections of ours.
    forced = [word for word in forced if not re.match(r"\+\+(engine|optim)=\w+$|\+\+hydra\.(?!searchpath)", word)]
    start = (
        hydra.initialize_config_dir(str(Path(config_dir).expanduser().resolve()), version_base=None)
        if config_dir
        else hydra.initialize(None, version_base=None)
    )
    try:
        with start:
            config = hydra.compose(name, forced)
        schema = schema if name not in SCHEMAS else name
        schema = schema or ("ppo_trainer" if {"actor_rollout_ref", "algorithm"} & set(config) else "sft_trainer_engine")
        if config_dir:
            own = _without_verls_classes(OmegaConf.to_container(config))
            config = cast(DictConfig, OmegaConf.merge(nodes[schema], own))
        OmegaConf.resolve(config)
        without_secrets(OmegaConf.to_container(config))  # From here on, no message shows them.
    except OverrideParseException as error:
        raise UsageError(
            f"cannot read {error.override.lstrip('+')!r}. Write key=value, and put a value with commas, brackets or "
            "braces in quotes that reach Python, as in \"key='a,b'\"."
        ) from error
    except MissingConfigException as error:
        raise UsageError(f"{first_line(error)} Check --config-path and --config-name.") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UsageError(f"cannot compose {name}: {' '.join(str(error).split())}") from error
    settle_verl_keys(config, defaults(SCHEMAS[schema][0]))
    if missing := OmegaConf.missing_keys(config):
        raise UsageError(f"{min(missing)} has no value in {name}. A saved config holds no secret: set it again.")
    return config


def _without_verls_classes(values: Any) -> Any:
    """In a config that verl wrote, each section names its dataclass."""
    if not isinstance(values, dict):
        return values
    theirs = str(values.get("_target_")).startswith("verl.")
    return {key: _without_verls_classes(item) for key, item in values.items() if key != "_target_" or not theirs}


def run_command(schema_name: str, run: Callable[[DictConfig], None]) -> None:
    """Call `run` with the config that the command line describes."""
    parser = argparse.ArgumentParser(epilog="Add --cfg job to list every key with its value.")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config-path", "--config-dir", "-cp", "-cd", help="a folder with a YAML config of your own")
    parser.add_argument("--config-name", "-cn", default=schema_name, help="the name of that file")
    parser.add_argument("--cfg", choices=["job"], help="print the config and stop")
    arguments = parser.parse_intermixed_args()
    with plain_errors():
        config = load_config(arguments.config_name, arguments.overrides, arguments.config_path, schema_name)
        if arguments.cfg:
            print(OmegaConf.to_yaml(without_secrets(OmegaConf.to_container(config))), end="")
        else:
            run(config)
