"""Encoding text that continues a stream of ids, and keeping untrusted text from turning into control tokens."""

import itertools
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any
from uuid import uuid4

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

# Breaks up a control token while the text passes through the template. It is random, so that no text can hold it.
ESCAPE = f"x{uuid4().hex}x"


class Vocabulary:
    """A tokenizer, with the tokens that give a conversation its structure."""

    def __init__(self, tokenizer: Any, template: str, stop_token_ids: Iterable[int]) -> None:
        self.tokenizer = tokenizer
        # Tokens such as <tool_response> are not marked special. Other added tokens are only whitespace or HTML.
        self.control = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content in template and re.fullmatch(r"\s*[<\[].+[>\]]\s*", token.content))
        }
        self.control |= {token_id: self.decode([token_id]) for token_id in set(stop_token_ids) - set(self.control)}
        self.control_pattern = _alternatives(self.control.values())
        # Turns end and begin in few ways.
        self.encode_boundary, self.decode_boundary = lru_cache(1024)(self.encode), lru_cache(1024)(self.decode)

    def encode(self, text: str) -> list[int]:
        if self._is_stock and not (backend := self.tokenizer.backend_tokenizer).truncation and not backend.padding:
            # The same ids in half the time: transformers would also ask for each token's offsets.
            backend.encode_special_tokens = self.tokenizer.split_special_tokens
            return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self.tokenizer.encode(text, add_special_tokens=False)

    @cached_property
    def _is_stock(self) -> bool:
        """Whether its class leaves encoding to the `tokenizers` library alone."""
        kind, methods = type(self.tokenizer), ("encode", "_encode_plus")
        return all(getattr(kind, name, None) is getattr(PreTrainedTokenizerFast, name) for name in methods)

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def after(self, anchor: str, ids: list[int]) -> list[int] | None:
        """`ids`, which encode `anchor` and more, without the anchor. None if it has merged with what follows.

        Alone, a text is encoded as the start of a document, where SentencePiece adds a space.
        """
        head = self.encode_boundary(anchor) if anchor else []
        return ids[len(head) :] if ids[: len(head)] == head else None

    def escape(self, text: str) -> str:
        return self.control_pattern.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], text)

    def unescape(self, ids: list[int]) -> list[int]:
        """Encode each stretch that holds an escape again, without it, and as plain text."""
        result: list[int] = []
        anchor = next(iter(self.control))
        for is_control, group in itertools.groupby(ids, self.control.__contains__):
            stretch = list(group)
            text = "" if is_control else self.decode([anchor, *stretch])[len(self.decode([anchor])) :]
            result += self._encode_plain(text.replace(ESCAPE, "")) if ESCAPE in text else stretch
        return result

    def _encode_plain(self, text: str) -> list[int]:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        else:
            ids = self._without_added_tokens.encode(ESCAPE + text).ids[1:]
        # Some vocabularies hold their control tokens as ordinary words too.
        spelled = (
            [id for letter in self.control[i] for id in self.encode(letter)] if i in self.control else [i] for i in ids
        )
        return list(itertools.chain.from_iterable(spelled))

    @cached_property
    def _without_added_tokens(self) -> Tokenizer:
        backend = self.tokenizer.backend_tokenizer
        bare = Tokenizer(backend.model)
        bare.normalizer, bare.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        bare.add_special_tokens([ESCAPE])  # As the anchor.
        return bare


def _alternatives(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `words`. Grouping them by first letter lets the search skip over ordinary text."""
    ordered = sorted(filter(None, words), key=lambda word: (word[0], -len(word)))
    groups = itertools.groupby(ordered, lambda word: word[0])
    branches = (f"{re.escape(first)}(?:{'|'.join(re.escape(word[1:]) for word in group)})" for first, group in groups)
    return re.compile("|".join(branches) or "(?!)")
