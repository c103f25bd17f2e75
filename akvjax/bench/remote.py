"""Asking any server that has OpenAI's chat API."""

import os
import threading
import time
from typing import Any

from openai import APIConnectionError, APIError, APIStatusError, OpenAI, Stream

from akvjax.bench.driver import Answer
from akvjax.bench.modes import Call
from akvjax.chat.messages import Json
from akvjax.chat.rewrites import PRESERVE
from akvjax.errors import InputError

_REUSED = "cached_tokens", "repos_tokens", "drop_skipped_tokens"
_PATIENCE = 3600  # seconds: a request may wait behind a thousand others


class Remote:
    """`fields` go in every request. One that is None is left out, for a server that would refuse it."""

    def __init__(self, url: str, model: str | None, fields: Json) -> None:
        key = os.environ.get("OPENAI_API_KEY") or "unused"
        try:
            self._client, self._fields = OpenAI(base_url=url, api_key=key, max_retries=0, timeout=_PATIENCE), fields
        except Exception as error:  # the HTTP package's own, which differs between releases of openai
            raise InputError(f"The URL is not valid: {error}. Give one such as http://127.0.0.1:30000/v1.") from error
        self.url = str(self._client.base_url.copy_with(userinfo=b"", query=None)).rstrip("/")
        self.model = model or self._only_model()

    def __call__(self, call: Call, over: threading.Event) -> Answer:
        if call.cache and "cache" in self._fields:
            raise InputError("The options replace the field cache, which holds this mode's operations. Leave it out.")
        first, seen = None, dict[str, Any]()
        try:
            # Untyped, since making and checking the package's own objects would take cores from a server beside it.
            options: Any = {"cast_to": object, "stream": True, "stream_cls": Stream[object]}
            with self._client.post("/chat/completions", body=self._body(call), **options) as chunks:
                for chunk in chunks:
                    if over.is_set():
                        return Answer(0, 0, None)
                    first = first or (time.perf_counter() if _has_token(chunk) else None)
                    seen |= {name: chunk[name] for name in ("usage", "cache") if chunk.get(name)}
        except APIConnectionError as error:
            raise InputError(f"Cannot reach {self.url}. Check the address, and that the server is up.") from error
        except APIError as error:
            raise InputError(f"{self.url} failed a request: {_said(error)}") from error
        if "usage" not in seen:
            raise InputError(f"{self.url} streamed no usage, so tokens cannot be counted. It must take stream_options.")
        if call.cache and "cache" not in seen:
            raise InputError(f"{self.url} ignores cache operations. Only its other modes can be measured.")
        usage, details = seen["usage"], seen["usage"].get("prompt_tokens_details")
        computed = usage["prompt_tokens"] - sum(details.get(name) or 0 for name in _REUSED) if details else None
        return Answer(first or time.perf_counter(), usage["completion_tokens"], computed)

    def _body(self, call: Call) -> Json:
        reasons = any("reasoning_content" in message for message in call.messages)
        body = {
            "model": self.model,
            "messages": call.messages,
            "tools": call.tools or None,
            "cache": call.cache,  # even if empty, or the server's own policy would apply
            "chat_template_kwargs": {PRESERVE: True} if reasons else None,
            "max_tokens": call.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return {name: value for name, value in (body | self._fields).items() if value is not None}

    def _only_model(self) -> str:
        try:
            listing: Any = self._client.with_options(timeout=30).get("/models", cast_to=object)
        except APIError as error:
            remedy = "Check the key, that the address ends in /v1, and that the server is ready"
            raise InputError(f"Cannot list the models at {self.url}: {_said(error)} {remedy}.") from error
        match listing:
            case {"data": [{"id": str(name)}]}:
                return name
        raise InputError(f"{self.url} does not list exactly one model. Name the one to measure.", param="model")


def _has_token(chunk: Json) -> bool:
    deltas = (choice.get("delta") or {} for choice in chunk.get("choices") or ())
    return any(value for delta in deltas for name, value in delta.items() if name != "role")


def _said(error: APIError) -> str:
    body = error.body if isinstance(error, APIStatusError) and isinstance(error.body, dict) else {}
    return f"{body.get('message') or error.message!s:.500}"
