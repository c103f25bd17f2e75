"""Rendered text to tokens. Only the template can write a control token, and no text is tokenised twice."""

import copy
import re
import secrets
import threading
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from tokenizers import AddedToken, Tokenizer

from akvjax.errors import InputError

MARK = "\ud800"
"""Stands before each control token that the template writes. It is half a character, which no message can hold."""

_MEMO_CHARACTERS = 2**25  # about 8M tokens, in 150 MB
_ENTRY_CHARACTERS = 100  # what an entry's own objects cost


class Tokens(NamedTuple):
    ids: Int[np.ndarray, "token"]
    offsets: Int[np.ndarray, "token 2"]
    """The characters that each token covers."""


class _Control(NamedTuple):
    id: int
    strips_before: bool
    strips_after: bool
    """Whether the token takes in the white space on that side."""


class Encoder:
    """The control tokens are the special ones, and the other added tokens that `source`, a template, mentions."""

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self._controls = {
            token.content: _Control(id, token.lstrip, token.rstrip)
            for id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content in source and not token.content.isspace())
        }
        self._control_ids = np.array([control.id for control in self._controls.values()], np.int32)
        whole = "|".join(map(re.escape, sorted(self._controls, key=len, reverse=True))) or "(?!)"
        # Some templates build a token from pieces, as in '<|' + role + '|>'.
        begun = {name[:length] for name in self._controls if name not in source for length in range(2, len(name))}
        self._marked = re.compile(f"{MARK}({whole})")
        self._written = re.compile(
            "|".join([whole, *(rf"{re.escape(start)}\Z" for start in begun if "|" in start and start in source)])
        )
        # This tokenizer reads control tokens as text. The stand-in takes the place of one that is marked, so that what
        # follows is tokenised as it would be in the middle of a prompt.
        self._plain, self._stand_in = copy.deepcopy(tokenizer), secrets.token_hex(16)
        self._plain.add_special_tokens(list(self._controls))
        self._plain.add_tokens([AddedToken(self._stand_in, normalized=False)])
        self._plain.encode_special_tokens, self._plain.post_processor = True, None
        self._memo: OrderedDict[str, Tokens] = OrderedDict()
        self._memo_size, self._memo_lock = 0, threading.Lock()

    def mark(self, literal: str) -> str:
        """Text of the template's own, with its control tokens marked."""
        return self._written.sub(lambda token: MARK + token[0], literal)

    def encode(self, text: str) -> Tokens:
        """No token crosses a control token, so the pieces between them are tokenised alone, and remembered."""
        starts, pieces = zip(*self._pieces(text), strict=True)
        with self._memo_lock:
            known = {piece: self._memo.get(piece) for piece in pieces}
        fresh = [piece for piece, tokens in known.items() if tokens is None]
        found = {piece: tokens for piece, tokens in known.items() if tokens} | self._tokenise(fresh)
        self._remember(found)
        ids, offsets = zip(*(found[piece] for piece in pieces), strict=True)
        shifts = np.array(starts, np.int32).repeat(list(map(len, ids)))
        return Tokens(np.concatenate(ids), np.concatenate(offsets) + shifts[:, None])

    def _pieces(self, text: str) -> Iterator[tuple[int, str]]:
        """The text cut before each control token, with where each piece starts."""
        start = 0
        for head in self._marked.finditer(text):
            piece = text[start : head.start()]
            yield start, piece.rstrip() if self._controls[head[1]].strips_before else piece
            start = head.start()
        yield start, text[start:]

    def _parts(self, piece: str) -> tuple[_Control | None, str]:
        """The control token that a piece starts with, and the text after it."""
        if not (head := self._marked.match(piece)):
            return None, piece
        control, body = self._controls[head[1]], piece[head.end() :]
        return control, body.lstrip() if control.strips_after else body

    def _tokenise(self, pieces: list[str]) -> dict[str, Tokens]:
        parts, result = list(map(self._parts, pieces)), {}
        texts = [self._stand_in * bool(control) + body.replace(MARK, "") for control, body in parts]
        for piece, (control, body), encoding in zip(pieces, parts, self._plain.encode_batch(texts), strict=True):
            ids = np.array(encoding.ids, np.int32)
            offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int32).reshape(-1, 2)
            offsets -= len(self._stand_in) * bool(control)
            for mark in re.finditer(MARK, body):  # of text that only began like a control token
                offsets += offsets >= [mark.start(), mark.start() + 1]
            offsets += len(piece) - len(body)
            if np.isin(ids, self._control_ids, kind="table").any():
                raise InputError("This tokenizer makes a control token out of the messages' text.", param="messages")
            if control:
                ids[0], offsets[0] = control.id, (0, len(piece) - len(body))
            result[piece] = Tokens(ids, offsets)
        return result

    def _remember(self, found: dict[str, Tokens]) -> None:
        with self._memo_lock:
            for piece, tokens in found.items():
                if piece not in self._memo:
                    self._memo[piece] = tokens
                    self._memo_size += len(piece) + _ENTRY_CHARACTERS
                self._memo.move_to_end(piece)
            while self._memo_size > _MEMO_CHARACTERS:
                self._memo_size -= len(self._memo.popitem(last=False)[0]) + _ENTRY_CHARACTERS
