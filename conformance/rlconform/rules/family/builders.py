"""The choice of a Continuous Token builder."""

from dataclasses import replace

from hypothesis import strategies as st

from rlconform.protocol.startup import ChooseBuilder
from rlconform.testing import Backend, cases, expect, for_all, require, rule

FAMILY_TABLE = "verl 0.9.1's table of Continuous Token families"
UPGRADE = "verl PR 7433: Qwen3.5's text and vision checkpoints share a model_type"

TEXT_ONLY = {
    "qwen2": "qwen",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3",
    "minimax": "minimax",
    "minimax_text_01": "minimax",
    "minimax_m2": "minimaxm2",
    "glm4_moe": "glm47",
    "glm_moe_dsa": "glm5",
    "gpt_oss": "gptoss",
    "deepseek_v2": "deepseek",
    "deepseek_v3": "deepseek",
    "deepseek_v4": "deepseekv4",
}
VISION_ONLY = {
    "qwen2_vl": "qwenvl",
    "qwen2_5_vl": "qwen25vl",
    "qwen3_vl": "qwen3vl",
    "qwen3_vl_moe": "qwen3vl",
    "minimax_vl_01": "minimaxvl",
    "kimi_vl": "kimivl",
    "glm4v": "glm4v",
    "glm4v_moe": "glm4v",
    "deepseek_vl_v2": "deepseekvl2",
}
UNIFIED = {"qwen3_5": "qwen35", "qwen3_5_moe": "qwen35", "gemma4": "gemma4"}
UPGRADES = {"qwen35": "qwen3vl", "gemma4": "gemma4vl"}
FAMILIES = TEXT_ONLY | VISION_ONLY | UNIFIED


def builder(backend: Backend, model_type: str | None, processor: str, **others: str) -> list[str]:
    """The classes of the builder that the stack creates."""
    return backend.call(ChooseBuilder(model_type=model_type, processor=processor, **others))["classes"]


@rule("family.known-type", source=FAMILY_TABLE)
@cases(model_type=FAMILIES)
def known_type(backend: Backend, model_type: str) -> None:
    """Each known `model_type` resolves to its family, and gets the builder that naming the family gives.

    Families differ in the tokens at a turn's boundary, and a wrong builder raises no error.
    """
    processor = "multimodal" if model_type in VISION_ONLY else "none"
    chosen = backend.call(ChooseBuilder(model_type=model_type, processor=processor))
    expect("family", chosen["family"], FAMILIES[model_type])
    expect("builder", chosen["classes"], builder(backend, None, processor, family=FAMILIES[model_type]))
    expect("support for media", chosen["multimodal"], model_type in VISION_ONLY)


@rule("family.upgrade", source=UPGRADE)
@cases(model_type=UNIFIED, processor=("multimodal", "text", "none"))
def upgrade(backend: Backend, model_type: str, processor: str) -> None:
    """A unified family gets its vision builder with a multimodal processor, and stays text without one.

    A text builder would leave each image as one placeholder. AutoProcessor gives a text model's tokenizer in place of
    a processor, and that must not count.
    """
    chosen = backend.call(ChooseBuilder(model_type=model_type, processor=processor))
    expect("support for media", chosen["multimodal"], processor == "multimodal")
    family = UPGRADES[UNIFIED[model_type]] if processor == "multimodal" else UNIFIED[model_type]
    expect("builder", chosen["classes"], builder(backend, None, processor, family=family))
    if family == "qwen3vl":
        wanted = "QwenVLContinuousTokenBuilder"
        require(wanted in chosen["classes"], "wrong builder", expected=wanted, observed=chosen["classes"][0])


@rule("family.upgrade-logged", level="should", source=UPGRADE)
@cases(model_type=UNIFIED)
def upgrade_logged(backend: Backend, model_type: str) -> None:
    """An upgrade leaves a line in the log that mentions the processor.

    The upgrade also hides a processor that was passed by mistake.
    """
    output = backend.output_of(ChooseBuilder(model_type=model_type, processor="multimodal", log_level="INFO"))
    reason = "nothing is logged when a processor turns a text builder into a vision builder"
    require("processor" in output.lower(), reason, expected="a line in the log", observed="none")


@rule("family.mismatch", source=UPGRADE)
@cases(model_type=TEXT_ONLY | VISION_ONLY)
def mismatch(backend: Backend, model_type: str) -> None:
    """A text-only family with a multimodal processor is refused, and so is a vision-only family without one.

    Either means that the tokenizer or the processor belongs to another checkpoint.
    """
    right, wrong = ("multimodal", "none") if model_type in VISION_ONLY else ("none", "multimodal")
    control = ChooseBuilder(model_type=model_type, processor=right)
    reply = backend.attempt(replace(control, processor=wrong), control=control, cause="processor")
    require(
        reply.refusal, f"{model_type} was accepted with processor={wrong}", expected="a refusal", observed="a builder"
    )


@rule("family.unknown-type", source=FAMILY_TABLE)
@cases(processor=("multimodal", "none"))
def unknown_type(backend: Backend, processor: str) -> None:
    """An unknown `model_type` gets the default builder and a warning that names it, even if it looks like a known one.

    A successor often keeps its predecessor's name and changes its template.
    """
    default = builder(backend, None, processor, family="vldefault" if processor == "multimodal" else "default")

    def check(model_type: str) -> None:
        asked = ChooseBuilder(model_type=model_type, processor=processor)
        chosen = backend.call(asked)
        expect("family", chosen["family"], "default")
        expect("builder", chosen["classes"], default)
        reason = "an unknown model type gets the default builder without a warning"
        require(model_type in backend.output_of(asked), reason, expected="a warning", observed="none")

    near = st.builds(str.format, st.sampled_from(["{}_zq", "zq_{}", "{}9zq"]), st.sampled_from(list(FAMILIES)))
    for_all(near, check, first=["zq", "qwen3_zq", "zq_qwen3_vl"], count=25)


@rule("family.type-decides", source=FAMILY_TABLE)
def type_decides(backend: Backend) -> None:
    """The checkpoint's name has no say in the choice.

    A distilled model carries its teacher's name, and a fine-tuned one may be called anything.
    """
    text, vision = builder(backend, "qwen3", "none"), builder(backend, "qwen3_vl", "multimodal")
    require(text != vision, "every model type gets the same builder", expected="builders that differ", observed=text)

    def check(pair: tuple[str, str]) -> None:
        model_type, name = pair
        named = backend.call(ChooseBuilder(model_type=model_type, processor="none", name=name))
        expect("choice", named, backend.call(ChooseBuilder(model_type=model_type, processor="none")))

    names = st.sampled_from(
        ["Qwen/Qwen3-8B", "/models/GLM-4.7", "gemma-4-it", "DeepSeek-V3", "gpt-oss-20b", "Qwen2.5-VL"]
    )
    pairs = st.tuples(st.sampled_from([*TEXT_ONLY, *UNIFIED, "llama"]), names)
    for_all(pairs, check, first=[("qwen2", "DeepSeek-R1-Distill-Qwen-7B"), ("llama", "Qwen/Qwen3-8B")], count=25)
