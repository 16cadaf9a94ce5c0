"""What the stack's saver and its merger write."""

from collections.abc import Callable
from pathlib import Path

from rlconform.laws.policies import export
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import MODEL
from rlconform.rules.shared.checkpoints import custom_code, custom_model, new_architecture, no_generation_config
from rlconform.rules.shared.jobs import Plan
from rlconform.rules.shared.offered import BOTH, default_trainer, registered, those_registered
from rlconform.rules.shared.policies import LORA, POLICIES, two_steps
from rlconform.testing import Backend, Oracle, Workspace, cases, expect, rule
from rlconform.testing.tolerances import SAME_PIXELS

FROM_PRETRAINED = "transformers' `from_pretrained`, and peft's, in a process that the stack never touched"
EXPORTERS = registered("exporters", "saver")
SAVED = ("dense", "tied", "fsdp2", "tied-fsdp2", "vision", "moe", "lora", "lora-fsdp2", "lora-of-some-layers")
TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}"


@rule("export.policy", source=FROM_PRETRAINED)
@cases(entrypoint=default_trainer, exporter=["saver"], policy=["tied"])
@cases(entrypoint=default_trainer, exporter=those_registered("exporters", ["merger"]), policy=["lora"])
@cases(entrypoint=default_trainer, exporter=EXPORTERS, policy=SAVED, tier="full")
@cases(entrypoint=BOTH, exporter=EXPORTERS, policy=["dense"], tier="full")
def policy(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, exporter: str, policy: str) -> None:
    """An export loads with no weight missing, and gives the log-probabilities of the policy that was trained.

    It is all that is left of a run. transformers fills a missing weight with noise, and says so only in a log line.
    """
    two_steps(files, entrypoint, policy, exporter=exporter).run(backend, files).obeys(export, oracle)


TRUSTED: Settings = {f"{MODEL}.trust_remote_code": True}
# The edits of a checkpoint, and config keys.
TWISTS: dict[str, tuple[list[Callable[[Path], None]], Settings]] = {
    "custom-tokenizer": ([custom_code], TRUSTED),
    "custom-model": ([custom_model], TRUSTED),
    "new-architecture": ([new_architecture], TRUSTED),
    "new-architecture-with-lora": ([new_architecture], TRUSTED | LORA),
    "custom-template": ([], {f"{MODEL}.custom_chat_template": TEMPLATE}),
    "no-generation-config": ([no_generation_config], {}),
}


@rule("export.companions", source=FROM_PRETRAINED)
@cases(entrypoint=default_trainer, exporter=["saver"], checkpoint=["tied"])
@cases(entrypoint=default_trainer, exporter=those_registered("exporters", ["merger"]), checkpoint=["lora"])
@cases(entrypoint=default_trainer, exporter=EXPORTERS, checkpoint=("tied", "fsdp2", "vision", *TWISTS), tier="full")
def companions(
    backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, exporter: str, checkpoint: str
) -> None:
    """An export has the architecture, ties, stop ids, tokenizer, template, processor and custom code of its run.

    A model that is served with another template, or without one of its stop ids, is not the one that was trained.
    """
    if checkpoint in POLICIES:
        plan = two_steps(files, entrypoint, checkpoint, exporter=exporter)
    else:
        edits, config = TWISTS[checkpoint]
        plan = Plan(entrypoint, config, model=files.checkpoint("llama", *edits), exporter=exporter)
    seen = oracle.call("exports.companions", folder=plan.run(backend, files).starts[0]["export"])
    right = oracle.call("exports.companions", folder=plan.model)
    if checkpoint == "custom-template":
        right["prompt"] = oracle.call("loading.load", path=plan.model, vision=False, chat_template=TEMPLATE)["prompt"]
    for part in right:
        expect(f"{part} of the export", seen.get(part), right[part], SAME_PIXELS)
