"""What computing on an accelerator may change. None of these has a case on a CPU."""

from collections.abc import Callable, Iterable

from rlconform.rules.loss.terms import LOGITS, check_from_logits
from rlconform.rules.shared.offered import default_trainer
from rlconform.rules.update.experiment import Experiment, Setup, check_gradient, check_scores
from rlconform.testing import Backend, Oracle, Scope, Workspace, cases, expect, rule
from rlconform.testing.tolerances import FLOAT32

# The model and the layout that lead a stack to each kernel.
KERNELS = {
    "attention": ("llama", "padded"),
    "packed-attention": ("llama", "packed"),
    "linear-attention": ("qwen3_5", "padded"),
    "packed-linear-attention": ("qwen3_5", "packed"),
}


def on_an_accelerator(values: Iterable[str]) -> Callable[[Scope], Iterable[str]]:
    return lambda scope: () if scope.options.device == "cpu" else values


@rule("device.kernels", source="A plain forward and backward pass over each sample alone")
@cases(entrypoint=default_trainer, kernel=on_an_accelerator(KERNELS))
def kernels(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, kernel: str) -> None:
    """With the kernels that are installed, a stack has the log-probabilities and the gradient of the plain path.

    It takes flash attention and `fla` whenever it finds them, and only on a device. Every other rule hides them. These
    cases are in bfloat16, since the kernels take no float32.
    """
    model_type, layout = KERNELS[kernel]
    setup = Setup(
        entrypoint=entrypoint, model_type=model_type, loss="vanilla", split="whole", layout=layout, dtype="bfloat16"
    )
    experiment = Experiment(backend.with_kernels(), oracle, files, setup)
    check_scores(experiment)
    check_gradient(experiment)


@rule("device.cross-entropy", source="The log-softmax, in float64")
@cases(input=on_an_accelerator(LOGITS))
def cross_entropy(backend: Backend, input: str) -> None:
    """With the kernels that are installed, the labels' log-probabilities and their gradient are the formula's.

    On a device, stacks take them from flash-attn's or torch-npu's fused cross-entropy.
    """
    check_from_logits(backend.with_kernels(), "log_probs", input)


@rule("device.repeatable", source="A function of its inputs gives one result")
@cases(entrypoint=default_trainer, model_type=on_an_accelerator(["llama", "qwen3_5_moe"]))
def repeatable(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str) -> None:
    """The same update twice gives the same scores and gradient, up to the order in which a device adds.

    A race between streams, or a read of memory that was never written, gives another result each time.
    """
    setup = Setup(entrypoint=entrypoint, model_type=model_type)
    first, second = (Experiment(asked, oracle, files, setup).observe() for asked in (backend, backend.afresh()))
    expect("scores of the second update", second["scores"], first["scores"], FLOAT32)
    norm = first["gradient"][0] or 1.0
    scaled = [[value / norm for value in update["gradient"]] for update in (second, first)]
    expect("gradient of the second update, over the first one's norm", scaled[0], scaled[1], FLOAT32)
