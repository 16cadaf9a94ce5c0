"""One update on fixed weights and a fixed batch, as the stack computes it and as the oracle does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlconform.laws.explanations import explained
from rlconform.laws.policies import causes
from rlconform.laws.update import FIELDS, PlainUpdate, gradient
from rlconform.protocol import NotAdapted
from rlconform.protocol.record import Record
from rlconform.protocol.request import Settings
from rlconform.protocol.training import Sample, Teacher, Update, Updated
from rlconform.rules.loss.policy import LOG_RATIOS, options_for
from rlconform.rules.shared.batches import options_of, with_defaults
from rlconform.rules.shared.checkpoints import small_weights, value_head, value_head_without_bias
from rlconform.rules.tokens.conversations import sized_for
from rlconform.testing import Backend, Oracle, Workspace, agrees, expect
from rlconform.testing.golden import Golden
from rlconform.testing.tolerances import GRADIENT, LOG_PROBS

TEMPERATURE = 0.8
RESPONSE_LENGTH = 8  # A stack without `loss_scale_factor` divides by this.
CLIPS = {"clip_ratio": 0.2, "clip_ratio_low": 0.2, "clip_ratio_high": 0.4, "clip_ratio_c": 3.0}
PICTURE, PLACEHOLDERS = {"size": [16, 24], "shade": 3}, [294, *[296] * 6, 295]
SPLITS = {"whole": {"size": 4}, "pairs": {"size": 2}, "singles": {"size": 1}, "budget": {"tokens": 48}}
SPLITS["sampled-in-pairs"] = {"size": 1, "sampled": 2}


def samples_of(model_type: str, media: str, observation: bool) -> list[Sample]:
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


def _teacher(sample: Sample, loss: Settings) -> Teacher:
    """No two neighbours have the same answer."""
    count = loss["topk"] if loss["loss_mode"] == "forward_kl_topk" else 1
    tokens = (sample["prompt"] + sample["response"])[1:]
    ids = [[(token + 5 * rank) % 304 for rank in range(count)] for token in tokens]
    return {"ids": ids, "log_probs": [[-1 - rank - token % 7 / 4 for rank in range(count)] for token in tokens]}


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
    terms: str = "all"  # Or the `policy` term alone, or that and the `kl` or the `entropy`.
    tail: int = 0  # So many masked tokens follow each response.
    even: bool = False  # Whether one follows where a row would have an odd length.
    edits: tuple[Callable[[Path], None], ...] = ()  # Of the checkpoint.
    config: Settings | None = None
    engines: tuple[str, ...] = ()
    distillation: Settings | None = None  # The keys of its loss.


class Experiment:
    """One setup, as the stack computes it and as the oracle does."""

    def __init__(self, backend: Backend, oracle: Oracle, files: Workspace, setup: Setup) -> None:
        self.backend, self.oracle, self.files, self.setup = backend, oracle, files, setup
        head = (
            value_head
            if backend.conventions["value_bias"] and "megatron" not in setup.engines
            else value_head_without_bias
        )
        edits = [*setup.edits, head] if setup.role == "critic" else [*setup.edits]
        if setup.dtype == "bfloat16":
            edits.append(small_weights)
        self.path = files.checkpoint(setup.model_type, *edits)
        # A stack may take the media placeholders out of the distribution, if it samples without them too.
        self.suppress = backend.has_trait("suppresses placeholders")
        self.observation = setup.role == "sft" or not backend.has_trait("no observations")
        self.weighted = not backend.has_trait("no importance weights") and not setup.distillation
        entropy_bonus = setup.terms in ("all", "entropy") and not backend.has_trait("no entropy bonus")
        usual = backend.is_usual("kl_mode", "entropy_mode", "cispo_clip", "value_bias")
        self.as_in_the_goldens = self.observation and self.weighted and entropy_bonus and usual
        self.settings: dict[str, Any] = {} if setup.role == "sft" else {"loss_agg_mode": setup.mode}
        if setup.mode == "seq-mean-token-sum-norm":
            self.settings |= options_of(backend, {"loss_scale_factor": RESPONSE_LENGTH})
        if setup.role == "critic":
            self.settings["cliprange_value"] = 0.2
        if setup.role == "actor":
            backend.require_offered("losses", setup.loss)
            kl_term = setup.terms in ("all", "kl")
            self.settings |= {"policy_loss.loss_mode": setup.loss, "temperature": TEMPERATURE}
            self.settings |= options_for(backend, setup.loss, CLIPS)
            self.settings |= {"entropy_coeff": 0.05 if entropy_bonus else 0.0, "use_kl_loss": kl_term}
            if kl_term:
                self.settings |= {"kl_loss_coef": 0.25, "kl_loss_type": "low_var_kl"}
        backend.require_offered("modes", setup.mode)

    def plain_samples(self) -> list[Sample]:
        samples = samples_of(self.setup.model_type, self.setup.media, self.observation)
        for sample in samples:
            tail = self.setup.tail + self.setup.even * len(sample["prompt"] + sample["response"]) % 2
            sample["response"] += [33] * tail
            sample["mask"] += [0] * tail
        return samples

    def forward(self, suppress: bool) -> dict[str, Any]:
        temperature = self.settings.get("temperature", 1.0)
        return self.oracle.call(
            "model.forward",
            path=self.path,
            samples=self.plain_samples(),
            temperature=temperature,
            suppress=suppress,
        )

    def samples(self) -> list[Sample]:
        """Off-policy, on both sides of the clips.

        In bfloat16 on-policy, or its rounding would decide what is clipped.
        """
        samples = self.plain_samples()
        now = next(iter(self.forward(self.suppress).values()))
        for row, (sample, values) in enumerate(zip(samples, now, strict=True)):
            moves = [LOG_RATIOS[(3 * row + 2 * t + 1) % 10] for t in range(len(values))]
            if self.setup.dtype != "float32":
                moves = [0.0] * len(values)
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
                if self.setup.distillation:
                    sample["teacher"] = _teacher(sample, self.setup.distillation)
        return samples

    def request(self) -> Update:
        setup, config = self.setup, self.setup.config
        if setup.distillation:
            loss = {f"distillation.distillation_loss.{key}": value for key, value in setup.distillation.items()}
            config = {**(config or {}), "distillation.enabled": True, **loss}
        if config and not self.backend.takes_config_keys:
            raise NotAdapted("the adapter does not say that it takes config keys in an update")
        return Update(
            role=setup.role,
            entrypoint=setup.entrypoint,
            model=self.path,
            samples=self.samples(),
            settings=self.settings,
            split=SPLITS[setup.split],
            packed=setup.layout == "packed",
            dtype=setup.dtype,
            ranks=int(setup.ranks),
            config=config,
            engines=list(setup.engines) or None,
        )

    def observe(self) -> Updated:
        return self.backend.call(self.request(), patience=3 if self.setup.engines or self.setup.ranks != "1" else 1)

    def record(self) -> Record:
        """The request's fields are 0 at masked tokens, as the adapters give them."""
        seen, setup = self.observe(), self.setup
        rows: Any = []
        for sample in map(dict[str, Any], self.samples()):
            for name in FIELDS.keys() & sample.keys():
                values = iter(sample.pop(name))
                sample[FIELDS[name]] = [next(values) if bit else 0.0 for bit in sample["mask"]]
            rows.append(sample)
        reported: Any = {key: value for key in ("loss", "reported_norm") if (value := dict(seen).get(key)) is not None}
        update = {"gradient": seen["gradient"][0], "projections": seen["gradient"][1:], **reported}
        loss = with_defaults(self.backend, self.settings) | {"loss_scale_factor": RESPONSE_LENGTH}
        settings: Any = {"role": setup.role, "dtype": setup.dtype, "loss": loss | {"distillation": setup.distillation}}
        settings |= {"temperature": TEMPERATURE, "suppresses_placeholders": self.suppress}
        settings["own"] = self.backend.offers.get("own", [])
        if size := SPLITS[setup.split].get("size"):
            settings["micro_batch_size"] = size
        step: Any = {"weights": self.path, "rows": rows, "updates": [update]}
        return {"settings": settings, "model": self.path, "steps": [step]}

    def plain_update(self) -> PlainUpdate:
        return PlainUpdate(record := self.record(), record["steps"][0], self.oracle)


def check_scores(experiment: Experiment) -> Mapping[str, Any]:
    """A stack may leave the entropy to its update."""
    seen: Any = dict(experiment.observe()["scores"] or {})
    right, tolerance = experiment.forward(experiment.suppress), LOG_PROBS[experiment.setup.dtype]
    if seen.get("entropy", ...) is None:
        del seen["entropy"], right["entropy"]
    record, given, plain = experiment.record(), seen.get("log_probs"), right.get("log_probs", [])
    usual = causes(record, experiment.oracle, experiment.path, record["steps"][0]["rows"], given, plain, tolerance)
    with explained("The actor", "trainer", usual if given and not agrees(given, plain, tolerance) else ()):
        expect("scores", seen, right, tolerance)
    return seen


def check_gradient(experiment: Experiment, golden: Golden | None = None) -> None:
    seen, setup = experiment.observe(), experiment.setup
    gradient(experiment.record(), experiment.oracle)
    if seen["loss"] is None:  # Some stacks report only its terms.
        return
    if golden and experiment.as_in_the_goldens and setup.model_type == "llama" and setup.dtype == "float32":
        name = "-".join([setup.role, setup.loss, setup.mode] if setup.role == "actor" else [setup.role, setup.mode])
        plain = experiment.plain_update()
        golden(f"update/{name}", [seen["loss"], *plain.scaled(plain.compute(plain.rows))[0][1:]], GRADIENT[setup.dtype])
