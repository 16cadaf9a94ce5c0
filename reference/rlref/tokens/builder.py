"""Builds the token stream of a conversation."""

from typing import Any


class ContinuousTokenBuilder:
    def __init__(self, tokenizer: Any, *, chat_template_kwargs: dict[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.chat_template_kwargs = dict(chat_template_kwargs or {})

    @classmethod
    def supports_multimodal(cls) -> bool:
        return False

    def build_initial_tokens(self, messages: list[dict[str, Any]]) -> list[int]:
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **self.chat_template_kwargs
        )
        return self.tokenizer.encode(text, add_special_tokens=False)


class VLContinuousTokenBuilder(ContinuousTokenBuilder):
    def __init__(self, tokenizer: Any, processor: Any, **options: Any) -> None:
        super().__init__(tokenizer, **options)
        self.processor = processor

    @classmethod
    def supports_multimodal(cls) -> bool:
        return True


class QwenVLContinuousTokenBuilder(VLContinuousTokenBuilder):
    """The builder of Qwen's vision families."""
