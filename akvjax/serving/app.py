"""The HTTP routes."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext, suppress
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from akvjax.chat.messages import Json
from akvjax.errors import InputError
from akvjax.serving import limits, openapi
from akvjax.serving.access import Access
from akvjax.serving.exchange import Event, Exchange
from akvjax.serving.gate import CLIENT_LEFT, Gate, describe, error_response
from akvjax.serving.monitor import Monitor
from akvjax.serving.schema import Body, ChatRequest, TextRequest
from akvjax.serving.service import Service, salt_prefix
from akvjax.serving.traffic import Traffic, Visit

_BODY_SECONDS = 120
_LARGE_BODY = 2**21  # larger ones take turns, so that they cannot take all of the memory, or every thread

T = TypeVar("T")
B = TypeVar("B", bound=Body)


def make_app(traffic: Traffic) -> FastAPI:
    app, monitor, large = openapi.documented_app(), Monitor(traffic), asyncio.Lock()
    app.add_middleware(Gate, Access(traffic.settings), traffic, monitor)
    app.add_exception_handler(HTTPException, error_response)

    @app.get("/health")
    async def health() -> Json:
        """200 while the server takes requests. 503 while it loads or stops, or if its engine has died."""
        traffic.require_open()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response, responses=openapi.also("text/plain"))
    async def metrics() -> Response:
        return Response(generate_latest(monitor.registry), media_type=CONTENT_TYPE_LATEST)

    @app.post("/flush_cache")
    async def flush_cache(request: Request) -> Json:
        """Forget what is cached for this API key, unless a running request needs it."""
        visit: Visit = request.scope["visit"]
        await asyncio.wrap_future(traffic.admit(visit).engine.flush_soon(salt_prefix(visit.tenant)))
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> Json:
        return traffic.require_open().models()

    @app.post("/v1/chat/completions", **openapi.taking(ChatRequest))
    async def chat(request: Request) -> Response:
        return await answer(request, ChatRequest)

    @app.post("/v1/completions", **openapi.taking(TextRequest))
    async def complete(request: Request) -> Response:
        return await answer(request, TextRequest)

    @app.post("/v1/cache/plan", **openapi.taking(ChatRequest))
    async def plan(request: Request) -> Response:
        """What a chat request's cache would be. It runs no model."""
        tenant = request.scope["visit"].tenant
        return await with_body(request, ChatRequest, lambda service, body: JSONResponse(service.plan(body, tenant)))

    @app.post("/v1/responses", include_in_schema=False)
    async def responses() -> None:
        raise HTTPException(404, "There is no Responses API here. Set the client to use /v1/chat/completions.")

    async def with_body(request: Request, kind: type[B], work: Callable[[Service, B], T]) -> T:
        """Parse the body and work on it in another thread, so that streams go on meanwhile."""
        service, body = traffic.admit(request.scope["visit"]), await _read(request, traffic)
        async with large if len(body) > _LARGE_BODY else nullcontext():
            if await request.is_disconnected():
                raise HTTPException(CLIENT_LEFT, "")
            return await asyncio.to_thread(lambda: work(service, kind.read(limits.read_json(body))))

    async def answer(request: Request, kind: type[ChatRequest | TextRequest]) -> Response:
        visit, events = request.scope["visit"], asyncio.Queue[Event]()
        later = asyncio.get_running_loop().call_soon_threadsafe

        def notify(event: Event) -> None:
            later(events.put_nowait, event)

        def start(service: Service, body: ChatRequest | TextRequest) -> Exchange:
            traffic.take(visit, places=body.choices - 1)
            traffic.attach(visit, exchange := service.start(body, notify, visit.tenant))
            return exchange

        exchange = await with_body(request, kind, start)
        if exchange.order.stream:  # which watches for a disconnect itself
            return StreamingResponse(_stream(visit, exchange, events), media_type="text/event-stream")
        watcher = asyncio.create_task(_cancel_on_disconnect(request, exchange))
        try:
            for _ in exchange.futures:
                exchange.completion((await events.get()).choice)
        finally:
            watcher.cancel()
        return await asyncio.to_thread(lambda: JSONResponse(exchange.response()))

    return app


async def _read(request: Request, traffic: Traffic) -> bytes:
    """The body. It is refused as soon as it is known to be too large, and so is never held whole."""
    most, body = traffic.settings.max_body_bytes, bytearray()
    too_large = f"The body is larger than {most:,} bytes. Send less, or raise the server's --max-body-bytes."
    if int(request.headers.get("content-length", 0)) > most:
        raise HTTPException(413, too_large)
    if not request.headers.get("content-type", "").partition(";")[0].strip().lower().endswith(("/json", "+json")):
        raise InputError("The body must be JSON, sent with Content-Type: application/json.")
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                if len(body) + len(chunk) > most:
                    raise HTTPException(413, too_large)
                traffic.take(request.scope["visit"], body_bytes=len(chunk))
                body += chunk
    except TimeoutError:
        raise HTTPException(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise HTTPException(CLIENT_LEFT, "") from None
    return bytes(body)


async def _cancel_on_disconnect(request: Request, exchange: Exchange) -> None:
    while True:
        # After bytes beyond the request's end, uvicorn stops reading, and sees no disconnect until it is asked again.
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                if (await request.receive())["type"] == "http.disconnect":
                    return exchange.cancel(HTTPException(CLIENT_LEFT, ""))


async def _stream(visit: Visit, exchange: Exchange, events: asyncio.Queue[Event]) -> AsyncIterator[str]:
    try:
        yield _data(exchange.first_chunks())
        for _ in exchange.futures:
            while (event := await events.get()).token:
                yield _data(exchange.chunks(event))
            yield _data(exchange.chunks(event))
        visit.status = 200  # clients hang up once they have read the next line
    except Exception as error:  # the status has been sent already
        visit.status, body = describe(error)
        yield _data([body])
    yield "data: [DONE]\n\n"


def _data(chunks: list[Json]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
