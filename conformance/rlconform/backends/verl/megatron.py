"""verl's engine on the real Megatron: the keys that choose it, and how its sharded updates are watched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlconform.backends.verl.checkout import VerlCheckout
from rlconform.backends.watch import Watch
from rlconform.protocol import WrongEnvironment
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import MEGATRON_SECTIONS
from rlconform.standins import StandIn, tap

PASSES_BLAME = True

FLOAT32 = StandIn("Megatron in float32", "verl's config allows only half precision, whose rounding would hide faults")
VALUE_HEAD = StandIn("value head", "the checkpoint's, in place of the random one that a critic on Megatron gets")
FUSIONS = ("apply_rope_fusion", "gradient_accumulation_fusion", "moe_permute_fusion", "moe_grouped_gemm")


def megatron_keys(stack: VerlCheckout, entrypoint: str, dtype: str, packed: bool) -> Settings:
    engine: Settings = {"dtype": dtype if stack.device == "cpu" else "bfloat16", "use_remove_padding": packed}
    sections = ["engine"] if entrypoint == "sft" else MEGATRON_SECTIONS
    keys = {f"{section}.{key}": engine[key] for section in sections for key in engine}
    for section in (each for each in sections if stack.device == "cpu" and ".ref." not in each):  # It has the actor's.
        keys[f"{section}.override_transformer_config"] = dict.fromkeys(FUSIONS, False)
    return stack.optional_keys(entrypoint, keys)


def import_megatron_engine(stack: VerlCheckout) -> None:
    stack.public("MegatronEngine")
    if stack.device == "cpu":
        config = stack.public("McoreEngineConfig")
        validate = config.__post_init__

        def validate_as_bfloat16(self: Any) -> None:
            dtype = self.dtype
            vars(self)["dtype"] = "bfloat16" if dtype == "float32" else dtype
            validate(self)
            vars(self)["dtype"] = dtype

        FLOAT32.install(config, __post_init__=validate_as_bfloat16)


def _own_shards(optimizer: Any) -> list[Any]:
    """Over the optimizer's group of ranks, these are each weight once."""
    from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate as is_first
    from megatron.core.transformer.module import param_is_not_shared

    group = [optimizer.tp_group] if getattr(optimizer, "tp_group", None) else []
    return [each for each in optimizer.get_parameters() if param_is_not_shared(each) and is_first(each, *group)]


def _summed(optimizers: list[Any], values: list[Any]) -> Any:
    """Each optimizer's tensor over its ranks, and those sums over the optimizers."""
    import torch.distributed as dist

    for optimizer, value in zip(optimizers, values, strict=True):
        dist.all_reduce(value, group=optimizer.get_grad_stats_parallel_group())
    return sum(values[1:], values[0]).cpu()


@contextmanager
def watching_megatron(stack: VerlCheckout, watch: Watch) -> Iterator[None]:
    """One update steps an optimizer for the experts and one for the rest, each on a shard of its weights."""
    import torch
    from megatron.core.optimizer import ChainedOptimizer

    from rlconform.oracles.probes import additive_summary

    engine, step, roles = stack.public("MegatronEngine"), ChainedOptimizer.step_with_ready_grads, dict[int, str]()
    build, device = getattr(engine, name := stack.member(engine, "_build_optimizer")), stack.device

    initialize = engine.initialize

    def build_and_note(self: Any) -> Any:
        if self.is_value_model:
            _give_the_value_head(self.module, self.model_config.local_path)
        roles[id(optimizer := build(self))] = "critic" if self.is_value_model else "actor"
        return optimizer

    def initialize_if_possible(self: Any) -> None:
        _require_that_mbridge_can(self)
        initialize(self)

    def watched_step(chain: Any) -> Any:
        _share_the_log(watch)
        watch.stop_if_killed()
        shards = [_own_shards(optimizer) for optimizer in chain.chained_optimizers]
        gradient = _summed(chain.chained_optimizers, [additive_summary(each).float().to(device) for each in shards])
        before = [[weight.detach().clone() for weight in each] for each in shards]
        success, zero = step(chain), torch.zeros((), device=device)
        moves = [
            sum(((new - old).square().sum() for new, old in zip(*pair, strict=True)), zero.clone())
            for pair in zip(shards, before, strict=True)
        ]
        move = _summed(chain.chained_optimizers, moves).sqrt().item()
        watch.note_update(roles[id(chain)], [gradient[0].sqrt().item(), *gradient[1:].tolist()], move)
        return success

    watch.optimizer_hooks.close()
    watch.dtype = "float32" if device == "cpu" else "bfloat16"
    with (
        tap(ChainedOptimizer, step_with_ready_grads=watched_step),
        tap(engine, initialize=initialize_if_possible, **{name: build_and_note}),
    ):
        yield
    _share_the_log(watch)


def _require_that_mbridge_can(engine: Any) -> None:
    """It is the default up to verl 0.8. It maps only grouped experts, whose kernels have no stand-in."""
    model = engine.model_config
    lacking = {
        "ungrouped experts": "moe" in model.hf_config.model_type
        and not engine.engine_config.override_transformer_config.get("moe_grouped_gemm", True),
        "a Llama's tied embeddings": model.hf_config.tie_word_embeddings,
        "LoRA": model.lora.get("rank"),
    }
    if engine.engine_config.vanilla_mbridge and (thing := next(filter(lacking.get, lacking), None)):
        raise WrongEnvironment(f"mbridge does not take {thing}, as Megatron-Bridge does")


def _share_the_log(watch: Watch) -> None:
    """In SFT, only the rank that has the last stage logs."""
    import torch.distributed as dist

    logs: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(logs, (watch.steps, watch.metrics))
    watch.steps, watch.metrics = max(logs, key=lambda log: len(log[0]))


def _give_the_value_head(chunks: list[Any], checkpoint: str) -> None:
    from safetensors.torch import load_file

    stored = load_file(f"{checkpoint}/model.safetensors")
    for name, weight in (item for chunk in chunks for item in chunk.named_parameters()):
        if name.endswith("output_layer.weight") and "score.weight" in stored:
            VALUE_HEAD.use()
            weight.data.copy_(stored["score.weight"])
