"""A scripted inference server for one conversation at a time, beneath verl's own client."""

import types
from collections.abc import Mapping
from typing import Any

from rlconform.protocol.tokens import Sampled


class ScriptedServer:
    token_output: Any  # The class of an answer. In verl 0.5 there is none.

    def __init__(self, samples: list[Sampled], interruptions: list[int] | None, routing: bool) -> None:
        self.samples, self.interruptions, self.routing = samples, interruptions, routing
        self.generate = types.SimpleNamespace(remote=self._generate)
        self.restart()

    def restart(self) -> None:
        self.seen: list[list[int]] = []
        self._pending = list(self.interruptions or ())
        self._turn = self._said = self.total = self._version = 0  # `_said` counts the turn's tokens, `total` all.

    async def _generate(self, *, prompt_ids: list[int], sampling_params: Mapping[str, Any], **_: Any) -> Any:
        """As an engine does, it stops at the request's `max_tokens`."""
        import numpy

        self.seen.append(list(prompt_ids))
        sample = self.samples[self._turn]
        count = len(sample["ids"]) - self._said
        count = min(count, sampling_params.get("max_tokens", sampling_params.get("max_new_tokens", count)))
        interrupted = bool(self._pending) and self._pending[0] < self.total + count
        if interrupted:
            count = self._pending.pop(0) - self.total
        ids, log_probs = (values[self._said : self._said + count] for values in (sample["ids"], sample["log_probs"]))
        answer: dict[str, Any] = {
            "token_ids": ids,
            "log_probs": log_probs if sampling_params.get("logprobs") and ids else None,
            "stop_reason": "aborted" if interrupted else "completed",
            "extra_fields": {"global_steps": self._version},
        }
        if self.routing and ids:  # [tokens, layers, experts]. The last token has not been through the model.
            answer["routed_experts"] = numpy.array([*prompt_ids, *ids[:-1]], dtype=numpy.int32)[:, None, None]
        self.total += count
        if interrupted:
            self._said, self._version = self._said + count, self._version + 1
        else:
            self._said, self._turn = 0, self._turn + 1
        return self.token_output(**answer) if self.token_output else ids
