"""Fixed weights and a fixed batch, through the stack's engine for Megatron."""

from typing import Any

from rlconform.protocol.settings import MODEL
from rlconform.rules.megatron.layouts import PAIRS, PARALLEL, layout_of
from rlconform.rules.shared.batches import MODES
from rlconform.rules.shared.engines import dtype_on_an_engine, engine_rule
from rlconform.rules.update.experiment import Experiment, Setup, check_gradient, check_scores
from rlconform.rules.update.gradients import PLAIN_PASS
from rlconform.testing import Backend, Oracle, Workspace, cases
from rlconform.testing.catalog import Keys

LAYOUT: Keys = {"rows": (f"{MODEL}.use_remove_padding", {"packed": True, "padded": False})}
ON_MEGATRON = {"actor_rollout_ref.actor.strategy": "megatron"}
BOTH_WAYS = ("packed", "padded")
OPTIONS = ["tp+no-sp", "offloaded", "recomputed", "moe+recomputed", "cp+per-token-loss", "dp+per-token-loss"]
OPTIONS += ["replayed", "pp+replayed", "tp+replayed", "bucketed", "cp+bucketed", "dp+whole-optimizer"]


def experiment(backend: Backend, oracle: Oracle, files: Workspace, layout: str, rows: str, **others: Any) -> Experiment:
    """A virtual pipeline needs as many micro-batches as it has stages."""
    parts, role = layout_of(layout), others.get("role", "actor")
    fields: dict[str, Any] = {"entrypoint": "sft" if role == "sft" else "v0", "dtype": dtype_on_an_engine(backend)}
    fields |= {
        "split": "singles" if "vpp" in layout or parts.ranks > 2 else "pairs",
        "config": parts.config(role) or None,
        **others,
    }
    fields["even"] = "per-token-loss" in layout  # Its count of a rank's tokens is rounded, which only short rows show.
    setup = Setup(layout=rows, ranks=str(parts.ranks), edits=parts.edits, engines=("megatron",), **fields)
    return Experiment(backend, oracle, files, setup)


def check_update(experiment: Experiment) -> None:
    if experiment.setup.role != "sft":
        check_scores(experiment)
    check_gradient(experiment)


@engine_rule("megatron.actor", "megatron", source=PLAIN_PASS, keys=LAYOUT, given=ON_MEGATRON)
@cases(layout=("dense", "moe"), rows=["padded"])
@cases(layout=("tied+pp", "vpp", "ep", "tp+cp", "replayed", "chunked-entropy"), rows=["packed"])
@cases(layout=("dense", "tied", "moe", *PARALLEL, "tied+tp"), rows=BOTH_WAYS, tier="full")
@cases(layout=(*PAIRS, *OPTIONS), rows=["packed"], tier="full")
def actor(backend: Backend, oracle: Oracle, files: Workspace, layout: str, rows: str) -> None:
    """On Megatron, the actor's log-probabilities, entropy, gradient and reported loss are those of a plain pass.

    That holds however the layers, their matrices, the experts, the tokens and the rows are spread over the ranks.
    """
    check_update(experiment(backend, oracle, files, layout, rows))


@engine_rule("megatron.batching", "megatron", source=PLAIN_PASS, given=ON_MEGATRON)
@cases(layout=["dense"], entrypoint=["v1"], mode=["seq-mean-token-mean"], split=["budget"])
@cases(layout=("dense", "dp", "cp"), entrypoint=["v0"], mode=MODES, split=["singles"], tier="full")
@cases(layout=("pp", "vpp", "cp", "tp"), entrypoint=["v0"], mode=["token-mean"], split=["budget"], tier="full")
def batching(backend: Backend, oracle: Oracle, files: Workspace, **params: Any) -> None:
    """On Megatron, the gradient does not depend on how a mini-batch is split, in any mode of aggregating the loss.

    Megatron divides by the number of micro-batches and by that of the ranks, and the stack has to undo just that.
    """
    check_update(experiment(backend, oracle, files, rows="packed", **params))


@engine_rule("megatron.bf16", "megatron", source=PLAIN_PASS, given=ON_MEGATRON)
@cases(layout=["dense"])
@cases(layout=("tp", "pp", "cp"), tier="full")
def bf16(backend: Backend, oracle: Oracle, files: Workspace, layout: str) -> None:
    """In bfloat16, Megatron's log-probabilities and gradient are those of float32, within that format's rounding.

    Real runs use no other precision, and only then does the optimizer keep weights of its own.
    """
    check_update(experiment(backend, oracle, files, layout, "packed", dtype="bfloat16", loss="gpg"))


@engine_rule("megatron.critic", "megatron", source=PLAIN_PASS, keys=LAYOUT, given=ON_MEGATRON)
@cases(layout=["tp"], rows=["packed"])
@cases(layout=("dense", "tied", "moe"), rows=BOTH_WAYS, tier="full")
@cases(layout=(*PARALLEL, "tied+pp", "tp+pp", "tp+cp", "pp+cp"), rows=["packed"], tier="full")
def critic(backend: Backend, oracle: Oracle, files: Workspace, layout: str, rows: str) -> None:
    """On Megatron, the critic's values, gradient and reported loss are those of a plain pass.

    Its head takes the place of the last stage's output layer, and is the one matrix that no rank holds in part.
    """
    check_update(experiment(backend, oracle, files, layout, rows, role="critic"))


@engine_rule("megatron.sft", "megatron", source=PLAIN_PASS, keys=LAYOUT, given=ON_MEGATRON)
@cases(layout=["pp"], rows=["packed"])
@cases(layout=("dense", "moe"), rows=BOTH_WAYS, tier="full")
@cases(layout=(*PARALLEL, "tp+pp", "tp+cp", "cp+ep"), rows=["packed"], tier="full")
def sft(backend: Backend, oracle: Oracle, files: Workspace, layout: str, rows: str) -> None:
    """On Megatron, the SFT loss is the mean over the batch's trained tokens, and has that gradient.

    Its trainer deals the rows to the ranks itself, and logs from the one that has the last stage.
    """
    check_update(experiment(backend, oracle, files, layout, rows, role="sft"))
