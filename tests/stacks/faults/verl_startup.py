"""The confirmed faults of verl's config, wiring and devices."""

import re
import warnings
from importlib import import_module
from pathlib import Path
from unittest import mock

from faults.direct import (
    ACTOR,
    LLAMA,
    QWEN,
    compose,
    custom_checkpoint,
    edited,
    get,
    index_that_a_worker_sets,
    legacy_gradient_norm,
    model_config,
    paths_that_the_legacy_worker_loads,
    raises,
    tokenizer_of_the_dataset,
)
from faults.direct_jobs import CRITIC, as_dataclass, dispatched_loss, v1_trainer
from faults.registry import fault


@fault(
    "`actor.clip_ratio` has no effect",
    effect=(
        "The policy is clipped at 0.2 whatever it says, since the low and the high ratio have defaults of their own."
    ),
    harm="biases",
    reach="common",
    trigger={f"{ACTOR}.clip_ratio": "*", f"{ACTOR}.clip_ratio_low": 0.2, f"{ACTOR}.clip_ratio_high": 0.2},
    workaround="Set actor_rollout_ref.actor.clip_ratio_low and actor_rollout_ref.actor.clip_ratio_high.",
    source="compute_policy_loss_vanilla",
    check="error",
    cases=r"config\.effect/\S+\.clip_ratio$",
)
def clip_ratio_alone_does_nothing():
    """`actor.clip_ratio` has no effect, since `clip_ratio_low` and `clip_ratio_high` have defaults of their own."""
    return (
        dispatched_loss(f"{ACTOR}.clip_ratio=5") == dispatched_loss() != dispatched_loss(f"{ACTOR}.clip_ratio_high=5")
    )


@fault(
    "`grad_clip` has no effect",
    effect="The actor's and the critic's gradients are clipped at `optim.clip_grad`, which is 1 by default.",
    harm="biases",
    reach="common",
    trigger={f"{ACTOR}.grad_clip": "*", f"{ACTOR}.optim.clip_grad": 1.0},
    workaround="Set actor_rollout_ref.actor.optim.clip_grad, and critic.optim.clip_grad.",
    source="FSDPEngine.optimizer_step",
    check="error",
    job={"fsdp": True},
    cases=r"config\.effect/\S+\.grad_clip$",
)
def grad_clip_does_nothing():
    """The model engine clips at `optim.clip_grad`, and ignores the actor's and the critic's `grad_clip`."""
    config = compose(f"{ACTOR}.grad_clip=0.1", "critic.grad_clip=0.1", *CRITIC)
    return (
        as_dataclass(config.actor_rollout_ref.actor).optim.clip_grad == as_dataclass(config.critic).optim.clip_grad == 1
    )


@fault(
    "In bypass mode, `rollout_correction.loss_type` has no effect",
    effect="The actor trains with its usual loss.",
    harm="biases",
    trigger={
        "algorithm.rollout_correction.bypass_mode": True,
        "algorithm.rollout_correction.loss_type": "*",
        f"{ACTOR}.policy_loss.loss_mode": "vanilla",
    },
    source="apply_bypass_mode",
    check="error",
    cases=r"config\.effect/\S+\.loss_type$",
)
def the_bypass_loss_never_reaches_the_worker():
    """In bypass mode the trainer chooses the loss after the workers have their config: `loss_type` is unused."""
    keys = ("algorithm.rollout_correction.bypass_mode=true", "algorithm.rollout_correction.loss_type=reinforce")
    return dispatched_loss(*keys) == dispatched_loss()


@fault(
    "The config declares keys that no code reads",
    effect="Setting one, such as rollout.over_sample_rate in 0.9.1, changes nothing.",
    harm="misleads",
    cases=r"config\.unread",
)
def declared_keys_are_read_nowhere():
    """The config declares keys that no code reads, such as `rollout.over_sample_rate`."""
    files = Path(import_module("verl").__file__).parent.rglob("*.py")
    uses = [line for file in files for line in file.read_text().splitlines() if "over_sample_rate" in line]
    return "over_sample_rate" in compose().actor_rollout_ref.rollout and all(
        re.search(r"#|: float", line) for line in uses
    )


@fault(
    "PPO with a critic does not start on the v1 trainer",
    effect="The job fails as it creates its workers.",
    harm="ruins",
    reach="default",
    trigger={"algorithm.adv_estimator": "gae", "trainer.use_v1": True},
    workaround="Launch verl.trainer.main_ppo.",
    check="error",
    cases=r"",
    raises="'FSDPCriticConfig' object has no attribute 'model_config'",
)
def v1_crashes_with_a_critic():
    """v1 reads a `model_config` that the critic's config does not have, so that PPO does not start."""
    pools = mock.Mock(resource_pool_dict={"all": "pool"}, get_resource_pool=lambda _: "pool")
    trainer = mock.MagicMock(config=compose(*CRITIC), resource_pool_manager=pools)
    return "model_config" in str(raises(lambda: v1_trainer().init_workers(trainer)))


@fault(
    "Bypass mode crashes on the v1 trainer",
    effect="The job fails after its first rollout.",
    harm="ruins",
    trigger={"algorithm.rollout_correction.bypass_mode": True, "trainer.use_v1": True},
    check="error",
    cases=r"config\.effect/v1/\S+\.bypass_mode",
    only="verl-0.8",
)
def v1_crashes_in_bypass_mode():
    """In bypass mode, v1's step for the old log-probabilities returns None in place of the batch."""
    trainer = mock.Mock(config=compose("algorithm.rollout_correction.bypass_mode=true"))
    with mock.patch(f"{v1_trainer().__module__}.tq"):
        return v1_trainer()._compute_old_log_prob(trainer, mock.Mock(), {}) is None


@fault(
    "The legacy actor ignores `loss_scale_factor`",
    effect="The loss is divided by the padded response length.",
    harm="biases",
    trigger={f"{ACTOR}.loss_scale_factor": "*"},
    source="DataParallelPPOActor.update_policy",
    check="error",
    cases=r"config\.effect/v0/\S+\.loss_scale_factor",
    only="verl-0.7",
)
def the_legacy_actor_ignores_the_scale_factor():
    """The legacy actor never passes `loss_scale_factor` to its loss."""
    mode = f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm"
    scaled = legacy_gradient_norm("actor", 2, mode, f"{ACTOR}.loss_scale_factor=1000")
    return scaled == legacy_gradient_norm("actor", 2, mode) > 0


@fault(
    "A misspelt `kl_ctrl.type` gets an error without a message",
    effect="Nothing names the key.",
    harm="misleads",
    cases=r"config\.unknown-name/v1/algorithm\.kl_ctrl",
)
def an_unknown_kl_controller_gets_no_message():
    """A misspelt `kl_ctrl.type` is refused with a bare NotImplementedError."""
    config = compose("algorithm.kl_ctrl.type=adaptiv").algorithm.kl_ctrl
    return repr(raises(lambda: get("trainer.ppo.core_algos.get_kl_controller")(config))) == "NotImplementedError()"


@fault(
    "A misspelt estimator, loss or KL name passes validation",
    effect="The job takes its devices and samples a batch before it fails.",
    harm="misleads",
    workaround="Run `rlconform check` on the script.",
    source="validate_config",
    cases=r"config\.unknown-name",
)
def names_are_not_validated():
    """A misspelt estimator, loss or KL name passes validation, and fails only at the first update."""
    config = compose(
        "algorithm.adv_estimator=rlooo",
        "algorithm.kl_penalty=k4",
        f"{ACTOR}.kl_loss_type=k4",
        f"{ACTOR}.policy_loss.loss_mode=gpso",
    )
    return not raises(lambda: get("utils.config.validate_config")(config, False, False))


@fault(
    "A flag that is set to `no`, or to a quoted `false`, is on",
    effect="The job does the opposite of what its script says. That holds for `trust_remote_code` too.",
    harm="biases",
    workaround="Write true or false, without quotes.",
    cases=r"config\.boolean-",
)
def text_reads_as_true():
    """Flags are not checked, so that `no` or a quoted `false` turns one on, `trust_remote_code` too."""
    return (
        type(model_config(custom_checkpoint("llama"), trust_remote_code="no").tokenizer).__name__ == "CustomTokenizer"
    )


@fault(
    "The critic's dataclass and its YAML file have different default mini-batch sizes",
    effect="A config that is built in Python trains otherwise than one from the command line.",
    harm="biases",
    cases=r"config\.defaults-agree",
)
def critic_defaults_differ():
    """The critic's dataclass has another default mini-batch size than its YAML file."""
    return get("workers.config.CriticConfig").ppo_mini_batch_size != compose().critic.ppo_mini_batch_size


@fault(
    "The legacy worker ignores `tokenizer_path` and `hf_config_path`",
    effect="It trains with the tokenizer and the config in `model.path`.",
    harm="biases",
    workaround="Put them into model.path.",
    source="ActorRolloutRefWorker._build_model_optimizer",
    cases=r"config\.hf-config-path/worker|wiring\.(tokenizer-path|config-subclass)/worker",
    only="verl-0.7",
)
def the_legacy_worker_bypasses_the_model_config():
    """The legacy worker takes all from `model.path`, whatever `tokenizer_path`, `hf_config_path` or `_target_` say."""
    keys = (f"actor_rollout_ref.model.{key}={QWEN}" for key in ("tokenizer_path", "hf_config_path"))
    return paths_that_the_legacy_worker_loads(*keys) == {LLAMA}


@fault(
    "The PPO trainer ignores the model config's tokenizer and chat template",
    effect="The dataset and the workers may tokenize differently, and `trust_remote_code` is read from another key.",
    harm="biases",
    reach="common",
    when="model.tokenizer_path, model.custom_chat_template or model.trust_remote_code is set",
    workaround="Put the tokenizer and its template into model.path, and set data.trust_remote_code too.",
    cases=(
        r"wiring\.(tokenizer-path|config-subclass|use-fast-default|chat-template|trust-source|processor-template/v)"
        r"|export\.companions/\S+/custom-tokenizer"
    ),
)
def ppo_builds_its_own_tokenizer():
    """The PPO entrypoints load their own tokenizer and processor, and ignore the model config's keys for them."""
    return tokenizer_of_the_dataset("+actor_rollout_ref.model.custom_chat_template=x").chat_template != "x"


@fault(
    "A processor without a chat template does not take the tokenizer's",
    effect="A vision model's prompts cannot be rendered.",
    harm="ruins",
    workaround="Save the template with the processor.",
    cases=r"wiring\.processor-template",
)
def processor_lacks_the_template():
    """A processor without a chat template does not take the tokenizer's."""
    folder = edited("qwen3_5", "tokenizer_config.json", chat_template="x")
    (folder / "chat_template.jinja").unlink()
    return model_config(folder).processor.chat_template is None


@fault(
    "`data.trust_remote_code` grants no trust, and nothing names the key that does",
    effect="You are told to set a flag that you believe is set.",
    harm="misleads",
    workaround="Set actor_rollout_ref.model.trust_remote_code=true.",
    cases=r"wiring\.trust-legacy-key",
)
def the_old_trust_key_gets_no_answer():
    """A user who sets only `data.trust_remote_code` is never told which key grants trust."""
    with warnings.catch_warnings(record=True) as said:
        error = raises(
            lambda: tokenizer_of_the_dataset("data.trust_remote_code=true", model=custom_checkpoint("llama"))
        )
    return "model.trust_remote_code" not in f"{error} {[str(warning.message) for warning in said]}"


@fault(
    "A stock tokenizer silently replaces a Qwen checkpoint's own, if that is not trusted",
    effect="The model gets other tokens than it was trained on.",
    harm="ruins",
    workaround="Set actor_rollout_ref.model.trust_remote_code=true.",
    cases=r"wiring\.substitution-warning",
)
def a_stock_tokenizer_stands_in_silently():
    """An untrusted custom tokenizer of a Qwen checkpoint is replaced by a stock one without a word."""
    with warnings.catch_warnings(record=True) as said:
        tokenizer = get("utils.hf_tokenizer")(str(custom_checkpoint("qwen3_5")), trust_remote_code=False)
    return type(tokenizer).__name__ != "CustomTokenizer" and not any(
        "trust" in str(warning.message) for warning in said
    )


@fault(
    "The reward worker runs a checkpoint's own code without `trust_remote_code`",
    effect=(
        "Code that you did not trust runs on the cluster, and responses are decoded by another tokenizer than the"
        " trainer's."
    ),
    harm="biases",
    reach="default",
    when="the checkpoint has a custom tokenizer, or a subclass of the model config changes the tokenizer",
    source="RewardLoopWorker._init_reward_fn",
    cases=r"wiring\.reward-",
)
def the_reward_worker_loads_its_own_tokenizer():
    """The reward worker bypasses the model config: it always trusts, and misses what a subclass changes."""
    config = compose(f"actor_rollout_ref.model.path={custom_checkpoint('llama')}")
    return (
        type(get("experimental.reward_loop.reward_loop.RewardLoopWorker")(config).input_tokenizer).__name__
        == "CustomTokenizer"
    )


@fault(
    "A vision model whose processor does not load goes on without one",
    effect="After a warning, the job runs until it meets an image.",
    harm="ruins",
    cases=r"wiring\.processor-kept",
)
def the_processor_becomes_none():
    """By design, a vision model whose processor does not load goes on without one, after a warning."""
    return model_config(edited("qwen3_5", "preprocessor_config.json", image_processor_type="Missing")).processor is None


@fault(
    "The legacy critic's gradient depends on the micro-batch size",
    effect="It averages the means of its micro-batches, so that a token of a short response counts for more.",
    harm="biases",
    reach="default",
    trigger={"algorithm.adv_estimator": "gae", "critic.loss_agg_mode": "token-mean"},
    workaround="Set critic.loss_agg_mode=seq-mean-token-mean, which does not depend on the split.",
    source="DataParallelPPOCritic.update_critic",
    check="warning",
    job={"fsdp": True},
    cases=r"update\.(critic/v0|speed-options/critic)|(metrics\.split|config\.effect)/v0/critic",
    only="verl-0.7",
)
def the_legacy_critic_depends_on_the_split():
    """The legacy critic averages the means of its micro-batches, so that `token-mean` favours short responses."""
    return abs(legacy_gradient_norm("critic", size=1) / legacy_gradient_norm("critic", size=2) - 1) > 0.01


@fault(
    "Where torch finds no accelerator, the device is still `cuda`",
    effect="The job asks Ray for GPUs that are not there. NPUs that are listed out of order lead there too.",
    harm="misleads",
    cases=r"device\.(cpu-host|unordered-npus)",
)
def a_cpu_host_gets_cuda():
    """Where torch finds no accelerator, as with NPUs listed out of order, the device is still `cuda`."""
    get("utils.device.auto_set_device")(config := compose())
    return config.trainer.device == "cuda"


@fault(
    "A worker takes its device's physical id for an index among the visible ones",
    effect="It uses another worker's device, or one that is not there.",
    harm="ruins",
    when="RAY_EXPERIMENTAL_NOSET_* is set, and the visible devices are not 0, 1, 2 and so on",
    workaround="Make the devices visible from 0 on, in order.",
    cases=r"device\.visible-list",
)
def a_physical_id_is_used_as_an_index():
    """When Ray does not narrow the visible devices, a worker passes its physical id to `set_device`."""
    return index_that_a_worker_sets("4,5,6,7", assigned="5") == 5 and index_that_a_worker_sets("0,2,1,3", "2") == 2
