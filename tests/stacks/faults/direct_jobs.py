"""Short ways to call the parts of verl's whole jobs directly."""

import ast
import asyncio
import json
import tempfile
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from unittest import mock

from faults.direct import CALL, LLAMA, REPLY, RESULT, USER, compose, fixture_tokenizer, get, parquet, raises, tensor

CRITIC = (f"critic.model.path={LLAMA}", "critic.ppo_micro_batch_size_per_gpu=1")


def as_dataclass(section):
    return get("utils.config.omega_conf_to_dataclass")(section)


def dispatched_loss(*overrides):
    """What the actor's worker computes, with the config that it starts with, at a ratio of e."""
    config = as_dataclass(compose(*overrides).actor_rollout_ref.actor)
    function = get("trainer.ppo.core_algos.get_policy_loss_fn")(config.policy_loss.loss_mode)
    return function(tensor([[-2.0]]), tensor([[-1.0]]), tensor([[1.0]]), tensor([[1.0]]), "token-mean", config)[
        0
    ].item()


def budgets_of_the_critic(*overrides):
    """The engine's config, as v0's trainer hands it to the critic's worker."""
    config = compose(*CRITIC, *overrides)
    trainer = mock.MagicMock(
        config=config, use_critic=True, role_worker_mapping=dict.fromkeys(get("trainer.ppo.utils.Role"))
    )

    trainer.resource_pool_manager.resource_pool_dict = {"": trainer.resource_pool_manager.get_resource_pool()}

    def keep(cls, config, **_):
        if getattr(config, "model_type", None) == "value_model":
            raise InterruptedError(config.engine_config)

    with mock.patch("verl.trainer.ppo.ray_trainer.RayClassWithInitArgs", keep):
        stopped = raises(lambda: get("trainer.ppo.ray_trainer.RayPPOTrainer").init_workers(trainer))
    assert isinstance(stopped, InterruptedError), stopped
    return stopped.args[0]


def v1_trainer():
    older = import_module("importlib.util").find_spec("verl.trainer.main_ppo_sync")
    return get("trainer.main_ppo_sync.PPOTrainer" if older else "trainer.ppo.v1.trainer_base.PPOTrainer")


def causal_model(family="Llama", **settings):
    transformers = import_module("transformers")
    config = getattr(transformers, f"{family}Config").from_pretrained(LLAMA, **settings)
    return getattr(transformers, f"{family}ForCausalLM").from_pretrained(LLAMA, config=config)


def with_lora(model):
    """As verl's engine wraps it."""
    engine = mock.Mock(model_config=get("workers.config.HFModelConfig")(path=LLAMA, lora_rank=4))
    return get("workers.engine.fsdp.transformer_impl.FSDPEngine")._build_lora_module(engine, model)


@contextmanager
def fused(model):
    with mock.patch.object(type(model), "forward", type(model).forward):
        get("models.transformers.monkey_patch.patch_forward_with_backends")(model, True, "torch")
        yield model


@contextmanager
def one_rank():
    dist = import_module("torch.distributed")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with mock.patch("torch.cpu.empty_cache", create=True):
            yield
    finally:
        dist.destroy_process_group()


def sharded(model):
    """By FSDP2, inside `one_rank`."""
    mesh = import_module("torch.distributed.device_mesh").init_device_mesh("cpu", (1,))
    policy = {"transformer_layer_cls_to_wrap": list(model._no_split_modules)}
    get("utils.fsdp_utils.apply_fsdp2")(model, {"mesh": mesh}, {"wrap_policy": policy})
    return model


def saved_as_hf_model(model, folder):
    with one_rank():
        sharded(model)
        contents = import_module("omegaconf").OmegaConf.create({"save_contents": ["hf_model"]})
        manager = get("utils.checkpoint.fsdp_checkpoint_manager.FSDPCheckpointManager")
        manager(model, processing_class=fixture_tokenizer(), checkpoint_config=contents).save_checkpoint(folder)
    return Path(folder, "huggingface")


def what_the_reward_function_gets(*overrides, key="reward.custom_reward_function.path"):
    """From a reward worker. Nothing, if it is not called."""
    (file := Path(tempfile.mkdtemp(dir="."), "reward.py")).write_text(
        "def compute_score(**given): return {'score': 0, **given}"
    )
    tensors = {"responses": tensor([[60]]), "attention_mask": tensor([[1]])}
    row = {"data_source": ["openai/gsm8k"], "task": ["other"], "reward_model": [{"ground_truth": "1"}]}

    async def score():
        worker = get("experimental.reward_loop.reward_loop.RewardLoopWorker")(compose(f"{key}={file}", *overrides))
        return await worker.compute_score(get("protocol.DataProto").from_dict(tensors, row))

    extras = asyncio.run(score())["reward_extra_info"]
    return extras if "solution_str" in extras else {}


def extras_in_a_batch(*extras, log_probs=(None, None)):
    """What the agent loop's worker makes of rows whose rewards have these extra keys."""
    loop, one = import_module("verl.experimental.agent_loop.agent_loop"), tensor([[1]])
    tensors = dict.fromkeys(("prompt_ids", "response_ids", "response_mask"), one)
    tensors |= dict.fromkeys(("input_ids", "position_ids", "attention_mask"), tensor([[1, 1]]))
    rows = [
        loop._InternalAgentLoopOutput(
            **tensors, reward_score=1, metrics={}, response_logprobs=own, extra_fields={"reward_extra_info": extra}
        )
        for extra, own in zip(extras, log_probs, strict=True)
    ]
    return loop.AgentLoopWorker._postprocess(mock.Mock(), rows).non_tensor_batch


def sft_text(*arguments):
    """Of the first row, in a file with one call for each of `arguments`."""
    calls = (CALL | {"tool_calls": [{"id": "1", "function": {"name": "f", "arguments": each}}]} for each in arguments)
    tokenizer, rows = (
        fixture_tokenizer("chatml"),
        parquet([{"messages": [USER, call, RESULT, REPLY]} for call in calls]),
    )
    dataset = get("utils.dataset.multiturn_sft_dataset.MultiTurnSFTDataset")(
        rows, tokenizer, {"pad_mode": "no_padding"}
    )
    return tokenizer.decode(dataset[0]["input_ids"])


def calls_in(format, text, kind="string", names=("f",)):
    tokenizer, parameters = (
        fixture_tokenizer(),
        {"type": "object", "properties": {"value": {"type": kind}}, "required": []},
    )
    functions = ({"name": name, "description": "", "parameters": parameters} for name in names)
    tools = [
        get("tools.schemas.OpenAIFunctionToolSchema")(type="function", function=function) for function in functions
    ]
    parser = get("experimental.agent_loop.tool_parser.ToolParser").get_tool_parser(format, tokenizer)
    _, calls = asyncio.run(parser.extract_tool_calls(tokenizer.encode(text), tools))
    return [(call.name, json.loads(call.arguments)) for call in calls]


def server_method(engine, name, **names):
    return server_function(f"{engine}_rollout/*async*_server.py", name, **names)


def launch_arguments_of_sglang(*overrides):
    config = compose("actor_rollout_ref.rollout.name=sglang", *overrides).actor_rollout_ref
    server = mock.MagicMock(config=as_dataclass(config.rollout), model_config=as_dataclass(config.model), nnodes=1)
    arguments, modules = (
        mock.Mock(side_effect=InterruptedError),
        {"sglang": mock.MagicMock(__version__="1"), "version": import_module("packaging.version")},
    )
    names = {"os": import_module("os"), "json": json, "dataclasses": mock.MagicMock(), **modules}
    launch = server_method("sglang", "launch_server", ServerArgs=arguments, _set_envs_and_config=None, **names)
    stopped = raises(lambda: asyncio.run(launch(server)))
    assert isinstance(stopped, InterruptedError), stopped
    return arguments.call_args.kwargs


def server_function(pattern, name, **names):
    """From verl's code for an inference engine, compiled alone, since its module imports that engine."""
    (file,) = Path(import_module("verl").__file__).parent.glob(f"workers/rollout/{pattern}")
    method = next(node for node in ast.walk(ast.parse(file.read_text())) if getattr(node, "name", "") == name)
    names["logger"] = mock.Mock()
    postponed = import_module("__future__").annotations.compiler_flag
    exec(compile(ast.Module([method], []), file, "exec", postponed), names)
    return names[name]


def resumed_request(**answer):
    """The sampling settings with which verl 0.8's client goes on after an interruption."""
    client = get("experimental.fully_async_policy.fully_async_rollouter.FullyAsyncLLMServerClient")
    output = get("workers.rollout.replica.TokenOutput")
    server = mock.AsyncMock(
        side_effect=[output(token_ids=[1], stop_reason=why, **answer) for why in ("aborted", "stop")]
    )
    with mock.patch.object(client.__base__, "generate", server):
        config = compose("+async_training.partial_rollout=true")
        asyncio.run(client(config=config, load_balancer_handle=None).generate("0", prompt_ids=[1], sampling_params={}))
    return server.call_args.kwargs["sampling_params"]
