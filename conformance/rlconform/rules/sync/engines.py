"""What a stack asks of its inference engine. A stand-in records it, and no engine runs."""

from dataclasses import replace
from typing import Any

from rlconform.protocol.jobs import CallEngine, EngineCalls
from rlconform.protocol.settings import MODEL, ROLLOUT
from rlconform.rules.shared.offered import those_registered
from rlconform.rules.shared.settings import ENGINE
from rlconform.testing import Backend, Workspace, cases, expect, require, rule

ENGINE_DOCS = "The arguments of vLLM's and SGLang's servers, and verl's rollout config"
ENGINES = those_registered("inference_engines", ("vllm", "sglang"))
# A key, a value that is no default, and each engine's name for it.
ARGUMENTS: dict[str, tuple[str, Any, dict[str, str]]] = {
    "dtype": (ROLLOUT, "float16", {}),
    "load_format": (ROLLOUT, "safetensors", {}),
    "gpu_memory_utilization": (ROLLOUT, 0.25, {"sglang": "mem_fraction_static"}),
    "max_num_seqs": (ROLLOUT, 7, {"sglang": "max_running_requests"}),
    "tensor_model_parallel_size": (ROLLOUT, 4, {"vllm": "tensor_parallel_size", "sglang": "tp_size"}),
    "enforce_eager": (ROLLOUT, True, {"sglang": "disable_cuda_graph"}),
    "trust_remote_code": (MODEL, True, {}),
}
ONLY_OF_VLLM: dict[str, tuple[str, Any, dict[str, str]]] = {
    "data_parallel_size": (ROLLOUT, 4, {}),
    "max_model_len": (ROLLOUT, 4096, {}),
    "max_num_batched_tokens": (ROLLOUT, 65536, {}),
    "enable_prefix_caching": (ROLLOUT, False, {}),
    "enable_chunked_prefill": (ROLLOUT, False, {}),
    "logprobs_mode": (ROLLOUT, "raw_logprobs", {}),
    "seed": (ROLLOUT, 11, {}),
}
PASSED_ON: dict[str, dict[str, Any]] = {
    "engine_kwargs": {"some_size": 0, "some_name": "x", "some_table": {"a": 1}},
    "engine_kwargs-lists": {"some_sizes": [1, 2, 4], "some_names": ["x", "y"]},
}
LENGTHS = {"data.max_prompt_length": 16, "data.max_response_length": 8}
BUDGET = {"vllm": "max_tokens", "sglang": "max_new_tokens"}


def calls(
    backend: Backend, files: Workspace, engine: str, config: dict[str, Any], length: int = 4, **sampling: Any
) -> EngineCalls:
    model = files.checkpoint("llama")
    return backend.call(
        CallEngine(engine=engine, model=model, config=LENGTHS | config, prompt_length=length, sampling=sampling)
    )


@rule("sync.engine-arguments", source=ENGINE_DOCS, keys=ENGINE)
@cases(engine=ENGINES, key=[*ARGUMENTS, *PASSED_ON], tier="full")
@cases(engine=those_registered("inference_engines", ["vllm"]), key=ONLY_OF_VLLM, tier="full")
def engine_arguments(backend: Backend, files: Workspace, engine: str, key: str) -> None:
    """A key for the inference engine reaches it with its value. A switch that is on by default is turned off by name.

    Left out, the engine's own default applies, and nothing says so.
    """
    if given := PASSED_ON.get(key):
        config = {f"{ROLLOUT}.engine_kwargs.{engine}.{name}": value for name, value in given.items()}
    else:
        section, value, names = (ARGUMENTS | ONLY_OF_VLLM)[key]
        given, config = {names.get(engine, key): value}, {f"{section}.{key}": value}
    launch = calls(backend, files, engine, config)["launch"]
    expect("arguments of the engine", {name: launch.get(name) for name in given}, given)


@rule("sync.engine-seeds", source=ENGINE_DOCS, keys=ENGINE, harm="biases")
@cases(engine=those_registered("inference_engines", ["vllm"]), tier="full")
def engine_seeds(backend: Backend, files: Workspace, engine: str) -> None:
    """No two replicas of the engine start from one seed.

    A group's samples are spread over the replicas, and those with one seed write the same response.
    """
    first = CallEngine(engine=engine, model=files.checkpoint("llama"), config=LENGTHS, prompt_length=4, sampling={})
    seeds = [backend.call(replace(first, replica=number))["launch"].get("seed") for number in (0, 1)]
    require(seeds[0] != seeds[1], "two replicas have one seed", expected="two seeds", observed=seeds)


@rule("sync.engine-lora", source=ENGINE_DOCS, keys=ENGINE)
@cases(engine=ENGINES, lora=("none", "rank-8", "rank-12", "rank-8-of-some-layers", "merged"), tier="full")
def engine_lora(backend: Backend, files: Workspace, engine: str, lora: str) -> None:
    """The engine is started with room for the adapter's rank exactly if it will be sent an adapter.

    With a merged adapter it gets plain weights, whose names an engine with LoRA layers does not have.
    """
    rank = {"none": 0, "rank-12": 12}.get(lora, 8)
    config: dict[str, Any] = {f"{MODEL}.lora_rank": rank}
    if lora == "merged":
        config[f"{MODEL}.lora.merge"] = True
    if lora.endswith("layers"):
        config[f"{MODEL}.target_modules"] = ["q_proj", "v_proj"]
    launch = calls(backend, files, engine, config)["launch"]
    expect("enable_lora", bool(launch.get("enable_lora")), lora.startswith("rank"))
    if lora.startswith("rank"):
        room = launch.get("max_lora_rank") or 0
        require(room >= rank, "the adapter does not fit", expected=f"max_lora_rank of {rank} or more", observed=room)


# Further keys, the prompt's length, the caller's own limit, and the most tokens that may then be sampled.
BUDGETS: dict[str, tuple[dict[str, Any], int, dict[str, int], int]] = {
    "short-prompt": ({}, 4, {}, 8),
    "later-turn": ({}, 21, {}, 3),
    "max_tokens": ({}, 4, {"max_tokens": 5}, 5),
    "max_new_tokens": ({}, 4, {"max_new_tokens": 5}, 5),
}


@rule("sync.engine-request", source=ENGINE_DOCS, keys=ENGINE)
@cases(engine=ENGINES, request=[*BUDGETS, "end-of-context", "ignore_eos"], tier="full")
def engine_request(backend: Backend, files: Workspace, engine: str, request: str) -> None:
    """A request to the engine has the caller's sampling settings, and a budget that fits the response and the context.

    Tokens past the response's length are sampled and thrown away. Past the context, the engine refuses the request.
    """
    sampling: dict[str, Any] = {"temperature": 0.5, "top_p": 0.75, "top_k": 9, "stop_token_ids": [7]}
    config, length, limit, budget = BUDGETS.get(request, BUDGETS["short-prompt"])
    if request == "end-of-context":
        seen = calls(backend, files, engine, {f"{ROLLOUT}.max_model_len": 20}, 16, max_tokens=8)["request"]
        require(
            0 < seen[BUDGET[engine]] <= 4, "the budget does not fit", expected="1 to 4", observed=seen[BUDGET[engine]]
        )
        return
    if request == "ignore_eos":
        config = {f"{ROLLOUT}.ignore_eos": True}
    seen = calls(backend, files, engine, config, length, **sampling, **limit)["request"]
    right = sampling | {BUDGET[engine]: budget} | ({"ignore_eos": True} if request == "ignore_eos" else {})
    expect("settings of the request", {key: seen.get(key) for key in right}, right)
