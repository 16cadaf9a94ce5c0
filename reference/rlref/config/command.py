"""From a command line to a config, and from a user's mistake to one clear message."""

import argparse
import logging
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlref.config.schema import PPOConfig, SFTConfig
from rlref.config.section import defaults
from rlref.errors import UsageError, first_line

# Under verl's names, so that a user's YAML file can start with `defaults: [ppo_trainer, _self_]`.
SCHEMAS = {"ppo_trainer": PPOConfig, "sft_trainer_engine": SFTConfig}


def load_config(name: str, overrides: Sequence[str] = (), config_dir: str | None = None) -> DictConfig:
    """Compose the built-in config `name`, or the YAML file of that name in `config_dir`, with Hydra's overrides."""
    for schema_name, schema in SCHEMAS.items():
        ConfigStore.instance().store(schema_name, defaults(schema))
    # Hydra lets every key in. The schema then refuses unknown ones, and unlike Hydra it can name the nearest.
    forced = [re.sub(r"^\+{0,2}(?=\w+\.[^=]*=)", "++", override) for override in overrides]
    start = (
        hydra.initialize_config_dir(str(Path(config_dir).expanduser().resolve()), version_base=None)
        if config_dir
        else hydra.initialize(None, version_base=None)
    )
    try:
        with start:
            config = hydra.compose(name, forced)
        OmegaConf.resolve(config)
    except OverrideParseException as error:
        raise UsageError(
            f"cannot read {error.override.lstrip('+')!r}. Write key=value, and put a value with commas, brackets or "
            "braces in quotes that reach Python, as in \"key='a,b'\"."
        ) from error
    except MissingConfigException as error:
        raise UsageError(f"{first_line(error)} Check --config-path and --config-name.") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        raise UsageError(f"cannot compose {name}: {' '.join(str(error).split())}") from error
    return config


def run_command(schema_name: str, run: Callable[[DictConfig], None]) -> None:
    """Call `run` with the config that the command line describes."""
    parser = argparse.ArgumentParser(epilog="Add --cfg job to list every key with its value.")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config-path", "--config-dir", "-cp", "-cd", help="a folder with a YAML config of your own")
    parser.add_argument("--config-name", "-cn", default=schema_name, help="the name of that file")
    parser.add_argument("--cfg", choices=["job"], help="print the config and stop")
    arguments = parser.parse_intermixed_args()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("rlref").setLevel(logging.INFO)
    try:
        config = load_config(arguments.config_name, arguments.overrides, arguments.config_path)
        if arguments.cfg:
            print(OmegaConf.to_yaml(config), end="")
        else:
            run(config)
    except UsageError as error:
        sys.exit("error: " + re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(error)))
    except KeyboardInterrupt:
        sys.exit(130)
