"""Model families, and the choice of a builder from a checkpoint's root `model_type`."""

import logging
import re
from collections.abc import Iterable
from enum import Enum
from typing import Any

from rlref.errors import UsageError, suggest
from rlref.tokens.builder import ContinuousTokenBuilder
from rlref.tokens.vision import QwenVLContinuousTokenBuilder, VLContinuousTokenBuilder

logger = logging.getLogger(__name__)

Text, Vision, QwenVision = ContinuousTokenBuilder, VLContinuousTokenBuilder, QwenVLContinuousTokenBuilder

# Stop tokens that are neither the end of sequence nor the token that closes a plain turn.
GLM, GEMMA, HARMONY = "<|user|> <|observation|>", "<|tool_response>", "<|call|>"


class ContinuousTokenModelFamily(str, Enum):
    """One record per family: name, builder, model types, the family that a processor upgrades it to, and stop tokens.

    Only a unified family, whose text and vision checkpoints share a `model_type`, has an upgrade.
    """

    builder: type[ContinuousTokenBuilder]
    model_types: list[str]
    upgrade: str | None
    stop_tokens: list[str]

    def __new__(
        cls, name: str, builder: Any = Text, model_types: str = "", upgrade: str | None = None, stops: str = ""
    ) -> Any:
        family = str.__new__(cls, name)
        family._value_ = name
        family.builder, family.model_types, family.upgrade = builder, model_types.split(), upgrade
        family.stop_tokens = stops.split()
        return family

    def __str__(self) -> str:
        return self.value

    AUTO = "auto"
    DEFAULT = "default", Text, "", "vldefault"
    QWEN = "qwen", Text, "qwen2"
    QWEN25 = "qwen25", Text
    QWEN3 = "qwen3", Text, "qwen3 qwen3_moe"
    # Loading a Qwen3.5 checkpoint as a causal LM and saving it appends `_text` to its type.
    QWEN35 = "qwen35", Text, "qwen3_5 qwen3_5_moe qwen3_5_text qwen3_5_moe_text", "qwen3vl"
    MINIMAX = "minimax", Text, "minimax minimax_text_01"
    MINIMAX_M2 = "minimaxm2", Text, "minimax_m2"
    MINIMAX_M25 = "minimaxm25", Text
    MINIMAX_M27 = "minimaxm27", Text
    GLM47 = "glm47", Text, "glm4_moe", None, GLM
    GLM5 = "glm5", Text, "glm_moe_dsa", None, GLM
    GEMMA4 = "gemma4", Text, "gemma4", "gemma4vl", GEMMA
    GPTOSS = "gptoss", Text, "gpt_oss", None, HARMONY
    DEEPSEEK = "deepseek", Text, "deepseek_v2 deepseek_v3"
    DEEPSEEKV4 = "deepseekv4", Text, "deepseek_v4"
    VL_DEFAULT = "vldefault", Vision
    QWEN_VL = "qwenvl", QwenVision, "qwen2_vl"
    QWEN25_VL = "qwen25vl", QwenVision, "qwen2_5_vl"
    QWEN3_VL = "qwen3vl", QwenVision, "qwen3_vl qwen3_vl_moe"
    MINIMAX_VL = "minimaxvl", Vision, "minimax_vl_01"
    GEMMA4_VL = "gemma4vl", Vision, "", None, GEMMA
    KIMI_VL = "kimivl", Vision, "kimi_vl"
    GLM4V = "glm4v", Vision, "glm4v glm4v_moe", None, GLM
    DEEPSEEK_VL2 = "deepseekvl2", Vision, "deepseek_vl_v2"


Family = ContinuousTokenModelFamily


def infer_continuous_token_model_family(
    *, hf_model_type: str | None = None, has_multimodal_processor: bool = False
) -> Family:
    """Look the root `model_type` up exactly. Paths and names say nothing: a checkpoint can be called anything."""
    for family in Family:
        if (hf_model_type or "").strip().lower() in family.model_types:
            return family
    fallback = Family.VL_DEFAULT if has_multimodal_processor else Family.DEFAULT
    logger.warning("No family is known for model_type %r. Falling back to the %s builder.", hf_model_type, fallback)
    return fallback


def _named(name: str) -> Family:
    try:
        return Family(re.sub(r"[^a-z0-9]", "", name.lower()))
    except ValueError:
        raise UsageError(f"{name!r} is no known model_family. {suggest(name, map(str, Family))}") from None


def create_continuous_token_builder(
    tokenizer: Any,
    *,
    model_family: str | Family = "auto",
    hf_model_type: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    mm_processor_kwargs: dict[str, Any] | None = None,
    processor: Any | None = None,
    stop_token_ids: Iterable[int] | int | None = None,
    **builder_kwargs: Any,
) -> ContinuousTokenBuilder:
    """The builder for `model_family`, or with "auto" for the checkpoint's `hf_model_type`."""
    multimodal = getattr(processor, "image_processor", None) is not None
    family = _named(model_family)
    if family is Family.AUTO:
        family = infer_continuous_token_model_family(hf_model_type=hf_model_type, has_multimodal_processor=multimodal)
    if multimodal and family.upgrade:
        # Logged, because the upgrade also hides a processor that was passed by mistake.
        logger.info("A multimodal processor is present: upgrading family %s to %s.", family, family.upgrade)
        family = Family(family.upgrade)

    subject = f"Family {family}" + (f" (model_type {hf_model_type!r})" if hf_model_type else "")
    if multimodal and not family.builder.supports_multimodal():
        raise UsageError(f"{subject} is text-only, but got a multimodal processor. Check the model's tokenizer_path.")
    if not multimodal and family.builder.supports_multimodal():
        raise UsageError(f"{subject} needs a multimodal processor, but got none. Add the checkpoint's processor files.")
    media: dict[str, Any] = {"processor": processor, "mm_processor_kwargs": mm_processor_kwargs} if multimodal else {}
    return family.builder(
        tokenizer,
        chat_template_kwargs=chat_template_kwargs,
        stop_token_ids=stop_token_ids,
        stop_tokens=family.stop_tokens,
        **media,
        **builder_kwargs,
    )
