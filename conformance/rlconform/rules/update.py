"""Fixed weights and a fixed batch, through the stack's real engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlconform.catalog import Scope, cases, rule
from rlconform.client import Backend, Oracle
from rlconform.compare import expect, require
from rlconform.golden import Golden
from rlconform.oracles.losses import POLICY_LOSSES
from rlconform.rules._batches import MODES, has_trait, options_of, require_offered, with_defaults
from rlconform.rules._checkpoints import MODELS, OLDER_VISION, value_head
from rlconform.rules._conversations import sized_for
from rlconform.rules._tolerances import GRADIENT, LOG_PROBS
from rlconform.rules._wiring import V0_WITHOUT_V1
from rlconform.rules.loss import LOG_RATIOS, PER_RESPONSE, options_for
from rlconform.workspace import Workspace

PLAIN_PASS = "A plain forward and backward pass over each sample alone"
TEMPERATURE = 0.8
RESPONSE_LENGTH = 8  # A stack without `loss_scale_factor` divides by this.
CLIPS = {"clip_ratio": 0.2, "clip_ratio_low": 0.2, "clip_ratio_high": 0.4, "clip_ratio_c": 3.0}
PICTURE, PLACEHOLDERS = {"size": [16, 24], "shade": 3}, [294, *[296] * 6, 295]
SPLITS = {"whole": {"size": 4}, "pairs": {"size": 2}, "singles": {"size": 1}, "budget": {"tokens": 48}}


def samples_of(model_type: str, media: str, observation: bool) -> list[dict[str, Any]]:
    """Two prompts with two responses each, all of unequal lengths. One may have an observation in it."""
    first = [292, 273, 10, *(PLACEHOLDERS if media == "image" else range(70, 78)), *range(97, 106), 293, 10]
    second = [292, 273, 10, *range(110, 125), 293]
    rows = [(first, "111111"), (first, "1"), (second, "11001" if observation else "11111"), (second, "111")]
    return [
        {
            "prompt": prompt,
            "response": [48 + 11 * row + 3 * t for t in range(len(shape))],
            "mask": [int(bit) for bit in shape],
            "images": [sized_for(model_type, PICTURE)] if media == "image" and prompt is first else [],
        }
        for row, (prompt, shape) in enumerate(rows)
    ]


@dataclass(frozen=True)
class Setup:
    role: str = "actor"
    entrypoint: str = "v1"
    model_type: str = "llama"
    media: str = "text"
    loss: str = "vanilla"
    mode: str = "token-mean"
    split: str = "pairs"
    layout: str = "padded"
    dtype: str = "float32"
    ranks: str = "1"
    terms: str = "all"


class Experiment:
    """One setup, as the stack computes it and as the oracle does."""

    def __init__(self, backend: Backend, oracle: Oracle, files: Workspace, setup: Setup) -> None:
        self.backend, self.oracle, self.setup = backend, oracle, setup
        self.path = files.checkpoint(setup.model_type, *[value_head] * (setup.role == "critic"))
        # A stack may take the media placeholders out of the distribution, if it samples without them too.
        self.suppress = has_trait(backend, "suppresses placeholders")
        self.observation = setup.role == "sft" or not has_trait(backend, "no observations")
        self.weighted = not has_trait(backend, "no importance weights")
        entropy_bonus = setup.terms == "all" and not has_trait(backend, "no entropy bonus")
        self.entropy_mode = "token-mean" if has_trait(backend, "entropy bonus by token") else setup.mode
        self.as_in_the_goldens = (
            self.observation and self.weighted and entropy_bonus and self.entropy_mode == setup.mode
        )
        self.settings: dict[str, Any] = {} if setup.role == "sft" else {"loss_agg_mode": setup.mode}
        if setup.mode == "seq-mean-token-sum-norm":
            self.settings |= options_of(backend, {"loss_scale_factor": RESPONSE_LENGTH})
        if setup.role == "critic":
            self.settings["cliprange_value"] = 0.2
        if setup.role == "actor":
            require_offered(backend, "losses", setup.loss)
            self.settings |= {"policy_loss.loss_mode": setup.loss, "temperature": TEMPERATURE}
            self.settings |= options_for(backend, setup.loss, CLIPS)
            self.settings |= {"entropy_coeff": 0.05 if entropy_bonus else 0.0, "use_kl_loss": setup.terms == "all"}
            if setup.terms == "all":
                self.settings |= {"kl_loss_coef": 0.25, "kl_loss_type": "low_var_kl"}
        require_offered(backend, "modes", setup.mode)

    def plain_samples(self) -> list[dict[str, Any]]:
        return samples_of(self.setup.model_type, self.setup.media, self.observation)

    def forward(self, suppress: bool) -> dict[str, Any]:
        temperature = self.settings.get("temperature", 1.0)
        return self.oracle.call(
            "model.forward",
            path=self.path,
            samples=self.plain_samples(),
            temperature=temperature,
            suppress=suppress,
        )

    def samples(self) -> list[dict[str, Any]]:
        """Off-policy, on both sides of the clips.

        In bfloat16 on-policy, or its rounding would decide what is clipped.
        """
        samples = self.plain_samples()
        now = next(iter(self.forward(self.suppress).values()))
        for row, (sample, values) in enumerate(zip(samples, now, strict=True)):
            moves = [
                LOG_RATIOS[(3 * row + 2 * t + 1) % 10] * (self.setup.dtype == "float32") for t in range(len(values))
            ]
            old = [round(value - move, 4) for value, move in zip(values, moves, strict=True)]
            targets = [(1.0, -0.5, -1.5, 0.75)[row]] * len(old)
            if self.setup.role == "critic":
                sample |= {"old_values": old, "returns": targets}
            elif self.setup.role == "actor":
                sample |= {
                    "old_log_probs": old,
                    "advantages": targets,
                    "ref_log_probs": [value + 0.25 for value in old],
                }
                if self.weighted:
                    sample["weights"] = [(0.5, 1.5, 1.0)[(row + t) % 3] for t in range(len(old))]
        return samples

    def observe(self) -> dict[str, Any]:
        setup = self.setup
        return self.backend.call(
            "update",
            patience=3 if setup.ranks != "1" else 1,
            role=setup.role,
            entrypoint=setup.entrypoint,
            model=self.path,
            samples=self.samples(),
            settings=self.settings,
            split=SPLITS[setup.split],
            packed=setup.layout == "packed",
            dtype=setup.dtype,
            ranks=int(setup.ranks),
        )

    def right(self, suppress: bool) -> dict[str, Any]:
        settings = with_defaults(self.backend, self.settings) | {"loss_scale_factor": RESPONSE_LENGTH}
        settings["entropy_agg_mode"] = self.entropy_mode
        arguments = {"path": self.path, "role": self.setup.role, "settings": settings, "suppress": suppress}
        return self.oracle.call("model.update", samples=self.samples(), **arguments)


def _row(text: str) -> dict[str, str]:
    return dict(
        zip(("entrypoint", "model_type", "media", "loss", "mode", "split", "layout"), text.split(), strict=True)
    )


# Each loss, mode, entrypoint, model, split and layout at least once.
ACTORS = [
    _row("v0 llama text vanilla token-mean whole padded"),
    _row("v1 llama text vanilla token-mean budget packed"),
    _row("v0 llama text cispo seq-mean-token-sum-norm pairs packed"),
    _row("v1 llama text gpg token-sum singles padded"),
    _row("v1 llama text geo_mean seq-mean-token-mean pairs padded"),
    _row("v0 qwen3_5 image gspo seq-mean-token-mean pairs padded"),
    _row("v1 qwen3_5 text sapo seq-mean-token-mean singles padded"),
    _row("v1 qwen3_5_moe image vanilla seq-mean-token-sum pairs padded"),
    _row("v0 qwen3_5_moe text vanilla token-mean whole padded"),
]
# For a stack that has no v1, or no Qwen3.5. The modes that average by response hide no fault behind one of the split.
SPARE_ACTORS = [
    _row("v0 llama text vanilla token-mean singles padded") | {"entrypoint": V0_WITHOUT_V1},
    _row("v0 llama text vanilla token-mean whole packed") | {"entrypoint": V0_WITHOUT_V1},
    _row("v0 llama text vanilla seq-mean-token-mean singles padded") | {"entrypoint": V0_WITHOUT_V1},
    _row("v0 llama text vanilla seq-mean-token-mean budget packed") | {"entrypoint": V0_WITHOUT_V1},
    _row("v0 qwen2_5_vl image vanilla token-mean whole padded") | {"model_type": OLDER_VISION},
]
INPUTS = [
    {"model_type": name, "media": media}
    for name in MODELS
    for media in ("text", "image")
    if (name, media) != ("llama", "image")
]


def _all_actors(scope: Scope) -> Iterator[dict[str, str]]:
    for entrypoint in ("v0", "v1"):
        for loss in POLICY_LOSSES:
            modes = ["seq-mean-token-mean"] if loss in PER_RESPONSE else MODES
            yield from (_row(f"{entrypoint} llama text {loss} {mode} singles padded") for mode in modes)
        for inputs, split in ((inputs, split) for inputs in INPUTS for split in ("whole", "singles")):
            yield _row(f"{entrypoint} {inputs['model_type']} {inputs['media']} vanilla token-mean {split} padded")
        yield _row(f"{entrypoint} qwen3_5 text vanilla token-mean whole packed")


def check_scores(experiment: Experiment) -> dict[str, Any]:
    """A stack may leave the entropy to its update."""
    seen, right = dict(experiment.observe()["scores"]), experiment.forward(experiment.suppress)
    if seen.get("entropy", ...) is None:
        del seen["entropy"], right["entropy"]
    expect("scores", seen, right, LOG_PROBS[experiment.setup.dtype])
    return seen


def check_gradient(experiment: Experiment, golden: Golden | None = None) -> None:
    seen = experiment.observe()
    right = experiment.right(experiment.suppress)
    setup = experiment.setup
    scale = right["gradient"][0]
    scaled = [[value / scale for value in side["gradient"]] for side in (seen, right)]
    expect("gradient (its norm, then projections, over the right norm)", scaled[0], scaled[1], GRADIENT[setup.dtype])
    if seen["reported_norm"] is not None:
        expect("reported gradient norm, over the right one", seen["reported_norm"] / scale, 1.0, GRADIENT[setup.dtype])
    if seen["loss"] is None:  # Some stacks report only its terms.
        return
    expect("reported loss", seen["loss"], right["loss"], GRADIENT[setup.dtype])
    if golden and experiment.as_in_the_goldens and setup.model_type == "llama" and setup.dtype == "float32":
        name = "-".join([setup.role, setup.loss, setup.mode] if setup.role == "actor" else [setup.role, setup.mode])
        golden(f"update/{name}", [seen["loss"], *scaled[0][1:]], GRADIENT[setup.dtype])


@rule("update.log-probs", source=PLAIN_PASS)
@cases(lambda _: [*ACTORS, *SPARE_ACTORS])
@cases(_all_actors, tier="full")
def log_probs(backend: Backend, oracle: Oracle, files: Workspace, golden: Golden, **params: str) -> None:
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


@rule("update.actor", source=PLAIN_PASS)
@cases(lambda _: [*ACTORS, *SPARE_ACTORS])
@cases(_all_actors, tier="full")
def actor(backend: Backend, oracle: Oracle, files: Workspace, golden: Golden, **params: str) -> None:
    """The actor's gradient and its reported loss are those of the whole mini-batch, however that is split.

    The loss has all its terms here: clipping, importance weights, the entropy bonus and the KL.
    """
    check_gradient(Experiment(backend, oracle, files, Setup(**params)), golden if params in ACTORS else None)


@rule("update.policy-term", source=PLAIN_PASS)
@cases(mode=["token-mean"])
@cases(mode=["seq-mean-token-mean"], tier="full")
def policy_term(backend: Backend, oracle: Oracle, files: Workspace, mode: str) -> None:
    """With no entropy bonus and no KL term, the actor's gradient does not depend on the split either.

    Most recipes train so, and a known fault in one of those terms must not hide one in the policy loss.
    """
    setup = Setup(entrypoint="v0", mode=mode, split="singles", terms="policy")
    check_gradient(Experiment(backend, oracle, files, setup))


@rule("update.critic", source=PLAIN_PASS)
@cases(entrypoint=["v0"], model_type=["llama"], mode=["token-mean"], split=["pairs"])
@cases(entrypoint=("v1", V0_WITHOUT_V1), model_type=["llama"], mode=["seq-mean-token-mean"], split=["singles"])
@cases(entrypoint=[V0_WITHOUT_V1], model_type=["llama"], mode=["token-mean"], split=["whole"])
@cases(entrypoint=("v0", "v1"), model_type=["llama"], mode=MODES, split=["singles"], tier="full")
@cases(entrypoint=["v1"], model_type=MODELS, mode=["token-mean"], split=["pairs"], tier="full")
def critic(backend: Backend, oracle: Oracle, files: Workspace, golden: Golden, **params: str) -> None:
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
def sft(backend: Backend, oracle: Oracle, files: Workspace, golden: Golden, **params: str) -> None:
    """The SFT loss is the mean over the batch's trained tokens, and its gradient does not depend on the split.

    A mean of the micro-batches' means weighs a short answer's tokens more.
    """
    check_gradient(Experiment(backend, oracle, files, Setup(role="sft", **params)), golden)


@rule("update.token-budget", source="verl's `use_dynamic_bsz`")
@cases(entrypoint=("v1", V0_WITHOUT_V1, "sft"))
def token_budget(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str) -> None:
    """No pass through the model has more tokens than the budget.

    The budget is what keeps a run within the device's memory.
    """
    setup = Setup(
        role="sft" if entrypoint == "sft" else "actor", entrypoint=entrypoint, split="budget", layout="packed"
    )
    largest, budget = Experiment(backend, oracle, files, setup).observe()["largest_pass"], SPLITS["budget"]["tokens"]
    require(0 < largest <= budget, "a pass is over the budget", expected=f"at most {budget} tokens", observed=largest)


@rule("update.bf16", source=PLAIN_PASS)
@cases(entrypoint=["v1"], model_type=["llama"])
@cases(entrypoint=[V0_WITHOUT_V1], model_type=["llama"], loss=["vanilla"], split=["whole"])
@cases(entrypoint=["v0"], model_type=["qwen3_5"], tier="full")
def bf16(backend: Backend, oracle: Oracle, files: Workspace, **params: str) -> None:
    """In bfloat16 the log-probabilities and the gradient are those of float32, within that format's rounding.

    Real runs use no other precision, and its code path is another one.
    """
    experiment = Experiment(backend, oracle, files, Setup(**{"dtype": "bfloat16", "loss": "gpg", **params}))
    check_scores(experiment)
    check_gradient(experiment)


@rule("update.ranks", source=PLAIN_PASS)
@cases(role=("actor", "critic"), entrypoint=["v0"], model_type=["llama"], mode=MODES, tier="full")
@cases(role=["actor"], entrypoint=["v0"], model_type=["qwen3_5_moe"], mode=["token-mean"], tier="full")
@cases(role=["sft"], entrypoint=["sft"], model_type=["llama"], mode=["token-mean"], tier="full")
def ranks(backend: Backend, oracle: Oracle, files: Workspace, **params: str) -> None:
    """Two ranks with unequal numbers of tokens give the gradient and the reported loss of one.

    Data parallelism averages the ranks' gradients, so that each must divide by the whole batch's size, not its own.
    """
    check_gradient(Experiment(backend, oracle, files, Setup(split="singles", ranks="2", **params)))
