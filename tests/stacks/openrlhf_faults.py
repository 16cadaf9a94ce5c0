"""The confirmed faults of OpenRLHF, each by a direct call. `faults.py` says more."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

from direct import QWEN, fixture_tokenizer, raises, tensor, two_calls
from registry import fault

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


@fault(r"advantage\.formula/grpo/default/equal", "openrlhf")
def openrlhf_equal_rewards_get_an_advantage():
    """`group_norm` adds only 1e-9 to the deviation, so that eight rewards of 0.9 each get -0.92."""
    return (advantages("group_norm", [0.9] * 8).advantages.abs() > 0.9).all()


@fault(r"advantage\.(formula|observations)/(gae|reinforce_plus_plus)/discounted", "openrlhf")
def openrlhf_the_discount_runs_over_tool_output():
    """GAE and REINFORCE take a step for each token of a tool's output, as if the policy had chosen it."""
    masks = [[1, 1, 0, 0, 0], [1, 0, 0, 0, 1]]
    returns = [advantages(name, [1.0, 1.0], masks, gamma=0.5).returns[:, 0].tolist() for name in ("gae", "reinforce")]
    return returns == [[0.5, 0.0625]] * 2


@fault(r"update\.(log-probs|actor)/v0/qwen3_5/\S+/packed", "openrlhf")
def openrlhf_packed_qwen3_5_samples_mix():
    """The actor gives Qwen3.5 a packed row with only its positions, and linear attention carries its state across."""
    actor = get("models.Actor")(QWEN, attn_implementation="sdpa").model.float()

    def second_sample(first):
        ids, positions = tensor([[*first, 70, 71, 72]]), tensor([[0, 1, 2] * 2])
        return actor(ids, attention_mask=None, position_ids=positions).logits[0, 3:]  # As its forward does.

    return (second_sample([60, 61, 62]) - second_sample([90, 91, 92])).abs().max() > 0.1


@fault(r"data\.sft-neighbours", "openrlhf")
def openrlhf_calls_gain_null_arguments():
    """From a Parquet file, a call has the arguments of other rows' calls as nulls, and SFT trains on them."""
    strategy = mock.Mock(args=SimpleNamespace(data=SimpleNamespace(input_key="messages", apply_chat_template=True)))
    rows, tokenizer = get("datasets.utils.blending_datasets")(two_calls(), None, strategy), fixture_tokenizer("chatml")
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.tool_calls | tojson if message.tool_calls }}.{% endfor %}"
    )
    ids = get("datasets.SFTDataset")(rows, tokenizer, 999, strategy, num_processors=None)[0][0]
    return "null" in tokenizer.decode(ids[0])


@fault(r"advantage\.bad-input", "openrlhf")
def openrlhf_a_nan_reward_is_accepted():
    """A reward of NaN is not refused, and reaches the other samples of its group."""
    return advantages("rloo", [NAN, 1.0]).advantages.isnan().all()


@fault(r"advantage\.masked-zero", "openrlhf")
def openrlhf_masked_tokens_have_advantages():
    """Advantages are not masked, so that tool output has them too."""
    return advantages("rloo", [1.0, 0.0], [[1, 0, 1]] * 2).advantages[0, 1] != 0


@fault(r"loss\.aggregation-edges", "openrlhf")
def openrlhf_aggregation_takes_any_batch():
    """`aggregate_loss` gives NaN for a batch without a live token, and broadcasts a loss of the wrong shape."""
    aggregate, loss = get("models.aggregate_loss"), tensor([[1.0, 2.0]])
    return aggregate(loss, tensor([[0, 0]])).isnan() and not raises(lambda: aggregate(loss, tensor([[1, 1]] * 3)))


@fault(r"advantage\.masked|loss\.(masked|extreme-ratio|aggregation/|value)", "openrlhf")
def openrlhf_nan_reaches_the_loss():
    """Its sums multiply by the mask, and GSPO does not bound its ratio, so that a masked NaN or an overflow spreads."""
    gspo = get("models.PolicyLoss")(policy_loss_type="gspo")
    overflow = gspo(tensor([[-1.0]]), tensor([[-101.0]]), tensor([[-1.0]]), tensor([[1]]))[0]
    return get("models.aggregate_loss")(tensor([[1.0, NAN]]), tensor([[1, 0]])).isnan() and overflow.isinf()
