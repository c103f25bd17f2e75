"""One of a request's choices, from generated tokens to OpenAI's shapes for chat or for text."""

from collections.abc import Sequence
from typing import ClassVar

from akvjax.chat.messages import Json
from akvjax.chat.parser import Parser, message_of
from akvjax.chat.reply import Reply
from akvjax.serving.generation import Completion, Token


class Choice:
    """A text completion's. `push` runs in the engine's thread, so that no token is made past the reply's end."""

    id_prefix: ClassVar = "cmpl"
    objects: ClassVar = "text_completion", "text_completion"
    """The `object` of a whole response, and of a chunk."""

    def __init__(self, index: int, reply: Reply, logprobs: bool) -> None:
        self._index, self._reply, self._wants_logprobs = index, reply, logprobs
        self._deltas: list[Json] = []
        self._offsets = [0]  # where each token starts in the text

    @property
    def ended(self) -> bool:
        return self._reply.stopped

    def push(self, token: Token) -> list[Json]:
        """The deltas that this token settles."""
        deltas = self._read(self._reply.push(token.id), final=False)
        self._deltas += deltas
        self._offsets.append(self._reply.length)
        return deltas

    def opening(self) -> list[Json]:
        """What a stream has of this choice before any token."""
        return []

    def pieces(self, deltas: list[Json], token: Token, number: int) -> list[Json]:
        """What a stream has for the token with this number."""
        logprobs = self._logprobs([token], number) if self._wants_logprobs else None
        deltas = deltas or [{"content": ""}] * self._wants_logprobs
        return [self._entry(self._piece(delta), None if n else logprobs) for n, delta in enumerate(deltas)]

    def closing(self, completion: Completion) -> list[Json]:
        *deltas, last = self._read(self._reply.finish(), final=True) or [{}]
        pieces = [self._entry(self._piece(delta)) for delta in deltas]
        return [*pieces, self._entry(self._piece(last), None, self._finish_reason(completion))]

    def whole(self, completion: Completion) -> Json:
        body = self._whole(self._deltas + self._read(self._reply.finish(), final=True))
        logprobs = self._logprobs(completion.tokens, 0) if self._wants_logprobs else None
        return self._entry(body, logprobs, self._finish_reason(completion))

    def _entry(self, body: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        return {"index": self._index, **body, "logprobs": logprobs, "finish_reason": finish_reason}

    def _text(self, token_id: int) -> str:
        return self._reply.vocabulary.tokenizer.decode([token_id], skip_special_tokens=False)

    def _read(self, text: str, final: bool) -> list[Json]:
        return [{"content": text}] if text else []

    def _piece(self, delta: Json) -> Json:
        return {"text": delta.get("content", "")}

    def _whole(self, deltas: list[Json]) -> Json:
        return {"text": "".join(delta["content"] for delta in deltas)}

    def _finish_reason(self, completion: Completion) -> str:
        return completion.finish_reason

    def _logprobs(self, tokens: Sequence[Token], first: int) -> Json:
        return {
            "tokens": [self._text(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{self._text(id): logprob for id, logprob in reversed(token.top)} for token in tokens],
            "text_offset": self._offsets[first : first + len(tokens)],
        }


class ChatChoice(Choice):
    id_prefix = "chatcmpl"
    objects = "chat.completion", "chat.completion.chunk"

    def __init__(self, index: int, reply: Reply, logprobs: bool, parser: Parser) -> None:
        super().__init__(index, reply, logprobs)
        self._parser, parser.is_quoted = parser, reply.is_quoted

    @property
    def ended(self) -> bool:
        return self._reply.stopped or self._parser.done

    def opening(self) -> list[Json]:
        return [self._entry(self._piece({"role": "assistant", "content": ""}))]

    def _read(self, text: str, final: bool) -> list[Json]:
        return self._parser.finish(text) if final else self._parser.push(text)

    def _piece(self, delta: Json) -> Json:
        return {"delta": delta}

    def _whole(self, deltas: list[Json]) -> Json:
        return {"message": message_of(deltas)}

    def _finish_reason(self, completion: Completion) -> str:
        return "tool_calls" if self._parser.calls and completion.finish_reason == "stop" else completion.finish_reason

    def _logprobs(self, tokens: Sequence[Token], first: int) -> Json:
        def entry(token_id: int, logprob: float) -> Json:
            text = self._text(token_id)
            return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

        return {"content": [entry(id, lp) | {"top_logprobs": [entry(*top) for top in tops]} for id, lp, tops in tokens]}
