"""The ids and the loss mask of an SFT row."""

import copy
import json
from typing import Any

from rlconform.protocol.tokens import Message
from rlconform.rules.data.rows import answered, sft_row
from rlconform.rules.shared.offered import with_older
from rlconform.rules.tokens.conversations import TOOLS, sized_for
from rlconform.rules.tokens.streams import FULL_RENDER
from rlconform.rules.tokens.templates import own_model, subject
from rlconform.testing import Backend, Oracle, Workspace, cases, expect, require, rule
from rlconform.testing.catalog import Own
from rlconform.testing.options import Options
from rlconform.testing.tolerances import SAME_PIXELS

SFT: dict[str, tuple[str, list[Message], dict[str, Any]]] = {
    "one-turn": ("llama", answered([]), {}),
    "three-turns": ("llama", answered(["user", "user"], "system user"), {}),
    "tools": ("llama", answered(["tool"]), {"tools": TOOLS}),
    "several-calls": ("llama", answered(["tool tool"]), {"tools": TOOLS}),
    "arguments-as-text": ("llama", answered(["tool"]), {"tools": TOOLS}),
    "reasoning": ("qwen3_5", [*answered([])[:-1], answered([])[-1] | {"reasoning_content": "Well."}], {}),
    "template-arguments": ("llama", answered(["user"]), {"style": "terse"}),
    "thinking": ("qwen3_5", answered([]), {}),
    "image": ("qwen3_5", answered([], "image"), {}),
    "qwen2_5_vl-image": ("qwen2_5_vl", sized_for("qwen2_5_vl", answered([], "image")), {}),
}


LETTERS = {"assistant": "w", "tool": "r"}  # With which the word of a message starts.


def _as_the_api_writes_it(message: Message) -> Message:
    """OpenAI's has a call's arguments as JSON text."""
    message = copy.deepcopy(message)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return message


@rule("tokens.sft", source=FULL_RENDER)
@cases(conversation=with_older(SFT))
@cases(conversation=own_model)
def sft(backend: Backend, oracle: Oracle, files: Workspace, options: Options, conversation: str) -> None:
    """An SFT row has the template's text, and its loss mask covers each reply and its stop token, and no other message.

    Whether the line break after a stop token or an empty thought is trained is the stack's choice.
    """
    model_type, messages, arguments = SFT.get(conversation, SFT["one-turn"])
    if isinstance(conversation, Own):
        checkpoint = subject(files, options, oracle, conversation)
        path, vision = checkpoint.path, checkpoint.vision
    else:
        path, vision = files.checkpoint(model_type), model_type != "llama"
    stored = list(map(_as_the_api_writes_it, messages)) if conversation == "arguments-as-text" else messages
    (item,) = backend.call(sft_row(path, stored, arguments))
    parts = [
        {**m, "content": [{"type": "text", "text": m["content"]}]} if vision and isinstance(m["content"], str) else m
        for m in messages
    ]
    right = oracle.call("template.whole", path=path, vision=vision, messages=parts, options=arguments, prompt=False)
    tokens, wanted = (oracle.call("template.spell", path=path, ids=ids) for ids in (item["ids"], right["ids"]))
    expect("text", "".join(tokens).rstrip("\n"), "".join(wanted).rstrip("\n"))
    expect("features", item["features"], right["features"], SAME_PIXELS)

    trained = "".join(token if bit else "░" for token, bit in zip(tokens, item["mask"], strict=True))
    for place, message in enumerate(messages):
        word = f"{LETTERS.get(message['role'], 'u')}{place}{'q' if message['role'] == 'assistant' else 'z'}"
        require(
            (word in trained) == (message["role"] == "assistant"),
            f"wrong mask on message {place}",
            expected=f"{word} only if a reply",
            observed=trained[-200:],
        )
    if not isinstance(conversation, Own):
        replies = sum(message["role"] == "assistant" for message in messages)
        counts = {word: trained.count(word) for word in ("<|im_end|>", "<|im_start|>", "assistant")}
        expect("trained markup", counts, {"<|im_end|>": replies, "<|im_start|>": 0, "assistant": 0})
        starts = [run[0] for run in trained.split("░") if run]
        require(
            model_type != "llama" or "\n" not in starts,
            "the header is trained",
            expected="a reply's first token",
            observed="\n",
        )
