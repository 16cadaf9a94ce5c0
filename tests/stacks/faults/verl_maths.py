"""The confirmed faults of verl's estimators and losses."""

from faults.direct import (
    ACTOR,
    ROLLOUT,
    advantages,
    aggregated,
    compose,
    dispatched,
    fields_that_v1_fetches,
    get,
    policy_loss,
    raises,
    tensor,
)
from faults.registry import fault


@fault(
    "Estimators sum bfloat16 rewards in bfloat16",
    effect="RLOO turns rewards of 100, 100.5 and 101 into -1, 0 and 1.",
    harm="biases",
    cases=r"advantage\.formula/\S+/bf16",
)
def sums_stay_in_bf16():
    """Estimators keep the rewards' dtype: RLOO turns bfloat16 rewards of 100, 100.5 and 101 into -1, 0 and 1."""
    return advantages("rloo", [100, 100.5, 101], dtype="bfloat16") != [-0.75, 0, 0.75]


@fault(
    "GRPO gives an advantage to a group whose rewards are all equal",
    effect=(
        "The rounding error of the mean is divided by a deviation near zero. A group that teaches nothing moves "
        "the policy."
    ),
    harm="biases",
    reach="default",
    trigger={"algorithm.adv_estimator": ["grpo", "grpo_vectorized"], "algorithm.norm_adv_by_std_in_grpo": True},
    when="a group's rewards are one number that float32 rounds, such as 10.1",
    workaround=(
        "Return whole numbers or halves from the reward function, or set algorithm.norm_adv_by_std_in_grpo=false."
    ),
    source="compute_grpo_outcome_advantage",
    check="warning",
    job={"inexact_rewards": True},
    cases=r"advantage\.formula/\S+/equal-rewards",
)
def equal_rewards_get_an_advantage():
    """GRPO divides the rounding error of a mean by a deviation near zero, so that equal rewards get an advantage."""
    return advantages("grpo", [10.1] * 7)[0] > 0.1


@fault(
    "Rewards near a million lose several percent of their spread",
    effect="The advantages are off by the rounding of the mean.",
    harm="biases",
    workaround="Subtract the constant in the reward function.",
    cases=r"advantage\.precision",
)
def a_mean_is_rounded_at_the_rewards_scale():
    """Rewards near a million lose several percent of a spread of 1 to the rounding of their mean."""
    return abs(advantages("opo", [1e6, 1e6 + 1, 1e6 + 3.5, 1e6, 1e6])[0] + 0.9) > 0.01


@fault(
    "With REINFORCE++, no reward reaches a turn before a tool's result",
    effect="Only the last turn of an episode learns.",
    harm="biases",
    trigger={"algorithm.adv_estimator": "reinforce_plus_plus", f"{ROLLOUT}.multi_turn.enable": True},
    workaround="Set algorithm.adv_estimator=reinforce_plus_plus_baseline.",
    source="compute_reinforce_plus_plus_outcome_advantage",
    check="error",
    cases=r"advantage\.(formula|observations)/reinforce_plus_plus/",
)
def an_observation_cuts_off_the_return():
    """REINFORCE++ zeroes the return at a masked token, so that no reward reaches a turn before a tool's result."""
    function = get("trainer.ppo.core_algos.compute_reinforce_plus_plus_outcome_advantage")
    return function(tensor([[0.0, 0, 1]]), tensor([[1, 0, 1]]), compose().algorithm)[1][0, 0] == 0


@fault(
    "`rloo_vectorized` gives a group of one no advantage, where `rloo` gives its reward",
    effect="With one sample for each prompt, nothing is learnt.",
    harm="ruins",
    trigger={"algorithm.adv_estimator": "rloo_vectorized", f"{ROLLOUT}.n": 1},
    workaround="Set actor_rollout_ref.rollout.n to 2 or more.",
    source="compute_rloo_vectorized_outcome_advantage",
    check="error",
    cases=r"advantage\.(conventions|equivalent)/rloo_vectorized",
)
def the_two_rloos_differ_on_a_group_of_one():
    """A group of one keeps its reward with `rloo`, and gets 0 with `rloo_vectorized`."""
    return advantages("rloo", [5.0]) != advantages("rloo_vectorized", [5.0])


@fault(
    "GPG rescales by the share of nonzero rewards, which is not its paper's",
    effect="Adding a constant to every reward changes the step.",
    harm="biases",
    trigger={"algorithm.adv_estimator": "gpg"},
    cases=r"advantage\.conventions/gpg",
)
def gpg_counts_zero_rewards():
    """GPG scales by the share of nonzero rewards, where its paper has the share of groups with unequal rewards."""
    return advantages("gpg", [0.0, 1.0]) != advantages("gpg", [1.0, 2.0])


@fault(
    "`norm_adv_by_std_in_grpo=false` reaches only the estimator `grpo`",
    effect="The others still divide by the group's deviation, which Dr. GRPO sets out to avoid.",
    harm="biases",
    trigger={"algorithm.adv_estimator": ["grpo_vectorized", "gdpo"], "algorithm.norm_adv_by_std_in_grpo": False},
    workaround="Set algorithm.adv_estimator=grpo.",
    source="compute_advantage",
    check="error",
    cases=r"advantage\.dispatch/\S+/no-std/v0|advantage\.dispatch/grpo_vectorized/.*",
)
def no_std_is_lost_on_the_way():
    """The dispatcher passes `norm_adv_by_std_in_grpo` to `grpo` alone."""
    return dispatched("grpo_vectorized", norm_adv_by_std_in_grpo=False) == dispatched("grpo_vectorized")


@fault(
    "The optimal token baselines crash on the v0 trainer",
    effect="The job fails after its first rollout.",
    harm="ruins",
    trigger={
        "algorithm.adv_estimator": ["optimal_token_baseline", "tir_optimal_token_baseline"],
        "trainer.use_v1": False,
    },
    check="error",
    cases=r"advantage\.dispatch/\S*optimal_token_baseline/\S+/v0",
)
def token_baselines_refuse_the_config():
    """The dispatcher passes a `config` argument that the optimal token baselines do not take."""
    return raises(lambda: dispatched("optimal_token_baseline"))


@fault(
    "Some estimators crash on the v1 trainer",
    effect="The job fails after its first rollout.",
    harm="ruins",
    reach="common",
    trigger={
        "algorithm.adv_estimator": ["remax", "gdpo", "optimal_token_baseline", "tir_optimal_token_baseline"],
        "trainer.use_v1": True,
    },
    workaround="Set trainer.use_v1=false.",
    check="error",
    cases=r"advantage\.dispatch/(?=\S+/v1)",
    jobs=r"v1/\S*adv_estimator=(remax|\w*baseline|gdpo)",
)
def v1_fetches_too_few_fields():
    """v1 does not fetch the fields that some estimators need, such as `remax` since 0.9, and crashes with them."""
    return "sum_pi_squared" not in fields_that_v1_fetches("optimal_token_baseline")


@fault(
    "`grpo_vectorized` takes group ids for indices",
    effect='The ids "1" and "01" become one group.',
    harm="biases",
    cases=r"advantage\.group-ids",
)
def group_ids_are_used_as_indices():
    """`grpo_vectorized` parses group ids as integers and uses them as indices, so that "1" and "01" are one group."""
    return advantages("grpo_vectorized", [0.0, 1, 5, 9], ["1", "1", "01", "01"]) != advantages(
        "grpo_vectorized", [0.0, 1, 5, 9], list("aabb")
    )


@fault(
    "Group ids in a tensor give GRPO a bare KeyError",
    effect="The error does not say what is wrong.",
    harm="misleads",
    cases=r"advantage\.id-containers/grpo/tensor$",
)
def ids_in_a_tensor_raise_a_key_error():
    """With group ids in a tensor, GRPO raises a KeyError that does not say what is wrong."""
    function = get("trainer.ppo.core_algos.compute_grpo_outcome_advantage")
    return isinstance(raises(lambda: function(tensor([[1.0], [3.0]]), tensor([[1], [1]]), tensor([0, 0]))), KeyError)


@fault(
    "Group ids in a tensor make each row a group of its own",
    effect="No sample has a baseline.",
    harm="ruins",
    cases=r"advantage\.id-containers",
)
def ids_in_a_tensor_make_groups_of_one():
    """Group ids in a tensor are hashed by identity, so that each row silently becomes a group of its own."""
    function = get("trainer.ppo.core_algos.compute_rloo_outcome_advantage")
    return function(tensor([[1.0], [3.0]]), tensor([[1], [1]]), tensor([0, 0]))[0].tolist() == [[1], [3]]


@fault(
    "GAE and ReMax leave values at masked tokens",
    effect="Code that forgets the mask trains on them.",
    harm="biases",
    cases=r"advantage\.masked-zero",
)
def masked_tokens_have_advantages():
    """GAE leaves advantages at masked tokens, and ReMax leaves returns there."""
    function = get("trainer.ppo.core_algos.compute_gae_advantage_return")
    return function(tensor([[0.0, 0, 1]]), tensor([[0.5, 0, 0]]), tensor([[1, 0, 1]]), 1, 1)[0][0, 1] != 0


@fault(
    "A NaN at a masked position spreads to the advantages",
    effect="The step's gradient is NaN.",
    harm="ruins",
    cases=r"advantage\.masked/",
)
def a_masked_nan_reaches_the_advantages():
    """Estimators sum over masked positions or multiply by the mask, so that a NaN there spreads."""
    function = get("trainer.ppo.core_algos.compute_rloo_outcome_advantage")
    return function(tensor([[1, float("nan")], [0, 0]]), tensor([[1, 0], [1, 0]]), ["a", "a"])[0].isnan().any()


@fault(
    "A NaN reward or a wrong shape is not refused",
    effect="A mistake upstream becomes a wrong number, and no error.",
    harm="misleads",
    cases=r"advantage\.bad-input|loss\.aggregation-edges",
)
def bad_input_is_not_refused():
    """A NaN reward or a wrong shape is not refused, and a batch with no live token has a loss of NaN."""
    return (
        not raises(lambda: advantages("rloo", [float("nan"), 1])) and aggregated([[1.0]], [[0]], "token-mean").isnan()
    )


@fault(
    "OPO gives NaN to a group whose responses are all empty",
    effect="The step's gradient is NaN.",
    harm="ruins",
    trigger={"algorithm.adv_estimator": "opo"},
    when="every sample of a prompt is aborted",
    source="compute_opo_outcome_advantage",
    check="warning",
    cases=r"advantage\.finite",
)
def opo_divides_by_zero():
    """OPO gives NaN for a group whose responses are all empty."""
    function = get("trainer.ppo.core_algos.compute_opo_outcome_advantage")
    return function(tensor([[0.0], [0.0]]), tensor([[0], [0]]), ["a", "a"])[0].isnan().any()


@fault(
    "GAE and REINFORCE++ crash on a boolean mask",
    effect="A custom trainer that passes one fails.",
    harm="ruins",
    cases=r"advantage\.mask-dtype",
)
def gae_refuses_a_boolean_mask():
    """GAE and REINFORCE++ subtract the mask from 1, which a boolean mask does not allow."""
    function = get("trainer.ppo.core_algos.compute_gae_advantage_return")
    return raises(lambda: function(tensor([[0.0, 1]]), tensor([[0.0, 0]]), tensor([[True, True]]), 1, 1))


@fault(
    "A NaN at a masked position spreads to the loss",
    effect="The step's gradient is NaN.",
    harm="ruins",
    cases=r"loss\.(masked|aggregation)/",
)
def a_masked_nan_reaches_the_loss():
    """The `seq-mean` modes and several losses multiply by the mask, so that a NaN at a masked position spreads."""
    return aggregated([[1, float("nan")]], [[1, 0]], "seq-mean-token-mean").isnan()


@fault(
    "A NaN at a masked position stays in the gradient",
    effect="The loss looks sound, and the gradient is NaN.",
    harm="ruins",
    cases=r"loss\.(value-)?masked-gradient",
)
def a_masked_nan_reaches_the_gradient():
    """The losses mask only their result, so that a NaN at a masked position stays in the gradient."""
    values = tensor([[1.0, float("nan")]]).requires_grad_()
    get("trainer.ppo.core_algos.compute_value_loss")(values, values, values, tensor([[1, 0]]), 0.2)[0].backward()
    return values.grad.isnan().any()


@fault(
    "With the `geo_mean` loss, the gradient grows with the number of micro-batches",
    effect=(
        "Each micro-batch is averaged alone and they are then summed, so that the KL term, the entropy bonus and "
        "clipping get other weights."
    ),
    harm="biases",
    reach="common",
    trigger={f"{ACTOR}.policy_loss.loss_mode": "geo_mean"},
    when="a device's share of a mini-batch has several micro-batches",
    workaround=(
        "Set actor_rollout_ref.actor.policy_loss.loss_mode=gspo or vanilla, or make one micro-batch hold a "
        "device's whole share."
    ),
    source="compute_policy_loss_geo_mean",
    check="error",
    job={"micro_batches": True},
    cases=r"loss\.split|update\.actor/\S+/geo_mean",
)
def geo_mean_depends_on_the_split():
    """`geo_mean` averages over its own micro-batch, so that its gradient grows with the number of micro-batches."""
    return policy_loss("geo_mean", 0.0, global_batch_size=8) == policy_loss("geo_mean", 0.0, global_batch_size=1)


@fault(
    "`geo_mean`, `clip_cov` and `kl_cov` overflow on an extreme ratio",
    effect="The step's gradient is not finite.",
    harm="ruins",
    cases=r"loss\.extreme-ratio",
)
def an_extreme_ratio_overflows():
    """`geo_mean`, `clip_cov` and `kl_cov` do not bound the ratio before they exponentiate it."""
    return policy_loss("geo_mean", 100.0).isinf()


@fault(
    "Every KL name that ends in `+` crashes",
    effect="The job fails at its first update.",
    harm="ruins",
    trigger={
        f"{ACTOR}.use_kl_loss": True,
        f"{ACTOR}.kl_loss_type": ["kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+"],
    },
    workaround="Set actor_rollout_ref.actor.kl_loss_type=k2, which has the same gradient.",
    check="error",
    cases=r"loss\.kl/",
)
def the_plus_forms_do_not_work():
    """Every KL name that ends in `+` raises NotImplementedError."""
    return raises(lambda: get("trainer.ppo.core_algos.kl_penalty")(tensor([0.0]), tensor([1.0]), "k3+"))
