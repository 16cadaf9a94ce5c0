"""Where sound stacks differ. An adapter declares its stack's choice, and the oracles then hold the stack to it."""

from typing import Annotated, Literal, TypedDict

Mode = Literal["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
Whitening = Literal["unbiased", "biased", "unbiased by response"]


class Conventions(TypedDict, total=False):
    groups: Annotated[
        Literal["by id", "by position"], "By position, a group is a run of adjacent rows, and all have one size."
    ]
    rewards: Annotated[Literal["by token", "by response"], "By response, a reward is one number, for the last token."]
    advantages: Annotated[Literal["by token", "by response"], "By response, an answer's row has one number."]
    alignment: Annotated[Literal["left", "right"], "The side of its row at which an answer's response lies."]
    epsilon: Annotated[float, "What GRPO adds to a group's deviation."]
    whitening: Annotated[Whitening, "The variance by which GAE and REINFORCE++ divide."]
    batch_whitening: Annotated[Whitening, "The same for the option `whiten_advantages`."]
    score_clamp: Annotated[float | None, "The bound on a response's reward, once its baseline is taken off."]
    kl_in_reward: Annotated[
        Literal["before the baseline", "after the baseline"], "After it, a token pays for the KL from itself on."
    ]
    kl_clamps: Annotated[dict[str, float], "The bound on each of `k1`, `k2`, `k3` and `abs` that has one."]
    cispo_clip: Annotated[Literal["both sides", "above"], "Where CISPO's weight is bounded."]
    gspo_gradient: Annotated[
        Literal["by token", "by sequence"], "By sequence, each token gets the mean of its response's advantages."
    ]
    kl_mode: Annotated[Mode | None, "How the KL term is aggregated, if not as the policy loss is."]
    entropy_mode: Annotated[Mode | None, "The same for the entropy bonus."]
    rloo_mode: Annotated[Mode | None, "The mode that a run with RLOO always has."]
    weight_decay: Annotated[Literal["all weights", "matrices"], "What AdamW decays."]
    value_bias: Annotated[bool, "Whether the critic's head has a bias."]


USUAL = Conventions(
    groups="by id",
    rewards="by token",
    advantages="by token",
    alignment="left",
    epsilon=1e-6,
    whitening="unbiased",
    batch_whitening="unbiased",
    score_clamp=None,
    kl_in_reward="before the baseline",
    kl_clamps={"k3": 10.0},
    cispo_clip="both sides",
    gspo_gradient="by token",
    kl_mode=None,
    entropy_mode=None,
    rloo_mode=None,
    weight_decay="all weights",
    value_bias=True,
)
