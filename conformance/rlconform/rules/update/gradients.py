"""Fixed weights and a fixed batch, through the stack's real engine."""

from collections.abc import Iterator
from typing import Any

from rlconform.oracles.losses import PER_RESPONSE, POLICY_LOSSES
from rlconform.rules.loss.policy import batch_independent
from rlconform.rules.shared.batches import MODES
from rlconform.rules.shared.checkpoints import MODELS
from rlconform.rules.shared.offered import declared, default_trainer, with_feature, without_v1
from rlconform.rules.shared.settings import LOSS
from rlconform.rules.update.experiment import SPLITS, Experiment, Setup, check_gradient, check_scores
from rlconform.testing import Backend, Oracle, Scope, Unsupported, Workspace, cases, expect, require, rule
from rlconform.testing.golden import Golden
from rlconform.testing.tolerances import GRADIENT, LOG_PROBS

PLAIN_PASS = "A plain forward and backward pass over each sample alone"


def _row(text: str) -> dict[str, str]:
    return dict(
        zip(("entrypoint", "model_type", "media", "loss", "mode", "split", "layout"), text.split(), strict=True)
    )


# Each loss, mode, entrypoint, model, split and layout at least once.
ACTORS = [
    _row("v0 llama text vanilla token-mean whole padded"),
    _row("v1 llama text vanilla token-mean budget packed"),
    _row("v0 llama text cispo seq-mean-token-sum-norm pairs packed"),
    _row("v1 llama text geo_mean seq-mean-token-mean pairs padded"),
    _row("v0 qwen3_5 image gspo seq-mean-token-mean pairs padded"),
    _row("v1 qwen3_5 text sapo seq-mean-token-mean singles padded"),
    _row("v1 qwen3_5_moe image vanilla seq-mean-token-sum pairs padded"),
    _row("v1 llama text gpg token-sum singles padded"),
]
PACKED_LINEAR_ATTENTION = _row("v1 qwen3_5 text vanilla token-mean whole packed")
# For a stack that has no v1. The modes that average by response hide no fault behind one of the split.
V0_ACTORS = [
    _row("v0 llama text vanilla token-mean singles padded"),
    _row("v0 llama text vanilla token-mean whole packed"),
    _row("v0 llama text vanilla seq-mean-token-mean singles padded"),
    _row("v0 llama text vanilla seq-mean-token-mean budget packed"),
]
INPUTS = [
    {"model_type": name, "media": media}
    for name in MODELS
    for media in ("text", "image")
    if (name, media) != ("llama", "image")
]


def _quick_actors(scope: Scope) -> list[dict[str, str]]:
    older = [_row("v0 qwen2_5_vl image vanilla token-mean whole padded")] if scope.model != "qwen3_5" else []
    return [*ACTORS, *(V0_ACTORS if scope.trainer == "v0" else []), *older]


def _all_actors(scope: Scope) -> Iterator[dict[str, str]]:
    for entrypoint in ("v0", "v1"):
        for loss in POLICY_LOSSES:
            modes = ["seq-mean-token-mean"] if loss in PER_RESPONSE else MODES
            yield from (_row(f"{entrypoint} llama text {loss} {mode} singles padded") for mode in modes)
        for inputs, split in ((inputs, split) for inputs in INPUTS for split in ("whole", "singles")):
            yield _row(f"{entrypoint} {inputs['model_type']} {inputs['media']} vanilla token-mean {split} padded")
        yield _row(f"{entrypoint} qwen3_5 text vanilla token-mean whole packed")


@rule("update.log-probs", source=PLAIN_PASS, keys=LOSS)
@cases(lambda scope: [*_quick_actors(scope), PACKED_LINEAR_ATTENTION])
@cases(_all_actors, tier="full")
def log_probs(backend: Backend, oracle: Oracle, files: Workspace, golden: Golden, **params: Any) -> None:
    """A sample has the log-probabilities and the entropy of a plain pass at the sampling temperature.

    That holds whether it is alone, padded or packed. Otherwise the first ratio is not 1, and clipping starts at once.
    """
    experiment = Experiment(backend, oracle, files, Setup(**params))
    seen = check_scores(experiment)
    if "entropy" not in seen or not experiment.observation:
        return
    # The golden has the plain distribution. For a stack that narrows it, the oracle stands between the two.
    plain = experiment.forward(False) if experiment.suppress and params["model_type"] != "llama" else seen
    golden(f"update/{params['model_type']}-{params['media']}", plain, LOG_PROBS["float32"])


@rule("update.actor", source=PLAIN_PASS, keys=LOSS)
@cases(_quick_actors)
@cases(_all_actors, tier="full")
def actor(backend: Backend, oracle: Oracle, files: Workspace, golden: Golden, **params: Any) -> None:
    """The actor's gradient and its reported loss are those of the whole mini-batch, however that is split.

    The loss has all its terms here: clipping, importance weights, the entropy bonus and the KL.
    """
    check_gradient(Experiment(backend, oracle, files, Setup(**params)), golden if params in ACTORS else None)


@rule("update.policy-term", source=PLAIN_PASS, keys=LOSS)
@cases(mode=["token-mean"])
@cases(mode=["seq-mean-token-mean"], tier="full")
def policy_term(backend: Backend, oracle: Oracle, files: Workspace, mode: str) -> None:
    """With no entropy bonus and no KL term, the actor's gradient does not depend on the split either.

    Most recipes train so, and a known fault in one of those terms must not hide one in the policy loss.
    """
    setup = Setup(entrypoint="v0", mode=mode, split="singles", terms="policy")
    check_gradient(Experiment(backend, oracle, files, setup))


def _fixed_modes(scope: Scope) -> Iterator[dict[str, str]]:
    return ({"term": term} for term in ("kl", "entropy") if not scope.offers or f"{term}_mode" in declared(scope))


@rule("update.terms", source=PLAIN_PASS, keys=LOSS)
@cases(_fixed_modes, mode=("token-mean", "seq-mean-token-mean"), split=("whole", "singles", "ranks"), tier="full")
def terms(backend: Backend, oracle: Oracle, files: Workspace, term: str, mode: str, split: str) -> None:
    """The KL term and the entropy bonus, each alone, are aggregated as declared, over micro-batches and over ranks.

    A known fault in one of them must not hide one in the other.
    """
    parts: dict[str, Any] = {"split": "pairs", "ranks": "2"} if split == "ranks" else {"split": split}
    check_gradient(Experiment(backend, oracle, files, Setup(entrypoint="v0", mode=mode, terms=term, **parts)))


def _without_a_formula(scope: Scope) -> list[str]:
    return [name for name in batch_independent(scope) if name not in POLICY_LOSSES]


def _selecting_by_entropy(scope: Scope) -> list[dict[str, str]]:
    has_it = "top_entropy_quantile" in scope.offers.get("options", ())
    return [{"loss": "vanilla", "split": "singles", "tokens": "top-entropy"}] if has_it else []


def _with_its_own_loss(scope: Scope) -> list[dict[str, str]]:
    """The formula's rules cover any other."""
    return [{}] if not scope.offers or "loss" in scope.offers.get("own", ()) else []


def _expect_one_gradient(first: list[float], second: list[float]) -> None:
    require(first[0] > 0, "the loss has no gradient", expected="above 0", observed=first[0])
    right, seen = ([value / first[0] for value in gradient] for gradient in (first, second))
    expect("gradient (its norm, then projections, over the whole batch's norm)", seen, right, GRADIENT["float32"])


@rule("update.masked-tail", source="A causal model's earlier tokens do not depend on later ones", harm="ruins")
@cases(_with_its_own_loss)
def masked_tail(backend: Backend, oracle: Oracle, files: Workspace) -> None:
    """Masked tokens at the end of each response change nothing in the gradient of a project's own loss.

    Otherwise it trains on tool output, or counts that in its means.
    """
    if backend.has_trait("no observations"):
        raise Unsupported("the stack has no observations")
    setups = (Setup(entrypoint="v0", split="whole", tail=tail) for tail in (0, 2))
    _expect_one_gradient(*(Experiment(backend, oracle, files, setup).observe()["gradient"] for setup in setups))


@rule("update.split", source="Gradient accumulation adds up the micro-batches' gradients", keys=LOSS)
@cases(loss=_without_a_formula, split=["singles"], tier="full")
@cases(with_feature("sampling in parts"), loss=["vanilla"], split=["sampled-in-pairs"], tier="full")
@cases(_with_its_own_loss, loss=["vanilla"], split=["singles"])
@cases(loss=["vanilla"], split=["singles"], tier="full")
@cases(_selecting_by_entropy, tier="full", held_to="should")
def split(backend: Backend, oracle: Oracle, files: Workspace, loss: str, split: str, **others: str) -> None:
    """The gradient of a loss that we have no formula for is the same in parts as it is whole.

    That holds too where one update's samples come from several calls of the sampler. Choosing the tokens of highest
    entropy within each micro-batch is common, so that this case is a `should`.
    """
    gradients = []
    for parts in ("whole", split):
        experiment = Experiment(backend, oracle, files, Setup(entrypoint="v0", loss=loss, split=parts, terms="policy"))
        if others:
            experiment.settings["top_entropy_quantile"] = 0.2
        gradients.append(experiment.observe()["gradient"])
    _expect_one_gradient(*gradients)


@rule("update.critic", source=PLAIN_PASS)
@cases(entrypoint=["v0"], model_type=["llama"], mode=["token-mean"], split=["pairs"])
@cases(entrypoint=default_trainer, model_type=["llama"], mode=["seq-mean-token-mean"], split=["singles"])
@cases(entrypoint=without_v1, model_type=["llama"], mode=["token-mean"], split=["whole"])
@cases(entrypoint=("v0", "v1"), model_type=["llama"], mode=MODES, split=["singles"], tier="full")
@cases(entrypoint=["v1"], model_type=MODELS, mode=["token-mean"], split=["pairs"], tier="full")
def critic(backend: Backend, oracle: Oracle, files: Workspace, golden: Golden, **params: Any) -> None:
    """The critic's values, gradient and reported loss are those of a plain pass, however the mini-batch is split.

    A token's value is that of the state before it. Taken one place later, it has seen the action that it judges.
    """
    experiment = Experiment(backend, oracle, files, Setup(role="critic", **params))
    expect("values", experiment.observe()["scores"], experiment.forward(False), LOG_PROBS["float32"])
    check_gradient(experiment, golden if params["mode"] == "token-mean" else None)


@rule("update.sft", source=PLAIN_PASS)
@cases(entrypoint=["sft"], model_type=["llama"], split=["budget"], layout=["packed"])
@cases(entrypoint=["sft"], model_type=["qwen3_5"], split=["singles"], layout=["padded"])
@cases(entrypoint=["sft"], model_type=MODELS, split=("whole", "pairs"), layout=["padded"], tier="full")
def sft(backend: Backend, oracle: Oracle, files: Workspace, golden: Golden, **params: Any) -> None:
    """The SFT loss is the mean over the batch's trained tokens, and its gradient does not depend on the split.

    A mean of the micro-batches' means weighs a short answer's tokens more.
    """
    check_gradient(Experiment(backend, oracle, files, Setup(role="sft", **params)), golden)


@rule("update.token-budget", source="verl's `use_dynamic_bsz`")
@cases(entrypoint=lambda scope: (scope.trainer, "sft"))
@cases(entrypoint=("v0", "v1"), role=["critic"], tier="full")
def token_budget(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, role: str = "actor") -> None:
    """No pass through the model has more tokens than the budget.

    The budget is what keeps a run within the device's memory.
    """
    setup = Setup(role="sft" if entrypoint == "sft" else role, entrypoint=entrypoint, split="budget", layout="packed")
    largest, budget = Experiment(backend, oracle, files, setup).observe()["largest_pass"], SPLITS["budget"]["tokens"]
    require(0 < largest <= budget, "a pass is over the budget", expected=f"at most {budget} tokens", observed=largest)


@rule("update.bf16", source=PLAIN_PASS, keys=LOSS)
@cases(entrypoint=["v1"], model_type=["llama"])
@cases(entrypoint=without_v1, model_type=["llama"], loss=["vanilla"], split=["whole"])
@cases(entrypoint=["v0"], model_type=["qwen3_5"], tier="full")
def bf16(backend: Backend, oracle: Oracle, files: Workspace, **params: Any) -> None:
    """In bfloat16 the log-probabilities and the gradient are those of float32, within that format's rounding.

    Real runs use no other precision, and its code path is another one.
    """
    experiment = Experiment(backend, oracle, files, Setup(**{"dtype": "bfloat16", "loss": "gpg", **params}))
    check_scores(experiment)
    check_gradient(experiment)


def _on_two_devices(scope: Scope) -> Iterator[dict[str, str]]:
    """Collectives are where devices differ most, so that a machine with two has these in its quick tier."""
    if scope.offers.get("devices", 0) >= 2:
        for role, entrypoint in (("actor", "v0"), ("critic", "v0"), ("sft", "sft")):
            yield {"role": role, "entrypoint": entrypoint, "model_type": "llama", "mode": "token-mean"}


@rule("update.ranks", source=PLAIN_PASS)
@cases(_on_two_devices)
@cases(role=("actor", "critic"), entrypoint=["v0"], model_type=["llama"], mode=MODES, tier="full")
@cases(role=["actor"], entrypoint=["v0"], model_type=["qwen3_5_moe"], mode=["token-mean"], tier="full")
@cases(role=["sft"], entrypoint=["sft"], model_type=["llama"], mode=["token-mean"], tier="full")
def ranks(backend: Backend, oracle: Oracle, files: Workspace, **params: Any) -> None:
    """Two ranks with unequal numbers of tokens give the gradient and the reported loss of one.

    Data parallelism averages the ranks' gradients, so that each must divide by the whole batch's size, not its own.
    """
    two = Experiment(backend, oracle, files, Setup(split="singles", ranks="2", **params))
    check_gradient(two)
    if terms := two.observe().get("metrics"):
        one = Experiment(backend, oracle, files, Setup(split="singles", **params))
        expect("reported terms of the loss, against one rank", terms, one.observe()["metrics"], GRADIENT["float32"])
