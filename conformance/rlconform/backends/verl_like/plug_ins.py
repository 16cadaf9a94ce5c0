"""The plainest plug-in for each point that a stack's config has: a subclass that adds nothing, or an empty module."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rlconform.backends.verl_like.checkout import Checkout
from rlconform.protocol import Unsupported
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import MODEL, ROLLOUT


class Point(NamedTuple):
    base: str  # The stack's class, after its module if several have its name.
    keys: Settings  # They name its `file`, its `module`, and the class `Mine` in that.
    trainers: tuple[str, ...] = ("v0", "v1")


def _by_path(section: str) -> Settings:
    return {f"{section}.path": "{file}", f"{section}.name": "Mine"}


MANAGER = {"source": "importlib", "name": "Mine", "module.path": "{file}"}
POINTS = {
    "dataset": Point("RLHFDataset", _by_path("data.custom_cls")),
    "sft-dataset": Point("MultiTurnSFTDataset", _by_path("data.custom_cls"), ("sft",)),
    "model-config": Point("HFModelConfig", {f"{MODEL}._target_": "{module}.Mine"}),
    "library": Point("", {f"{MODEL}.external_lib": "{module}"}),
    "sft-library": Point("", {"model.external_lib": "{module}"}, ("sft",)),
    "reward-manager": Point(
        "verl.experimental.reward_loop.reward_manager.naive:NaiveRewardManager",
        {f"reward.reward_manager.{key}": value for key, value in MANAGER.items()},
    ),
    "loop-manager": Point("AgentLoopManager", {f"{ROLLOUT}.agent.agent_loop_manager_class": "{module}.Mine"}, ("v0",)),
    "v1-loop-manager": Point(
        "AgentLoopManagerTQ", {f"{ROLLOUT}.agent.agent_loop_manager_class": "{module}.Mine"}, ("v1",)
    ),
    "sync-manager": Point("CheckpointEngineManager", {f"{ROLLOUT}.checkpoint_manager_class": "{module}.Mine"}, ("v0",)),
    "sync-backend": Point("", {f"{ROLLOUT}.checkpoint_engine.custom_backend_module": "{module}"}),
    "replay-buffer": Point("ReplayBuffer", _by_path("trainer.v1.sampler.custom_sampler"), ("v1",)),
    "save-callback": Point(
        "CheckpointCallback", {"trainer.checkpoint_callback_class": "{module}.Mine", "trainer.save_freq": 1}
    ),
}


def _base_of(stack: Checkout, point: Point) -> Any:
    module, _, name = point.base.rpartition(":")
    return getattr(stack.public(module), name) if module else stack.public(name) if name else object


def plug_ins_of(stack: Checkout, entrypoint: str) -> Iterator[str]:
    for name, point in POINTS.items():
        with suppress(Unsupported, ImportError):
            has_keys = entrypoint in point.trainers and all(stack.declares(entrypoint, key) for key in point.keys)
            yield from [name] if has_keys and _base_of(stack, point) else []


def plug_in_keys(stack: Checkout, entrypoint: str, names: Sequence[str]) -> Settings:
    keys = Settings()
    for name in names:
        if name not in plug_ins_of(stack, entrypoint):
            raise Unsupported(f"the stack has no place for a user's {name}")
        file, point = Path(f"users_{name.replace('-', '_')}.py").absolute(), POINTS[name]
        base = _base_of(stack, point)
        file.write_text(f"from {base.__module__} import {base.__name__}\nclass Mine({base.__name__}): pass\n")
        sys.path.append(str(file.parent))
        places = {"file": file, "module": file.stem}
        keys |= {key: value.format(**places) if isinstance(value, str) else value for key, value in point.keys.items()}
    return keys
