"""Every part of a stack gets the same tokenizer, processor and template from one config."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rlconform.protocol import WrongEnvironment
from rlconform.protocol.startup import Wire
from rlconform.rules.shared import checkpoints as edits
from rlconform.rules.shared.checkpoints import MODELS, VISION_MODELS
from rlconform.rules.shared.offered import with_older
from rlconform.rules.tokens.templates import own_model
from rlconform.rules.wiring.parts import ENTRYPOINTS, ONE_AUTHORITY, expect_everywhere
from rlconform.testing import Backend, Oracle, Workspace, cases, expect, require, rule
from rlconform.testing.catalog import Own
from rlconform.testing.golden import Golden
from rlconform.testing.own import model_location
from rlconform.testing.tolerances import GOLDEN_PIXELS

CUSTOM_TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }}{% endfor %} [reply]"


def check_own_model(backend: Backend, oracle: Oracle, entrypoint: str) -> None:
    """A user's checkpoint may lack a pad token, or a template for its processor. A stack fills those in."""
    path = model_location(backend.options.model or "")
    loaded = oracle.call("loading.load", path=path, vision=oracle.call("template.describe", path=path)["vision"])
    if loaded["tokenizer"]["pad_token_id"] is None:
        loaded["tokenizer"]["pad_token_id"] = loaded["tokenizer"]["eos_token_id"]
    wired = backend.call(Wire(entrypoint=entrypoint, model={"path": path}))
    expect_everywhere(wired, loaded, "tokenizer", "processor")
    if loaded["prompt"]:
        expect_everywhere(wired, loaded, "prompt")


@rule("wiring.plain-load", source="transformers' AutoTokenizer and AutoProcessor")
@cases(entrypoint=ENTRYPOINTS, model_type=with_older(MODELS))
@cases(entrypoint=ENTRYPOINTS, model_type=own_model)
def plain_load(
    backend: Backend, oracle: Oracle, files: Workspace, golden: Golden, entrypoint: str, model_type: str
) -> None:
    """With only `model.path` set, each part holds the checkpoint's own tokenizer, processor and template.

    A text model has no processor, although AutoProcessor returns its tokenizer.
    """
    if isinstance(model_type, Own):
        check_own_model(backend, oracle, entrypoint)
        return
    path, vision = files.checkpoint(model_type), model_type in VISION_MODELS
    wired = backend.call(Wire(entrypoint=entrypoint, model={"path": path}))
    expect_everywhere(wired, oracle.call("loading.load", path=path, vision=vision))

    held: Any = next(iter(wired["parts"].values()))
    image = {key: held["processor"][key] for key in ("ids", "pixel_values")} if vision else None
    pinned = {"ids": held["tokenizer"]["ids"], "prompt": held["prompt"], "image": image}
    golden(f"wiring/{model_type}", pinned, GOLDEN_PIXELS)


@rule("wiring.tokenizer-path", source=ONE_AUTHORITY)
@cases(entrypoint=ENTRYPOINTS, model_type=with_older(MODELS))
def tokenizer_path(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str) -> None:
    """The tokenizer and the processor come from `model.tokenizer_path` when it is set.

    Otherwise the dataset measures and filters prompts with other ids than the workers train on.
    """
    other = files.checkpoint(model_type, edits.other_vocabulary)
    model = {"path": files.checkpoint(model_type), "tokenizer_path": other}
    wired = backend.call(Wire(entrypoint=entrypoint, model=model))
    expect_everywhere(wired, oracle.call("loading.load", path=other, vision=model_type in VISION_MODELS))


@rule("wiring.config-subclass", source=ONE_AUTHORITY)
@cases(entrypoint=ENTRYPOINTS, model_type=with_older(MODELS))
def config_subclass(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str) -> None:
    """What a subclass named in `model._target_` does to the tokenizer reaches every part.

    A subclass is the supported way to add tokens. A part that loads its own tokenizer splits them up.
    """
    path = files.checkpoint(model_type)
    wired = backend.call(Wire(entrypoint=entrypoint, model={"path": path}, subclass={"add_token": "<marker>"}))
    expect_everywhere(wired, oracle.call("loading.load", path=path, vision=False, add_token="<marker>"), "tokenizer")


@rule("wiring.use-fast-default", source=ONE_AUTHORITY)
@cases(entrypoint=ENTRYPOINTS, model_type=with_older(VISION_MODELS), use_fast=("unset", "false"))
@cases(entrypoint=ENTRYPOINTS, model_type=VISION_MODELS, use_fast=("unset", "true", "false"), tier="full")
def use_fast_default(
    backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str, use_fast: str
) -> None:
    """The processor's `use_fast` is left to transformers, unless a subclass of the model config sets it.

    It picks the library that resizes images. For Qwen, unset and true give the same pixels, so only the call tells
    them apart. For SmolVLM they differ in most values.
    """
    path = files.checkpoint(model_type)
    chosen = {} if use_fast == "unset" else {"use_fast": use_fast == "true"}
    wired = backend.call(Wire(entrypoint=entrypoint, model={"path": path}, subclass=chosen or None))
    expect_everywhere(wired, oracle.call("loading.load", path=path, vision=True, **chosen), "processor")
    if not chosen:
        expect("`use_fast` passed to AutoProcessor", wired["use_fast"], [None] * len(wired["use_fast"]))
    if use_fast == "false":
        fast = backend.call(Wire(entrypoint=entrypoint, model={"path": path}, subclass={"use_fast": True}))
        for part, held in wired["parts"].items():
            name, other = ((side["processor"] or {}).get("image_class") for side in (held, fast["parts"][part]))
            differs = name != other
            require(differs, f"`use_fast` has no effect in the {part}", expected="another class", observed=name)


@rule("wiring.chat-template", source=ONE_AUTHORITY)
@cases(entrypoint=ENTRYPOINTS, model_type=with_older(MODELS))
def chat_template(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str) -> None:
    """Every part renders prompts with `model.custom_chat_template` when it is set.

    The processor renders where there is one, and else the tokenizer. A dataset that keeps the checkpoint's template
    filters prompts by the wrong length.
    """
    path = files.checkpoint(model_type)
    wired = backend.call(Wire(entrypoint=entrypoint, model={"path": path, "custom_chat_template": CUSTOM_TEMPLATE}))
    expect_everywhere(
        wired, oracle.call("loading.load", path=path, vision=False, chat_template=CUSTOM_TEMPLATE), "prompt"
    )


@rule("wiring.reward-tokenizer", source=ONE_AUTHORITY)
@cases(entrypoint=["reward"], model_type=with_older(MODELS), setting=("path", "tokenizer-path", "subclass"))
def reward_tokenizer(
    backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str, setting: str
) -> None:
    """Rewards are computed on text that the model config's tokenizer decoded.

    With another vocabulary, the reward function scores text that the policy never wrote.
    """
    path = files.checkpoint(model_type)
    source = files.checkpoint(model_type, edits.other_vocabulary) if setting == "tokenizer-path" else path
    added = {"add_token": "<marker>"} if setting == "subclass" else {}
    model = {"path": path, "tokenizer_path": None if source == path else source}
    wired = backend.call(Wire(entrypoint=entrypoint, model=model, subclass=added or None))
    expect_everywhere(wired, oracle.call("loading.load", path=source, vision=False, **added), "tokenizer")


@rule("wiring.pad-token", source="verl's hf_tokenizer, which documents the repair")
@cases(entrypoint=(*ENTRYPOINTS, "reward"), model_type=with_older(("qwen3_5", "qwen2_5_vl", "llama")))
def pad_token(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str) -> None:
    """A tokenizer without a pad token pads with its end-of-sequence token.

    A new token would have no row in the embedding, and no token at all stops the first batch.
    """
    path = files.checkpoint(model_type, edits.no_pad_token)
    wired = backend.call(Wire(entrypoint=entrypoint, model={"path": path}))
    loaded = oracle.call("loading.load", path=path, vision=False)["tokenizer"]
    expect_everywhere(wired, {"tokenizer": {**loaded, "pad_token_id": loaded["eos_token_id"]}})


@rule("wiring.processor-template", source="verl's HFModelConfig, which documents the fallback")
@cases(entrypoint=ENTRYPOINTS, model_type=with_older(VISION_MODELS))
def processor_template(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str) -> None:
    """A processor without a chat template takes the tokenizer's.

    Base checkpoints and older saves keep the template in tokenizer_config.json alone.
    """
    path = files.checkpoint(model_type, edits.template_in_tokenizer)
    wired = backend.call(Wire(entrypoint=entrypoint, model={"path": path}))
    expect_everywhere(wired, oracle.call("loading.load", path=files.checkpoint(model_type), vision=True), "prompt")


@rule("wiring.processor-kept", level="should", source="A vision model cannot see an image without its processor")
@cases(entrypoint=ENTRYPOINTS, model_type=with_older(("qwen3_5", "qwen2_5_vl")), trouble=("tokenizer-only", "broken"))
def processor_kept(backend: Backend, files: Workspace, entrypoint: str, model_type: str, trouble: str) -> None:
    """A vision model gets a processor, or the start is refused. It never goes on with `None`.

    This holds when `tokenizer_path` has only a tokenizer, and when the processor's files do not load. A stack may
    choose to go on, for a run on text alone.
    """
    path = files.checkpoint(model_type)
    control = Wire(entrypoint=entrypoint, model={"path": path})
    model = {"path": files.checkpoint(model_type, edits.broken_processor)}
    if trouble == "tokenizer-only":
        model = {"path": path, "tokenizer_path": files.checkpoint(model_type, edits.tokenizer_only)}
    reply = backend.attempt(replace(control, model=model), control=control, cause="processor")
    if reply.refusal:
        return
    for part, held in reply.answer["parts"].items():
        require(held["processor"], f"the {part} has no processor", expected="a processor, or a refusal", observed=None)


@rule("wiring.use-shm", source="verl's hf_model.yaml: `use_shm` loads the model from shared memory")
@cases(entrypoint=ENTRYPOINTS, model_type=with_older(VISION_MODELS, "llama"))
def use_shm(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, model_type: str) -> None:
    """With `model.use_shm`, every part reads a faithful copy of the checkpoint in shared memory.

    It is set where the checkpoint lies on a slow network disk, which hundreds of ranks would read at once.
    """
    path = files.checkpoint(model_type)
    if not Path("/dev/shm").is_dir():
        raise WrongEnvironment("this system has no /dev/shm")
    wired = backend.call(Wire(entrypoint=entrypoint, model={"path": path, "use_shm": True}))
    for part, folder in wired["folders"].items():
        copied = folder != path and Path(folder or "").is_relative_to("/dev/shm")
        require(copied, f"the {part} did not come from shared memory", expected="/dev/shm/…", observed=folder)
    expect_everywhere(wired, oracle.call("loading.load", path=path, vision=model_type in VISION_MODELS))


@rule("wiring.datasets", source="verl's data config")
@cases(entrypoint=("v0", "v1", "sft"))
def datasets(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """The training set gets `train_files` and `train_max_samples`, and the validation set gets their `val_` twins.

    Crossed over, a run validates on what it trained on.
    """
    data = {"train_files": "a.parquet", "train_max_samples": 7, "val_files": "b.parquet", "val_max_samples": 3}
    wired = backend.call(Wire(entrypoint=entrypoint, model={"path": files.checkpoint("llama")}, data=data))
    right = [{"files": "a.parquet", "max_samples": 7}, {"files": "b.parquet", "max_samples": 3}]
    expect("arguments of the datasets", wired["datasets"], right)
