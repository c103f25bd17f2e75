"""Generated tokens as text, a piece at a time."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

_UNFINISHED = "\ufffd"  # what part of a character decodes as, and so do bytes that will never be one
_MOST_WAITING = 16  # tokens, all of which are decoded again at each new one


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
        self._decoder = _Decoder(vocabulary.tokenizer, context)
        self._held, self._tags_at = "", set[int]()
        self.length = 0
        """How many characters the tokens so far have made."""
        self.stopped = False

    def push(self, token_id: int) -> str:
        """The text that this token settles. Sets `stopped` if it completes a stop string."""
        tokenizer, unspoken, tags = self.vocabulary
        if token_id in unspoken or tokenizer.id_to_token(token_id) is None:
            return ""
        piece = self._decoder.push(token_id)
        self.length += len(piece)
        if token_id in tags:
            self._tags_at.add(self.length - len(tags[token_id]))
        text = self._held + piece
        places = (text.find(stop, max(len(self._held) - len(stop) + 1, 0)) for stop in self._stops)
        if found := [at for at in places if at >= 0]:
            self.stopped = True
            return text[: min(found)]
        final = next(at for at in range(len(text) + 1) if at == len(text) or self._may_begin_stop(text[at:]))
        self._held = text[final:]
        return text[:final]

    def finish(self) -> str:
        """Whatever was held back."""
        return "" if self.stopped else self._held + self._decoder.rest()

    def is_quoted(self, markup: str, at: int) -> bool:
        """Whether the markup at this place in the text only spells a tag that is a token, as a quoted message does."""
        return at not in self._tags_at and markup.startswith(tuple(self.vocabulary.tags.values()))

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


class _Decoder:
    """Decodes new tokens after the last that gave text, since a token's text can depend on its neighbours.

    The `DecodeStream` of tokenizers does too, but on bytes that are not UTF-8 it raises, or takes quadratic time.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._tokenizer, self._waiting = tokenizer, list[int]()
        self._context = [] if self._decode(context).endswith(_UNFINISHED) else list(context)
        self._given = len(self._decode(self._context))

    def push(self, token_id: int) -> str:
        self._waiting.append(token_id)
        text = self.rest()
        unfinished = text.endswith(_UNFINISHED)
        if (unfinished or not text) and len(self._waiting) < _MOST_WAITING:
            return ""
        self._context, self._waiting = self._waiting, []
        self._given = len(self._decode(self._context)) - unfinished
        return text.removesuffix(_UNFINISHED)

    def rest(self) -> str:
        """The text that has not been given out."""
        return self._decode(self._context + self._waiting)[self._given :]

    def _decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(token_ids), skip_special_tokens=False)
