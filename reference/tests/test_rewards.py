"""Built-in rewards, users' reward functions, and what validation makes of them."""

from types import SimpleNamespace

import pytest

from rlref.config import PPOConfig, load_config, omega_conf_to_dataclass
from rlref.data import gsm8k
from rlref.errors import UsageError
from rlref.training.ppo import Trial
from rlref.training.reporting import validation_metrics
from rlref.training.reward import RewardManager

MATH, GEOMETRY = "DigitalLearningGmbH/MATH-lighteval", "hiyouga/geometry3k"


def manager(*words):
    """Its responses are their own text."""
    config = omega_conf_to_dataclass(load_config("ppo_trainer", words), PPOConfig)
    return RewardManager(config, SimpleNamespace(decode=lambda text, **_: text))


@pytest.fixture
def custom(tmp_path):
    def load(body):
        source = f"import sys, numpy, torch\ndef compute_score(ground_truth, extra_info, **_):\n    return {body}\n"
        (tmp_path / "reward.py").write_text(source)
        return manager(f"custom_reward_function.path={tmp_path}/reward.py")

    return load


@pytest.mark.parametrize(
    "text", ["1,200", "3 or #### 1200.", "$1200", "1200 dollars", "1200.00\n5 is next", "1200, so"]
)
def test_gsm8k_pays_the_last_marked_number(text):
    assert gsm8k.compute_score(solution_str=f"#### {text}", ground_truth="1200") == 1


@pytest.mark.parametrize(
    "text",
    ["1/2", "1 / 2", "10", "-1", "1e3", "1,2", "1.0.5", "1 + 2", "1-2", "1 000", "1 million", "1½", "1 #### 1/2"],
)
def test_gsm8k_does_not_pay_for_the_start_of_an_answer(text):
    assert gsm8k.compute_score(solution_str=f"#### {text}", ground_truth="1") == 0


@pytest.mark.parametrize(
    ("source", "response", "truth", "score"),
    [
        ("openai/gsm8k", "4", "4", 0),
        (MATH, r"So \boxed{\frac{1}{2}}.", "0.5", 1),
        (MATH, r"\boxed{\{1, 2\}}", r"\{2,1\}", 1),
        (MATH, r"\boxed{2\sqrt{2}}", r"\sqrt8", 1),
        (MATH, r"\boxed{3}, no: \boxed{4}", "3", 0),
        (MATH, r"It is 3, or \boxed{3", "3", 0),
        (MATH, r"\boxed{}", "3", 0),
        (MATH, r"\boxed{(1, 2)}", "(2,1)", 0),
        ("math_dapo", "Work.\nAnswer: $34$.", "34", 1),
        ("math_dapo", "**Answer:** 34", 34, 1),
        ("math_dapo", "Answer: 34\nAnswer: 35", "34", -1),
        ("math_dapo", "Answer: 33 or 34", "34", -1),
        ("aime2025", r"\boxed{070}", "70", 1),
        ("aime", "70", "70", -1),
        (GEOMETRY, r"<think>Hm.</think> \boxed{12 \pi}", r"12\pi", 1),
        (GEOMETRY, r"\boxed{48}", "48", 0.9),
        (GEOMETRY, r"<think>Hm.</think> \boxed{B}", "C", 0.1),
    ],
)
def test_a_built_in_reward_pays_on_verls_scale(source, response, truth, score):
    assert manager()({"data_source": source, "reward_model": {"ground_truth": truth}}, response)["score"] == score


@pytest.mark.parametrize("body", ["extra_info['left'].pop()", "ground_truth.pop()"])
def test_each_call_gets_its_own_copy_of_the_row(custom, body):
    reward, row = custom(body), {"extra_info": {"left": [0, 1]}, "reward_model": {"ground_truth": [0, 1]}}
    assert [reward(row, "")["score"] for _ in range(4)] == [1, 1, 1, 1]


@pytest.mark.parametrize(
    "body",
    ["sys.exit(0)", "numpy.array([1.0, 2.0])", "torch.ones(2)", "{'score': numpy.ones(2)}", "'1'", "1e39", "[1]"],
)
def test_a_reward_that_is_no_number_names_the_row(custom, body):
    with pytest.raises(UsageError, match=r"^a\.jsonl, line 7: the reward"):
        custom(body)({"origin": "a.jsonl, line 7"}, "")


def test_what_is_no_number_beside_the_score_is_left_out(custom):
    reward = custom("{'score': torch.tensor(2), 'steps': numpy.ones(2), 'note': 'a', 'ok': True, 'pred': 7}")
    assert reward({}, "") == {"score": 2, "ok": 1, "pred": "7"}


def test_validation_has_the_best_and_the_majority_of_each_prompts_samples():
    votes = [*"aaab", *"cccc"]  # Only b is right.
    scores = [{"score": float(vote == "b"), "acc": float(vote == "b"), "pred": vote} for vote in votes]
    scores[0]["format"] = 0.5
    metrics = validation_metrics([Trial([], [], [], source="s", scores=each) for each in scores], 4)
    assert metrics["val-core/s/acc/mean@4"] == 1 / 8
    assert metrics["val-core/s/acc/best@4/mean"] == pytest.approx((1 - 0.75**4) / 2, abs=0.02)
    assert metrics["val-aux/s/acc/best@2/mean"] == pytest.approx((1 - 0.75**2) / 2, abs=0.02)
    # Three or four draws of b, or two with the first among them.
    assert metrics["val-core/s/acc/maj@4/mean"] == pytest.approx((13 + 27) / 256 / 2, abs=0.02)
    assert (metrics["val-aux/s/format/mean@4"], metrics["val-aux/num_turns/mean"]) == (0.5, 2)
