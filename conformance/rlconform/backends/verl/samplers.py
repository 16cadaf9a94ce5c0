"""Scripted samples, in the three forms in which verl's generations take them from an inference engine."""

import asyncio
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rlconform.oracles.media import with_pictures
from rlconform.protocol import NotAdapted

NEEDS_A_LOOP = "the adapter drives a vision model's update only through verl's agent loop"
VERSIONS = dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), 0)  # Of the weights that sampled.


@dataclass
class Episode:
    prompt: list[int]
    response: list[int]
    mask: list[int]
    score: float | None = None  # None leaves it to the stack's reward function.
    log_probs: list[float] | None = None
    images: list[Any] = field(default_factory=list)
    reward_parts: dict[str, Any] = field(default_factory=dict)


@dataclass
class Script:
    """What the stand-ins of the current run follow. The stack creates them itself, by their names."""

    sample: Callable[[list[int], Mapping[str, Any]], Episode]  # From a prompt's ids and the sampler's settings.
    token_output: Any  # The class of a server's answer.
    batch_type: Any
    prompts_per_step: int
    gives_masks: bool
    names_experts: bool = False
    asked_the_server: bool = False  # Then a loop of the stack's own has made the rows, of an episode's response alone.

    current: ClassVar["Script"]  # Only while that run lasts.


class _Idle:
    """Waking, sleeping and loading weights do nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name, name=name, obj=self)
        return lambda *_, **__: asyncio.sleep(0)


class Server(_Idle):
    """A replica of an inference server, and the handle on it."""

    def __init__(self, replica_rank: int = 0, **_: Any) -> None:
        self.replica_rank = replica_rank
        self._server_address = self.server_address = f"scripted-{replica_rank}"
        self._server_handle = self.server_handle = self
        self.generate = types.SimpleNamespace(remote=self._generate)

    async def _generate(self, *, prompt_ids: list[int], sampling_params: Mapping[str, Any], **_: Any) -> Any:
        import numpy

        script = Script.current
        episode, script.asked_the_server = script.sample(prompt_ids, sampling_params), True
        log_probs = episode.log_probs if sampling_params.get("logprobs") else None
        if not script.token_output:
            return episode.response
        # A project's own answer may have more of vLLM's fields. The fixtures' first 256 tokens are bytes.
        text = bytes(token for token in episode.response if token < 256).decode(errors="replace")
        more = {"text": text, "finish_reason": "stop", "finished": True, "extra_fields": VERSIONS}
        if script.names_experts:  # Two in each of two layers, for each token that has been through the model.
            more["routed_experts"] = numpy.tile([0, 1], (len(prompt_ids) + len(episode.response) - 1, 2, 1))
        return script.token_output(token_ids=episode.response, log_probs=log_probs, **more)


class WholeEpisodes:
    """An agent loop that gives the script's prompt, mask and score too."""

    def __init__(self, **_: Any) -> None:
        pass

    async def run(self, sampling_params: Mapping[str, Any], raw_prompt: Any, **_: Any) -> Any:
        from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

        episode = Script.current.sample(list(str(list(raw_prompt)).encode()), sampling_params)
        return AgentLoopOutput(
            prompt_ids=episode.prompt,
            response_ids=episode.response,
            response_mask=episode.mask,
            response_logprobs=[0.0] * len(episode.response) if sampling_params.get("logprobs") else None,
            multi_modal_data={"images": with_pictures(episode.images)} if episode.images else {},
            reward_score=episode.score,
            num_turns=2,
            metrics={},
            extra_fields={"reward_extra_info": episode.reward_parts, **VERSIONS},
        )


class Engine(_Idle):
    """An engine inside the actor's worker, which answers a whole padded batch."""

    def __init__(self, config: Any = None, model_config: Any = None, **_: Any) -> None:
        self.config, self.model_config = config, model_config

    def generate_sequences(self, prompts: Any, **_: Any) -> Any:
        script, about = Script.current, prompts.meta_info
        training = about.get("do_sample", True) and not about.get("validate")
        # Up to verl 0.4 the engine repeats each prompt. Later the trainer does.
        repeats = self.config.get("n", 1) if training and len(prompts) == script.prompts_per_step else 1
        rows = [row for row in range(len(prompts)) for _ in range(repeats)]
        ids, present = prompts.batch["input_ids"], prompts.batch["attention_mask"].bool()
        settings = {"temperature": self.config.temperature if training else 0.0}
        episodes = [script.sample(ids[row][present[row]].tolist(), settings) for row in rows]
        if prompts.batch["position_ids"].dim() > 2 or any(episode.images for episode in episodes):
            raise NotAdapted(NEEDS_A_LOOP)
        width = max(ids.shape[1], *(len(episode.prompt) for episode in episodes))
        tensors = padded(episodes, width, self.config.response_length, self.model_config.tokenizer.pad_token_id)
        if not script.gives_masks:
            del tensors["response_mask"]
        if not self.config.get("calculate_log_probs"):
            del tensors["rollout_log_probs"]
        others = {key: column[rows] for key, column in prompts.non_tensor_batch.items() if key != "raw_prompt_ids"}
        return script.batch_type.from_dict({key: value.to(ids.device) for key, value in tensors.items()}, others)


class Resharding:
    """In place of what moves the actor's weights and a batch to such an engine, up to verl 0.5."""

    timing: ClassVar[dict[str, float]] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        pass

    def preprocess_data(self, data: Any) -> Any:
        return data

    postprocess_data = preprocess_data


def padded(episodes: list[Episode], prompt_width: int, response_width: int, pad: int) -> dict[str, Any]:
    """verl's layout: prompts padded on the left, and responses on the right."""
    import torch

    def left(rows: Any, filler: int) -> Any:
        return torch.tensor([[filler] * (prompt_width - len(row)) + row for row in rows])

    def right(rows: Any, filler: float) -> Any:
        return torch.tensor([row + [filler] * (response_width - len(row)) for row in rows])

    prompts, responses = [e.prompt for e in episodes], [e.response for e in episodes]
    ids = left(prompts, pad), right(responses, pad)
    present = torch.cat([left(([1] * len(p) for p in prompts), 0), right(([1] * len(r) for r in responses), 0)], 1)
    tensors = {
        "prompts": ids[0],
        "responses": ids[1],
        "input_ids": torch.cat(ids, 1),
        "attention_mask": present,
        "position_ids": (present.cumsum(1) - 1).clamp(min=0),
        "response_mask": right((e.mask for e in episodes), 0),
        "rollout_log_probs": right((e.log_probs or [] for e in episodes), 0.0),
    }
    if episodes[0].score is not None:
        tensors["rm_scores"] = right(([0.0] * (len(e.response) - 1) + [e.score] for e in episodes), 0.0)
    return tensors
