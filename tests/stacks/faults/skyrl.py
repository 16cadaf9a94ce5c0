"""The confirmed faults of SkyRL."""

import asyncio
import importlib
from types import SimpleNamespace
from unittest import mock

from faults.direct import LLAMA, USER, parquet, raises, tensor, two_calls
from faults.mistakes import (
    DROPOUT,
    RANDOM,
    TEMPLATE,
    TOKENIZER,
    is_random,
    loses_spaces,
    mislabelled,
    path_for_a_template,
    renamed,
    varies,
    with_dropout,
)
from faults.registry import fault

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


def skyrls_model(path):
    with mock.patch.dict("sys.modules", {"flash_attn.bert_padding": mock.Mock()}):
        return get("backends.skyrl_train.workers.model_wrapper.HFModelWrapper")(path, bf16=False)


@fault(
    "A chat template that leaves the row out is accepted",
    effect="Every prompt is the same text, and the job trains on it to its end.",
    harm="ruins",
    when="the template's file name is given in place of its text",
    workaround="Give the template's own text.",
    cases=TEMPLATE,
)
def skyrl_a_template_may_leave_the_row_out():
    """The dataset keeps a row whose prompt is only the template's own text."""
    tokenizer = get("utils.tok.get_tokenizer")(path_for_a_template())
    rows = get("train.dataset.PromptDataset")(parquet([{"prompt": [USER]}]), tokenizer, 99, num_workers=1)
    return tokenizer.apply_chat_template(rows[0][0], tokenize=False) == "mine.jinja"


@fault(
    "A tokenizer class that does not fit its vocabulary is accepted",
    effect="Prompts lose their spaces, and a right answer decodes wrongly.",
    harm="ruins",
    when="a byte-level tokenizer's config names LlamaTokenizerFast, under transformers 5.10 to 5.15",
    workaround="Set tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json.",
    cases=TOKENIZER,
)
def skyrl_a_mislabelled_tokenizer_is_accepted():
    """A byte-level tokenizer whose config names `LlamaTokenizerFast` loads, and drops every space."""
    return loses_spaces(get("utils.tok.get_tokenizer")(mislabelled()))


@fault(
    "Weights that the checkpoint lacks start as random numbers",
    effect="The job trains a model that is partly random, and only transformers' log says so.",
    harm="ruins",
    when="the checkpoint's tensors have other names, such as a doubled prefix",
    workaround="Rename the tensors.",
    cases=RANDOM,
)
def skyrl_missing_weights_are_random():
    """The worker's model is built from a checkpoint that lacks some of its tensors."""
    return is_random(skyrls_model(renamed()).model)


@fault(
    "A checkpoint's dropout is on in the update, and off in the old log-probabilities",
    effect="The first ratio is noise, and clipping starts at once.",
    harm="biases",
    when="the model's config has dropout",
    workaround="Set its dropout to 0.",
    cases=DROPOUT,
)
def skyrl_the_update_has_dropout():
    """The worker's model keeps a checkpoint's dropout, and each training pass begins by turning that on."""
    return varies(skyrls_model(with_dropout()).train().model)


@fault(
    "Batch normalisation of advantages counts the padding",
    effect="The advantages keep a share of their mean, which depends on the longest response of the batch.",
    harm="biases",
    reach="common",
    trigger={"trainer.algorithm.advantage_batch_normalize": True},
    source="RayPPOTrainer._normalize_advantages",
    cases=r"advantage\.(formula|observations)/rloo/whitened",
)
def skyrl_batch_normalisation_counts_padding():
    """`advantage_batch_normalize` takes its mean over the padding too, so that the live tokens' mean is not 0."""
    keys = {"advantage_batch_normalize": True, "loss_reduction": "token_mean"}
    trainer, batch = step("rloo", [1.0, 0.0], [[1, 1, 1, 1], [1]], **keys)
    normalised = trainer._normalize_advantages(batch, [(0, 2)])
    return (normalised["advantages"] * normalised["loss_mask"]).sum() > 0.2


@fault(
    "GAE and REINFORCE++ treat a tool's output as the policy's own",
    effect=(
        "Its tokens are discounted over and whitened with, and GAE takes values there that the critic never trains."
    ),
    harm="biases",
    reach="common",
    trigger={"trainer.algorithm.advantage_estimator": ["gae", "reinforce++"]},
    when="responses hold observations",
    workaround="Take grpo or rloo for episodes of several turns.",
    source="RayPPOTrainer.compute_advantages_and_returns",
    cases=r"advantage\.(formula|observations)/(gae|reinforce_plus_plus)|advantage\.masked/gae/finite",
)
def skyrl_estimators_count_tool_output():
    """The trainer gives its estimators the mask of the whole response, and not the loss mask."""
    with_tool, without = ([[1, *[0] * length, 1], [1, 1]] for length in (6, 0))
    last = [
        [advantages(name, [1.0, 0.0], masks)[0, -1] for masks in (with_tool, without)]
        for name in ("gae", "reinforce++")
    ]
    return all(plain - counted > 0.3 for counted, plain in last)


@fault(
    "GRPO gives an advantage to a group whose rewards are all equal",
    effect=(
        "The rounding error of the mean is divided by a deviation near zero. A group that teaches nothing moves "
        "the policy."
    ),
    harm="biases",
    reach="common",
    trigger={"trainer.algorithm.grpo_norm_by_std": True},
    when="a group's rewards are one number that float32 rounds, such as 10.1",
    workaround=(
        "Return whole numbers or halves from the environment, or set trainer.algorithm.zero_variance_filter=true."
    ),
    source="compute_grpo_outcome_advantage",
    cases=r"advantage\.formula/grpo/default/equal",
)
def skyrl_equal_rewards_get_an_advantage():
    """With `grpo_norm_by_std`, the rounding error of a mean is divided by a deviation near zero."""
    return (advantages("grpo", [10.1] * 7, grpo_norm_by_std=True).abs() > 0.1).all()


@fault(
    "MaxRL trains towards the worse response where a group's mean reward is negative",
    effect="With rewards of 1 and -1, each hard prompt is unlearned.",
    harm="ruins",
    trigger={"trainer.algorithm.advantage_estimator": "maxrl"},
    when="rewards can be negative",
    workaround="Shift the rewards to 0 and above.",
    source="compute_maxrl_advantage",
    cases=r"advantage\.direction/maxrl",
)
def skyrl_maxrl_turns_round_on_negative_rewards():
    """MaxRL divides by the group's mean reward, whatever its sign."""
    right, *wrong = advantages("maxrl", [1.0, -1.0, -1.0, -1.0])[:, 0]
    return right < 0 < min(wrong)


@fault(
    "The entropy bonus depends on the micro-batch size",
    effect="It averages the means of its micro-batches, so that a token of a short response counts for more.",
    harm="biases",
    trigger={"trainer.algorithm.use_entropy_loss": True},
    source="PolicyWorkerBase._forward_backward_micro",
    cases=r"update\.(actor|terms/entropy|ranks/actor|speed-options)",
)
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


@fault(
    "The loss `importance_sampling` ignores the off-policy correction",
    effect="The key is accepted, and no weight is applied.",
    harm="biases",
    trigger={
        "trainer.algorithm.policy_loss_type": "importance_sampling",
        "trainer.algorithm.off_policy_correction.tis_ratio_type": "*",
    },
    source="importance_sampling_loss",
    cases=r"loss\.weights/importance_sampling",
)
def skyrl_importance_sampling_ignores_the_correction():
    """The loss `importance_sampling` never reads `off_policy_correction`, and the config accepts the two together."""
    arguments = ([[-1.0]], [[-1.0]], [[1.0]], *algorithm(**{"off_policy_correction.tis_ratio_type": "token"}))
    plain, corrected = (loss(name, *arguments, sampled=[[-0.3]]) for name in ("importance_sampling", "regular"))
    return plain == 1 and corrected < 0.5


@fault(
    "The length filter measures prompts without their template arguments",
    effect="A prompt that is too long only with them stops the run with a TypeError.",
    harm="biases",
    trigger={"generator.chat_template_kwargs": "*"},
    workaround="Set generator.max_input_length above trainer.max_prompt_length.",
    source="_prompt_not_too_long",
    cases=r"data\.length-filter",
)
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


@fault(
    "In SFT, a tool call gains the arguments of other rows' calls, as nulls",
    effect="The model is taught to write arguments that its tools do not have.",
    harm="biases",
    reach="common",
    when="the file is Parquet, and its calls differ in their arguments",
    workaround="Store each call's arguments as JSON text.",
    cases=r"data\.sft-neighbours",
)
def skyrl_calls_gain_null_arguments():
    """From a Parquet file, a call has the arguments of other rows' calls as nulls, and SFT trains on them."""
    row, tokenizer = (
        importlib.import_module("datasets").Dataset.from_parquet(two_calls())[0],
        get("utils.tok.get_tokenizer")(LLAMA),
    )
    return "null" in tokenizer.decode(get("train.sft_trainer.tokenize_chat_example")(row, tokenizer)["input_ids"])


@fault(
    "RLOO gives a group of one no advantage",
    effect="With one sample a prompt, nothing is trained.",
    harm="ruins",
    trigger={"trainer.algorithm.advantage_estimator": "rloo", "generator.n_samples_per_prompt": 1},
    cases=r"advantage\.conventions",
)
def skyrl_rloo_gives_a_lone_sample_nothing():
    """With one sample a prompt, RLOO's advantage is 0, and only a line in the log says so."""
    return advantages("rloo", [5.0]) == 0


@fault(
    "REINFORCE++ loses precision on large rewards",
    effect="Near a million, its advantages are off by a few percent.",
    harm="biases",
    source="masked_whiten",
    cases=r"advantage\.precision",
)
def skyrl_whitening_rounds_large_rewards():
    """REINFORCE++ takes its mean in float32, at the scale of the rewards."""
    masks = [[1, 1, 1], [1], [1, 1]]
    near, far = (advantages("reinforce++", [base, base + 1, base + 3.5], masks) for base in (0.0, 1e6))
    return (near - far).abs().max() > 0.005


@fault(
    "A reward of NaN is accepted",
    effect="It spreads to its group, or by whitening to the whole batch.",
    harm="ruins",
    cases=r"advantage\.bad-input",
)
def skyrl_a_nan_reward_is_accepted():
    """A reward of NaN is not refused, and reaches the other samples of its group."""
    return advantages("rloo", [NAN, 1.0]).isnan().all()


@fault(
    "Advantages are not zero at masked positions",
    effect="A loss of your own that does not apply the mask trains on tool output.",
    harm="biases",
    cases=r"advantage\.masked-zero",
)
def skyrl_masked_tokens_have_advantages():
    """Tool output has an advantage too."""
    return advantages("rloo", [1.0, 0.0], [[1, 0, 1]] * 2)[0, 1] != 0


@fault(
    "SAPO does not weigh responses equally by default",
    effect="It is another algorithm than its paper's.",
    harm="biases",
    trigger={"trainer.algorithm.policy_loss_type": "sapo"},
    workaround="Set trainer.algorithm.loss_reduction=sequence_mean.",
    cases=r"loss\.per-response",
)
def skyrl_sapo_follows_the_reduction():
    """SAPO is a sum over tokens like any other loss, so that only `sequence_mean` gives its paper's weights."""
    one, two = (loss("sapo", *[[[-1.0] * length]] * 2, [[1.0] * length]) for length in (1, 2))
    return (
        two == 2 * one
        and config(*algorithm(policy_loss_type="sapo")).trainer.algorithm.loss_reduction != "sequence_mean"
    )


@fault(
    "A NaN at a masked position, or an extreme ratio, spreads to the loss",
    effect="The step's gradient is not finite.",
    harm="ruins",
    cases=r"advantage\.masked|loss\.(masked|extreme-ratio)",
)
def skyrl_nan_reaches_the_loss():
    """Its sums multiply by the mask, and some losses do not bound their ratio, so that a NaN or an overflow spreads."""
    masked = loss("regular", [[-1.0, NAN]], [[-1.0, NAN]], [[1.0, 0.0]])
    return masked.isnan() and loss("importance_sampling", [[-1.0]], [[-101.0]], [[1.0]]).isinf()
