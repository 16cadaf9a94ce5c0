"""Only the model config lets a checkpoint's own Python run."""

import re

from rlconform.catalog import cases, rule
from rlconform.client import Backend, Oracle, Reply
from rlconform.compare import expect, require
from rlconform.rules import _checkpoints as edits
from rlconform.rules._checkpoints import MODELS, VISION_MODELS
from rlconform.rules._wiring import ENTRYPOINTS, ONE_AUTHORITY, custom_code_that_ran, expect_everywhere
from rlconform.workspace import Workspace

# Whether the data config and the model config say `trust_remote_code`.
TRUST = {"neither": (False, False), "data-only": (True, False), "model-only": (False, True), "both": (True, True)}


def wire(backend: Backend, entrypoint: str, path: str, trust: str) -> Reply:
    data, model = ({"trust_remote_code": value} for value in TRUST[trust])
    return backend.attempt("wire", entrypoint=entrypoint, model={"path": path, **model}, data=data)


def expect_no_custom_code(backend: Backend, files: Workspace, entrypoint: str, model_type: str, reply: Reply) -> None:
    """transformers refuses some checkpoints, and gives others a stock class. Either is safe."""
    expect("set of untrusted modules that ran", custom_code_that_ran(reply), [])
    if reply.raised and "trust" not in reply.refusal:  # A refusal that does not say why must be due to the code.
        backend.call("wire", entrypoint=entrypoint, model={"path": files.checkpoint(model_type)})


def check_trust(
    backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str, trust: str
) -> None:
    path = files.checkpoint(model_type, edits.custom_code)
    reply = wire(backend, entrypoint, path, trust)
    if not TRUST[trust][1]:
        expect_no_custom_code(backend, files, entrypoint, model_type, reply)
        return
    vision = model_type in VISION_MODELS and entrypoint != "reward"
    wired = reply.accepted()
    loaded = oracle.call("loading.load", path=path, vision=vision, trust_remote_code=True)
    expect_everywhere(wired, loaded, "tokenizer", "processor")


@rule("wiring.trust-source", source=ONE_AUTHORITY)
@cases(entrypoint=ENTRYPOINTS, model_type=MODELS, trust=TRUST)
def trust_source(
    backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str, trust: str
) -> None:
    """A checkpoint's own tokenizer and processor are used exactly if `model.trust_remote_code` is true.

    `data.trust_remote_code` grants nothing. With two sources of trust, either code runs that the model config forbids,
    or the dataset gets a stock tokenizer while the workers get the custom one.
    """
    check_trust(backend, oracle, files, entrypoint, model_type, trust)


@rule("wiring.reward-trust", source=ONE_AUTHORITY)
@cases(entrypoint=["reward"], model_type=MODELS, trust=TRUST)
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
    reply = wire(backend, entrypoint, files.checkpoint("llama", edits.custom_config), trust)
    if TRUST[trust][1]:
        reply.accepted()
        expect("set of trusted modules that ran", custom_code_that_ran(reply), ["config"])
    else:
        expect_no_custom_code(backend, files, entrypoint, "llama", reply)


@rule("wiring.trust-legacy-key", level="should", source=ONE_AUTHORITY)
@cases(entrypoint=("v0", "v1"), model_type=MODELS)
def trust_legacy_key(backend: Backend, files: Workspace, entrypoint: str, model_type: str) -> None:
    """A user who sets only `data.trust_remote_code` is told that it is not read, and which key is.

    transformers asks for `trust_remote_code=True`, which this user believes is set.
    """
    reply = wire(backend, entrypoint, files.checkpoint(model_type, edits.custom_code), "data-only")
    keys = ["data.trust_remote_code", "model.trust_remote_code"]
    expect("keys named in the error or the log", [key for key in keys if key in reply.refusal + reply.output], keys)


@rule("wiring.substitution-warning", level="should", source="transformers' AutoTokenizer, which substitutes silently")
@cases(entrypoint=ENTRYPOINTS, model_type=VISION_MODELS)
def substitution_warning(backend: Backend, files: Workspace, entrypoint: str, model_type: str) -> None:
    """Where a stock tokenizer stands in for a checkpoint's untrusted one, a warning says so, or the start is refused.

    The run goes on with other ids than the model was trained on.
    """
    reply = wire(backend, entrypoint, files.checkpoint(model_type, edits.custom_code), "neither")
    lines = reply.output.replace(str(files.root), "").splitlines()
    warned = any(re.search("tokenizer", line, re.I) and re.search("trust|custom code", line, re.I) for line in lines)
    require(reply.raised or warned, "the tokenizer was replaced silently", expected="a warning", observed="none")
