"""The confirmed faults of OpenRLHF."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

from faults.direct import QWEN, USER, fixture_tokenizer, raises, tensor, two_calls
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

GPU_MODULES = (
    "deepspeed",
    "deepspeed.runtime.zero.partition_parameters",
    "flash_attn.bert_padding",
    "flash_attn.utils.distributed",
    "vllm",
    "vllm.inputs",
    "vllm.utils",
)
NAN = float("nan")


def get(dotted):
    """It imports its GPU libraries at the top of its modules. Nothing here calls them."""
    for library in ("peft", "transformers.trainer"):  # They look for those too, and must not find these.
        importlib.import_module(library)
    module, _, name = f"openrlhf.{dotted}".rpartition(".")
    absent = {name: mock.MagicMock() for name in GPU_MODULES}
    sys.modules.update(absent)
    try:
        return getattr(importlib.import_module(module), name)
    finally:
        for key in absent:
            del sys.modules[key]


def advantages(estimator, rewards, masks=None, gamma=1.0, lambd=1.0):
    """Of one group, with its command line's defaults, and a critic that gives 0."""
    mask = tensor(masks or [[1]] * len(rewards))
    about = SimpleNamespace(estimator=estimator, gamma=gamma, lambd=lambd, no_std_norm=False)
    args = SimpleNamespace(algo=SimpleNamespace(advantage=about), reward=SimpleNamespace(clip_range=(-10, 10)))
    args.rollout = SimpleNamespace(n_samples_per_prompt=len(rewards))
    parts = (None, None, None, None, SimpleNamespace(value=0.0), SimpleNamespace(args=args), None)
    maker = get("trainer.ppo_utils.experience_maker.RemoteExperienceMaker")(*parts)
    fields = {"action_mask": mask, "kl": mask * 0.0, "values": mask * 0.0, "index": list(range(len(rewards)))}
    batch = get("trainer.ppo_utils.Experience")(rewards=tensor(rewards), **fields)
    return maker.compute_advantages_and_returns([batch])[0]


@fault(
    "A chat template that leaves the row out is accepted",
    effect="Every prompt is the same text, and the job trains on it to its end.",
    harm="ruins",
    when="the template's file name is given in place of its text",
    workaround="Give the template's own text.",
    cases=TEMPLATE,
)
def openrlhf_a_template_may_leave_the_row_out():
    """The dataset's prompt is only the template's own text."""
    strategy = mock.Mock(args=SimpleNamespace(data=SimpleNamespace(input_key="prompt", apply_chat_template=True)))
    tokenizer = get("utils.get_tokenizer")(path_for_a_template(), mock.Mock(is_vlm=False))
    return get("datasets.PromptDataset")([{"prompt": [USER]}], tokenizer, strategy).prompts == ["mine.jinja"]


@fault(
    "A tokenizer class that does not fit its vocabulary is accepted",
    effect="Prompts lose their spaces, and a right answer decodes wrongly.",
    harm="ruins",
    when="a byte-level tokenizer's config names LlamaTokenizerFast, under transformers 5.10 to 5.15",
    workaround="Set tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json.",
    cases=TOKENIZER,
)
def openrlhf_a_mislabelled_tokenizer_is_accepted():
    """A byte-level tokenizer whose config names `LlamaTokenizerFast` loads, and drops every space."""
    return loses_spaces(get("utils.get_tokenizer")(mislabelled(), mock.Mock(is_vlm=False)))


@fault(
    "Weights that the checkpoint lacks start as random numbers",
    effect="The job trains a model that is partly random, and only transformers' log says so.",
    harm="ruins",
    when="the checkpoint's tensors have other names, such as a doubled prefix",
    workaround="Rename the tensors.",
    cases=RANDOM,
)
def openrlhf_missing_weights_are_random():
    """The actor builds its model from a checkpoint that lacks some of its tensors."""
    return is_random(get("models.Actor")(renamed(), attn_implementation="sdpa").model)


@fault(
    "A checkpoint's dropout is on in the update, and off in the old log-probabilities",
    effect="The first ratio is noise, and clipping starts at once.",
    harm="biases",
    when="the model's config has dropout",
    workaround="Set its dropout to 0.",
    cases=DROPOUT,
)
def openrlhf_the_update_has_dropout():
    """The actor keeps a checkpoint's dropout, and each training step begins by turning that on."""
    return varies(get("models.Actor")(with_dropout(), attn_implementation="sdpa").train().model)


@fault(
    "GRPO gives an advantage to a group whose rewards are all equal",
    effect="Eight rewards of 0.9 each get -0.92: a group that teaches nothing moves the policy as much as any other.",
    harm="biases",
    reach="common",
    trigger={"algo.advantage.estimator": "group_norm"},
    when="a group's rewards are one number that float32 rounds, such as 0.9",
    workaround="Return whole numbers or halves from the reward function, or set --algo.advantage.estimator dr_grpo.",
    source="RemoteExperienceMaker.compute_advantages_and_returns",
    cases=r"advantage\.formula/grpo/default/equal",
)
def openrlhf_equal_rewards_get_an_advantage():
    """`group_norm` adds only 1e-9 to the deviation, so that eight rewards of 0.9 each get -0.92."""
    return (advantages("group_norm", [0.9] * 8).advantages.abs() > 0.9).all()


@fault(
    "The discount runs over a tool's output",
    effect="A long result cuts the call that asked for it off from the reward.",
    harm="biases",
    reach="common",
    trigger={"algo.advantage.estimator": ["gae", "reinforce"]},
    when="an agent's responses hold tool output, and gamma or lambd is below 1",
    workaround="Leave --algo.advantage.gamma and --algo.advantage.lambd at 1.",
    source="RemoteExperienceMaker.get_advantages_and_returns",
    cases=r"advantage\.(formula|observations)/(gae|reinforce_plus_plus)/discounted",
)
def openrlhf_the_discount_runs_over_tool_output():
    """GAE and REINFORCE take a step for each token of a tool's output, as if the policy had chosen it."""
    masks = [[1, 1, 0, 0, 0], [1, 0, 0, 0, 1]]
    returns = [advantages(name, [1.0, 1.0], masks, gamma=0.5).returns[:, 0].tolist() for name in ("gae", "reinforce")]
    return returns == [[0.5, 0.0625]] * 2


@fault(
    "Packed Qwen3.5 samples leak into each other",
    effect="A sample's log-probabilities and gradient depend on the sample that was packed before it.",
    harm="biases",
    reach="common",
    trigger={"ds.packing_samples": True},
    when="the model is Qwen3.5. It was seen without the fla and causal-conv1d kernels",
    workaround="Leave out --ds.packing_samples and --train.dynamic_batch_enable.",
    source="Actor.forward",
    cases=r"update\.(log-probs|actor)/v0/qwen3_5/\S+/packed",
)
def openrlhf_packed_qwen3_5_samples_mix():
    """The actor gives Qwen3.5 a packed row with only its positions, and linear attention carries its state across."""
    actor = get("models.Actor")(QWEN, attn_implementation="sdpa").model.float()

    def second_sample(first):
        ids, positions = tensor([[*first, 70, 71, 72]]), tensor([[0, 1, 2] * 2])
        return actor(ids, attention_mask=None, position_ids=positions).logits[0, 3:]  # As its forward does.

    return (second_sample([60, 61, 62]) - second_sample([90, 91, 92])).abs().max() > 0.1


@fault(
    "In SFT, a tool call gains the arguments of other rows' calls, as nulls",
    effect="The model is taught to write arguments that its tools do not have.",
    harm="biases",
    reach="common",
    when="the file is Parquet, and its calls differ in their arguments",
    cases=r"data\.sft-neighbours",
)
def openrlhf_calls_gain_null_arguments():
    """From a Parquet file, a call has the arguments of other rows' calls as nulls, and SFT trains on them."""
    strategy = mock.Mock(args=SimpleNamespace(data=SimpleNamespace(input_key="messages", apply_chat_template=True)))
    rows, tokenizer = get("datasets.utils.blending_datasets")(two_calls(), None, strategy), fixture_tokenizer("chatml")
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.tool_calls | tojson if message.tool_calls }}.{% endfor %}"
    )
    ids = get("datasets.SFTDataset")(rows, tokenizer, 999, strategy, num_processors=None)[0][0]
    return "null" in tokenizer.decode(ids[0])


@fault(
    "A reward of NaN is accepted",
    effect="It spreads to its group, or by whitening to the whole batch.",
    harm="ruins",
    cases=r"advantage\.bad-input",
)
def openrlhf_a_nan_reward_is_accepted():
    """A reward of NaN is not refused, and reaches the other samples of its group."""
    return advantages("rloo", [NAN, 1.0]).advantages.isnan().all()


@fault(
    "Advantages are not zero at masked positions",
    effect="A loss of your own that does not apply the mask trains on tool output.",
    harm="biases",
    cases=r"advantage\.masked-zero",
)
def openrlhf_masked_tokens_have_advantages():
    """Advantages are not masked, so that tool output has them too."""
    return advantages("rloo", [1.0, 0.0], [[1, 0, 1]] * 2).advantages[0, 1] != 0


@fault(
    "A batch without a live token has a loss of NaN, and one of the wrong shape has a number",
    effect="A caller's mistake is not refused.",
    harm="ruins",
    source="aggregate_loss",
    cases=r"loss\.aggregation-edges",
)
def openrlhf_aggregation_takes_any_batch():
    """`aggregate_loss` gives NaN for a batch without a live token, and broadcasts a loss of the wrong shape."""
    aggregate, loss = get("models.aggregate_loss"), tensor([[1.0, 2.0]])
    return aggregate(loss, tensor([[0, 0]])).isnan() and not raises(lambda: aggregate(loss, tensor([[1, 1]] * 3)))


@fault(
    "A NaN at a masked position, or an extreme ratio, spreads to the loss",
    effect="The step's gradient is not finite.",
    harm="ruins",
    cases=r"advantage\.masked|loss\.(masked|extreme-ratio|aggregation/|value)",
)
def openrlhf_nan_reaches_the_loss():
    """Its sums multiply by the mask, and GSPO does not bound its ratio, so that a masked NaN or an overflow spreads."""
    gspo = get("models.PolicyLoss")(policy_loss_type="gspo")
    overflow = gspo(tensor([[-1.0]]), tensor([[-101.0]]), tensor([[-1.0]]), tensor([[1]]))[0]
    return get("models.aggregate_loss")(tensor([[1.0, NAN]]), tensor([[1, 0]])).isnan() and overflow.isinf()
