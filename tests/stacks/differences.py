"""What each stack computes under one name, on inputs where stacks differ. `releases.py` records it for the manual."""

import json
import math
from contextlib import suppress
from pathlib import Path

from rlconform.oracles.advantages import ADVANTAGES
from rlconform.oracles.losses import PER_RESPONSE, POLICY_LOSSES
from rlconform.protocol import Unsupported
from rlconform.protocol.maths import Kl, OwnSettings, PolicyLoss
from rlconform.rules.advantage.estimators import estimate
from rlconform.rules.shared.batches import MODES, Response, options_of

RECORDED = Path(__file__).with_name("differences.json")
REWARDS = (1.0, 1e-5, 100.0)
TOKENS = ((1.0, 0.5), (1.0, 1.5), (-1.0, 0.5), (-1.0, 4.0))  # An advantage and a ratio.
LOG_RATIOS = (1.0, -5.0, 20.0)


def advantages(backend, name):
    """Of the first of two responses with two tokens each. The other's reward is 0."""
    options = options_of(backend, {"norm_adv_by_std_in_grpo": True})
    return [estimate(backend, name, [Response("a", reward), Response("a", 0.0)], options)[0][0] for reward in REWARDS]


def slopes(backend, name):
    """By how much the objective of one token grows with its log-probability."""

    def slope(advantage, ratio):
        fields = {"log_probs": [[-3 + math.log(ratio)]], "old_log_probs": [[-3.0]], "advantages": [[advantage]]}
        return -backend.call(PolicyLoss(name=name, mode=mode_of(name), options={}, mask=[[1]], **fields))["gradient"][
            0
        ][0]

    return [slope(*token) for token in TOKENS]


def mode_of(loss):
    return "seq-mean-token-mean" if loss in PER_RESPONSE else "token-mean"


def measure(backend):
    def entry(kind, name, mode="token-mean", values=()):
        settings = backend.call(OwnSettings(kind=kind, name=name, mode=mode))
        return {"settings": settings, "values": [float(f"{value + 0.0:.3g}") for value in values]}

    found = {"estimators": {}, "losses": {}, "modes": {}, "kl": {}, "conventions": backend.conventions}
    for name in (name for name in ADVANTAGES if name in backend.offers["estimators"]):
        found["estimators"][name] = entry("estimator", name, values=advantages(backend, name))
    for name in (name for name in POLICY_LOSSES if name in backend.offers["losses"]):
        found["losses"][name] = entry("loss", name, mode_of(name), slopes(backend, name))
    for mode in (mode for mode in MODES if mode in backend.offers["modes"]):
        found["modes"][mode] = entry("loss", "vanilla", mode)
    for name in ("k1", "k2", "k3"):
        with suppress(Unsupported):
            request = Kl(name=name, log_probs=[[x - 21 for x in LOG_RATIOS]], ref_log_probs=[[-21.0] * len(LOG_RATIOS)])
            found["kl"][name] = {"values": [float(f"{value:.3g}") for value in backend.call(request)["kl"][0]]}
    return found


def record(release, backend):
    recorded = json.loads(RECORDED.read_bytes()) | {release: measure(backend)}
    lines = (f" {json.dumps(name)}: {json.dumps(found)}" for name, found in sorted(recorded.items()))
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
