"""What a chat template's render of the whole conversation says that each turn of a stream must hold.

Every assistant message that it is given ends in a word of its own, `wNq`: in its last call, or else in its content.
"""

import functools
import json
import os
import re
from typing import Any

from transformers import AutoProcessor, AutoTokenizer, GenerationConfig, ProcessorMixin

from rlconform.oracles.loading import pretrained
from rlconform.oracles.media import media_of, summarise, with_pictures
from rlconform.protocol import Unsupported

Message = dict[str, Any]

CLOSING_WORDS = re.compile(r"end|eo[st]|turn\||return|/assistant|/s>", re.IGNORECASE)


class Unrenderable(Unsupported):
    pass


class Template:
    def __init__(self, path: str, vision: bool) -> None:
        self.tokenizer = pretrained(AutoTokenizer, path)
        processor = pretrained(AutoProcessor, path) if vision else None
        self.processor = processor if isinstance(processor, ProcessorMixin) else None
        self.renderer: Any = self.processor if getattr(self.processor, "chat_template", None) else self.tokenizer
        self.added = {token.content: token_id for token_id, token in self.tokenizer.added_tokens_decoder.items()}
        words = sorted((word for word in self.added if word.strip()), key=len, reverse=True)
        self.added_pattern = re.compile("|".join(map(re.escape, words)))
        try:
            declared = GenerationConfig.from_pretrained(path).eos_token_id or []
        except OSError:
            declared = []
        self.declared = [declared] if isinstance(declared, int) else declared

    def render(self, messages: list[Message], prompt: bool, options: dict[str, Any]) -> str:
        try:
            return self.renderer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt, **options)
        except Exception as error:
            raise Unrenderable(str(error).partition("\n")[0][:120]) from error

    def ids(self, text: str, messages: list[Message]) -> tuple[list[int], dict[str, Any]]:
        media = {f"{kind}s": found for kind in ("image", "video") if (found := media_of(messages, kind))}
        if not media or not self.processor:
            return self.tokenizer.encode(text, add_special_tokens=False), {}
        output = self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)
        return output["input_ids"][0].tolist(), summarise(output)

    def turn(
        self, messages: list[Message], index: int, end: int, options: dict[str, Any], ending: str
    ) -> dict[str, Any]:
        """What the model samples as message `index`, and the ids that must follow, up to message `end`."""
        word = f"w{index}q"
        alone = self.render(messages[: index + 1], False, options)
        whole = self.render(messages[:end], True, options)
        if whole.count(word) != 1 or word not in alone:
            raise Unrenderable("it does not show the assistant's turn")
        filled = [_with_a_word(message) if message["role"] == "tool" else message for message in messages[:end]]
        shown = whole if filled == messages[:end] else self.render(filled, True, options)
        if any(text not in shown for message in filled[index + 1 :] for text in _words(message)):
            raise Unrenderable(f"it leaves out a {messages[index + 1]['role']} message")
        start = whole.index(word) + len(word)
        own, rest = alone.rpartition(word)[2], whole[start:]
        closing, stop, cut = self._ending(own, rest, bool(messages[index].get("tool_calls")))

        # Each ordinary letter is a token of its own, which the tokenizer itself would not choose.
        body = [token for letter in f"the answer is {word}" for token in self._inner(letter)]
        sampled = body if ending == "cut-off" else [*body, *self._inner(closing), self.added[stop]]
        everything, _ = self.ids(whole, messages[:end])
        before, _ = self.ids(whole[: start + (0 if ending == "cut-off" else cut)], messages[: index + 1])
        if everything[: len(before)] != before:
            raise Unrenderable("its tokenizer joins the end of the turn with what follows")
        opens = not own.startswith(closing + stop)
        return {"sampled": sampled, "context": everything[len(before) :], "stop": self.added[stop], "stop_opens": opens}

    def _inner(self, text: str) -> list[int]:
        """The ids of `text` in the middle of a document."""
        anchor = next(iter(self.added))
        return self.tokenizer.encode(anchor + text, add_special_tokens=False)[1:]

    def _ending(self, own: str, rest: str, calls: bool) -> tuple[str, str, int]:
        """From what follows a turn when it is last and when it is not: the text that the model samples before its stop
        token, that token, and how much of `rest` the two stand for."""
        shared = os.path.commonprefix([own, rest])
        marks = list(self.added_pattern.finditer(own))
        closers = [mark for mark in marks if CLOSING_WORDS.search(mark[0]) and "tool" not in mark[0].lower()]
        if kept := [mark for mark in closers if mark.end() <= len(shared)]:
            stop = next(mark for mark in kept if mark[0] == kept[-1][0])  # A sampler stops at the first.
            return own[: stop.start()], stop[0], stop.end()
        last = marks[-1] if marks and not (calls and marks[-1][0] == "</tool_call>") else None
        following = self.added_pattern.match(rest, last.start() if last else len(own))
        if following is None:
            raise Unrenderable("no token ends the assistant's turn")
        # The turn's last token, which history may replace. Where it has none, the next message's first is sampled.
        return rest[: following.start()], (last or following)[0], following.end()


def _words(message: Message) -> list[str]:
    return re.findall(r"[ru]\d+z", json.dumps(message["content"], default=str))


def _with_a_word(message: Message) -> Message:
    """An empty message cannot be looked for."""
    if _words(message):
        return message
    worded = {**message, "content": "r0z"}
    return worded if isinstance(message["content"], str) else _as_parts([worded])[0]


@functools.lru_cache(maxsize=16)
def _template(path: str, vision: bool) -> Template:
    return Template(path, vision)


def _as_parts(messages: list[Message]) -> list[Message]:
    return [
        {**m, "content": [{"type": "text", "text": m["content"]}]} if isinstance(m["content"], str) else m
        for m in messages
    ]


def _forms(messages: list[Message]) -> list[list[Message]]:
    """The same conversation as templates take it: content as text or as parts, and arguments as objects or as text."""
    as_text = json.loads(json.dumps(messages))
    for call in (call for message in as_text for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    no_content = [{**m, "content": None} if m.get("tool_calls") else m for m in as_text]
    # A template that shows only the first call, or none, may still show every result.
    last_first = json.loads(json.dumps(messages))
    for calls in (message["tool_calls"] for message in last_first if message.get("tool_calls")):
        first, last = calls[0]["function"], calls[-1]["function"]
        first["arguments"], last["arguments"] = last["arguments"], first["arguments"]
    in_content = json.loads(re.sub(r"w\d+q", "x", json.dumps(messages)))
    for index, message in enumerate(in_content):
        message["content"] = f"w{index}q" if message["role"] == "assistant" else message["content"]
    return [messages, _as_parts(messages), as_text, no_content, last_first, in_content, _as_parts(in_content)]


def stream(
    path: str, vision: bool, messages: list[Message], options: dict[str, Any], ending: str = "stop"
) -> dict[str, Any]:
    """The first prompt and each turn, for the first form of `messages` that the template renders. Else the reason."""
    template, reasons = _template(path, vision), []
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for form in _forms(messages):
        loaded = with_pictures(form)
        try:
            opening = loaded[: replies[0]] if replies else loaded
            text = template.render(opening, True, options)
            if any(word not in text for message in opening for word in _words(message)):
                raise Unrenderable("it leaves out the prompt")
            if (
                not template.processor
                and media_of(loaded, "image")
                and "'size'" in template.render(form, True, options)
            ):
                raise Unrenderable("it has no placeholder for an image")
            ends = [*replies[1:], len(form)]
            kept = os.path.commonprefix([text, template.render(opening, False, options)])  # No generation prompt.
            rewrites = not all(template.render(loaded[:end], True, options).startswith(kept) for end in ends)
            turns = [
                template.turn(loaded, index, end, options, ending) for index, end in zip(replies, ends, strict=False)
            ]
        except Unrenderable as reason:
            reasons.append(str(reason))
            continue
        return {
            "messages": form,
            "prompt": template.ids(text, opening)[0],
            "turns": turns,
            "rewrites_the_prompt": rewrites,
            "features": template.ids(template.render(loaded, True, options), loaded)[1],
            "stop_token_ids": sorted({*template.declared, *(turn["stop"] for turn in turns)}),
        }
    return {"unrenderable": reasons[0]}


def whole(path: str, vision: bool, messages: list[Message], options: dict[str, Any], prompt: bool) -> dict[str, Any]:
    template, loaded = _template(path, vision), with_pictures(messages)
    ids, features = template.ids(template.render(loaded, prompt, options), loaded)
    return {"ids": ids, "features": features}


def encode(path: str, texts: list[str]) -> list[list[int]]:
    return [_template(path, False).tokenizer.encode(text, add_special_tokens=False) for text in texts]


def spell(path: str, ids: list[int]) -> list[str]:
    """Each token's text."""
    tokenizer = _template(path, False).tokenizer
    return [tokenizer.decode([token_id], clean_up_tokenization_spaces=False) for token_id in ids]


def describe(path: str) -> dict[str, Any]:
    """A user's checkpoint, without its weights."""
    from transformers import AutoConfig

    config = pretrained(AutoConfig, path)
    vision = getattr(config, "vision_config", None) is not None
    return {"model_type": config.model_type, "vision": vision and _template(path, vision).processor is not None}
