"""verl's own replica, server, client and weight transfer, around the real vLLM."""

import asyncio
import types
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

from rlconform.backends.journal import Journal
from rlconform.backends.keys import under
from rlconform.backends.verl.checkout import VerlCheckout
from rlconform.backends.verl.cluster import Cluster, WorkerGroup
from rlconform.backends.verl.runs import Runs
from rlconform.backends.verl.sync import ADAPTER, not_waiting_in_vain
from rlconform.backends.verl_like.checkout import model_keys
from rlconform.protocol import Unsupported
from rlconform.protocol.engines import Action, Served
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ROLLOUT
from rlconform.standins import StandIn, tap
from rlconform.standins.actors import ray_in_process

PASSES_BLAME = True

CUDA_IPC = StandIn("CUDA IPC", "shared memory, through which the trainer and vLLM see one tensor")
SEEDS = StandIn("seeded samples", "a request to vLLM that has no seed gets one, so that its timing changes nothing")
ACTIONS = {
    "abort": "abort_all_requests",
    "abort-last": "abort_request",
    "resume": "resume_generation",
    "sleep": "sleep",
    "wake": "wake_up",
}
SMALL = {
    "name": "vllm",
    "enforce_eager": True,
    "tensor_model_parallel_size": 1,
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    "checkpoint_engine.update_weights_bucket_megabytes": 4,
}


def vllm_keys(stack: VerlCheckout, entrypoint: str) -> Settings:
    """An accelerator's kernels take no float32."""
    return stack.optional_keys(
        entrypoint, under(ROLLOUT, SMALL | {"dtype": "float32" if stack.device == "cpu" else "bfloat16"})
    )


def _shared(tensor: Any) -> tuple[Any, ...]:
    return ForkingPickler.loads, (bytes(ForkingPickler.dumps(tensor.detach())),)


def import_vllm_rollout(stack: VerlCheckout) -> None:
    stack.public("vLLMReplica")
    for module in (name for name in stack.code.texts if ".vllm_rollout." in name and stack.device == "cpu"):
        if stack.code.uses("reduce_tensor", module):
            CUDA_IPC.install(stack.public(module), reduce_tensor=_shared)


@contextmanager
def watching_vllm(stack: VerlCheckout, journal: Journal) -> Iterator[dict[str, Any]]:
    """The journal gets what vLLM itself answered, and the types of the weights that it was sent.

    Yields vLLM's latest output for each request that has had a token, by its id.
    """
    from vllm.v1.engine.async_llm import AsyncLLM

    adapter, sampling, asked = stack.public(ADAPTER).ServerAdapter, dict[str, Any](), Counter[str]()
    generate, call, update_weights = AsyncLLM.generate, AsyncLLM.collective_rpc, adapter.update_weights
    errors = list[Exception]()

    async def generate_and_note(engine: Any, prompt: Any, sampling_params: Any, **others: Any) -> AsyncIterator[Any]:
        if sampling_params.seed is None:
            SEEDS.use()
            asked[ids := str(prompt["prompt_token_ids"])] += 1
            sampling_params.seed = zlib.crc32(f"{ids} {asked[ids]}".encode())
        last = types.SimpleNamespace(outputs=[], request_id="")
        async for last in generate(engine, prompt, sampling_params, **others):
            sampling[last.request_id] = last
            yield last
        for sample in last.outputs:
            pairs = zip(sample.token_ids, sample.logprobs or (), strict=False)
            journal.answered(list(last.prompt_token_ids), list(sample.token_ids), [of[id].logprob for id, of in pairs])

    async def call_and_note(*args: Any, **kwargs: Any) -> Any:
        try:
            return await call(*args, **kwargs)
        except Exception as error:
            errors.append(error)
            raise

    def noted(weights: Any) -> Iterator[Any]:
        for name, tensor in weights:
            journal.sent_types.add(str(tensor.dtype))
            yield name, tensor

    def note_and_update(self: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        return update_weights(self, weights if hasattr(weights, "__aiter__") else noted(weights), *args, **kwargs)

    if stack.device != "cpu":
        journal.sent_types.add("torch.bfloat16")
    with (
        tap(AsyncLLM, generate=generate_and_note, collective_rpc=call_and_note),
        tap(adapter, update_weights=note_and_update),
        not_waiting_in_vain(errors),
    ):
        yield sampling


class Servers(Runs):
    def serve(self, engines: list[str], model: str, config: Settings, actions: list[Action]) -> list[Served]:
        """Through a replica that has no trainer beside it, and so reads the checkpoint itself."""
        keys = model_keys("v0", {"path": model}) | vllm_keys(self.stack, "v0") | {f"{ROLLOUT}.load_format": "auto"}
        section, journal = self.stack.config("v0", keys | config).actor_rollout_ref, Journal(None, None)
        with ray_in_process(), watching_vllm(self.stack, journal) as sampling:
            replica = self.stack.public("vLLMReplica")(0, section.rollout, section.model, gpus_per_node=1)
            replica.rollout_mode = self.stack.public("RolloutMode").COLOCATED
            replica.workers = WorkerGroup(Cluster(self.stack), "rollout", None).workers
            outputs = asyncio.run(self._act(replica, actions, sampling))
        return [_served(output, sampling.get(str(number))) for number, output in enumerate(outputs)]

    async def _act(self, replica: Any, actions: list[Action], sampling: dict[str, Any]) -> list[Any]:
        await replica.launch_servers()
        requests = list[Any]()
        for action in actions:
            name = str(len(requests))
            if "prompt" not in action:
                last = [str(len(requests) - 1)] if action["do"] == "abort-last" else []
                if not hasattr(replica, ACTIONS[action["do"]]):
                    raise Unsupported(f"the stack has no `{ACTIONS[action['do']]}`")
                await getattr(replica, ACTIONS[action["do"]])(*last)
                continue
            asked = {"prompt_ids": action["prompt"], "sampling_params": dict(action["settings"]), "request_id": name}
            requests.append(request := replica.server_handle.generate.remote(**asked))
            while not (request.done() or action["do"] == "send" or (action["do"] == "begin" and name in sampling)):
                await asyncio.sleep(0.002)
        return [await request for request in requests]


def _served(output: Any, of_vllm: Any) -> Served:
    more = getattr(output, "extra_fields", {})
    likeliest: Any = "prompt_ids" in more and {"ids": more["prompt_ids"], "log_probs": more["prompt_logprobs"]}
    return {
        "ids": output.token_ids,
        "log_probs": output.log_probs or [],
        "aborted": output.stop_reason == "aborted",
        "cached": (of_vllm and of_vllm.num_cached_tokens) or 0,
        "likeliest": likeliest or None,
    }
