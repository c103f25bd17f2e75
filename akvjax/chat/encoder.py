"""Rendered text to tokens. Only the template can write a control token, and a turn tokenises only what is new."""

import copy
import re
import secrets
import threading
from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from tokenizers import AddedToken, Tokenizer

from akvjax.errors import InputError

MARK = "\ud800"
"""Stands before each control token that the template writes. It is half a character, which no message can hold."""

_MEMO_CHARACTERS = 2**25  # about 8M tokens, in 150 MB at most
_LARGE_CHARACTERS = 2**21  # tokenising takes a hundred bytes for each, so texts this long take turns
_ENTRY_CHARACTERS = 100  # what an entry's own objects cost


@dataclass(slots=True)
class _Piece:
    text: str
    ids: bytes
    offsets: Int[np.ndarray, "2 token"] | None = None
    """Where each token starts and stops. They cost more than the ids, so they wait until they are asked for."""


class Tokens:
    """The tokens of a text, and where in it they lie."""

    def __init__(self, starts: Sequence[int], pieces: list[_Piece], offsets_of: Callable[[str], np.ndarray]) -> None:
        self.ids = np.frombuffer(bytearray().join([piece.ids for piece in pieces]), np.int32)
        self._firsts = [0, *accumulate(len(piece.ids) // 4 for piece in pieces)]
        self._starts, self._pieces, self._offsets_of = starts, pieces, offsets_of

    def before(self, character: int, wholly: bool = False) -> int:
        """How many tokens start before this character, or lie wholly before it."""
        at = bisect_right(self._starts, character) - 1
        piece, within = self._pieces[at], character - self._starts[at]
        if not within:
            return self._firsts[at]
        if piece.offsets is None:
            piece.offsets = self._offsets_of(piece.text)
        starts, stops = piece.offsets
        return self._firsts[at] + int(stops.searchsorted(within, "right") if wholly else starts.searchsorted(within))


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
        self._memo: OrderedDict[tuple[str, str], _Piece] = OrderedDict()
        self._memo_size, self._memo_lock, self._large = 0, threading.Lock(), threading.Lock()

    def mark(self, literal: str) -> str:
        """Text of the template's own, with its control tokens marked."""
        return self._written.sub(lambda token: MARK + token[0], literal)

    def encode(self, text: str, salt: str = "") -> Tokens:
        """No token crosses a control token, so the pieces between them are tokenised alone, and remembered.

        Each salt has its own memory, or the time that this takes would tell one tenant what another has sent.
        """
        starts, pieces = zip(*self._pieces(text), strict=True)
        with self._memo_lock:
            known = {piece: self._memo.get((salt, piece)) for piece in pieces}
        fresh = [piece for piece, tokens in known.items() if tokens is None]
        with self._turn_for(sum(map(len, fresh))):
            found = {piece: tokens for piece, tokens in known.items() if tokens} | self._tokenise(fresh)
        self._remember(found, salt)
        return Tokens(starts, [found[piece] for piece in pieces], self._offsets_of)

    def _turn_for(self, characters: int) -> AbstractContextManager[object]:
        return self._large if characters > _LARGE_CHARACTERS else nullcontext()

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

    def _as_plain(self, control: _Control | None, body: str) -> str:
        return self._stand_in * bool(control) + body.replace(MARK, "")

    def _tokenise(self, pieces: list[str]) -> dict[str, _Piece]:
        parts = list(map(self._parts, pieces))
        encodings = self._plain.encode_batch_fast([self._as_plain(*part) for part in parts])
        rows = [array("I", encoding.ids) for encoding in encodings]
        if np.isin(np.frombuffer(b"".join(rows), np.int32), self._control_ids, kind="table").any():
            raise InputError("This tokenizer makes a control token out of the messages' text.", param="messages")
        for (control, _), ids in zip(parts, rows, strict=True):
            if control:
                ids[0] = control.id
        return {piece: _Piece(piece, ids.tobytes()) for piece, ids in zip(pieces, rows, strict=True)}

    def _offsets_of(self, piece: str) -> Int[np.ndarray, "2 token"]:
        control, body = self._parts(piece)
        with self._turn_for(len(body)):
            (encoding,) = self._plain.encode_batch([self._as_plain(control, body)])  # `encode` would keep the GIL
        # A token at a time, since `encoding.offsets` keeps the GIL until it has made a tuple for each.
        edges = (edge for token in range(len(encoding)) for edge in encoding.token_to_chars(token) or ())
        offsets = np.fromiter(edges, np.int32).reshape(-1, 2) - len(self._stand_in) * bool(control)
        # Marks are left in the body by text that only began like a control token.
        marks = np.array([mark.start() - earlier for earlier, mark in enumerate(re.finditer(MARK, body))], np.int32)
        offsets[:, 0] += marks.searchsorted(offsets[:, 0], "right")
        offsets[:, 1] += marks.searchsorted(offsets[:, 1], "left")
        offsets += len(piece) - len(body)
        if control:
            offsets[0] = 0, len(piece) - len(body)
        return np.ascontiguousarray(offsets.T)

    def _remember(self, found: dict[str, _Piece], salt: str) -> None:
        with self._memo_lock:
            for piece, tokens in found.items():
                if (key := (salt, piece)) not in self._memo:
                    self._memo[key] = tokens
                    self._memo_size += len(piece) + _ENTRY_CHARACTERS
                self._memo.move_to_end(key)
            while self._memo_size > _MEMO_CHARACTERS:
                self._memo_size -= len(self._memo.popitem(last=False)[1].text) + _ENTRY_CHARACTERS
