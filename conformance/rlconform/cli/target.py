"""The flags that say what is judged, which several commands share."""

import argparse
import re
import shutil
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

from rlconform.engine.selection import check_selection, nearest
from rlconform.errors import UsageError
from rlconform.protocol.offers import Method
from rlconform.protocol.secrets import redacted, remember, secrets_in
from rlconform.stacks import BACKENDS
from rlconform.testing.options import Options
from rlconform.testing.own import is_hub_id, read_file, template_files

ENTRYPOINT = re.compile(r"(\w[\w.-]*|(?!/)[^:]+\.py)(:\w+)?")


def add_rule_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rules", action="append", metavar="FILE", help="also load the rules and laws in this Python file"
    )


def add_stack(parser: argparse.ArgumentParser, default_backend: str) -> None:
    choices = f"{', '.join(BACKENDS)} or ADAPTER.py"
    parser.add_argument("--backend", metavar="NAME", help=f"{choices} (default: {default_backend})")
    parser.add_argument("--python", metavar="EXE", help="the interpreter that has the stack (default: this one)")
    parser.add_argument("--oracle-python", metavar="EXE", help="the interpreter for the oracles (default: --python)")
    parser.add_argument("--source", metavar="DIR", help="a checkout to put first on the backend's path")
    parser.add_argument(
        "--own", action="append", choices=get_args(Method), help="hold what you changed only to the general laws"
    )
    parser.add_argument("--device", choices=["cpu", "cuda", "npu", "sim"], help="sim is simulated (default: cpu)")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for one request (default: 120)")
    parser.add_argument("--no-sandbox", action="store_true", help="run a script though nothing guards your files")


def add_target(parser: argparse.ArgumentParser) -> None:
    add_stack(parser, default_backend="reference, or verl with --entrypoint")
    parser.add_argument("--entrypoint", metavar="MODULE", help="a project's own trainer, in the place of verl's")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="a key without which verl takes no step")
    parser.add_argument("--model", metavar="DIR_OR_HUB_ID", help="check your own checkpoint's tokenizer and template")
    parser.add_argument("--templates", metavar="DIR", help="check a folder of chat templates, each a .jinja file")
    parser.add_argument("--recipe", action="append", metavar="SCRIPT", help="check your own launch script")
    parser.add_argument(
        "--external-lib", action="append", metavar="FILE", help="check the estimators and losses that it registers"
    )
    parser.add_argument("--network", action="store_true", help="let the stack reach the host's network")
    add_rule_files(parser)


def options_from(arguments: argparse.Namespace) -> Options:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Options)}
    values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in given.items() if v is not None}
    options = Options(**{"backend": "verl", **values} if "entrypoint" in values else values)
    if options.entrypoint is not None:
        options = replace(options, source=options.source or ".")
    remember(secrets_in(options.set))
    for setting in options.set:
        if not re.match(r"\+*\w[\w.]*=", setting) or options.backend in set(BACKENDS) - {"verl"}:
            raise UsageError(f"--set {redacted(setting)}: it takes a key of verl's config, = and a value.")
    if options.upstream is not None and options.against != "auto":
        raise UsageError("--upstream says where --against auto looks. Add that flag.")
    if options.entrypoint is not None and not ENTRYPOINT.fullmatch(options.entrypoint):
        raise UsageError(f"--entrypoint {options.entrypoint}: give what follows `python -m`, or a file in --source.")
    if options.backend not in BACKENDS and not (options.backend.endswith(".py") and Path(options.backend).is_file()):
        hint = nearest(options.backend, BACKENDS) or f" Choose {', '.join(BACKENDS)}, or an adapter's .py file."
        raise UsageError(f"--backend {options.backend}: no such backend or file.{hint}")
    for flag, python in (("--python", options.python), ("--oracle-python", options.oracle_python)):
        if python is not None and not shutil.which(python):
            raise UsageError(f"{flag} {python}: not a program. Name an interpreter, such as .venv/bin/python.")
    if options.against == "":  # As from a failed $(git merge-base ...).
        raise UsageError("--against is empty. Name auto, a git revision of --source, a folder, or verl==0.7.0.")
    if options.source is not None and not Path(options.source).is_dir():
        raise UsageError(f"--source {options.source}: not a folder. Name the root of the stack's checkout.")
    templates = template_files(options.templates) if options.templates is not None else None
    if templates == {}:
        raise UsageError(f"--templates {options.templates}: not a folder that holds .jinja files.")
    if options.model is not None and not Path(options.model, "config.json").is_file() and not is_hub_id(options.model):
        raise UsageError(f"--model {options.model}: not a folder with a config.json, nor a Hub id such as org/name.")
    for file in (*map(Path, options.recipe + options.external_lib), *(templates or {}).values()):
        read_file(file)
    if not options.timeout > 0:
        raise UsageError(f"--timeout {options.timeout:g}: give a number of seconds above 0.")
    if "budget" in values and not (options.sweeps and options.budget >= 0):
        raise UsageError(f"--budget {options.budget:g}: it takes minutes, from 0 on, and is for --tier sweep.")
    if options.jobs is not None and options.jobs < 1:
        raise UsageError(f"--jobs {options.jobs}: give a number from 1 on.")
    check_selection(options)
    return options
