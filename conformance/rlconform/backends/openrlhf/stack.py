"""OpenRLHF's command line, which is its config."""

import argparse
import ast
import functools
import importlib
import sys
from pathlib import Path
from typing import Any

from rlconform.adapting.adapter import Adapter, stack_call
from rlconform.protocol import Unsupported
from rlconform.protocol.request import Settings
from rlconform.standins import tap

LOSSES = {"vanilla": "ppo", "gspo": "gspo"}
SCRIPTS = {"rl": "train_ppo_ray", "sft": "train_sft"}
ONE_DEVICE = {
    "actor.num_gpus_per_node": 1,
    "vllm.num_engines": 1,
    "reward.remote_url": "reward.py",
    "rollout.n_samples_per_prompt": 2,
}


class Configs(Adapter):
    def _parse(self, script: str, flags: Settings) -> dict[str, Any]:
        """Run its script up to the call of `train`, for its `parser` and its validated `args`."""
        command = []
        for name, value in flags.items():
            if value is not None and value is not False:
                command += [f"--{name}", *map(str, [] if value is True else value if type(value) is list else [value])]
        with tap(sys, argv=["openrlhf", *command]), stack_call():
            module = importlib.import_module(f"{self.package}.cli.{SCRIPTS[script]}")
            names = vars(module) | {"train": lambda _: None}
            exec(_main_block(str(module.__file__)), names)
        return names

    def arguments(self, flags: Settings, script: str = "rl") -> Any:
        return self._parse(script, ONE_DEVICE | flags if script == "rl" else flags)["args"]

    def flag(self, name: str) -> argparse.Action:
        return self._parse("rl", ONE_DEVICE)["parser"]._option_string_actions[f"--{name}"]

    def choices(self, name: str) -> list[str]:
        return list(self.flag(name).choices or ())

    def strategy(self, flags: Settings, script: str = "rl") -> Any:
        from openrlhf.utils import get_strategy

        return get_strategy(self.arguments(flags, script))


@functools.cache
def _main_block(file: str) -> Any:
    blocks = [node for node in ast.parse(Path(file).read_bytes()).body if isinstance(node, ast.If)]
    return compile(ast.Module(blocks[-1].body, []), file, "exec")


def loss_flags(name: str, mode: str, options: Settings, weighted: bool) -> Settings:
    if weighted and name == "gspo":
        raise Unsupported("OpenRLHF's GSPO takes its ratio to the sampler, in place of importance weights")
    clips = [options.get(f"clip_ratio_{side}") for side in ("low", "high")]
    flags = {
        "actor.policy_loss_type": LOSSES.get(name, name),
        "actor.loss_agg_mode": mode,
        "actor.eps_clip": options.get("clip_ratio"),
        "actor.eps_clip_low_high": clips if all(clips) else None,
        "actor.dual_clip": options.get("clip_ratio_c", 3.0) if name == "vanilla" else None,
    }
    correction = {"level": "token", "mode": "clip", "threshold": 10.0} if weighted else {}
    return flags | {f"algo.advantage.is_correction_{key}": value for key, value in correction.items()}


def experience_of(prompt: list[int], response: list[int], mask: list[int], **others: Any) -> Any:
    """As its generator makes it of an agent's output. Its tensors cover each token but the first."""
    from openrlhf.trainer.ppo_utils.samples_generator import SamplesGenerator

    ranges = [(place, place + 1) for place, bit in enumerate(mask, len(prompt)) if bit]
    output = {"observation_tokens": prompt + response, "action_ranges": ranges, "rollout_log_probs": None}
    return SamplesGenerator._process_response_into_experience(None, output | {"prompt": "", "label": ""} | others)
