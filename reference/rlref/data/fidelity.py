"""Whether the tokens that a model gets say what its row says."""

import unicodedata
from collections.abc import Sequence

from rlref.errors import UsageError
from rlref.tokens import ContinuousTokenBuilder
from rlref.tokens.messages import Message
from rlref.tokens.seam import Tools, with_text


def _normalised(text: str) -> str:
    """Tokenizers may do this much to a text."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def check_text(builder: ContinuousTokenBuilder, messages: Sequence[Message], tools: Tools, ids: list[int]) -> None:
    """The template shows each message, and the ids decode back to it. A template may hide a text beside a call."""
    decoded = _normalised(builder.vocabulary.decode(ids))
    for place, message in enumerate(messages):
        content = "" if message.get("tool_calls") else message["content"]
        texts = [part.get("text", "") for part in content] if isinstance(content, list) else [content]
        pieces = (piece for text in texts for piece in builder.vocabulary.control_pattern.split(text))
        if not (lost := next((piece for piece in pieces if _normalised(piece) not in decoded), "")):
            continue
        prompt = messages[-1]["role"] != "assistant"
        rendered = builder.render(list(messages), prompt, tools)
        without_it = [*messages[:place], with_text(message, "?"), *messages[place + 1 :]]
        if rendered == builder.render(without_it, prompt, tools):
            fix = "The model config's custom_chat_template takes a template's own text, and no path"
            raise UsageError(f"the chat template leaves out its {message['role']} message: {rendered[:80]!r}. {fix}.")
        again = builder.vocabulary.decode(builder.vocabulary.encode(lost))
        if _normalised(again) != _normalised(lost):
            fix = f"Check that tokenizer_class in tokenizer_config.json fits ({type(builder.tokenizer).__name__})"
            problem = f"its tokens decode to {again[:80]!r}, and not to {lost[:80]!r}."
            raise UsageError(f"{problem} {fix}, or remove the row.")
