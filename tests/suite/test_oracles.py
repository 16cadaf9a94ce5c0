"""The oracles, against examples that were worked on paper."""

import math

import pytest

from rlconform.oracles import losses
from rlconform.oracles.advantages import ADVANTAGES, RETURNS, Problem


def flat(rows):
    return [value for row in rows for value in row]


@pytest.mark.parametrize(
    ("name", "options", "right"),
    [
        ("rloo", {}, [1 - 4, 2 - 3.5, 6 - 1.5, 6 - 1.5]),
        ("grpo", {}, [-2 / 7**0.5, -1 / 7**0.5, 3 / 7**0.5, 3 / 7**0.5]),
        ("grpo", {"norm_adv_by_std_in_grpo": False}, [-2, -1, 3, 3]),
        ("grpo_passk", {"norm_adv_by_std_in_grpo": False}, [0, 0, 4, 4]),
        ("opo", {}, [1 - 3.75, 2 - 3.75, 6 - 3.75, 6 - 3.75]),
        ("remax", {}, [0.5, 1.5, 5.5, 5.5]),
        # Centred: -2, -1, 3, 3, whose mean is 3/4 and whose variance is 83/12.
        ("reinforce_plus_plus_baseline", {}, [(value - 0.75) / (83 / 12) ** 0.5 for value in (-2, -1, 3, 3)]),
    ],
)
def test_rewards_of_1_2_and_6(name, options, right):
    problem = Problem([[1.0], [2.0], [0.0, 6.0]], [], ["a"] * 3, [0.5] * 3, options)
    assert flat(ADVANTAGES[name](problem)) == pytest.approx(right, abs=1e-5)


def test_gpg_doubles_when_half_of_the_batch_has_nothing_to_teach():
    assert flat(ADVANTAGES["gpg"](Problem([[1.0], [0.0], [1.0], [1.0]], [], list("aabb"), [], {}))) == [1, -1, 0, 0]


def test_gae_over_two_tokens():
    # δ = 0 + 0.5 * 2 - 0.5 = 0.5 and 4 - 2 = 2, so that A = 0.5 + 0.25 * 2 = 1 and 2.
    problem = Problem([[0.0, 4.0]], [[0.5, 2.0]], ["a"], [], {"gamma": 0.5, "lam": 0.5})
    assert RETURNS["gae"](problem) == [[1.5, 4.0]]
    assert flat(ADVANTAGES["gae"](problem)) == pytest.approx([-(0.5**0.5), 0.5**0.5])


@pytest.mark.parametrize(
    ("name", "ratio", "advantage", "loss", "slope"),
    [
        ("vanilla", 1.1, 2, -2.2, -2.2),
        ("vanilla", 1.5, 2, -2.4, 0),
        ("vanilla", 0.5, -2, 1.6, 0),
        ("vanilla", 2, -2, 4, 4),
        ("vanilla", 5, -2, 6, 0),
        ("gspo", 5, -2, 10, 10),
        ("cispo", 1.5, 2, -2.4 * math.log(1.5), -2.4),
        ("sapo", 1, 2, -4, -2),
        ("geo_mean", 2, 2, -2 * math.exp(0.2), 0),
        ("gpg", 2, 2, -2 * math.log(2), -2),
    ],
)
def test_a_loss_of_one_token(name, ratio, advantage, loss, slope):
    def function(x, frozen):
        return losses.policy_losses(name, x, frozen, [[0.0]], [[advantage]], [[1.0]], {})[0][0]

    value, gradient = losses.value_and_gradient(function, [[math.log(ratio)]])
    assert (value, gradient[0][0]) == pytest.approx((loss, slope), abs=1e-6)


def test_the_modes():
    modes = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
    assert [losses.aggregate([[1.0, 3.0], [8.0]], mode, 4) for mode in modes] == [4, 12, 6, 5, 1.5]


def test_kl_value_error_and_entropy():
    assert [losses.kl(name, 0, 0, 1) for name in ("k1", "abs", "k2", "k3")] == pytest.approx([-1, 1, 0.5, math.e - 2])
    assert losses.value_error(2, 0, 3, 0.5) == 2.5**2 / 2
    assert losses.entropy([7.0] * 4) == pytest.approx(math.log(4))
