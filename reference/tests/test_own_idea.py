"""A user's estimator and loss, in one file."""

import re
import sys

import pytest

from rlref.algorithms import ADV_ESTIMATOR_REGISTRY, POLICY_LOSS_REGISTRY
from rlref.errors import UsageError

SHORT = ["data.train_max_samples=32", "data.val_files=null", "trainer.total_training_steps=2"]
ASKS_FOR_ALL = """
from rlref import algorithms

seen = []

@algorithms.register_adv_est("asks")
def asks(token_level_rewards, entropy, old_log_probs, reward_extra, step, alpha):
    seen.append((entropy, old_log_probs, reward_extra["acc"], step, alpha))
    return token_level_rewards, token_level_rewards

@algorithms.register_policy_loss("asks")
def loss(old, new, advantages, mask, mode, config, weights, *, entropy, reward_extra, step, alpha):
    seen.append((entropy, new, reward_extra["acc"], step, alpha))
    return -(new * advantages + alpha * entropy).sum(), {}
"""


@pytest.fixture
def idea(toy, tmp_path, monkeypatch):
    def run(text, *words):
        (tmp_path / "my_idea.py").write_text(text)
        return toy().run("run", *SHORT, "actor_rollout_ref.model.external_lib=my_idea", *words)

    monkeypatch.syspath_prepend(tmp_path)
    before = {id(registry): set(registry) for registry in (ADV_ESTIMATOR_REGISTRY, POLICY_LOSS_REGISTRY)}
    yield run
    sys.modules.pop("my_idea", None)
    for registry in (ADV_ESTIMATOR_REGISTRY, POLICY_LOSS_REGISTRY):
        for name in set(registry) - before[id(registry)]:
            del registry[name]


def test_the_manuals_example_trains_and_its_key_matters(idea, fixtures):
    section = (fixtures.parent / "docs/training.md").read_text("utf-8").partition("## An idea of your own")[2]
    code, commands = (re.search(rf"(?s)```{kind}\n(.*?)```", section)[1] for kind in ("python", "sh"))
    words = re.findall(r"\S+=\S+", commands)
    norms = [idea(code, *words, *more)[-1][1]["actor/grad_norm"] for more in ([], ["algorithm.custom.my_alpha=0"])]
    assert 0 < norms[0] != norms[1]


CHOSEN = ["algorithm.adv_estimator=asks", "actor_rollout_ref.actor.policy_loss.loss_mode=asks"]


def test_each_gets_what_it_asks_for(idea):
    metrics = idea(ASKS_FOR_ALL, *CHOSEN, "+algorithm.custom.alpha=0.4")
    seen = sys.modules["my_idea"].seen
    assert [each[3:] for each in seen] == [(1, 0.4), (1, 0.4), (2, 0.4), (2, 0.4)]
    for of_the_estimator, of_the_loss in zip(seen[0][:3], seen[1][:3], strict=True):
        assert of_the_estimator.allclose(of_the_loss, atol=1e-5)
    assert seen[0][0].mean().item() == pytest.approx(metrics[0][1]["actor/entropy"], rel=1e-4)
    assert (seen[0][2].mean().item(), seen[1][0].requires_grad) == (metrics[0][1]["critic/score/mean"], True)


@pytest.mark.parametrize(
    ("words", "message"),
    [(["+algorithm.custom.alpah=1"], "custom.alpah: neither .* Did you mean 'alpha'"), ([], "asks takes 'alpha'")],
)
def test_a_key_that_is_misspelt_or_missing_is_named(idea, words, message):
    with pytest.raises(UsageError, match=message):
        idea(ASKS_FOR_ALL, *CHOSEN, *words)
