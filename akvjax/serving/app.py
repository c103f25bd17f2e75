"""The HTTP routes. Every error has OpenAI's shape."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from akvjax.chat.messages import Json
from akvjax.errors import InputError
from akvjax.serving.exchange import Event, Exchange
from akvjax.serving.schema import ChatRequest, TextRequest, as_input_error
from akvjax.serving.service import Service

logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499


def make_app() -> FastAPI:
    """An app that answers 503 until `app.state.service` is set."""
    app = FastAPI(title="akvjax", docs_url=None, redoc_url=None)
    app.state.service = None
    watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly

    def service() -> Service:
        if app.state.service is None:
            raise HTTPException(503, "The model is still loading. Wait until /health answers 200.")
        return app.state.service

    @app.get("/health")
    async def health() -> Json:
        service()
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> Json:
        return service().models()

    @app.post("/v1/chat/completions")
    async def chat(body: ChatRequest, request: Request) -> Response:
        return await answer(body, request)

    @app.post("/v1/completions")
    async def complete(body: TextRequest, request: Request) -> Response:
        return await answer(body, request)

    @app.post("/v1/cache/plan")
    async def plan(body: ChatRequest) -> Response:
        return JSONResponse(await asyncio.to_thread(service().plan, body))

    @app.post("/v1/responses", include_in_schema=False)
    async def responses() -> None:
        raise HTTPException(404, "There is no Responses API here. Set the client to use /v1/chat/completions.")

    async def answer(body: ChatRequest | TextRequest, request: Request) -> Response:
        events: asyncio.Queue[Event] = asyncio.Queue()
        later = asyncio.get_running_loop().call_soon_threadsafe
        exchange = await asyncio.to_thread(service().start, body, lambda event: later(events.put_nowait, event))
        watchers.add(watcher := asyncio.create_task(_cancel_on_disconnect(request, exchange)))
        watcher.add_done_callback(watchers.discard)
        if body.stream:
            return StreamingResponse(_stream(exchange, events), media_type="text/event-stream")
        for _ in exchange.futures:
            await events.get()
        return JSONResponse(None, _CLIENT_LEFT) if exchange.cancelled else JSONResponse(exchange.response())

    async def respond_to_error(_: Request, error: Exception) -> Response:
        status, body = _describe(error)
        return Response(json.dumps(body), status, media_type="application/json")

    for kind in (InputError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond_to_error)
    return app


async def _cancel_on_disconnect(request: Request, exchange: Exchange) -> None:
    """The server also reports a disconnect once the response is complete, so this always ends."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    exchange.cancel()


async def _stream(exchange: Exchange, events: asyncio.Queue[Event]) -> AsyncIterator[str]:
    try:
        yield _data(exchange.first_chunks())
        for _ in exchange.futures:
            while (event := await events.get()).token:
                yield _data(exchange.chunks(event))
            if exchange.cancelled:
                return
            yield _data(exchange.chunks(event))
    except Exception as error:  # the status has been sent already
        logger.exception("A streamed request failed")
        yield _data([_describe(error)[1]])
    yield "data: [DONE]\n\n"


def _data(chunks: list[Json]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


def _describe(error: Exception) -> tuple[int, Json]:
    if isinstance(error, RequestValidationError):
        error = as_input_error(error.errors()[0] | {"loc": error.errors()[0]["loc"][1:]})
    status, message, param, code = 500, str(error), None, None
    if isinstance(error, InputError):
        status, param, code = 400, error.param, error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
