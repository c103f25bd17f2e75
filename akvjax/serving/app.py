"""The HTTP routes. Every error has OpenAI's shape."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from akvjax.errors import InputError
from akvjax.serving.exchange import Exchange, Json, Service
from akvjax.serving.schema import ChatRequest

logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499


def make_app() -> FastAPI:
    """An app that answers 503 until `app.state.service` is set."""
    app = FastAPI(title="akvjax", docs_url=None, redoc_url=None)
    app.state.service, started = None, int(time.time())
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
        model = {"id": service().name, "object": "model", "created": started, "owned_by": "akvjax"}
        return {"object": "list", "data": [model | {"max_model_len": service().engine.config.max_positions}]}

    @app.post("/v1/chat/completions")
    async def chat(body: ChatRequest, request: Request) -> Response:
        exchange = await asyncio.to_thread(Exchange, service(), body, asyncio.get_running_loop())
        watchers.add(watcher := asyncio.create_task(_cancel_on_disconnect(request, exchange)))
        watcher.add_done_callback(watchers.discard)
        if body.stream:
            return StreamingResponse(_events(exchange), media_type="text/event-stream")
        response = await exchange.response()
        return JSONResponse(response, 200 if response else _CLIENT_LEFT)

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
    exchange.future.cancel()


async def _events(exchange: Exchange) -> AsyncIterator[str]:
    try:
        async for chunk in exchange.chunks():
            yield f"data: {json.dumps(chunk)}\n\n"
    except Exception as error:  # the status has been sent already
        logger.exception("A streamed request failed")
        yield f"data: {json.dumps(_describe(error)[1])}\n\n"
    yield "data: [DONE]\n\n"


def _describe(error: Exception) -> tuple[int, Json]:
    if isinstance(error, RequestValidationError):
        error = _as_input_error(error.errors()[0])
    status, message, param, code = 500, str(error), None, None
    if isinstance(error, InputError):
        status, param, code = 400, error.param, error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _as_input_error(problem: Json) -> InputError:
    cause, path = problem.get("ctx", {}).get("error"), problem["loc"][1:]
    if isinstance(cause, InputError):
        return cause
    if problem["type"] == "json_invalid":
        return InputError(f"The body is not JSON: {cause} at character {path[0]}.")
    if not path:
        return InputError("The body must be a JSON object, sent with Content-Type: application/json.")
    name = ".".join(str(part) for part in path if isinstance(part, int) or part.isidentifier())
    found = "" if problem["type"] == "missing" else f" is {problem['input']!r:.80}"
    return InputError(f"{name}{found}: {problem['msg']}.", param=name)
