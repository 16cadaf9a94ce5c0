"""The confirmed faults of SkyRL, each by a direct call. `faults.py` says more."""

import asyncio
import importlib
from types import SimpleNamespace
from unittest import mock

from direct import LLAMA, USER, parquet, raises, tensor, two_calls
from registry import fault

NAN = float("nan")


def get(dotted):
    module, _, name = f"skyrl.{dotted}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def config(*overrides):
    quiet = ["trainer.enable_ray_gpu_monitor=false", "generator.inference_engine.enable_ray_prometheus_stats=false"]
    return get("train.config.SkyRLTrainConfig").from_cli_overrides([*quiet, *overrides])


def algorithm(**keys):
    return [f"trainer.algorithm.{key}={value}" for key, value in keys.items()]


def step(estimator, rewards, masks=None, **keys):
    """A trainer, and its batch of one group once the advantages are in it. The critic gives 0."""
    masks = masks or [[1]] * len(rewards)
    sizes = [
        "trainer.train_batch_size=1",
        "trainer.policy_mini_batch_size=1",
        f"generator.n_samples_per_prompt={len(masks)}",
    ]
    settings = config(*sizes, *algorithm(advantage_estimator=estimator, **keys))
    trainer = get("train.trainer.RayPPOTrainer")(settings, None, SimpleNamespace(pad_token_id=0), None, None, None)
    trainer.dispatch = SimpleNamespace(get_lcm_dp_size=lambda: 1)
    output = {"prompt_token_ids": [[1]] * len(masks), "response_ids": masks, "loss_masks": masks, "rewards": rewards}
    batch = trainer.convert_to_training_input(*trainer.postprocess_generator_output(output, ["a"] * len(masks)))
    batch["values"] = batch["rewards"] * 0
    return trainer, trainer.compute_advantages_and_returns(batch)


def advantages(*arguments, **keys):
    return step(*arguments, **keys)[1]["advantages"]


def loss(name, log_probs, old, mask, *overrides, sampled=None):
    settings = config(*algorithm(policy_loss_type=name), *overrides).trainer.algorithm
    function = get("backends.skyrl_train.utils.ppo_utils.PolicyLossRegistry").get(name)
    return function(tensor(log_probs), tensor(old), -tensor(mask), settings, tensor(mask), tensor(sampled or old))[0]


@fault(r"advantage\.(formula|observations)/rloo/whitened", "skyrl")
def skyrl_batch_normalisation_counts_padding():
    """`advantage_batch_normalize` takes its mean over the padding too, so that the live tokens' mean is not 0."""
    keys = {"advantage_batch_normalize": True, "loss_reduction": "token_mean"}
    trainer, batch = step("rloo", [1.0, 0.0], [[1, 1, 1, 1], [1]], **keys)
    normalised = trainer._normalize_advantages(batch, [(0, 2)])
    return (normalised["advantages"] * normalised["loss_mask"]).sum() > 0.2


@fault(r"advantage\.(formula|observations)/(gae|reinforce_plus_plus)|advantage\.masked/gae/finite", "skyrl")
def skyrl_estimators_count_tool_output():
    """The trainer gives its estimators the mask of the whole response, and not the loss mask."""
    with_tool, without = ([[1, *[0] * length, 1], [1, 1]] for length in (6, 0))
    last = [
        [advantages(name, [1.0, 0.0], masks)[0, -1] for masks in (with_tool, without)]
        for name in ("gae", "reinforce++")
    ]
    return all(plain - counted > 0.3 for counted, plain in last)


@fault(r"advantage\.formula/grpo/default/equal", "skyrl")
def skyrl_equal_rewards_get_an_advantage():
    """With `grpo_norm_by_std`, the rounding error of a mean is divided by a deviation near zero."""
    return (advantages("grpo", [10.1] * 7, grpo_norm_by_std=True).abs() > 0.1).all()


@fault(r"advantage\.direction/maxrl", "skyrl")
def skyrl_maxrl_turns_round_on_negative_rewards():
    """MaxRL divides by the group's mean reward, whatever its sign."""
    right, *wrong = advantages("maxrl", [1.0, -1.0, -1.0, -1.0])[:, 0]
    return right < 0 < min(wrong)


@fault(r"update\.(actor|terms/entropy|ranks/actor|speed-options)", "skyrl")
def skyrl_the_entropy_bonus_depends_on_the_split():
    """The bonus is a mean over each micro-batch's tokens, which is then weighted by its number of rows."""
    worker = object.__new__(get("backends.skyrl_train.workers.worker.PolicyWorkerBase"))
    keys = algorithm(use_kl_loss=False, use_entropy_loss=True, entropy_loss_coef=1, enable_score_centering=False)
    worker.cfg = config(*keys, *algorithm(enable_sample_support_replay=False)).trainer
    with mock.patch.dict("sys.modules", {"flash_attn.bert_padding": mock.Mock()}):
        worker.model = get("backends.skyrl_train.workers.model_wrapper.HFModelWrapper")(LLAMA, bf16=False)
    worker.policy_loss_fn = lambda log_probs, *_, **__: (log_probs.sum() * 0, {})
    worker.strategy, worker.scheduler, worker.optimizer = mock.Mock(), mock.MagicMock(), None
    worker.mesh_rank = SimpleNamespace(dp_size=1)
    ids, mask = tensor([[60, 61, 62, 63, 64], [70, 71, 72, 73, 74]]), tensor([[1.0] * 4, [0.0, 0.0, 0.0, 1.0]])

    def bonus(rows):
        fields = {
            "sequences": ids[rows],
            "attention_mask": ids[rows] * 0 + 1,
            "loss_mask": mask[rows],
            "num_actions": 4,
        }
        absent = dict.fromkeys(("pixel_values", "image_grid_thw", "response_mask", "rollout_logprobs"))
        return worker._forward_backward_micro(mock.Mock(**fields, **absent), len(rows) / 2)["final_loss"]

    with mock.patch("torch.cuda.current_device"):
        return abs(bonus([0]) + bonus([1]) - bonus([0, 1])) > 0.01


@fault(r"loss\.weights/importance_sampling", "skyrl")
def skyrl_importance_sampling_ignores_the_correction():
    """The loss `importance_sampling` never reads `off_policy_correction`, and the config accepts the two together."""
    arguments = ([[-1.0]], [[-1.0]], [[1.0]], *algorithm(**{"off_policy_correction.tis_ratio_type": "token"}))
    plain, corrected = (loss(name, *arguments, sampled=[[-0.3]]) for name in ("importance_sampling", "regular"))
    return plain == 1 and corrected < 0.5


@fault(r"data\.length-filter", "skyrl")
def skyrl_the_filter_ignores_template_arguments():
    """The dataset measures a prompt without `chat_template_kwargs`. One that is too long with them stops the run."""
    tokenizer = get("utils.tok.get_tokenizer")(LLAMA)
    limit = len(tokenizer.apply_chat_template([USER], add_generation_prompt=True, return_dict=False))
    rows = get("train.dataset.PromptDataset")(parquet([{"prompt": [USER]}]), tokenizer, limit, num_workers=1)
    settings = config("generator.chat_template_kwargs.style=terse")
    generator = get("train.generators.skyrl_gym_generator.SkyRLGymGenerator")(
        settings.generator, settings.environment.skyrl_gym, mock.AsyncMock(), tokenizer
    )
    episode = generator.agent_loop(rows[0][0], "gsm8k", {"reward_spec": {"ground_truth": "1"}}, 8, limit)
    return "NoneType" in str(raises(lambda: asyncio.run(episode)))


@fault(r"data\.sft-neighbours", "skyrl")
def skyrl_calls_gain_null_arguments():
    """From a Parquet file, a call has the arguments of other rows' calls as nulls, and SFT trains on them."""
    row, tokenizer = (
        importlib.import_module("datasets").Dataset.from_parquet(two_calls())[0],
        get("utils.tok.get_tokenizer")(LLAMA),
    )
    return "null" in tokenizer.decode(get("train.sft_trainer.tokenize_chat_example")(row, tokenizer)["input_ids"])


@fault(r"advantage\.conventions", "skyrl")
def skyrl_rloo_gives_a_lone_sample_nothing():
    """With one sample a prompt, RLOO's advantage is 0, and only a line in the log says so."""
    return advantages("rloo", [5.0]) == 0


@fault(r"advantage\.precision", "skyrl")
def skyrl_whitening_rounds_large_rewards():
    """REINFORCE++ takes its mean in float32, at the scale of the rewards."""
    masks = [[1, 1, 1], [1], [1, 1]]
    near, far = (advantages("reinforce++", [base, base + 1, base + 3.5], masks) for base in (0.0, 1e6))
    return (near - far).abs().max() > 0.005


@fault(r"advantage\.bad-input", "skyrl")
def skyrl_a_nan_reward_is_accepted():
    """A reward of NaN is not refused, and reaches the other samples of its group."""
    return advantages("rloo", [NAN, 1.0]).isnan().all()


@fault(r"advantage\.masked-zero", "skyrl")
def skyrl_masked_tokens_have_advantages():
    """Tool output has an advantage too."""
    return advantages("rloo", [1.0, 0.0], [[1, 0, 1]] * 2)[0, 1] != 0


@fault(r"loss\.per-response", "skyrl")
def skyrl_sapo_follows_the_reduction():
    """SAPO is a sum over tokens like any other loss, so that only `sequence_mean` gives its paper's weights."""
    one, two = (loss("sapo", *[[[-1.0] * length]] * 2, [[1.0] * length]) for length in (1, 2))
    return (
        two == 2 * one
        and config(*algorithm(policy_loss_type="sapo")).trainer.algorithm.loss_reduction != "sequence_mean"
    )


@fault(r"advantage\.masked|loss\.(masked|extreme-ratio)", "skyrl")
def skyrl_nan_reaches_the_loss():
    """Its sums multiply by the mask, and some losses do not bound their ratio, so that a NaN or an overflow spreads."""
    masked = loss("regular", [[-1.0, NAN]], [[-1.0, NAN]], [[1.0, 0.0]])
    return masked.isnan() and loss("importance_sampling", [[-1.0]], [[-101.0]], [[1.0]]).isinf()
