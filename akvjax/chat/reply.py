"""Generated tokens as text, a piece at a time."""

from collections.abc import Container, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Reply:
    """Gives out text once it is final: never part of a character, nor what may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), unspoken_ids: Container[int] = ()) -> None:
        self._tokenizer, self._stops, self._unspoken_ids = tokenizer, [stop for stop in stops if stop], unspoken_ids
        self._stream = DecodeStream(skip_special_tokens=False)
        self._ids: list[int] = []
        self._held = ""
        self.length = 0
        """How many characters the tokens so far have made."""
        self.stopped = False

    def push(self, token_id: int) -> str:
        """The text that this token settles. Sets `stopped` if it completes a stop string."""
        if token_id in self._unspoken_ids:
            return ""
        self._ids.append(token_id)
        piece = self._stream.step(self._tokenizer, token_id) or ""
        self.length += len(piece)
        text = self._held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        final = next(at for at in range(len(text) + 1) if at == len(text) or self._may_begin_stop(text[at:]))
        self._held = text[final:]
        return text[:final]

    def finish(self) -> str:
        """Whatever was held back."""
        return "" if self.stopped else self._held + self._tokenizer.decode(self._ids, False)[self.length :]

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
