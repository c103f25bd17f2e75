"""What happens around every route: the check of who is asking, OpenAI's shape for errors, and the one record."""

import asyncio
import json
import logging
import traceback
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from akvjax.chat.messages import Json
from akvjax.errors import EngineDiedError, InputError
from akvjax.serving.access import Access
from akvjax.serving.monitor import Monitor
from akvjax.serving.traffic import Traffic, Visit

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499
_CODES = {401: "invalid_api_key", 413: "limit_exceeded", 429: "rate_limit_exceeded"}


@dataclass(frozen=True)
class Gate:
    """ASGI middleware. Routes find their `Visit` in the scope."""

    app: ASGIApp
    access: Access
    traffic: Traffic
    monitor: Monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = scope["visit"] = Visit()
        status = None

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                visit.status = visit.status or status

        try:
            if scope["path"] != "/health":  # probes have no key, and it tells them nothing else
                visit.tenant = self.access.tenant(Headers(scope=scope))
            await self.app(scope, receive, noting)
        except (Exception, asyncio.CancelledError) as error:  # a server that stops cancels what it cannot wait for
            response = await error_response(None, error if isinstance(error, Exception) else self.traffic.unavailable())
            visit.status = response.status_code
            if status is None:
                await response(scope, receive, send)
        finally:
            self.traffic.leave(visit)
            visit.status = visit.status or CLIENT_LEFT
            self.monitor.record(visit, getattr(scope.get("route"), "path", "other"))


async def error_response(_: object, error: Exception) -> Response:
    status, body = describe(error)
    return Response(json.dumps(body), status, getattr(error, "headers", None), "application/json")


def describe(error: Exception) -> tuple[int, Json]:
    """The status and the body. A fault of the server's own is logged here."""
    param, code = None, None
    match error:
        case InputError():
            status, message, param, code = 400, str(error), error.param, error.code
        case HTTPException():
            status, message, code = error.status_code, error.detail, _CODES.get(error.status_code)
        case EngineDiedError():
            status, message = 503, str(error)
        case _:
            status, message = 500, str(error) or type(error).__name__
            # Its message may quote the prompt, so that goes to the client alone.
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            logger.error("A request failed with %s\n%s", type(error).__name__, frames)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
