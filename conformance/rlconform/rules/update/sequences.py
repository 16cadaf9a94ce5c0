"""Sequence parallelism under FSDP."""

from collections.abc import Iterable

from rlconform.protocol.settings import ACTOR
from rlconform.rules.shared.batches import MODES
from rlconform.rules.shared.engines import dtype_on_an_engine
from rlconform.rules.shared.offered import with_feature
from rlconform.rules.update.experiment import Experiment, Setup, check_gradient, check_scores
from rlconform.testing import Backend, Oracle, Scope, Workspace, cases, rule

SIZE = "ulysses_sequence_parallel_size"
SECTIONS = {"actor": f"{ACTOR}.fsdp_config", "critic": "critic.fsdp", "sft": "engine"}


def _has_it(scope: Scope) -> Iterable[dict[str, str]]:
    return with_feature("sequence parallelism")(scope) if scope.options.device != "sim" else []


@rule("update.sequence-parallel", source="Jacobs et al., arXiv:2309.14509", given={f"{ACTOR}.{SIZE}": "*"})
@cases(_has_it, role=["actor"], model_type=["llama"], mode=MODES, ranks=["2"], tier="full")
@cases(_has_it, role=SECTIONS, model_type=["llama"], mode=["token-mean"], ranks=("2", "4"), tier="full")
@cases(_has_it, role=["actor"], model_type=["qwen2_5_vl"], mode=["token-mean"], ranks=["2"], tier="full")
def sequence_parallel(
    backend: Backend, oracle: Oracle, files: Workspace, role: str, model_type: str, mode: str, ranks: str
) -> None:
    """With each packed row cut over two ranks, the scores and the gradient are those of a plain pass.

    The ranks trade tokens for heads around each attention. Of four, two such pairs share the batch.
    """
    setup = Setup(
        role=role,
        entrypoint="sft" if role == "sft" else "v0",
        model_type=model_type,
        media="text" if model_type == "llama" else "image",
        mode=mode,
        split="pairs" if (model_type, ranks) == ("llama", "2") else "singles",
        layout="packed",
        dtype=dtype_on_an_engine(backend) if model_type == "llama" else "bfloat16",  # Stacks cast its attention to it.
        ranks=ranks,
        config={f"{SECTIONS[role]}.{SIZE}": 2},
        engines=("flash_attn",),
    )
    experiment = Experiment(backend, oracle, files, setup)
    if role != "sft":
        check_scores(experiment)
    check_gradient(experiment)
