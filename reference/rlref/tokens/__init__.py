"""Continuous Tokens: a conversation as one growing stream of ids, in which sampled ids are never tokenized again."""

from rlref.tokens.builder import ContinuousTokenBuilder, QwenVLContinuousTokenBuilder, VLContinuousTokenBuilder
from rlref.tokens.families import (
    ContinuousTokenModelFamily,
    create_continuous_token_builder,
    infer_continuous_token_model_family,
)

__all__ = [
    "ContinuousTokenBuilder",
    "ContinuousTokenModelFamily",
    "QwenVLContinuousTokenBuilder",
    "VLContinuousTokenBuilder",
    "create_continuous_token_builder",
    "infer_continuous_token_model_family",
]
