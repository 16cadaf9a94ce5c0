"""Short ways to call verl directly. Each imports it only when it is called."""

import asyncio
import importlib
import inspect
import io
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

FIXTURES = Path(__file__).parents[3] / "fixtures"
LLAMA, QWEN = (str(FIXTURES / "checkpoints" / name) for name in ("llama", "qwen3_5"))
ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "model"))
USER, REPLY = {"role": "user", "content": "u"}, {"role": "assistant", "content": "a"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {}}}]}
RESULT = {"role": "tool", "content": "r", "name": "f", "tool_call_id": "1"}


def get(dotted):
    module, _, name = f"verl.{dotted}".rpartition(".")
    value = getattr(importlib.import_module(module), name)
    return getattr(value, "__ray_actor_class__", value)


def raises(function):
    """What it raises. An error from a mistake of ours here is passed on."""
    try:
        function()
    except (ImportError, NameError):
        raise
    except Exception as error:
        return error
    return None


def tensor(values, dtype=None):
    torch = importlib.import_module("torch")
    return torch.tensor(values, dtype=dtype and getattr(torch, dtype))


def compose(*overrides):
    hydra, verl = map(importlib.import_module, ("hydra", "verl"))
    needed = [
        f"{ACTOR}.ppo_micro_batch_size_per_gpu=1",
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1",
    ]
    needed += [
        "actor_rollout_ref.rollout.name=vllm",
        "algorithm.adv_estimator=grpo",
        f"actor_rollout_ref.model.path={LLAMA}",
    ]
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return hydra.compose("ppo_trainer", [*needed, *(re.sub(r"^\+", "++", word) for word in overrides)])


def edited(model_type, name, **values):
    folder = Path(
        shutil.copytree(FIXTURES / "checkpoints" / model_type, Path(tempfile.mkdtemp(dir="."), "model"))
    ).absolute()
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))
    return folder


def custom_checkpoint(model_type):
    auto_map = {"AutoTokenizer": [None, "tokenization_custom.CustomTokenizer"]}
    folder = edited(model_type, "tokenizer_config.json", tokenizer_class="CustomTokenizer", auto_map=auto_map)
    shutil.copy(FIXTURES / "custom_code/tokenization_custom.py", folder)
    return folder


def model_config(path, **keys):
    return get("workers.config.HFModelConfig")(path=str(path), **keys)


def tokenizer_of_the_dataset(*overrides, model=LLAMA):
    """What v0's `TaskRunner.run` passes to the RL dataset."""
    name = "trainer.main_ppo_v0" if importlib.util.find_spec("verl.trainer.main_ppo_v0") else "trainer.main_ppo"
    with mock.patch(f"verl.{name}.create_rl_dataset", side_effect=StopIteration) as create:
        try:
            get(f"{name}.TaskRunner")().run(compose(f"actor_rollout_ref.model.path={model}", *overrides))
        except StopIteration:
            return create.call_args.args[2]


def fixture_tokenizer(template="qwen3_5"):
    tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(LLAMA)
    tokenizer.chat_template = (FIXTURES / "templates" / f"{template}.jinja").read_text()
    tokenizer.add_tokens(re.findall(r"<\|\w+\|>", tokenizer.chat_template), special_tokens=True)
    return tokenizer


def builder_for(template, family):
    module = next(
        name
        for name in ("utils.tokenizer", "utils")
        if importlib.util.find_spec(f"verl.{name}.continuous_token_wiring")
    )
    return get(f"{module}.continuous_token_wiring.create_continuous_token_builder")(
        fixture_tokenizer(template), model_family=family
    )


def merge(builder, history, context, ids):
    method = getattr(builder, "merge_context_tokens", None) or builder.merge_non_assistant_tokens
    return method(history, history + context, ids)


def appended(template, family, message, sampled="a", earlier=()):
    """The text that the builder appends after a sample."""
    builder = builder_for(template, family)
    ids = builder.tokenizer.encode(sampled)
    history = [USER, *earlier, CALL if message["role"] == "tool" else REPLY]
    return builder.tokenizer.decode(merge(builder, history, [message], ids).token_ids[len(ids) :])


def tool_loop(turns, *keys, prompt_length=999, truncation="error"):
    """`ToolAgentLoop` on a sampler that says `turns`, with a tool `f` that answers 1234."""
    loops = importlib.import_module("verl.experimental.agent_loop.agent_loop")
    tokenizer = fixture_tokenizer()
    config = compose(
        *(f"actor_rollout_ref.rollout.multi_turn.{key}" for key in keys),
        f"data.max_prompt_length={prompt_length}",
        f"data.truncation={truncation}",
    )
    outputs = (
        get("workers.rollout.replica.TokenOutput")(token_ids=tokenizer.encode(text))
        for text in [*turns, "b" if turns else ""]
    )
    tool = mock.AsyncMock(
        **{
            "create.return_value": ("1", None),
            "execute.return_value": (get("tools.schemas.ToolResponse")(text="1234"), 0, {}),
        }
    )

    async def run():
        wrapped = {"trainer_config": loops.DictConfigWrap(config), "data_config": loops.DictConfigWrap(config.data)}
        sampler = SimpleNamespace(generate=mock.AsyncMock(side_effect=outputs))
        loop = get("experimental.agent_loop.tool_agent_loop.ToolAgentLoop")(
            server_manager=sampler, tokenizer=tokenizer, processor=None, dataset_cls=None, **wrapped
        )
        loop.tools = {"f": tool}
        return await loop.run({}, raw_prompt=[USER])

    return asyncio.run(run())


def parquet(rows):
    file = Path(tempfile.mkdtemp(dir="."), "rows.parquet")
    importlib.import_module("pandas").DataFrame(rows).to_parquet(file)
    return str(file)


def png(width, height):
    importlib.import_module("PIL.Image").new("RGB", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def sft_row(**keys):
    dataset = get("utils.dataset.multiturn_sft_dataset.MultiTurnSFTDataset")
    return dataset(
        parquet([{"messages": [USER, REPLY]}]), fixture_tokenizer("chatml"), {"pad_mode": "no_padding", **keys}
    )[0]


def rl_dataset(rows, **keys):
    loaded = model_config(QWEN)
    config = importlib.import_module("omegaconf").OmegaConf.create(
        {"filter_overlong_prompts": False, "filter_overlong_prompts_workers": None, **keys}
    )
    return get("utils.dataset.rl_dataset.RLHFDataset")(parquet(rows), loaded.tokenizer, config, loaded.processor)


def advantages(name, scores, groups=None, dtype="float32"):
    index = importlib.import_module("numpy").array(groups or ["a"] * len(scores), dtype=object)
    rewards = tensor(scores, dtype)[:, None]
    return get("trainer.ppo.core_algos.get_adv_estimator_fn")(name)(rewards, rewards * 0 + 1, index)[0][:, 0].tolist()


def dispatched(name, **options):
    ones = tensor([[1.0], [1.0]])
    fields = {
        "token_level_rewards": tensor([[0.0], [4.0]]),
        "response_mask": ones,
        "old_log_probs": -ones,
        "sum_pi_squared": ones / 2,
    }
    data = get("protocol.DataProto").from_dict(
        fields, {"uid": importlib.import_module("numpy").array(["a", "a"], dtype=object)}
    )
    config = compose(*(f"algorithm.{key}={value}" for key, value in options.items())).algorithm
    return (
        get("trainer.ppo.ray_trainer.compute_advantage")(data, name, config=config, **options)
        .batch["advantages"]
        .tolist()
    )


def fields_that_v1_fetches(name):
    module = (
        "trainer.main_ppo_sync"
        if importlib.util.find_spec("verl.trainer.main_ppo_sync")
        else "trainer.ppo.v1.trainer_base"
    )
    trainer = mock.Mock(config=compose(f"algorithm.adv_estimator={name}"))
    with mock.patch("transfer_queue.kv_batch_get", side_effect=StopIteration) as fetch:
        raises(lambda: get(f"{module}.PPOTrainer")._compute_advantage(trainer, mock.Mock(), {}))
    return fetch.call_args.kwargs["select_fields"]


def aggregated(values, mask, mode):
    return get("trainer.ppo.core_algos.agg_loss")(tensor(values), tensor(mask), mode)


def policy_loss(name, log_ratio, **whole):
    config = get("utils.config.omega_conf_to_dataclass")(compose().actor_rollout_ref.actor)
    config.global_batch_info.update(whole)
    function = get("trainer.ppo.core_algos.get_policy_loss_fn")(name)
    return function(
        tensor([[-log_ratio]]), tensor([[0.0]]), tensor([[-1.0]]), tensor([[1.0]]), "seq-mean-token-mean", config
    )[0]


def patched(model_type):
    """The model as verl's engine patches it."""
    loader = importlib.import_module("transformers").AutoModelForImageTextToText
    model = loader.from_pretrained(FIXTURES / "checkpoints" / model_type)
    get("models.transformers.monkey_patch.apply_monkey_patch")(model, use_remove_padding=True)
    return model


def packed_logits(first):
    """Of the sample [80, 81], packed after `first`."""
    model = patched("qwen3_5")
    bounds = dict.fromkeys(
        {"cu_seqlens", "cu_seqlens_cpu"} & set(inspect.signature(model.forward).parameters), tensor([0, 3, 5])
    )
    positions = tensor([0, 1, 2, 0, 1]).expand(4, 1, 5)
    return model(input_ids=tensor([[*first, 80, 81]]), position_ids=positions, use_cache=False, **bounds).logits[0, 3:]


def gradient_norm(model):
    return sum(float(p.grad.square().sum()) for p in model.parameters() if p.grad is not None) ** 0.5


def paths_that_the_legacy_worker_loads(*overrides):
    config = compose(*overrides).actor_rollout_ref
    worker = mock.MagicMock(config=config, _is_actor=True, _qat_enabled=False)
    build = get("workers.fsdp_workers.ActorRolloutRefWorker")._build_model_optimizer
    worker._build_model_optimizer.side_effect = lambda **arguments: build(worker, **arguments)
    with (
        mock.patch.multiple("verl.workers.fsdp_workers", log_gpu_memory_usage=mock.DEFAULT, hf_processor=mock.DEFAULT),
        mock.patch("verl.workers.fsdp_workers.hf_tokenizer") as tokenizer,
        mock.patch("transformers.AutoConfig.from_pretrained", side_effect=StopIteration) as architecture,
    ):
        raises(lambda: inspect.unwrap(get("workers.fsdp_workers.ActorRolloutRefWorker").init_model)(worker))
    return {tokenizer.call_args.args[0], architecture.call_args.args[0]}


def legacy_gradient_norm(role, size, *overrides):
    """Of one update on two responses of unequal lengths, in micro-batches of `size`."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    section = ACTOR if role == "actor" else "critic"
    sizes = f"{section}.ppo_mini_batch_size=2", f"{section}.ppo_micro_batch_size_per_gpu={size}"
    config = compose(*sizes, *overrides, f"{ACTOR}.use_torch_compile=false", f"+{ACTOR}.use_remove_padding=false")
    config = config.critic if role == "critic" else get("utils.omega_conf_to_dataclass")(config.actor_rollout_ref.actor)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(LLAMA)
    if role == "critic":
        model = transformers.AutoModelForTokenClassification.from_pretrained(LLAMA, num_labels=1)
        model.dropout.p = 0
    ids, mask = tensor([[60, 61, 62, 63], [70, 71, 72, 73]]), tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    fields = {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1) - 1}
    fields |= {"responses": ids[:, 1:], "response_mask": mask[:, 1:]}
    fields |= dict.fromkeys(("old_log_probs", "advantages", "values", "returns"), torch.ones(2, 3))
    batch = get("protocol.DataProto").from_dict(fields, meta_info={"temperature": 1.0})
    module = importlib.import_module(f"verl.workers.{role}.dp_{role}")
    with (
        mock.patch("torch.distributed.get_rank", return_value=0),
        mock.patch.object(module, "get_device_id", return_value="cpu"),
    ):
        worker = getattr(module, f"DataParallelPPO{role.title()}")(
            config, model, torch.optim.SGD(model.parameters(), 0)
        )
        update = type(worker).update_policy if role == "actor" else type(worker).update_critic
        with mock.patch("verl.utils.profiler.performance._get_current_mem_info", return_value=[0] * 4):
            return update(worker, batch)[f"{role}/grad_norm"][0]


def engine_value_loss(**whole):
    """Of a micro-batch with two live tokens."""
    torch, tensordicts = map(importlib.import_module, ("torch", "verl.utils.tensordict_utils"))

    def nested(*values):
        return torch.nested.as_nested_tensor([tensor(values)], layout=torch.jagged)

    fields = {"prompts": nested(60), "responses": nested(61, 62), "response_mask": nested(1, 1)}
    data = tensordicts.get_tensordict(fields | dict.fromkeys(("values", "returns"), nested(0.0, 0.0)), whole)
    return get("workers.utils.losses.value_loss")(compose().critic, {"values": nested(1.0, 1.0, 1.0)}, data)[0].item()


def batches_after_resuming(trainer):
    """What the next epoch gets from the data loader, after a save at the last step of the first."""
    make = importlib.import_module("torchdata.stateful_dataloader").StatefulDataLoader
    config = compose(f"trainer.default_local_dir={tempfile.mkdtemp(dir=Path.cwd())}")
    saver, loader = (mock.MagicMock(config=config, global_steps=2, train_dataloader=make([0, 1])) for _ in range(2))
    list(zip(range(2), saver.train_dataloader, strict=False))
    get(trainer)._save_checkpoint(saver)
    get(trainer)._load_checkpoint(loader)
    assert loader.actor_rollout_wg.load_checkpoint.called
    return list(loader.train_dataloader)


def resumed_v0(step, steps_per_epoch):
    """A v0 trainer that has loaded what another one saved."""
    trainer_class = get("trainer.ppo.ray_trainer.RayPPOTrainer")
    config = compose(f"trainer.default_local_dir={tempfile.mkdtemp(dir=Path.cwd())}")
    saver, loader = (
        mock.MagicMock(config=config, global_steps=step, kl_ctrl_in_reward=SimpleNamespace(**state))
        for state in ({"value": 7.0}, {})
    )
    saver.train_dataloader.state_dict.return_value = {}
    loader.train_dataloader.__len__.return_value = steps_per_epoch
    trainer_class._save_checkpoint(saver)
    trainer_class._load_checkpoint(loader)
    assert loader.actor_rollout_wg.load_checkpoint.called
    return loader


def sft_steps(resumed_after=0, test_freq=-1):
    """How many steps `SFTTrainer.fit` takes, in a run of two epochs of two steps."""
    make = importlib.import_module("torchdata.stateful_dataloader").StatefulDataLoader
    earlier, loader = make([0, 1]), make([0, 1])
    list(zip(range(resumed_after), earlier, strict=False))
    loader.load_state_dict(earlier.state_dict() if resumed_after else {})
    numbers = {
        "resume_global_step": resumed_after,
        "steps_per_epoch": 2,
        "total_training_steps": 4,
        "test_freq": test_freq,
        "save_freq": -1,
    }
    trainer = mock.MagicMock(
        train_dataloader=loader, val_dataloader=None, **numbers, **{"config.trainer.total_epochs": 2}
    )
    trainer.engine.is_mp_src_rank_with_outputs.return_value = False
    with mock.patch.multiple(
        "verl.trainer.sft_trainer",
        tu=mock.DEFAULT,
        aggressive_empty_cache=mock.DEFAULT,
        log_gpu_memory_usage=mock.DEFAULT,
    ):
        get("trainer.sft_trainer.SFTTrainer").fit(trainer)
    return trainer.training_client.train_batch.call_count


def after_one_v0_step(*overrides):
    config = compose(
        "trainer.save_freq=1",
        "trainer.logger=[]",
        "trainer.val_before_train=false",
        "trainer.total_epochs=1",
        *overrides,
    )
    loader = importlib.import_module("torch").utils.data.DataLoader([{}])
    trainer = mock.MagicMock(config=config, train_dataloader=loader, total_training_steps=1, use_rm=False)
    trainer._compute_old_log_prob.return_value = mock.MagicMock(), 0
    module = importlib.import_module("verl.trainer.ppo.ray_trainer")
    data = [name for name in vars(module) if name.startswith("compute_")] + [
        "DataProto",
        "torch",
        "agg_loss",
        "reduce_metrics",
    ]
    with mock.patch.multiple(module, extract_reward=lambda _: (0, {}), **{name: mock.MagicMock() for name in data}):
        batch = module.DataProto.from_single_dict.return_value
        batch.repeat.return_value = batch.union.return_value = batch
        batch.batch.__contains__ = lambda _, key: key == "old_log_probs"
        module.RayPPOTrainer.fit(trainer)
    return trainer


def index_that_a_worker_sets(visible, assigned):
    variables = {"CUDA_VISIBLE_DEVICES": visible, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    context = mock.Mock(get_accelerator_ids=lambda: {"GPU": [assigned]})
    worker = get("single_controller.base.worker.Worker")
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ray.get_runtime_context", return_value=context),
        mock.patch("torch.cuda.set_device") as choose,
        mock.patch("torch.cpu.set_device", choose),
    ):
        worker._setup_env_cuda_visible_devices(None)
    return choose.call_args.args[0]


def two_calls():
    """A Parquet file of two conversations, whose calls have different arguments."""

    def row(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [USER, {**REPLY, "tool_calls": [call]}]}

    return parquet([row(text="a"), row(count=2)])
