"""One chat request's passage through the engine, and its answer in OpenAI's shapes."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from akvjax.chat.operations import FIELDS, read_operations
from akvjax.chat.reply import Reply
from akvjax.chat.template import ChatTemplate
from akvjax.serving.engine import Engine
from akvjax.serving.request import Token
from akvjax.serving.schema import ChatRequest, TemplateOptions

Json = dict[str, Any]


@dataclass(frozen=True)
class Service:
    name: str
    engine: Engine
    template: ChatTemplate


class Exchange:
    """Making one tokenises and submits the request, or raises `InputError`. Do it off the event loop."""

    def __init__(self, service: Service, body: ChatRequest, loop: asyncio.AbstractEventLoop) -> None:
        self._body, self._tokenizer, self._loop = body, service.template.tokenizer, loop
        self._heading = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.name}
        fields, sampling = {name: getattr(body, name) for name in FIELDS}, body.sampling
        self._names_cache_field = any(value is not None for value in fields.values())
        self._operations = read_operations(fields, len(body.messages))
        thinking = (body.chat_template_kwargs or TemplateOptions()).enable_thinking
        self._history = service.template.history(body.messages, self._operations, enable_thinking=thinking)
        self._reply = Reply(self._tokenizer, body.stop or ())
        self._pieces: asyncio.Queue[tuple[str, Token] | None] = asyncio.Queue()
        self._text: list[str] = []
        self.future = service.engine.submit(self._history, sampling, self._on_token)
        self.future.add_done_callback(lambda _: loop.call_soon_threadsafe(self._pieces.put_nowait, None))

    async def response(self) -> Json | None:
        """The whole answer, or None if the request was cancelled."""
        await self._pieces.get()
        if self.future.cancelled():
            return None
        completion = self.future.result()
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": "".join(self._text) + self._reply.finish()},
            "logprobs": self._logprobs(completion.tokens),
            "finish_reason": completion.finish_reason,
        }
        return {**self._heading, "object": "chat.completion", "choices": [choice], **self._usage(), **self._echo()}

    async def chunks(self) -> AsyncIterator[Json]:
        yield self._chunk({"role": "assistant", "content": ""})
        while piece := await self._pieces.get():
            if piece[0] or self._body.logprobs:
                yield self._chunk({"content": piece[0]}, self._logprobs(piece[1:]))
        if self.future.cancelled():
            return
        finish_reason = self.future.result().finish_reason
        last = self._chunk({"content": rest} if (rest := self._reply.finish()) else {}, finish_reason=finish_reason)
        if self._names_cache_field or (self._body.stream_options and self._body.stream_options.include_usage):
            yield last
            last = {**last, "choices": [], **self._usage()}
        yield last | self._echo()

    def _on_token(self, token: Token) -> bool:
        """Runs in the engine's thread, so that no token is made after a stop string."""
        text = self._reply.push(token.id)
        if self._body.stream:
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, (text, token))
        else:
            self._text.append(text)
        return self._reply.stopped

    def _chunk(self, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return {**self._heading, "object": "chat.completion.chunk", "choices": [choice]}

    def _logprobs(self, tokens: tuple[Token, ...]) -> Json | None:
        def entry(token_id: int, logprob: float) -> Json:
            text = self._tokenizer.decode([token_id], skip_special_tokens=False)
            return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

        if not self._body.logprobs:
            return None
        return {"content": [entry(id, lp) | {"top_logprobs": [entry(*top) for top in tops]} for id, lp, tops in tokens]}

    def _usage(self) -> Json:
        completion = self.future.result()
        details, prompt, made = completion.usage._asdict(), len(self._history), len(completion.tokens)
        del details["computed_tokens"]
        counts = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        return {"usage": counts | {"prompt_tokens_details": details}}

    def _echo(self) -> Json:
        history = self._history
        state = {"active_tokens": history.active_tokens, "next_position": history.next_position}
        return {"cache": {"ops": self._operations, **state}}
