"""Generated tokens as text, a piece at a time."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer
    unspoken: Container[int]
    """The special tokens that are left out of the text."""
    tags: Mapping[int, str]
    """The tokens that are markup for reasoning and calls."""


class Reply:
    """Gives out text once it is final: never part of a character, nor what may turn out to begin a stop string.

    `context` is the end of a text that the reply continues. Some tokenizers drop a space at the very start.
    """

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str] = (), context: Sequence[int] = ()) -> None:
        self.vocabulary, self._stops = vocabulary, [stop for stop in stops if stop]
        before = vocabulary.tokenizer.decode(list(context), False)
        self._ids, self._before = ([], 0) if before.endswith("\ufffd") else (list(context), len(before))
        self._stream = DecodeStream(self._ids, skip_special_tokens=False)
        self._held, self._tags_at = "", set[int]()
        self.length = 0
        """How many characters the tokens so far have made."""
        self.stopped = False

    def push(self, token_id: int) -> str:
        """The text that this token settles. Sets `stopped` if it completes a stop string."""
        tokenizer, unspoken, tags = self.vocabulary
        if token_id in unspoken:
            return ""
        self._ids.append(token_id)
        piece = self._stream.step(tokenizer, token_id) or ""
        self.length += len(piece)
        if token_id in tags:
            self._tags_at.add(self.length - len(tags[token_id]))
        text = self._held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        final = next(at for at in range(len(text) + 1) if at == len(text) or self._may_begin_stop(text[at:]))
        self._held = text[final:]
        return text[:final]

    def finish(self) -> str:
        """Whatever was held back."""
        if self.stopped:
            return ""
        return self._held + self.vocabulary.tokenizer.decode(self._ids, False)[self._before + self.length :]

    def is_quoted(self, markup: str, at: int) -> bool:
        """Whether the markup at this place in the text only spells a tag that is a token, as a quoted message does."""
        return at not in self._tags_at and markup.startswith(tuple(self.vocabulary.tags.values()))

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
