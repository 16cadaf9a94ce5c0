"""Continuous Tokens: a conversation as one growing stream of ids, in which sampled ids are never tokenized again."""

from rlref.tokens.builder import ContinuousTokenBuilder, MergeResult
from rlref.tokens.families import (
    ContinuousTokenModelFamily,
    create_continuous_token_builder,
    infer_continuous_token_model_family,
)
from rlref.tokens.seam import TemplateMismatch
from rlref.tokens.tools import BaseTool, ToolResponse, function_tool
from rlref.tokens.vision import QwenVLContinuousTokenBuilder, VLContinuousTokenBuilder

__all__ = [
    "BaseTool",
    "ContinuousTokenBuilder",
    "ContinuousTokenModelFamily",
    "MergeResult",
    "QwenVLContinuousTokenBuilder",
    "TemplateMismatch",
    "ToolResponse",
    "VLContinuousTokenBuilder",
    "create_continuous_token_builder",
    "function_tool",
    "infer_continuous_token_model_family",
]
