"""Only the model config lets a checkpoint's own Python run."""

import re
from typing import Any

from rlconform.protocol.startup import Wire, Wiring
from rlconform.rules.shared import checkpoints as edits
from rlconform.rules.shared.checkpoints import MODELS, VISION_MODELS
from rlconform.rules.shared.offered import with_older
from rlconform.rules.wiring.parts import ENTRYPOINTS, ONE_AUTHORITY, UNTRUSTED, custom_code_that_ran, expect_everywhere
from rlconform.testing import Backend, Oracle, Workspace, cases, expect, require, rule
from rlconform.testing.backend import Reply

# Whether the data config and the model config say `trust_remote_code`.
TRUST = {"neither": (False, False), "data-only": (True, False), "model-only": (False, True), "both": (True, True)}


def with_trust(entrypoint: str, path: str, trust: str) -> Wire:
    data, model = ({"trust_remote_code": value} for value in TRUST[trust])
    return Wire(entrypoint=entrypoint, model={"path": path, **model}, data=data)


def without_trust(
    backend: Backend, files: Workspace, entrypoint: str, model_type: str, trust: str, edit: Any = edits.custom_code
) -> Reply[Wiring]:
    """transformers refuses some checkpoints with code of their own, and gives others a stock class. Either is safe."""
    control = Wire(entrypoint=entrypoint, model={"path": files.checkpoint(model_type)})
    asked = with_trust(entrypoint, files.checkpoint(model_type, edit), trust)
    return backend.attempt(asked, control=control, cause=UNTRUSTED)


def check_trust(
    backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str, trust: str
) -> None:
    if not TRUST[trust][1]:
        output = without_trust(backend, files, entrypoint, model_type, trust).output
        expect("set of untrusted modules that ran", custom_code_that_ran(output), [])
        return
    path = files.checkpoint(model_type, edits.custom_code)
    wired = backend.call(with_trust(entrypoint, path, trust))
    vision = model_type in VISION_MODELS and entrypoint != "reward"
    loaded = oracle.call("loading.load", path=path, vision=vision, trust_remote_code=True)
    expect_everywhere(wired, loaded, "tokenizer", "processor")


@rule("wiring.trust-source", source=ONE_AUTHORITY)
@cases(entrypoint=ENTRYPOINTS, model_type=with_older(VISION_MODELS), trust=("data-only", "model-only"))
@cases(entrypoint=ENTRYPOINTS, model_type=["llama"], trust=("neither", "model-only"))
@cases(entrypoint=ENTRYPOINTS, model_type=MODELS, trust=TRUST, tier="full")
def trust_source(
    backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str, trust: str
) -> None:
    """A checkpoint's own tokenizer and processor are used exactly if `model.trust_remote_code` is true.

    `data.trust_remote_code` grants nothing. With two sources of trust, either code runs that the model config forbids,
    or the dataset gets a stock tokenizer while the workers get the custom one.
    """
    check_trust(backend, oracle, files, entrypoint, model_type, trust)


@rule("wiring.reward-trust", source=ONE_AUTHORITY)
@cases(entrypoint=["reward"], model_type=with_older(MODELS), trust=TRUST)
def reward_trust(
    backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str, trust: str
) -> None:
    """The reward worker, too, runs a checkpoint's own tokenizer exactly if `model.trust_remote_code` is true.

    One part that always trusts makes the flag worthless.
    """
    check_trust(backend, oracle, files, entrypoint, model_type, trust)


@rule("wiring.trust-config", source=ONE_AUTHORITY)
@cases(entrypoint=("sft", "worker"), trust=("neither", "data-only", "model-only"))
def trust_config(backend: Backend, files: Workspace, entrypoint: str, trust: str) -> None:
    """A checkpoint's own config class runs exactly if `model.trust_remote_code` is true.

    The model config and the generation config are loaded by calls of their own, each with its own flag.
    """
    if TRUST[trust][1]:
        output = backend.output_of(with_trust(entrypoint, files.checkpoint("llama", edits.custom_config), trust))
        expect("set of trusted modules that ran", custom_code_that_ran(output), ["config"])
    else:
        output = without_trust(backend, files, entrypoint, "llama", trust, edits.custom_config).output
        expect("set of untrusted modules that ran", custom_code_that_ran(output), [])


@rule("wiring.trust-legacy-key", level="should", source=ONE_AUTHORITY)
@cases(entrypoint=("v0", "v1"), model_type=with_older(MODELS))
def trust_legacy_key(backend: Backend, files: Workspace, entrypoint: str, model_type: str) -> None:
    """A user who sets only `data.trust_remote_code` is told that it is not read, and which key is.

    transformers asks for `trust_remote_code=True`, which this user believes is set.
    """
    reply = without_trust(backend, files, entrypoint, model_type, "data-only")
    keys = ["data.trust_remote_code", "model.trust_remote_code"]
    expect(
        "keys named in the error or the log", [key for key in keys if key in f"{reply.refusal} {reply.output}"], keys
    )


@rule("wiring.substitution-warning", level="should", source="transformers' AutoTokenizer, which substitutes silently")
@cases(entrypoint=ENTRYPOINTS, model_type=with_older(VISION_MODELS))
def substitution_warning(backend: Backend, files: Workspace, entrypoint: str, model_type: str) -> None:
    """Where a stock tokenizer stands in for a checkpoint's untrusted one, a warning says so, or the start is refused.

    The run goes on with other ids than the model was trained on.
    """
    reply = without_trust(backend, files, entrypoint, model_type, "neither")
    lines = reply.output.replace(str(files.root), "").splitlines()
    warned = any(re.search("tokenizer", line, re.I) and re.search("trust|custom code", line, re.I) for line in lines)
    require(reply.refusal or warned, "the tokenizer was replaced silently", expected="a warning", observed="none")
