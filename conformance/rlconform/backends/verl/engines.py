"""What verl's server classes ask of vLLM and SGLang, up to a stand-in that only records it."""

import asyncio
import dataclasses
import importlib.metadata
import itertools
import json
import os
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal
from unittest import mock

from rlconform.backends.intercept import Stop, arguments_for
from rlconform.backends.verl.checkout import VerlCheckout
from rlconform.backends.verl.entrypoints import VerlPart
from rlconform.backends.verl_like.checkout import model_keys
from rlconform.protocol import NotAdapted
from rlconform.protocol.jobs import EngineCalls
from rlconform.protocol.request import Settings
from rlconform.resources import LLAMA
from rlconform.standins import StandIn, imports
from rlconform.standins.actors import RAY, in_process, ray_in_process

PASSES_BLAME = True

RECORDERS = StandIn("engine modules", "a vLLM and an SGLang that only record their arguments")
SERVERS = {"vllm": "vLLMHttpServer", "sglang": "SGLangHttpServer"}
VERSIONS = {"vllm": "0.22.0", "sglang": "0.5.12"}  # That the stand-ins claim.
# vLLM's switches that are on, or that it decides itself, unless it is told otherwise.
ON_BY_DEFAULT = ("enable_prefix_caching", "enable_chunked_prefill")


def _record(**arguments: Any) -> None:
    raise Stop(arguments)


def _parse(args: list[str]) -> None:
    """vLLM's command line: `serve`, the model, and flags. It takes a list as several words, and never as JSON."""
    arguments: dict[str, Any] = {"model": args[1]}
    for place, flag in ((place, word) for place, word in enumerate(args) if word.startswith("--")):
        name = flag.removeprefix("--").replace("-", "_")
        values = list(map(_value_of, itertools.takewhile(lambda word: not word.startswith("--"), args[place + 1 :])))
        if flag.startswith("--no-"):
            arguments[name.removeprefix("no_")] = False
        else:
            arguments[name] = values if values[1:] else next(iter(values), True)
    raise Stop(arguments)


def _value_of(word: str) -> Any:
    with suppress(ValueError):
        return word if word.startswith("[") else json.loads(word)
    return word


class Package(types.ModuleType):
    """Any module of an engine. Whatever is not named here can be imported, subclassed and patched."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        switches = [(switch, bool | None, None) for switch in ON_BY_DEFAULT]
        parser = type("Parser", (mock.MagicMock,), {"parse_args": staticmethod(_parse)})
        vars(self).update(
            __version__=VERSIONS[name],
            SamplingParams=_record,
            GenerateReqInput=_record,
            ServerArgs=dataclasses.make_dataclass(
                "ServerArgs", [], namespace={"__init__": staticmethod(_record)}, init=False
            ),
            AsyncEngineArgs=dataclasses.make_dataclass("AsyncEngineArgs", switches),
            FlexibleArgumentParser=parser,
            MaxLoRARanks=Literal[1, 8, 16, 32, 64, 128, 256, 320, 512],
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})


class _Anything(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})

    def __call__(cls, *_: Any, **__: Any) -> Any:
        return mock.MagicMock()


@contextmanager
def installed(engine: str) -> Iterator[None]:
    version = importlib.metadata.version
    with (
        RECORDERS.patch_items(imports.MODULES, {engine: Package(engine)}),
        RECORDERS.patch(importlib.metadata, version=lambda name: VERSIONS.get(name) or version(name)),
        RECORDERS.patch_items(os.environ, {}),
    ):
        yield


class Engines(VerlPart):
    def call_engine(
        self, engine: str, model: str, config: Settings, prompt_length: int, sampling: Settings, replica: int = 0
    ) -> EngineCalls:
        def plain() -> None:
            self.call_engine(engine, LLAMA, {}, 1, {})

        with (
            self.stack.require_control_passes(f"the start of its {engine} server", plain),
            installed(engine),
            ray_in_process(),
        ):
            server = self._server(engine, model_keys("v0", {"path": model}) | config, replica)
            generate = {"prompt_ids": [48] * prompt_length, "sampling_params": dict(sampling), "request_id": "0"}
            launch, request = _asked(server.launch_server()), _asked(server.generate(**generate))
        return {
            "launch": json.loads(json.dumps(launch, default=str)),
            "request": request.get("sampling_params", request),
        }

    def _server(self, engine: str, values: Settings, replica: int) -> Any:
        server_class = self.stack.once(
            SERVERS[engine], lambda: import_with_the_stand_in(self.stack, SERVERS[engine], engine)
        )
        config = self.stack.config("v0", values | {"actor_rollout_ref.rollout.name": engine}).actor_rollout_ref
        place: Settings = {"replica_rank": replica, "node_rank": 0, "gpus_per_node": 8, "nnodes": 1, "base_gpu_id": 0}
        place |= {
            "workers": [None] * 8,
            "cuda_visible_devices": "0",
            "rollout_mode": self.stack.public("RolloutMode").HYBRID,
        }
        arguments = arguments_for(
            server_class, {"config": config.rollout, "model_config": config.model, **place}, "call_engine"
        )
        with RAY.patch_items(server_class.__init__.__globals__, {"get_free_port": lambda *_, **__: (0, None)}):
            return server_class(**arguments)


def import_with_the_stand_in(stack: VerlCheckout, name: str, engine: str) -> Any:
    """While it is `installed`. No other operation may find the modules that were imported with it."""
    before = set(sys.modules)
    try:
        return in_process(stack.public(name))
    except Exception as error:
        raise NotAdapted(f"the stack needs more of {engine} than its stand-in has: {error!r}") from error
    finally:
        for module in set(sys.modules) - before:
            if module.startswith(f"{stack.package}.") and engine in module:
                del sys.modules[module]


def _asked(call: Any) -> Settings:
    try:
        asyncio.run(call)
    except Stop as stop:
        return stop.args[0]
    raise NotAdapted("the stack's server does not call its engine where the stand-in waits")
