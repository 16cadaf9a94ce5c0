"""The real engines on which a stack can be judged, and the operations that only they have."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from rlconform.protocol.request import Request, Settings
from rlconform.protocol.training import Teacher


@dataclass(frozen=True)
class Engine:
    title: str
    distribution: str
    releases: tuple[str, ...]  # Those that the stand-ins for its kernels were tried with.
    requirements: str  # For pip.

    def absent_from(self, python: str) -> str:
        return (
            f"{python} has no {self.title}. Install {self.requirements} there, or name another interpreter with "
            "--python. docs/engines.md says how to do that without a GPU."
        )

    def is_tried(self, version: str) -> bool:
        return ".".join(version.split(".")[:2]) in self.releases


ENGINES = {
    "vllm": Engine("vLLM", "vllm", ("0.20", "0.24"), "vllm==0.24.0"),
    "megatron": Engine("Megatron", "megatron-core", ("0.16", "0.18"), "megatron-core==0.18.0 megatron-bridge==0.5.1"),
}


@dataclass(frozen=True, kw_only=True)
class TryEngines(Request[None]):
    """Run each engine on a checkpoint, without the stack."""

    engines: list[str]
    model: str


class _Action(TypedDict):
    do: Literal["ask", "begin", "send", "abort", "abort-last", "resume", "sleep", "wake"]


class Action(_Action, total=False):
    """Three make a request: `ask` waits for its answer, `begin` for its first token, and `send` for nothing."""

    prompt: list[int]
    settings: Settings


class Served(TypedDict):
    ids: list[int]
    log_probs: list[float]
    aborted: bool
    cached: int  # How many of the prompt's tokens came from the prefix cache.
    likeliest: Teacher | None  # If the request has `prompt_logprobs`.


@dataclass(frozen=True, kw_only=True)
class Serve(Request[list[Served]]):
    """Start the stack's inference server on a checkpoint, and take the actions in turn. Each request has an answer."""

    engines: list[str]
    model: str
    config: Settings
    actions: list[Action]
