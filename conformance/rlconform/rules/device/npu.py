"""The code that a stack runs only on an NPU, on a CPU. Its operators are simulated."""

from rlconform.rules.shared.offered import with_feature
from rlconform.rules.update.experiment import Experiment, Setup, check_gradient, check_scores
from rlconform.rules.update.gradients import PLAIN_PASS
from rlconform.testing import Backend, Oracle, Scope, Workspace, cases, rule

# The fixture from which each architecture has its tokenizer and its processor.
MODELS = {name: name for name in ("qwen2_5_vl", "qwen3_5", "qwen3_5_moe")}
MODELS |= dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_next"), "llama")
MODELS |= dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), "qwen3_5")


def _on_a_cpu(scope: Scope) -> list[str]:
    """On an NPU, `device.kernels` has the real operators."""
    return list(MODELS) if scope.options.device == "cpu" else []


@rule("device.npu-code", source=PLAIN_PASS, given={"trainer.device": "npu"})
@cases(with_feature("NPU patches"), model_type=_on_a_cpu, tier="full")
def npu_code(backend: Backend, oracle: Oracle, files: Workspace, model_type: str) -> None:
    """With the stack's patches for an NPU, a model has the log-probabilities and the gradient that it has without.

    They replace its norms, rotary embeddings, experts and cross-entropy. Here torch-npu's operators are simulated.
    """
    fixture = MODELS[model_type]
    media = "text" if fixture == "llama" else "image"
    setup = Setup(entrypoint="v0", model_type=fixture, media=media, split="whole", engines=("torch_npu",))
    experiment = Experiment(backend, oracle, files, setup)
    if fixture != model_type:
        experiment.path = files.checkpoint(fixture, name=model_type)
        oracle.call("architectures.rebuild", folder=experiment.path, model_type=model_type)
    check_scores(experiment)
    check_gradient(experiment)
